"""Downloads as they come: read rightly and quietly, or refused with keys that then work."""

import gc
import json
import os
import random
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

from swin.config import nest
from swin.data.io.filenames import TRAIN
from swin.data.io.stores import Names
from swin.errors import InputError, RunError
from swin.run.resolve.data import evaluation_data, image_column, listed_images, training_data
from tests.data.downloads import (
    PETS,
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
    split_of,
    table,
    tarred,
    write,
    zipped,
)
from tests.support import ROOT

A, B, C = pets(), pets(6, 100), pets(6, 200)
CLASS_FOLDERS = {**images("train/{c}/{n}.png", A), **images("val/{c}/{n}.png", B)}


def one_hot(rows):
    lines = [f"{n}.png, " + ", ".join(str(int(c == p)) for p in PETS) for n, c in rows]
    return "\n".join(["filename, cat, dog, fox", *lines])


def json_lines(rows):
    return "\n".join(json.dumps({"file_name": f"{n % 2}/{n}.png", "label": c}) for n, c in rows)


def inside(folder, files):
    return {f"{folder}/{name}": content for name, content in files.items()}


WITH_VALIDATION = {
    "class folders": CLASS_FOLDERS,
    "enclosed": {**inside("pets/v1", CLASS_FOLDERS), "README.txt": "Pets"},
    "doubled": {
        **images("seg_train/seg_train/{c}/{n}.png", A),
        **images("seg_val/seg_val/{c}/{n}.png", B),
        **images("seg_pred/seg_pred/{n}.png", C),
    },
    "a table that agrees": {**CLASS_FOLDERS, "all.csv": table("file,kind", "{n}.png,{k}", A + B)},
    "ids that both splits use": {
        **images("train_images/{n}.png", A),
        **{f"val_images/{n - 100}.png": image(n) for n, _ in B},
        "train.csv": table("id,label", "{n},{c}", A),
        "val.csv": table("id,label", "{n},{c}", [(n - 100, c) for n, c in B]),
    },
    "Roboflow": {
        **images("train/{n}.png", A),
        **images("valid/{n}.png", B),
        "train/_classes.csv": one_hot(A),
        "valid/_classes.csv": one_hot(B),
        "README.roboflow.txt": "Exported on 1 May, at 10:00",
    },
    "metadata.jsonl": {
        **{f"train/{n % 2}/{n}.png": image(n) for n, _ in A},
        **{f"validation/{n % 2}/{n}.png": image(n) for n, _ in B},
        "train/metadata.jsonl": json_lines(A),
        "validation/metadata.jsonl": json_lines(B),
    },
    "mmpretrain": {
        **images("train/{c}/{n}.png", A),
        **images("val/{n}.png", B),
        "meta/train.txt": table("", "{c}/{n}.png {k}", A),
        "meta/val.txt": table("", "{n}.png {k}", B),
    },
    "Food-101": {
        **images("images/{c}/{n}.png", A + B),
        "meta/train.txt": table("", "{c}/{n}", A),
        "meta/val.txt": table("", "{c}/{n}", B),
    },
    "Caffe": {
        **images("train/{c}/{n}.png", A),
        **images("val/{n}.png", B),
        "val.txt": table("", "{n}.png {k}", B),
    },
    "Tiny ImageNet": {
        **images("train/{c}/images/{n}.png", A),
        **images("val/images/{n}.png", B),
        **images("test/images/{n}.png", C),
        "train/cat/cat_boxes.txt": "0.png\t0\t0\t7\t7\n",
        "val/val_annotations.txt": table("", "{n}.png\t{c}\t0\t1\t7\t7", B),
        "wnids.txt": "cat\ndog\nfox\n",
    },
    "a split column": {
        **images("photos/{n}.png", A + B + C),
        "data.csv": table("file,label,split", "{n}.png,{c},train", A)
        + table("", "{n}.png,{c},valid", B)
        + table("", "{n}.png,,test", C),
    },
    "one table for two folders": {
        **images("train/{n}.png", A),
        **images("val/{n}.png", B),
        "labels.csv": table("id,breed", "{n},{c}", A + B),
    },
    "paths of another machine": {
        **CLASS_FOLDERS,
        "train.csv": table("path,label", "C:\\data\\train\\{c}\\{n}.png,{c}", A),
    },
}
KAGGLE = {**images("train_images/{n}.png", A), **images("test_images/{n}.png", C)}
WITH_HOLD_OUT = {
    "Kaggle": {
        **KAGGLE,
        "train.csv": table("id_code,diagnosis", "{n},{c}", A),
        "test.csv": table("id_code,width", "{n},8", C),
        "sample_submission.csv": table("id_code,diagnosis", "{n},cat", C),
    },
    "one folder for both": {
        **images("images/{n}.png", A + C),
        "train.csv": table("image_id,label", "{n},{c}", A),
        "test.csv": table("image_id", "{n}", C),
    },
    "a flat test folder": {**images("train/{c}/{n}.png", A), **images("test/{n}.png", C)},
    "an enclosed test folder": {**images("train/{c}/{n}.png", A), **images("test/all/{n}.png", C)},
    "subfolders in classes": {f"{c}/{n % 2}/{n}.png": image(n) for n, c in A},
    "a spaced header": {
        **images("{n}.png", A),
        "labels.txt": table("file size label", "{n}.png 8 {c}", A),
    },
}


