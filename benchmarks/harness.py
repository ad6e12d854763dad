"""Runs the sides of a comparison in turn, each in its own process, and tabulates the medians."""

from __future__ import annotations

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from statistics import median
from typing import NamedTuple, Sequence


class Case(NamedTuple):
    title: str
    task: str
    sides: Sequence[str]  # all are divided by the fastest of timm's, or else by the first
    repeats: int
    model: str = ""
    batch: int = 0
    photos: str = ""


def cpu_name() -> str:
    name = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    return f"{name}, held to AVX2" if os.environ.get("ATEN_CPU_CAPABILITY") == "avx2" else name


def measure(case: Case, side: str, seed: int) -> dict[str, float]:
    request = json.dumps({**case._asdict(), "side": side, "seed": seed})
    command = [sys.executable, str(Path(__file__).with_name("workloads.py")), request]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{case.title}: {side} failed.\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])


def run(
    case: Case, rounds: int, gflop_per_image: float = 0, product_rate: float = 0
) -> dict[str, float]:
    """Prints a Markdown table, and returns each side's median rate."""
    results: dict[str, list[dict[str, float]]] = {side: [] for side in case.sides}
    for number in range(rounds):
        for side in case.sides[:: -1 if number % 2 else 1]:
            results[side].append(measure(case, side, number))
    rates = {side: median(r["rate"] for r in results[side]) for side in results}

    unit = "GFLOP/s" if case.task == "multiply" else "images/s"
    timms = [side for side in case.sides if side.startswith("timm")]
    first = max(timms or case.sides[:1], key=rates.__getitem__)
    print(f"\n### {case.title}, on {cpu_name()}\n")
    print(f"| | {unit} | x {first} (range) | peak MB | share of matmul rate |")
    print("|---|--:|--:|--:|--:|")
    for side, own in results.items():
        ratios = [a["rate"] / b["rate"] for a, b in zip(own, results[first])]
        share = f"{rates[side] * gflop_per_image / product_rate:.0%}" if product_rate else ""
        print(
            f"| {side} | {rates[side]:.1f} | {median(ratios):.2f} "
            f"({min(ratios):.2f}-{max(ratios):.2f}) "
            f"| {median(r['megabytes'] for r in own):,.0f} | {share} |",
            flush=True,
        )
    return rates
