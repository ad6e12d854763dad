"""An easy task, in every source: tell which of red, green and blue an image has."""

import csv
import io
import itertools
import json
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tests.support import picture

TAGS = ["blue", "green", "red"]
NUMBERS = ["price", "depth"]
# Half the colours come in two shades, which makes more classes than one batch has.
COLOURS = [*itertools.product((30, 220), repeat=3), (30, 30, 150), (150, 30, 30)]
CLASSES = [f"colour{number}" for number in range(len(COLOURS))]


def image_of(number, seed):
    return picture(COLOURS[number], np.random.default_rng([number, seed]), (32, 32))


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
        values = list(target_of(number, self.task).values())
        if not values:
            return image_of(number, seed)
        return image_of(number, seed), values[0] if self.task == "classes" else values


def write(folder, source, part, task):
    """Write one split into the data folder."""
    folder.mkdir(exist_ok=True, parents=True)
    rows = []
    for number, seed in samples(part):
        png = io.BytesIO()
        image_of(number, seed).save(png, "png")
        rows.append((f"{seed}-{number}", png.getvalue(), target_of(number, task)))
    _WRITERS[source](folder, part, rows)


def _write_file(path, content):
    path.parent.mkdir(exist_ok=True, parents=True)
    path.write_bytes(content)


def _folders(folder, part, rows):
    for name, png, target in rows:
        label = CLASSES[int(name.partition("-")[2])] if target else ""
        _write_file(folder / part / label / f"{name}.png", png)


def _csv(folder, part, rows):
    with open(folder / f"{part}.csv", "w", newline="") as file:
        writer = csv.DictWriter(file, ["image", *rows[0][2]])
        writer.writeheader()
        for name, png, target in rows:
            _write_file(folder / "images" / f"{name}.png", png)
            writer.writerow({"image": f"images/{name}.png", **target})


def _parquet(folder, part, rows):
    records = [
        {"image": {"bytes": png, "path": f"{name}.png"}, **target} for name, png, target in rows
    ]
    pq.write_table(pa.Table.from_pylist(records), folder / f"{part}.parquet")


def _webdataset(folder, part, rows):
    with tarfile.open(folder / f"{part}-000000.tar", "w") as shard:
        for name, png, target in rows:
            members = {"png": png, **({"json": json.dumps(target).encode()} if target else {})}
            for extension, content in members.items():
                member = tarfile.TarInfo(f"{name}.{extension}")
                member.size = len(content)
                shard.addfile(member, io.BytesIO(content))


_WRITERS = {"folders": _folders, "csv": _csv, "parquet": _parquet, "webdataset": _webdataset}
