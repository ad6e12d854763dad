"""Calibration, a five-fold ensemble and `--tta`, on a folder with train/ and val/."""

from __future__ import annotations

import argparse
import logging
import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from finetune import WEIGHTS

import swin
from swin.objectives.base import fit_temperature
from swin.objectives.metrics import Outcomes

HALVINGS = 200


def calibration_error(logits: torch.Tensor, labels: torch.Tensor) -> float:
    confidence, predicted = logits.softmax(1).max(1)
    fields = np.arange(len(labels)), labels.numpy(), predicted.numpy(), confidence.numpy()
    return 100 * Outcomes(*fields).calibration_error()


def halves(title: str, weights: Path, data: Path) -> None:
    """Fit the temperature on a random half of the validation images, and score the other."""
    predictor = swin.load_predictor(weights, opts={"TEST.CALIBRATE": False})
    found = list(predictor.outputs([data / "val"], 1))
    logits = torch.stack([output for _, output in found]).double()
    labels = torch.tensor([predictor.classes.index(Path(s.path).parent.name) for s, _ in found])
    rows = []
    for seed in range(HALVINGS):
        fit, test = np.array_split(np.random.default_rng(seed).permutation(len(labels)), 2)
        temperature = fit_temperature(
            lambda t, fit=fit: F.cross_entropy(logits[fit] / t, labels[fit], reduction="sum")
        )
        errors = [calibration_error(logits[test] / t, labels[test]) for t in (1, temperature)]
        rows.append([temperature, *errors])
    temperature, before, after = np.array(rows).T
    print(
        f"{title}: temperature {temperature.mean():.2f}, expected calibration error "
        f"{before.mean():.2f}% -> {after.mean():.2f}%, lower in {(after < before).sum()} of "
        f"{HALVINGS} halvings",
        flush=True,
    )


def show(title: str, scores: dict[str, float]) -> None:
    print(f"{title}: top-1 {scores['top1']:.2f}, loss {scores['loss']:.4f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--output", type=Path, help="keep the runs here")
    args = parser.parse_args()
    logging.getLogger("swin").setLevel("ERROR")
    with tempfile.TemporaryDirectory() as scratch:
        given = {"data": args.data, "pretrained": WEIGHTS, "output": args.output or scratch}
        for recipe in ("finetune", "probe"):
            run = swin.train(recipe, **given)
            show(recipe, run.metrics[-1])
            halves(recipe, run.last, args.data)
        show("probe with --tta", swin.evaluate(run.last, tta=True))
        folds = swin.cross_validate("probe", folds=5, **given)
        show(f"Out of fold (top-1 +- {folds.std['top1']:.2f})", folds.scores)
        show("Five probes", swin.evaluate([fold.last for fold in folds.runs]))


if __name__ == "__main__":
    main()
