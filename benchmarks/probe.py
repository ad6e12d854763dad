"""`--cfg probe` beside scikit-learn and beside `eval`, and how well it finds wrong labels."""

from __future__ import annotations

import argparse
import csv
import logging
import tempfile
from pathlib import Path

import numpy as np
import torch
from finetune import WEIGHTS, ours, timed
from sklearn.linear_model import LogisticRegressionCV
from sklearn.metrics import accuracy_score, balanced_accuracy_score

import swin
from swin.objectives.classification import Classification
from swin.objectives.parts import Task
from swin.run.probe import fit_probe


def linked(folder: Path, paths: list[Path], labels: np.ndarray) -> Path:
    for number, (path, label) in enumerate(zip(paths, labels)):
        (folder / label).mkdir(parents=True, exist_ok=True)
        (folder / label / f"{number}{path.suffix}").symlink_to(path.resolve())
    return folder


def compare_fits(features: np.ndarray, labels: np.ndarray, is_train: np.ndarray) -> None:
    """The lopsided set keeps ever fewer images of each later class."""
    names, numbers = np.unique(labels, return_inverse=True)
    place = np.array([(numbers[:row] == number).sum() for row, number in enumerate(numbers)])
    kept = np.geomspace(is_train.sum() / len(names), 6, len(names))
    for title, rows, balanced in (
        ("All images", is_train, False),
        ("Lopsided", is_train & (place < kept[numbers]), False),
        ("Lopsided, balanced", is_train & (place < kept[numbers]), True),
    ):
        x, y, unseen = features[rows], numbers[rows], features[~is_train]
        objective = Classification(Task(names.tolist(), balances_loss=balanced))
        objective.fit_targets(y)
        probe = fit_probe(objective, torch.from_numpy(x), y, seed=0)
        weights = "balanced" if balanced else None
        peer = LogisticRegressionCV(class_weight=weights, max_iter=2000, scoring="neg_log_loss")
        answers = (unseen @ probe.weight.numpy().T + probe.bias.numpy()).argmax(1)
        score = balanced_accuracy_score if balanced else accuracy_score
        found = [score(numbers[~is_train], a) for a in (answers, peer.fit(x, y).predict(unseen))]
        print(f"{title} ({len(y)}): swin {found[0]:.2%}, scikit-learn {found[1]:.2%}", flush=True)


def plant_errors(best: Path, paths: list[Path], labels: np.ndarray, scratch: Path) -> None:
    """Judged by the probe's features, which have seen no label."""
    rng, changed = np.random.default_rng(0), labels.copy()
    wrong = rng.choice(len(labels), len(labels) // 20, replace=False)
    for row in wrong:
        changed[row] = rng.choice(sorted(set(labels) - {labels[row]}))
    linked(scratch / "planted" / "train", paths, changed)
    opts = {"DATA.VAL": best.parents[3] / "val"}
    swin.evaluate(best, scratch / "planted", opts=opts, split="train", report=scratch / "report")
    rows = list(csv.DictReader((scratch / "report" / "suspects.csv").read_text().splitlines()))
    first = {int(Path(row["path"]).stem) for row in rows[: len(rows) // 10]}
    print(f"{len(first & set(wrong))} of {len(wrong)} wrong labels are in the first {len(first)}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="with train/ and val/, a folder for each class")
    data = parser.parse_args().data
    logging.getLogger("swin").setLevel("ERROR")
    paths = sorted(data.glob("train/*/*")) + sorted(data.glob("val/*/*"))
    labels = np.array([path.parent.name for path in paths])
    is_train = np.array([path.parts[-3] == "train" for path in paths])
    compare_fits(swin.load_predictor(WEIGHTS).embed(paths), labels, is_train)

    with tempfile.TemporaryDirectory() as folder:
        scratch, count = Path(folder), is_train.sum()
        top1, seconds = ours("probe", data, scratch / "output", "SEED", 0)
        best = scratch / "output/probe/default/best.pth"
        every = linked(scratch / "every", paths, labels)
        _, evaluating = timed("-m", "swin", "eval", "--checkpoint", best, "--data-path", every)
        print(f"probe: {top1:.2f}% in {seconds:.0f} s, {seconds / evaluating:.2f}x one eval")
        linked(scratch / "val", paths[count:], labels[count:])
        plant_errors(best, paths[:count], labels[:count], scratch)


if __name__ == "__main__":
    main()
