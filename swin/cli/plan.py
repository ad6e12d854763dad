"""The command `swin plan`, which prints what each device would carry."""

from __future__ import annotations

import argparse
import logging
from typing import Any, Mapping, Sequence

from swin import api
from swin.cli import output

log = logging.getLogger(__name__)


def run(args: argparse.Namespace) -> int:
    plan = api.plan(args.cfg, args.opts)
    if args.json:
        output.write_json(plan)
    else:
        log.info(describe_plan(plan))
    return 0


def describe_plan(plan: Mapping[str, Any]) -> str:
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
    headings = [
        "device",
        "units",
        "parameters",
        "GFLOP",
        "weights",
        "optimizer",
        "activations",
        "MB",
    ]
    lines = [
        f"{plan['model']}: {plan['parameters']:,} parameters, device {plan['device']}, "
        f"blocks per device {plan['layers_per_ipu']}\n",
        output.table(headings, rows, text_columns=[1]),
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
    return "\n".join(
        [
            *lines,
            "",
            output.table(["resolution", "map", "padded to", "window", "width"], sizes, []),
            f"\nglobal batch   {plan['batch']}",
            f"learning rate  {plan['learning_rate']:.3g} at its peak",
            *_describe_arithmetic(plan["arithmetic"]),
        ]
    )


def _describe_arithmetic(arithmetic: Mapping[str, Any]) -> list[str]:
    total = f"arithmetic     {arithmetic['flops_per_image'] / 1e9:,.1f} GFLOP for each image in all"
    if len(arithmetic["sizes"]) == 1:
        return [total]
    rows = [
        ["{} x {}".format(*row["size"]), f"{row['epochs']:,.1f}", f"{row['flops'] / 1e9:.2f}"]
        for row in arithmetic["sizes"]
    ]
    return [
        f"{total}, as in {arithmetic['full_size_epochs']:,.1f} epochs at the full size\n",
        output.table(["size", "epochs", "GFLOP"], rows, []),
    ]


def _describe_sharding(sharding: Mapping[str, Any], shard_size: int) -> list[str]:
    rows = [[str(row["cards"]), f"{row['bytes'] / 1e6:,.0f}"] for row in sharding["ranks"]]
    lines = [f"That is each of {shard_size} ranks that share the model."] if shard_size > 1 else []
    lines += ["", output.table(["cards, with --shard", "MB on each"], rows, [])]
    if not sharding["limit"]:
        return [*lines, "Set IPU.MEMORY_LIMIT_MB to a card's memory to see how many it takes."]
    limit = f"{sharding['limit'] / 1e6:,.0f} MB"
    if sharding["fewest_cards"]:
        return [*lines, f"The fewest cards of {limit} that fit: {sharding['fewest_cards']}."]
    advice = "Lower --batch-size, or pass --use-checkpoint."
    return [*lines, f"No number of cards of {limit} fits. {advice}"]


def _span(units: Sequence[str]) -> str:
    first, last = (
        name.replace("layers.", "").replace("blocks.", "") for name in (units[0], units[-1])
    )
    return first if len(units) == 1 else f"{first} .. {last}"
