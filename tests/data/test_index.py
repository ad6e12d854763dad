"""Lists, split columns, groups and the stored layout hold for every source and kind of target."""

import collections
import functools
import io

import numpy as np
import pytest
from PIL import Image

from swin import InputError
from swin.config import nest
from swin.data.io import DataPath
from swin.formats.checkpoint import upgrade
from swin.run.resolve.data import evaluation_data, training_data
from tests.data.downloads import (
    config,
    contents,
    expected,
    image,
    images,
    pets,
    read,
    readings,
    refusal,
    table,
    write,
)

ROWS = pets(48)
NUMBER = {image(n): n for n in range(300)}
SIDES = ["train"] * 30 + ["val"] * 12 + ["test"] * 6


@functools.lru_cache(maxsize=None)
def mask(number):
    Image.fromarray(np.eye(8, k=number % 3, dtype=np.uint8)).save(out := io.BytesIO(), "PNG")
    return out.getvalue()


def numbers(split):
    return [NUMBER[content] for content, _ in contents(split)]


def with_column(root, layout, title, cell):
    """Write ROWS in a layout, with a table that has one more column, and return their kind."""
    files = images("{c}/{n}.png" if layout == "class folders" else "images/{n}.png", ROWS)
    header, row = {
        "table": ("id,label", "{n},{c}"),
        "table of masks": ("image,mask", "images/{n}.png,masks/{n}.png"),
    }.get(layout, ("id", "{n}"))
    if "masks" in layout:
        files.update({f"masks/{n}.png": mask(n) for n, _ in ROWS})
    lines = [f"{row.format(n=n, c=c)},{cell(n)}" for n, c in reversed(ROWS)]
    write(root, {**files, "data.csv": "\n".join([f"{header},{title}", *lines])})
    return "mask" if "masks" in layout else "class"


def trained(path, *opts, **options):
    """Return a run's config and data, and what its checkpoint would say about them."""
    cfg, data = training_data(config(path, *opts), **options)
    checkpoint = {"run": data.identity, "config": nest(cfg.values), "classes": data.train.classes}
    return cfg, data, checkpoint


LAYOUTS = ["table", "class folders", "masks", "table of masks"]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_split_column_is_followed(tmp_path, layout):
    kind = with_column(tmp_path, layout, "split", SIDES.__getitem__)
    cfg, data, checkpoint = trained(tmp_path, targets=kind)
    test = evaluation_data(cfg, checkpoint, targets=kind, split="test")
    for name, split in {"train": data.train, "val": data.val, "test": test}.items():
        assert sorted(numbers(split)) == [n for n, side in enumerate(SIDES) if side == name]
        assert set(split.column("split")[split.rows]) == {name}
    with pytest.raises(InputError, match="no column 'site'"):
        data.val.column("site")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_fold_column_needs_its_fold(tmp_path, layout):
    kind = with_column(tmp_path, layout, "fold", lambda n: n % 4)
    by_fold, at_random = readings(tmp_path, targets=kind)
    assert sorted(numbers(by_fold.val)) == list(range(3, 48, 4))
    assert at_random.identity["held_out"] and len(at_random.train) + len(at_random.val) == 48


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_column_of_patients_keeps_them_together(tmp_path, layout):
    kind = with_column(tmp_path, layout, "Participant ID", lambda n: f"p{n // 4}")
    data = read(tmp_path, targets=kind)
    for split in (data.train, data.val):
        assert split.groups.tolist() == [f"p{n // 4}" for n in numbers(split)]
    assert len(data.val) and not {*data.train.groups} & {*data.val.groups}
    assert "12 by the column 'Participant ID'" in data.notes["groups"]
    assert read(tmp_path, "DATA.GROUP_COLUMN", "none", targets=kind).train.groups is None


def test_several_columns_of_groups_are_refused_with_the_broadest(tmp_path):
    with_column(tmp_path, "table", "lesion_id,patient_id", lambda n: f"l{n // 2},p{n // 4}")
    (data,) = readings(tmp_path, words=["'lesion_id', 'patient_id'"])
    assert data.train.groups[0].startswith("p")


