"""Reads a user's map-style PyTorch Dataset as a Split, unwrapping Subset and ConcatDataset."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Sequence

import numpy as np
from PIL import Image
from torch.utils.data import ConcatDataset, Dataset, Subset

from swin.data.cells import Column, is_index, whole
from swin.data.images.decode import LazyImage
from swin.data.io.stores import DatasetStore, Files, Names, target_cell
from swin.data.masks import Pair
from swin.data.spec import DataSpec, Diagnostics, TargetKind
from swin.data.split import Split, unlabelled_split
from swin.data.targets import RawLabels, make_split
from swin.data.targets.masks import RawMasks, mask_split, numbered_entries
from swin.data.targets.objects import Annotation, object_split, torchvision_annotation
from swin.errors import InputError, some_of
from swin.utils.seeding import keeping_random_state, seed_libraries

# These many items are compared with `dataset.targets` at the start, and the rest as they load.
CHECKED_ITEMS = 2048
_CHECKED_TORCHVISION_ITEMS = 32
_READ_AGAIN = 32  # items, to find a random transform of their boxes


@dataclass(frozen=True)
class _Part:
    """A Dataset nested in Subset or ConcatDataset wrappers, with the indices of its items."""

    dataset: Any
    rows: np.ndarray  # in the outermost Dataset
    inner_rows: np.ndarray  # the same items' indices in `dataset`


def read_dataset(dataset: Any, spec: DataSpec | None = None) -> Split:
    """Read a map-style Dataset of (image, target) as a Split; its `classes` name the labels."""
    spec = spec or DataSpec()
    if not (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__") and len(dataset)):
        raise InputError(
            f"The data is a {type(dataset).__name__} without items to index. Give a path, or a "
            "map-style Dataset of (image, target) that is not empty."
        )
    store = DatasetStore(dataset, needs_targets=spec.needs_labels)
    source = f"the {store.name}"
    rows = np.arange(len(dataset))
    parts = _parts_of(dataset, rows, rows)
    store.files = _files(parts, len(dataset))
    if spec.targets is TargetKind.MASK:
        return _with_masks(source, store, spec)
    if spec.targets is TargetKind.OBJECTS:
        return _with_objects(source, store, spec)
    if not spec.needs_labels and (
        _checked_target(store, 0) is None or spec.targets is TargetKind.NONE
    ):
        return unlabelled_split(source, store, len(dataset))

    targets = np.empty(len(dataset), object)
    names = []
    for part in parts:
        is_text = isinstance(_checked_target(store, part.rows[0]), str)
        targets[part.rows] = cells = _target_cells(store, part)
        names.append([] if is_text else _class_names(part, cells))
    column = Column(targets)
    store.expect(column)
    raw = RawLabels(source, store, [column], names[0].copy, positional=True, lists_are_vectors=True)
    if all(each == names[0] for each in names):
        return make_split(raw, spec)
    splits = []
    for part, each in zip(parts, names):
        inner = DatasetStore(Subset(dataset, part.rows.tolist()), store.name)
        labels = replace(raw, store=inner, columns=[column.only(part.rows)], class_names=each.copy)
        splits.append(make_split(labels, spec))
    return _joined(raw, parts, splits)


def _with_masks(source: str, store: DatasetStore, spec: DataSpec) -> Split:
    def open_pair(row: int) -> Pair:
        """Return (image, mask) from one fetch of item `row`, so both get one random transform."""
        image, mask = store.item(row)
        where = store.location(row)
        if not isinstance(mask, Image.Image):
            mask = np.asarray(mask)
            mask = mask[0] if mask.shape[:-2] == (1,) else mask
            if mask.ndim < 2 or mask.dtype.kind not in "buif":
                raise InputError(f"MODEL.TASK needs (image, mask), and {where} has no mask.")
            mask = mask.astype(np.uint8) if mask.dtype == bool else mask
        image, mask = (LazyImage.of(part, spec.masks.rotates, where) for part in (image, mask))
        return image, mask

    raw = RawMasks(source, store, open_pair, lambda row: f"the mask of {store.location(row)}")
    names = numbered_entries(_names_of(store.dataset), int(spec.masks.reduces_zero))
    raw.legends = [names] if names else []
    return mask_split(raw.surveyed(len(store.dataset), spec.masks), spec.masks)


def _with_objects(source: str, store: DatasetStore, spec: DataSpec) -> Split:
    """Return a detection Split for a Dataset whose targets are dicts of `boxes` and `labels`.

    Boxes are pixel corners, as in torchvision. Raise InputError if they differ between two reads.
    """
    names = _names_of(store.dataset)
    store.rotates = False  # The boxes belong to the pixels as the Dataset gives them.

    def annotation(row: int, seed: int = 0) -> tuple[LazyImage, Annotation]:
        with keeping_random_state():
            seed_libraries(row + seed)
            image, target = store.item(row)
        where = store.location(row)
        return LazyImage.of(image, False, where), torchvision_annotation(target, names, where)

    for row in np.linspace(0, len(store.dataset) - 1, _READ_AGAIN, dtype=int).tolist():
        if annotation(row)[1] != annotation(row, seed=len(store.dataset))[1]:
            raise InputError(
                f"The boxes of {store.location(row)} differ between two reads. Leave out the "
                "Dataset's random transform, as swin reads boxes once and augments them itself."
            )
    return object_split(source, store, len(store.dataset), annotation, spec.masks, Diagnostics())


def _parts_of(dataset: Any, rows: np.ndarray, inner_rows: np.ndarray) -> list[_Part]:
    """Unwrap Subset and ConcatDataset, and return the inner Datasets that supply the given items.

    `rows` are the items' indices in the outermost Dataset, and `inner_rows` those in `dataset`.
    """
    # A wrapper with `classes` of its own is a part itself.
    getter = None if "classes" in getattr(dataset, "__dict__", ()) else type(dataset).__getitem__
    if getter is Subset.__getitem__:
        indices = np.asarray(dataset.indices, np.int64) % max(len(dataset.dataset), 1)
        return _parts_of(dataset.dataset, rows, indices[inner_rows])
    if getter is not ConcatDataset.__getitem__:
        return [_Part(dataset, rows, inner_rows)] if len(rows) else []
    parts = []
    for inner, end in zip(dataset.datasets, dataset.cumulative_sizes):
        within = inner_rows - (end - len(inner))
        is_inside = (within >= 0) & (within < len(inner))
        parts += _parts_of(inner, rows[is_inside], within[is_inside])
    return parts


def _samples(part: _Part) -> list[tuple[Any, ...]] | None:
    """Return the items' (path, class) pairs if `part.dataset` is like ImageFolder, or else None."""
    dataset = part.dataset
    samples = getattr(dataset, "samples", None) if hasattr(dataset, "class_to_idx") else None
    if isinstance(samples, list) and len(samples) == len(dataset) and isinstance(samples[0], tuple):
        return [samples[row] for row in part.inner_rows]
    return None


