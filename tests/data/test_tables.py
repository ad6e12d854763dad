"""Tables as people save them, and their cells as classes, tags and numbers."""

import csv
import io
import random
from math import nan

import numpy as np
import pytest
from PIL import Image

from swin.errors import InputError
from swin.run.resolve.data import training_data
from tests.data.downloads import (
    config,
    contents,
    image,
    images,
    pets,
    read,
    readings,
    refusal,
    table,
    write,
)

ROWS = pets()


def labelled(root, header, cells, encoding="utf-8", separator=","):
    lines = [header, *(f"{n}.png{separator}{cells[n % len(cells)]}" for n, _ in ROWS)]
    return write(root, {**images("{n}.png", ROWS), "labels.csv": "\n".join(lines).encode(encoding)})


def assert_targets(data, classes, targets):
    found = dict(contents(data.train, data.val))
    assert data.train.classes == data.val.classes == classes
    np.testing.assert_equal([found[image(n)] for n in range(len(targets))], targets)


@pytest.mark.parametrize("seed", range(40))
def test_what_a_csv_writer_saves_comes_back(tmp_path, seed):
    draw = random.Random(seed)
    names = draw.sample(
        ["niño", "polar bear", "tench, Tinca", '12" pipe', "007", "it's", "Soße"], 3
    )
    extension = draw.choice(["", ".png"])
    records = [
        {"Image ID": f"i{n}{extension}", "Label": names[n % 3], "note": draw.choice(["", "a\nb"])}
        for n, _ in ROWS
    ]
    text = io.StringIO(newline="")
    text.write(draw.choice(["", "My pets\n\n", "# by hand, in May\n"]))
    writer = csv.DictWriter(
        text,
        draw.sample(list(records[0]), 3),
        delimiter=draw.choice(",;\t|"),
        quoting=draw.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL]),
        lineterminator=draw.choice(["\n", "\r\n"]),
    )
    writer.writeheader()
    writer.writerows(records)
    encoding = draw.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"])
    content = text.getvalue().encode(encoding)
    write(tmp_path, {**images("photos/i{n}.png", ROWS), "labels.csv": content})
    data = read(tmp_path, *["DATA.ENCODING", encoding] * (encoding == "cp1252"))
    assert_targets(data, sorted(names), [names[n % 3] for n, _ in ROWS])


@pytest.mark.parametrize(
    "names, encoding",
    [(["crème", "niño"], "cp1252"), (["кошка", "собака"], "cp1251"), (["狗", "猫"], "gbk")],
)
def test_names_that_are_not_unicode_are_shown_in_each_encoding(tmp_path, names, encoding):
    labelled(tmp_path, "file,label", names, encoding)
    with pytest.raises(
        InputError, match=f"'[{''.join(names)}]+' with `--opts DATA.ENCODING {encoding}`"
    ):
        read(tmp_path)
    assert_targets(read(tmp_path, "DATA.ENCODING", encoding), names, names)
    with pytest.raises(InputError, match="not text in utf-8"):
        read(tmp_path, "DATA.ENCODING", "utf-8")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("names", ["○×", "✓✗", "ⅠⅡ", "½α", "힣猫", ["−3", "±1"], ["São€", "Ã©"]])
def test_valid_utf8_is_always_utf8(tmp_path, names, encoding):
    data = read(labelled(tmp_path, "file,label", names, encoding))
    assert_targets(data, sorted(names), list(names))
    write(
        labelled(tmp_path, "file,label", "01"), {"classes.txt": "\n".join(names).encode(encoding)}
    )
    data = read(tmp_path)
    assert data.train.classes == list(names) and "encoding" not in data.notes


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-32"])
def test_other_wide_encodings_need_the_key(tmp_path, encoding):
    with pytest.raises(InputError, match=f"DATA.ENCODING.*{encoding}"):
        read(labelled(tmp_path, "file,label", "ab", encoding))
    assert read(tmp_path, "DATA.ENCODING", encoding).train.classes == ["a", "b"]


