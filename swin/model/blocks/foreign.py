"""Registers a user's block, which need not be a subclass of ours."""

from __future__ import annotations

import inspect
import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from swin.errors import InputError
from swin.model.architecture import BLOCKS, BlockSpec, Cost
from swin.model.blocks.v1 import Block, counted_costs
from swin.model.drop import LayerDropout
from swin.model.geometry import Geometry

_SHIPPED = tuple(BLOCKS)
_ARGUMENTS = ("arch", "stage", "index", "drop", "dropout")


@dataclass(frozen=True)
class ForeignBlock(BlockSpec):
    """The spec of a module that shares only its constructor's arguments and `forward` with ours."""

    module: type[nn.Module]
    shrinks = False

    def build(self, *arguments: Any) -> nn.Module:
        block: Any = self.module(*arguments)
        block.is_registered = True  # so it gets the drop mask
        block.checkpointing = False
        return block

    def costs(self, arch: Geometry, stage: int, index: int) -> tuple[Cost, Cost]:  # type: ignore[override]
        with torch.random.fork_rng(devices=[]):
            block = self.module(arch, stage, index, LayerDropout(0), 0.0)
        return counted_costs(block, BlockSpec.costs(arch, stage, index))


def is_foreign(module: nn.Module) -> bool:
    """Return whether `ForeignBlock` built the module."""
    return "is_registered" in module.__dict__


def register(name: str, block: Any) -> None:
    """Make MODEL.TYPE `name` choose that class, after checking that a stage can use it."""
    if not (isinstance(name, str) and re.fullmatch(r"[a-z][a-z0-9_]*", name)):
        raise InputError(f"A block's name is {name!r}; use small letters, digits and underscores.")
    if name in _SHIPPED:
        raise InputError(f"{name!r} is one of our own blocks. Register yours under another name.")
    if not (isinstance(block, type) and issubclass(block, nn.Module)):
        found = repr(block) if isinstance(block, type) else f"a {type(block).__name__} object"
        raise InputError(f"The block {name!r} is {found}; give a subclass of swin.model.Block.")
    _check_signature(block, "__init__", ", ".join(_ARGUMENTS), *_ARGUMENTS)
    _check_signature(block, "forward", "x, keep=None", "x", keep=None)
    spec: Any = block if issubclass(block, Block) else ForeignBlock(block)
    BLOCKS[name] = spec


def _check_signature(block: type, method: str, wanted: str, *arguments: Any, **named: Any) -> None:
    signature = inspect.signature(getattr(block, method))
    try:
        signature.bind("self", *arguments, **named)
    except TypeError:
        raise InputError(
            f"{block.__name__}.{method} takes ({', '.join(signature.parameters)}); a block's "
            f"must take (self, {wanted})."
        ) from None
