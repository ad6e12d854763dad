"""What a convention leaves unexplained. Where that could change the labels, it is refused."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
from typing import TYPE_CHECKING, Callable, Sequence

from swin.data.io import filenames
from swin.data.io.filenames import ANY_SPLIT, TEST, TRAIN, VAL, has_image_name, matches, mentions
from swin.data.io.paths import Place, entries
from swin.data.io.stores import Encoded, Files
from swin.data.sources.folders import image_names
from swin.data.sources.lookup import Index, tidy
from swin.data.sources.manifest import LabelList, open_table
from swin.data.spec import Description, Findings, opts
from swin.data.split import Split
from swin.errors import InputError, counted, some_of

if TYPE_CHECKING:
    from swin.data.sources.discover import DataFolder

_COMPARED_ROWS = 20_000
_OPENED_FILES = 5
_LARGEST_LISTING = 200_000  # rows; the folders of a longer table are not listed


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
        # A column that tells many images of a class apart is an id or a measurement.
        repeating = [n for n in columns.others() if len({row[n] for row, _ in rows}) < len(rows)]
        others = repeating if len(rows) > 4 * classes else columns.others()
        rivals = columns.titled("labels?") or others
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
            if len(columns.titled("labels?") or columns.others()) > 1 and not said.label_columns:
                keys += ["DATA.LABEL_COLUMNS", ",".join(columns.likely_labels(rivals))]
            raise InputError(
                f"{table} names the images in {split.source}, but their folders "
                f"({some_of(split.classes, 3)}) would give them other labels. For the table, pass "
                f"{opts(*keys)}. For the folders, pass "
                f"{opts(key, folder.glob_of(places))}."
            )


def _same(split: Split, name: str, label: bytes) -> bool:
    return split.labels.ndim > 1 or split.classes[int.from_bytes(label, "little")] == name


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
        if not splits[0].source.startswith(tuple(findings.tables)):
            _report_other_formats(folder, splits[0])


def _report_other_formats(folder: DataFolder, split: Split) -> None:
    """Spreadsheets, and JSON that names the images, beside class folders."""
    for place in folder.root.files(r".*\.(xlsx?|ods|json)")[:_OPENED_FILES]:
        if place.name.lower().endswith(".json"):
            with contextlib.suppress(InputError), place.open() as file:
                quoted = file.read(2**20).decode(errors="ignore").split('"')
                stems = {filenames.stem(text) for text in quoted if has_image_name(text)}
                if any(map(_among([split], [sorted(stems)]), stems)):
                    _warn_of_format(place, folder)
        elif not matches("(readme|licen).*", place.name):
            _warn_of_format(place, folder)


def _warn_of_format(place: Place, folder: DataFolder) -> None:
    folder.said.findings.ignore(place, "not a format of table that is read")
    folder.said.findings.warn(
        f"{place} is not read, and the folders give the labels. If it has others, save it as CSV "
        "and name that with DATA.TRAIN."
    )


def _report_folders(folder: DataFolder, splits: Sequence[Split]) -> None:
    said, start, images = folder.said, f"{folder.root}/", sum(map(len, splits))
    paths = (
        split.location(index)
        for split in splits
        for index in range(
            0, len(split), 1 if images <= _LARGEST_LISTING else 1 + len(split) // 1000
        )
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
