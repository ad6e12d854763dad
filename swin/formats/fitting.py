"""Loads weights into a model: exactly for evaluation, or adapted for fine-tuning."""

from __future__ import annotations

import logging
import math
from collections import Counter
from typing import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from swin.data import imagenet
from swin.errors import InputError, counted, some_of
from swin.formats import Weights
from swin.formats.base import State
from swin.model.architecture import SHIPPED, Architecture
from swin.model.geometry import Size
from swin.model.transformer import SwinTransformer, resize_map

log = logging.getLogger(__name__)

_TASK_PREFIXES = ("head.", "mask_token")
_FIRST_LAYERS = ("patch_embed.proj.weight", "patch_embed.convs.0.weight")


def load_exactly(model: SwinTransformer, state: Mapping[str, Tensor], name: str) -> None:
    """Load the state dict, or raise an InputError that says how it differs from the model."""
    wanted = model.state_dict()
    problems = []
    for key in wanted:
        if key in state and state[key].shape != wanted[key].shape:
            stored, needed = list(state[key].shape), list(wanted[key].shape)
            problems.append(f"{key} is {stored} in the file, but {needed} in the model")
            break
    if missing := [key for key in wanted if key not in state]:
        problems.append(f"the file lacks {some_of(missing, 3)}")
    if left_over := [key for key in state if key not in wanted]:
        problems.append(f"the model has no place for {some_of(left_over, 3)}")
    if problems:
        raise InputError(
            f"{name} does not fit the configured model: {'; '.join(problems)}. "
            "Use the config that it was trained with, or one that leaves MODEL.TYPE, MODEL.STEM, "
            "EMBED_DIM, DEPTHS and NUM_HEADS to the file, such as finetune."
        )
    model.load_state_dict(state)


def load_adapted(
    model: SwinTransformer, classes: Sequence[str], weights: Weights, source: Architecture | None
) -> list[str]:
    """Load pretrained weights, adapting their position tables, stem and head to the model.

    Returns a phrase for the log about each change. `classes` are the model's class names, and
    `source` is the architecture that the weights were trained with, or None if its size is unknown.
    """
    state = dict(weights.state)
    resized = resize_positions(state, model.arch, source)
    lines = [f"resized {counted(len(resized), 'position table')}"] if resized else []
    channels = model.arch.in_chans
    for key in _FIRST_LAYERS:
        if key in state and state[key].shape[1] != channels:
            lines.append(f"adapted the stem from {state[key].shape[1]} channels to {channels}")
            state[key] = _adapt_stem(state[key], channels)
            resized.append(key)
    backbone = without_task(state)
    if added := _added_by_block(model, backbone):
        lines.append(f"left {some_of(added, 1)} as the block made them")
    head, head_line = _adapt_head(model, classes, weights)
    load_exactly(model, {**backbone, **added, **head}, weights.name)
    return [f"kept {len(backbone) - len(resized)} tensors", *lines, head_line]


def _adapt_head(
    model: SwinTransformer, classes: Sequence[str], weights: Weights
) -> tuple[State, str]:
    """Return a state dict for the model's head, and a phrase for the log on what was reused.

    Pretrained tensors are reused where their shapes fit, and classifier rows where their class name
    is in `classes`. The rest keep the model's initial values.
    """
    stored = weights.state
    head = {k: v for k, v in model.state_dict().items() if k.startswith(_TASK_PREFIXES)}
    classifiers = ("",) if model.arch.has_linear_head else model.arch.head.classifiers
    by_class = [key for key in head if key[len("head.") :].startswith(classifiers)]
    body = [key for key in head if key not in by_class]
    if not all(key in stored and stored[key].shape == head[key].shape for key in body):
        return head, f"reset {model.head.title}"
    head.update({key: stored[key] for key in body})
    if body and not by_class:
        return head, f"kept {model.head.title}"

    start, noun = (f"kept {model.head.title}; ", "its classifier") if body else ("", "the head")
    fits = all(key in stored and stored[key].shape[1:] == head[key].shape[1:] for key in by_class)
    rows = head_rows(weights, classes) if by_class and fits else {}
    if not rows:
        return head, f"{start}reset {noun} for {len(classes):,} class{'es' * (len(classes) != 1)}"
    for key in by_class:
        head[key][list(rows)] = stored[key][list(rows.values())]
    end = ", reset the others" if len(rows) < len(classes) else ""
    return head, f"{start}kept {len(rows):,} of {noun}'s {len(classes):,} rows by class name{end}"


def _added_by_block(model: SwinTransformer, state: State) -> State:
    """Return the model's tensors that a user's custom block class adds and `state` lacks.

    `state` is the pretrained state dict. The result is empty for swin's built-in blocks.
    """
    if model.arch.block in SHIPPED:
        return {}
    blocks = {tuple(key.split(".")[:4]) for key in state if ".blocks." in key}
    lacking = {key: value for key, value in model.state_dict().items() if key not in state}
    return {key: value for key, value in lacking.items() if tuple(key.split(".")[:4]) in blocks}


