"""Small data sets, and what training reads from them."""

import functools
import io
import json
import re
import shlex
import tarfile
import zipfile

import numpy as np
import pytest
from PIL import Image

from swin import InputError
from swin.config import load
from swin.data.index import Reader
from swin.data.layouts.root import DataRoot
from swin.data.loader import Shard
from swin.data.spec import DataSpec
from swin.run.build import build_objective, training_loader
from swin.run.resolve.data import training_data

PETS = ("cat", "dog", "fox")


@functools.lru_cache(maxsize=None)
def image(number):
    """A PNG that no other number gives."""
    pixels = np.random.default_rng(number).integers(0, 256, (8, 8, 3), np.uint8)
    Image.fromarray(pixels).save(out := io.BytesIO(), "PNG")
    return out.getvalue()


def pets(count=12, start=0):
    """(number, class) pairs."""
    return [(number, PETS[number % 3]) for number in range(start, start + count)]


def images(pattern, rows):
    return {pattern.format(n=number, c=name): image(number) for number, name in rows}


def table(header, pattern, rows):
    lines = [pattern.format(n=number, c=name, k=number % 3) for number, name in rows]
    return "".join(f"{line}\n" for line in [header, *lines] if line)


def _bytes(content):
    return content.encode() if isinstance(content, str) else content


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(_bytes(content))
    return root


def zipped(files):
    with zipfile.ZipFile(out := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return out.getvalue()


def tarred(files):
    """`files` is a mapping, or pairs of a name and its content."""
    with tarfile.open(fileobj=(out := io.BytesIO()), mode="w") as archive:
        for name, content in files.items() if isinstance(files, dict) else files:
            member = tarfile.TarInfo(name)
            member.size = len(_bytes(content))
            archive.addfile(member, io.BytesIO(_bytes(content)))
    return out.getvalue()


def parquet(rows, names=PETS, labelled=True):
    """As `datasets` writes an Image and a ClassLabel."""
    pyarrow, files = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    features = {"image": {"_type": "Image"}, "label": {"names": names, "_type": "ClassLabel"}}
    columns = {
        "image": [{"bytes": image(number), "path": f"{number}.png"} for number, _ in rows],
        "label": [names.index(name) if labelled else -1 for _, name in rows],
    }
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    files.write_table(pyarrow.table(columns, metadata=metadata), out := io.BytesIO(), 5)
    return out.getvalue()


def config(path, *opts):
    return load("swin_t", ["DATA.DATA_PATH", str(path), *opts])


def read(path, *opts, **options):
    return training_data(config(path, *opts), **options)[1]


def class_folders(path):
    """Return all images of a folder of class folders, as one split."""
    return split_of(path, "")


def split_of(path, name):
    """Return one split in the order of its source."""
    return Reader(DataRoot(path, DataSpec())).read(name)


def loader_of(cfg, split, global_batch):
    """Return the loader with which a run of that config would train on the split."""
    cfg = load(cfg)
    return training_loader(cfg, split, Shard(), global_batch, build_objective(cfg))


def refusal(path, *opts, **options):
    """Return the message of a refusal that offers no keys. Others are for `readings`."""
    message = _message(path, *opts, **options)
    assert not offered(message), message
    return message


def readings(path, *opts, words=(), **options):
    """Expect a refusal with these words, and read the data with each set of keys that it offers."""
    message = _message(path, *opts, **options)
    assert offered(message) and all(word in message for word in words), message
    found = []
    for keys in offered(message):
        task = dict(zip(keys[::2], keys[1::2])).get("MODEL.TASK")
        kind = {"targets": {"multilabel": "tags", "regression": "numbers"}[task]} if task else {}
        found.append(read(path, *opts, *keys, **{**options, **kind}))
    return found


def _message(path, *opts, **options):
    with pytest.raises(InputError) as caught:
        read(path, *opts, **options)
    return str(caught.value)


def offered(message):
    """The keys that a message gives to paste."""
    return [shlex.split(keys) for keys in re.findall("`--opts (.*?)`", message)]


def contents(*splits):
    """Each image's bytes and its class or targets, in order."""
    return [
        (
            split.store.read(split.row(index)),
            split.classes[label] if label.ndim == 0 and split.classes else label.tolist(),
        )
        for split in splits
        for index, label in enumerate(split.labels)
    ]


def targets_by_image(data, count):
    """Return the class, or the values by name, of `image(0)`, `image(1)` and so on."""
    found = {}
    for split in (data.train, data.val):
        for index, label in enumerate(split.labels):
            pixels = split.store.open(split.row(index), False, 64).decode(3).tobytes()
            named = dict(zip(split.classes, label.tolist())) if label.ndim else split.classes[label]
            assert pixels not in found
            found[pixels] = named
    return [found[Image.open(io.BytesIO(image(n))).tobytes()] for n in range(count)]


def expected(rows):
    return sorted((image(number), name) for number, name in rows)
