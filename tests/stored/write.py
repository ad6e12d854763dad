"""Writes the stored runs of a release, each with the answers that the release gave.

Run `python -m tests.stored.write` once for each release, and commit the folder that it names.
Every later release must give those answers, so never write a folder again, and never change
the images, a run's data path or `changed_model`. Only public calls are used here.
"""

import contextlib
import csv
import json
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import torch
import yaml
from PIL import Image
from torch import nn

import swin

FIXTURES = Path(__file__).resolve().parents[1] / "fixtures"
# An epoch has four updates. A run stops within its second, and later continues into its third.
STOPPED_AT, CONTINUED_TO = 6, 10
FOLDS = 2

SHAPE = {"EMBED_DIM": 4, "DEPTHS": [2, 1], "NUM_HEADS": [1, 2], "WINDOW_SIZE": 2, "MLP_RATIO": 2}
COMMON = {
    "PRINT_FREQ": 1,
    "PRECISION": ["float", "float"],
    "MODEL.DEVICE": "cpu",
    "MODEL.DROP_PATH_RATE": 0.2,
    "MODEL.SWIN": SHAPE,
    "DATA.IMG_SIZE": 16,
    "DATA.BATCH_SIZE": 6,
    "DATA.NUM_WORKERS": 0,
    "DATA.DATA_PATH": "data/classes",
    # These two follow the versions of timm and Pillow, which a stored answer must not.
    "AUG.AUTO_AUGMENT": "none",
    "AUG.COLOR_JITTER": 0,
    "TRAIN.EPOCHS": 4,
    "TRAIN.WARMUP_EPOCHS": 0.5,
    "TRAIN.BASE_LR": 0.01,
    "TRAIN.LR_REFERENCE_BATCH": 0,
    "TRAIN.EMA_DECAY": 0.9,
}
TABLE = {"DATA.DATA_PATH": "data/table", "DATA.IMAGE_COLUMN": "image"}
# What each stored run sets beside COMMON. The first is the teacher of `distillation`.
RUNS = {
    "classification": {"TEST.CALIBRATE": True},
    "multilabel": {
        **TABLE,
        "MODEL.TASK": "multilabel",
        "DATA.LABEL_COLUMNS": ["red", "green", "blue"],
    },
    "regression": {**TABLE, "MODEL.TASK": "regression", "DATA.LABEL_COLUMNS": ["price", "depth"]},
    "simmim": {"MODEL.TASK": "simmim", "DATA.MASK_PATCH_SIZE": 8, "DATA.MASK_RATIO": 0.5},
    "sampled": {
        "MODEL.HEAD.SAMPLED_CLASSES": 7,
        "DATA.BATCH_SIZE": 3,
        "DATA.DATA_PATH": "data/many",
    },
    "distillation": {"TRAIN.DISTILL.TEACHER": "teacher.pth", "TRAIN.DISTILL.TEMPERATURE": 2},
    "segmentation": {
        "MODEL.TASK": "segmentation",
        "MODEL.SEG.CHANNELS": 4,
        "DATA.DATA_PATH": "data/scenes",
        "TEST.SLIDING_WINDOW": True,
        "DATA.BATCH_SIZE": 3,
        "TRAIN.BALANCE": "loss",
    },
    "experts": {
        "MODEL.TYPE": "swin_moe",
        "MODEL.SWIN": {},
        "MODEL.SWIN_MOE": {**SHAPE, "MOE_BLOCKS": [[1], [0]], "NUM_EXPERTS": 3, "GROUP_SIZE": 2},
    },
    "own_model": {},
    "folds": {"DATA.BATCH_SIZE": 3, "TRAIN.EPOCHS": 2},
}


def noise(seed, shape):
    """Return numbers from -24 to 23, which NumPy's legacy generator keeps the same for ever."""
    return np.random.RandomState(seed).randint(-24, 24, shape)


