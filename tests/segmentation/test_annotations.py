"""Masks as tools export them, and what their files say about their values."""

import json

import numpy as np
import pytest
import tifffile
from PIL import Image

from swin.data.spec import TargetKind
from tests.data.downloads import read, readings, refusal
from tests.detection.scenes import HEIGHT, NAMES, WIDTH, coco_of, put, scene, write

MASKS = {"targets": TargetKind.MASK}
CLASSES = ["background", *sorted(NAMES)]


def mask_of(number):
    mask = np.zeros((HEIGHT, WIDTH), np.uint8)
    for name, (x0, y0, x1, y1) in scene(number)[1]:
        mask[y0:y1, x0:x1] = CLASSES.index(name)
    return mask


def assert_masks(data, count, expected=mask_of):
    assert len(data.train) + len(data.val) == count
    for split in (data.train, data.val):
        for index in range(len(split)):
            image, mask = split.masks.read(split.row(index))
            pixels = image.decode(3).tobytes()
            number = next(
                n for n in [*range(16), *range(100, 108)] if scene(n)[0].tobytes() == pixels
            )
            np.testing.assert_array_equal(mask, expected(number))


def pairs(root, image_name, mask_name, mask=mask_of, **options):
    for number in range(12):
        put(root / image_name.format(number), scene(number)[0])
        path = root / mask_name.format(number)
        if options:
            path.parent.mkdir(exist_ok=True)
            tifffile.imwrite(path, mask(number), **options)
        else:
            put(path, Image.fromarray(mask(number)))
    return root


@pytest.mark.parametrize("format", ["coco", "yolo", "labelme"])
def test_polygons_give_the_masks_that_were_drawn(tmp_path, format):
    pytest.importorskip("pycocotools")
    data = read(write(tmp_path, format, polygons=True), **MASKS)
    assert data.train.classes == CLASSES
    assert_masks(data, 24)


def test_cocos_run_lengths_do_too(tmp_path):
    encode = pytest.importorskip("pycocotools.mask").encode
    coco = coco_of(range(16))
    for entry in coco["annotations"]:
        x, y, width, height = entry["bbox"]
        pixels = np.zeros((HEIGHT, WIDTH), np.uint8, order="F")
        pixels[y : y + height, x : x + width] = 1
        entry["segmentation"] = {
            "size": [HEIGHT, WIDTH],
            "counts": encode(pixels)["counts"].decode(),
        }
    put(write(tmp_path, "coco", val=0) / "train/_annotations.coco.json", coco)
    assert_masks(read(tmp_path, **MASKS), 16)


def test_boxes_alone_give_no_masks(tmp_path):
    assert "1.txt, line 1 has no polygon" in refusal(write(tmp_path, "yolo"), **MASKS)


def run_lengths(root, title, order):
    lines = [f"ImageId,ClassId,{title}"]
    for number in range(12):
        put(root / f"train_images/{number}.png", scene(number)[0])
        for name in NAMES:
            flat = np.pad((mask_of(number) == CLASSES.index(name)).ravel(order), 1)
            edges = np.flatnonzero(flat[1:] != flat[:-1]) + 1
            edges[1::2] -= edges[::2]
            lines.append(f"{number}.png,{name},{' '.join(map(str, edges))}")
    return put(root / "train.csv", "\n".join(lines)).parent


def test_a_table_of_run_lengths(tmp_path):
    assert_masks(read(run_lengths(tmp_path / "kaggle", "EncodedPixels", "F"), **MASKS), 12)
    _, along_rows = readings(run_lengths(tmp_path / "other", "segmentation", "C"), **MASKS)
    assert_masks(along_rows, 12)


@pytest.mark.parametrize(
    ("image", "mask", "keys"),
    [
        ("imagesTr/case_{:03}_0000.png", "labelsTr/case_{:03}.png", []),
        (
            "ISIC_Training_Input/ISIC_{}.png",
            "ISIC_Training_GroundTruth/ISIC_{}_segmentation.png",
            [],
        ),
        ("training/images/{}_training.tif", "training/1st_manual/{}_manual1.png", []),
        ("images/img_{}.png", "masks/mask_{}.png", []),
        ("photos/{}-left-rgb.png", "truth/{}.v2.png", ["DATA.SEG.MASKS", "truth"]),
    ],
)
def test_names_pair_but_for_the_words_that_all_share(tmp_path, image, mask, keys):
    assert_masks(read(pairs(tmp_path, image, mask), *keys, **MASKS), 12)


def test_a_refusal_shows_the_names_that_did_not_pair(tmp_path):
    pairs(tmp_path, "images/tile_{}.png", "masks/tile_{}.png")
    (tmp_path / "masks/tile_3.png").rename(tmp_path / "masks/tile_33.png")
    message = refusal(tmp_path, **MASKS)
    assert "images/tile_3.png" in message and "masks/tile_33.png" in message


def test_nnunets_names_and_its_unlabelled_test_images(tmp_path):
    pairs(tmp_path, "imagesTr/c_{}_0000.png", "labelsTr/c_{}.png")
    put(tmp_path / "imagesTs/c_50_0000.png", scene(50)[0])
    put(tmp_path / "dataset.json", json.dumps({"labels": {n: v for v, n in enumerate(CLASSES)}}))
    assert read(tmp_path, **MASKS).train.classes == CLASSES


