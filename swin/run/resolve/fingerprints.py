"""Fingerprints a run's code, data and weights, to detect changes on resume or between ranks.

Code is fingerprinted by its results on a fixed input, and files by their sizes or a checksum.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import zlib
from typing import Any, Callable, Mapping, Sequence

import numpy as np
import torch
from PIL import Image
from torch import nn

from swin.config import Config
from swin.config.keys import Scope, keys_in
from swin.data.split import Split
from swin.data.transforms.augment import Transform, transformed
from swin.data.transforms.preprocess import Preprocessing
from swin.engine.parallel.ranks import Ranks
from swin.errors import InputError, Unreadable
from swin.formats import Weights
from swin.model import SwinTransformer
from swin.model.changes import sample_output, temporarily_loaded
from swin.objectives.base import Objective, check_loss_is_by_sample, sample_losses
from swin.run.build import loss_copy
from swin.utils.seeding import keeping_random_state, seed_libraries

_TOLERANCE = 2e-4  # relative to the largest value, as another machine rounds differently
_MOST_CLASSES = 1024  # that occur among the targets on which a loss is tried
_TRANSFORM_SEEDS = 16
_MOST_PACKED_IMAGES = 10_000  # An image in an archive or a table must be read to get its size.


def differ(before: Mapping[str, Any], now: Mapping[str, Any], name: str) -> bool:
    """Return whether the fingerprint `name` differs between two checkpoints' `run` metadata.

    Return False if either lacks the fingerprint. Lists of floats are compared with a tolerance.
    """
    old, new = (run.get("fingerprints", {}).get(name) for run in (before, now))
    if old is None or new is None:
        return False
    if isinstance(old, list) and len(old) == len(new):
        margin = _TOLERANCE * np.abs(np.nan_to_num(old, posinf=0, neginf=0)).max()
        return not np.allclose(old, new, 0, margin, equal_nan=True)
    return old != new


def of_loss(objective: Objective, train: Split, device: torch.device) -> list[float] | None:
    """Fingerprint a user's loss function by its per-sample values on fixed logits and labels.

    Return None if the values are not reproducible. `train` gives the classes and the label format.
    """
    loss: Any = objective.task.loss
    if isinstance(loss, nn.Module):
        loss = loss_copy(loss, device)
        for name, parameter in loss.named_parameters():
            if parameter.requires_grad:
                parameter.data.copy_(noise(name, parameter.shape).sigmoid())
    classes = len(train.classes)
    samples = min(max(classes, 16), _MOST_CLASSES)
    labels = np.linspace(0, classes - 1, samples).round().astype(np.int32)
    if train.labels.ndim > 1:
        labels = (noise("targets", (samples, classes)) > 0).float().numpy()
    targets = objective.plain_targets(objective.batch_of(labels), 0).to(device)
    outputs = noise("outputs", (samples, classes)).to(device, torch.float32).requires_grad_()
    results = _if_repeatable(lambda: sample_losses(loss, outputs.clone(), targets).tolist())
    if results is not None:
        check_loss_is_by_sample(loss, outputs.clone(), targets)
    return results


def of_transform(transform: Transform, train: Split, reader: Preprocessing) -> list[float] | None:
    """Fingerprint a user's augmentation by a checksum of its output for each of several seeds.

    The input is the first training image, decoded by `reader`. Return None if that image is
    unreadable or the outputs are not reproducible.
    """
    try:
        image = reader.decode(reader.open(train.store, train.row(0)))
    except Unreadable:
        return None

    def summary(seed: int) -> float:
        result = transformed(transform, image, seed).decode(reader.channels)
        pixels = np.asarray(result.resize((32, 32), Image.Resampling.NEAREST))
        return float((pixels * noise("pixels", pixels.shape).numpy()).sum() + sum(result.size))

    return _if_repeatable(lambda: [summary(seed) for seed in range(_TRANSFORM_SEEDS)])


def of_model(model: SwinTransformer) -> list[float] | None:
    """Fingerprint a model's code by its dropout rates and its outputs with fixed noise weights.

    The real weights change in training, so they are not used. Return None if not reproducible.
    """
    rates = [module.p for module in model.modules() if isinstance(module, nn.Dropout)]
    with temporarily_loaded(model):
        fill_with_noise(model)
        return _if_repeatable(lambda: rates + sample_output(model).flatten()[:64].tolist())


def of_files(split: Split) -> str | None:
    """Hash the size of each image file, or return None if the sizes are not cheap to get."""
    store = split.store.files or split.store
    if not (store.has_paths or (store.names and len(split) <= _MOST_PACKED_IMAGES)):
        return None
    sizes = np.zeros(len(split), "<i8")
    for index in range(len(split)):
        row = split.row(index)
        with contextlib.suppress(OSError, ValueError, Unreadable):
            is_file = store.has_paths
            sizes[index] = os.path.getsize(store.location(row)) if is_file else len(store.read(row))
    return hashlib.sha256(sizes.data).hexdigest()[:16]


def of_weights(weights: Weights) -> int:
    """Return a checksum of the tensors' values."""
    checksum = 0
    for value in weights.state.values():
        if not value.is_meta:  # When sharding, only rank 0 has the values.
            checksum = zlib.crc32(value.flatten().view(torch.uint8).numpy().data, checksum)
    return checksum


def _if_repeatable(compute: Callable[[], list[float]]) -> list[float] | None:
    """Call `compute` twice with the same seed. Return its result, or None if the two differ."""
    results = []
    for _ in range(2):
        with keeping_random_state():
            seed_libraries(0)
            results.append(compute())
    return results[0] if np.array_equal(results[0], results[1], equal_nan=True) else None


def noise(name: str, shape: Sequence[int]) -> torch.Tensor:
    """Return normal noise that depends only on `name`, and is the same in every NumPy release."""
    return torch.tensor(np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape))


def fill_with_noise(model: nn.Module) -> None:
    """Overwrite the model's weights with fixed noise that keeps activations near unit scale."""
    for name, value in model.state_dict().items():
        if value.is_floating_point():
            values = noise(name, value.shape) / value.shape[1:].numel() ** 0.5
            is_gain = value.dim() == 1 and name.endswith(("weight", "running_var"))
            value.copy_(1 + values / 4 if is_gain else values)


def check_ranks_agree(
    ranks: Ranks,
    cfg: Config,
    weights: Weights | None,
    arguments: Mapping[str, Any],
    contents: Mapping[str, Any],
) -> None:
    """Raise InputError if any rank's config, weights or other inputs differ from rank 0's.

    `arguments` and `contents` hold further values to compare, by name. The error message shows the
    values of `arguments`, but only the names of `contents`, which are hashes.
    """
    if ranks.world_size == 1:
        return
    # What a path leads to is compared by its content instead.
    keys = {key: value for key, value in cfg.values.items() if key not in keys_in(Scope.LOCAL)}
    hidden = {**contents, "the weights": weights and of_weights(weights)}
    first, *others = ranks.all_gather({**hidden, **arguments, **keys})
    for rank, other in enumerate(others, 1):
        differences = [
            name if name in hidden else f"{name} ({first[name]!r:.60} and {other[name]!r:.60})"
            for name in first
            if other[name] != first[name]
        ]
        if differences:
            raise InputError(
                f"Ranks 0 and {rank} differ in {', '.join(differences[:4])}. Give every rank the "
                "same settings and the whole data, with any random split seeded: swin divides the "
                "work itself."
            )