def colour_of(number):
    """Return one of twelve distinct colours."""
    return np.array([(number * 5 % 12), (number * 7 + 3) % 12, (number + 6) % 12]) * 17 + 30


def save_image(pixels, path):
    """Write a BMP, whose bytes follow no compression library, as a resume compares those."""
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels.astype(np.uint8)).save(path.with_suffix(".bmp"))


def write_classes(folder, classes, counts):
    """Write a folder for each class, and deal each split's count of images to them in turn."""
    for seed, (split, count) in enumerate(counts.items()):
        for number in range(count):
            label = number % classes
            pixels = colour_of(label) + noise(100 * seed + number, (20, 24, 3))
            save_image(pixels, folder / split / f"colour{label:02}" / f"{split}{number:02}")


def write_table(folder, counts):
    """Write tables whose tags and numbers follow from each image's colour."""
    for seed, (split, count) in enumerate(counts.items()):
        rows = [["image", "red", "green", "blue", "price", "depth"]]
        for number in range(count):
            colour, name = colour_of(number), f"images/{split}{number:02}.bmp"
            save_image(colour + noise(100 * seed + number, (20, 24, 3)), folder / name)
            rows.append([name, *(colour > 120).astype(int), 500 + colour[0], colour[2] / 100])
        (folder / f"{split}.csv").write_text("".join(",".join(map(str, r)) + "\n" for r in rows))


def write_scenes(folder, counts):
    """Write images of two rectangles on a background, with their masks."""
    for seed, (split, count) in enumerate(counts.items()):
        for number in range(count):
            mask = np.zeros((20, 24), int)
            mask[number : number + 10, 2:10] = 1
            mask[8:18, 12 + number : 19 + number] = 2
            colours = np.stack([colour_of(label) for label in range(3)])
            pixels = colours[mask] + noise(100 * seed + number, (20, 24, 3))
            save_image(pixels, folder / split / "images" / f"{split}{number}")
            save_image(mask, folder / split / "masks" / f"{split}{number}")


def write_data(folder):
    """Write the images of every stored run into `folder/data`."""
    write_classes(folder / "data/classes", 3, {"train": 24, "val": 6})
    write_classes(folder / "data/many", 12, {"train": 12, "val": 12})
    write_table(folder / "data/table", {"train": 24, "val": 8})
    write_scenes(folder / "data/scenes", {"train": 6, "val": 2})


def changed_model(name):
    """Return the `model` argument of a run: for `own_model` a changed Swin, and otherwise None."""
    if name != "own_model":
        return None
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = swin.build_model(swin.load_config("config.yaml", {"MODEL.NUM_CLASSES": 3}))
        for block in model.blocks():
            block.mlp.act = nn.SiLU()
        width = model.head.in_features
        model.head = nn.Sequential(nn.BatchNorm1d(width), nn.Linear(width, 3))
    # The BatchNorm cancels this bias, so AdamW would move it by rounding errors alone.
    model.norm.bias.requires_grad_(False)
    return model


@contextlib.contextmanager
def working_in(folder):
    """Change the directory for a while, as the configs name their files relative to it."""
    before = os.getcwd()
    os.chdir(folder)
    try:
        yield
    finally:
        os.chdir(before)


def scores(name, checkpoint):
    """Return a checkpoint's scores on the validation images in the current directory."""
    data = {**COMMON, **RUNS[name]}["DATA.DATA_PATH"]
    return swin.evaluate(checkpoint, data, model=changed_model(name))


def answers(name, checkpoint):
    """Return what a checkpoint answers: scores, embeddings and, but for SimMIM, predictions."""
    images = [(colour_of(n) + noise(900 + n, (20, 24, 3))).astype(np.uint8) for n in range(2)]
    predictor = swin.load_predictor(checkpoint, model=changed_model(name))
    found = {
        "scores": scores(name, checkpoint),
        "embeddings": predictor.embed(images).tolist(),
    }
    if name == "segmentation":
        masks = [result["mask"] for result in predictor.predict(images)]
        found["masks"] = [["".join(map(str, row)) for row in mask.tolist()] for mask in masks]
    elif name != "simmim":
        found["predictions"] = predictor.predict(images, top_k=3)
    return found


