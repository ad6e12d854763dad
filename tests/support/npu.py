"""Runs the real commands on the simulated NPU."""

import sys

from tests.support.jobs import Job
from tests.support.paths import STANDINS

FLOAT = ["PRECISION", "float"]
SMALL = ["--device", "npu", "--batch-size", 6, "--accumulation-steps", 2]


def install():
    sys.path.insert(0, str(STANDINS / "npu"))


def on_npu(*arguments, prepare=install, **environment):
    return Job(*arguments, environment=environment, prepare=prepare).wait()