def test_one_hot_rows_as_numpy_saves_them_and_with_a_stray_cell(tmp_path):
    cells = [f"{1:.18e},{0:.18e}", f"{0:.18e},{1:.18e}"]
    assert_targets(read(labelled(tmp_path, "file,b,a", cells)), ["a", "b"], ["b", "a"])
    assert "'#REF!'" in refusal(labelled(tmp_path, "file,b,a", ["#REF!,0", *["0,1"] * 11]))


def test_sizes_past_the_limits_are_refused(tmp_path, monkeypatch):
    labelled(tmp_path, "file,label", ["cat", "x" * 2**21, *["dog"] * 10])
    assert "1,048,576 bytes" in refusal(tmp_path)
    monkeypatch.setattr("swin.data.targets.raw.MAX_TARGETS", 35)
    assert "12 images and 3 labels" in refusal(labelled(tmp_path, "a,b", "xyz"), targets="tags")


def test_a_quote_left_open_swallows_no_rows(tmp_path):
    labelled(tmp_path, "file,label,note", ["cat,", 'dog,"big', "cat,", 'dog,small"'])
    assert "line 3" in refusal(tmp_path)


@pytest.mark.parametrize(
    "cells, opts, classes",
    [
        (["10", "2", "0.0"], [], [str(n) for n in range(11)]),
        (["1", "2"], ["MODEL.NUM_CLASSES", 2], ["1", "2"]),
        (["2019", "998"], [], ["998", "2019"]),
        (["10000000000", "9999999"], [], ["9999999", "10000000000"]),
    ],
)
def test_numbers_as_outputs_and_as_names(tmp_path, cells, opts, classes):
    data = read(labelled(tmp_path, "file,label", cells), *opts)
    assert_targets(data, classes, [cell.partition(".")[0] for cell in cells])


@pytest.mark.parametrize(
    "header, cells, classes, targets",
    [
        ("file,tags", ["a|b", "b", "c"], "abc", [[1, 1, 0], [0, 1, 0], [0, 0, 1]]),
        ("file,tags", ["a b", "b", "a"], "ab", [[1, 1], [0, 1], [1, 0]]),
        ("file,tags", ["\"['a', 'b']\"", "['b']"], "ab", [[1, 1], [0, 1]]),
        ("file,tags", ["0 2", "1"], "012", [[1, 0, 1], [0, 1, 0]]),
        ("file,b,a", ["1,1", "0,", "1.0,0"], "ba", [[1, 1], [0, nan], [1, 0]]),
    ],
)
def test_several_labels_are_refused_as_classes_and_read_as_tags(
    tmp_path, header, cells, classes, targets
):
    (data,) = readings(labelled(tmp_path, header, cells), words=["MODEL.TASK multilabel"])
    assert_targets(data, list(classes), targets)


def test_an_empty_cell_is_no_tags_and_validation_is_matched_by_name(tmp_path):
    labelled(tmp_path, "file,tags", ["a;b", "", "c"])
    val = write(tmp_path / "other", {"1.png": image(99), "val.csv": "file,tags\n1.png,c\n"})
    data = read(tmp_path, "DATA.LABEL_SEPARATOR", ";", targets="tags", val_data=val)
    assert dict(contents(data.train))[image(1)] == [0, 0, 0]
    assert data.val.labels.tolist() == [[0, 0, 1]]


def test_real_numbers_are_refused_as_classes_unless_listed_as_such(tmp_path):
    numbers, tags = readings(labelled(tmp_path, "file;age", ["1,5", "2"], separator=";"))
    assert_targets(numbers, ["age"], [[1.5], [2]])
    assert_targets(tags, ["1", "2", "5"], [[1, 0, 1], [0, 1, 0]])
    write(labelled(tmp_path, "file,grade", ["0.5", "1.5"]), {"classes.txt": "0.5\n1.5"})
    assert read(tmp_path).train.classes == ["0.5", "1.5"]


