"""What tests share: a tiny config, images to learn, and ways to run the real commands."""

import contextlib
import io
import json
import multiprocessing
import os
import socket
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image

from swin.cli import main, run

ROOT = Path(__file__).resolve().parents[1]
STANDINS = ROOT / "tests" / "standins"
COLOURS = {"blue": (40, 60, 200), "green": (40, 190, 60), "red": (210, 50, 40)}

# With drop path, the whole augmentation, mixup and clipping. 48 images make four updates an epoch.
TINY = """
PRINT_FREQ: 1
MODEL:
  NAME: tiny
  DEVICE: cpu
  DROP_PATH_RATE: 0.3
  SWIN: {EMBED_DIM: 8, DEPTHS: [2, 2, 2], NUM_HEADS: [1, 2, 2], WINDOW_SIZE: 4}
DATA: {IMG_SIZE: 32, BATCH_SIZE: 12, NUM_WORKERS: 0}
TRAIN: {EPOCHS: 2, WARMUP_EPOCHS: 0.5, BASE_LR: 5e-3, LR_REFERENCE_BATCH: 0, CLIP_GRAD: 0.5}
"""
V2 = [
    *("MODEL.TYPE", "swinv2", "MODEL.SWINV2.EMBED_DIM", 8, "MODEL.SWINV2.DEPTHS", "2,2,2"),
    *("MODEL.SWINV2.NUM_HEADS", "1,2,2", "MODEL.SWINV2.WINDOW_SIZE", 4),
]
SGD = ["TRAIN.OPTIMIZER.NAME", "sgd", "TRAIN.BASE_LR", 0.1]


def picture(colour, rng, size=(40, 48)):
    pixels = rng.normal(colour, 45, (*size, 3)).clip(0, 255).astype(np.uint8)
    return Image.fromarray(pixels)


def write_classes(folder, count, seed=0, colours=COLOURS):
    """`count` images in all, dealt to the classes in turn."""
    rng, names = np.random.default_rng(seed), list(colours)
    for number in range(count):
        name = names[number % len(names)]
        (folder / name).mkdir(parents=True, exist_ok=True)
        picture(colours[name], rng).save(folder / name / f"{seed}-{number:03}.png")
    return folder


class Result(NamedTuple):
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


def swin(*arguments):
    """The command, in this process."""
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
        return swin(*self.command(*flags, opts=opts, tag=tag))

    def folder(self, tag="default"):
        return self.output / "tiny" / tag

    def checkpoint(self, tag="default", name="last.pth"):
        return torch.load(self.folder(tag) / name, weights_only=True)

    def metrics(self, split, tag="default"):
        """Without what depends on the clock."""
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


def assert_equal(a, b, where=""):
    if isinstance(a, dict):
        assert a.keys() == b.keys(), where
        for key in a:
            assert_equal(a[key], b[key], f"{where}/{key}")
    else:
        assert torch.equal(a, b) if isinstance(a, torch.Tensor) else a == b, where


def relative(found, expected):
    return float((found.detach() - expected.detach()).norm() / expected.detach().norm())


def distance(found, expected):
    """Relative, over a whole state dict."""
    assert found.keys() == expected.keys()
    return relative(
        *(torch.cat([state[key].flatten() for key in expected]) for state in (found, expected))
    )


def randomised(model, seed=0):
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            if parameter.dim() == 1:
                parameter.copy_(0.1 * noise + name.endswith("weight"))
            else:
                parameter.copy_(noise / parameter[0].numel() ** 0.5)
    return model


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.005)


# Each process is forked from one that has made the slow imports, then runs the real entry point.
_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload(
    [
        "tests.support",
        "swin.commands.train",
        "torch._dynamo",
        "timm",
        "torch.distributed.pipelining",
    ]
)


def _process(arguments, environment, logs, prepare):
    os.setsid()
    os.environ.update(environment)
    for descriptor, path in enumerate(logs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), descriptor)
    multiprocessing.set_start_method("fork", force=True)
    if prepare:
        prepare()
    sys.argv = ["swin", *arguments]
    run()


class Job:
    """The command in its own process group; with several ranks, one for each."""

    def __init__(self, *arguments, ranks=1, environment=None, prepare=None):
        self._folder = tempfile.TemporaryDirectory()
        self._logs = [Path(self._folder.name, name) for name in ("out", "err")]
        for path in self._logs:
            path.touch()
        shared = {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(free_port()),
            "WORLD_SIZE": str(ranks),
        }
        self.processes = []
        for rank in map(str, range(ranks)):
            own = {**shared, "RANK": rank, "LOCAL_RANK": rank, **(environment or {})}
            given = ([str(word) for word in arguments], own, self._logs, prepare)
            self.processes.append(_processes.Process(target=_process, args=given))
            self.processes[-1].start()

    @property
    def running(self):
        return any(process.is_alive() for process in self.processes)

    def signal(self, number, ranks=None):
        for rank in range(len(self.processes)) if ranks is None else ranks:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.processes[rank].pid, number)

    def wait(self):
        try:
            wait_until(lambda: not self.running, 240)
        except BaseException:
            self.signal(9)
            raise
        self.codes = [process.exitcode for process in self.processes]
        with self._folder:
            return Result(max(self.codes, key=abs), *(path.read_text() for path in self._logs))
