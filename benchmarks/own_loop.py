"""A plain loop under `swin.autocast()` beside `swin train`: Swin-T, batch 16, on the CPU."""

import argparse

from harness import Case, run

SIDES = ["swin train", "own loop, swin.autocast()", "own loop"]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    case = Case("Training, Swin-T, batch 16", "own_loop", SIDES, 4, "swin_t", 16)
    run(case, parser.parse_args().rounds)
