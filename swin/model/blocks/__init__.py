"""A file for each kind of block."""

from typing import Any

from swin.architecture.blocks import BlockSpec, BlockSpecV2
from swin.model.blocks.foreign import ForeignBlock
from swin.model.blocks.v1 import Block
from swin.model.blocks.v2 import BlockV2

__all__ = ["Block", "block_class"]


def block_class(spec: Any) -> Any:
    """Return what builds the block that a spec describes. A subclass of `Block` is its own spec."""
    if isinstance(spec, ForeignBlock):
        return spec.build
    return {BlockSpec: Block, BlockSpecV2: BlockV2}.get(spec, spec)
