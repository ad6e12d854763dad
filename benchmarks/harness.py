"""Runs the sides of a comparison in turn, each in its own process, and tabulates the medians.

A side warms up first. It then sleeps between its turns, so that a round's sides run close together.
"""

from __future__ import annotations

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from statistics import median
from typing import Any, Mapping, NamedTuple, Sequence

ANSWER = "answer "
# swin tells glibc to keep freed memory, which saves page faults. Every peer gets the same.
_KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1)}


class Case(NamedTuple):
    title: str
    task: str
    sides: Sequence[str]
    repeats: int
    model: str = ""
    batch: int = 0
    photos: str = ""


def cpu_name() -> str:
    name = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    return f"{name}, held to AVX2" if os.environ.get("ATEN_CPU_CAPABILITY") == "avx2" else name


def jpegs_under(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))


class Result(NamedTuple):
    rates: list[float]  # one for each round
    megabytes: float

    @property
    def rate(self) -> float:
        return median(self.rates)

    def over(self, other: Result) -> str:
        """Return the median of the rounds' ratios, with their range."""
        ratios = [a / b for a, b in zip(self.rates, other.rates)]
        return f"{median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})"


class _Side:
    """A process of `workloads.py`, which answers each line that it is sent with a number."""

    def __init__(self, case: Case, side: str, rounds: int) -> None:
        self.name = f"{case.title}: {side}"
        request = json.dumps({**case._asdict(), "side": side, "rounds": rounds})
        command = [sys.executable, str(Path(__file__).with_name("workloads.py")), request]
        pipes: Any = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
        environment = {**os.environ, **_KEEP_FREED_MEMORY}
        self.process = subprocess.Popen(command, text=True, env=environment, **pipes)
        self._answer()  # It has warmed up.

    def turn(self) -> float:
        print(file=self.process.stdin, flush=True)
        return self._answer()

    def _answer(self) -> float:
        for line in self.process.stdout or ():
            if line.startswith(ANSWER):
                return float(line[len(ANSWER) :])
        sys.exit(f"{self.name} failed.")


def measure(case: Case, rounds: int) -> dict[str, Result]:
    sides = {side: _Side(case, side, rounds) for side in case.sides}
    rates: dict[str, list[float]] = {side: [] for side in sides}
    for number in range(rounds):
        for side in case.sides[:: -1 if number % 2 else 1]:
            rates[side].append(sides[side].turn())
    results = {}
    for side, worker in sides.items():
        results[side] = Result(rates[side], worker.turn())  # The last answer is its peak memory.
        worker.process.wait()
    return results


def fastest(results: Mapping[str, Result], prefix: str) -> str:
    """Return the fastest side whose name begins so, or else the first side."""
    sides = [side for side in results if side.startswith(prefix)] or list(results)[:1]
    return max(sides, key=lambda side: results[side].rate)


def run(case: Case, rounds: int, peer: str = "timm") -> None:
    """Print a Markdown table, with ratios to the peer's fastest side."""
    results = measure(case, rounds)
    first = fastest(results, peer)
    print(f"\n### {case.title}, on {cpu_name()}\n")
    print(f"| | images/s | x {first} (range) | peak MB |\n|---|--:|--:|--:|")
    for side, result in results.items():
        ratio = result.over(results[first])
        print(f"| {side} | {result.rate:.1f} | {ratio} | {result.megabytes:,.0f} |")
