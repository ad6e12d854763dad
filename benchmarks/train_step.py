"""Our real training step beside timm's: Swin-T, 224 px, batch 16, drop 0.2, float32."""

import argparse

from harness import Case, run

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    run(
        Case("Training, Swin-T, batch 16", "train", ["timm", "swin"], 4, "swin_t", 16),
        parser.parse_args().rounds,
    )
