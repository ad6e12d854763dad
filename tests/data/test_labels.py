"""The spellings of labels that public data sets use, and the check of what was read."""

import json
from math import nan

import numpy as np
import pytest

from swin import InputError, evaluate
from tests.data.downloads import (
    image,
    images,
    pets,
    read,
    readings,
    refusal,
    targets_by_image,
    tarred,
    write,
)

FLAGS = [[int(n % step == 0) for step in (2, 3, 5)] for n in range(12)]
COLOURS = ["red", "green", "blue"]


def listed(root, header, cells, name="train.csv", separator=","):
    """Write a table with a row for each of `cells`, and its images."""
    lines = [f"{n}.png{separator}{cell}" for n, cell in enumerate(cells)]
    files = images("images/{n}.png", pets(len(cells)))
    return write(root, {**files, name: "\n".join([header, *lines] if header else lines)})


def joined(rows, separator=","):
    return [separator.join(map(str, row)) for row in rows]


def assert_read(data, classes, rows):
    assert data.train.classes == data.val.classes == list(classes)
    wanted = [dict(zip(classes, row)) if isinstance(row, list) else row for row in rows]
    np.testing.assert_equal(targets_by_image(data, len(rows)), wanted)


VECTORS = {
    "a list file": ("", joined(FLAGS, " "), "train.txt", " "),
    "a list file of lists": ("", list(map(str, FLAGS)), "train.txt", " "),
    "columns without a header": ("", joined(FLAGS)),
    "pandas": ("file,labels", [f'"{row}"' for row in FLAGS]),
    "a tuple": ("file,labels", [f'"{tuple(row)}"' for row in FLAGS]),
    "NumPy": ("file,labels", [str(np.array(row, float)) for row in FLAGS]),
    "a tensor": ("file,labels", [f'"tensor({row}, dtype=torch.int32)"' for row in FLAGS]),
    "unquoted, beside semicolons": ("file;labels", list(map(str, FLAGS)), "train.csv", ";"),
    "NumPy 2 scalars": (
        "file,labels",
        [f'"[np.int64({a}), np.int64({b}), np.int64({c})]"' for a, b, c in FLAGS],
    ),
    "semicolons": ("file,labels", joined(FLAGS, ";")),
    "bits": ("file,labels", joined(FLAGS, "")),
}


@pytest.mark.parametrize("form", VECTORS)
def test_position_n_of_a_multi_hot_vector_is_tag_n(tmp_path, form):
    assert_read(read(listed(tmp_path, *VECTORS[form]), targets="tags"), "012", FLAGS)
    write(tmp_path, {"classes.txt": "\n".join(COLOURS)})
    assert_read(read(tmp_path, targets="tags"), COLOURS, FLAGS)


@pytest.mark.parametrize("form", [form for form in VECTORS if form != "bits"])
def test_a_multi_hot_vector_is_no_class(tmp_path, form):
    (data,) = readings(listed(tmp_path, *VECTORS[form]))
    assert_read(data, "012", FLAGS)


def test_a_separator_does_not_make_a_vector_a_list_of_tags(tmp_path):
    listed(tmp_path, *VECTORS["a list file"])
    assert_read(read(tmp_path, "DATA.LABEL_SEPARATOR", "space", targets="tags"), "012", FLAGS)


def test_vectors_that_do_not_fit_are_refused_with_their_line(tmp_path):
    listed(tmp_path, "file,labels", ["0 1 0", "1 1 0", "0 0"])
    assert "line 4" in refusal(tmp_path, targets="tags")
    listed(tmp_path, "file,labels", ["0 1 0", "0 0 x", "1 1 0"])
    assert "line 3" in refusal(tmp_path, targets="tags")
    listed(tmp_path, "file,labels", ["110", "10", "1"])  # A spreadsheet has dropped zeros.
    assert "line 3" in refusal(tmp_path, targets="tags")
    write(listed(tmp_path, "file,labels", joined(FLAGS, " ")), {"classes.txt": "a\nb"})
    assert "3 values, but has 2 class names" in refusal(tmp_path, targets="tags")


def test_soft_labels_are_no_tags(tmp_path):
    rows = [[0.25, 0.75], [0.5, 0.125], [1, 0]]
    (data,) = readings(
        listed(tmp_path, "file;labels", list(map(str, rows)), separator=";"), targets="tags"
    )
    assert_read(data, "01", rows)


