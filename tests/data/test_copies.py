"""Copies are found whatever their size or format, and look-alikes are not taken for copies."""

import io

import numpy as np
import pytest
from PIL import Image

import swin
from swin.data import copies
from swin.data.sources.builtin import SAMPLE, fashion
from swin.data.split import Split
from tests.data.downloads import class_folders, read, write
from tests.support.images import write_classes, write_strips


def photo(seed):
    """Return a smooth random picture, which survives resizing as a photo does."""
    pixels = np.random.default_rng(seed).integers(0, 256, (9, 12, 3), np.uint8)
    return Image.fromarray(pixels).resize((240, 180), Image.Resampling.BICUBIC)


def saved(image, form="JPEG", **options):
    image.save(out := io.BytesIO(), form, **options)
    return out.getvalue()


def originals(root, contents):
    write(root, {f"a/{number:04}.jpg": content for number, content in enumerate(contents)})
    return copies.find_copies(class_folders(root)).originals.tolist()


def test_a_picture_is_found_in_any_size_and_format(tmp_path, monkeypatch):
    first = photo(0)
    forms = [saved(first), saved(first), saved(first, "PNG"), saved(first, "WEBP")]
    forms += [saved(first.resize(size)) for size in [(120, 90), (224, 224), (480, 360)]]
    contents = [*forms, saved(photo(1)), b"", b""]
    assert originals(tmp_path, contents) == [0] * 7 + [7, 8, 9]
    monkeypatch.setattr(copies, "MAX_DECODED_IMAGES", 9)
    assert originals(tmp_path, contents) == [0, 0, *range(2, 10)]


def test_a_small_mark_makes_another_picture(tmp_path):
    marked = [photo(0) for _ in range(6)]
    for number, image in enumerate(marked):
        image.paste("white" if number % 2 else "black", (30 * number, 50, 30 * number + 5, 55))
    assert originals(tmp_path, map(saved, marked)) == list(range(6))


@pytest.mark.parametrize("generate", [write_classes, write_strips])
def test_noise_on_one_background_is_distinct(tmp_path, generate):
    assert copies.find_copies(class_folders(generate(tmp_path, 40))).originals.tolist() == [
        *range(40)
    ]


def test_fashion_mnist_does_not_collapse(tmp_path):
    pixels = fashion(SAMPLE, True).store.pixels[:1000]
    assert len(set(originals(tmp_path, (saved(Image.fromarray(x)) for x in pixels)))) >= 997


@pytest.mark.parametrize("seed", range(3))
def test_copies_stay_on_one_side_of_a_hold_out(tmp_path, seed):
    files = {
        f"{'ab'[n % 2]}/{n}-{width}.jpg": saved(photo(n).resize((width, 150)))
        for n in range(16)
        for width in (160, 200)
    }
    data = read(write(tmp_path, files), "SEED", seed, "DATA.COPIES", "group")
    train, val = (
        {split.location(n).rpartition("-")[0] for n in range(len(split))}
        for split in (data.train, data.val)
    )
    assert not train & val and len(val) == len(set(data.val.groups)) == 2
    assert data.notes["copies"].startswith("16 images")


def test_a_copy_in_a_validation_split_is_counted_and_not_scored(tmp_path):
    files = {f"{'train' if n < 6 else 'val'}/{n % 2}/{n}.png": photo(n) for n in range(10)}
    write(tmp_path, {name: saved(image, "PNG") for name, image in files.items()})
    write(tmp_path, {"val/0/web.jpg": saved(photo(0).resize((120, 90)))})
    data = read(tmp_path, "DATA.COPIES", "group")
    assert len(data.val) == 4 and data.notes["copies"].startswith("1 of the 5")
    assert len(read(tmp_path, "DATA.COPIES", "keep").val) == 5


def test_patients_who_share_a_copy_are_one_group():
    split = Split("", None, np.zeros(5, np.int32), [], groups=np.array(list("aabcd")))
    merged = copies.with_copies_grouped(split, np.array([0, 1, 2, 1, 2]))
    assert "".join(merged.groups) == "aabab"


def test_a_resized_copy_in_the_test_split_is_not_scored(project, tmp_path):
    parts = ["train"] * 24 + ["val"] * 2 + ["test"] * 4
    files = {f"{part}/{n % 2}/{n}.jpg": saved(photo(n)) for n, part in enumerate(parts)}
    files["test/0/web.jpg"] = saved(photo(0).resize((120, 90)))
    project.data = write(tmp_path / "photos", files)
    project.train("--max-steps", 1).ok()
    assert swin.evaluate(project.folder() / "last.pth", split="test")["images"] == 4
