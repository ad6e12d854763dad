"""The object that `swin.load_predictor` returns."""

from __future__ import annotations

import contextlib
import threading
from dataclasses import replace
from functools import cached_property
from numbers import Real
from pathlib import Path
from typing import Any, Generator, Sequence

import numpy as np
from torch import Tensor

from swin.config import needs
from swin.data.transforms.preprocess import Preprocessing
from swin.engine.base import Backend
from swin.engine.devices import open_device
from swin.engine.parallel.ranks import Ranks
from swin.errors import InputError
from swin.inference import ensemble
from swin.inference.samples import Skipped, as_list, predict_each, read_samples
from swin.objectives.base import Objective
from swin.objectives.parts import Flips, Sample
from swin.run.evaluation import embedding_backend, inference_backend
from swin.run.resolve.checkpoint import LoadedCheckpoint, inference_setup
from swin.utils.seeding import keeping_random_state

# A call changes and restores settings of the whole process, and uses all of the device anyway.
_ONE_AT_A_TIME = threading.RLock()

Results = Generator["tuple[Sample, Any]", None, None]


class Predictor:
    """A trained model on its device, or an ensemble of them, for images on disk or in memory."""

    def __init__(self, trained: LoadedCheckpoint, *others: LoadedCheckpoint) -> None:
        self.members = [trained, *others]
        ensemble.check_members(self.members)
        self.trained = trained
        self.inputs = [path for member in self.members for path in member.inputs]
        self.classes = trained.class_names()
        self.preprocessing = trained.cfg.preprocessing
        self._device = open_device(trained.cfg.model.device, Ranks())
        if others:
            needs.check(needs.PREDICTING_ENSEMBLE, needs.device_feature(self._device.name))
        self._setups = [inference_setup(m, self._device, Ranks(), None) for m in self.members]
        self._averages = bool(others)

    def predict(
        self,
        images: Sequence[Any],
        top_k: int = 5,
        tta: bool = False,
        min_confidence: float = 0,
        probabilities: bool = False,
    ) -> list[dict[str, Any]]:
        """Return a dict of predictions for each image. An unreadable image raises an InputError.

        Args:
            images: Paths of files or folders, bytes, open files, PIL images or uint8 arrays.
            top_k: How many classes to list for each image.
            tta: Whether to average with the mirror image, and vertical flips if training used them.
            min_confidence: The probability below which an image's `predictions` are empty, or a
                detected object is left out.
            probabilities: Whether segmentation adds class probabilities, [classes, height, width].

        Example:
            >>> predictor.predict(["rose.jpg"], top_k=1)[0]["predictions"]
        """
        with _ONE_AT_A_TIME:
            if probabilities:
                self.check_offers(needs.FILE_FLAGS["probabilities"])
            results = self.outputs(images, top_k, tta=tta, min_confidence=min_confidence)
            self.objective.keeps_probabilities = probabilities
            with contextlib.closing(results):
                return [self.result(sample, output) for sample, output in results]

    def embed(self, images: Sequence[Any]) -> np.ndarray:
        """Return each image's embedding, as float32 [images, width].

        Args:
            images: The same kinds of images as for `predict`.

        Example:
            >>> predictor.embed(["rose.jpg", "tulip.jpg"]).shape
        """
        with _ONE_AT_A_TIME:
            return self.stacked([features for _, features in self.features(images)])

    def stacked(self, features: Sequence[Tensor]) -> np.ndarray:
        """Stack per-image embeddings into a float32 [images, width] array, even for zero images."""
        width = self.trained.cfg.arch.stages[-1].dim
        return np.array([row.numpy() for row in features], np.float32).reshape(-1, width)

    @property
    def objective(self) -> Objective:
        return self._ensemble.objective

    def check_offers(self, feature: needs.Feature) -> None:
        """Raise an InputError if the model's task does not support `feature`, such as heat maps."""
        needs.check(feature, needs.task_feature(self.trained.cfg.model.task))

    def check_alone(self, what: str) -> None:
        """Raise an InputError for an ensemble, which cannot give `what`, such as "Heat maps"."""
        if len(self.members) > 1:
            raise InputError(f"{what} belong to one model, not an ensemble. Give one checkpoint.")

    def result(self, sample: Sample, output: Any) -> dict[str, Any]:
        """Convert one image's raw model output to a dict of its path and its predictions."""
        fields = self.objective.postprocess(output, self.objective.top_k)
        if self.objective.abstains(output):
            fields = {name: [] for name in fields}
        return {"path": sample.path, **fields}

    def outputs(
        self,
        images: Sequence[Any],
        top_k: int,
        skipped: Skipped | None = None,
        leave_out: Sequence[Path] = (),
        tta: bool = False,
        min_confidence: float = 0,
    ) -> Results:
        """Return a generator of (sample, raw model output) for each image, run a batch at a time.

        Unreadable images are recorded in `skipped`, or raise an InputError if it is None. Folders
        in `leave_out` are not searched for images. `tta` averages over flips. `top_k` and
        `min_confidence` are stored on the objective, which later turns outputs into predictions.
        """
        if top_k < 1:
            raise InputError(f"top_k is {top_k}; it must be at least 1.")
        if not (isinstance(min_confidence, Real) and 0 <= min_confidence <= 1):
            raise InputError(
                f"--min-confidence is {min_confidence!r}; it must be a number from 0 to 1."
            )
        if min_confidence:
            self.check_offers(needs.MIN_CONFIDENCE)
        flips = ensemble.training_flips(self.members, tta)
        if tta and not self._averages:
            self._averages = True
            if not self.objective.averages:  # A very large head gives only its top classes.
                self.close()
        self.objective.top_k, self.objective.min_confidence = top_k, min_confidence
        backends = self._predicting
        preprocessings = [member.cfg.preprocessing for member in self.members[: len(backends)]]
        return self._run(backends, preprocessings, flips, images, skipped, leave_out)

    def features(self, images: Sequence[Any], skipped: Skipped | None = None) -> Results:
        """Return a generator of (sample, embedding) for each image.

        Unreadable images are recorded in `skipped`, or raise an InputError if it is None.
        """
        self.check_alone("Embeddings")
        # Embeddings come in batches, so even a dense task's images get the one input size.
        resized = replace(self.preprocessing, whole="")
        return self._run(self._embedding, [resized], [()], images, skipped)

    def close(self) -> None:
        """Close the backends to free the device. A later prediction builds them again."""
        vars(self).pop("_ensemble", None)
        for name in ("_predicting", "_embedding"):
            for backend in vars(self).pop(name, ()):
                backend.close()

    @cached_property
    def _predicting(self) -> list[Backend]:
        if not self.classes:
            raise InputError(
                f"{self.trained.weights.name} has no head that predicts. Take its embeddings, or "
                "train from it with --cfg finetune or --cfg probe, as --pretrained."
            )
        with keeping_random_state():
            if ensemble.shares_inputs(self.members):
                return [ensemble.JointBackend(self.members, self._setups)]
            pairs = zip(self.members, self._setups)
            return [inference_backend(member, setup, self._averages) for member, setup in pairs]

    @cached_property
    def _ensemble(self) -> ensemble.Ensemble:
        return ensemble.Ensemble([backend.objective for backend in self._predicting])

    @cached_property
    def _embedding(self) -> list[Backend]:
        with keeping_random_state():
            return [embedding_backend(self.trained, self._setups[0])]

    def _run(
        self,
        backends: Sequence[Backend],
        preprocessings: Sequence[Preprocessing],
        flips: Sequence[Flips],
        images: Any,
        skipped: Skipped | None,
        leave_out: Sequence[Path] = (),
    ) -> Results:
        objectives = [backend.objective for backend in backends]
        view = objectives[0].view
        samples = read_samples(as_list(images), preprocessings, view, skipped, leave_out)
        with self._device.configured(), contextlib.ExitStack() as stack:
            infers = [
                backend.objective.over_flips(stack.enter_context(backend.predicting()), views)
                for backend, views in zip(backends, flips)
            ]
            size = min(backend.eval_batch_size for backend in backends)
            for sample, outputs in predict_each(objectives, infers, samples, size):
                yield sample, self._ensemble.mean(outputs) if len(outputs) > 1 else outputs[0]
