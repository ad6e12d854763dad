"""Us beside timm at its fastest, and other peers: training, inference, memory and the loader."""

from __future__ import annotations

import argparse
import importlib.util
import os
import sys
import tempfile
from pathlib import Path

from harness import Case, run
from PIL import Image

from swin import load_config
from swin.architecture.units import describe_units
from swin.config.read import architecture
from swin.data.sources.folders import images_under
from swin.utils import host

PARTS = ("train", "train_b", "memory", "infer_1", "infer", "load")
OTHERS = [
    *("torchvision", "transformers"),
    *("swin, computing dropped samples", "swin, no C compiler"),
]
AVX2_ONLY = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
}


def forward_gflop(model: str) -> float:
    return sum(unit.flops for unit in describe_units(architecture(load_config(model)))) / 1e9


def model_cases(others: list[str], without: list[str]) -> dict[str, Case]:
    """timm runs in each way that could be its fastest."""
    sides = ["timm", "timm, compiled", "swin", "swin, int16", *others]
    if host.has_native_bfloat16():
        sides += ["timm, bfloat16", "timm, bfloat16, compiled", "swin, default precision"]
    inferring = [side for side in sides if "dropped" not in side]
    inferring += ["ONNX Runtime", "ONNX Runtime, int8"]
    if importlib.util.find_spec("openvino"):
        inferring += ["OpenVINO", *["OpenVINO, bfloat16"] * host.has_native_bfloat16()]
    else:
        print("OpenVINO is left out, as it is not installed.", file=sys.stderr)
    sides, inferring = ([s for s in own if s not in without] for own in (sides, inferring))
    return {
        "train": Case("Training, Swin-T, batch 16, drop 0.2", "train", sides, 3, "swin_t", 16),
        "train_b": Case("Training, Swin-B, batch 8, drop 0.5", "train", sides, 3, "swin_b", 8),
        "memory": Case("Training, Swin-T, batch 160", "train", ["swin"], 1, "swin_t", 160),
        "infer_1": Case("Inference, Swin-T, batch 1", "infer", inferring, 40, "swin_t", 1),
        "infer": Case("Inference, Swin-T, batch 16", "infer", inferring, 4, "swin_t", 16),
    }


def compare_loaders(photos: Path, rounds: int) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        small, large = Path(scratch, "small/photos"), Path(scratch, "large/photos")
        small.mkdir(parents=True)
        large.mkdir(parents=True)
        for number, path in enumerate(images_under(str(photos))):
            (small / f"{number}.jpg").symlink_to(Path(path).resolve())
            Image.open(path).convert("RGB").resize((4000, 3000)).save(
                large / f"{number}.jpg", quality=90
            )
        for title, folder, batches in (("as they are", small, 50), ("at 4000 x 3000", large, 5)):
            sides = ["timm", "swin"]
            run(
                Case(
                    f"Loader, one core, photos {title}",
                    "load",
                    sides,
                    batches,
                    photos=str(folder.parent),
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
    args = parser.parse_args()
    os.environ.update(AVX2_ONLY if args.avx2 else {})
    known = model_cases(OTHERS if args.all else [], args.without)
    if cases := [case for name, case in known.items() if name in args.only]:
        rates = run(Case("A large float32 product", "multiply", ["torch", "swin"], 20), args.rounds)
        for case in cases:
            gflop = forward_gflop(case.model) * (3 if case.task == "train" else 1)
            run(case, args.rounds if len(case.sides) > 1 else 1, gflop, max(rates.values()))
    if "load" in args.only and args.photos:
        compare_loaders(args.photos, args.rounds)
    elif "load" in args.only:
        print("The loader is left out, as there is no --photos.", file=sys.stderr)


if __name__ == "__main__":
    main()