def test_several_numbers_in_a_list_file(tmp_path):
    rows = [[0.25, 7], [0.5, -1], [1, 0]]
    listed(tmp_path, "", joined(rows, " "), "train.txt", " ")
    (data,) = readings(tmp_path, targets="numbers")
    assert_read(data, "01", rows)


@pytest.mark.parametrize("above", ["12\nred green blue ", "red green blue", "image red green blue"])
def test_attributes_of_minus_one_and_one_as_celeba_has_them(tmp_path, above):
    cells = [" ".join(f"{2 * flag - 1:2}" for flag in row) for row in FLAGS]
    listed(tmp_path, above, cells, "list_attr.txt", " ")
    assert_read(read(tmp_path, targets="tags"), COLOURS, FLAGS)


def test_columns_of_one_and_blank_need_the_meaning_of_a_blank(tmp_path):
    listed(tmp_path, "file,red,green,blue", joined([["1.0" * f for f in row] for row in FLAGS]))
    absent, missing = readings(tmp_path, targets="tags")
    assert_read(absent, COLOURS, FLAGS)
    assert_read(missing, COLOURS, [[flag or nan for flag in row] for row in FLAGS])
    assert "'red', 'green', 'blue'" in missing.notes["not learnable"]


def test_chexpert_needs_the_meanings_of_a_blank_and_of_minus_one(tmp_path):
    listed(tmp_path, "Path,Edema,Mass", ["1.0,", "-1.0,0.0", ",1.0", "0.0,-1.0"])
    chexpert, other = readings(tmp_path, targets="tags")
    assert_read(chexpert, ["Edema", "Mass"], [[1, 0], [nan, 0], [0, 1], [0, nan]])
    assert_read(other, ["Edema", "Mass"], [[1, nan], [0, 0], [nan, 1], [0, 0]])
    data = read(tmp_path, "DATA.UNCERTAIN_LABEL", "present", targets="tags")
    assert_read(data, ["Edema", "Mass"], [[1, nan], [1, 0], [nan, 1], [0, 1]])


def test_minus_one_beside_zero_and_one_needs_its_meaning(tmp_path):
    listed(tmp_path, "Path,Edema,Mass", ["1,0", "-1,0", "0,1", "0,-1"])
    missing, absent = readings(tmp_path, targets="tags")
    assert_read(missing, ["Edema", "Mass"], [[1, 0], [nan, 0], [0, 1], [0, nan]])
    assert_read(absent, ["Edema", "Mass"], [[1, 0], [0, 0], [0, 1], [0, 0]])


def test_the_keys_for_tags_are_refused_for_other_tasks(tmp_path):
    listed(tmp_path, "file,label", "abab")
    assert "MODEL.TASK multilabel" in refusal(tmp_path, "DATA.BLANK_LABEL", "absent")


def test_a_label_that_runs_past_the_header(tmp_path):
    (data,) = readings(listed(tmp_path, "file,label", ["cat,0.9", "dog,0.8"] * 2))
    assert_read(data, ["cat", "dog"], ["cat", "dog"] * 2)
    (data,) = readings(listed(tmp_path, "file,a,b", joined(FLAGS)), targets="tags")
    assert_read(data, "ab", [row[:2] for row in FLAGS])
    listed(tmp_path, "file,labels", list(map(str, FLAGS)))
    assert "in quotes" in refusal(tmp_path, "DATA.LABEL_COLUMNS", "labels", targets="tags")


@pytest.mark.parametrize("title", ["label", "target"])
def test_a_tag_that_is_titled_like_a_label_does_not_hide_the_others(tmp_path, title):
    every, alone = readings(listed(tmp_path, f"file,{title},b,c", joined(FLAGS)), targets="tags")
    assert_read(every, [title, "b", "c"], FLAGS)
    assert_read(alone, [title], [row[:1] for row in FLAGS])


def test_an_unquoted_list_of_words_could_be_one_tag_or_several(tmp_path):
    several, one = readings(listed(tmp_path, "file,tags", ["[a b]", "[c]", "[]"]), targets="tags")
    assert_read(several, "abc", [[1, 1, 0], [0, 0, 1], [0, 0, 0]])
    assert_read(one, ["a b", "c"], [[1, 0], [0, 1], [0, 0]])


def test_a_tag_column_among_other_columns_is_offered(tmp_path):
    listed(
        tmp_path,
        "Path,Sex,Age,red,green,blue",
        [f"F,4{n},{c}" for n, c in enumerate(joined(FLAGS))],
    )
    (data,) = readings(tmp_path, targets="tags")
    assert_read(data, COLOURS, FLAGS)


