"""Labels come back the same from every source and spelling, or are refused until keys say more."""

import csv
import io
import json
import random
from dataclasses import dataclass
from math import nan
from typing import NamedTuple

import numpy as np
import pytest
from PIL import Image

from swin import InputError
from tests.data.downloads import image, read, targets_by_image, tarred, write
from tests.support import slow

IMAGES = 64
LATE = 55  # the first row in which a late class or column appears
NAMES = ["cat", "niño", "polar bear", "tench, Tinca", "猫", "○", "×", '12" pipe', "it's", "Soße"]


@dataclass
class Drawn:
    kind: str
    names: list  # the last may repeat the first
    targets: list  # for each image, an index, or a value or None for each name

    @property
    def classes(self):
        return [n + " #2" * (n in self.names[:i]) for i, n in enumerate(self.names)]

    @property
    def repeats(self):
        return len(set(self.names)) < len(self.names)

    @property
    def has_gaps(self):
        return self.kind != "class" and any(None in row for row in self.targets)


def drawn(seed):
    draw = random.Random(seed)
    kind = ["class", "tags", "tags", "numbers"][seed % 4]
    names = draw.sample(NAMES, draw.randint(2, 4))
    if draw.random() < 0.25:
        names.append(names[0])
    count = len(names)
    if kind == "class":
        rows = [n % (count - 1) if n < LATE else (n + 1) % count for n in range(IMAGES)]
        return Drawn(kind, names, rows)
    gaps = draw.choice([0, 0.2])

    def value(row, column):
        if column == count - 1 and row < LATE:
            return None if gaps or kind == "numbers" else 0
        if column and row < IMAGES - 2 and draw.random() < gaps:
            return None
        if kind == "numbers":
            return draw.randint(-400, 400) / 4
        return row % 2 if row >= IMAGES - 2 else draw.randint(0, 1)

    return Drawn(kind, names, [[value(r, c) for c in range(count)] for r in range(IMAGES)])


class Spelled(NamedTuple):
    titles: list
    rows: list  # (the image's number, its values)
    names: list = ()  # which the source must give apart from the rows
    keys: list = ()  # which say all that a reader could need to know


def one_column(values, **more):
    return Spelled(["label"], [(n, [value]) for n, value in enumerate(values)], **more)


def columns(d, rows, *keys):
    chosen = [] if d.repeats else ["DATA.LABEL_COLUMNS", json.dumps(d.names, ensure_ascii=False)]
    return Spelled(d.names, list(enumerate(rows)), keys=[*chosen, *keys])


def class_spellings(d):
    one_hot = [[int(n == index) for n in range(len(d.names))] for index in d.targets]
    yield "index", one_column(d.targets, names=d.names)
    yield "real index", one_column(map(float, d.targets), names=d.names)
    yield "one-hot vector", one_column(one_hot, names=d.names)
    yield "one-hot columns", columns(d, one_hot)
    if not d.repeats:
        yield "name", one_column(d.names[index] for index in d.targets)
        yield "list of a name", one_column([d.names[index]] for index in d.targets)


def tag_spellings(d):
    def recoded(no, yes, unknown=None):
        return [[{0: no, 1: yes, None: unknown}[value] for value in row] for row in d.targets]

    unknown = "DATA.BLANK_LABEL", "missing"
    minus = "DATA.UNCERTAIN_LABEL", "absent"
    yield "0 and 1", columns(d, d.targets)
    yield "truth values", columns(d, recoded(False, True))
    yield "-1 and 1", columns(d, recoded(-1, 1), *unknown, *minus)
    yield "vector", one_column(recoded(0.0, 1.0), names=d.names)
    yield "vector of -1 and 1", one_column(recoded(-1, 1), names=d.names, keys=[*unknown, *minus])
    chexpert = "DATA.BLANK_LABEL", "absent", "DATA.UNCERTAIN_LABEL", "missing"
    yield "1, -1 and blank", columns(d, recoded(None, 1.0, -1.0), *chexpert)
    indices = [[n for n, value in enumerate(row) if value] for row in d.targets]
    if not d.has_gaps:
        yield "list of indices", one_column(indices, names=d.names)
        spaced = [" ".join(map(str, row)) for row in d.targets]
        yield "spaced vector", one_column(spaced, names=d.names)
    if d.repeats:
        return
    pairs = [(n, pair) for n, row in enumerate(d.targets) for pair in zip(d.names, row)]
    verified = [(n, list(pair)) for n, pair in pairs if pair[1] is not None]
    yield "verified rows", Spelled(["LabelName", "Confidence"], verified)
    if d.has_gaps:
        return
    lists = [[d.names[index] for index in row] for row in indices]
    bars = ["DATA.LABEL_SEPARATOR", "|"]
    yield "list of names", one_column(lists)
    yield "names in a cell", one_column(map("|".join, lists), keys=bars)
    rows = [(n, [name]) for n, row in enumerate(lists) for name in row or [None]]
    yield "a row for each tag", Spelled(["label"], rows, keys=bars)


