"""The object that `swin.load_predictor` returns."""

from __future__ import annotations

import contextlib
import threading
from functools import cached_property
from pathlib import Path
from typing import Any, Generator, Sequence

import numpy as np
from torch import Tensor

from swin.backends.base import Backend
from swin.builders.pixels import build_preprocessing
from swin.commands.inference import embedding_backend, inference_backend
from swin.config.read import architecture
from swin.devices.opening import open_device
from swin.errors import InputError
from swin.inference.prediction import Sample, Skipped, infer_each, read_samples
from swin.objectives.base import Objective
from swin.parallel.ranks import Ranks
from swin.resolve.checkpoint import LoadedCheckpoint, inference_setup
from swin.utils.seeding import keeping_random_state

# A call changes and restores settings of the whole process, and uses all of the device anyway.
_ONE_AT_A_TIME = threading.RLock()


class Predictor:
    """A trained model on its device, for files, folders, PIL images or uint8 arrays."""

    def __init__(self, trained: LoadedCheckpoint) -> None:
        self.trained = trained
        self.preprocessing = build_preprocessing(trained.cfg)
        self.classes = trained.class_names()
        device = open_device(trained.cfg.MODEL.DEVICE, Ranks())
        self._setup = inference_setup(trained, device, Ranks(), None)

    def predict(self, images: Sequence[Any], top_k: int = 5) -> list[dict[str, Any]]:
        """Return a result for each image, in order. An unreadable image raises an InputError."""
        with _ONE_AT_A_TIME:
            return [
                {"path": sample.path, **self.objective.postprocess(output, top_k)}
                for sample, output in self.outputs(images, top_k)
            ]

    def embed(self, images: Sequence[Any]) -> np.ndarray:
        """Return each image's embedding, as float32 [images, width]."""
        with _ONE_AT_A_TIME:
            return self.stacked([features for _, features in self.features(images)])

    def stacked(self, features: Sequence[Tensor]) -> np.ndarray:
        width = architecture(self.trained.cfg).stages[-1].dim
        return np.array([row.numpy() for row in features], np.float32).reshape(-1, width)

    @property
    def objective(self) -> Objective:
        return self._predicting.objective

    def outputs(
        self,
        images: Sequence[Any],
        top_k: int,
        skipped: Skipped | None = None,
        leave_out: Path | None = None,
    ) -> Generator[tuple[Sample, Tensor], None, None]:
        """Yield each image with its output, computing a batch at a time to keep memory flat."""
        if top_k < 1:
            raise InputError(f"top_k is {top_k}; it must be at least 1.")
        self.objective.top_k = top_k
        return self._run(self._predicting, images, skipped, leave_out)

    def features(
        self, images: Sequence[Any], skipped: Skipped | None = None
    ) -> Generator[tuple[Sample, Tensor], None, None]:
        return self._run(self._embedding, images, skipped, None)

    def close(self) -> None:
        """Release the device."""
        for name in ("_predicting", "_embedding"):
            with contextlib.suppress(KeyError):
                vars(self).pop(name).close()

    @cached_property
    def _predicting(self) -> Backend:
        if not self.classes:
            raise InputError(
                f"{self.trained.weights.name} has no head that predicts. Take its embeddings, or "
                "train from it with --cfg finetune or --cfg probe, as --pretrained."
            )
        with keeping_random_state():
            return inference_backend(self.trained, self._setup)

    @cached_property
    def _embedding(self) -> Backend:
        with keeping_random_state():
            return embedding_backend(self.trained, self._setup)

    def _run(
        self, backend: Backend, images: Any, skipped: Skipped | None, leave_out: Path | None
    ) -> Generator[tuple[Sample, Tensor], None, None]:
        is_one = not hasattr(images, "__iter__") or isinstance(images, str)
        if is_one or getattr(images, "ndim", None) in (2, 3):
            images = [images]
        samples = read_samples(list(images), self.preprocessing, skipped, leave_out)
        with self._setup.device.configured(), backend.predicting() as infer:
            yield from infer_each(infer, samples, backend.eval_batch_size)
