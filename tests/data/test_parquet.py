"""Parquet as Hugging Face writes it, and the cache from which its images are read."""

import io
import json
import os

import pytest

from swin import RunError
from swin.data import imagenet
from swin.data.tables import parquet as reader
from swin.run.resolve.data import evaluation_data
from tests.data.downloads import (
    config,
    contents,
    expected,
    image,
    images,
    parquet,
    pets,
    read,
    readings,
    refusal,
    targets_by_image,
    write,
)

pyarrow = pytest.importorskip("pyarrow")
files = pytest.importorskip("pyarrow.parquet")

ROWS = pets()
EMBEDDED = [{"bytes": image(n), "path": f"{n}.png"} for n, _ in ROWS]
LABELS = [name for _, name in ROWS]


def written(root, columns, metadata=None, name="train.parquet", **options):
    files.write_table(pyarrow.table(columns, metadata=metadata), out := io.BytesIO(), **options)
    return write(root, {name: out.getvalue()})


def naming(names):
    return {"huggingface": json.dumps({"info": {"features": {"label": {"names": names}}}})}


def assert_pets(data):
    assert sorted(contents(data.train, data.val)) == expected(ROWS)


@pytest.mark.parametrize("with_bytes", [0, 5])
def test_rows_that_have_a_path_and_no_bytes(tmp_path, with_bytes):
    kind = pyarrow.struct([("bytes", pyarrow.binary()), ("path", pyarrow.string())])
    cells = EMBEDDED[:with_bytes]
    cells += [{"bytes": None, "path": str(tmp_path / f"x/{n}.png")} for n in range(with_bytes, 12)]
    write(tmp_path, images("x/{n}.png", ROWS[with_bytes:]))
    assert_pets(read(written(tmp_path, {"image": pyarrow.array(cells, kind), "label": LABELS})))


def test_other_columns_may_be_of_any_type(tmp_path):
    nanoseconds = pyarrow.array([1700000000123456789] * 12, pyarrow.timestamp("ns"))
    columns = {"image": EMBEDDED, "label": LABELS, "taken": nanoseconds, "note": ["long"] * 12}
    columns["exif"] = pyarrow.StructArray.from_arrays([nanoseconds], ["taken"])
    written(tmp_path, columns, {"huggingface": "[" * 100_000}, use_dictionary=False)
    assert_pets(read(tmp_path))


def test_class_labels_that_name_flags_or_numbers_give_those(tmp_path):
    features = {"a": ["present", "absent"], "b": ["no", "yes"], "age": ["18", "30"]}
    described = {"info": {"features": {title: {"names": n} for title, n in features.items()}}}
    columns = {"image": EMBEDDED, **dict.fromkeys(features, [0, 1] * 6)}
    written(tmp_path, columns, {"huggingface": json.dumps(described)})
    tags = read(tmp_path, "DATA.LABEL_COLUMNS", "a,b", targets="tags")
    assert targets_by_image(tags, 2) == [{"a": 1, "b": 0}, {"a": 0, "b": 1}]
    numbers = read(tmp_path, "DATA.LABEL_COLUMNS", "age", targets="numbers")
    assert targets_by_image(numbers, 2) == [{"age": 18}, {"age": 30}]


def test_a_nan_is_no_class(tmp_path):
    written(tmp_path, {"image": EMBEDDED, "label": [0.0, 1.0, float("nan")] * 4})
    assert "row 3" in refusal(tmp_path)


def test_two_classes_of_one_name_stay_apart_in_validation(tmp_path):
    names = ("crane", "dog", "crane")
    written(tmp_path, {"image": EMBEDDED[:9], "label": [0, 1, 2] * 3}, naming(names))
    written(tmp_path, {"image": EMBEDDED[9:], "label": [0, 1, 2]}, naming(names), "val.parquet")
    val = read(tmp_path).val
    assert (val.classes, val.labels.tolist()) == (["crane", "dog", "crane #2"], [0, 1, 2])
    assert val.matched_to(names, "an earlier checkpoint").labels.tolist() == [0, 1, 2]


def test_imagenets_descriptions_are_matched_to_its_synsets(tmp_path):
    synsets = imagenet.synsets(1000)
    descriptions = imagenet.readable(synsets)
    numbers = [0, 134, 517, 999] * 3  # 134 and 517 are the cranes
    written(tmp_path, {"image": EMBEDDED, "label": numbers}, naming(descriptions), "val.parquet")
    split = evaluation_data(config(tmp_path), None)
    assert split.matched_to(synsets[::-1], "the weights").labels.tolist() == [
        999 - n for n in numbers
    ]
    split = evaluation_data(config(tmp_path), {"classes": descriptions, "config": {}})
    assert split.matched_to(descriptions, "a checkpoint").labels.tolist() == numbers


