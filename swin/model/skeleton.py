"""Builds modules whose parameters have a shape but no memory."""

from __future__ import annotations

import contextlib
from typing import Any, Iterator

from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook


@contextlib.contextmanager
def without_weights() -> Iterator[None]:
    """Put each new parameter on the meta device. Buffers stay real, as no checkpoint has them."""

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        if parameter.is_meta:  # it is registered again, under a second name
            return parameter
        return nn.Parameter(parameter.detach().to("meta"), parameter.requires_grad)

    with register_module_parameter_registration_hook(to_meta):
        yield
