"""An ordinary input gives the result of a clean one; an ambiguous one gets a message."""

import csv
import io
import json
import shutil
import tarfile
import zipfile

import pytest
from torchvision.datasets import ImageFolder

from swin.data.io.filenames import VAL
from tests.data.downloads import class_folders, contents, offered, readings, split_of
from tests.support import COLOURS, assert_equal, cli, slow, write_classes
from tests.support.scores import flat

CLASSES = sorted(COLOURS)


def rows_of(root, split):
    return [
        (path.relative_to(root).as_posix(), path.parent.name)
        for path in sorted(root.glob(f"{split}/*/*"))
    ]


def as_csv(root, split):
    (root / f"{split}.csv").write_text(
        "".join(f"photos/{path},{name}\n" for path, name in rows_of(root, split))
    )
    (root / "photos").mkdir(exist_ok=True)
    (root / split).rename(root / "photos" / split)


def as_zip(root, split):
    with zipfile.ZipFile(root / f"{split}.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for path, _ in rows_of(root, split):
            archive.write(root / path, path.split("/", 1)[1])
    lines = [
        f"{path.split('/', 1)[1]}\t{CLASSES.index(name)}\n" for path, name in rows_of(root, split)
    ]
    (root / f"{split}_map.txt").write_text("".join(lines))
    shutil.rmtree(root / split)


def as_shards(root, split):
    rows = rows_of(root, split)
    for start in range(0, len(rows), 20):
        with tarfile.open(root / f"{split}-{start:06}.tar", "w") as shard:
            for number, (path, name) in enumerate(rows[start : start + 20], start):
                shard.add(root / path, f"{number:06}.png")
                label = tarfile.TarInfo(f"{number:06}.cls")
                label.size = 1
                shard.addfile(label, io.BytesIO(b"%d" % CLASSES.index(name)))
    (root / "classes.txt").write_text("\n".join(CLASSES))
    shutil.rmtree(root / split)


def as_tar(root, split):
    with tarfile.open(root / f"{split}.tar", "w") as archive:
        for path, _ in reversed(rows_of(root, split)) if split == "train" else rows_of(root, split):
            archive.add(root / path, path)
    shutil.rmtree(root / split)


def as_parquet(root, split):
    pyarrow, files = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    rows = [
        {"image": {"bytes": (root / path).read_bytes(), "path": path}, "label": name}
        for path, name in rows_of(root, split)
    ]
    files.write_table(pyarrow.Table.from_pylist(rows), root / f"{split}.parquet", 10)
    shutil.rmtree(root / split)


def as_22k_json(root, split):
    rows = [[f"all/{path}", CLASSES.index(name)] for path, name in rows_of(root, split)]
    (root / f"ILSVRC2011fall_whole_map_{split}.txt").write_text(json.dumps(rows))
    (root / "all").mkdir(exist_ok=True)
    (root / split).rename(root / "all" / split)


def with_other_split_names(root, split):
    (root / split).rename(root / {"train": "Training", "val": "valid"}[split])


def with_junk(root, split):
    image = min(root.glob(f"{split}/red/*"))
    for path in (
        ".ipynb_checkpoints/a.png",
        "__MACOSX/red/._a.png",
        "red/._a.png",
        "red/.ipynb_checkpoints/a.png",
        "@eaDir/a.png",
    ):
        (root / split / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(image, root / split / path)
    for path in (
        ".DS_Store",
        "red/Thumbs.db",
        "red/desktop.ini",
        "red/notes.txt",
        "red/a.png:Zone.Identifier",
    ):
        (root / split / path).write_text("junk")


def with_wrong_extensions(root, split):
    for number, path in enumerate(root.glob(f"{split}/*/*")):
        path.rename(path.with_suffix([".JPG", "", ".webp"][number % 3]))


@pytest.fixture
def data(project, tmp_path):
    project.data = shutil.copytree(project.data, tmp_path / "my data")
    return project.data


def predictions(best, data, report):
    scores = cli(
        "eval", "--checkpoint", best, "--data-path", data, "--json", "--report", report
    ).json()
    with (report / "predictions.csv").open() as file:
        return scores, [row[1:] for row in csv.reader(file)]


@pytest.mark.parametrize(
    "convert",
    [
        as_csv,
        slow(as_zip),
        slow(as_tar),
        as_shards,
        as_parquet,
        slow(as_22k_json),
        slow(with_other_split_names),
        with_junk,
        slow(with_wrong_extensions),
    ],
)
def test_every_source_gives_the_same_predictions_and_weights(
    project, data, best, tmp_path, convert
):
    expected = predictions(best, data, tmp_path)
    project.train("--max-steps", 2, tag="folders").ok()
    for split in ("train", "val"):
        convert(data, split)
    assert predictions(best, data, tmp_path) == expected
    project.train("--max-steps", 2).ok()
    assert project.checkpoint()["classes"] == CLASSES
    assert_equal(project.checkpoint()["model"], project.checkpoint("folders")["model"])


LISTS = {
    "header": ("val.csv", "path,label\n", "{},{}\n", "utf-8"),
    "Excel": ("val.csv", "Image,Class\r\n", "{},{}\r\n", "utf-8-sig"),
    "German Excel": ("val.csv", "sep=;\r\n", "{};{};;\r\n", "cp1252"),
    "Unicode text": ("val.txt", "", "{}\t{}\r\n", "utf-16"),
    "quoted": ("val.csv", "", '"{}", "{}"\n\n', "utf-8"),
    "spaces": ("val.txt", "# made by hand\n", "{} {} \n", "utf-8"),
    "class first": ("val.tsv", "label\tfile\n", "{1}\t./{0}\n", "utf-8"),
    "more columns": ("val.csv", ",file,label,size\n", "7,{},{},12\n", "utf-8"),
    "old Mac": ("VAL.CSV", "", "{},{}\r", "utf-8"),
}


@pytest.mark.parametrize("kind", LISTS)
@pytest.mark.parametrize("slash", ["/", "\\"])
def test_label_lists_as_spreadsheets_save_them(tmp_path, kind, slash):
    name, head, line, encoding = LISTS[kind]
    rows = [("a b/1.png", "café"), ("a b/2.png", "polar bear"), ("a b/3.png", "007")]
    (tmp_path / "a b").mkdir()
    for path, _ in rows:
        (tmp_path / path).write_bytes(b"image")
    text = head + "".join(line.format(path.replace("/", slash), label) for path, label in rows)
    (tmp_path / name).write_bytes(text.encode(encoding))
    split = split_of(tmp_path, VAL)
    assert list(zip(split.store.names, (split.classes[label] for label in split.labels))) == rows


def test_classes_and_images_come_in_torchvisions_order(tmp_path):
    write_classes(tmp_path, 15, colours=dict.fromkeys(["b", "B", "10", "9", "é"], (9, 9, 9)))
    ours, theirs = class_folders(tmp_path), ImageFolder(tmp_path)
    assert ours.classes == theirs.classes
    assert [(ours.location(n), ours.labels[n]) for n in range(15)] == theirs.samples


def test_a_subset_of_the_classes_is_scored_by_name(data, best, tmp_path):
    _, everything = predictions(best, data, tmp_path)
    shutil.rmtree(data / "val/blue")
    scores, rows = predictions(best, data, tmp_path)
    assert [row[:2] for row in rows] == [row[:2] for row in everything if row[0] != "blue"]
    assert scores["top1"] > 80


def test_a_folder_with_no_split_holds_out_a_share_of_each_class(project, images, tmp_path):
    project.data = shutil.copytree(images / "val", tmp_path / "unsplit")
    assert "9 of its 101 images are held out" in project.train().ok().out
    scores, rows = predictions(project.folder() / "last.pth", project.data, tmp_path / "report")
    assert [row[0] for row in rows[1:]] == sorted(CLASSES * 3)
    assert scores["loss"] == pytest.approx(project.metrics("val")[-1]["loss"])
    for path in list(project.data.glob("[rg]*/*")):
        path.write_bytes(path.read_bytes() + b"edited")
    cli("eval", "--checkpoint", project.folder() / "last.pth").refused("has changed")


def test_unreadable_images_are_named_once_counted_and_weigh_nothing(project, data):
    broken = [min(data.glob(f"{split}/red/*")) for split in ("train", "val")]
    for path in broken:
        path.write_bytes(path.read_bytes()[:100])
    result = project.train().ok()
    assert [result.err.count(str(path)) for path in broken] == [1, 1]
    command = ["eval", "--checkpoint", project.folder() / "last.pth", "--json"]
    scores = cli(*command).json()
    broken[1].unlink()
    assert (
        flat(scores) == pytest.approx(flat({**cli(*command).json(), "skipped": 1}))
        and scores["images"] == 100
    )


def test_classes_that_look_alike_are_refused(project, data):
    rows = [
        f"{path},{name if number else 'Blue.'}"
        for number, (path, name) in enumerate(rows_of(data, "train"))
    ]
    (data / "train.csv").write_text("\n".join(rows))
    project.train("--max-steps", 1).refused("'Blue.', 'blue'")


def test_two_classes_and_an_odd_batch(project, data):
    for split in ("train", "val"):
        shutil.rmtree(data / split / "green")
    project.train("--batch-size", 5).ok()
    assert (project.checkpoint()["classes"], project.checkpoint()["step"]) == (["blue", "red"], 12)


def flatten_val(data):
    for path in list(data.glob("val/*/*")):
        path.rename(data / "val" / path.name)


def link_val_to_train(data):
    shutil.rmtree(data / "val")
    (data / "val").symlink_to("train")


def break_images(data):
    for path in sorted(data.glob("train/red/*"))[:3]:
        path.write_bytes(b"")


def cut_a_shard(data):
    as_shards(data, "train")
    shard = min(data.glob("*.tar"))
    shard.write_bytes(shard.read_bytes()[:20480])


def write_list(text):
    return lambda data: (data / "val.csv").write_text(text)


FAULTS = {
    "unknown class": (
        lambda data: (data / "val/red").rename(data / "val/Red"),
        [],
        ["'Red'", "'red'"],
    ),
    "flat validation folder": (flatten_val, [], ["val", "no labels"]),
    "validation is training": (link_val_to_train, [], ["in both"]),
    "a training image in the list": (write_list("train/red/0-002.png,red\n"), [], ["in both"]),
    "a row without a class": (
        write_list("val/red/1-002.png,red\nval/red/1-005.png\n"),
        [],
        ["line 2"],
    ),
    "paths that lead nowhere": (write_list("a.png,red\n"), [], ["relative to"]),
    "no training split": (lambda data: shutil.rmtree(data / "train"), [], ["no train/"]),
    "empty": (lambda data: [shutil.rmtree(path) for path in data.iterdir()], [], ["no images"]),
    "missing": (shutil.rmtree, [], ["does not exist"]),
    "too many unreadable": (break_images, [], ["DATA.MAX_UNREADABLE", "5.0%"]),
    "a cut shard": (cut_a_shard, [], ["train-000000.tar", "not a whole"]),
    "NUM_CLASSES": (None, ["MODEL.NUM_CLASSES", 1000], ["MODEL.NUM_CLASSES is 1000", "3 classes"]),
    "less than a batch": (None, ["DATA.BATCH_SIZE", 64], ["48 training images", "--batch-size 48"]),
    "too many channels": (None, ["MODEL.SWIN.IN_CHANS", 5], ["IN_CHANS is 5", "3 band"]),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_what_is_ambiguous_is_refused_by_name(project, data, fault):
    change, opts, words = FAULTS[fault]
    if change:
        change(data)
    assert not offered(project.train(opts=opts).refused(*words).err)


def test_two_validation_folders_are_refused_until_one_is_named(data):
    (data / "valid").mkdir()
    (chosen,) = readings(data, words=["'val', 'valid'"])
    assert contents(chosen.val) == contents(class_folders(data / "val"))


def test_eval_never_takes_training_images_by_accident(data, best):
    cli("eval", "--checkpoint", best, "--data-path", data / "train").refused("a training image")
    shutil.rmtree(data / "val")
    cli("eval", "--checkpoint", best, "--data-path", data).refused("no val/")


@pytest.mark.parametrize("channels", [1, 2, 4])
def test_other_channel_counts_and_a_size_that_is_not_square(project, channels):
    colourless = ["AUG.AUTO_AUGMENT", "none", "AUG.COLOR_JITTER", 0] if channels > 1 else []
    project.train(
        "--max-steps",
        4,
        opts=["MODEL.SWIN.IN_CHANS", channels, "DATA.IMG_SIZE", "37x50", *colourless],
    ).ok()
    assert project.checkpoint()["model"]["patch_embed.proj.weight"].shape[1] == channels
