"""What a release offered must import for ever. Add to the list; never take from it."""

import importlib
import inspect
import pkgutil
import re
import subprocess
import sys

import pytest
import torch

import swin
from swin import deprecated
from tests.support import ROOT, V2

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


def ours(cls):
    return [base for base in cls.__mro__ if base.__module__.startswith("swin.")]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_every_old_name_leads_to_something_that_exists():
    for old in deprecated.MODULES:
        assert importlib.import_module(f"swin.{old}").__name__ != f"swin.{old}"
    for where, renames in deprecated.MEMBERS.items():
        holder = pkgutil.resolve_name(f"swin.{where}")
        for old, new in renames.items():
            if inspect.ismodule(holder):
                assert getattr(holder, old) is not None
            else:  # a class, whose instances may be the ones that have the member
                source = "".join(inspect.getsource(base) for base in ours(holder))
                assert hasattr(holder, new) or re.search(rf"\b{new}(:| =)", source), (where, new)
    for where, renames in deprecated.KEYWORDS.items():
        parameters = inspect.signature(pkgutil.resolve_name(f"swin.{where}")).parameters
        assert set(renames.values()) <= set(parameters), where


@pytest.mark.parametrize("opts", [[], V2], ids=["V1", "V2"])
def test_no_wrapper_for_an_old_name_runs_in_a_forward_or_backward_pass(tiny, opts):
    model = swin.build_model(swin.load_config(tiny, opts))
    files = set()
    model(torch.randn(2, 3, 32, 32))  # the first pass may import modules
    sys.setprofile(lambda frame, event, argument: files.add(frame.f_code.co_filename))
    try:
        model(torch.randn(2, 3, 32, 32)).sum().backward()
    finally:
        sys.setprofile(None)
    assert inspect.getfile(type(model)) in files
    assert deprecated.__file__ not in files
