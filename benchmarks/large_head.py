"""Swin-T with a million classes and a sampled head, beside the dense head of a thousand.

Each side is a real run: an epoch of updates, an evaluation and a save. It writes 20 GB to TMPDIR.
"""

import argparse

from harness import Case, run

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=3)
    sides = ["1,000 classes", "1,000,000 classes, 8,192 sampled"]
    run(Case("Swin-T, batch 16", "epoch", sides, 6, "swin_t", 16), parser.parse_args().rounds)
