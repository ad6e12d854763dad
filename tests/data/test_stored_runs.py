"""A run that 0.2.0 began finds its data again, unless 0.2.0 misread that data."""

import json

import pytest

from swin.errors import InputError
from tests.data.downloads import read, write
from tests.data.stored_runs import CASES
from tests.support import ROOT

# What 0.2.0 put into a checkpoint for each case, and its first images. Never remake it.
RELEASED = json.loads((ROOT / "tests/fixtures/data_of_0_2_0.json").read_text())


# The key with which today's rules read the table as 0.2.0 did.
KEYS = {
    "a late note": ["DATA.LABEL_COLUMNS", "kind"],
    "a late tag": ["DATA.LABEL_COLUMNS", "a,b"],
    "blanks": ["DATA.BLANK_LABEL", "missing"],
    "a late number": ["DATA.LABEL_COLUMNS", "a"],
    "garbled symbols": ["DATA.ENCODING", "cp1252"],
}
MISREAD = ["vectors", "confidence", "listed tags", "cranes", "repeated keys"]


def identity(tmp_path, case):
    files, kind, keys = CASES[case]
    folder = write(tmp_path, files())
    data = read(folder, *keys, *KEYS.get(case, ()), targets=kind, stored=RELEASED[case])
    return data, [data.identity[key] for key in ("data", "validation")]


@pytest.mark.parametrize("case", [case for case in CASES if case not in MISREAD])
def test_it_reads_its_data_as_it_did(tmp_path, case):
    stored = RELEASED[case]
    data, fingerprints = identity(tmp_path, case)
    assert data.train.classes == stored["classes"]
    assert fingerprints == [stored["run"]["data"], stored["run"]["validation"]]
    assert [data.train.store.names[data.train.row(n)] for n in range(4)] == stored["first"]


@pytest.mark.parametrize("case", MISREAD)
def test_data_that_was_misread_does_not_pass_for_the_same(tmp_path, case):
    stored = RELEASED[case]
    try:
        data, fingerprints = identity(tmp_path, case)
    except InputError:
        return
    before = [stored["run"]["data"], stored["run"]["validation"]]
    assert (data.train.classes, fingerprints) != (stored["classes"], before)
