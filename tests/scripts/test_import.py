"""A user's block, from the shell alone."""

import json
import subprocess
import sys

import pytest

from tests.support import cli, ended

BLOCK = """
import swin
from swin.model import Block


class Gated(Block):
    pass


swin.register_block("gated", Gated)
"""


@pytest.mark.slow
def test_a_registered_block_trains_on_two_ranks_and_is_scored_and_exported(
    launch, project, tmp_path
):
    (tmp_path / "blocks.py").write_text(BLOCK)
    flags = ["--import", tmp_path / "blocks.py", "--batch-size", 6]
    code, out, err = ended(
        launch("train_node", 2, *project.command(*flags, opts=["MODEL.TYPE", "gated"])[1:])
    )
    assert code == 0 and "--import" in out + err, err
    last = project.folder() / "last.pth"
    cli("eval", "--checkpoint", last).refused("'gated'", "--import")

    def swin(*words):
        command = [sys.executable, "-m", "swin", *words, "--checkpoint", last, "--import", "blocks"]
        return subprocess.check_output(command, cwd=tmp_path)

    assert json.loads(swin("eval", "--json"))["top1"] == project.metrics("val")[-1]["top1"]
    swin("export", "--format", "onnx", "--out", "gated.onnx")
    assert (tmp_path / "gated.onnx").exists()


def test_an_import_that_is_missing_or_hidden_is_refused(tmp_path):
    cli("keys", "--import", tmp_path / "absent.py").refused("--import", "absent.py")
    cli("keys", "--import", "no.such.module").refused("--import", "no.such.module")
    (tmp_path / "json.py").write_text("")
    cli("keys", "--import", tmp_path / "json.py").refused("another module")
