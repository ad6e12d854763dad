"""Formats what the commands print besides the log: results, JSON and suggested commands."""

from __future__ import annotations

import datetime
import json
import math
import os
import shlex
import sys
from typing import Any, Iterator, Mapping, Sequence

from rich import box
from rich.console import Console as RichConsole
from rich.table import Table

from swin.errors import counted
from swin.utils.console import is_main_rank, write
from swin.utils.text import printable

_SHOWN = 40  # lines of a list; --json has them all
_CLASS_COLUMNS = {  # a field of `swin data --json` -> the formats of its headings and its cells
    "counts": ("{}", "{:,}"),
    "pixel_shares": ("{} pixels", "{:.1%}"),
    "objects": ("{} objects", "{:,}"),
}


def write_json(value: Any) -> None:
    """Print the value as one line of JSON, on the main rank only."""
    if is_main_rank():
        write(json.dumps(_finite(value)))


def _finite(value: Any) -> Any:
    """Replace inf and NaN with None at any depth, as JSON has neither."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def table(headings: Sequence[str], rows: Sequence[Sequence[str]], text: Sequence[int] = ()) -> str:
    """Format a plain-text table. Columns whose index is in `text` align left, and others right."""
    drawn = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for column, heading in enumerate(headings):
        drawn.add_column(heading, justify="left" if column in text else "right")
    for row in rows:
        drawn.add_row(*row)
    # A narrower screen would cut the cells short.
    screen = RichConsole(width=100_000, color_system=None, markup=False)
    lines = "".join(segment.text for segment in screen.render(drawn)).splitlines()
    return "\n".join(line.rstrip() for line in lines)


def command(name: str, *arguments: object) -> str:
    """Return a shell line for the swin subcommand `name`, to suggest to the user as a next step.

    It starts swin the way that this process was started: `swin`, `python -m swin` or a script.
    """
    started = os.path.basename(sys.argv[0])
    python = _shortest(sys.executable)
    if started in ("train.py", "eval.py") and name in ("train", "eval"):
        words = [python, _shortest(os.path.join(os.path.dirname(sys.argv[0]), f"{name}.py"))]
    else:
        words = [program("swin"), name] if started == "swin" else [python, "-m", "swin", name]
    return shlex.join([*words, *map(str, arguments)])


def program(name: str) -> str:
    """Return the shortest shell path to the executable `name` in this Python's bin folder.

    Returns `name` itself if that folder has no such executable.
    """
    beside = os.path.join(os.path.dirname(sys.executable), name)
    return _shortest(beside) if os.path.exists(beside) else name


def _shortest(path: str) -> str:
    folder, name = os.path.split(os.path.abspath(path))
    if folder in os.get_exec_path()[:1]:
        return name
    return min(os.path.abspath(path), os.path.relpath(path), key=len)


def describe_plan(plan: Mapping[str, Any]) -> str:
    """Format the tables of `swin plan`: each device's work and memory, and each stage's shape."""
    stages = plan["stages"]
    rows = [
        [
            str(stage["device"]),
            _span(stage["units"]),
            f"{stage['parameters']:,}",
            f"{stage['flops'] / 1e9:.2f}",
            *(f"{size / 1e6:,.0f}" for size in (*stage["memory"].values(), stage["bytes"])),
        ]
        for stage in stages
    ]
    headings = ["device", "units", "parameters", "GFLOP", *stages[0]["memory"], "MB"]
    lines = [
        f"{plan['model']}: {plan['parameters']:,} parameters, device {plan['device']}, "
        f"blocks per device {plan['layers_per_ipu']}\n",
        table(headings, rows, text=[1]),
        "\nGFLOP are one image's forward pass. Memory is an estimate in MB: weights count their",
        "gradients, activations are those in flight, and code and temporaries are left out.",
    ]
    if len(stages) > 1:
        lines.append(
            f"The slowest stage is on device {plan['slowest_stage']}. "
            f"As a pipeline, the devices idle {plan['idle_share']:.0%} of the time."
        )
    if plan["sharding"]:
        lines += _describe_sharding(plan["sharding"], plan["shard_size"])
    sizes = [
        [
            str(index),
            *("{} x {}".format(*shape[key]) for key in ("map", "padded", "window")),
            str(shape["width"]),
        ]
        for index, shape in enumerate(plan["resolutions"])
    ]
    lines += [
        "",
        table(["resolution", "map", "padded to", "window", "width"], sizes),
        f"\nglobal batch   {plan['batch']}",
        f"learning rate  {plan['learning_rate']:.3g} at its peak",
    ]
    return "\n".join(lines + _describe_compute(plan["arithmetic"]))


def _describe_compute(flops: Mapping[str, Any]) -> list[str]:
    per_image = flops["flops_per_image"] / 1e9
    total = f"compute        {per_image:,.1f} GFLOP per image, over all epochs"
    if len(flops["sizes"]) == 1:
        return [total]
    rows = [
        ["{} x {}".format(*row["size"]), f"{row['epochs']:,.1f}", f"{row['flops'] / 1e9:.2f}"]
        for row in flops["sizes"]
    ]
    return [
        f"{total}, as in {flops['full_size_epochs']:,.1f} epochs at the full size\n",
        table(["size", "epochs", "GFLOP"], rows),
    ]


def _describe_sharding(sharding: Mapping[str, Any], shard_size: int) -> list[str]:
    rows = [[str(row["cards"]), f"{row['bytes'] / 1e6:,.0f}"] for row in sharding["ranks"]]
    lines = [f"That is each of {shard_size} ranks that share the model."] if shard_size > 1 else []
    lines += ["", table(["cards, with --shard", "MB on each"], rows)]
    if not sharding["limit"]:
        return [*lines, "Set IPU.MEMORY_LIMIT_MB to a card's memory to see how many it takes."]
    limit = f"{sharding['limit'] / 1e6:,.0f} MB"
    if sharding["fewest_cards"]:
        return [*lines, f"The fewest cards of {limit} that fit: {sharding['fewest_cards']}."]
    advice = "Lower --batch-size, or pass --use-checkpoint."
    return [*lines, f"No number of cards of {limit} fits. {advice}"]


def _span(units: Sequence[str]) -> str:
    span = units[0] if len(units) == 1 else f"{units[0]} .. {units[-1]}"
    return span.replace("layers.", "").replace("blocks.", "")


def describe_check(result: Mapping[str, Any]) -> str:
    """Format the table of `swin check`, with the versions for a bug report."""
    rows = []
    for unit in result["units"]:
        errors = [unit[key] for key in ("forward", "backward", "tolerance")]
        shown = ["" if error is None else f"{error:.1e}" for error in errors]
        rows.append([unit["unit"], *shown, "ok" if unit["passed"] else "FAILS"])
    return (
        f"{result['device']} in [{', '.join(result['precision'])}] ({result['kernels']}) "
        "against the plain path in float32 on the CPU. Errors are relative.\n\n"
        + table(["unit", "forward", "backward", "tolerance", ""], rows, text=[0, 4])
        + "\n\n"
        + ", ".join(f"{name} {version}" for name, version in result["versions"].items())
    )


def describe_data(result: Mapping[str, Any]) -> Iterator[str]:
    """Yield the lines that `swin data` prints."""
    for name, split in result["splits"].items():
        yield f"\n{name}: {counted(split['images'], 'image')} from {printable(split['source'])}"
        sizes = (f"{which} {width} x {height}" for which, (width, height) in split["sizes"].items())
        yield f"  {', '.join(sizes)}"
    if classes := result["classes"]:
        yield "\n" + _class_table(result)
        yield from _more(len(classes))
    for key, entries in result.get("legend", {}).items():
        yield printable(f"DATA.SEG.{key} is [{', '.join(entries)}].")
    if result["example"]:
        yield f"\nFor example, {result['example']}."
    if result["encoding"]:
        yield f"\nRead {printable(result['encoding'])}"
    yield f"\nThe training images have DATA.MEAN {result['mean']} and DATA.STD {result['std']}."

    copies = result["duplicates"]
    lists = {
        "Ignored": [
            f"{entry['what']}: {entry['why']}"
            + (f" ({entry['files']:,})" if entry["files"] > 1 else "")
            for entry in result["ignored"]
        ],
        "Unreadable": [f"{path}: {why}" for path, why in result["unreadable"].items()],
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


def _class_table(result: Mapping[str, Any]) -> str:
    """Format the `swin data` table of each class's training and validation image counts.

    Segmentation data adds each class's share of the pixels, and detection data its object counts.
    """
    names = result["classes"][:_SHOWN]
    columns = {"class": [printable(name) for name in names]}
    for field, (heading, form) in _CLASS_COLUMNS.items():
        for split, values in result.get(field, {}).items():
            columns[heading.format(split)] = [form.format(values.get(name, 0)) for name in names]
    return table(list(columns), list(zip(*columns.values())), text=[0])


def _more(count: int) -> Iterator[str]:
    if count > _SHOWN:
        yield f"  and {count - _SHOWN:,} more, which --json lists"


def describe_runs(runs: Sequence[Mapping[str, Any]]) -> str:
    """Format the table of `swin compare`: a row for each run."""
    folders = [os.path.abspath(run["folder"]) for run in runs]
    parent = os.path.commonpath([os.path.dirname(folder) for folder in folders])
    scores = dict.fromkeys(name for run in runs for name in run["scores"])
    rows = []
    for folder, run in zip(folders, runs):
        seconds = run["seconds"]
        time = None if seconds is None else datetime.timedelta(seconds=round(seconds))
        cells = [os.path.relpath(folder, parent), *map(run["scores"].get, scores)]
        cells += [run["best_step"], run["steps"], time, *run["keys"].values()]
        rows.append([_shown(cell) for cell in cells])
    text = table(["run", *scores, "best step", "steps", "time", *runs[0]["keys"]], rows, text=[0])
    if len({run["validation"] for run in runs}) > 1:
        text += "\nThese runs validate on different images, so their scores are not comparable."
    return text


def _shown(value: Any) -> str:
    if value in (None, ""):
        return "-"
    return f"{value:.5g}" if isinstance(value, float) else printable(str(value))
