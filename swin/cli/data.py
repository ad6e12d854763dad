"""Prints the result of `swin data`."""

from __future__ import annotations

import argparse
import logging
from typing import Any, Iterator, Mapping

from swin import api
from swin.cli import output
from swin.errors import counted
from swin.utils.text import printable

log = logging.getLogger(__name__)

_SHOWN = 40  # lines of a list; --json has them all


def run(args: argparse.Namespace) -> int:
    found = api.inspect_data(args.cfg, args.opts, report=args.report, overwrite=args.overwrite)
    if args.json:
        output.write_json(found)
    else:
        log.info("\n".join(_describe(found)))
    return 0


def _describe(found: Mapping[str, Any]) -> Iterator[str]:
    for name, split in found["splits"].items():
        yield f"\n{name}: {counted(split['images'], 'image')} from {printable(split['source'])}"
        sizes = (f"{which} {width} x {height}" for which, (width, height) in split["sizes"].items())
        yield f"  {', '.join(sizes)}"
    if classes := found["classes"]:
        rows = [
            [printable(name), *(f"{counts.get(name, 0):,}" for counts in found["counts"].values())]
            for name in classes[:_SHOWN]
        ]
        shares = found.get("pixel_shares", {})
        for row, name in zip(rows, classes):
            row += [f"{own.get(name, 0):.1%}" for own in shares.values()]
        headings = ["class", *found["counts"], *(f"{split} pixels" for split in shares)]
        yield "\n" + output.table(headings, rows, text_columns=[0])
        yield from _more(len(classes))
    for key, entries in found.get("legend", {}).items():
        yield printable(f"DATA.SEG.{key} is [{', '.join(entries)}].")
    if found["example"]:
        yield f"\nFor example, {found['example']}."
    if found["encoding"]:
        yield f"\nRead {printable(found['encoding'])}"
    yield f"\nThe training images have DATA.MEAN {found['mean']} and DATA.STD {found['std']}."

    copies = found["duplicates"]
    lists = {
        "Ignored": [
            f"{entry['what']}: {entry['why']}"
            + (f" ({entry['files']:,})" if entry["files"] > 1 else "")
            for entry in found["ignored"]
        ],
        "Unreadable": [f"{path}: {why}" for path, why in found["unreadable"].items()],
        "In both splits": [" = ".join(paths[:3]) for paths in copies["across_splits"]],
        "Under two labels": [" = ".join(paths[:3]) for paths in copies["under_two_labels"]],
        "Other copies": [" = ".join(paths[:3]) for paths in copies["other"]],
    }
    for title, lines in lists.items():
        if lines:
            yield f"\n{title}:"
            yield from (f"  {printable(line)}" for line in lines[:_SHOWN])
            yield from _more(len(lines))
    if not any(lists.values()):
        yield "Nothing is ignored, unreadable or repeated."


def _more(count: int) -> Iterator[str]:
    if count > _SHOWN:
        yield f"  and {count - _SHOWN:,} more, which --json lists"
