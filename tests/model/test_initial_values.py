"""The values that a user's block or head gives to its layers survive building the model."""

import pytest
import torch
from torch import nn

from swin.model import Block, Head, SwinTransformer
from swin.model.architecture import Architecture


class Adapted(Block):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.adapter = nn.Linear(32, 32)
        nn.init.zeros_(self.adapter.weight)
        self.mlp.fc2.weight.data.zero_()
        nn.init.constant_(self.attn.proj.bias, -4.0)


class PriorHead(Head):
    def __init__(self, arch):
        super().__init__(arch)
        self.scores = nn.Linear(32, 3)
        nn.init.constant_(self.scores.bias, -4.0)


def test_set_values_are_kept_and_the_others_are_drawn_as_in_the_paper():
    torch.manual_seed(0)
    sizes = {"embed_dim": 32, "depths": (2,), "num_heads": (1,), "window_size": 4}
    model = SwinTransformer(
        Architecture(1, (16, 16), custom_block=Adapted, head=PriorHead, **sizes)
    )
    assert (model.head.scores.bias == -4).all()
    for block in model.blocks():
        assert not block.adapter.weight.any() and not block.mlp.fc2.weight.any()
        assert (block.attn.proj.bias == -4).all() and not block.mlp.fc2.bias.any()
        for layer in (block.attn.qkv, block.attn.proj, block.mlp.fc1):
            assert layer.weight.std().item() == pytest.approx(0.02, rel=0.1)
