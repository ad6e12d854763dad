"""What a convention leaves unexplained. Where that could change the labels, it is refused."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
from typing import TYPE_CHECKING, Callable, Sequence

from swin.data import filenames
from swin.data.description import Description, Findings, opts
from swin.data.filenames import ANY_SPLIT, TEST, TRAIN, VAL, has_image_name, matches, mentions
from swin.data.folders import image_names
from swin.data.lists import LabelList, open_table
from swin.data.lookup import Index, tidy
from swin.data.places import Place, entries
from swin.data.split import Split
from swin.data.stores import Encoded, Files
from swin.errors import InputError, counted, some_of

if TYPE_CHECKING:
    from swin.data.discover import DataFolder

_COMPARED_ROWS = 20_000
_LARGEST_LISTING = 200_000  # rows; the folders of a longer table are not listed
_PART = r"(.*[_. -])?(k?fold|split|part|batch|shard|chunk)[_. -]?\d+"


def holds_predictions(table: Place, said: Description) -> bool:
    """What `swin predict --csv` and `swin eval --report` write."""
    with table.open() as file:
        titles = file.readline(200).strip().split(b",")
    if titles[0] != b"path" or not {b"label", b"probability"} <= set(titles):
        return False
    said.findings.ignore(table, "swin's own predictions")
    if matches(rf"({mentions(ANY_SPLIT)}|labels?)\.csv", table.name):
        said.findings.warn(f"{table} holds swin's own predictions, so it is not read as labels.")
    return True


def _open(
    table: Place, folder: DataFolder, own: Sequence[Place] = (), splits: Sequence[Split] = ()
) -> LabelList | None:
    """None for a file that names no images. `splits` spare a second listing of large folders."""
    given = folder.said
    said = Description(
        image_dirs=given.image_dirs,
        image_column=given.image_column,
        encoding=given.encoding,
        inherited=given.inherited | {"image_column"},
    )
    try:
        knows = None
        if sum(map(len, splits)) > _LARGEST_LISTING:
            knows = _among(splits, open_table([table], said).head)
        return LabelList([table], folder.root, own, said, knows)
    except InputError as error:
        if "DATA.ENCODING" in str(error) and not table.name.lower().endswith(".txt"):
            raise
        if "DATA.IMAGE_COLUMN" in str(error) or "pip install" in str(error):
            given.findings.warn(f"A table is not read. {error}")
        return None


def _among(splits: Sequence[Split], head: Sequence[Sequence[str]]) -> Callable[[str], bool]:
    @functools.lru_cache(maxsize=None)
    def stems() -> set[str]:
        cells = {filenames.stem(cell) for row in head for cell in row}
        names = (s.store.names for s in splits if isinstance(s.store, Encoded))
        return cells.intersection(map(filenames.stem, itertools.chain.from_iterable(names)))

    return lambda cell: filenames.stem(cell) in stems()


def has_label_column(table: Place, folder: DataFolder) -> bool:
    listed = _open(table, folder)
    return bool(listed and (listed.columns.titled("labels?|class") or "_classes" in table.name))


def is_list(table: Place, folder: DataFolder, places: Sequence[Place] = ()) -> bool:
    """Whether it has labels, for images in `places` if those are given."""
    listed = _open(table, folder, places)
    if listed is None or not listed.columns.others():
        return False
    within = [folder.relative(place) for place in places]
    if not within or listed.embedded:
        return not within
    other_splits = [s for s in (TRAIN, VAL, TEST) if not matches(mentions(s), places[0].stem)]
    if within != ["."] and any(matches(mentions(s), table.stem[:-4]) for s in other_splits):
        return False
    return any(listed.lookup.is_within(name, places) for name, _ in _first_rows(listed))


def _first_rows(listed: LabelList) -> list[tuple[str, list[str]]]:
    found = []
    with contextlib.suppress(InputError):
        for _, row in itertools.islice(listed.rows(), _COMPARED_ROWS):
            found.append((tidy(row[listed.columns.image]), row))
    return found


def _labelled_rows(listed: LabelList, split: Split) -> list[tuple[list[str], bytes]]:
    """The table's rows that name an image of `split`, each with that image's label."""
    if listed.embedded or not isinstance(split.store, Encoded):
        return []
    rows, names = _first_rows(listed), split.store.names
    stems = {filenames.stem(name) for name, _ in rows}
    labels = {
        split.location(index): split.labels[index].tobytes()
        for index in range(len(split))
        if filenames.stem(names[split.row(index)]) in stems
    }
    index = Index(labels)
    found = [(row, labels[paths[0]]) for name, row in rows if len(paths := index.find(name)) == 1]
    are_ids = not any(has_image_name(name) for name, _ in rows[:1])
    # A few small numbers in any table could pass for the ids of images.
    return [] if are_ids and 2 * len(found) < min(len(split), _COMPARED_ROWS) else found


def check_tables(split: Split, folder: DataFolder, places: Sequence[Place], name: str) -> None:
    """Refuses class folders where a table gives their images other labels."""
    said = folder.said
    if said.known_classes and set(split.classes) <= said.known_classes:
        return
    for table in folder.tables_near(places):
        listed = _open(table, folder, places, [split])
        rows = _labelled_rows(listed, split) if listed else []
        if not (listed and rows):
            continue
        columns, classes = listed.columns, len({label for _, label in rows})
        if columns.split is not None and not name:
            said.findings.warn(
                f"{table} has the column {columns.titles[columns.split]!r}, which is ignored. "
                f"To go by it, pass {opts('DATA.TRAIN', folder.relative(table))}."
            )
        rivals = columns.titled("labels?") or columns.others()
        agrees = any(
            len({(row[n], label) for row, label in rows}) == len({r[n] for r, _ in rows}) == classes
            and all(
                r[n] not in split.classes or _same(split, r[n], label) for r, label in rows[:99]
            )
            for n in rivals
        )
        if agrees or (not rivals and name):
            said.findings.ignore(table, "the folders give the labels")
            said.findings.tables.add(str(table))
        elif rivals:
            key = "DATA.VAL" if name in (VAL, TEST) else "DATA.TRAIN"
            keys = [key, folder.relative(table)]
            if len(rivals) > 1 and not said.label_columns:
                keys += ["DATA.LABEL_COLUMNS", ",".join(columns.likely_labels(rivals))]
            raise InputError(
                f"{table} names the images in {split.source}, but their folders "
                f"({some_of(split.classes, 3)}) would give them other labels. For the table, pass "
                f"{opts(*keys)}. For the folders, pass "
                f"{opts(key, _all_of(folder, places))}."
            )


def _same(split: Split, name: str, label: bytes) -> bool:
    return split.labels.ndim > 1 or split.classes[int.from_bytes(label, "little")] == name


def check_folder_names(split: Split, folder: DataFolder, places: Sequence[Place]) -> None:
    """Refuses classes that look like splits, folds or parts."""
    if len(places) > 1 or not split.classes or set(split.classes) <= folder.said.known_classes:
        return
    top, classes = places[0].opened, set(split.classes)
    while len(top.folders()) == 1 and top.folders()[0].name not in classes:
        top = top.folders()[0]
    inside = [place for place in top.folders() if place.name in classes]
    as_classes = f"If they are classes, pass {opts('DATA.TRAIN', folder.relative(places[0]))}."
    suspects = [p for p in inside if matches(f"{mentions(ANY_SPLIT)}|{_PART}", p.name)]
    nested = [place for place in suspects if place.folders()]
    parts = [place for place in suspects if matches(_PART, place.name)]
    if len(nested) > 1 or (nested and len(suspects) == len(inside)):
        training = [place for place in nested if matches(mentions(TRAIN), place.name)]
        val = next((place for place in reversed(nested) if place not in training), None)
        keys = ["DATA.TRAIN", _all_of(folder, training or [p for p in nested if p is not val])]
        keys += ["DATA.VAL", folder.relative(val)] if val else []
        remedy = f"If so, say which is which, such as with {opts(*keys)}."
    elif len(parts) == len(inside) > 1:
        remedy = "If so, the labels need a table, which DATA.TRAIN names."
    else:
        suspects = [p for p in inside if matches(f"{VAL}|{TEST}|unlabell?ed", p.name)]
        others = [place for place in inside if place not in suspects]
        if not suspects or top.folders(TRAIN) or top.path != folder.root.path:
            return
        remedy = f"To leave that out, pass {opts('DATA.TRAIN', _all_of(folder, others))}."
    raise InputError(
        f"{top} holds {some_of(place.name for place in suspects)}, which may be splits or parts "
        f"of the data, and not classes. {remedy} {as_classes}"
    )


def _all_of(folder: DataFolder, places: Sequence[Place]) -> str:
    names = ",".join(map(folder.relative, places))
    return f"{{{names}}}" if len(places) > 1 else names


def report(folder: DataFolder, splits: Sequence[Split]) -> None:
    """Tables, images and folders that no split took."""
    findings = folder.said.findings
    if folder.said.targets == "none":
        return
    for table in folder.tables_near() if folder.path.is_dir() or folder.root.archive else ():
        if str(table) not in findings.tables:
            with contextlib.suppress(InputError):
                _report_table(table, folder, splits)
    if all(split.whole_size <= _LARGEST_LISTING for split in splits):
        _report_unlisted([split for split in splits if _is_listed(split, findings)], findings)
    if folder.path.is_dir() or folder.root.archive:
        _report_folders(folder, splits)


def _report_folders(folder: DataFolder, splits: Sequence[Split]) -> None:
    said, start, images = folder.said, f"{folder.root}/", sum(map(len, splits))
    paths = (
        split.location(index)
        for split in splits
        for index in range(0, len(split), 1 if images <= _LARGEST_LISTING else 1 + len(split) // 1000)
    )
    used = {path[len(start) :].partition("/")[0] for path in paths if path.startswith(start)}
    used.update(splits[0].classes)
    left_out = []
    for place in folder.root.folders(mentions(ANY_SPLIT) if images > _LARGEST_LISTING else ".*"):
        if place.name not in used and next(image_names(place), None):
            said.findings.ignore(place, "neither the training nor the validation split", 0)
            if not matches(rf"{mentions(TEST)}|.*(pred\w*|unlabell?ed)", place.name):
                left_out.append(place.name)
    if left_out and not (said.train or said.val or said.image_dirs):
        said.findings.warn(
            f"{folder.root}: the images in {some_of(left_out)} are left out. DATA.TRAIN and "
            "DATA.VAL name the splits; DATA.TRAIN . takes every folder as a class."
        )


def _report_table(table: Place, folder: DataFolder, splits: Sequence[Split]) -> None:
    findings, listed = folder.said.findings, _open(table, folder, (), splits)
    if listed is None:
        return
    findings.explained.update(filenames.stem(name) for name, _ in _first_rows(listed))
    findings.ignore(table, "not the training or the validation split")
    is_chosen = folder.said.train and splits[0].source.startswith(tuple(findings.tables))
    is_chosen = is_chosen or matches(mentions(TEST), table.name.rpartition(".")[0])
    if not is_chosen and (count := sum(len(_labelled_rows(listed, split)) for split in splits)):
        findings.warn(
            f"{table} names {counted(count, 'image')} of this data, but is not read. "
            "DATA.TRAIN and DATA.VAL name the tables to read."
        )


def _is_listed(split: Split, findings: Findings) -> bool:
    is_table = any(split.source.startswith(table) for table in findings.tables)
    return is_table and isinstance(split.store, Files)


def _report_unlisted(splits: Sequence[Split], findings: Findings) -> None:
    listed = {
        os.path.normpath(split.store.location(row))
        for split in splits
        for row in range(split.whole_size)
    }
    unlisted = [
        entry.path
        for parent in sorted(filter(os.path.isdir, {os.path.dirname(path) for path in listed}))
        for entry in entries(parent)
        if has_image_name(entry.name)
        and entry.path not in listed
        and filenames.stem(entry.name) not in findings.explained
    ]
    if unlisted:
        findings.ignore(some_of(unlisted, 3), "in no table", len(unlisted))
        findings.warn(
            f"{counted(len(unlisted), 'image')} beside those of {splits[0].source} left out, as "
            f"no row names them: {some_of(unlisted, 3)}."
        )
