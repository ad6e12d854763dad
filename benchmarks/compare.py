"""Us beside timm, torchvision and transformers: training, inference, memory and the loader."""

from __future__ import annotations

import argparse
import sys
import tempfile
from pathlib import Path

from harness import Case, run
from PIL import Image

from swin import host, load_config
from swin.architecture.units import describe_units
from swin.config.read import architecture
from swin.data.folders import images_under

PARTS = ("train", "train_b", "memory", "infer", "load")
PEERS = ["timm", "torchvision", "transformers"]
SKIPPING = ["swin", "swin, computing dropped samples"]


def forward_gflop(model: str) -> float:
    return sum(unit.flops for unit in describe_units(architecture(load_config(model)))) / 1e9


def model_cases() -> dict[str, Case]:
    bf16 = ["swin, default precision", "timm, bfloat16"] if host.has_native_bfloat16() else []
    everyone = [*PEERS, "timm, compiled", *SKIPPING, "swin, no C compiler", *bf16]
    inferring = [*PEERS, "swin", "swin, no C compiler", *bf16]
    return {
        "train": Case("Training, Swin-T, batch 16, drop 0.2", "train", everyone, 3, "swin_t", 16),
        "train_b": Case(
            "Training, Swin-B, batch 8, drop 0.5", "train", ["timm", *SKIPPING], 3, "swin_b", 8
        ),
        "memory": Case("Training, Swin-T, batch 160", "train", ["swin"], 1, "swin_t", 160),
        "infer": Case("Inference, Swin-T, batch 32", "infer", inferring, 2, "swin_t", 32),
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
    args = parser.parse_args()
    if cases := [case for name, case in model_cases().items() if name in args.only]:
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
