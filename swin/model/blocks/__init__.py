"""A file for each kind of block."""

from typing import Any

from swin.model.architecture import BlockSpec, BlockSpecMlp, BlockSpecMoe, BlockSpecV2
from swin.model.blocks.foreign import ForeignBlock
from swin.model.blocks.mlp import BlockMlp
from swin.model.blocks.moe import BlockMoe
from swin.model.blocks.v1 import Block
from swin.model.blocks.v2 import BlockV2

__all__ = ["Block", "block_class"]

_MODULES = {BlockSpec: Block, BlockSpecV2: BlockV2, BlockSpecMlp: BlockMlp, BlockSpecMoe: BlockMoe}


def block_class(spec: Any) -> Any:
    """Return what builds the block that a spec describes. A subclass of `Block` is its own spec."""
    if isinstance(spec, ForeignBlock):
        return spec.build
    return _MODULES.get(spec, spec)
