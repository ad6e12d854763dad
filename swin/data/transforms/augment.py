"""Augments training images, with randomness set by (seed, step, index in the global batch)."""

from __future__ import annotations

import functools
import random
import re
from dataclasses import dataclass, replace
from typing import Any, Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from swin.data.images.decode import LazyImage
from swin.data.images.floats import COLOUR_OPERATIONS, AnyImage, FloatImage
from swin.data.transforms.preprocess import FILTERS, Preprocessing, as_tensor, each_band, resize
from swin.errors import InputError
from swin.utils import compat
from swin.utils.seeding import Stream, seed_libraries, uniforms

Transform = Callable[..., Any]

_USUAL_RATIO = (3 / 4, 4 / 3)
_TIMM_MAGNITUDE = 10  # of a policy that names none


def transformed(transform: Transform, image: Any, seed: int) -> LazyImage:
    """Apply a user's `transform` to a PIL image, after seeding the random generators."""
    seed_libraries(seed)
    if any(kind.__module__.startswith("albumentations.") for kind in type(transform).__mro__):
        # Versions without this method draw from the global generators.
        if hasattr(transform, "set_random_seed"):
            transform.set_random_seed(seed)
        result = transform(image=np.array(image))["image"]
    else:
        result = transform(image.copy())  # a Dataset may hand out the same object in each epoch
    is_bytes = isinstance(result, np.ndarray) and result.dtype == np.uint8
    if not (is_bytes or isinstance(result, Image.Image)):
        dtype = f" of {result.dtype}" if hasattr(result, "dtype") else ""
        raise InputError(
            f"`transform` returned a {type(result).__name__}{dtype}; it must return a PIL image or "
            "a uint8 array. Leave out ToTensor, ToImage and Normalize, as swin normalizes."
        )
    return LazyImage.of(result, False, "The result of `transform`")


@dataclass(frozen=True)
class Augmentation:
    """The settings of the augmentations that apply to each image by itself."""

    crop_scale: Sequence[float] = (0.08, 1.0)
    crop_ratio: Sequence[float] | None = None  # width / height; None: near the model's input's
    shift: int = 0
    hflip: float = 0.0
    policy: str = "none"
    colour_jitter: float = 0.0
    erase_chance: float = 0.0
    erase_mode: str = "pixel"
    erase_count: int = 1
    reduced_decode: bool = True
    crops_follow_image: bool = False  # without `crop_ratio`, a crop's shape is near its image's
    vflip: float = 0.0
    rotation: float = 0.0  # the largest angle, in degrees
    quarter_turn: float = 0.0
    transform: Transform | None = None  # the user's, which comes first
    zoom: Sequence[float] = (1.0, 1.0)  # of an image with a mask or objects
    object_crops: float = 0.0  # the share of its crops that are drawn on an object

    @property
    def crops(self) -> bool:
        return min(self.crop_scale) < 1

    @property
    def recolours(self) -> bool:
        return self.policy != "none" or self.colour_jitter > 0

    @property
    def needs_each_image(self) -> bool:
        """Whether an augmentation must run per image: crop, colour, rotation or `transform`."""
        turns = self.rotation > 0 or self.quarter_turn > 0
        return self.crops or self.recolours or turns or self.transform is not None

    def ramped(self, done: float) -> Augmentation:
        """Return a copy with RandAugment's magnitude scaled by `done`, the progress from 0 to 1."""
        if not self.policy.startswith("rand"):
            return self
        given = re.findall(r"-m(\d+)", self.policy)
        last = int(given[-1]) if given else _TIMM_MAGNITUDE
        magnitude = min(last, int(done * (last + 1)))
        return replace(self, policy=re.sub(r"-m\d+", "", self.policy) + f"-m{magnitude}")


class Draws:
    """The random numbers that augment `samples`, a range of one training step's global batch."""

    def __init__(self, seed: int, step: int, samples: range) -> None:
        values = uniforms(seed, Stream.AUGMENT, step, samples, 6)
        self.flip, self.erase, self.shift = values[:, 0], values[:, 1], values[:, 2:4]
        self.seeds = (values[:, 4:] * 2**53).astype(np.int64).tolist()  # for cropping and erasing
        turns = uniforms(seed, Stream.TURN, step, samples, 4)
        self.vflip, self.angle, self.quarter_turn, self.direction = turns.T


