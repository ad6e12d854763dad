"""The command `swin check`, which prints its table."""

from __future__ import annotations

import argparse
import logging

from swin import api
from swin.cli import output
from swin.errors import RunError

log = logging.getLogger(__name__)


def run(args: argparse.Namespace) -> int:
    result = api.check(args.cfg, args.opts)
    if args.json:
        output.write_json(result)
    rows = []
    for unit in result["units"]:
        errors = [unit[key] for key in ("forward", "backward", "tolerance")]
        shown = ["" if error is None else f"{error:.1e}" for error in errors]
        rows.append([unit["unit"], *shown, "ok" if unit["passed"] else "FAILS"])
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