def _files(parts: Sequence[_Part], count: int) -> Files | None:
    """Return the image files of a Dataset's `count` items, or None if any of `parts` lists none."""
    paths = np.empty(count, object)
    for part in parts:
        if not (samples := _samples(part)):
            return None
        paths[part.rows] = [str(sample[0]) for sample in samples]
    return Files(Path.cwd(), Names(paths))


def _listed_cells(part: _Part) -> list[str] | None:
    """Return the items' targets as text from the Dataset's `samples` or `targets`, or else None."""
    if samples := _samples(part):
        return [target_cell(sample[-1]) for sample in samples]
    listed: Any = getattr(part.dataset, "targets", None)
    if not hasattr(listed, "__len__") or len(listed) != len(part.dataset):
        return None
    listed = listed.tolist() if hasattr(listed, "tolist") else list(listed)
    return [target_cell(listed[row]) for row in part.inner_rows]


def _checked_target(store: DatasetStore, row: int) -> Any:
    """Return the target of Dataset item `row`, or raise if its image's type is unsupported."""
    image, target = store.item(int(row))
    LazyImage.of(image, False, store.location(row))
    return target


def _target_cells(store: DatasetStore, part: _Part) -> list[str]:
    """Return the target, as text, of each item that the nested Dataset `part` supplies.

    To avoid decoding every image, the Dataset's own list of targets is used if a spot check agrees.
    """

    @functools.lru_cache(maxsize=None)
    def cell(index: int) -> str:
        return target_cell(store.item(int(part.rows[index]))[1])

    listed = _listed_cells(part)
    if listed and getattr(part.dataset, "target_transform", None) is None:
        is_torchvision = type(part.dataset).__getitem__.__module__.startswith("torchvision.")
        count = _CHECKED_TORCHVISION_ITEMS if is_torchvision else CHECKED_ITEMS
        checked = range(0, len(listed), max(1, len(listed) // count))
        if all(cell(index) == listed[index] for index in checked):
            return listed
    return list(map(cell, range(len(part.rows))))


def _class_names(part: _Part, cells: Sequence[str]) -> list[str]:
    """Return the class names of `part.dataset`, whose items' targets are `cells`, as text.

    Raise InputError if the Dataset renumbers its targets, so that the names may no longer fit.
    """
    dataset = part.dataset
    names = _names_of(dataset)
    if not (names and all(is_index(whole(cell)) for cell in set(cells))):
        return names
    if cause := _relabelling(part, list(map(whole, cells)), names):
        raise InputError(
            f"The {type(dataset).__name__} {cause}, so the classes {some_of(names, 3)} may not "
            "name its targets. Set its `classes` to the names of the numbers that its items have, "
            "or let each item give its class's name."
        )
    return names


def _names_of(dataset: Any) -> list[str]:
    """Return the `classes` of a Dataset, or of the nearest one that it wraps."""
    while getattr(dataset, "classes", None) is None and hasattr(dataset, "dataset"):
        dataset = dataset.dataset
    names = getattr(dataset, "classes", None)
    return [] if names is None else [str(name) for name in names]


def _relabelling(part: _Part, cells: Sequence[str], names: list[str]) -> str:
    """Return an error phrase on how a Dataset renumbers its targets, or "" if it does not.

    `cells` are the items' targets as text, and `names` are the class names that may no longer fit.
    """
    dataset = part.dataset
    for inner in getattr(dataset, "__dict__", {}).values():
        is_dataset = isinstance(inner, Dataset) or inner is getattr(dataset, "dataset", ())
        if is_dataset and _names_of(inner) == names:
            return _relabelling_wrapper(part, cells, inner)
    if names != list(map(str, getattr(dataset, "class_to_idx", names))):
        return ""  # The user has set `classes`.
    listed = _listed_cells(part)
    if listed and all(map(is_index, set(listed))) and listed != cells:
        return "has items whose targets differ from its `targets`"
    transform = getattr(dataset, "target_transform", None)
    if transform is None or not hasattr(dataset, "class_to_idx"):
        return ""
    keeps_numbers = all(whole(target_cell(transform(n))) == str(n) for n in range(len(names)))
    return "" if keeps_numbers else "has a `target_transform` that changes its targets"


def _relabelling_wrapper(part: _Part, cells: Sequence[str], inner: Any) -> str:
    """Return an error phrase on how a wrapper Dataset changes the targets of `inner`, or "".

    The wrapper is `part.dataset`, and `cells` are its items' targets as text.
    """
    wrapper, rows, name = part.dataset, part.inner_rows, type(inner).__name__
    if len(getattr(wrapper, "indices", ())) == len(wrapper):
        rows = np.asarray(wrapper.indices)[rows]
    elif len(inner) != len(wrapper):  # The items cannot be compared, so it needs its own `classes`.
        has_classes = getattr(wrapper, "classes", None) is not None
        return "" if has_classes else f"has other items than the {name} that it wraps"
    subset, items = Subset(inner, rows.tolist()), np.arange(len(rows))
    if not (isinstance(first := subset[0], (tuple, list)) and len(first) == 2):
        return ""  # It has no targets to compare.
    store = DatasetStore(subset, name)
    for inner_part in _parts_of(subset, items, items):
        inner_cells = _target_cells(store, inner_part)
        _class_names(inner_part, inner_cells)
        outer_cells = [cells[row] for row in inner_part.rows]
        if all(map(is_index, set(inner_cells))) and inner_cells != outer_cells:
            return f"gives other targets than the {name} that it wraps"
    return ""


def _joined(raw: RawLabels, parts: Sequence[_Part], splits: Sequence[Split]) -> Split:
    """Merge `splits`, one for each of a ConcatDataset's `parts`, matching their classes by name."""
    if any(split.nameless for split in splits):
        raise InputError(
            f"{raw.source} joins Datasets with and without `classes`, so their numbers cannot be "
            "matched. Set `classes` on each of them."
        )
    classes = sorted({name for split in splits for name in split.classes})
    labels = np.concatenate([split.matched_to(classes, raw.source).labels for split in splits])
    order = np.argsort(np.concatenate([part.rows for part in parts]))
    return Split(raw.source, raw.store, labels[order], classes, unnamed=splits[0].unnamed)
