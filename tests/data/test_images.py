import io
import random

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms

from swin.data.images.decode import LazyImage
from swin.data.transforms.preprocess import Normalize, Preprocessing, as_tensor
from swin.errors import Unreadable
from tests.support import picture

ORANGE = (200, 120, 40)


def encoded(image, kind, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def decoded(content, rotate=True, channels=3):
    return np.asarray(LazyImage.open(content, rotate, 10_000).decode(channels)).astype(int)


def flat(mode, colour):
    return Image.new(mode, (8, 8), colour)


KINDS = {
    **{
        kind: (encoded(flat("RGB", ORANGE), kind), ORANGE)
        for kind in ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "GIF", "PPM")
    },
    "grey": (encoded(flat("L", 90), "JPEG"), (90,) * 3),
    "one bit": (encoded(flat("1", 1), "PNG"), (255,) * 3),
    "palette": (encoded(flat("RGB", ORANGE).quantize(), "PNG"), ORANGE),
    "CMYK": (encoded(flat("RGB", ORANGE).convert("CMYK"), "JPEG"), ORANGE),
    "16-bit PNG": (
        encoded(Image.fromarray(np.full((8, 8), 90 * 257, np.uint16)), "PNG"),
        (90,) * 3,
    ),
    "16-bit TIFF": (
        encoded(Image.fromarray(np.full((8, 8), 90 * 257, np.uint16)), "TIFF"),
        (90,) * 3,
    ),
    "float TIFF": (encoded(flat("F", 0.2), "TIFF"), (51,) * 3),
    "transparent": (encoded(flat("RGBA", (9, 9, 9, 0)), "PNG"), (255,) * 3),
    "half transparent grey": (encoded(flat("LA", (0, 128)), "PNG"), (127,) * 3),
    "transparent GIF": (encoded(flat("P", 0), "GIF", transparency=0), (255,) * 3),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_format_and_mode_gives_its_colour(kind):
    content, colour = KINDS[kind]
    assert np.abs(decoded(content) - colour).max() <= 3


def test_exif_rotation_is_a_setting():
    upright, exif = picture(ORANGE, np.random.default_rng(0)), Image.Exif()
    exif[0x0112] = 6
    content = encoded(upright.transpose(Image.Transpose.ROTATE_90), "PNG", exif=exif)
    assert np.array_equal(decoded(content), upright)
    assert decoded(content, rotate=False).shape == (48, 40, 3)


@pytest.mark.parametrize(
    "content, reason",
    [
        (b"", "empty"),
        (b"<html>404</html>", "not an image"),
        (encoded(picture(ORANGE, np.random.default_rng(0)), "JPEG")[:900], "truncated"),
        (encoded(Image.new("L", (200, 200)), "PNG")[:60], "DATA.MAX_PIXELS allows 10,000"),
        (encoded(flat("F", 300.0), "TIFF"), "no scale"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unreadable_image_says_why(content, reason):
    with pytest.raises(Unreadable, match=reason):
        decoded(content)


@pytest.mark.parametrize("seed", range(20))
def test_the_evaluation_transform_is_microsofts_pixel_for_pixel(seed):
    rng = random.Random(seed)
    size, crops = rng.choice([64, 112, 224]), seed % 4 > 0
    image = picture(
        ORANGE, np.random.default_rng(seed), (rng.randint(20, 500), rng.randint(20, 500))
    )
    mean, std, bicubic = (
        (0.485, 0.456, 0.406),
        (0.229, 0.224, 0.225),
        transforms.InterpolationMode.BICUBIC,
    )
    resize = transforms.Resize(int(256 / 224 * size) if crops else (size, size), bicubic)
    steps = [
        resize,
        transforms.CenterCrop(size),
        transforms.ToTensor(),
        transforms.Normalize(mean, std),
    ]
    ours = Preprocessing((size, size), 3, mean, std, crop_pct=0.875 if crops else None)
    assert torch.equal(
        Normalize(mean, std)(as_tensor(ours.fit(image))), transforms.Compose(steps)(image)
    )
