"""The command `swin keys`, which prints the config keys that match some words."""

from __future__ import annotations

import argparse
import textwrap

from swin import api
from swin.cli import output
from swin.utils import console


def run(args: argparse.Namespace) -> int:
    found = api.find_keys(args.words)
    if args.json:
        output.write_json(found)
        return 0
    for name, key in found.items():
        meaning = textwrap.indent(textwrap.fill(key["meaning"], 96), "    ")
        console.write(f"{name}  {key['default']!r}\n{meaning}")
    return 0
