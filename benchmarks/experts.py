"""Trains the quickstart as a small Swin-MoE and as its dense twin, and prints their scores."""

from __future__ import annotations

import argparse
import tempfile

import swin

SHAPE = {"EMBED_DIM": 48, "DEPTHS": [2, 2], "NUM_HEADS": [3, 6], "WINDOW_SIZE": 4}
EXPERTS = {"MOE_BLOCKS": [[-1], [1]], "NUM_EXPERTS": 4}
SIDES = {
    "dense": {},
    "experts": EXPERTS,
    "groups of 64": {**EXPERTS, "GROUP_SIZE": 64},
    "two choices": {**EXPERTS, "TOP_VALUE": 2, "NORMALIZE_GATE": True},
}


def scores(keys: dict[str, object], seed: int) -> dict[str, float]:
    opts = {"SEED": seed, "MODEL.TYPE": "swin_moe", "MODEL.SWIN_MOE": {**SHAPE, **keys}}
    with tempfile.TemporaryDirectory() as output:
        return swin.train("quickstart", opts, output=output).metrics[-1]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=2)
    for seed in range(parser.parse_args().seeds):
        for side, keys in SIDES.items():
            last = scores(keys, seed)
            print(f"seed {seed}, {side}: top-1 {last['top1']:.1f}%, loss {last['loss']:.3f}")
