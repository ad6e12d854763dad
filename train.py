"""`python train.py` is `swin train`."""

from swin.cli import run

if __name__ == "__main__":
    run("train")
