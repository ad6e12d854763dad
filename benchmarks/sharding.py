"""Measures each CPU rank's peak memory in `swin train`, as a plain replica and sharded.

    python benchmarks/sharding.py                              # Swin-L; needs 13 GB
    python benchmarks/sharding.py --cfg swinv2_h --replicas 1 --shards 0

A run makes two updates of one image on each rank in float32, evaluates, and saves. A replica's
memory does not depend on how many there are, so two stand for any number.
"""

from __future__ import annotations

import argparse
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path


def train(cfg: str, shard_size: str, output: str) -> None:
    """Train as one rank, and write its peak resident megabytes."""
    import swin

    opts = {
        "MODEL": {"DEVICE": "cpu", "NUM_CLASSES": 1000},
        "PRECISION": "float",
        "DATA": {"DATASET": "synthetic", "BATCH_SIZE": 1, "NUM_WORKERS": 0},
        "DATA.SYNTHETIC_IMAGES": 2 * int(os.environ["WORLD_SIZE"]),
        "TRAIN": {"EPOCHS": 1, "ACCUMULATION_STEPS": 1, "SHARD_SIZE": shard_size},
        "TRAIN.KEEP_CHECKPOINTS": 0,
        "PRINT_FREQ": 1,
    }
    swin.train(cfg, opts, output=output)
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 // 10**6
    Path(output, f"peak-{os.environ['RANK']}").write_text(str(megabytes))


def peaks(cfg: str, ranks: int, shard_size: str) -> list[int]:
    with tempfile.TemporaryDirectory() as output:
        launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", str(ranks)]
        launcher += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
        launcher += ["--local-addr", "127.0.0.1"]
        subprocess.run([*launcher, __file__, cfg, shard_size, output], check=True)
        return [int(Path(output, f"peak-{rank}").read_text()) for rank in range(ranks)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cfg", default="swin_l")
    parser.add_argument("--replicas", type=int, default=2, help="ranks of the plain run")
    parser.add_argument("--shards", type=int, default=4, help="ranks of the sharded run; 0: none")
    args = parser.parse_args()
    plain = peaks(args.cfg, args.replicas, "0")
    print(f"{args.cfg}, peak MB of each replica: {plain}", flush=True)
    if args.shards:
        sharded = peaks(args.cfg, args.shards, "all")
        print(f"{args.cfg}, peak MB of each sharded rank: {sharded}")
        print(f"The ranks that do not save need {max(sharded[1:]) / min(plain):.2f}x a replica's.")


if __name__ == "__main__":
    if "RANK" in os.environ:
        train(*sys.argv[1:])
    else:
        main()
