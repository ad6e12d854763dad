import io
import json
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

import swin as api
from swin.config import load
from swin.data.batch import Batch
from swin.data.images.decode import LazyImage
from swin.data.images.floats import FloatImage
from swin.data.io.stores import Files
from swin.data.split import Split
from swin.data.transforms.augment import Augmentation, Augmenter, Draws, for_bands
from swin.data.transforms.mixing import Mixing
from swin.data.transforms.preprocess import Preprocessing, as_tensor, as_viewable
from swin.errors import InputError, Unreadable
from swin.run.resolve.pixels import check_channels, describe_export_limits, with_pixel_format
from tests.support import ROOT, TINY, Project, cli, picture, write_classes

tifffile = pytest.importorskip("tifffile")
imagecodecs = pytest.importorskip("imagecodecs")

HEIC = (ROOT / "tests/fixtures/turned.heic").read_bytes()  # orange beside blue, to be turned right
PLAIN = [
    *("AUG.AUTO_AUGMENT", "none", "AUG.COLOR_JITTER", 0, "AUG.MIXUP", 0, "AUG.CUTMIX", 0),
    *("AUG.REPROB", 0, "MODEL.DROP_PATH_RATE", 0),
]


def tiff(values, planar=False, **options):
    """From [height, width, bands]."""
    options.setdefault("photometric", "minisblack")
    if values.shape[2] == 1:
        values = values[..., 0]
    else:
        options["planarconfig"] = "separate" if planar else "contig"
        values = values.transpose(2, 0, 1) if planar else values
    tifffile.imwrite(file := io.BytesIO(), values, **options)
    return file.getvalue()


def preprocessing(channels, pixel_range=None, size=(20, 24)):
    mean, std = (0.5,) * channels, (0.25,) * channels
    return Preprocessing(size, channels, mean, std, crop_pct=None, pixel_range=pixel_range)


def pixels(content, *arguments, **options):
    return (
        preprocessing(*arguments, **options).pixels(LazyImage.open(content, True, 10_000)).numpy()
    )


def assert_levels(found, values, low, high):
    expected = (values.transpose(2, 0, 1).astype(float).clip(low, high) - low) / (high - low) * 255
    np.testing.assert_allclose(found, expected, atol=1e-4)


def twelve_bits(bands, seed=0):
    return np.random.default_rng(seed).integers(0, 4096, (20, 24, bands)).astype("uint16")


@pytest.mark.parametrize("dtype", ["i1", "u2", "i2", "u4", "i4", "f2", "f4", "f8"])
@pytest.mark.parametrize("bands", [1, 2, 3, 4, 13])
def test_every_layout_of_a_tiff_gives_its_stored_values(dtype, bands):
    rng = np.random.default_rng(bands)
    low, high = {"i1": (-128, 127), "u2": (0, 65535), "u4": (0, 4e9)}.get(dtype, (-1024, 3071))
    values = rng.uniform(low, high, (20, 24, bands)).astype(dtype)
    for _ in range(16):
        options = {
            "planar": rng.random() < 0.5,
            "byteorder": str(rng.choice(["<", ">"])),
            "compression": [None, "lzw", "zlib", "zstd"][rng.integers(4)],
            "tile": (16, 16) if rng.random() < 0.3 else None,
            "photometric": "rgb" if bands >= 3 and rng.random() < 0.5 else "minisblack",
            "bigtiff": rng.random() < 0.2,
        }
        assert_levels(pixels(tiff(values, **options), bands, (low, high)), values, low, high)


@pytest.mark.parametrize("bands", [1, 2, 3, 4])
def test_a_16_bit_png_keeps_its_depth(bands):
    values = twelve_bits(bands)
    assert_levels(pixels(imagecodecs.png_encode(values), bands, (0, 4095)), values, 0, 4095)


