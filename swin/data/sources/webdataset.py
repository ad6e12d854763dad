"""Reads WebDataset's labels, which lie beside their images in an archive."""

from __future__ import annotations

import json
import posixpath
from typing import Sequence

from swin.data.errors import opts
from swin.data.io.filenames import matches
from swin.data.io.paths import DataPath
from swin.data.spec import DataSpec, Diagnostics
from swin.errors import InputError, counted, some_of

_MAX_LABEL_BYTES = 2**20


def _key(name: str) -> str:
    """Return a member's sample, which is its name up to the first dot."""
    folder, file = posixpath.split(name)
    return posixpath.join(folder, file.partition(".")[0])


def labelled_images(
    shard: DataPath,
    images: Sequence[str],
    members: Sequence[str],
    spec: DataSpec,
    diagnostics: Diagnostics,
) -> dict[str, str]:
    """Map each sample's image to its label. The map is empty if the shard has no labels."""
    labels = {}
    for kind in (".json", ".cls"):
        for name in members:
            if name.endswith(kind) and (label := _label(shard / name)):
                labels[name[: -len(kind)]] = label
    if not labels:
        return {}
    stems = [name.rpartition(".")[0] for name in images]
    if all(stem in labels for stem in stems) and len(set(stems)) == len(stems):
        return {name: labels[stem] for name, stem in zip(images, stems)}

    by_key: dict[str, str] = {}
    for stem, label in labels.items():
        if by_key.setdefault(_key(stem), label) != label:
            raise InputError(
                f"{shard}: the sample {_key(stem)!r} has two labels. A sample is all members "
                "whose names agree up to the first dot; give each one image and one label."
            )
    if not any(_key(name) in by_key for name in images):
        return {}
    if len(set(map(_key, images))) < len(images):
        images = _inputs(shard, images, spec, diagnostics)
    return {name: by_key.get(_key(name), "") for name in images}


def _inputs(
    shard: DataPath, images: Sequence[str], spec: DataSpec, diagnostics: Diagnostics
) -> list[str]:
    """Choose one image of each sample that has several, such as a photo and its mask."""
    fields = [name[len(_key(name)) + 1 :] for name in images]
    kinds = sorted(set(fields))
    usual = [kind for kind in kinds if matches(r"((input|image|img|rgb)\.)?\w+", kind)]
    chosen = [spec.image_column] if spec.image_column else usual
    if len(chosen) != 1 or chosen[0] not in kinds:
        raise InputError(
            f"{shard}: a sample has several images: {some_of(kinds)}. Name the one to read, "
            f"such as {opts('DATA.IMAGE_COLUMN', (usual or kinds)[0])}."
        )
    kept = [name for name, kind in zip(images, fields) if kind == chosen[0]]
    others = len(images) - len(kept)
    diagnostics.ignore(shard, f"images other than {chosen[0]}", others)
    if not spec.image_column:
        diagnostics.warn(
            f"{shard}: {counted(others, 'image')} left out, as each sample's {chosen[0]} is read. "
            "DATA.IMAGE_COLUMN chooses."
        )
    return kept


def _label(member: DataPath) -> str:
    with member.open() as file:
        content = file.read(_MAX_LABEL_BYTES)
    if len(content) == _MAX_LABEL_BYTES:
        return ""
    try:
        if member.name.endswith(".cls"):
            return content.decode("utf-8-sig").strip()
        record = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{member} is not a label in UTF-8 ({error}).") from None
    label = record.get("label", record.get("cls")) if isinstance(record, dict) else None
    return "" if label is None else str(label).encode("utf-8", "backslashreplace").decode()