def packed(root, files, packing):
    if packing is None:
        return write(root / "data", files)
    name = "archive.zip" if packing is zipped else "archive.tar"
    return write(root, {name: packing(files)}) / name


@pytest.mark.parametrize("packing", [None, zipped, tarred])
@pytest.mark.parametrize("layout", [*WITH_VALIDATION, *WITH_HOLD_OUT])
def test_common_downloads_need_no_keys_and_get_no_warning(tmp_path, caplog, layout, packing):
    path = packed(tmp_path, {**WITH_VALIDATION, **WITH_HOLD_OUT}[layout], packing)
    cfg, data = training_data(config(path))
    if layout in WITH_VALIDATION:
        assert sorted(contents(data.train)) == expected(A)
        assert sorted(contents(data.val)) == expected(B)
    else:
        assert sorted(contents(data.train, data.val)) == expected(A)
    checkpoint = {"run": data.identity, "config": nest(cfg.values), "classes": data.train.classes}
    for name, split in (("train", data.train), ("val", data.val)):
        again = evaluation_data(cfg, checkpoint, split=name).matched_to(PETS, "the model")
        assert sorted(contents(again)) == sorted(contents(split))
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


@pytest.mark.parametrize("seed", range(4))
def test_every_packing_in_any_order_gives_one_run(tmp_path, seed):
    draw = random.Random(seed)
    rows = [(number, draw.choice(PETS)) for number in draw.sample(range(2000), 30)]

    def shuffled():
        return draw.sample(rows, len(rows))

    def samples(part):
        labels = {f"{n}.output.cls": str(PETS.index(c)) for n, c in part}
        return tarred({**images("{n}.input.png", part), **labels})

    layouts = [
        {"a.zip": zipped(images("pets/{c}/{n}.png", shuffled()))},
        {"train.tar": tarred(images("./{c}/{n}.png", shuffled()))},
        {
            f"train/{name}.tar": tarred(images("{n}.png", [r for r in rows if r[1] == name]))
            for name in PETS
        },
        {**images("x/{n}.png", rows), "train.csv": table("id,label", "{n},{c}", shuffled())},
        {
            "train.zip": zipped(images("train/{n}.png", rows)),
            "train.csv": table("id,label", "{n},{c}", shuffled()),
        },
        {
            "s-0.tar": samples(rows[:9]),
            "s-1.tar": samples(rows[9:]),
            "classes.txt": "cat\ndog\nfox",
        },
        {
            "data/train-00000-of-00002.parquet": parquet(rows[:9]),
            "data/train-00001-of-00002.parquet": parquet(rows[9:]),
            "data/test-00000-of-00001.parquet": parquet(C, labelled=False),
        },
    ]
    plain = read(write(tmp_path / "folders", images("{c}/{n}.png", rows)))
    for number, files in enumerate(layouts):
        data = read(write(tmp_path / str(number), files))
        assert data.train.classes == plain.train.classes, number
        assert contents(data.train, data.val) == contents(plain.train, plain.val), number


