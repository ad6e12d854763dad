"""Images with every kind of target, and a plain loop that learns from them."""

import csv

import numpy as np
import torch
from PIL import Image

import swin
from tests.support import picture

MEAN = torch.tensor([0.485, 0.456, 0.406])[:, None, None]
STD = torch.tensor([0.229, 0.224, 0.225])[:, None, None]

TAGS = ["MODEL.TASK", "multilabel", "DATA.LABEL_COLUMNS", "red,green,blue"]
NUMBERS = ["MODEL.TASK", "regression", "DATA.LABEL_COLUMNS", "price,depth"]
# No randomness is left but the order, which does not matter within a batch.
PLAIN = {
    **dict.fromkeys(("AUG.MIXUP", "AUG.CUTMIX", "AUG.REPROB", "AUG.HFLIP", "AUG.COLOR_JITTER"), 0),
    **dict.fromkeys(("MODEL.DROP_PATH_RATE", "TRAIN.WEIGHT_DECAY", "TRAIN.CLIP_GRAD"), 0),
    "AUG.AUTO_AUGMENT": "none",
    "AUG.CROP_SCALE": [1, 1],
    "AUG.CROP_RATIO": [1, 1],
    "TRAIN.OPTIMIZER.NAME": "sgd",
    "TRAIN.BASE_LR": 0.05,
    "TRAIN.EPOCHS": 4,
}


def write_table(folder, name, count, seed):
    """A picture's tags and numbers follow from its colour. Every fifth cell of two is empty."""
    rng, rows = np.random.default_rng(seed), []
    (folder / "images").mkdir(exist_ok=True, parents=True)
    for number in range(count):
        has = rng.random(3) < (0.5, 0.3, 0.6)
        colour = np.where(has, 190, 60) + rng.uniform(-20, 20, 3)
        picture(colour, rng, (32, 32)).save(folder / "images" / f"{name}{number}.png")
        row = dict(zip(("red", "green", "blue"), has.astype(int)))
        row.update(price=round(5000 + 10 * colour[0], 1), depth=round(colour[2] / 1000, 5))
        if number % 5 == 2:
            row.update(green="", depth="")
        rows.append({"image": f"images/{name}{number}.png", **row})
    with open(folder / f"{name}.csv", "w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)


def read_table(path, columns):
    """The images' paths, and the columns with NaN for an empty cell."""
    rows = list(csv.DictReader(path.read_text().splitlines()))
    values = [[float(row[name] or "nan") for name in columns] for row in rows]
    return [path.parent / row["image"] for row in rows], torch.tensor(values)


def normalised(images):
    arrays = [i if isinstance(i, np.ndarray) else np.array(Image.open(i)) for i in images]
    return (torch.from_numpy(np.stack(arrays)).permute(0, 3, 1, 2) / 255 - MEAN) / STD


def first_model(run):
    """The weights that the run began with."""
    torch.manual_seed(0)
    return swin.build_model(
        swin.load_config(run.folder / "config.yaml", ["MODEL.KERNELS", "plain"])
    )


def assert_plain_loop_agrees(run, loss_of):
    """For a run in `PLAIN` whose batch is its whole set. `loss_of` takes the model."""
    model = first_model(run)
    optimizer = torch.optim.SGD(model.parameters(), 0.0, momentum=0.9, nesterov=True)
    lines = [line for line in run.metrics if line["split"] == "train"]
    assert len(lines) == PLAIN["TRAIN.EPOCHS"]
    for line in lines:
        optimizer.param_groups[0]["lr"] = line["lr"]
        optimizer.zero_grad()
        loss = loss_of(model)
        loss.backward()
        optimizer.step()
        np.testing.assert_allclose(line["loss"], loss.item(), rtol=2e-5)
    found = torch.load(run.last, weights_only=True)["model"]
    torch.testing.assert_close(found, model.state_dict(), atol=2e-5, rtol=0)
