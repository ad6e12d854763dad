"""One set of masks, in every layout and spelling, gives the same class at every pixel."""

import io
import itertools
import re
import shlex
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image, ImageOps

import swin
from swin.config import load
from swin.data.masks import IGNORED
from swin.data.spec import TargetKind
from swin.run.resolve.data import evaluation_data, training_data
from tests.segmentation.shapes import NAMES, OPTS, save, scene, write_scenes

SCENES = [scene(seed, (12, 18)) for seed in range(5)]
SPLITS = ["train"] * 3 + ["val"] * 2
PAINT = np.array([(0, 0, 0), (132, 41, 246), (254, 221, 58)], np.uint8)


def indexed(mask, colours):
    image = Image.fromarray(mask)
    image.putpalette(np.asarray(colours, np.uint8).tobytes())
    return image


def shuffled(mask, number, colours=PAINT):
    order = np.roll(np.arange(3, dtype=np.uint8), number)
    return indexed(order[mask], colours[order.argsort()])


def with_alpha(values):
    return np.dstack([values, np.full(values.shape[:2], 255, np.uint8)])


GREYS = np.array([0, 127, 255], np.uint8)
# Each takes a mask and its number. Classes that only values name come in ascending order.
SPELLINGS = {
    "ids": lambda mask, _: mask,
    "ids with gaps": lambda mask, _: np.array([0, 7, 26], np.uint8)[mask],
    "ids of 16 bits": lambda mask, _: mask.astype(np.uint16),
    "ids in three channels": lambda mask, _: np.dstack([mask] * 3),
    "ids in one channel": lambda mask, _: np.dstack([mask, 0 * mask, 0 * mask]),
    "greys": lambda mask, _: GREYS[mask],
    "greys, some with alpha": lambda mask, n: with_alpha(GREYS[mask]) if n % 2 else GREYS[mask],
    "greys, some in palettes": lambda mask, n: (
        shuffled(mask, n, np.dstack([GREYS] * 3)[0]) if n % 2 else GREYS[mask]
    ),
    "one palette": lambda mask, _: indexed(mask, PAINT[::-1]),
    "palettes that differ": shuffled,
    "colours": lambda mask, _: PAINT[mask],
    "colours with alpha": lambda mask, _: with_alpha(PAINT[mask]),
    "colours, some in palettes": lambda mask, n: indexed(mask, PAINT) if n % 2 else PAINT[mask],
}
LONG = {"train": "training", "val": "validation"}
# The paths of an image and of its mask, from the split and the number
FOLDERS = {
    "beside": ("{0}/images/{1}.png", "{0}/masks/{1}.png"),
    "splits inside": ("imgs/{0}/{1}.bmp", "labels/{0}/{1}.png"),
    "ADE20K": ("images/{2}/ADE_{1}.png", "annotations/{2}/ADE_{1}.png"),
    "mmsegmentation": ("img_dir/{0}/{1}.png", "ann_dir/{0}/{1}.tif"),
    "Roboflow": ("{0}/a{1}_jpg.rf.1f.png", "{0}/a{1}_jpg.rf.1f_mask.png"),
    "Carvana": ("{0}/{1}.png", "{0}_masks/{1}_mask.png"),
    "a folder each": ("{0}/case{1}/image.png", "{0}/case{1}/mask.png"),
    "VOC": ("JPEGImages/{1}.png", "SegmentationClass/{1}.png"),
    "csv": ("p/{1}.png", "q/other{1}.png"),
    "one csv": ("p/{1}.png", "q/{1}.png"),
    "glob": ("{0}/{1}.png", "{0}/{1}_manual1.png"),
    "named folder": ("{0}/{1}.png", "drawn/{1}.png"),
    "zip": ("data/{0}/images/{1}.png", "data/{0}/masks/{1}.png"),
}
KEYS = {"glob": {"DATA.SEG.MASKS": "*_manual1.png"}, "named folder": {"DATA.SEG.MASKS": "drawn"}}


class Pairs(list):
    """A Dataset that can carry `classes`."""


