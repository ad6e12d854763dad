"""`swin predict`: a trained model, ready on its device."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Any, Generator, Sequence

from torch import Tensor

from swin.builders.pixels import build_preprocessing, check_channels
from swin.builders.trained import Trained, inference_backend, inference_setup
from swin.devices.opening import open_device
from swin.errors import InputError
from swin.inference.heatmaps import Heatmaps
from swin.inference.prediction import Sample, infer_each, read_samples
from swin.parallel.ranks import Ranks


class Predictor:
    """Images are files, folders, PIL images or uint8 arrays."""

    def __init__(self, trained: Trained) -> None:
        check_channels(trained.cfg)
        self._trained, self._preprocessing = trained, build_preprocessing(trained.cfg)
        self._device = open_device(trained.cfg.MODEL.DEVICE, Ranks())
        setup = inference_setup(trained, self._device, Ranks(), None)
        self._backend = inference_backend(trained, setup)
        self.classes = trained.class_names()

    def predict(self, images: Sequence[Any], top_k: int = 5) -> list[dict[str, Any]]:
        """One result for each image, in order. An image that cannot be read raises."""
        return list(self.stream(images, top_k))

    def stream(
        self,
        images: Sequence[Any],
        top_k: int = 5,
        skip_unreadable: bool = False,
        heatmaps: Path | None = None,
    ) -> Generator[dict[str, Any], None, None]:
        """As `predict`, a batch at a time, so that memory stays flat."""
        if top_k < 1:
            raise InputError(f"top_k is {top_k}; it must be at least 1.")
        maps = Heatmaps(heatmaps, self._trained.model(), self._preprocessing) if heatmaps else None
        with contextlib.closing(self._outputs(images, skip_unreadable, heatmaps)) as outputs:
            for sample, output in outputs:
                if maps:
                    maps.write(sample, int(output.argmax()))
                yield {"path": sample.path, **self._backend.objective.interpret(output, top_k)}

    def close(self) -> None:
        """Releases the device."""
        self._backend.close()

    def _outputs(
        self, images: Any, skip_unreadable: bool, leave_out: Path | None = None
    ) -> Generator[tuple[Sample, Tensor], None, None]:
        is_one = not hasattr(images, "__iter__") or isinstance(images, str)
        if is_one or getattr(images, "ndim", 4) < 4:
            images = [images]
        samples = read_samples(list(images), self._preprocessing, skip_unreadable, leave_out)
        with self._device.configured(), self._backend.predicting() as infer:
            yield from infer_each(infer, samples, self._backend.eval_batch_size)
