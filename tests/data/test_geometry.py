"""How an image is fitted to the model, turned and flipped, wherever it is read."""

import random

import numpy as np
import pytest
import torch
from PIL import Image
from timm.data import create_transform
from torchvision.transforms import v2

import swin
from swin.config import load
from swin.data.images.decode import LazyImage
from swin.data.loader import EvaluationLoader, Shard
from swin.data.sources import builtin
from swin.data.transforms.augment import Augmenter, Draws
from swin.data.transforms.preprocess import Normalize
from tests.data.downloads import class_folders, loader_of
from tests.support import Project, assert_equal, cli, slow
from tests.support.images import write_strips

PLAIN = {
    **dict.fromkeys(("AUG.MIXUP", "AUG.CUTMIX", "AUG.REPROB", "AUG.COLOR_JITTER"), 0),
    "AUG.AUTO_AUGMENT": "none",
}
STILL = {**PLAIN, "AUG.HFLIP": 0, "AUG.CROP_SCALE": [1, 1]}
TIMM_MODES = {"crop": ("center", 0.875), "squash": ("squash", 1.0), "pad": ("border", 1.0)}


def noise(height, width, seed=0):
    return np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)


def augmented(tiny, opts, pixels, count=40):
    """Return what training makes of one image, `count` times over."""
    cfg = swin.load_config(tiny, {**STILL, **opts})
    augmenter = Augmenter(load(cfg).augmentation, load(cfg).preprocessing)
    draws = Draws(0, 0, range(count))
    views = [augmenter.one(LazyImage.of(pixels, False, ""), draws, n) for n in range(count)]
    return torch.stack(views).permute(0, 2, 3, 1).numpy()


@pytest.fixture(scope="module")
def strips(tmp_path_factory):
    folder = tmp_path_factory.mktemp("strips")
    write_strips(folder / "train", 64)
    write_strips(folder / "val", 50, seed=1)
    return folder


@pytest.mark.parametrize("resize", TIMM_MODES)
@pytest.mark.parametrize("seed", range(3))
def test_validation_predict_transform_and_timm_give_the_same_pixels(best, tmp_path, resize, seed):
    rng = random.Random(seed)
    size = (rng.choice([36, 48, 64]), rng.choice([36, 48, 80]))
    (tmp_path / "a").mkdir()
    paths = [tmp_path / "a" / f"{number}.png" for number in range(8)]
    for path in paths:
        Image.fromarray(noise(rng.randint(8, 200), rng.randint(8, 200))).save(path)
    opts = {"DATA.RESIZE": resize, "DATA.IMG_SIZE": list(size)}
    predictor = swin.load_predictor(best, opts=opts)
    seen = predictor.preprocessing

    loader = EvaluationLoader(class_folders(tmp_path), seen, Shard())
    validated = next(loader.batches(8)).batch.images
    predicted = torch.stack([sample.views[0] for sample, _ in predictor.outputs(paths, 1)])
    assert torch.equal(validated, predicted)
    normalized = Normalize(seen.mean, seen.std)(validated)
    transform = swin.load_model(best, opts=opts).transform
    assert torch.equal(normalized, torch.stack([transform(Image.open(path)) for path in paths]))
    if resize != "crop" or size[0] == size[1]:  # timm rounds a non-square crop's resize otherwise
        mode, fraction = TIMM_MODES[resize]
        timm = create_transform(size, interpolation="bicubic", crop_mode=mode, crop_pct=fraction)
        theirs = torch.stack([timm(Image.open(path)) for path in paths])
        torch.testing.assert_close(normalized, theirs)


@pytest.mark.parametrize("depth", [{}, {"DATA.PIXEL_RANGE": [0, 255]}])
def test_padding_holds_in_training_and_random_crops_reach_the_ends(tiny, depth):
    strip = np.zeros((40, 160, 3), np.uint8)
    strip[:, :10, 0] = strip[:, -10:, 2] = 255
    views = augmented(tiny, {"DATA.RESIZE": "pad", "AUG.CROP_SCALE": [0.8, 1], **depth}, strip)
    assert (views[:, :10] == (124, 116, 104)).all() and (views[:, -10:] == (124, 116, 104)).all()
    assert (views[:, 16, 0, 0] > 200).any() and (views[:, 16, -1, 2] > 200).any()


