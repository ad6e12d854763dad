"""A damaged checkpoint loads the same tensors or is refused."""

import io
import os
import random
import zipfile

import numpy as np
import pytest
import torch

import swin
from swin.data import imagenet
from swin.errors import DamagedFile, InputError
from swin.formats import checkpoint
from swin.formats.files import read_file
from swin.utils import compat
from tests.support import assert_equal, cli

PLACES = int(os.environ.get("SWIN_TEST_DAMAGES", 600))


@pytest.fixture
def small(best, tmp_path):
    """A real checkpoint with few tensors, so that headers are most of it."""
    content = torch.load(best, weights_only=True)
    content["model"] = {name: content["model"][name] for name in list(content["model"])[:6]}
    content["config"] = {"TRAIN": {}, "MODEL": {}}
    checkpoint.write(content, tmp_path / "small.pth")
    return tmp_path / "small.pth"


def regions(content):
    """The members' headers, the directory, the records that end it, and everything."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        starts = [member.header_offset for member in archive.infolist()]
        headers = [start + n for start in starts for n in range(48)]
        directory = range(archive.start_dir, len(content))
    return headers, directory, directory[-98:], range(len(content))


def damaged(content, place, rng):
    changed, kind = bytearray(content), rng.random()
    if kind < 0.7:
        changed[place] ^= 1 << rng.randrange(8)
    elif kind < 0.9:
        length = len(changed[place : place + rng.choice([1, 2, 4, 8, 512])])
        changed[place : place + length] = bytes([rng.choice([0, 255])]) * length
    else:
        del changed[place : rng.choice([place + 1, len(content)])]
    return changed


def test_damage_anywhere(small):
    content, expected = small.read_bytes(), checkpoint.read(small)
    rng, places, refused = random.Random(0), regions(content), 0
    for number in range(PLACES):
        place = rng.choice(places[number % len(places)])
        small.write_bytes(damaged(content, place, rng))
        try:
            found = checkpoint.read(small)
        except DamagedFile:  # and no other refusal, or a resume would not take the one before
            refused += 1
        else:
            assert_equal(found, expected, f"byte {place}")
    print(f"{refused} of {PLACES} refused")
    assert PLACES / 2 < refused < PLACES


def test_a_tensor_marked_as_a_folder(small):
    content = bytearray(small.read_bytes())
    entry = content.rindex(b"PK\x01\x02", 0, content.rindex(b"/data/0"))
    content[entry + 38] ^= 0x10
    small.write_bytes(content)
    cli("eval", "--checkpoint", small).refused("damaged", "data/0")


@pytest.mark.parametrize("allocate", [lambda: torch.empty(2**50), lambda: bytearray(2**50)])
def test_a_checkpoint_that_does_not_fit_the_memory_is_not_damaged(
    project, finished, monkeypatch, allocate
):
    project.folder().mkdir(parents=True)
    (project.folder() / "last.pth").write_bytes((finished.folder() / "last.pth").read_bytes())
    monkeypatch.setattr(torch, "load", lambda *args, **options: allocate())
    assert "damaged" not in project.train().refused("Out of memory", code=1).err
    assert (project.folder() / "last.pth").exists()


@pytest.mark.skipif(not compat.PICKLE_ALLOW_LIST, reason="older versions allow no further class")
def test_numpy_numbers_open_and_other_classes_do_not(tmp_path):
    numbers = {"a": np.float64(81.2), "b": np.float32(0.5), "c": np.int64(3), "d": np.bool_(True)}
    torch.save(numbers, tmp_path / "theirs.pth")
    assert read_file(tmp_path / "theirs.pth") == numbers
    torch.save({"rng": random.Random(0)}, tmp_path / "theirs.pth")
    with pytest.raises(InputError, match="needs the class"):
        read_file(tmp_path / "theirs.pth")


def test_below_torch_2_6_a_foreign_pickle_must_be_trusted(best, tmp_path, monkeypatch):
    monkeypatch.setattr(compat, "PICKLE_ALLOW_LIST", False)
    monkeypatch.delenv("SWIN_TRUST_PICKLES", raising=False)
    model = swin.load_model(best)
    swin.save(model, tmp_path / "saved.pth")
    swin.export(model, "official", tmp_path / "bare.safetensors")
    assert read_file(tmp_path / "saved.pth") and read_file(tmp_path / "bare.safetensors")
    for is_zip in (True, False):
        torch.save({"a": 1}, tmp_path / "theirs.pth", _use_new_zipfile_serialization=is_zip)
        with pytest.raises(swin.InputError, match="SWIN_TRUST_PICKLES=1"):
            read_file(tmp_path / "theirs.pth")
    monkeypatch.setenv("SWIN_TRUST_PICKLES", "1")
    assert read_file(tmp_path / "theirs.pth") == {"a": 1}


def test_the_22k_names_are_microsofts():
    names = imagenet.synsets(21_841)
    described = imagenet.readable([names[9205], names[15027]])
    assert [name.split(",")[0] for name in described] == ["chipboard", "knothole"]
    assert len(set(names)) == 21_841