def test_subjects_that_are_the_classes_or_unknown(tmp_path):
    with_column(tmp_path, "table", "subject", lambda n: n % 3)
    assert read(tmp_path).train.groups is None
    with_column(tmp_path, "table", "subject", lambda n: "" if n < 8 else n // 4)
    data = read(tmp_path)
    assert len({*data.train.groups, *data.val.groups}) == 8 + 10


@pytest.mark.parametrize("keys", [[], ["DATA.GROUP_COLUMN", "patient"]])
def test_a_validation_table_may_have_the_groups_or_lack_them(tmp_path, keys):
    write(tmp_path, images("{n}.png", ROWS))
    write(tmp_path, {"train.csv": table("id,label,patient", "{n},{c},p{n:.0e}", ROWS[:42])})
    write(tmp_path, {"val.csv": table("id,label,patient", "{n},{c},other", ROWS[42:])})
    assert read(tmp_path, *keys).val.groups.tolist() == ["other"] * 6
    write(tmp_path, {"val.csv": table("id,label", "{n},{c}", ROWS[42:])})
    assert read(tmp_path, *keys).val.groups is None


def test_a_table_that_groups_only_some_images_is_refused(tmp_path):
    with_column(tmp_path, "class folders", "patient_id", lambda n: n // 4)
    (data,) = readings(write(tmp_path, {"cat/x.png": image(99)}), words=["no row for 1 image"])
    assert len(data.train) + len(data.val) == 49


def test_masks_are_grouped_by_their_folders(tmp_path):
    for n, _ in ROWS:
        write(
            tmp_path, {f"p{n // 4}/images/{n}.png": image(n), f"p{n // 4}/masks/{n}.png": mask(n)}
        )
    data = read(tmp_path, targets="mask")
    assert data.val.groups.tolist() == [f"p{n // 4}" for n in numbers(data.val)]
    assert len(data.val) and not {*data.train.groups} & {*data.val.groups}


@pytest.mark.parametrize(
    "name, line",
    [
        ("voc/2012/{}.txt", "images/{n}.png masks/{n}.png"),
        ("voc/2012/splits/{}.txt", "{n}"),
        ("voc/2012/ImageSets/Segmentation/{}.txt", "{n}"),
    ],
)
def test_lists_divide_masks(tmp_path, name, line):
    for (n, _), side in zip(ROWS, SIDES):
        write(tmp_path / "voc/2012", {f"images/{n}.png": image(n), f"masks/{n}.png": mask(n)})
        write(
            tmp_path, {name.format(side): table("", line, [r for r in ROWS if SIDES[r[0]] == side])}
        )
    data = read(tmp_path if "splits" not in name else tmp_path / "voc/2012", targets="mask")
    assert (sorted(numbers(data.train)), sorted(numbers(data.val))) == (
        [*range(30)],
        [*range(30, 42)],
    )


@pytest.mark.parametrize("layout", ["folders", "split column"])
def test_a_labelled_test_split_stays_unseen_unless_an_earlier_run_used_it(tmp_path, layout):
    if layout == "folders":
        write(tmp_path, images("train/{c}/{n}.png", ROWS[:42]))
        write(tmp_path, images("test/{c}/{n}.png", ROWS[42:]))
    else:
        with_column(tmp_path, "table", "split", lambda n: "test" if n >= 42 else "train")
    cfg, data, checkpoint = trained(tmp_path)
    assert sorted(numbers(data.train) + numbers(data.val)) == list(range(42))
    assert "test" in data.notes["not read"]
    assert numbers(evaluation_data(cfg, checkpoint)) == numbers(data.val)
    assert sorted(numbers(evaluation_data(cfg, checkpoint, split="test"))) == list(range(42, 48))

    earlier = upgrade(
        {**checkpoint, "run": {"held_out": False, "swin_version": "0.3.0"}, "step": 1}
    )
    assert sorted(numbers(evaluation_data(cfg, earlier))) == list(range(42, 48))
    resumed = read(tmp_path, stored=earlier)
    assert (len(resumed.train), sorted(numbers(resumed.val))) == (42, list(range(42, 48)))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_earlier_run_had_no_groups(tmp_path, layout):
    kind = with_column(tmp_path, layout, "patient_id", lambda n: n // 4)
    checkpoint = trained(tmp_path, targets=kind)[2]
    run = {"held_out": True, "swin_version": "0.3.0", "data": ""}
    earlier = upgrade({**checkpoint, "run": run, "step": 1})
    assert read(tmp_path, targets=kind, stored=earlier).train.groups is None


def test_a_stored_run_reads_what_it_read_although_other_tables_appear(tmp_path):
    write(
        tmp_path, {**images("train/{c}/{n}.png", ROWS[:42]), **images("val/{c}/{n}.png", ROWS[42:])}
    )
    cfg, data, checkpoint = trained(tmp_path)
    for name, rows in (("train", ROWS[:6]), ("val", ROWS[42:45])):
        write(tmp_path, {f"{name}.csv": table("", name + "/{c}/{n}.png,{c}", rows)})
    assert len(read(tmp_path).val) == 3
    assert len(evaluation_data(cfg, checkpoint)) == 6
    assert read(tmp_path, stored=checkpoint).identity == data.identity


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_run_opens_its_table_once(tmp_path, monkeypatch, layout):
    kind = with_column(tmp_path, layout, "split,patient", lambda n: f"{SIDES[n]},{n // 3}")
    opened, original = collections.Counter(), DataPath.open
    monkeypatch.setattr(DataPath, "open", lambda path: opened.update([path.name]) or original(path))
    read(tmp_path, targets=kind).val.column("patient")
    assert opened["data.csv"] == 1


def test_a_table_in_each_folder_with_its_columns_in_any_order(tmp_path):
    write(tmp_path, {f"site{n // 24}/{n % 24}.png": image(n) for n, _ in ROWS})
    rows = [(n % 24, name) for n, name in ROWS]
    write(tmp_path, {"site0/a.csv": table("file,label", "{n}.png,{c}", rows[:24])})
    write(tmp_path, {"site1/a.csv": table("label,file", "{c},{n}.png", rows[24:])})
    data = read(tmp_path, "DATA.TRAIN", "*/a.csv")
    assert sorted(contents(data.train, data.val)) == expected(ROWS)


@pytest.mark.parametrize(
    "url", ["/data/local-files/?d=my%20pets/{n}.png", "https://example.org/my%20pets/{n}.png?v=1"]
)
def test_a_labelling_servers_urls_lead_to_the_files(tmp_path, url):
    write(tmp_path, images("my pets/{n}.png", ROWS))
    data = read(write(tmp_path, {"train.csv": table("image,choice", url + ",{c}", ROWS)}))
    assert sorted(contents(data.train, data.val)) == expected(ROWS)


def test_a_wide_table_shows_its_columns_and_offers_none(tmp_path):
    write(tmp_path, images("{n}.png", ROWS))
    write(tmp_path, {"train.csv": table("Width,ClassId,Path", "8,{k},{n}.png", ROWS)})
    assert "'Width' ('8'); 'ClassId' ('0', '1', '2')" in refusal(tmp_path)


@pytest.mark.parametrize("name, words", [("{n}.png", "cannot be read"), ("{n}.nii", "2 of 2")])
def test_a_class_without_a_readable_image_is_refused(tmp_path, name, words):
    broken = {
        f"owl/{name.format(n=n)}": image(n)[1:-60] if "nii" in name else image(n)[:-60]
        for n in (100, 101)
    }
    message = refusal(write(tmp_path, {**images("{c}/{n}.png", ROWS), **broken}))
    assert "owl" in message and words in message


def test_a_masks_class_name_is_not_syntax(tmp_path):
    with_column(tmp_path, "masks", "site", str)
    write(tmp_path, {"classes.txt": "grade=1\ngrade=0"})
    assert read(tmp_path, targets="mask").train.classes == ["grade=1", "grade=0"]
    write(tmp_path, {"classes.txt": "\n".join(f"c{n}" for n in range(5000))})
    assert "4,096" in refusal(tmp_path, targets="mask")
