"""Reading boxes, against the boxes that were drawn and against supervision."""

import json

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

import swin
from swin.data.layouts.annotations import coco_ids
from swin.data.sources.datasets import read_dataset
from swin.data.spec import DataSpec, TargetKind
from tests.data.downloads import read, readings, refusal
from tests.detection.scenes import FORMATS, NAMES, coco_of, put, scene, voc_of, write

BOXES = {"targets": TargetKind.OBJECTS}


def objects_of(split):
    """Map each image's number to its sorted (name, box) pairs."""
    return {
        int(split.location(n).rpartition("/")[2][:-4]): sorted(
            (split.classes[int(row[5])], row[:4].tolist()) for row in split.objects[split.row(n)]
        )
        for n in range(len(split))
    }


@pytest.mark.parametrize("format", FORMATS)
def test_every_format_gives_the_boxes_that_were_drawn(tmp_path, format):
    data = read(write(tmp_path / "download" / "v1", format).parent, **BOXES)
    assert data.train.classes == sorted(NAMES)
    assert objects_of(data.train) == {n: sorted(scene(n)[1]) for n in range(16)}
    assert objects_of(data.val) == {n: sorted(scene(n)[1]) for n in range(100, 108)}


@pytest.mark.slow
@pytest.mark.parametrize("format", FORMATS[:3])
def test_supervision_reads_the_same(tmp_path, format):
    dataset = pytest.importorskip("supervision").DetectionDataset
    root = write(tmp_path, format, val=0)
    reader, *paths = {
        "coco": (dataset.from_coco, "train", "train/_annotations.coco.json"),
        "yolo": (dataset.from_yolo, "train/images", "train/labels", "data.yaml"),
        "voc": (dataset.from_pascal_voc, "JPEGImages", "Annotations"),
    }[format]
    theirs = reader(*(str(root / path) for path in paths))
    ours = objects_of(read(root, "DATA.VAL_SHARE", 0, **BOXES).train)
    assert len(theirs) == len(ours)
    for path, found in theirs.annotations.items():
        boxes = found.xyxy.astype(float).round(2).tolist()
        names = [theirs.classes[n] for n in found.class_id]
        assert sorted(zip(names, boxes)) == ours[int(path.rpartition("/")[2][:-4])]


def test_a_dataset_in_torchvisions_form(detect, tmp_path):
    class Scenes(list):
        classes = NAMES

    def item(number):
        image, objects = scene(number)
        labels = torch.tensor([NAMES.index(name) for name, _ in objects], dtype=torch.int64)
        return image, {"boxes": torch.tensor([box for _, box in objects]), "labels": labels}

    run = swin.train(detect, data=Scenes(map(item, range(20))), output=tmp_path)
    assert swin.load_predictor(run.last).classes == sorted(NAMES) and "map50" in run.metrics[-1]


def test_a_hold_out_keeps_copies_together_and_has_every_class(tmp_path):
    root = write(tmp_path, "labelme", train=20, val=0)
    for number in range(20):
        for ending in ("png", "json"):
            content = (root / f"train/{number}.{ending}").read_bytes()
            (root / f"train/{number + 1000}.{ending}").write_bytes(content)
    data = read(root, "DATA.COPIES", "group", **BOXES)
    held = set(objects_of(data.val))
    assert held and {n % 1000 for n in held}.isdisjoint(n % 1000 for n in objects_of(data.train))
    assert data.val.labels.any(0).all()


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("7 0.5 0.5 0.2 0.2", "class 7"),
        ("0 0.9 0.5 0.5 0.2", "outside its image"),
        ("0 40 20 10 10", "outside its image"),
        ("0 0.5 0.5 0.2", "a box or a polygon"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, words):
    put(write(tmp_path, "yolo") / "train/labels/3.txt", f"0 0.5 0.5 0.1 0.1\n{line}\n")
    message = refusal(tmp_path, **BOXES)
    assert "3.txt, line 2" in message and words in message


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda coco: coco["annotations"][2].update(category_id=4), "annotation 3"),
        (lambda coco: coco["images"][1].update(width=40), "40 x 48"),
        (lambda coco: coco["images"][1].update(file_name="gone.png"), "gone.png"),
        (lambda coco: coco["annotations"][0].pop("image_id"), "lacks 'image_id'"),
    ],
)
def test_a_bad_coco_file_is_named(tmp_path, change, words):
    change(coco := coco_of(range(16)))
    put(write(tmp_path, "coco") / "train/_annotations.coco.json", coco)
    message = refusal(tmp_path, **BOXES)
    assert "_annotations.coco.json" in message and words in message