@pytest.mark.parametrize("axes, options", [("YXC", {}), ("CYX", {}), ("CYX", {"imagej": True})])
def test_bands_may_be_saved_as_pages(axes, options):
    values, file = twelve_bits(6), io.BytesIO()
    tifffile.imwrite(file, values if axes == "YXC" else values.transpose(2, 0, 1), **options)
    assert_levels(pixels(file.getvalue(), 6, (0, 4095)), values, 0, 4095)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_many_bands_are_turned_as_pillow_turns_one(orientation):
    values, tag = twelve_bits(5), [(0x0112, "H", 1, orientation)]
    one = Image.open(io.BytesIO(tiff(values[..., :1], extratags=tag, compression="lzw")))
    photo = LazyImage.open(tiff(values, extratags=tag), True, 10_000)
    assert np.array_equal(photo.stored()[0], np.asarray(one))
    assert (photo.height, photo.width) == photo.stored().shape[1:]


def test_no_data_is_black_and_values_outside_the_range_are_clipped():
    values = np.zeros((20, 24, 1), "float32")
    values[0, :6, 0] = np.nan, -np.inf, -3.4e38, 5, 11, np.inf
    assert pixels(tiff(values), 1, (0, 10))[0, 0, :6].tolist() == [0, 0, 0, 127.5, 255, 255]


def test_an_8_bit_model_rounds_an_image_that_fills_16_bits():
    values = twelve_bits(3) * 16
    assert np.array_equal(pixels(tiff(values[..., :1]), 1)[0], np.rint(values[..., 0] / 257))
    for content in imagecodecs.png_encode(values), tiff(values, photometric="rgb"):
        assert np.array_equal(pixels(content, 3), values.transpose(2, 0, 1) >> 8)


def test_bytes_keep_their_scale_and_signed_bytes_are_shifted():
    values = (twelve_bits(1) >> 4).astype("uint8")
    assert np.array_equal(pixels(tiff(values), 3, (0, 4095)), pixels(tiff(values), 3))
    signed = (values.astype(int) - 128).astype("int8")
    assert np.array_equal(pixels(tiff(signed), 3), pixels(tiff(values), 3))


def test_32_bit_integers_that_would_come_out_black_are_refused():
    values = (twelve_bits(1) >> 4).astype("int32")
    with pytest.raises(Unreadable, match="DATA.PIXEL_RANGE"):
        pixels(tiff(values), 3)
    assert_levels(pixels(tiff(values), 1, (0, 255)), values, 0, 255)


def test_a_heic_photo_is_read_upright():
    pytest.importorskip("pi_heif")
    image = np.asarray(LazyImage.open(HEIC, True, 10_000).decode(3)).astype(int)
    assert image.shape == (48, 32, 3)
    assert np.abs(image[[4, -4], 16] - [(200, 120, 40), (40, 60, 200)]).max() < 8


def test_every_operation_of_timm_does_to_floats_what_it_does_to_bytes():
    from timm.data.auto_augment import NAME_TO_OP, AugmentOp, RandAugment

    from swin.utils.seeding import seed_libraries

    image = picture((150, 120, 90), np.random.default_rng(0), (64, 64)).resize((128, 128))
    bands = FloatImage(band.convert("F") for band in image.split())
    for name in NAME_TO_OP:
        results = []
        for adapt, given in ((lambda policy: policy, image), (for_bands, bands)):
            seed_libraries(0)
            policy = adapt(RandAugment([AugmentOp(name, prob=1, magnitude=7)], 1))
            results.append(as_tensor(policy(given)).float())
        expected = as_tensor(image) if name.startswith("Posterize") else results[0]
        assert (results[1] - expected).abs().mean() < 1.5, name


