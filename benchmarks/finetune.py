"""`--cfg finetune` beside transformers' example: top-1 and the wall time of the whole command."""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import mean
from typing import Any

WEIGHTS = "microsoft/swin-tiny-patch4-window7-224"


def timed(*arguments: Any) -> tuple[str, float]:
    """Python's output, and its seconds."""
    start = time.perf_counter()
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout, time.perf_counter() - start


def ours(cfg: str, data: Path, output: Path, *opts: Any) -> tuple[float, float]:
    """The last weights' top-1: the best one's was chosen on the same images."""
    flags = ["--cfg", cfg, "--data-path", data, "--pretrained", WEIGHTS, "--output", output]
    _, seconds = timed("-m", "swin", "train", *flags, "--opts", *opts)
    lines = (output / cfg / "default" / "metrics.jsonl").read_text().splitlines()
    return json.loads(lines[-1])["top1"], seconds


def theirs(data: Path, seed: int) -> tuple[float, float]:
    out, seconds = timed(Path(__file__).with_name("transformers_example.py"), WEIGHTS, data, seed)
    return float(out.split()[-1]), seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="with train/ and val/, a folder for each class")
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    timed("-c", f"import swin; swin.load_model({WEIGHTS!r})")  # downloads them
    rows = []
    print("| Seed | Example: top-1 | seconds | swin: top-1 | seconds | Time, ours / theirs |")
    print("|---|--:|--:|--:|--:|--:|")
    form = "| {} | {:.2f} | {:.0f} | {:.2f} | {:.0f} | {:.2f} |"
    for seed in range(args.seeds):
        with tempfile.TemporaryDirectory() as output:
            peer, own = (
                theirs(args.data, seed),
                ours("finetune", args.data, Path(output), "SEED", seed),
            )
        rows.append((*peer, *own, own[1] / peer[1]))
        print(form.format(seed, *rows[-1]), flush=True)
    print(form.format("Mean", *map(mean, zip(*rows))))


if __name__ == "__main__":
    main()
