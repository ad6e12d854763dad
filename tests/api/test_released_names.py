"""What 0.1.0 offered must import for ever. Add to the list; never take from it."""

import pkgutil
import subprocess
import sys

import pytest

from swin import deprecated
from tests.support import ROOT

PROGRAM = """
import sys, warnings
for line in open("tests/fixtures/released_names.txt"):
    module, *names = line.split()
    exec(f"from {module} import {', '.join(names)}" if names else f"import {module}")

warnings.simplefilter("always")
from swin.config import amended
model = SwinTransformer(Architecture(depths=(1,), num_heads=(1,)), path="plain")
batch = Batch.blank(rows=2, shape=(1, 1, 1))
print(model.path, batch.share.tolist(), Share(copy=1, copies=2).copies, Ranks(0, count=3).count)
"""


def test_every_released_name_imports_and_warns_its_user():
    command = [sys.executable, "-c", PROGRAM]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.stdout == "plain [1.0, 1.0] 2 3\n", done.stderr
    for words in ("swin.spec is now", "amended is now", "argument path of", "Batch.share is now"):
        assert any(
            words in line and line.startswith("<string>") for line in done.stderr.splitlines()
        )


@pytest.mark.parametrize("where", [*deprecated.MEMBERS, *deprecated.KEYWORDS])
def test_the_table_names_what_exists(where):
    assert pkgutil.resolve_name(f"swin.{where}") is not None
