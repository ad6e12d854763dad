"""Lends a user's model to a run, and restores it afterwards.

A deep copy would not do, as a patched method or a hook may refer to the original's modules.
"""

from __future__ import annotations

import contextlib
from typing import Any, Iterator

from torch import nn


class Snapshot:
    """A record of a model's attributes, hooks and tensors, which holds no copy of any tensor."""

    def __init__(self, model: nn.Module) -> None:
        tables: list[dict[Any, Any]] = []
        for module in model.modules():
            tables.append(vars(module))
            # Submodules, buffers and hooks lie one level down.
            tables += [value for value in vars(module).values() if isinstance(value, dict)]
        self._tables = [(table, dict(table)) for table in tables]
        self._parameters = [(p, p.data, p.grad, p.requires_grad) for p in model.parameters()]

    def restore(self) -> None:
        for table, content in self._tables:
            table.clear()
            table.update(content)
        for parameter, data, grad, requires_grad in self._parameters:
            parameter.grad = None
            parameter.data = data
            parameter.requires_grad_(requires_grad)
            parameter.grad = grad


@contextlib.contextmanager
def restoring(model: nn.Module) -> Iterator[None]:
    """Undo all changes to the model when the context ends, except in-place writes to tensors."""
    before = Snapshot(model)
    try:
        yield
    finally:
        before.restore()


@contextlib.contextmanager
def borrowed(model: nn.Module | None) -> Iterator[None]:
    """Give the model float32 copies of its tensors on the CPU, and undo all changes afterwards."""
    if model is None:
        yield
        return
    with restoring(model):
        for parameter in model.parameters():
            parameter.grad = None
            parameter.data = parameter.data.to("cpu", copy=True)
        for module in model.modules():
            for name, buffer in list(module.named_buffers(recurse=False)):
                setattr(module, name, buffer.to("cpu", copy=True))
        model.float()
        yield
