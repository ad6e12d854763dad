"""A file for each kind of block."""

from swin.architecture.blocks import BlockSpec, BlockSpecV2
from swin.model.blocks.v1 import Block
from swin.model.blocks.v2 import BlockV2

__all__ = ["Block", "block_class"]


def block_class(spec: "type[BlockSpec]") -> "type[Block]":
    """Return the module that a spec describes. A registered block is its own spec."""
    return spec if issubclass(spec, Block) else {BlockSpec: Block, BlockSpecV2: BlockV2}[spec]