def test_several_numbers_with_gaps(tmp_path):
    labelled(tmp_path, "file,x,y,z", ["1e3,,7", "NA,0.25,7"])
    data = read(tmp_path, "DATA.LABEL_COLUMNS", "y,x", targets="numbers")
    assert_targets(data, ["y", "x"], [[nan, 1000], [0.25, nan]])
    assert data.train.labels.dtype == np.float32


@pytest.mark.parametrize(
    "cells",
    [["1,234", "7"], ["1.234", "7"], ["1,5", "2.5"], ["1.234,5"], ["3 kg"], ["1e99"], ["(2.5)"]],
)
def test_a_doubtful_number_is_refused(tmp_path, cells):
    labelled(tmp_path, "file;mass", cells, separator=";")
    assert repr(cells[0]) in refusal(tmp_path, targets="numbers")


def test_folds_and_groups(tmp_path):
    rows = pets(60)
    lines = [f"{n}.png,{name},{n % 5},p{n // 4}" for n, name in rows]
    write(tmp_path, images("{n}.png", rows))
    write(tmp_path, {"labels.csv": "\n".join(["file,label,fold,patient", *lines])})

    def numbers(split):
        return {int(split.store.names[row][:-4]) for row in split.rows}

    by_fold = ["DATA.SPLIT_COLUMN", "fold", "DATA.VAL_VALUE", 3]
    assert "share 12 groups" in refusal(tmp_path, *by_fold)
    data = read(tmp_path, *by_fold, "DATA.GROUP_COLUMN", "none")
    assert numbers(data.val) == set(range(3, 60, 5)) == set(range(60)) - numbers(data.train)
    assert "'4'" in refusal(tmp_path, "DATA.SPLIT_COLUMN", "fold", "DATA.VAL_VALUE", 9)
    for seed, targets in enumerate(["class", "tags", "none"]):
        data = read(tmp_path, "DATA.GROUP_COLUMN", "patient", "SEED", seed, targets=targets)
        train, val = ({n // 4 for n in numbers(split)} for split in (data.train, data.val))
        assert val and not train & val and len(data.train) + len(data.val) == 60


@pytest.mark.parametrize("targets", ["none", "class or none"])
@pytest.mark.parametrize(
    "files",
    [
        images("{n}.png", ROWS),
        images("images/{n}.png", ROWS),
        {**images("train_images/{n}.png", ROWS), "train.csv": table("id", "{n}", ROWS)},
    ],
)
def test_images_without_labels(tmp_path, files, targets):
    cfg, data = training_data(config(write(tmp_path, files)), targets=targets)
    assert sorted(contents(data.train, data.val)) == sorted((image(n), 0) for n, _ in ROWS)
    assert (data.train.classes, cfg.model.num_classes) == ([], 1000)


def test_validation_keeps_its_labels_where_training_has_none(tmp_path):
    write(tmp_path, {**images("train/{n}.png", ROWS), **images("val/{c}/{n}.png", pets(3, 50))})
    data = read(tmp_path, targets="class or none")
    assert (data.train.classes, data.val.classes) == ([], ["cat", "dog", "fox"])
    assert read(tmp_path, targets="none").val.classes == []


def test_a_datasets_vectors_numbers_and_bare_images():
    class Tagged(list):
        classes = ("a", "b")

    def labels(dataset, targets):
        data = training_data(config(""), dataset, dataset, targets)[1]
        return data.train.classes, data.train.labels.tolist()

    photo = Image.new("RGB", (8, 8))
    tagged = Tagged([(photo, [0, 1]), (photo, np.ones(2))])
    assert labels(tagged, "tags") == (["a", "b"], [[0, 1], [1, 1]])
    assert labels([(photo, 0.5), (photo, 2)], "numbers") == (["0"], [[0.5], [2]])
    assert labels([photo, photo], "class or none") == labels(tagged, "none") == ([], [0, 0])
    with pytest.raises(InputError, match="MODEL.TASK multilabel"):
        labels(tagged, "class")
    with pytest.raises(InputError, match="0, 1 or NaN"):
        labels([(photo, [0, 2])], "tags")
