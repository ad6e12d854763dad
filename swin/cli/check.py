"""`swin check`"""

from __future__ import annotations

import argparse
import logging

from swin.cli import output
from swin.commands.check import run_check
from swin.config import load_config
from swin.errors import RunError

log = logging.getLogger(__name__)


def run(args: argparse.Namespace) -> int:
    result = run_check(load_config(args.cfg, args.opts))
    if args.json:
        output.write_json(result)
    rows = [
        [
            row["unit"],
            *(
                "" if row[key] is None else f"{row[key]:.1e}"
                for key in ("forward", "backward", "tolerance")
            ),
            "ok" if row["passed"] else "FAILS",
        ]
        for row in result["units"]
    ]
    log.info(
        f"{result['device']} in [{', '.join(result['precision'])}] ({result['kernels']}) "
        "against the plain path in float32 on the CPU. Errors are relative.\n\n"
        + output.table(["unit", "forward", "backward", "tolerance", ""], rows, text_columns=[0, 4])
        + "\n\n"
        + ", ".join(f"{name} {version}" for name, version in result["versions"].items())
    )
    if not result["passed"]:
        raise RunError(
            f"The first unit that fails is {result['first_failure']}. "
            "Put the table and the versions in a bug report."
        )
    log.info("Every error is within its tolerance.")
    return 0