UNCLEAR = {
    "a table that corrects folders": {
        **{f"{PETS[n % 2]}/{n}.png": image(n) for n, _ in A},
        "fixed.csv": table("file,label", "{n}.png,{c}", A),
    },
    "a flat test among classes": {**images("{c}/{n}.png", A), **images("test/{n}.png", C)},
    "splits with other names": {
        **images("learn/{c}/{n}.png", A[:9]),
        **images("holdout/{c}/{n}.png", A[9:]),
    },
    "folds": {f"fold{n // 3}/{c}/{n}.png": image(n) for n, c in A},
    "two training tables": {
        **images("{n}.png", A),
        "train.csv": table("", "{n}.png,{c}", A),
        "train.txt": table("", "{n}.png {k}", A),
    },
    "an id in two folders": {
        **images("a/{n}.png", A),
        **{f"b/{n}.png": image(n + 50) for n, _ in A},
        "labels.csv": table("id,label", "{n},{c}", A),
    },
    "two images in a sample": {
        "a.tar": tarred(
            {
                **images("{n}.left.png", A),
                **{f"{n}.right.png": image(99) for n, _ in A},
                **{f"{n}.cls": c for n, c in A},
            }
        )
    },
}


def assert_labelled_by_folder(data, root):
    tops = {path.read_bytes(): path.relative_to(root).parts[0] for path in root.rglob("*.png")}
    assert sorted(contents(data.train, data.val)) == sorted(tops.items())


@pytest.mark.parametrize("layout", UNCLEAR)
def test_a_refusal_gives_keys_that_work(tmp_path, layout):
    first, *others = readings(write(tmp_path, UNCLEAR[layout]))
    assert sorted(contents(first.train, first.val)) == expected(A)
    for data in others:  # The other reading takes the folders at the top as the classes.
        assert_labelled_by_folder(data, tmp_path)


@pytest.mark.parametrize(
    "names",
    [
        ("bus", "car", "train"),
        ("bus", "test", "train"),
        ("bus", "freight_train", "test_tube"),
        ("bin", "recycler", "spare.part"),
        ("freight_train", "steam_train", "toy_train"),
    ],
)
def test_classes_with_misleading_names(tmp_path, caplog, names):
    write(tmp_path, {f"{names[n % 3]}/{n}.png": image(n) for n, _ in A})
    assert read(tmp_path).train.classes == list(names)
    assert "WARNING" not in caplog.text


@pytest.mark.parametrize(
    "files, words",
    [
        ({"train/cat/0.nii": "", "train/dog/1.nii": ""}, ".nii (not a format that is read: 2)"),
        (images("extra/{n}.png", C), "extra (neither"),
        ({"a.json": json.dumps({"0.png": "dog"})}, "a.json"),
        ({"labels.xlsx": ""}, "labels.xlsx"),
        ({"stats.csv": "a,b\n" * 60 + "1,2,3"}, "stats.csv"),
        ({"val.csv": table("path,label,probability", "val/{c}/{n}.png,cat,1", B)}, "val.csv"),
        ({"val.csv": table("", "val/{c}/{n}.png,{c}", B), "val/cat/x.png": "x"}, "no row"),
    ],
)
def test_the_summary_names_what_is_not_read(tmp_path, caplog, files, words):
    data = read(write(tmp_path, {**CLASS_FOLDERS, **files}))
    assert words in data.notes["not read"] and "WARNING" not in caplog.text
    assert sorted(contents(data.train, data.val)) == expected(A + B)


@pytest.mark.parametrize("packing", [None, zipped])
@pytest.mark.parametrize(
    "files",
    [
        {**images("{c}/images/{n}.png", A), **images("{c}/masks/{n}.png", C)},
        {**images("colour/{c}/{n}.png", A), **images("grey/{c}/{n}.png", C)},
    ],
)
def test_folders_that_every_class_has_get_keys_that_leave_them_out(tmp_path, files, packing):
    data = readings(packed(tmp_path, files, packing))[0]
    assert sorted(contents(data.train, data.val)) == expected(A)


