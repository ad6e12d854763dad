"""A run that 0.2.0 began keeps the classes, targets and order that it had."""

import json

import pytest

from tests.data.downloads import read, write
from tests.data.stored_runs import CASES
from tests.support import ROOT

# What 0.2.0 put into a checkpoint for each case, and its first images. Never remake it.
RELEASED = json.loads((ROOT / "tests/fixtures/data_of_0_2_0.json").read_text())


@pytest.mark.parametrize("case", CASES)
def test_it_reads_its_data_as_it_did(tmp_path, case):
    if case == "cranes":
        pytest.importorskip("pyarrow")
    files, kind, keys = CASES[case]
    stored = RELEASED[case]
    data = read(write(tmp_path, files()), *keys, targets=kind, stored=stored)
    assert data.train.classes == stored["classes"]
    assert {key: data.identity[key] for key in stored["run"]} == stored["run"]
    assert [data.train.store.names[data.train.row(n)] for n in range(4)] == stored["first"]
