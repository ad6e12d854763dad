"""docs/reference.md is what its generator writes from today's code."""

import subprocess
import sys

from tests.support import ROOT

# A new process has none of the blocks and tasks that other tests register.
PRINT_PAGE = "import runpy; print(runpy.run_path('scripts/write_reference.py')['page'](), end='')"


def test_the_reference_is_current():
    command = [sys.executable, "-X", "utf8", "-c", PRINT_PAGE]
    generated = subprocess.check_output(command, cwd=ROOT, encoding="utf-8")
    stored = (ROOT / "docs/reference.md").read_text(encoding="utf-8")
    assert stored == generated, "Run `python scripts/write_reference.py`."