def test_classes_chosen_within_the_training_split_keep_the_validation_split(tmp_path):
    data = read(write(tmp_path, CLASS_FOLDERS), "DATA.TRAIN", "train/*")
    assert sorted(contents(data.val)) == expected(B)


@pytest.mark.parametrize("pattern", ["{}2017", "images/{}"])
def test_flat_splits_are_not_classes(tmp_path, pattern):
    write(tmp_path, {"labels/notes.xml": ""})
    for split, rows in (("train", A), ("val", B)):
        write(tmp_path / pattern.format(split), images("{n}.png", rows))
    (data,) = readings(tmp_path, words=["need a table"])
    assert_labelled_by_folder(data, tmp_path / "images" if "/" in pattern else tmp_path)


def test_a_list_of_ids_and_flags_is_no_training_split(tmp_path):
    files = {
        "images.txt": table("", "1{n} {c}/{n}.png", pets(15)),
        "train_test_split.txt": "".join(f"{n} {n % 2}\n" for n in range(15)),
    }
    write(tmp_path, {**images("images/{c}/{n}.png", pets(15)), **files})
    by_table, by_folder = readings(tmp_path, words=["train_test_split.txt names the images"])
    flags = [(n, str(n % 2)) for n in range(15)]
    assert sorted(contents(by_table.train, by_table.val)) == expected(flags)
    assert sorted(contents(by_folder.train, by_folder.val)) == expected(pets(15))
    (tmp_path / "train_test_split.txt").unlink()
    data = read(tmp_path)
    assert sorted(contents(data.train, data.val)) == expected(pets(15))


def test_splits_too_large_to_follow_each_link_are_still_compared(tmp_path, monkeypatch):
    monkeypatch.setattr("swin.data.audit.overlap._FOLLOWED_FILES", 1)
    write(tmp_path, {**CLASS_FOLDERS, "train.csv": table("", "train/{c}/{n}.png,{c}", A[::-1])})
    assert len(read(tmp_path).val) == len(B)
    (tmp_path / "val/dog/more").symlink_to(tmp_path / "train/dog")
    assert "train/dog/1.png is in both" in refusal(tmp_path)


@pytest.mark.parametrize("seed", range(5))
def test_names_come_back_and_sort_as_folders_are_walked(seed, monkeypatch):
    monkeypatch.setattr("swin.data.io.stores._BLOCK", 7)
    draw = random.Random(seed)
    words = ["a", "a b", "a.b", "ab", "B", "-", "é"][: 6 + seed % 2]
    paths = ["/".join(draw.choices(words, k=draw.randint(1, 4))) for _ in range(60)]
    names = Names(paths[:9])
    names.extend(paths[9:])
    assert list(names) == paths
    walked = sorted(paths, key=lambda path: (path.split("/")[:-1], path.split("/")[-1]))
    assert [paths[row] for row in names.in_folder_order(np.arange(60))] == walked


def test_parquet_holds_few_of_its_images_in_memory(tmp_path, monkeypatch):
    pyarrow, rows = pytest.importorskip("pyarrow"), pets(100)
    size = 50_000
    monkeypatch.setattr("tests.data.downloads.image", lambda n: os.urandom(size))
    write(tmp_path, {"train.parquet": parquet(rows)})
    gc.collect()
    before = pyarrow.total_allocated_bytes()
    tracemalloc.start()
    try:
        train = read(tmp_path).train
        for index in range(len(train)):
            assert len(train.store.read(train.row(index))) == size
            held = pyarrow.total_allocated_bytes() - before + tracemalloc.get_traced_memory()[0]
            assert held < len(rows) * size / 3
    finally:
        tracemalloc.stop()
    monkeypatch.setattr("swin.data.tables.parquet.MAX_GROUP_BYTES", size)
    assert "row_group_size" in refusal(tmp_path)


