import contextlib
import os
import shutil
import subprocess
import sys

import psutil
import pytest

from tests.support import ROOT
from tests.support.jobs import restore_sighup


@pytest.fixture
def launch(tmp_path):
    """A function that starts a script from another folder, in a checkout whose path has a space."""
    checkout, started = tmp_path / "my checkout", []
    shutil.copytree(ROOT / "scripts", checkout / "scripts")
    for name in ("train.py", "eval.py"):
        shutil.copy(ROOT / name, checkout)

    def start(script, *arguments, **environment):
        environment = {
            **os.environ,
            "PYTHON": sys.executable,
            "PYTHONPATH": str(ROOT),
            **environment,
        }
        command = [checkout / "scripts" / f"{script}.sh", *map(str, arguments)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        process = subprocess.Popen(
            command, cwd=tmp_path, env=environment, preexec_fn=restore_sighup, **pipes
        )
        started.append(process)
        return process

    yield start
    for process in started:
        with contextlib.suppress(psutil.NoSuchProcess):
            for child in psutil.Process(process.pid).children(recursive=True):
                child.kill()
        process.kill()
