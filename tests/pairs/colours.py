"""An easy task, in every source: tell which of red, green and blue an image or a pixel has."""

import csv
import io
import itertools
import json
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from tests.support import picture

TAGS = ["blue", "green", "red"]
NUMBERS = ["price", "depth"]
# Half the colours come in two shades, which makes more classes than one batch has.
COLOURS = [*itertools.product((30, 220), repeat=3), (30, 30, 150), (150, 30, 30)]
CLASSES = [f"colour{number}" for number in range(len(COLOURS))]


REGIONS = np.array([(40, 40, 40), (220, 60, 40), (50, 200, 90)])  # the colour of each mask value


def image_of(number, seed, task=None):
    rng = np.random.default_rng([number, seed])
    if task != "masks":
        return picture(COLOURS[number], rng, (32, 32))
    pixels = REGIONS[mask_of(number, seed)] + rng.integers(-12, 12, (32, 32, 3))
    return Image.fromarray(pixels.astype(np.uint8))


def mask_of(number, seed):
    """Return two rectangles on a background, in places that only the image can tell."""
    rng = np.random.default_rng([seed, number])
    mask = np.zeros((32, 32), np.uint8)
    for value, left in zip(rng.permutation([1, 2]), (0, 16)):
        top, indent = rng.integers(14), rng.integers(4)
        mask[top : top + 18, left + indent : left + indent + 13] = value
    return np.ascontiguousarray(np.rot90(mask, rng.integers(4)))


def target_of(number, task):
    """Return the columns of that colour's target. `task` is None for an image without one."""
    red, green, blue = COLOURS[number]
    return {
        "classes": {"label": CLASSES[number]},
        "tags": dict(zip(TAGS, (int(value > 100) for value in (blue, green, red)))),
        "one tag": {name: int(name == CLASSES[number]) for name in CLASSES},
        "numbers": {"price": 5000.0 + 10 * red, "depth": blue / 1000},
    }.get(task, {})


def samples(part):
    """Return the colour and the seed of each image of a split."""
    seeds = range(8) if part == "train" else range(100, 102)
    return [(number, seed) for seed in seeds for number in range(len(COLOURS))]


class Colours:
    """A map-style Dataset of one split."""

    def __init__(self, part, task):
        self.samples = samples(part)
        self.task = task
        if task in ("tags", "one tag", "numbers"):
            self.classes = list(target_of(0, task))

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        number, seed = self.samples[index]
        if self.task == "masks":
            return image_of(number, seed, "masks"), mask_of(number, seed)
        values = list(target_of(number, self.task).values())
        if not values:
            return image_of(number, seed)
        return image_of(number, seed), values[0] if self.task == "classes" else values


def write(folder, source, part, task):
    """Write one split into the data folder."""
    folder.mkdir(exist_ok=True, parents=True)
    rows = []
    for number, seed in samples(part):
        target = target_of(number, task)
        if task == "masks":
            target = {"mask": _png(Image.fromarray(mask_of(number, seed)))}
        rows.append((f"{seed}-{number}", _png(image_of(number, seed, task)), target))
    _WRITERS[source](folder, part, rows)


def _png(image):
    file = io.BytesIO()
    image.save(file, "png")
    return file.getvalue()


def _write_file(path, content):
    path.parent.mkdir(exist_ok=True, parents=True)
    path.write_bytes(content)


def _folders(folder, part, rows):
    for name, png, target in rows:
        subfolder = CLASSES[int(name.partition("-")[2])] if target else ""
        if "mask" in target:
            subfolder = "images"
            _write_file(folder / part / "masks" / f"{name}.png", target["mask"])
        _write_file(folder / part / subfolder / f"{name}.png", png)


def _csv(folder, part, rows):
    with open(folder / f"{part}.csv", "w", newline="") as file:
        writer = csv.DictWriter(file, ["image", *rows[0][2]])
        writer.writeheader()
        for name, png, target in rows:
            _write_file(folder / "images" / f"{name}.png", png)
            if "mask" in target:
                _write_file(folder / "masks" / f"{name}.png", target["mask"])
                target = {"mask": f"masks/{name}.png"}
            writer.writerow({"image": f"images/{name}.png", **target})


def _parquet(folder, part, rows):
    records = []
    for name, png, target in rows:
        if "mask" in target:
            target = {"mask": {"bytes": target["mask"], "path": f"{name}.png"}}
        records.append({"image": {"bytes": png, "path": f"{name}.png"}, **target})
    pq.write_table(pa.Table.from_pylist(records), folder / f"{part}.parquet")


def _webdataset(folder, part, rows):
    with tarfile.open(folder / f"{part}-000000.tar", "w") as shard:
        for name, png, target in rows:
            members = {"png": png}
            if "mask" in target:
                members["mask.png"] = target["mask"]
            elif target:
                members["json"] = json.dumps(target).encode()
            for extension, content in members.items():
                member = tarfile.TarInfo(f"{name}.{extension}")
                member.size = len(content)
                shard.addfile(member, io.BytesIO(content))


_WRITERS = {"folders": _folders, "csv": _csv, "parquet": _parquet, "webdataset": _webdataset}