def long_table(root, header, rows):
    lines = [header, *(",".join(map(str, row)) for row in rows)]
    return write(root, {**images("images/{n}.png", pets(3)), "train.csv": "\n".join(lines)})


VERIFIED = [(0, "cat", 1), (1, "cat", 0), (0, "dog", 0), (2, "dog", 1), (1, "dog", 1)]


@pytest.mark.parametrize("keys", [[], ["LabelName"], ["LabelName,Confidence"]])
def test_a_row_for_each_tag_with_a_confidence_as_open_images_has_it(tmp_path, keys):
    rows = [(n, "verification", tag, confidence) for n, tag, confidence in VERIFIED]
    long_table(tmp_path, "ImageID,Source,LabelName,Confidence", rows)
    opts = ["DATA.LABEL_COLUMNS", *keys] if keys else []
    assert_read(read(tmp_path, *opts, targets="tags"), ["cat", "dog"], [[1, 0], [0, 1], [nan, 1]])
    data = read(tmp_path, *opts, "DATA.BLANK_LABEL", "absent", targets="tags")
    assert_read(data, ["cat", "dog"], [[1, 0], [0, 1], [0, 1]])


def test_a_confidence_under_another_title_is_refused_with_both_readings(tmp_path):
    denied, alone = readings(long_table(tmp_path, "id,label,seen", VERIFIED), targets="tags")
    assert_read(denied, ["cat", "dog"], [[1, 0], [0, 1], [nan, 1]])
    assert_read(alone, ["cat", "dog"], [[1, 1], [1, 1], [0, 1]])


def test_confidences_that_disagree_or_are_fractions_are_refused(tmp_path):
    long_table(tmp_path, "id,label,confidence", [*VERIFIED, (0, "cat", 0)])
    assert "another 'confidence'" in refusal(tmp_path, targets="tags")
    long_table(tmp_path, "id,label,confidence", [*VERIFIED, (2, "cat", 0.5)])
    (data,) = readings(tmp_path, words=["line 7"], targets="tags")
    assert_read(data, ["cat", "dog"], [[1, 1]] * 3)


def test_a_column_of_names_beside_one_of_flags_is_no_row_for_each_tag(tmp_path):
    listed(tmp_path, "file,sex,smoker", ["F,1", "M,0", "F,0"])
    assert "'F'" in refusal(tmp_path, "DATA.LABEL_COLUMNS", "sex,smoker", targets="tags")


def test_a_row_for_each_tag_is_no_class(tmp_path):
    rows = [(0, "cat"), (1, "polar bear"), (0, "polar bear"), (2, "cat"), (2, "cat")]
    (data,) = readings(long_table(tmp_path, "id,label", rows), words=["one class"])
    assert_read(data, ["cat", "polar bear"], [[1, 1], [0, 1], [1, 0]])
    assert len(data.train) + len(data.val) == 3


def test_rows_of_one_image_in_both_splits_are_not_merged(tmp_path):
    rows = [(0, "cat", "train"), (0, "dog", "val"), (1, "dog", "train"), (1, "cat", "train")]
    assert "in both" in refusal(long_table(tmp_path, "id,label,split", rows), targets="tags")


def test_words_in_a_cell_could_be_one_tag_or_several(tmp_path):
    listed(tmp_path, "file,tags", ["haze primary", "clear water", "haze water"])
    several, one = readings(tmp_path, "DATA.VAL_SHARE", 0, targets="tags")
    words = ["clear", "haze", "primary", "water"]
    assert_read(several, words, [[0, 1, 1, 0], [1, 0, 0, 1], [0, 1, 0, 1]])
    phrases = ["clear water", "haze primary", "haze water"]
    assert_read(one, phrases, [[0, 1, 0], [1, 0, 0], [0, 0, 1]])


@pytest.mark.parametrize("cells", [["a", "NA", "b"], ["['a']", "", "['b']"]])
def test_a_null_among_tags_could_be_none_or_unknown(tmp_path, cells):
    absent, missing = readings(
        listed(tmp_path, "file,tags", cells), "DATA.VAL_SHARE", 0, targets="tags"
    )
    assert_read(absent, "ab", [[1, 0], [0, 0], [0, 1]])
    assert_read(missing, "ab", [[1, 0], [nan, nan], [0, 1]])


def test_a_null_in_a_list_is_no_tag(tmp_path):
    listed(tmp_path, "file;tags", ["['a']", "['b', nan]"], separator=";")
    assert "line 3" in refusal(tmp_path, targets="tags")


