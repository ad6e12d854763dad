"""Compares swin with timm and other peers in training, inference, memory and loading."""

from __future__ import annotations

import argparse
import importlib.util
import os
import re
import sys
import tempfile
from pathlib import Path
from typing import Iterator, Mapping

from harness import Case, Result, cpu_name, fastest, jpegs_under, measure, run
from PIL import Image

from swin.config import load
from swin.kernels.cpu.library import has_bf16_matmul
from swin.utils import host

PARTS = ("train", "train_b", "train_v2", "memory", "infer_1", "infer", "load")
MANUAL = Path(__file__).with_name("README.md")
OTHERS = [
    *("torchvision", "transformers"),
    *("swin, computing dropped samples", "swin, no C compiler"),
]
AVX2_ONLY = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
}


def gflop_per_image(case: Case, side: str) -> float:
    """Count the matmuls that a side really does. Only we skip the samples that are dropped."""
    cfg = load(case.model)
    arch = cfg.arch
    flops = sum(unit.flops for unit in arch.units)
    if case.task != "train":
        return flops / 1e9
    if side.startswith("swin") and "dropped" not in side:
        rates = cfg.drop_schedule.block_rates(arch.depth)
        halves = [unit for unit in arch.units if ".blocks." in unit.name]
        flops -= sum(unit.flops * rates[unit.layer - 1] for unit in halves)
    return 3 * flops / 1e9


def peaks(rounds: int) -> dict[str, float]:
    """Return the CPU's best GFLOP/s in each type, on a large matmul by torch or by us."""
    sides = ["torch, float32", "swin, float32", "swin, int16"]
    sides += ["torch, bfloat16"] * host.has_native_bfloat16() + [
        "swin, bfloat16"
    ] * has_bf16_matmul()
    best: dict[str, float] = {}
    for side, result in measure(Case("A large matmul", "multiply", sides, 10), rounds).items():
        kind = side.split(", ")[1]
        best[kind] = max(best.get(kind, 0), *result.rates)
    return best


def rows_of(case: Case, results: Mapping[str, Result], peak: Mapping[str, float]) -> Iterator[str]:
    timm = results[fastest(results, "timm")]
    yield f"| **{case.title}** | | | | |"
    for side, result in results.items():
        kind = next((kind for kind in ("int16", "bfloat16", "int8") if kind in side), "float32")
        share = (
            f"{result.rate * gflop_per_image(case, side) / peak[kind]:.0%}" if kind in peak else ""
        )
        ratio = result.over(timm) if len(results) > 1 else ""
        name = "swin, float32" if side == "swin" else side
        yield f"| {name} | {result.rate:.1f} | {ratio} | {result.megabytes:,.0f} | {share} |"


def table(cases: list[Case], rounds: int) -> Iterator[str]:
    peak = peaks(rounds)
    rates = " and ".join(f"{rate:,.0f} GFLOP/s in {kind}" for kind, rate in peak.items())
    yield f"{cpu_name()}, {host.cores()} cores, {rounds} rounds. Its peak is {rates}.\n"
    yield "| | Images/s | x timm's fastest (range) | Peak MB | Share of the peak |"
    yield "|---|--:|--:|--:|--:|"
    for case in cases:
        yield from rows_of(case, measure(case, rounds if len(case.sides) > 1 else 1), peak)


def model_cases(others: list[str], without: list[str]) -> dict[str, Case]:
    """Return the comparisons by name. In each, timm runs in every way that could be its fastest."""
    sides = ["timm", "timm, compiled", "swin", "swin, int16", *others]
    if host.has_native_bfloat16():
        sides += ["timm, bfloat16", "timm, bfloat16, compiled", "swin, bfloat16"]
    inferring = [side for side in sides if "dropped" not in side]
    inferring += ["ONNX Runtime", "ONNX Runtime, int8"]
    if importlib.util.find_spec("openvino"):
        inferring += ["OpenVINO", *["OpenVINO, bfloat16"] * host.has_native_bfloat16()]
    else:
        print("OpenVINO is left out, as it is not installed.", file=sys.stderr)
    sides, inferring = ([s for s in group if s not in without] for group in (sides, inferring))
    return {
        "train": Case("Training, Swin-T, batch 16, drop 0.2", "train", sides, 2, "swin_t", 16),
        "train_b": Case("Training, Swin-B, batch 8, drop 0.5", "train", sides, 2, "swin_b", 8),
        "train_v2": Case(
            "Training, SwinV2-T, batch 16, drop 0.2", "train", sides, 2, "swinv2_t", 16
        ),
        "memory": Case("Training, Swin-T, batch 160", "train", ["swin"], 1, "swin_t", 160),
        "infer_1": Case("Inference, Swin-T, batch 1", "infer", inferring, 20, "swin_t", 1),
        "infer": Case("Inference, Swin-T, batch 16", "infer", inferring, 2, "swin_t", 16),
    }


def compare_loaders(photos: Path, rounds: int) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        small, large = Path(scratch, "small"), Path(scratch, "large")
        for number, path in enumerate(jpegs_under(photos)):
            name = f"class{number % 2}/{number}.jpg"
            for folder in (small, large):
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (small / name).symlink_to(path.resolve())
            Image.open(path).convert("RGB").resize((4000, 3000)).save(large / name, quality=90)
        for title, folder, batches in (("as they are", small, 50), ("at 4000 x 3000", large, 5)):
            sides = ["timm", "swin"]
            run(
                Case(
                    f"Loader, one core, photos {title}",
                    "loader",
                    sides,
                    batches,
                    photos=str(folder),
                ),
                rounds,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--photos", type=Path, help="a folder of 24 JPEGs or more, for the loader")
    parser.add_argument("--all", action="store_true", help=f"add: {'; '.join(OTHERS)}")
    parser.add_argument("--avx2", action="store_true", help="hold torch and our kernels to AVX2")
    parser.add_argument("--without", nargs="+", default=[], metavar="SIDE", help="rows to skip")
    parser.add_argument(
        "--write", action="store_true", help="put the table into benchmarks/README.md"
    )
    args = parser.parse_args()
    os.environ.update(AVX2_ONLY if args.avx2 else {})
    known = model_cases(OTHERS if args.all else [], args.without)
    if cases := [case for name, case in known.items() if name in args.only]:
        lines = []
        for line in table(cases, args.rounds):
            print(line, flush=True)
            lines.append(line)
        if args.write:
            marks = r"(?s)(?<=<!-- compare.py -->\n).*?(?=<!-- end -->)"
            MANUAL.write_text(re.sub(marks, "\n".join([*lines, ""]), MANUAL.read_text()))
    if "load" in args.only and args.photos:
        compare_loaders(args.photos, args.rounds)
    elif "load" in args.only:
        print("The loader is left out, as there is no --photos.", file=sys.stderr)


if __name__ == "__main__":
    main()