@pytest.mark.parametrize("policy", ["rand-m9-mstd0.5-inc1", "original", "none"])
@pytest.mark.parametrize("bands", [1, 4, 13])
def test_no_augmentation_rounds_to_bytes(policy, bands):
    recipe = Augmentation(policy=policy, colour_jitter=0.4, erase_chance=0.5, shift=1)
    augmenter, draws = Augmenter(recipe, preprocessing(bands, (0, 4095))), Draws(0, 0, range(24))
    photo = LazyImage.open(tiff(twelve_bits(bands) // 4 + 1500), True, 10_000)
    images = augmenter.finish(
        torch.stack([augmenter.one(photo, draws, n) for n in range(24)]), draws
    )
    batch = Batch.blank(24, images.shape[1:])._replace(images=images, weights=torch.ones(24))
    mixed = Mixing(0.8, 1.0, mode="elem").apply(batch, range(24), 24, 0, 0).images
    for image in [*images, *mixed]:
        assert image.min() >= 0 and image.max() <= 255
        assert (image != image.round()).float().mean() > 0.1
    assert as_viewable(mixed[0]).mode == "RGB"


def project_of(folder, make, count=24):
    """`make(class, generator)` gives a file's content."""
    rng = np.random.default_rng(0)
    for split in ("train", "val"):
        for number in range(count):
            path = folder / "data" / split / str(number % 2) / f"{number}.tif"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(make(number % 2, rng))
    shallow = TINY.replace("[2, 2, 2], NUM_HEADS: [1, 2, 2]", "[1], NUM_HEADS: [1]")
    (folder / "tiny.yaml").write_text(shallow)
    return Project(folder / "tiny.yaml", folder / "data", folder / "output")


@pytest.mark.slow
def test_a_model_learns_a_class_that_only_band_13_shows(tmp_path):
    def make(label, rng):
        values = rng.normal(2000, 300, (32, 32, 13))
        values[..., 12] += 600 * label
        return tiff(values.astype("uint16"), planar=True, compression="lzw")

    project = project_of(tmp_path, make)
    project.train(opts=["MODEL.SWIN.IN_CHANS", 3]).refused("13 band", "MODEL.SWIN.IN_CHANS 13")
    done = project.train(opts=["TRAIN.EPOCHS", 10, *PLAIN]).ok()
    assert "in 13 bands" in done.out and "PIXEL_RANGE" not in done.err
    assert project.metrics("val")[-1]["top1"] == 100

    last, file = project.folder() / "last.pth", project.data / "val/1/1.tif"
    given = ["--checkpoint", last]
    report = ["--data-path", project.data, "--report", tmp_path / "report", "--json"]
    assert cli("eval", *given, *report).json()["top1"] == 100
    answer = cli("predict", *given, file, "--json", "--heatmaps", tmp_path / "maps").json()
    model = api.load_model(last)
    chances = model(model.transform(tifffile.imread(file).transpose(1, 2, 0))[None]).softmax(1)
    assert answer["predictions"][0]["label"] == "1"
    assert answer["predictions"][0]["probability"] == pytest.approx(chances[0, 1].item(), abs=1e-4)
    with pytest.raises(InputError, match="3 band"):
        model.transform(Image.new("RGB", (32, 32)))


@pytest.mark.slow
def test_a_model_learns_20_levels_in_4095_with_the_range_of_its_images(tmp_path):
    def make(label, rng):
        return tiff(rng.normal(1020 + 20 * label, 4, (32, 32, 1)).astype("uint16"))

    project = project_of(tmp_path, make)
    project.train(opts=["TRAIN.EPOCHS", 6, *PLAIN]).ok()
    assert project.metrics("val")[-1]["top1"] == 100

    onnx, out = pytest.importorskip("onnx"), tmp_path / "model.onnx"
    cli(
        "export", "--checkpoint", project.folder() / "last.pth", "--format", "onnx", "--out", out
    ).ok()
    described = {entry.key: entry.value for entry in onnx.load(out).metadata_props}
    low, high = json.loads(described["preprocessing"])["pixel_range"]
    assert 990 < low < 1010 and 1050 < high < 1070


def resolved(folder, *contents, name="x.tif", opts=()):
    """Return the config with which training would read those files."""
    store = Files(folder)
    for number, content in enumerate(contents):
        (folder / f"{number}{name}").write_bytes(content)
        store.names.append(f"{number}{name}")
    split = Split("data", store, np.zeros(len(contents), np.int32), ["a"])
    cfg = with_pixel_format(load(ROOT / "configs/base/small_images.yaml", opts), split)
    check_channels(cfg, split, training=True)
    return cfg


def with_no_data(values, mark):
    values = values.copy()
    values[:4] = mark
    return values


RGBN = (twelve_bits(4) >> 4).astype("uint8")
RGBA = np.dstack([RGBN[..., :3], np.where(RGBN[..., 3] > 99, 255, 0).astype("uint8")])
NDVI = np.linspace(1, -1, 480, dtype="float32").reshape(20, 24, 1)
SPOT = np.pad(np.full((1, 1, 1), 900, "uint16"), [(9, 10), (9, 14), (0, 0)], constant_values=100)
# The files, and the range and the channels that follow from them.
FORMATS = {
    "8 bits": ([tiff(RGBN[..., :1])], None, 3),
    "transparency": ([tiff(RGBA, photometric="rgb", extrasamples=[2])], None, 3),
    "10 bits": ([tiff(twelve_bits(1) >> 2)], [0, 1023], 3),
    "12 bits in colour": ([imagecodecs.png_encode(twelve_bits(3))], [0, 4095], 3),
    "12 bits and opaque": (
        [imagecodecs.png_encode(np.dstack([twelve_bits(3), np.full((20, 24), 65535, "uint16")]))],
        [0, 4095],
        3,
    ),
    "an offset": ([tiff(twelve_bits(1) // 4 + 32768)], [32600, 33900], 3),
    "one bright pixel": ([tiff(SPOT)], [20, 980], 3),
    "binary": ([tiff(np.where(SPOT > 100, 65535, 0).astype("uint16"))], [0, 65535], 3),
    "no-data marks": (
        [tiff(with_no_data(NDVI, mark)) for mark in (np.nan, -9999, -3.4e38)],
        [-1.2, 0.8],
        3,
    ),
    "a 16-bit photo among others": (
        [tiff(twelve_bits(1) * 16), *[tiff(RGBN[..., :1])] * 2],
        None,
        3,
    ),
    "a 12-bit scan among others": (
        [tiff(twelve_bits(1)), *[tiff(RGBN[..., :1])] * 2],
        [0, 4095],
        3,
    ),
    "infrared": ([tiff(RGBN, photometric="rgb", extrasamples=[0])], [0, 255], 4),
    "infrared as alpha": ([tiff(RGBN, photometric="rgb", extrasamples=[2])], [0, 255], 4),
    "two bands": ([tiff(twelve_bits(2))], [0, 4095], 2),
}


@pytest.mark.parametrize("kind", FORMATS)
def test_the_range_and_the_bands_come_from_the_training_images(kind, tmp_path, caplog):
    contents, pixel_range, channels = FORMATS[kind]
    cfg = resolved(tmp_path, *contents)
    assert (cfg.data.pixel_range, cfg.backbone.in_chans) == (pixel_range, channels)
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


@pytest.mark.parametrize("bands", [[4, 3, 2], [6], [2, 1], [1, 1, 5, 6]])
def test_bands_are_read_in_the_given_order(bands, tmp_path):
    values = twelve_bits(6)
    values[..., 2] += 9000 * (3 not in bands)  # a band that is not read must not widen the range
    cfg = resolved(tmp_path, tiff(values), opts={"DATA.BANDS": bands, "DATA.IMG_SIZE": [20, 24]})
    levels = cfg.preprocessing.pixels(LazyImage.open(tiff(values), True, 10_000)).numpy()
    expected = values[..., [band - 1 for band in bands] * (3 if len(bands) == 1 else 1)]
    assert_levels(levels, expected, 0, 4095)


@pytest.mark.parametrize("mode", ["RGB", "P", "CMYK"])
def test_the_bands_of_a_photo_are_its_colours(mode):
    photo = Image.fromarray(RGBN[..., :3]).convert(mode)
    swapped = replace(preprocessing(3), bands=(3, 2, 1)).pixels(LazyImage(photo))
    assert torch.equal(swapped, as_tensor(photo.convert("RGB")).flip(0))


@pytest.mark.parametrize(
    "values, opts, words",
    [
        (NDVI * np.nan, {}, "only NaN"),
        (NDVI * np.nan, {"DATA.PIXEL_RANGE": [0, 1]}, "only NaN"),
        (twelve_bits(1) + 5000, {"DATA.PIXEL_RANGE": [0, 4095]}, "constant"),
        (twelve_bits(3), {"DATA.BANDS": [4, 3, 2]}, r"3 band.*\[4, 3, 2\]"),
        (twelve_bits(5), {"MODEL.SWIN.IN_CHANS": 3}, r"IN_CHANS 5.*DATA.BANDS"),
    ],
)
def test_images_that_would_lose_their_signal_are_refused(values, opts, words, tmp_path):
    with pytest.raises(InputError, match=words):
        resolved(tmp_path, tiff(values), opts=opts)


def test_a_model_refuses_an_image_without_its_fourth_band(tmp_path):
    cfg = resolved(tmp_path, *FORMATS["infrared"][0])
    with pytest.raises(InputError, match="3 band"):
        cfg.preprocessing.transform(RGBN[..., :3])


def scans(top):
    return lambda label, rng: tiff(rng.integers(0, top + 1, (32, 32, 1)).astype("uint16"))


def test_an_8_bit_model_refuses_deep_images_unless_it_was_trained_to_round_them(tmp_path):
    project = project_of(tmp_path, scans(4095))
    project.train("--max-steps", 1, opts=["DATA.ROUND_TO_8_BITS", True]).ok()
    assert project.checkpoint()["config"]["DATA"]["PIXEL_RANGE"] is None
    last = project.folder() / "last.pth"
    assert api.evaluate(last)["images"] == 24
    opts = {"DATA.ROUND_TO_8_BITS": False}
    with pytest.raises(InputError, match="deep image.*DATA.PIXEL_RANGE"):
        api.evaluate(last, opts=opts)
    with pytest.raises(InputError, match="deep image.*DATA.PIXEL_RANGE"):
        api.load_predictor(last, opts=opts).predict([project.data / "val/1/1.tif"])


def test_a_run_keeps_its_range_when_its_images_change_and_passes_it_on(tmp_path):
    project = project_of(tmp_path, scans(1023))
    project.train("--max-steps", 1).ok()
    last = project.folder() / "last.pth"
    project.train("--max-steps", 1, "--pretrained", last, tag="alike").ok()
    project_of(tmp_path, scans(4095))
    project.train("--max-steps", 2, "--resume", last).ok()
    assert project.checkpoint()["config"]["DATA"]["PIXEL_RANGE"] == [0, 1023]
    project.train("--pretrained", last, tag="brighter").refused("would clip", "4095")


def test_pretrained_weights_get_a_channel_for_each_band_and_resume_with_it(tmp_path, best):
    project = project_of(tmp_path, lambda label, rng: tiff(twelve_bits(5, rng.integers(999))))
    api.export(best, "timm", tmp_path / "weights", opts={"DATA.MEAN": [0.1, 0.2, 0.3]})
    arguments = {"data": project.data, "output": tmp_path, "pretrained": tmp_path / "weights"}
    for steps in (1, 2):
        run = api.train("finetune", {"DATA.NUM_WORKERS": 0}, max_steps=steps, **arguments)
    assert api.load_model(run.last).transform(twelve_bits(5)).shape == (5, 32, 32)


def test_the_limits_of_exports_are_known_from_the_config():
    assert not describe_export_limits(load("swin_t"))
    assert "PIXEL_RANGE" in describe_export_limits(load("swin_t", {"DATA.PIXEL_RANGE": [0, 9]}))
    limits = describe_export_limits(load("swin_t", {"DATA.IMG_SIZE": 128}))
    assert "timm and transformers cannot run this model at 128 x 128 px" in limits


@pytest.mark.parametrize(
    "content, words",
    [
        (HEIC, "pip install pi-heif"),
        (tiff(twelve_bits(13)), "pip install tifffile imagecodecs"),
        (bytes(128) + b"DICM" + bytes(99), "DICOM.*pip install pydicom"),
    ],
    ids=["HEIC", "TIFF", "DICOM"],
)
def test_a_format_without_its_reader_is_refused_up_front(content, words, tmp_path, monkeypatch):
    for module in ("pi_heif", "tifffile", "imagecodecs", "pydicom"):
        monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.delitem(Image.OPEN, "HEIF", raising=False)
    with pytest.raises(InputError, match=words):
        resolved(tmp_path, content, name="image")


def test_one_unsupported_file_among_many_is_named(tmp_path):
    write_classes(tmp_path / "data/train", 48)
    write_classes(tmp_path / "data/val", 6, seed=1)
    (tmp_path / "data/train/red/IMG.HEIC").write_bytes(HEIC[:24] + bytes(500))
    (tmp_path / "tiny.yaml").write_text(TINY)
    project = Project(tmp_path / "tiny.yaml", tmp_path / "data", tmp_path / "output")
    assert "IMG.HEIC" in project.train().ok().err


@pytest.mark.parametrize("dtype, white", [("uint8", 255), ("uint16", 65535), ("float32", 1)])
@pytest.mark.parametrize("compression", [None, "zlib"])
def test_a_tiff_in_which_zero_is_white(dtype, white, compression):
    values = np.random.default_rng(0).choice([0, 0.25, 0.5, 1], (20, 24, 1)) * white
    values = values.astype(dtype)
    plain = LazyImage.open(tiff(values), True, 10**6)
    inverted = tiff(white - values, photometric="miniswhite", compression=compression)
    assert LazyImage.open(inverted, True, 10**6).decode(1).tobytes() == plain.decode(1).tobytes()


@pytest.mark.parametrize(
    "shape, options",
    [
        ((5, 20, 24), {"imagej": True, "truncate": True}),
        ((5, 20, 24), {"truncate": True}),
        ((1, 5, 20, 24), {}),
        ((5, 1, 20, 24), {}),
        ((1, 1, 5, 20, 24), {"imagej": True}),
    ],
)
def test_every_band_of_a_stack_is_read(shape, options):
    values = np.random.default_rng(0).integers(0, 4096, shape, np.uint16)
    tifffile.imwrite(file := io.BytesIO(), values, photometric="minisblack", **options)
    stored = LazyImage.open(file.getvalue(), True, 10**6).stored()
    np.testing.assert_array_equal(stored, values.reshape(5, 20, 24))


@pytest.mark.parametrize("dtype", ["uint8", "float64"])
def test_a_small_tiff_with_huge_tiles_is_unreadable_before_it_is_decoded(dtype):
    content = bytearray(tiff(np.zeros((16, 16, 1), dtype), tile=(16, 16), compression="zlib"))
    tags = tifffile.TiffFile(io.BytesIO(content)).pages[0].tags
    for name in ("TileWidth", "TileLength"):
        at = tags[name].valueoffset
        content[at : at + 4] = (60_000).to_bytes(4, "little")
    with pytest.raises(Unreadable, match="tiles"):
        LazyImage.open(bytes(content), True, 10**8)


def test_an_earlier_releases_run_goes_on_rounding_its_deep_images(tmp_path):
    project = project_of(tmp_path, scans(4095))
    project.train("--max-steps", 1, opts=["DATA.ROUND_TO_8_BITS", True]).ok()
    stored, last = project.checkpoint(), project.folder() / "last.pth"
    del stored["run"]["first_version"], stored["config"]["DATA"]["ROUND_TO_8_BITS"]
    stored["run"]["swin_version"] = "0.3.0"
    torch.save(stored, last)
    assert api.evaluate(last)["images"] == 24
    project.train("--max-steps", 2).ok()
    assert project.checkpoint()["config"]["DATA"]["PIXEL_RANGE"] is None


def test_the_summary_says_that_a_folder_cannot_carry_the_bands(tmp_path):
    project = project_of(tmp_path, lambda label, rng: tiff(rng.integers(0, 255, (32, 32, 5), "u1")))
    assert "cannot carry" in project.train("--max-steps", 1, opts=["DATA.BANDS", "4,3,2"]).ok().out
    last = project.folder() / "last.pth"
    with pytest.raises(InputError, match="DATA.BANDS"):
        api.export(last, "timm", tmp_path / "folder")
    api.export(last, "official", tmp_path / "official.pth")
    assert api.load_model(tmp_path / "official.pth").origin.settings["DATA.BANDS"] == [4, 3, 2]