def test_a_column_that_is_empty_in_the_first_rows(tmp_path):
    rows = [[n % 2, n % 2 if n >= 300 else nan] for n in range(304)]
    listed(tmp_path, "file,cat,emu", [cell.replace("nan", "") for cell in joined(rows)])
    assert_read(read(tmp_path, targets="tags"), ["cat", "emu"], rows)
    assert "'emu' ('', '0', '1')" in refusal(tmp_path, targets="numbers")


def test_a_split_column_is_judged_by_all_its_rows(tmp_path):
    kinds = ["train"] * 60 + ["bus"] * 4
    listed(tmp_path, "file,vehicle,note", [f"{kind}," for kind in kinds])
    assert_read(read(tmp_path), ["bus", "train"], kinds)
    listed(tmp_path, "file,label,split", ["a,train", "b,train"] * 30 + ["a,val", "b,spare"])
    (data,) = readings(tmp_path)
    assert (len(data.train), data.val.location(0)) == (61, str(tmp_path / "images/60.png"))


@pytest.mark.parametrize("null", ["", "NA", "NaN", "nan", "N/A", "null", "None", "#REF!"])
def test_a_missing_class_is_refused_with_its_line(tmp_path, null):
    listed(tmp_path, "file,label", ["0.0", "1.0", null, "1.0"])
    assert "line 4: the 'label' of" in refusal(tmp_path)


def test_a_class_may_be_called_as_a_null_is(tmp_path):
    cells = ["EU", "NA", "None"] * 2
    assert "classes.txt" in refusal(listed(tmp_path, "file,label", cells))
    write(tmp_path, {"classes.txt": "EU\nNA\nNone"})
    assert_read(read(tmp_path), cells[:3], cells)


def test_a_mapping_is_no_label(tmp_path):
    lines = [json.dumps({"file": f"{n}.png", "label": {"cat": n % 2}}) for n in range(4)]
    write(tmp_path, {**images("{n}.png", pets(4)), "train.jsonl": "\n".join(lines)})
    for kind in ("class", "tags", "numbers"):
        assert "a flat list" in refusal(tmp_path, targets=kind)


def test_classes_of_several_words(tmp_path):
    names = [f"{plant} leaf{rust}" for plant in ("apple", "corn", "pea") for rust in ("", " rust")]
    assert_read(read(listed(tmp_path, "file,label", names * 2)), names, names * 2)


@pytest.mark.parametrize(
    "numbers, outputs",
    [((0, 13), range(14)), ((0, 14), range(15)), ((0, 999), range(1000)), ((1, 2), (1, 2))],
)
def test_numbers_are_outputs_if_they_include_zero(tmp_path, numbers, outputs):
    cells = [str(number) for number in numbers] * 2
    assert_read(read(listed(tmp_path, "file,label", cells)), list(map(str, outputs)), cells)
    assert_read(read(tmp_path, "MODEL.NUM_CLASSES", 2), cells[:2], cells)
    tags = read(tmp_path, "DATA.LABEL_SEPARATOR", "space", targets="tags")
    assert tags.train.classes == list(map(str, outputs))


def test_a_repeated_name_in_classes_txt_stays_two_classes(tmp_path):
    write(listed(tmp_path, "", "012012"), {"classes.txt": "crane\ndog\ncrane"})
    names = ["crane", "dog", "crane #2"]
    assert_read(read(tmp_path), names, names * 2)
    write(tmp_path, images("val/crane/{n}.png", pets(1, 50)))
    assert "'crane #2'" in refusal(tmp_path)


def test_folders_give_tags_and_numbers(tmp_path):
    write(tmp_path, {f"{(18, 25.5)[n % 2]}/{n}.png": image(n) for n in range(4)})
    assert_read(read(tmp_path, targets="numbers"), "0", [[18], [25.5]] * 2)
    assert_read(read(tmp_path, targets="tags"), ["18", "25.5"], [[1, 0], [0, 1]] * 2)


def shard(root, fields):
    members = {}
    for n, record in enumerate(fields):
        members.update({f"{n}.png": image(n), f"{n}.json": json.dumps(record)})
    return write(root, {"train-0.tar": tarred(members)})


