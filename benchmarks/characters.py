"""Reads printed Chinese characters with the full softmax, and with a tenth of it."""

from __future__ import annotations

import argparse
import logging
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

import swin

CONFIG = Path(__file__).with_name("small_swin.yaml")
CLASSES, DRAWINGS = 1000, 3  # of each character in each font
RECIPE = {
    "DATA.DATASET": "imagenet",
    "DATA.BATCH_SIZE": 50,
    "MODEL.DROP_PATH_RATE": 0,
    "MODEL.SWIN": {"PATCH_SIZE": 8, "EMBED_DIM": 128, "DEPTHS": [2], "NUM_HEADS": [4]},
    "TRAIN": {"EVAL_FREQ": 1000, "WEIGHT_DECAY": 1e-4},
    "AUG": {"HFLIP": 0, "SHIFT": 0, "REPROB": 0},
}
RATES = {"adamw": 2e-3, "sgd": 0.2}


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
    parser.add_argument("--epochs", type=int, default=24)
    parser.add_argument("--optimizer", choices=RATES, default="adamw")
    parser.add_argument("--sampled", type=int, nargs="+", default=[0, CLASSES // 10], metavar="K")
    args, rng = parser.parse_args(), np.random.default_rng(0)
    logging.getLogger("swin").setLevel("WARNING")
    train, unseen, fresh = (drawn(fonts, rng) for fonts in (args.train, args.val, args.train))
    print("| Classes in an update | New drawings, training fonts | Unseen fonts |\n|--:|--:|--:|")
    for sampled in args.sampled:
        with tempfile.TemporaryDirectory() as output:
            opts = {
                **RECIPE,
                "TRAIN.EPOCHS": args.epochs,
                "TRAIN.OPTIMIZER.NAME": args.optimizer,
                "TRAIN.BASE_LR": RATES[args.optimizer],
                "MODEL.HEAD.SAMPLED_CLASSES": sampled,
            }
            run = swin.train(CONFIG, opts, data=train, val_data=unseen, output=output)
            scores = swin.evaluate(run.last, fresh)["top1"], run.metrics[-1]["top1"]
        print(f"| {sampled or CLASSES:,} | {scores[0]:.2f} | {scores[1]:.2f} |", flush=True)


if __name__ == "__main__":
    main()