class Augmenter:
    """Augments training images: call `one` on each image, and then `finish` on the batch."""

    def __init__(self, recipe: Augmentation, preprocessing: Preprocessing) -> None:
        self.recipe = recipe
        self.preprocessing = preprocessing

    def one(self, photo: LazyImage, draws: Draws, sample: int) -> Tensor:
        """Crop, rotate, flip and recolour an image, and return it as [channels, height, width].

        `sample` is the image's index into the random numbers `draws`. Decoding may raise
        Unreadable.
        """
        seed = draws.seeds[sample][0]
        if self.recipe.transform is not None:
            photo = transformed(self.recipe.transform, self.preprocessing.decode(photo), seed + 2)
        seed_libraries(seed)
        fitting = self.preprocessing
        is_turned = draws.quarter_turn[sample] < self.recipe.quarter_turn
        if is_turned:
            fitting = replace(fitting, size=fitting.size[::-1])
        if self.recipe.crops:
            image = fitting.padded(self._random_crop(photo, fitting))
        else:
            image = fitting.fit(fitting.decode(photo))
        if is_turned:
            left, right = Image.Transpose.ROTATE_90, Image.Transpose.ROTATE_270
            image = image.transpose(left if draws.direction[sample] < 0.5 else right)
        if self.recipe.rotation:
            image = self.rotated(image, (2 * draws.angle[sample] - 1) * self.recipe.rotation)
        if draws.vflip[sample] < self.recipe.vflip:
            image = image.transpose(Image.Transpose.FLIP_TOP_BOTTOM)
        if draws.flip[sample] < self.recipe.hflip:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        return self.recoloured(image)

    def recoloured(self, image: AnyImage) -> Tensor:
        if not self.recipe.recolours:
            return as_tensor(image)
        if isinstance(image, FloatImage) or image.mode == "RGB":
            return as_tensor(self._recolour(image))
        return as_tensor(self._recolour(image.convert("RGB")).convert("L"))

    def flip_all(self, images: Tensor, draws: Draws) -> Tensor:
        """Randomly flip each image of a batch, when no augmentation needs to run per image."""
        if self.recipe.vflip:
            flips = torch.from_numpy(draws.vflip < self.recipe.vflip)
            images = torch.where(flips[:, None, None, None], images.flip(2), images)
        flips = torch.from_numpy(draws.flip < self.recipe.hflip)
        return torch.where(flips[:, None, None, None], images.flip(3), images)

    def finish(self, images: Tensor, draws: Draws) -> Tensor:
        """Apply the last augmentations, random translation and random erasing, to a batch."""
        if shift := self.recipe.shift:
            height, width = images.shape[2:]
            views = F.pad(images, [shift] * 4).unfold(2, height, 1).unfold(3, width, 1)
            down, across = torch.from_numpy((draws.shift * (2 * shift + 1)).astype(np.int64)).T
            images = views[torch.arange(len(images)), :, down, across].contiguous()
        for sample in np.flatnonzero(draws.erase < self.recipe.erase_chance):
            seed_libraries(draws.seeds[sample][1])
            self._eraser(_Erasable(images[sample].numpy(), self.preprocessing))
        return images

    def rotated(self, image: AnyImage, degrees: float) -> AnyImage:
        is_nearest = self.preprocessing.interpolation == "nearest"
        resample = FILTERS["nearest" if is_nearest else "bilinear"]
        return each_band(
            image,
            self.preprocessing.fill,
            lambda band, fill: band.rotate(degrees, resample, fillcolor=fill),
        )

    def _random_crop(self, source: LazyImage, preprocessing: Preprocessing) -> AnyImage:
        from timm.data.transforms import RandomResizedCropAndInterpolation

        size = preprocessing.size
        interpolation = preprocessing.interpolation
        like = (source.height, source.width) if self.recipe.crops_follow_image else size
        ratio = self.recipe.crop_ratio or [bound * like[1] / like[0] for bound in _USUAL_RATIO]
        top, left, height, width = RandomResizedCropAndInterpolation.get_params(
            torch.empty(0, source.height, source.width), self.recipe.crop_scale, ratio
        )
        if preprocessing.pads:
            size = preprocessing.resized_size(height, width)
        if interpolation == "random":
            interpolation = random.choice(("bilinear", "bicubic"))
        spare = min(height / size[0], width / size[1]) if self.recipe.reduced_decode else 1
        image = preprocessing.decode(source, spare)
        scale = image.width / source.width
        left = min(round(left * scale), image.width - 1)
        top = min(round(top * scale), image.height - 1)
        right = min(image.width, left + max(1, round(width * scale)))
        bottom = min(image.height, top + max(1, round(height * scale)))
        return _resize_crop(image.crop((left, top, right, bottom)), size, interpolation)

    @functools.cached_property
    def _recolour(self) -> Callable[[Any], Any]:
        from timm.data import auto_augment_transform, rand_augment_transform
        from torchvision.transforms import ColorJitter

        full_depth = self.preprocessing.full_depth
        if self.recipe.policy == "none" and full_depth:
            return functools.partial(_jitter_bands, self.recipe.colour_jitter)
        if self.recipe.policy == "none":
            return ColorJitter(*[self.recipe.colour_jitter] * 3)
        fill = self.preprocessing.fill
        options: dict[str, Any] = {
            "translate_const": int(min(self.preprocessing.size) * 0.45),
            "img_mean": fill if full_depth else (fill * 3)[:3],
        }
        if self.preprocessing.interpolation in ("nearest", "bilinear", "bicubic"):
            options["interpolation"] = FILTERS[self.preprocessing.interpolation]
        is_random = self.recipe.policy.startswith("rand")
        build = rand_augment_transform if is_random else auto_augment_transform
        policy = build(self.recipe.policy, options)
        return for_bands(policy) if full_depth else policy

    @functools.cached_property
    def _eraser(self) -> Callable[[_Erasable], object]:
        from timm.data.random_erasing import RandomErasing

        mode, count = self.recipe.erase_mode, self.recipe.erase_count
        return RandomErasing(1.0, mode=mode, min_count=count, max_count=count, device="cpu")