@pytest.mark.parametrize("name", ["data/train-0000{}-of-00004.parquet", "train/{}-of-4.parquet"])
def test_missing_shards_are_named(tmp_path, name):
    write(tmp_path, {name.format(0): parquet(ROWS[:6]), name.format(2): parquet(ROWS[6:])})
    (data,) = readings(tmp_path, words=["missing: 1, 3"])
    assert_pets(data)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """The folder in which even a small file's images are kept."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(reader, "MIN_KEPT_BYTES", 0)
    return tmp_path / "cache/swin/parquet"


@pytest.mark.parametrize("compression", ["none", "snappy", "zstd"])
def test_images_are_unpacked_once_and_again_after_damage_or_a_change(
    tmp_path, cache, monkeypatch, compression
):
    root = written(tmp_path / "data", {"image": EMBEDDED, "label": LABELS}, compression=compression)
    passes = []
    unpack = reader._images
    monkeypatch.setattr(reader, "_images", lambda *given: passes.append(1) or unpack(*given))
    for _ in range(2):
        assert_pets(read(root))
    assert len(passes) == 1

    (path,) = cache.glob("*/images")
    path.write_bytes(path.read_bytes()[10:])
    assert_pets(read(root))
    written(root, {"image": EMBEDDED[::-1], "label": LABELS[::-1]}, compression=compression)
    os.utime(root / "train.parquet", (0, 0))
    assert_pets(read(root))
    assert len(passes) == 3 and list(cache.glob("*/images")) == [path]


def test_the_cache_is_private_and_drops_what_has_long_been_unused(tmp_path, cache):
    for name in ("unused", "recent"):
        (cache / name).mkdir(parents=True)
    os.utime(cache / "unused", (0, 0))
    assert_pets(read(written(tmp_path / "data", {"image": EMBEDDED, "label": LABELS})))
    (path,) = cache.glob("*/images")
    assert path.parent.stat().st_mode & 0o077 == 0
    assert {folder.name for folder in cache.iterdir()} == {"recent", path.parent.name}


def test_a_file_that_unpacks_to_many_times_its_size_is_refused(tmp_path):
    padded = [{**image, "bytes": image["bytes"] + bytes(2**22)} for image in EMBEDDED]
    root = written(tmp_path, {"image": padded, "label": LABELS}, compression="zstd")
    assert "50 times its size" in refusal(root)


def test_an_interrupted_unpacking_leaves_nothing_to_misread(tmp_path, cache, monkeypatch):
    root = write(tmp_path / "data", {"train.parquet": parquet(ROWS)})

    def interrupted(paths, leaf):
        yield image(0)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(reader, "_images", interrupted)
        read(root)
    assert [path.name for path in cache.glob("*/*")] == ["lock"]
    assert_pets(read(root))


def test_a_cache_that_cannot_be_written_names_its_variable(tmp_path, cache):
    write(tmp_path, {"data/train.parquet": parquet(ROWS), "cache": "a file"})
    with pytest.raises(RunError, match="XDG_CACHE_HOME"):
        read(tmp_path / "data")


def test_unpacking_shows_its_progress(tmp_path, cache, monkeypatch):
    shown = []

    class Bar:
        def update(self, title, step, status):
            shown.append(status)

        def close(self):
            shown.append("closed")

    monkeypatch.setattr(reader, "open_bar", lambda steps: Bar())
    read(write(tmp_path / "data", {"train.parquet": parquet(ROWS)}))
    assert shown == ["12 of 12 images", "closed"]


@pytest.mark.slow
def test_a_run_with_workers_resumes_exactly_although_the_cache_is_deleted(project, tmp_path, cache):
    rows = pets(60)
    project.data = write(tmp_path / "folders", images("{c}/{n}.png", rows))
    project.train(tag="folders").ok()
    project.data = write(tmp_path / "data", {"train.parquet": parquet(rows)})
    workers = ["DATA.NUM_WORKERS", 2]
    project.train("--max-steps", 3, opts=workers).ok()
    (path,) = cache.glob("*/images")
    path.unlink()
    assert "Unpacking 60 images" in project.train(opts=workers).ok().out
    project.assert_same_run("default", "folders")
