"""A hold-out keeps groups together, and has every class on both sides where it can."""

import numpy as np
import pytest

from swin.data.folds import covering_hold_out
from swin.data.split import Split
from swin.errors import InputError
from tests.data.downloads import images, pets, read, table, write

SEEDS = range(20)


def held(labels, seed, **fields):
    split = Split("", None, labels, list("abc"), **fields)
    return covering_hold_out(split, 0.1, seed, np.zeros(len(labels), bool))


def test_class_labels_are_held_out_as_release_0_3_0_did():
    assert np.flatnonzero(held(np.arange(60, dtype=np.int32) % 3, 5)).tolist() == [
        0,
        11,
        24,
        25,
        28,
        41,
    ]


@pytest.mark.parametrize("pixels, masks", [(1, None), (40, object())], ids=["tags", "masks"])
def test_a_rare_class_is_on_both_sides_and_a_lone_one_trains(pixels, masks):
    labels = np.zeros((40, 3), np.float32)
    labels[::2, 0] = labels[[3, 8], 1] = labels[5, 2] = pixels
    for seed in SEEDS:
        is_held = held(labels, seed, masks=masks)
        assert is_held.sum() == 4
        assert labels[is_held].any(0).tolist() == [True, True, False]
        assert labels[~is_held].any(0).all()


def test_groups_of_mixed_classes_stay_together_and_a_huge_one_trains():
    groups = np.concatenate([np.repeat(np.arange(10), 3), np.full(100, 10)])
    labels = np.zeros(130, np.int32)
    labels[[1, 4]], labels[7] = 1, 2
    for seed in SEEDS:
        is_held = held(labels, seed, groups=groups)
        assert not set(groups[is_held]) & set(groups[~is_held]) and not is_held[-1]
        assert (set(labels[is_held]), set(labels[~is_held])) == ({0, 1}, {0, 1, 2})


def test_a_class_of_one_image_is_named_by_a_hold_out_and_refused_by_folds(tmp_path):
    write(tmp_path, images("{c}/{n}.png", [*pets(), (99, "emu")]))
    assert "'emu'" in read(tmp_path).notes["not validated"]
    for fold in range(2):
        with pytest.raises(InputError, match="every image of 'emu'"):
            read(tmp_path, "DATA.FOLDS", 2, "DATA.FOLD", fold)


def test_a_group_on_both_sides_of_a_split_column_is_refused(tmp_path):
    rows = table("file,label,patient,split", "{n}.png,{c},p{n},train", pets())
    rows += table("", "{n}.png,{c},p{k},val", pets(3, 50))
    write(tmp_path, {**images("{n}.png", pets() + pets(3, 50)), "labels.csv": rows})
    keys = ["DATA.LABEL_COLUMNS", "label", "DATA.SPLIT_COLUMN", "split"]
    with pytest.raises(InputError, match="share 3 groups"):
        read(tmp_path, *keys, "DATA.GROUP_COLUMN", "patient")
