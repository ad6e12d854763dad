"""`python eval.py` is `swin eval`."""

from swin.cli import run

if __name__ == "__main__":
    run("eval")