def png(picture):
    content = io.BytesIO()
    (picture if isinstance(picture, Image.Image) else Image.fromarray(picture)).save(content, "png")
    return {"bytes": content.getvalue(), "path": None}


def write(folder, layout, masks):
    """Write the scenes with those masks, and return the arguments of `read`."""
    pairs = [(image, mask) for (image, _), mask in zip(SCENES, masks)]
    if layout == "Dataset":
        return {"data": Pairs(pairs[:3]), "val_data": Pairs(pairs[3:])}
    if layout == "Parquet":
        for split, own in (("train", pairs[:3]), ("validation", pairs[3:])):
            rows = [{"image": png(image), "annotation": png(mask)} for image, mask in own]
            pq.write_table(pa.Table.from_pylist(rows), folder / f"{split}.parquet")
        return {"path": folder}
    lines = {"train": [], "val": []}
    for number, (split, pair) in enumerate(zip(SPLITS, pairs)):
        names = [path.format(split, number, LONG[split]) for path in FOLDERS[layout]]
        lines[split].append(str(number) if layout == "VOC" else ",".join(names))
        for picture, name in zip(pair, names):
            save(picture, folder / name)
    for split, own in lines.items():
        if layout == "VOC":
            save(SCENES[0][0], folder / "JPEGImages/for_detection.png")
            save(SCENES[0][1], folder / "SegmentationObject/0.png")
            (folder / "ImageSets/Segmentation").mkdir(parents=True, exist_ok=True)
            (folder / f"ImageSets/Segmentation/{split}.txt").write_text("\r\n".join(own))
        elif layout == "csv":
            (folder / f"{split}.csv").write_text("\n".join(["image,mask", *own]))
    if layout == "one csv":
        rows = [f"{line},{split}" for split, own in lines.items() for line in own]
        (folder / "data.csv").write_text("\n".join(["image_path,mask_path,split", *rows]))
    if layout == "zip":
        return {"path": shutil.make_archive(folder / "all", "zip", folder, "data")}
    return {"path": folder, "opts": KEYS.get(layout, {})}


def read(path="", opts=None, data=None, val_data=None):
    """Return the names of the classes, and each image's pixels and classes."""
    cfg = load("segment", {**OPTS, "DATA.DATA_PATH": path, **(opts or {})})
    found = training_data(cfg, data, val_data, TargetKind.MASK)[1]
    return found.train.classes, [*pairs_of(found.train), *pairs_of(found.val)]


def pairs_of(split):
    pairs = (split.masks.read(split.row(index)) for index in range(len(split)))
    return [(np.asarray(image.decode(3)), mask) for image, mask in pairs]


def assert_the_scenes(pairs, scenes=SCENES):
    assert len(pairs) == len(scenes)
    for found, expected in zip(pairs, scenes):
        np.testing.assert_array_equal(found[0], expected[0])
        np.testing.assert_array_equal(found[1], expected[1])


def pasted(refusal, number=0):
    """Return the keys of one `--opts` that a message offers."""
    words = shlex.split(re.findall(r"`--opts (.*?)`", str(refusal.value))[number])
    return dict(zip(words[::2], words[1::2]))


@pytest.mark.parametrize("layout", [*FOLDERS, "Parquet", "Dataset"])
def test_every_layout_in_every_spelling(layout, tmp_path):
    for name, spelled in SPELLINGS.items():
        (folder := tmp_path / name).mkdir()
        masks = [spelled(mask, number) for number, (_, mask) in enumerate(SCENES)]
        classes, pairs = read(**write(folder, layout, masks))
        assert len(classes) == 3, name
        assert_the_scenes(pairs)


@pytest.mark.parametrize("form", ["bytes", "bits", "16 bits", "transparent"])
def test_in_masks_of_0_and_255_the_object_is_a_class(form, tmp_path):
    objects = [(image, (mask > 0).astype(np.uint8)) for image, mask in SCENES]
    spelled = {
        "bytes": lambda mask: mask * np.uint8(255),
        "bits": lambda mask: mask > 0,
        "16 bits": lambda mask: mask.astype(np.uint16) * 65535,
        "transparent": lambda mask: np.dstack([mask * 0 + 255] * 3 + [mask * np.uint8(255)]),
    }[form]
    assert_the_scenes(
        read(**write(tmp_path, "beside", [spelled(m) for _, m in objects]))[1], objects
    )


