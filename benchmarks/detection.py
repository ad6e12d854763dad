"""The step of `detect` beside torchvision's FCOS of the same size on timm's Swin-T, on the CPU."""

import argparse

from harness import Case, run

from swin.utils import host

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    sides = ["timm", "swin", *["timm, bfloat16"] * host.has_native_bfloat16()]
    run(
        Case("FCOS on Swin-T, batch 2", "detect", sides, 4, "detect", 2), parser.parse_args().rounds
    )
