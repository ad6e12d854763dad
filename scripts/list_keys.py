"""Rewrites the table of every key in docs/config.md from the keys' declarations."""

from pathlib import Path

from swin.config.keys import KEYS

HEADER = "| Key | Default | Meaning |\n|---|---|---|\n"

if __name__ == "__main__":
    page = Path(__file__).parents[1] / "docs" / "config.md"
    rows = (f"| `{name}` | `{key.default!r}` | {key.meaning} |\n" for name, key in KEYS.items())
    page.write_text(page.read_text().partition(HEADER)[0] + HEADER + "".join(rows))
