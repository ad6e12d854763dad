"""One recipe in each precision of this CPU, over several seeds: the last weights' top-1."""

from __future__ import annotations

import argparse
import logging
import tempfile
from statistics import mean

import swin
from swin.utils import host


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cfg")
    parser.add_argument("data")
    parser.add_argument("--seeds", type=int, default=3)
    native = ["float", "int16", *["bfloat16"] * host.has_native_bfloat16()]
    parser.add_argument("--precisions", nargs="+", default=native)
    parser.add_argument("--opts", nargs="+", default=[], metavar="KEY VALUE")
    args = parser.parse_args()
    logging.getLogger("swin").setLevel("WARNING")
    print("| | Top-1 | Each seed |\n|---|--:|---|")
    for precision in args.precisions:
        scores = []
        for seed in range(args.seeds):
            with tempfile.TemporaryDirectory() as output:
                opts = [*args.opts, "PRECISION", precision, "SEED", seed]
                run = swin.train(args.cfg, opts, data=args.data, output=output)
                scores.append(run.metrics[-1]["top1"])
        each = ", ".join(f"{score:.2f}" for score in scores)
        print(f"| {precision} | {mean(scores):.2f} | {each} |", flush=True)


if __name__ == "__main__":
    main()