def module_answers(name, checkpoint):
    """Return the classes of a checkpoint's module, and the norm of each of its tensors."""
    model = swin.load_model(checkpoint, model=changed_model(name))
    tensors = {key: value.double() for key, value in model.state_dict().items()}
    return {
        "classes": list(model.classes),
        "norms": {key: value.norm().item() for key, value in tensors.items()},
    }


def training_losses(run):
    """Return the loss of each update after the one at which the stored run stopped."""
    lines = [line for line in run.metrics if line["split"] == "train"]
    return [line["loss"] for line in lines if line["step"] > STOPPED_AT]


def continue_run(name):
    """Resume the run in the current directory, and return its losses and its new scores."""
    # The second start reads what this release wrote of the stored run.
    for steps in (STOPPED_AT + 1, CONTINUED_TO):
        run = swin.train("config.yaml", max_steps=steps, model=changed_model(name))
    return {"losses": training_losses(run), "scores": scores(name, run.last)}


def continue_folds():
    """Finish the cross-validation in the current directory, and return its results."""
    folds = swin.cross_validate("config.yaml", folds=FOLDS)
    with open(folds.predictions, newline="") as file:
        rows = list(csv.DictReader(file))
    return {
        "losses": [training_losses(run) for run in folds.runs],
        "scores": folds.scores,
        "fold_scores": folds.fold_scores,
        "fold_of": {Path(row["path"]).name: int(row["fold"]) for row in rows},
    }


def write_config(name):
    """Write the run's `config.yaml` into the current directory."""
    nested = {}
    for key, value in {**COMMON, "MODEL.NAME": name, **RUNS[name]}.items():
        *sections, last = key.split(".")
        node = nested
        for section in sections:
            node = node.setdefault(section, {})
        node[last] = value
    Path("config.yaml").write_text(yaml.safe_dump(json.loads(json.dumps(nested))))


def interrupt_folds():
    """Train until the first fold has finished and the second has made STOPPED_AT updates."""
    for fold, steps in enumerate((None, STOPPED_AT)):
        opts = {"DATA.FOLDS": FOLDS, "DATA.FOLD": fold}
        swin.train("config.yaml", opts, tag=f"default-fold{fold}", max_steps=steps)


def write_run(name, fixture):
    """Train one run in the current directory, and store it with its answers in `fixture`."""
    write_config(name)
    fixture.mkdir(parents=True)
    shutil.copy("config.yaml", fixture)
    if name == "distillation":
        shutil.copy(fixture.parent / "classification/default/last.pth", "teacher.pth")
    if name == "folds":
        interrupt_folds()
    else:
        swin.train("config.yaml", max_steps=STOPPED_AT, model=changed_model(name))
    for folder in Path("output", name).iterdir():
        (fixture / folder.name).mkdir()
        for file in ("last.pth", "best.pth", "config.yaml", "metrics.jsonl"):
            shutil.copy(folder / file, fixture / folder.name)
    last = min(Path("output", name).glob("*/last.pth"))
    expected = {
        "module": module_answers(name, last),
        "best_scores": scores(name, last.with_name("best.pth")),
        "answers": answers(name, last),
        "continued": continue_folds() if name == "folds" else continue_run(name),
    }
    (fixture / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")


def main():
    """Write the stored runs of the installed release."""
    release = FIXTURES / f"release_{swin.__version__.replace('.', '_')}"
    if release.exists():
        raise SystemExit(f"{release} exists, and a release's stored runs never change.")
    with tempfile.TemporaryDirectory() as scratch, working_in(scratch):
        write_data(Path())
        for name in RUNS:
            write_run(name, release / name)
    print(f"Wrote {release}")


if __name__ == "__main__":
    main()