def for_bands(policy: Any) -> Callable[[FloatImage], FloatImage]:
    """Patch timm's RandAugment or AutoAugment `policy` to accept a FloatImage, and return it.

    Only its colour operations are replaced; its geometric ones and its random choices are
    unchanged.
    """
    for op in policy.ops if hasattr(policy, "ops") else sum(policy.policy, []):
        for attribute, value in list(vars(op).items()):  # timm does not say which is the function
            if (name := getattr(value, "__name__", "")) in COLOUR_OPERATIONS:
                setattr(op, attribute, functools.partial(_recolour_bands, name))
    return policy


def _jitter_bands(strength: float, image: FloatImage) -> FloatImage:
    """Jitter colours as torchvision's ColorJitter does, for any number of bands."""
    for name in random.sample(["brightness", "contrast", "color"], 3):
        image = _recolour_bands(name, image, random.uniform(1 - strength, 1 + strength))
    return image


def _recolour_bands(name: str, image: FloatImage, *level: float, **_: Any) -> FloatImage:
    return FloatImage.of(COLOUR_OPERATIONS[name](image.values(), *level))


@dataclass
class _Erasable:
    """An adapter that lets timm's RandomErasing write into an image that is not yet normalized.

    It converts the normalized values that timm assigns back to pixels from 0 to 255.
    """

    pixels: np.ndarray
    preprocessing: Preprocessing
    dtype = torch.float32

    def size(self) -> tuple[int, ...]:
        return self.pixels.shape

    def __setitem__(self, box: tuple[slice, ...], values: Tensor) -> None:
        scales = [self.preprocessing.mean, self.preprocessing.std]
        mean, std = 255 * np.array(scales, np.float32)[..., None, None]
        pixels = (values.numpy() * std + mean).clip(0, 255)
        self.pixels[box] = np.rint(pixels) if self.pixels.dtype == np.uint8 else pixels


def _resize_crop(image: AnyImage, size: tuple[int, int], interpolation: str) -> AnyImage:
    if isinstance(image, FloatImage) or not (
        compat.UINT8_RESIZE and image.mode == "RGB" and interpolation in ("bilinear", "bicubic")
    ):
        return resize(image, size, interpolation)
    # torch's vectorised resize wants four bytes to a pixel, which is how Pillow holds them.
    packed = torch.frombuffer(bytearray(image.tobytes("raw", "RGBX")), dtype=torch.uint8)
    pixels = packed.reshape(1, image.height, image.width, 4).permute(0, 3, 1, 2)
    resized = F.interpolate(pixels, size, mode=interpolation, antialias=True)
    packed = resized.permute(0, 2, 3, 1).contiguous()
    return Image.frombytes("RGB", size[::-1], packed.numpy().data, "raw", "RGBX")