def test_several_masks_of_an_image_merge_and_a_preview_is_no_image(tmp_path):
    pairs(tmp_path, "{}.png", "{}_mask.png", lambda n: mask_of(n) * (np.arange(WIDTH) < 40))
    pairs(tmp_path, "{}_viz.png", "{}_mask_1.png", lambda n: mask_of(n) * (np.arange(WIDTH) >= 40))
    assert_masks(read(tmp_path, **MASKS), 12)


def test_masks_that_each_number_the_classes_anew_go_by_name(tmp_path):
    def names(number):
        return ["background", *np.roll(NAMES, number)]

    def renumbered(number):
        return np.array([names(number).index(n) for n in CLASSES], np.uint8)[mask_of(number)]

    pairs(tmp_path, "{}/img.png", "{}/label.png", renumbered)
    for number in range(12):
        put(tmp_path / f"{number}/label_names.txt", "\n".join(names(number)))
    assert_masks(read(tmp_path, **MASKS), 12)


@pytest.mark.parametrize(
    ("kind", "value"), [(np.uint16, 65535), (np.uint8, 9), (np.float32, np.nan)]
)
def test_no_data_in_a_mask_is_ignored(tmp_path, kind, value):
    def edged(number, mark):
        return np.where(np.arange(WIDTH) < 4, mark, mask_of(number).astype(float))

    tag = (42113, "s", 0, str(value), True)
    pairs(
        tmp_path,
        "images/{}.png",
        "masks/{}.tif",
        lambda n: edged(n, value).astype(kind),
        extratags=[tag],
    )
    assert_masks(read(tmp_path, **MASKS), 12, lambda n: edged(n, -100))


def test_instance_ids_and_names_that_count_from_one_are_refused_with_the_right_keys(tmp_path):
    def instances(number):
        return np.resize(np.arange(8 + number, dtype=np.uint8), (HEIGHT, WIDTH))

    root = pairs(tmp_path / "cells", "images/{}.png", "masks/{}.png", instances)
    (data,) = readings(root, words=["instance"], **MASKS)
    assert_masks(data, 12, lambda n: instances(n) > 0)
    root = pairs(tmp_path / "pets", "images/{}.png", "masks/{}.png", lambda n: mask_of(n) + 1)
    put(root / "classes.txt", "\n".join(CLASSES))
    (data,) = readings(root, words=["from 1"], **MASKS)
    assert data.train.classes == CLASSES
    assert_masks(data, 12)


def test_bands_stacks_and_volumes_are_refused_by_name(tmp_path):
    def one_hot(number):
        return (mask_of(number) == np.arange(4)[:, None, None]).astype(np.uint8)

    bands = pairs(
        tmp_path / "a", "images/{}.png", "masks/{}.tif", one_hot, photometric="minisblack"
    )
    assert "4 bands" in refusal(bands, **MASKS)
    page = Image.fromarray(mask_of(1))
    stack = pairs(tmp_path / "b", "images/{}.png", "masks/{}.tif")
    put(stack / "masks/1.tif", page, save_all=True, append_images=[page])
    assert "stack of 2 pages" in refusal(stack, **MASKS)
    put(tmp_path / "c/imagesTr/1_0000.nii.gz", "")
    assert "Volumes" in refusal(tmp_path / "c", **MASKS)


@pytest.mark.parametrize("typed", ["bg=0,roof=1,pool=2,car=3", "background,roof,pool,car"])
def test_typed_classes_keep_the_names_of_polygons(tmp_path, typed):
    pytest.importorskip("pycocotools")
    data = read(write(tmp_path, "coco"), "DATA.SEG.CLASSES", typed, **MASKS)
    assert data.train.classes[1:] == ["roof", "pool", "car"]
    assert_masks(data, 24, lambda number: np.array([0, 3, 2, 1])[mask_of(number)])


def test_an_image_does_not_take_the_mask_of_another(tmp_path):
    pairs(tmp_path, "images/train/a_{}.png", "masks/a_{}.png")
    for number in range(3):
        put(tmp_path / f"images/val/b_{number}.png", scene(100 + number)[0])
    assert "images/val/b_0.png" in refusal(tmp_path, **MASKS)


@pytest.mark.parametrize("folders", ["{site}_{role}", "{site}_data/{role}"])
def test_each_site_keeps_its_own_masks(tmp_path, folders):
    for number in range(12):
        site, name = "abcd"[number // 3], f"{number % 3}.png"
        put(tmp_path / folders.format(site=site, role="images") / name, scene(number)[0])
        mask = Image.fromarray(mask_of(number))
        put(tmp_path / folders.format(site=site, role="masks") / name, mask)
    assert_masks(read(tmp_path, **MASKS), 12)


@pytest.mark.filterwarnings("ignore:Dataset has no geotransform")
def test_gdals_page_of_validity_is_no_slice_of_a_volume(tmp_path):
    rasterio = pytest.importorskip("rasterio")
    pairs(tmp_path, "images/{}.tif", "masks/{}.png")
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=True), rasterio.open(
        tmp_path / "images/1.tif", "r+"
    ) as file:
        file.write_mask(True)
    assert_masks(read(tmp_path, **MASKS), 12)


def test_a_mask_of_another_size_is_refused_before_it_is_decoded(tmp_path):
    pairs(tmp_path, "images/{}.png", "masks/{}.png")
    path = put(tmp_path / "masks/3.png", Image.new("L", (4000, 4000)))
    path.write_bytes(path.read_bytes()[:200])
    assert "is for 4000 x 4000 px" in refusal(tmp_path, **MASKS)
