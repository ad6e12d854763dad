"""Registers a user's block, which need not be a subclass of ours."""

from __future__ import annotations

import inspect
import re
from dataclasses import dataclass
from typing import Any

from torch import nn

from swin.errors import InputError
from swin.model.architecture import BLOCKS, SHIPPED
from swin.model.blocks import Block, counted_costs
from swin.model.geometry import Cost, Geometry

_ARGUMENTS = ("arch", "stage", "index", "drop", "dropout")


@dataclass(frozen=True)
class CustomBlock:
    """Stands in `BLOCKS` for a user's block class that is not a subclass of `Block`."""

    module: type[nn.Module]
    shrinks = False

    def __getattr__(self, name: str) -> Any:
        """Take the rest of the description, such as `section` and `not_decayed`, from `Block`."""
        if name.startswith("_"):  # as pickle and deepcopy look for their methods here
            raise AttributeError(name)
        return getattr(Block, name)

    def __call__(self, *arguments: Any) -> nn.Module:
        block: Any = self.module(*arguments)
        block.is_registered = True  # so that it gets the drop mask
        block.checkpointing = False
        return block

    def costs(self, arch: Geometry, stage: int, index: int) -> tuple[Cost, Cost]:
        return counted_costs(self.module, arch, stage, index, Block.costs(arch, stage, index))


def register(name: str, block: Any) -> None:
    """Make MODEL.TYPE `name` select the class `block`, after checking its methods' signatures."""
    if not (isinstance(name, str) and re.fullmatch(r"[a-z][a-z0-9_]*", name)):
        raise InputError(f"A block's name is {name!r}; use small letters, digits and underscores.")
    if name in SHIPPED.values():
        raise InputError(
            f"{name!r} is the name of a built-in block. Register yours under another name."
        )
    if not (isinstance(block, type) and issubclass(block, nn.Module)):
        given = repr(block) if isinstance(block, type) else f"a {type(block).__name__} object"
        raise InputError(f"The block {name!r} is {given}; give a subclass of swin.model.Block.")
    _check_signature(block, "__init__", ", ".join(_ARGUMENTS), *_ARGUMENTS)
    _check_signature(block, "forward", "x, keep=None", "x", keep=None)
    entry: Any = block if issubclass(block, Block) else CustomBlock(block)
    BLOCKS[name] = entry


def _check_signature(block: type, method: str, wanted: str, *arguments: Any, **named: Any) -> None:
    signature = inspect.signature(getattr(block, method))
    try:
        signature.bind("self", *arguments, **named)
    except TypeError:
        raise InputError(
            f"{block.__name__}.{method} takes ({', '.join(signature.parameters)}); a block's "
            f"must take (self, {wanted})."
        ) from None