def test_tags_and_numbers_in_webdatasets_json(tmp_path):
    tags = [["a"], [], ["a", "b"], ["b"]]
    shard(tmp_path, [{"url": "x", "age": n / 2, "tags": own} for n, own in enumerate(tags)])
    rows = [[1, 0], [0, 0], [1, 1], [0, 1]]
    assert_read(read(tmp_path, targets="tags"), "ab", rows)
    assert_read(readings(tmp_path)[0], "ab", rows)
    data = read(tmp_path, "DATA.LABEL_COLUMNS", "age", targets="numbers")
    assert_read(data, ["age"], [[0], [0.5], [1], [1.5]])
    assert "'url', 'age', 'tags'" in refusal(tmp_path, "DATA.LABEL_COLUMNS", "weight")


def test_webdataset_fields_that_could_be_labels_are_offered(tmp_path):
    shard(tmp_path, [{"url": "x", **dict(zip(COLOURS, row))} for row in FLAGS])
    assert_read(readings(tmp_path, targets="tags")[0], COLOURS, FLAGS)
    shard(tmp_path, [{"class": name, "category": "pet"} for _, name in pets(6)])
    assert "'class', 'category'" in refusal(tmp_path)
    data = read(tmp_path, "DATA.LABEL_COLUMNS", "class")
    assert_read(data, ["cat", "dog", "fox"], [name for _, name in pets(6)])


def test_a_key_that_one_tar_repeats(tmp_path):
    samples = [[(f"{n % 6}.png", image(n)), (f"{n % 6}.cls", name)] for n, name in pets(12)]
    write(tmp_path, {"train-0.tar": tarred(sum(samples, []))})
    assert "several members called '0.png'" in refusal(tmp_path)


@pytest.mark.parametrize(
    "header, cells, kind, words",
    [
        ("file,a,b", ["1,0", ",1"] * 2, "tags", "'a' is 1 or blank"),
        ("file,tags", "wxyz", "tags", "a label of its own, such as 'w'"),
        ("file,label", [*range(40), 0], "class", "a label of its own, such as '1'"),
        ("file,label", [0, 1, 2, "?"] * 2, "class", r"'\?', so it has no class"),
        ("file,label", [0, 1, -1] * 2, "class", "'-1', so it has no class"),
        ("file,label", ["cat", "dog", "CAT"] * 2, "class", "'CAT', 'cat'"),
        ("file,tags", ["['cat']", "['Cat']"] * 2, "tags", "'Cat', 'cat'"),
        ("file,label,confidence", ["a,1", "b,0"] * 2, "class", "'confidence' of 0"),
        ("file,label,class", ["a,x", "b,x"] * 2, "class", "2 columns could hold"),
    ],
)
def test_labels_that_are_probably_wrong_are_refused(tmp_path, header, cells, kind, words):
    with pytest.raises(InputError, match=words):
        read(listed(tmp_path, header, cells), targets=kind)


@pytest.mark.parametrize(
    "header, cells, kind",
    [
        ("file,a,b", ["1,0", "1,1"] * 2, "tags"),
        ("file,a,b", ["0,0", "0,1"] * 2, "tags"),
        ("file,a", ["7", "", "7.0", "7"], "numbers"),
    ],
)
def test_the_summary_names_what_cannot_be_learned(tmp_path, header, cells, kind):
    data = read(listed(tmp_path, header, cells), "DATA.VAL_SHARE", 0, targets=kind)
    assert "'a'" in data.notes["not learnable"]


def test_numbers_from_one_beside_a_longer_list_of_names(tmp_path):
    write(listed(tmp_path, "file,label", "1212"), {"classes.txt": "cat\ndog\nfox"})
    (data,) = readings(tmp_path, words=["no label 0"])
    assert_read(data, ["cat", "dog", "fox"], ["dog", "fox"] * 2)


def test_the_summary_shows_a_row_and_a_tag_without_positives_is_not_scored(
    project, tmp_path, caplog
):
    project.data = listed(tmp_path / "data", "file,red,green,blue", joined(FLAGS))
    val = {**images("images/{n}.png", pets(2, 50)), "val.csv": "file,red,green,blue\n"}
    val["val.csv"] += "50.png,1,1,0\n51.png,1,1,0"
    write(project.data, val)
    opts = ["MODEL.TASK", "multilabel", "TRAIN.EPOCHS", 1]
    result = project.train(opts=opts).ok()
    assert f"{project.data}/images/0.png has 'red', 'green', 'blue'\n" in result.out
    assert "no image with the tags 'blue'" in result.out
    # Every validation image has the other two tags, so any model ranks them perfectly.
    assert evaluate(project.folder() / "last.pth")["map"] == 100
