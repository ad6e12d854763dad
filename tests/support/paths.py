"""Where the checkout and the stand-ins for vendors' packages are."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
STANDINS = ROOT / "tests" / "standins"