def test_the_crop_ratio_is_in_the_images_own_pixels(tiny):
    board = (np.indices((200, 200)) // 10).sum(0) % 2 * np.uint8(255)
    opts = {"DATA.IMG_SIZE": [32, 96], "AUG.CROP_SCALE": [0.09, 0.09], "AUG.CROP_RATIO": [1, 1]}
    for view in augmented(tiny, opts, board.astype(np.uint8), 5)[..., 0] > 127:
        down, across = (np.diff(view, axis=axis).sum(axis).mean() for axis in (0, 1))
        assert abs(down - across) <= 1.5  # a square of the board has as many edges either way


def test_flips_and_quarter_turns_give_the_eight_views_of_an_image(tiny):
    pixels = noise(32, 32)
    views = augmented(tiny, {"AUG.HFLIP": 0.5, "AUG.VFLIP": 0.5, "AUG.ROT90": 0.5}, pixels, 100)
    expected = {np.rot90(side, k).tobytes() for side in (pixels, pixels[::-1]) for k in range(4)}
    assert {view.tobytes() for view in views} == expected
    tall = noise(48, 32)
    views = augmented(tiny, {"AUG.ROT90": 1, "DATA.IMG_SIZE": [32, 48], "TEST.CROP": False}, tall)
    assert {view.tobytes() for view in views} == {np.rot90(tall, k).tobytes() for k in (1, 3)}


@pytest.mark.parametrize("depth", [{}, {"DATA.PIXEL_RANGE": [0, 255]}])
def test_rotation_stays_within_its_angle(tiny, depth):
    line = np.zeros((32, 32, 3), np.uint8)
    line[15:17] = 255
    angles = []
    for view in augmented(tiny, {"AUG.ROTATE": 20, **depth}, line):
        down, across = np.nonzero(view[..., 0] > 160)
        angles.append(np.degrees(np.arctan(np.polyfit(across, down, 1)[0])))
    assert -22 < min(angles) < -14 and 14 < max(angles) < 22


def test_images_in_memory_are_flipped_and_padded_too(tiny):
    split = builtin.fashion(builtin.SAMPLE, False)

    def first_batch(opts):
        cfg = swin.load_config(tiny, {**STILL, "DATA.IMG_SIZE": [28, 40], **opts})
        return next(loader_of(cfg, split, 4).batches(range(1))).batch.images

    padded = first_batch({"DATA.RESIZE": "pad"})
    assert (padded[..., :6].permute(0, 2, 3, 1) == torch.tensor([124, 116, 104])).all()
    assert torch.equal(first_batch({"DATA.RESIZE": "pad", "AUG.VFLIP": 1}), padded.flip(2))


def test_a_crop_that_hides_most_of_an_image_is_made_only_on_request(tiny, strips, tmp_path):
    project = Project(tiny, strips, tmp_path)
    for steps in (1, 2):
        project.train("--max-steps", steps, opts=["DATA.IMG_SIZE", 48]).ok()
        assert project.checkpoint()["config"]["DATA"]["RESIZE"] == "squash"
    done = project.train("--max-steps", 1, opts=["DATA.IMG_SIZE", 48, "TEST.CROP", 1], tag="asked")
    assert "cropped" in done.ok().out
    for tag, opts in {
        "padded": ["DATA.RESIZE", "pad"],
        "squashed": ["AUG.CROP_SCALE", "1,1"],
    }.items():
        done = project.train("--max-steps", 1, opts=["DATA.IMG_SIZE", 48, *opts], tag=tag).ok()
        assert "DATA.RESIZE" not in done.err and tag in done.out.partition("\nimages ")[2][:50]
    last = project.folder("padded") / "last.pth"
    cli("eval", "--checkpoint", last, "--opts", "TEST.CROP", True).refused("DATA.RESIZE is pad")


@pytest.mark.slow
@pytest.mark.parametrize("resize", TIMM_MODES)
def test_a_defect_near_the_end_of_a_strip_is_found_unless_it_is_cropped(
    tiny, strips, tmp_path, resize
):
    opts = {**PLAIN, "DATA.RESIZE": resize, "DATA.IMG_SIZE": 48, "AUG.CROP_SCALE": [0.8, 1]}
    opts.update({"TRAIN.EPOCHS": 25, "TRAIN.EVAL_FREQ": 25, "MODEL.DROP_PATH_RATE": 0})
    opts.update({"TRAIN.BASE_LR": 1e-3, "TRAIN.PROBE": "first", "MODEL.SWIN.EMBED_DIM": 16})
    top1 = swin.train(tiny, opts, data=strips, output=tmp_path).metrics[-1]["top1"]
    assert top1 < 70 if resize == "crop" else top1 == 100


@pytest.mark.parametrize("recipe", ["finetune", "probe"])
def test_a_mark_at_the_edge_reaches_a_model_whose_weights_ask_for_a_crop(
    recipe, tiny, images, tmp_path
):
    swin.export(
        swin.build_model(swin.load_config(tiny, {"DATA.IMG_SIZE": 64})),
        "timm",
        tmp_path / "weights",
    )
    arguments = {"data": images, "output": tmp_path, "pretrained": tmp_path / "weights"}
    run = swin.train(recipe, {"DATA.NUM_WORKERS": 0, "TRAIN.MIN_STEPS": 1}, **arguments)
    clean = np.zeros((120, 160, 3), np.uint8)
    marked = clean.copy()
    marked[:, :8] = 255
    for weights, sees_mark in ((tmp_path / "weights", False), (run.best, True)):
        transform = swin.load_model(weights).transform
        assert torch.equal(transform(clean), transform(marked)) != sees_mark


def test_swin_data_resizes_as_the_pretrained_weights_do(tiny, strips, tmp_path):
    padded = {"DATA.IMG_SIZE": 48, "DATA.RESIZE": "pad"}
    weights = swin.train(tiny, padded, data=strips, output=tmp_path, max_steps=1).last
    inherited = {"DATA.IMG_SIZE": 48, "MODEL.PRETRAINED": str(weights)}
    deviations = [
        swin.inspect_data(tiny, opts, data=strips)["std"]
        for opts in (inherited, padded, {"DATA.IMG_SIZE": 48})
    ]
    assert deviations[0] == deviations[1] != deviations[2]


@pytest.mark.slow
def test_a_run_of_the_earlier_rules_keeps_its_crops_through_two_resumes(project):
    """Those rules multiplied the ratio by that of IMG_SIZE, and left TEST.CROP on."""
    wide = ["DATA.IMG_SIZE", "32,64", "TRAIN.EPOCHS", 1]
    project.train(opts=[*wide, "AUG.CROP_RATIO", "2,2"], tag="whole").ok()
    project.train("--max-steps", 1, opts=[*wide, "AUG.CROP_RATIO", "2,2"]).ok()
    stored = project.checkpoint()
    del stored["run"]["first_version"]
    stored["run"]["swin_version"] = "0.2.0"
    stored["config"]["AUG"]["CROP_RATIO"] = [1.0, 1.0]
    torch.save(stored, project.folder() / "last.pth")
    for flags in (["--max-steps", 2], []):
        project.train(*flags, opts=wide).ok()
    assert_equal(project.checkpoint()["model"], project.checkpoint("whole")["model"])


def torchvisions():
    return v2.Compose([v2.RandomRotation(30), v2.ColorJitter(0.5)])


def albumentations():
    library = pytest.importorskip("albumentations")
    return library.Compose([library.Rotate(p=1), library.RandomBrightnessContrast(p=1)])


@pytest.mark.parametrize("build", [torchvisions, slow(albumentations)])
def test_a_transform_changes_the_run_and_resumes_to_the_bit(project, build):
    def train(tag, opts=(), **given):
        opts = ["TRAIN.EPOCHS", 1, *opts]
        swin.train(project.cfg, opts, data=project.data, output=project.output, tag=tag, **given)

    train("whole", transform=build())
    train("resumed", transform=build(), max_steps=2)
    with pytest.raises(swin.InputError, match="the transform was Compose and is now none"):
        train("resumed")
    train("resumed", ["DATA.NUM_WORKERS", 1], transform=build())
    project.assert_same_run("whole", "resumed")
    train("without", max_steps=1)
    assert project.metrics("train", "without")[0] != project.metrics("train", "whole")[0]


def test_a_transform_never_sees_a_held_out_image(tiny, images, tmp_path):
    seen = set()

    def note(image):
        seen.add(image.tobytes())
        return np.array(image)

    opts = {"DATA.VAL_SHARE": 0.25, "TRAIN.PROBE": "first"}
    run = swin.train(tiny, opts, data=images / "train", output=tmp_path, transform=note)
    swin.evaluate(run.last, report=tmp_path / "report")
    rows = (tmp_path / "report" / "predictions.csv").read_text().splitlines()[1:]
    held = {Image.open(row.partition(",")[0]).tobytes() for row in rows}
    assert (len(seen), len(held), len(seen | held)) == (36, 12, 48)


@pytest.mark.parametrize(
    "transform, opts, words",
    [
        (v2.ToImage(), {}, "returned a Image of torch.uint8"),
        (lambda image: np.array(image) / 255, {}, "ndarray of float64"),
        (lambda image: image, {"DATA.PIXEL_RANGE": [0, 255]}, "DATA.PIXEL_RANGE"),
        ("flip", {}, "must be a function"),
    ],
)
def test_a_transform_that_cannot_work_is_refused_first(project, transform, opts, words):
    with pytest.raises(swin.InputError, match=words):
        swin.train(project.cfg, opts, data=project.data, output=project.output, transform=transform)
    assert not project.output.exists()
