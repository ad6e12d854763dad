"""Runs the real commands in this process, and reads what they wrote."""

import contextlib
import io
import json
from typing import NamedTuple

import numpy as np
import torch

from swin.cli import main
from tests.support.tensors import assert_equal, distance


class Result(NamedTuple):
    """The exit code, standard output and standard error of a command."""

    code: int
    out: str
    err: str

    def ok(self):
        assert self.code == 0, self.out + self.err
        return self

    def json(self):
        return json.loads(self.ok().out)

    def refused(self, *words, code=2):
        assert self.code == code, self.out + self.err
        assert "Traceback" not in self.err and self.err.count("error: ") == 1, self.err
        for word in words:
            assert str(word) in self.err, self.err
        return self


def cli(*arguments):
    """Run the `swin` command in this process."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        code = main([str(argument) for argument in arguments])
    return Result(code, out.getvalue(), err.getvalue())


class Project:
    """A config, data and an output folder."""

    def __init__(self, cfg, data, output):
        self.cfg, self.data, self.output = cfg, data, output

    def command(self, *flags, opts=(), tag="default"):
        words = ["train", "--cfg", self.cfg, "--data-path", self.data, "--output", self.output]
        return [
            str(w) for w in (*words, "--tag", tag, *flags, *(["--opts", *opts] if opts else []))
        ]

    def train(self, *flags, opts=(), tag="default"):
        return cli(*self.command(*flags, opts=opts, tag=tag))

    def folder(self, tag="default"):
        return self.output / "tiny" / tag

    def checkpoint(self, tag="default", name="last.pth"):
        return torch.load(self.folder(tag) / name, weights_only=True)

    def metrics(self, split, tag="default"):
        """Return the split's records, without the values that depend on the clock."""
        path = self.folder(tag) / "metrics.jsonl"
        lines = path.read_text().splitlines(keepends=True) if path.exists() else []
        records = [json.loads(line) for line in lines if line.endswith("\n")]
        return [
            {
                key: value
                for key, value in record.items()
                if key not in ("images_per_s", "data_wait")
            }
            for record in records
            if record["split"] == split
        ]

    def assert_same_run(self, one, other):
        for name in ("last.pth", "best.pth"):
            a, b = self.checkpoint(one, name), self.checkpoint(other, name)
            assert a["progress"] == b["progress"]
            assert_equal(a["model"], b["model"])
            assert_equal(a["backend"], b["backend"])
        for split in ("train", "val"):
            assert self.metrics(split, one) == self.metrics(split, other)

    def assert_close_runs(self, one, other, tolerance=1e-5, keys=("loss", "grad_norm", "lr")):
        assert distance(self.checkpoint(one)["model"], self.checkpoint(other)["model"]) < tolerance
        a, b = self.metrics("train", one), self.metrics("train", other)
        assert len(a) == len(b) > 0
        for key in keys:
            np.testing.assert_allclose([r[key] for r in a], [r[key] for r in b], rtol=tolerance)
        a, b = self.metrics("val", one), self.metrics("val", other)
        assert [(r["images"], r["top1"]) for r in a] == [(r["images"], r["top1"]) for r in b]