def number_spellings(d):
    if not d.repeats:
        yield "columns", columns(d, d.targets)
    yield "vector", one_column(d.targets, names=d.names)


def has_one_row_each(spelled):
    return len(spelled.rows) == IMAGES


def records(spelled):
    """Return each row's fields, or None if titles repeat, as a mapping cannot hold them."""
    if len(set(spelled.titles)) < len(spelled.titles):
        return None
    return [(n, dict(zip(spelled.titles, values))) for n, values in spelled.rows]


def with_names(files, spelled):
    return {**files, "classes.txt": "\n".join(spelled.names)} if spelled.names else files


def as_csv(spelled, draw):
    text = io.StringIO(newline="")
    writer = csv.writer(text, delimiter=draw.choice(",;\t"))
    missing = draw.choice(["", "NA", "nan"]) if len(spelled.titles) > 2 else ""
    writer.writerow(["image", *spelled.titles])
    for n, values in spelled.rows:
        writer.writerow([f"images/{n}.png", *(missing if v is None else v for v in values)])
    content = text.getvalue().encode(draw.choice(["utf-8", "utf-8-sig", "utf-16"]))
    return with_names({"train.csv": content}, spelled)


def as_json_lines(spelled, draw):
    lines = [
        {"file_name": f"images/{n}.png", **{k: v for k, v in fields.items() if v is not None}}
        for n, fields in records(spelled) or ()
    ]
    text = "\n".join(json.dumps(line, ensure_ascii=draw.random() < 0.5) for line in lines)
    return text and with_names({"train.jsonl": text}, spelled)


def as_parquet(spelled, draw):
    pyarrow, files = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    if not records(spelled):
        return None
    form = draw.choice(
        [
            lambda n: {"bytes": image(n), "path": f"{n}.png"},
            lambda n: {"bytes": image(n), "path": None},
            lambda n: {"bytes": None, "path": f"images/{n}.png"},
            lambda n: f"images/{n}.png",
        ]
    )
    rows = [{"image": form(n), **fields} for n, fields in records(spelled)]
    features = {"label": {"names": spelled.names}} if spelled.names else {}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    files.write_table(pyarrow.Table.from_pylist(rows, metadata=metadata), out := io.BytesIO(), 20)
    return {"train.parquet": out.getvalue()}


def as_shards(spelled, draw):
    if not (records(spelled) and has_one_row_each(spelled)):
        return None
    shards = [{}, {}]
    for n, fields in records(spelled):
        given = {title: value for title, value in fields.items() if value is not None}
        shards[n >= 30].update({f"{n}.png": image(n), f"{n}.json": json.dumps(given)})
    return with_names({f"train-{n}.tar": tarred(s) for n, s in enumerate(shards)}, spelled)


class Items(list):
    classes = None


def as_dataset(spelled, draw):
    if spelled.titles != ["label"] or not has_one_row_each(spelled):
        return None
    if spelled.names and isinstance(spelled.rows[0][1][0], str):  # Text targets are names.
        return None
    items = Items((Image.open(io.BytesIO(image(n))), target) for n, (target,) in spelled.rows)
    items.classes = spelled.names
    return items


def as_folders(spelled, draw):
    if spelled.keys or not all(isinstance(row[0], str) for _, row in spelled.rows):
        return None
    is_plain = spelled.titles == ["label"] and not spelled.names
    return is_plain and {f"train/{name}/{n}.png": image(n) for n, (name,) in spelled.rows}


@pytest.mark.parametrize("seed", [*range(8), *map(slow, range(8, 40))])
def test_every_source_and_spelling_gives_the_same_targets(tmp_path, seed):
    d = drawn(seed)
    if d.kind == "class":
        wanted = [d.classes[index] for index in d.targets]
    else:
        rows = ([nan if value is None else value for value in row] for row in d.targets)
        wanted = [dict(zip(d.classes, row)) for row in rows]
    spellings = {"class": class_spellings, "tags": tag_spellings, "numbers": number_spellings}
    pictures = write(tmp_path / "images", {f"{n}.png": image(n) for n in range(IMAGES)})
    draw = random.Random(seed)
    checked = 0
    for name, spelled in spellings[d.kind](d):
        for source in (as_csv, as_json_lines, as_parquet, as_shards, as_dataset, as_folders):
            if not (written := source(spelled, draw)):
                continue
            path, options = "", {"data": written}
            if isinstance(written, dict):
                path, options = write(tmp_path / f"{name} {source.__name__}", written), {}
                (path / "images").symlink_to(pictures)
            try:
                data = read(path, targets=d.kind, **options)
            except InputError:
                data = read(path, *spelled.keys, targets=d.kind, **options)
            case = f"{name}, {source.__name__}"
            assert sorted(data.train.classes) == sorted(d.classes), case
            np.testing.assert_equal(targets_by_image(data, IMAGES), wanted, case)
            checked += 1
    assert checked >= 5
