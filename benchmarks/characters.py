"""Reads printed Chinese characters in an unseen font, with the full softmax and a tenth of it."""

from __future__ import annotations

import argparse
import logging
import tempfile

import numpy as np
from PIL import Image, ImageDraw, ImageFont

import swin

CLASSES, DRAWINGS = 1000, 3  # of each character in each font
RECIPE = {
    "DATA.DATASET": "imagenet",
    "DATA.BATCH_SIZE": 50,
    "MODEL.DROP_PATH_RATE": 0,
    "MODEL.SWIN": {"PATCH_SIZE": 8, "EMBED_DIM": 128, "DEPTHS": [2], "NUM_HEADS": [4]},
    "TRAIN": {"EPOCHS": 8, "EVAL_FREQ": 8, "BASE_LR": 0.2, "WEIGHT_DECAY": 1e-4},
    "TRAIN.OPTIMIZER.NAME": "sgd",
    "AUG": {"HFLIP": 0, "SHIFT": 0, "REPROB": 0},
}


def characters() -> list[str]:
    """From GB 2312's first level, which every Chinese font has."""
    codes = (bytes([0xB0 + n // 94, 0xA1 + n % 94]) for n in range(CLASSES))
    return [code.decode("gb2312") for code in codes]


def drawn(paths: list[str], rng: np.random.Generator) -> list[tuple[np.ndarray, str]]:
    items = []
    for path in paths:
        fonts = [ImageFont.truetype(path, size) for size in range(26, 31)]
        for character in characters() * DRAWINGS:
            image, font = Image.new("L", (32, 32)), fonts[rng.integers(len(fonts))]
            left, top, right, bottom = font.getbbox(character)
            corner = rng.uniform(15, 17, 2) - ((left + right) / 2, (top + bottom) / 2)
            ImageDraw.Draw(image).text(tuple(corner), character, 255, font)
            items.append((np.array(image.rotate(rng.uniform(-4, 4), Image.BILINEAR)), character))
    return items


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--train", nargs="+", required=True, metavar="FONT")
    parser.add_argument("--val", nargs="+", required=True, metavar="FONT")
    args, rng = parser.parse_args(), np.random.default_rng(0)
    logging.getLogger("swin").setLevel("WARNING")
    data = {"data": drawn(args.train, rng), "val_data": drawn(args.val, rng)}
    for sampled in (0, CLASSES // 10):
        with tempfile.TemporaryDirectory() as output:
            opts = {**RECIPE, "MODEL.HEAD.SAMPLED_CLASSES": sampled}
            top1 = swin.train("fashion_mnist", opts, output=output, **data).metrics[-1]["top1"]
        print(
            f"{sampled or CLASSES:,} of {CLASSES:,} classes in an update: {top1:.2f}%", flush=True
        )


if __name__ == "__main__":
    main()