def test_255_beside_ids_is_ignored_unless_it_may_be_the_object(tmp_path):
    edged = [
        (image, np.where(np.eye(12, 18) > 0, IGNORED, mask.astype(int))) for image, mask in SCENES
    ]
    masks = [np.where(mask < 0, 255, mask).astype(np.uint8) for _, mask in edged]
    assert_the_scenes(read(**write(tmp_path / "void", "VOC", masks))[1], edged)

    objects = [(image, (mask > 0).astype(np.uint8)) for image, mask in SCENES]
    mixed = [mask * np.uint8(255 if n % 2 else 1) for n, (_, mask) in enumerate(objects)]
    given = write(tmp_path / "mixed", "beside", mixed)
    with pytest.raises(swin.InputError, match="'0', '1', '255'") as refusal:
        read(**given)
    assert_the_scenes(read(given["path"], pasted(refusal))[1], objects)

    given = write(tmp_path / "named", "beside", [mask * np.uint8(255) for _, mask in objects])
    (tmp_path / "named/classes.txt").write_text("background\ncrack\n")
    with pytest.raises(swin.InputError, match=r"0\.png has the value 255") as refusal:
        read(**given)
    classes, pairs = read(given["path"], pasted(refusal))
    assert classes == ["background", "crack"]
    assert_the_scenes(pairs, objects)


def test_palettes_that_share_no_colour_are_refused_with_both_readings(tmp_path):
    colours = np.random.default_rng(0).integers(256, size=(5, 9))
    given = write(tmp_path, "beside", [indexed(m, own) for (_, m), own in zip(SCENES, colours)])
    with pytest.raises(swin.InputError, match="share no colour") as refusal:
        read(**given)
    assert_the_scenes(read(tmp_path, pasted(refusal))[1])


def test_optimized_palettes_that_each_hold_a_few_of_many_classes(tmp_path):
    used = [np.array([1, 2 + 2 * n, 3 + 2 * n], np.uint8) for n in range(5)]
    masks = [indexed(m, [(20 * c, 9, 0) for c in own]) for (_, m), own in zip(SCENES, used)]
    expected = [(image, own[mask] - 1) for (image, mask), own in zip(SCENES, used)]
    assert_the_scenes(read(**write(tmp_path, "beside", masks))[1], expected)


def test_stray_values_are_refused_with_their_file_and_keys_that_work(tmp_path):
    masks = [GREYS[mask] for _, mask in SCENES]
    masks[1] = np.array([0, 128, 255], np.uint8)[SCENES[1][1]]
    given = write(tmp_path, "beside", masks)
    with pytest.raises(swin.InputError, match=r"128 in .*masks/1\.png") as refusal:
        read(**given)
    assert_the_scenes(read(tmp_path, pasted(refusal))[1])

    typed = {"DATA.SEG.CLASSES": "[a=0, b=127, c=255]"}
    with pytest.raises(swin.InputError, match=r"masks/1\.png has the value 128") as refusal:
        read(tmp_path, typed)
    ignored = read(tmp_path, {**typed, **pasted(refusal, 1)})[1][1][1]
    np.testing.assert_array_equal(ignored, np.array([0, IGNORED, 2])[SCENES[1][1]])


@pytest.mark.parametrize("colours", [GREYS[[0, 2, 2]], PAINT], ids=["grey", "rgb"])
@pytest.mark.parametrize("damage", ["jpeg", "bilinear"])
def test_blurred_masks_are_refused(colours, damage, tmp_path):
    for number in range(3):
        image, mask = scene(number, (48, 64))
        save(image, tmp_path / f"images/{number}.png")
        mask = Image.fromarray(colours[mask])
        if damage == "bilinear":
            mask = mask.resize((57, 43)).resize((64, 48))
        save(mask, tmp_path / f"masks/{number}.{'jpg' if damage == 'jpeg' else 'png'}")
    with pytest.raises(swin.InputError, match="not each looks like a class"):
        read(tmp_path)