def test_a_box_without_area_is_counted_and_a_corner_of_0_moves_vocs_origin(tmp_path):
    objects = [("car", [4, 4, 5, 5]), ("car", [1, 1, 20, 20])]
    put(write(tmp_path, "voc") / "Annotations/1.xml", voc_of(objects))
    data = read(tmp_path, **BOXES)
    assert objects_of(data.train)[1] == objects[1:] and "no area: 1" in data.notes["not read"]
    put(tmp_path / "Annotations/2.xml", voc_of([("car", [-1, 3, 20, 20])]))
    assert objects_of(read(tmp_path, **BOXES).train)[1] == [("car", [2, 2, 20, 20])]


def test_two_formats_are_refused_with_a_key_for_each(tmp_path):
    write(write(tmp_path, "coco"), "voc")
    for image in (tmp_path / "JPEGImages").iterdir():
        image.unlink()
    for data in readings(tmp_path, **BOXES):
        assert objects_of(data.train)[1] == sorted(scene(1)[1])


@pytest.mark.parametrize("orientation", range(2, 9))
def test_exif_turns_boxes_with_their_image(tmp_path, orientation):
    root = write(tmp_path, "coco")
    for number, tag in ((1, orientation), (2, 6)):  # The second shows how they were drawn.
        exif = Image.Exif()
        exif[0x0112] = tag
        put(root / f"train/{number}.png", scene(number)[0], exif=exif)
    shown = np.array(ImageOps.exif_transpose(Image.open(root / "train/1.png")))
    boxes = objects_of(read(root, "DATA.EXIF_ROTATE", True, **BOXES).train)[1]
    painted = np.zeros(shown.shape[:2], bool)
    for _, box in boxes:
        x0, y0, x1, y1 = map(int, box)
        painted[y0:y1, x0:x1] = True
    assert (painted == (shown.max(2) > 100)).all()


def test_swin_data_counts_and_draws_the_objects(detect, boxes, tmp_path):
    found = swin.inspect_data(detect, data=boxes, report=tmp_path)
    coco = json.loads((boxes / "train/_annotations.coco.json").read_text())
    assert sum(found["objects"]["train"].values()) == len(coco["annotations"])
    assert not found["ignored"] and "data:image/jpeg" in (tmp_path / "data.html").read_text()


def test_pascal_voc_with_masks_and_only_trainval_keeps_its_test_images_unseen(tmp_path):
    lists = write(tmp_path, "voc") / "ImageSets/Main"
    (lists / "train.txt").rename(lists / "trainval.txt")
    (lists / "valid.txt").rename(lists / "test.txt")
    put(tmp_path / "SegmentationClass/1.png", scene(1)[0].convert("P"))
    data = read(tmp_path, **BOXES)
    assert sorted([*objects_of(data.train), *objects_of(data.val)]) == list(range(16))


def test_yolos_path_keypoints_and_a_class_that_only_validation_has(tmp_path):
    write(tmp_path / "set", "yolo").joinpath("data.yaml").unlink()
    settings = "path: set\ntrain: train/images\nval: valid/images\nkpt_shape: [2, 2]\n"
    put(tmp_path / "data.yaml", f"{settings}names: {[*NAMES, 'boat']}")
    put(tmp_path / "set/valid/labels/101.txt", "3 .5 .5 .5 .5 .45 .45 .55 .55")
    data = read(tmp_path, **BOXES)
    assert objects_of(data.val)[101] == [("boat", [20, 12, 60, 36])] and len(data.train) == 16


def test_two_lists_of_yolos_names_are_refused(tmp_path):
    text = (write(tmp_path, "yolo") / "data.yaml").read_text()
    assert "Give the folder" in refusal(tmp_path / "data.yaml", **BOXES)
    put(tmp_path / "old.yaml", text.replace("roof", "tree"))
    (chosen,) = readings(tmp_path, words=["data.yaml and old.yaml"], **BOXES)
    assert chosen.train.classes == ["car", "pool", "tree"]


def test_cocos_ids_come_from_the_instances_and_not_the_keypoints(tmp_path):
    coco = coco_of([1])
    put(tmp_path / "annotations/instances_val2017.json", coco)
    put(tmp_path / "annotations/person_keypoints_val2017.json", {**coco, "categories": []})
    assert coco_ids(tmp_path / "val2017")["1.png"][1]["car"] == 20


def test_a_datasets_boxes_stay_on_its_pixels(detect, tmp_path):
    class Shifting(list):
        def __getitem__(self, row):
            return scene(row)[0], {"boxes": [[np.random.rand(), 0, 9, 9]], "labels": ["car"]}

    with pytest.raises(swin.InputError, match="random transform"):
        swin.train(detect, data=Shifting(range(20)), val_data=Shifting(range(4)), output=tmp_path)
    exif = Image.Exif()
    exif[0x0112] = 6
    photo = Image.open(put(tmp_path / "a.jpg", scene(1)[0], exif=exif)).convert("RGB")
    split = read_dataset(
        [(photo, {"boxes": [[60, 0, 79, 9]], "labels": ["car"]})], DataSpec(**BOXES)
    )
    assert split.store.open(0, True, 10**6).width == photo.width