def without_task(state: Mapping[str, Tensor]) -> State:
    """Return the backbone's tensors, without the head or SimMIM's mask token."""
    return {key: value for key, value in state.items() if not key.startswith(_TASK_PREFIXES)}


def head_rows(weights: Weights, classes: Sequence[str]) -> dict[int, int]:
    """Match classes by name, as {index in `classes`: row of the pretrained classifier's weight}.

    A class that the pretrained head does not have is left out.
    """
    names = weights.classes
    if names is None and any(map(imagenet.is_synset, classes)):
        names = imagenet.synsets(weights.head_rows)
    counts = Counter(names or ())
    row_of = {name: row for row, name in enumerate(names or ()) if counts[name] == 1}
    teddy = imagenet.TEDDY_BEAR
    if teddy in classes and teddy not in row_of and names == imagenet.synsets(imagenet.CLASSES_21K):
        row_of[teddy] = imagenet.TEDDY_BEAR_ROW
        log.info(
            f"ImageNet-22k lacks {teddy} (teddy bear). As at Microsoft, it takes row "
            f"{imagenet.TEDDY_BEAR_ROW}, a garment of a similar name."
        )
    return {index: row_of[name] for index, name in enumerate(classes) if name in row_of}


def resize_positions(state: State, arch: Architecture, source: Architecture | None) -> list[str]:
    """Resize the position embedding and bias tables in `state` to fit `arch`, in place.

    Returns the names of the resized tensors. `source` is the architecture that `state` was trained
    with; if it is None, the stored tables are assumed to be square.
    """
    resized = []
    for key, value in state.items():
        target = _position_grid(arch, key)
        if target is None:
            continue
        known = _position_grid(source, key) if source else None
        entries = value.shape[-2]
        size = known if known and math.prod(known) == entries else (math.isqrt(entries),) * 2
        if size != target and math.prod(size) == entries:
            is_simmims = "mask_token" in state and key.endswith("bias_table")
            resize = resize_geometrically if is_simmims else resize_map
            grid = resize(value.reshape(1, *size, -1), target)
            state[key] = grid.reshape(*value.shape[:-2], -1, value.shape[-1])
            resized.append(key)
    return resized


def _position_grid(arch: Architecture, key: str) -> Size | None:
    """Return the (height, width) of the position embedding or bias table `key` in `arch`.

    Returns None if the parameter name `key` is neither of those.
    """
    if key == "absolute_pos_embed":
        return arch.stages[0].size
    stage = int(key.split(".")[1]) if key.endswith("relative_position_bias_table") else None
    if stage is None or stage >= len(arch.depths):
        return None
    height, width = arch.stages[stage].window
    return 2 * height - 1, 2 * width - 1


def _adapt_stem(weight: Tensor, channels: int) -> Tensor:
    """Return the first convolution's weight for `channels` inputs, with equal output on grey."""
    before = weight.shape[1]
    if channels < before:
        return (weight.sum(1, keepdim=True) / channels).repeat(1, channels, 1, 1)
    taken = torch.arange(channels) % before
    return weight[:, taken] / torch.bincount(taken)[taken].reshape(-1, 1, 1)


def resize_geometrically(table: Tensor, size: Sequence[int]) -> Tensor:
    """Resize a [1, height, width, heads] position bias table to `size`, as SimMIM does.

    Cubic splines interpolate between geometrically spaced entries. All sides must be odd.
    """
    vertical, horizontal = (_spline_matrix(*sides) for sides in zip(table.shape[1:3], size))
    return torch.einsum("iy,jx,byxh->bijh", vertical, horizontal, table.double()).float()


def geometric_offsets(side: int, target: int) -> np.ndarray:
    """Return the coordinates of a bias table's `side` entries when stretched to `target` entries.

    Coordinates count from the centre, and the gaps between them grow geometrically outwards.
    """
    low, high = 1.01, 1.5
    powers = np.arange(side // 2)
    while high - low > 1e-6:
        factor = (low + high) / 2
        low, high = (low, factor) if (factor**powers).sum() > target // 2 else (factor, high)
    outward = (factor**powers).cumsum()
    return np.concatenate([-outward[::-1], [0], outward])


def _spline_matrix(side: int, target: int) -> Tensor:
    """Return the [target, side] matrix that resizes one axis of a bias table by a cubic spline."""
    if side == target:
        return torch.eye(side, dtype=torch.float64)
    known = geometric_offsets(side, target)
    wanted = (np.arange(target) - target // 2).clip(known[0], known[-1])

    def basis(x: np.ndarray) -> np.ndarray:
        powers = x[:, None] ** np.arange(min(4, side))
        return np.hstack([powers, (x[:, None] - known[2:-2]).clip(min=0) ** 3])

    return torch.from_numpy(np.linalg.solve(basis(known).T, basis(wanted).T).T)