DESCRIBED = {
    "train/_classes.csv": ("Pixel Value, Class\n0, ground\n1, roof\n2, tree\n", "ids"),
    "class_dict.csv": ("name,r,g,b\nground,0,0,0\nroof,132,41,246\ntree,254,221,58", "colours"),
    "_classes.csv": ("Pixel Value\tClass\t\n0\tground\t\n1\troof\t\n\t\t\n2\ttree\t\n", "ids"),
    "train/../_classes.csv": ("Notes;Class;ID\n;ground;0\nok;roof;1\n;tree;2", "ids"),
    "classes.txt": ("\ufeffground\r\nroof\r\ntree\r\n", "one palette"),
    "labelmap.txt": (
        "# label:color_rgb:parts:actions\nground:0,0,0::\nroof:132,41,246::\ntree:254,221,58::",
        "ids,colours,palettes that differ",
    ),
}


@pytest.mark.parametrize("file", DESCRIBED)
def test_the_data_sets_own_files_name_the_classes(file, tmp_path):
    text, spellings = DESCRIBED[file]
    for name in spellings.split(","):
        masks = [SPELLINGS[name](mask, number) for number, (_, mask) in enumerate(SCENES)]
        given = write(tmp_path / name, "Roboflow", masks)
        (tmp_path / name / file).write_text(text, "utf-8")
        classes, pairs = read(**given)
        assert classes == NAMES
        assert_the_scenes(pairs)


def test_a_list_of_classes_in_another_form_is_refused_with_the_right_one(tmp_path):
    given = write(tmp_path, "Roboflow", [SPELLINGS["ids"](mask, 0) for _, mask in SCENES])
    (tmp_path / "_classes.csv").write_text("Class,Remarks\nground,flat\n")
    with pytest.raises(swin.InputError, match="_classes.csv needs a column of names"):
        read(**given)


def test_cityscapes(tmp_path):
    for number, (split, (image, mask)) in enumerate(zip(SPLITS, SCENES)):
        stem = f"{split}/bonn/bonn_{number:06}_000019"
        save(image, tmp_path / f"leftImg8bit/{stem}_leftImg8bit.png")
        save(np.array([7, 26, 4], np.uint8)[mask], tmp_path / f"gtFine/{stem}_gtFine_labelIds.png")
        save(
            np.array([0, 13, 255], np.uint8)[mask],
            tmp_path / f"gtFine/{stem}_gtFine_labelTrainIds.png",
        )
        for other in ("color", "instanceIds"):
            save(image, tmp_path / f"gtFine/{stem}_gtFine_{other}.png")
    for _ in ("with raw ids", "with only the training ids"):
        classes, pairs = read(tmp_path)
        assert (len(classes), classes[13]) == (19, "car")
        assert_the_scenes(pairs, [(i, np.array([0, 13, IGNORED])[m]) for i, m in SCENES])
        for path in tmp_path.rglob("*_labelIds.png"):
            path.unlink()


def test_ade20k_counts_from_one(tmp_path):
    given = write(tmp_path, "ADE20K", [mask for _, mask in SCENES])
    expected = [(image, np.array([IGNORED, 0, 1])[mask]) for image, mask in SCENES]
    classes, pairs = read(tmp_path, {"DATA.SEG.REDUCE_ZERO_LABEL": True})
    assert classes == ["0", "1"]
    assert_the_scenes(pairs, expected)
    rows = ["Idx\tRatio\tTrain\tVal\tName", "1\t.1\t9\t9\twall", "2\t.1\t9\t9\tbuilding, edifice"]
    (tmp_path / "objectInfo150.txt").write_text("\n".join(rows))
    classes, pairs = read(**given)
    assert classes == ["wall", "building"]
    assert_the_scenes(pairs, expected)


