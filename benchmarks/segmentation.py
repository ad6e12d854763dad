"""The step of `segment` beside transformers' UperNet of the same width, on the CPU."""

import argparse

from harness import Case, run

from swin.utils import host

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    sides = ["transformers", "swin", *["transformers, bfloat16"] * host.has_native_bfloat16()]
    case = Case("UperNet on Swin-T, batch 2", "segment", sides, 6, "segment", 2)
    run(case, parser.parse_args().rounds, "transformers")
