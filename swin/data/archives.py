"""Indexes of zip files and of tar shards in WebDataset's layout."""

from __future__ import annotations

import json
import posixpath
import tarfile
import zipfile
from pathlib import Path
from typing import Iterator, Sequence

from swin.data.folders import has_image_name, is_junk
from swin.data.lists import read_rows
from swin.data.split import NamedLabels, NumberedLabels, Split
from swin.data.stores import TarMembers, ZipMembers
from swin.errors import InputError

_MAX_LABEL_BYTES = 2**20


def _is_content(member: str) -> bool:
    return not any(is_junk(part) for part in member.split("/") if part != ".")


def _folder_of(member: str, archive: Path) -> str:
    folder = posixpath.basename(posixpath.dirname(member))
    if folder in ("", ".", archive.stem):
        beside = f"{archive.stem}_map.txt" if archive.suffix == ".zip" else "a .cls file"
        raise InputError(
            f"{archive}: {member!r} has no label. It needs {beside} beside it, or a class folder."
        )
    return folder


def read_zip(archive: Path, label_map: Path | None, names: Sequence[str]) -> Split:
    """With Microsoft's map of `path<tab>number`, or else with class folders inside."""
    try:
        with zipfile.ZipFile(archive) as opened:
            members = {info.filename.replace("\\", "/"): info for info in opened.infolist()}
    except (zipfile.BadZipFile, OSError, NotImplementedError) as error:
        raise InputError(f"{archive} is not a whole zip file ({error}). Copy it again.") from None
    store = ZipMembers(archive)

    def add(name: str) -> None:
        info = members.get(name) or members.get(f"{archive.stem}/{name}")
        if info is None:
            store.add(name, store.MISSING, 0, False, 0)
        elif (
            info.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) and ~info.flag_bits & 1
        ):
            deflated = info.compress_type == zipfile.ZIP_DEFLATED
            store.add(name, info.header_offset, info.compress_size, deflated, info.CRC)
        else:
            raise InputError(
                f"{archive}: {name!r} is encrypted or compressed in a way that we cannot read. "
                "Pack it again with `zip -0 -r`."
            )

    if label_map:
        numbered, where = NumberedLabels(names), str(label_map)
        for name, number in read_rows(label_map, archive.parent):
            add(name.lstrip("/"))
            numbered.append(number, name, where)
        return numbered.split(str(archive), store)
    named = NamedLabels()
    for name in sorted(members):
        if has_image_name(name) and _is_content(name):
            add(name)
            named.append(_folder_of(name, archive))
    return named.split(str(archive), store)


def read_tars(shards: Sequence[Path], names: Sequence[str]) -> Split:
    """An image's class is in the `.cls` or `.json` member that shares its key."""
    store, named, numbered = TarMembers(shards), NamedLabels(), NumberedLabels(names)
    all_numbers = True
    for number, shard in enumerate(shards):
        for image, label in _samples(shard):
            store.add(image.name, number, image.offset_data, image.size)
            named.append(label or _folder_of(image.name, shard))
            all_numbers = all_numbers and label.isdecimal()
            if all_numbers:
                numbered.append(label, image.name, str(shard))
    source = str(shards[0]) + (f" and {len(shards) - 1} more shards" if len(shards) > 1 else "")
    return (numbered if all_numbers else named).split(source, store)


def _samples(shard: Path) -> Iterator[tuple[tarfile.TarInfo, str]]:
    images: list[tuple[str, tarfile.TarInfo]] = []
    labels: dict[str, dict[str, str]] = {"cls": {}, "json": {}}
    try:
        with shard.open("rb") as file, tarfile.open(fileobj=file, mode="r:") as opened:
            for member in opened:
                key, _, kind = member.name.rpartition(".")
                if not (member.isfile() and _is_content(member.name)):
                    continue
                if has_image_name(member.name):
                    images.append((key, member))
                elif kind in labels and member.size < _MAX_LABEL_BYTES:
                    file.seek(member.offset_data)
                    labels[kind][key] = _label(file.read(member.size), kind)
            # tarfile takes a cut between two members, or a damaged header, for the end.
            file.seek(opened.offset)
            if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError("it has no end mark")
    except (tarfile.TarError, OSError, ValueError) as error:
        raise InputError(
            f"{shard} is not a whole, uncompressed tar file ({error}). "
            "Shards are read by index, so decompress them first."
        ) from None
    for key, image in images:
        yield image, labels["cls"].get(key) or labels["json"].get(key, "")


def _label(content: bytes, kind: str) -> str:
    if kind == "cls":
        return content.decode("utf-8-sig").strip()
    record = json.loads(content)
    return str(record.get("label", record.get("cls", ""))) if isinstance(record, dict) else ""
