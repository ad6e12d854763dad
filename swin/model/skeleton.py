"""Builds modules whose parameters have a shape but no memory."""

from __future__ import annotations

import contextlib
import threading
from typing import Any, Iterator

from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook


@contextlib.contextmanager
def without_weights() -> Iterator[None]:
    """Put each new parameter on the meta device. Buffers stay real, as no checkpoint has them."""
    thread = threading.current_thread()

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        # A shared parameter is registered twice, and the hook sees other threads' modules too.
        if parameter.is_meta or threading.current_thread() is not thread:
            return parameter
        return nn.Parameter(parameter.detach().to("meta"), parameter.requires_grad)

    with register_module_parameter_registration_hook(to_meta):
        yield