@pytest.mark.parametrize("orientation", range(2, 9))
@pytest.mark.parametrize("drawn", ["upright", "stored", "tagged"])
def test_a_mask_turns_with_its_image(orientation, drawn, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = orientation
    expected = []
    for number, (split, pair) in enumerate(zip(SPLITS, SCENES)):
        paths = [tmp_path / split / kind / f"{number}.png" for kind in ("images", "masks")]
        for values, path in zip(pair, paths):
            save(values, path, exif=exif)
        expected.append([np.asarray(ImageOps.exif_transpose(Image.open(p))) for p in paths])
        if drawn != "tagged":
            save(expected[-1][1] if drawn == "upright" else pair[1], paths[1])
    if orientation > 4 or drawn == "tagged":  # the sizes or the tag tell
        assert_the_scenes(read(tmp_path)[1], expected)
        return
    with pytest.raises(swin.InputError, match="EXIF") as refusal:
        read(tmp_path)
    pairs = read(tmp_path, pasted(refusal, drawn == "stored"))[1]
    assert_the_scenes(pairs, SCENES if drawn == "stored" else expected)


def test_a_dataset_of_tensors_is_fetched_once_for_each_pair():
    class Rolling(Pairs):
        classes = NAMES
        calls = itertools.count()

        def __getitem__(self, index):
            by = next(self.calls)
            image, mask = (torch.from_numpy(np.roll(x, by, 1)) for x in SCENES[index])
            return image.permute(2, 0, 1), mask.long()[None]

    classes, pairs = read(data=Rolling(SCENES), val_data=Rolling(SCENES[:1]))
    assert classes == NAMES
    for image, mask in pairs:
        np.testing.assert_array_equal(image[..., 0] > 150, mask == 1)


FAULTS = {
    "no mask": (lambda f: (f / "train/masks/1.png").unlink(), r"without a mask: .*images/1\.png"),
    "another size": (
        lambda f: save(np.zeros((5, 7), np.uint8), f / "val/masks/7.png"),
        r"masks/7\.png is for 7 x 5 px, but its image",
    ),
    "damaged": (
        lambda f: (f / "train/masks/2.png").write_text("x"),
        r"masks/2\.png cannot be read",
    ),
    "two masks": (
        lambda f: shutil.copy(f / "train/masks/2.png", f / "train/masks/2_mask.png"),
        r"2\.png does not pair off",
    ),
    "no masks": (lambda f: shutil.rmtree(f / "train/masks"), "DATA.SEG.MASKS"),
    "fractions": (
        lambda f: save(scene(1)[1] / np.float32(3), f / "train/masks/1.png", format="tiff"),
        "fractions",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_refused_with_its_file(fault, tmp_path):
    damage, words = FAULTS[fault]
    damage(write_scenes(tmp_path))
    with pytest.raises(swin.InputError, match=words):
        read(tmp_path)


@pytest.mark.parametrize(
    "opts, words",
    [
        ({"DATA.SEG.CLASSES": "a=0,b=x"}, "DATA.SEG.CLASSES has the value 'x'"),
        ({"DATA.SEG.CLASSES": "a=0-1,b=1-2"}, "value 1 to two classes"),
        ({"DATA.SEG.IGNORE": "0,1"}, "one class"),
        ({"DATA.SEG.MASKS": "nowhere"}, "DATA.SEG.MASKS is 'nowhere'"),
    ],
)
def test_a_bad_key_is_refused(scenes, opts, words):
    with pytest.raises(swin.InputError, match=words):
        read(scenes, opts)


def test_other_data_is_matched_to_the_model_by_name(segmenter, tmp_path):
    for number, (image, mask) in enumerate(SCENES):
        save(image, tmp_path / f"{number}.png")
        save(2 - mask, tmp_path / f"{number}_mask.png")
    (tmp_path / "_classes.csv").write_text("Pixel Value, Class\n0, tree\n1, roof\n2, ground")
    stored = torch.load(segmenter.best, weights_only=True)
    cfg = load(segmenter.folder / "config.yaml", {"DATA.DATA_PATH": tmp_path})
    split = evaluation_data(cfg, stored, targets=TargetKind.MASK).matched_to(NAMES, "the model")
    assert_the_scenes(pairs_of(split))
