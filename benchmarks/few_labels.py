"""Fashion-MNIST with 100 labels a class: from scratch, after SimMIM, and from a teacher.

To choose a recipe, give it the folder that `fashion_holdout.py` writes.
"""

from __future__ import annotations

import argparse
import logging
import tempfile
from pathlib import Path
from statistics import mean
from typing import Any

import numpy as np
from fashion_holdout import read_split, write_idx

import swin

CONFIG = Path(__file__).with_name("small_swin.yaml")
LABELS_PER_CLASS = 100
# Half the width of that config, which is the teacher.
SMALL = {"MODEL.SWIN.EMBED_DIM": 32, "MODEL.SWIN.NUM_HEADS": [2, 4]}
TEACHER = {"TRAIN.EPOCHS": 2}
FEW = {"TRAIN.EPOCHS": 40, "TRAIN.BASE_LR": 8e-3, "TRAIN.WARMUP_EPOCHS": 3, "DATA.BATCH_SIZE": 100}
SIMMIM = {
    "MODEL.TASK": "simmim",
    "DATA.MASK_PATCH_SIZE": 8,
    "TRAIN.EPOCHS": 2,
    "TRAIN.WARMUP_EPOCHS": 0.1,
    "MODEL.DROP_PATH_RATE": 0,
    "AUG.REPROB": 0,
}
STUDENT = {"TRAIN.DISTILL.WEIGHT": 1, "TRAIN.EPOCHS": 1, "TRAIN.WARMUP_EPOCHS": 0.1}


def train(scratch: Path, tag: str, data: Path, opts: dict[str, Any]) -> Path:
    """The last weights, as nothing may be chosen on the test images."""
    once = {"TRAIN.EVAL_FREQ": 1000, "SAVE_FREQ": 1000, "PRECISION": "float"}
    return swin.train(CONFIG, {**once, **opts}, data=data, output=scratch, tag=tag).last


def write_set(folder: Path, images: np.ndarray, labels: np.ndarray) -> Path:
    """A run needs a validation split, whose scores go unused."""
    write_idx(folder, "train", images, labels)
    write_idx(folder, "t10k", 255 - images[:100], labels[:100])
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("fashion", type=Path, help="the folder of the four idx files")
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    logging.getLogger("swin").setLevel("ERROR")
    images, labels = read_split(args.fashion, "train")
    scores: dict[str, list[float]] = {}

    def score(name: str, weights: Path) -> None:
        scores.setdefault(name, []).append(swin.evaluate(weights, args.fashion)["top1"])
        print(f"{name}: {scores[name][-1]:.2f}", flush=True)

    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        unlabelled = write_set(scratch / "unlabelled", images, 0 * labels)
        teacher = train(scratch, "teacher", write_set(scratch / "all", images, labels), TEACHER)
        score("The teacher, on all labels", teacher)
        for seed in range(args.seeds):
            order = np.random.default_rng(seed).permutation(len(labels))
            rows = np.concatenate([order[labels[order] == n][:LABELS_PER_CLASS] for n in range(10)])
            few = write_set(scratch / f"few{seed}", images[rows], labels[rows])
            small = {**SMALL, "SEED": seed}
            score("From scratch", train(scratch, f"scratch{seed}", few, {**small, **FEW}))
            start = train(scratch, f"simmim{seed}", unlabelled, {**small, **SIMMIM})
            tuning = {**small, **FEW, "MODEL.PRETRAINED": start}
            score("SimMIM, then fine-tuning", train(scratch, f"tuned{seed}", few, tuning))
            taught = {**small, **STUDENT, "TRAIN.DISTILL.TEACHER": teacher}
            score("The teacher's student", train(scratch, f"student{seed}", unlabelled, taught))

    print("\n| | Top-1 | Each seed |\n|---|--:|---|")
    for name, values in scores.items():
        print(f"| {name} | {mean(values):.2f} | {', '.join(f'{v:.2f}' for v in values)} |")


if __name__ == "__main__":
    main()