@pytest.mark.parametrize(
    "link, target, words",
    [
        ("val/fox", "train/fox", "in both"),
        ("val/cat/other.png", "train/dog/1.png", "in both"),
        ("train/cat/x", "train/dog", "'cat' and 'dog'"),
        ("train/dog/x.png", "train/cat/0.png", "'cat' and 'dog'"),
    ],
)
def test_links_between_splits_or_classes(tmp_path, link, target, words):
    write(tmp_path, {k: v for k, v in CLASS_FOLDERS.items() if not k.startswith("val/fox")})
    (tmp_path / link).symlink_to(tmp_path / target)
    assert words in refusal(tmp_path)


@pytest.mark.parametrize("name", ["train.tar", "train.zip", "train.parquet"])
def test_a_file_that_changes_under_the_run_stops_it(tmp_path, name):
    def content(rows):
        files = images("{c}/{n}.png", rows)
        return parquet(rows) if "parq" in name else (zipped if "zip" in name else tarred)(files)

    os.utime(write(tmp_path, {name: content(A)}) / name, (0, 0))
    train = read(tmp_path).train
    write(tmp_path, {name: content(A[::-1])})
    with pytest.raises(RunError, match="changed"):
        contents(train)


def test_a_tar_whose_second_half_is_zeros(tmp_path):
    whole = tarred(images("{c}/{n}.png", pets(60)))
    write(tmp_path, {"train.tar": whole[: len(whole) // 2].ljust(len(whole), b"\0")})
    assert "not a whole" in refusal(tmp_path)


def test_zip_names_in_utf8_without_the_flag(tmp_path):
    content = zipped({f"{('#####', 'dog')[n % 2]}/{n}.png": image(n) for n, _ in A})
    write(tmp_path, {"a.zip": content.replace(b"#####", "café".encode())})
    assert read(tmp_path / "a.zip").train.classes == ["café", "dog"]


@pytest.mark.slow
def test_a_class_that_is_not_ascii_in_the_c_locale(tmp_path):
    write(tmp_path, {**images("train/é{c}/{n}.png", A), **images("é/{n}.png", B)})
    write(tmp_path, {"val.csv": table("", "é/{n}.png,é{c}", B)})
    code = (
        "import pathlib, sys; from tests.data.downloads import split_of; "
        "from swin.data.io.filenames import TRAIN, VAL; "
        "splits = [split_of(pathlib.Path(sys.argv[1]), name) for name in (TRAIN, VAL)]; "
        "print(ascii([(split.classes, split.fingerprint()) for split in splits]))"
    )

    def run(**locale):
        command, environment = [sys.executable, "-c", code, tmp_path], {**os.environ, **locale}
        return subprocess.check_output(command, env=environment, cwd=ROOT, text=True)

    found = run(LC_ALL="C", PYTHONUTF8="0")
    assert found.count("'\\xe9cat'") == 2
    assert split_of(tmp_path, TRAIN).fingerprint() in found


def test_a_stored_run_keeps_the_order_of_its_table_and_of_its_classes(tmp_path):
    rows = [(n, str(n % 12)) for n in random.Random(0).sample(range(24), 24)]
    write(tmp_path, {f"{n}.png": str(n) for n, _ in rows})
    write(tmp_path, {"labels.csv": table("", "{n}.png,{c}", rows)})
    classes = sorted(map(str, range(12)))
    # What the first release computed for these files.
    run = {"data": "d336ce25b93b4bb9", "held_out": True}
    stored = {"classes": classes, "run": run, "config": {}}
    data = read(tmp_path, stored=stored)
    assert (data.identity["data"], data.train.classes) == (stored["run"]["data"], classes)
    assert list(data.train.rows) == sorted(data.train.rows)
    assert read(tmp_path).train.classes == list(map(str, range(12)))


def test_the_images_of_a_table_to_predict(tmp_path):
    write(tmp_path, {**KAGGLE, "test.csv": table("id_code", "{n}", C[::-1])})
    cfg, path = config(""), tmp_path / "test.csv"
    assert image_column(cfg, path) == "id_code"
    assert listed_images(cfg, path) == [
        (str(n), str(tmp_path / f"test_images/{n}.png")) for n, _ in C[::-1]
    ]
    with pytest.raises(InputError, match="IMAGE_COLUMN"):
        listed_images(config("", "DATA.IMAGE_COLUMN", "file"), path)
