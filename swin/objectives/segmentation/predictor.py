"""Predicts a mask for an image of any size, and writes it as the training masks were stored."""

from __future__ import annotations

import contextlib
import math
import shutil
import tempfile
from pathlib import Path
from typing import IO, Any, Iterable, Iterator, Mapping, NamedTuple, Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from swin.data.images.rasters import opened_by_rasterio
from swin.data.io.filenames import without_image_extension
from swin.data.masks import COLOUR, Legend
from swin.engine.base import Infer
from swin.errors import InputError, Unreadable
from swin.objectives.drawing import mask_colours
from swin.objectives.parts import Predictor, Sample, Writer
from swin.objectives.segmentation.windows import MaskView, logit_strips
from swin.utils.outputs import Outputs

_LARGEST_DARK = 63  # Masks of lower values would look black without a palette.


class Prediction(NamedTuple):
    """A segmenter's output for one image."""

    mask: np.ndarray  # [height, width] of class indices; its type's highest value is no data
    probabilities: np.ndarray | None  # float32 [classes, height, width]; NaN for no data


class MaskPredictor(Predictor):
    """Turns an image into a mask of class indices, at the image's original size."""

    images_at_once = 1
    class_axis = 1
    averages = True
    view = MaskView  # type: ignore[assignment]

    def predict(
        self, infer: Infer, views: Sequence[MaskView], batch_size: int
    ) -> Iterable[Prediction]:
        classes, blends = len(self.task.classes), self.task.settings["TEST.BLEND"]
        for view in views:
            mask = np.empty(view.size, np.uint8 if classes < 256 else np.int16)
            shape = classes, *view.size
            probabilities = np.empty(shape, np.float32) if self.keeps_probabilities else None
            for rows, logits in logit_strips(infer, view, blends, batch_size):
                mask[rows] = logits.max(0).indices.numpy()
                if probabilities is not None:
                    probabilities[:, rows] = logits.softmax(0).numpy()
            for rows, lacks_data in view.lacks_data():
                mask[rows][lacks_data] = np.iinfo(mask.dtype).max
                if probabilities is not None:
                    probabilities[:, rows][:, lacks_data] = np.nan
            yield Prediction(mask, probabilities)

    def postprocess(self, output: Prediction, top_k: int) -> dict[str, Any]:
        return {name: array for name, array in output._asdict().items() if array is not None}

    def as_row(self, output: Prediction) -> list[tuple[str, Any]]:
        """Return (class name, share of the image's pixels) per class, omitting no-data pixels."""
        classes = self.task.classes
        counts = torch.bincount(torch.from_numpy(output.mask).flatten(), minlength=len(classes))
        counts = counts[: len(classes)].double()
        return list(zip(classes, (counts / counts.sum().clamp(min=1)).tolist()))

    def answers(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(1)

    def outputs_for(self, answers: Tensor) -> Tensor:
        return answers.clamp(min=1e-30).log()

    def unflipped(self, answers: Tensor, dimensions: tuple[int, ...]) -> Tensor:
        return answers.flip(dimensions)

    def reported(self, output: Tensor, source: Tensor, zoomed: Tensor) -> dict[str, Tensor]:
        return {"probabilities": output.softmax(0), "mask": output.argmax(0)}

    def as_json(
        self, result: dict[str, Any], output: Any, files: Mapping[str, str]
    ) -> dict[str, Any]:
        others = {flag: file for flag, file in files.items() if flag != "masks"}
        shares = dict(self.as_row(output))
        return {"path": result["path"], "mask": files.get("masks"), "values": shares, **others}

    def describe_result(self, result: Mapping[str, Any]) -> list[str]:
        shares = sorted(result["values"].items(), key=lambda pair: -pair[1])
        return [f"{share:7.2%}  {name}" for name, share in shares if share]

    @contextlib.contextmanager
    def file_writer(self, flag: str, path: Path, outputs: Outputs) -> Iterator[Writer]:
        """Yield a function that saves one image's prediction in the folder `path`.

        `flag` is `masks` (a PNG) or `probabilities` (a .npy file). A georeferenced image gets a
        GeoTIFF instead, if TEST.MASK_FILES is `values`.
        """
        outputs.check(path / ".png", flag)
        self.keeps_probabilities |= flag == "probabilities"
        as_stored = self.task.settings["TEST.MASK_FILES"] == "values"

        def write(sample: Sample, output: Prediction) -> str:
            is_placed = as_stored and sample.views[0].photo.is_georeferenced
            ending = "tif" if is_placed else "png" if flag == "masks" else "npy"
            target = path / f"{without_image_extension(sample.name)}.{ending}"
            bands: Any = output.probabilities
            no_data, palette = math.nan, None
            if flag == "masks":
                bands, no_data, palette = self._stored(output.mask, as_stored)
            with outputs.open(target, flag) as file:
                if is_placed:
                    _write_geotiff(file, bands, no_data, sample)
                elif flag == "masks":
                    pixels = bands[0] if len(bands) == 1 else bands.transpose(1, 2, 0)
                    image = Image.fromarray(pixels)
                    if palette:
                        image.putpalette(palette)
                    image.save(file, "PNG")
                else:
                    np.save(file, bands)
            return str(target)

        yield write

    def _stored(self, mask: np.ndarray, as_stored: bool) -> tuple[Any, float, bytes | None]:
        """Encode a mask for saving: ([bands, height, width], no-data value, palette or None).

        With `as_stored`, class indices become the pixel values or colours of the training masks.
        """
        settings, classes = self.task.settings, self.task.classes
        named = [entry for entry in settings["DATA.SEG.CLASSES"] if "=" in entry]
        legend = Legend(named if as_stored else [], settings["DATA.SEG.IGNORE"])
        value_of = dict(zip(legend.names, legend.values))
        values = [value_of.get(name, index) for index, name in enumerate(classes)]
        top = 255 if max(values) < 256 or max(values) >= COLOUR else 65535
        # GDAL compares no-data with each band, so it must be no part of any colour.
        parts = {value >> bits & 255 for value in values if value >= COLOUR for bits in (0, 8, 16)}
        no_data = max(set(range(top + 1)) - {*values, *parts}, default=top)
        table = np.full(np.iinfo(mask.dtype).max + 1, no_data % 65536)
        table[: len(values)] = values
        if max(values) >= COLOUR:
            rgb = np.where(table < COLOUR, table, table >> np.array([[16], [8], [0]]) & 255)
            return rgb.astype(np.uint8)[:, mask], no_data, None
        palette = None
        if top == 255 and (max(values) <= _LARGEST_DARK or values == list(range(len(values)))):
            colours = np.full((256, 3), 255, np.uint8)
            colours[values] = mask_colours(len(values)).numpy()
            palette = colours.tobytes()
        return table.astype(np.min_scalar_type(table.max()))[mask][None], no_data, palette


def _write_geotiff(file: IO[bytes], bands: Any, no_data: float, sample: Sample) -> None:
    """Write [bands, height, width] as a GeoTIFF, with the georeferencing of the input `sample`."""
    try:
        with opened_by_rasterio(str(sample.path)) as source:
            place = {"crs": source.crs, "transform": source.transform}
            if source.gcps[0]:
                place = {"gcps": source.gcps[0], "crs": source.gcps[1]}
    except Unreadable as reason:
        remedy = "TEST.MASK_FILES indices writes a PNG."
        raise InputError(f"{sample.path}: {reason}. {remedy}") from None
    profile = {"dtype": bands.dtype, "nodata": no_data, "tiled": True, "compress": "deflate"}
    profile.update(zip(("count", "height", "width"), bands.shape), bigtiff="if_safer", **place)
    with tempfile.NamedTemporaryFile(suffix=".tif") as written:
        with opened_by_rasterio(written.name, "w", **profile) as target:
            target.write(bands)
        with open(written.name, "rb") as content:
            shutil.copyfileobj(content, file)
