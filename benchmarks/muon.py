"""The time of one update of Muon, beside AdamW's and that of one image's forward and backward."""

from __future__ import annotations

import argparse
import timeit
from typing import Callable

import torch

import swin
from swin.engine.optim import NamedOptimizer, OptimizerRecipe, parameter_groups
from swin.utils import host

BATCH = 8


def seconds(work: Callable[[], object]) -> float:
    return min(timeit.repeat(work, number=1, repeat=4))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cfg")
    parser.add_argument("--batch", type=int, default=BATCH)
    parser.add_argument("--parts", nargs="+", default=["blocks"])
    args = parser.parse_args()
    opts = {"MODEL.PRETRAINED": "", "MODEL.NUM_CLASSES": 10}
    model = swin.build_model(swin.load_config(args.cfg, opts)).train()
    images = torch.randn(args.batch, *model.arch.input_shape)

    def forward_and_backward() -> None:
        with swin.autocast():
            outputs = model(images)
        outputs.float().square().mean().backward()

    with host.keeping_freed_memory():
        image = seconds(forward_and_backward) / args.batch
        for name in ("adamw", "muon"):
            recipe = OptimizerRecipe(name, parameter_groups(model, 0.05, 1.0, args.parts))
            parameters = dict(model.named_parameters())
            fast_bfloat16 = host.has_native_bfloat16()
            update = seconds(
                NamedOptimizer(recipe, parameters, {"fused": True}, fast_bfloat16).torch.step
            )
            print(f"{name}: {update * 1e3:.1f} ms, the time of {update / image:.1f} images")


if __name__ == "__main__":
    main()
