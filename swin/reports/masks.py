"""Writes the files of `predict --masks`."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from PIL import Image

from swin.data.io.filenames import without_image_extension
from swin.data.transforms.paired import colours_of
from swin.errors import InputError
from swin.utils.outputs import Outputs

_KIND = "predicted mask"


class MaskFiles:
    """Writes a PNG of class numbers for each image. A palette makes them visible in a viewer."""

    def __init__(self, folder: Path, outputs: Outputs, classes: int) -> None:
        outputs.check(folder / ".png", _KIND)
        self._folder = folder
        self._outputs = outputs
        self._palette = colours_of(classes).numpy().tobytes()
        self._written: dict[Path, str] = {}

    def write(self, name: str, mask: np.ndarray) -> str:
        """Write the mask of the image with that relative path, and return where it went."""
        path = self._folder / f"{without_image_extension(name)}.png"
        if (first := self._written.setdefault(path, name)) != name:
            raise InputError(f"{first} and {name} would both have the mask {path}. Rename one.")
        image = Image.fromarray(mask if mask.dtype == np.uint8 else mask.astype(np.uint16))
        if mask.dtype == np.uint8:
            image.putpalette(self._palette)
        with self._outputs.open(path, _KIND) as file:
            image.save(file, "PNG")
        return str(path)
