"""How `triton` is chosen and refused, and a sample of tests/gpu/attention.py in the interpreter."""

import json
import os
import subprocess
import sys

import pytest
import torch

from swin import InputError, kernels
from swin.model import SwinTransformer
from swin.model.architecture import Architecture
from swin.utils import compat
from tests.support import ROOT, randomised, relative

needs_triton = pytest.mark.skipif(not compat.has_triton(), reason="needs Triton")
ARCH = Architecture(1, (8, 16), 2, embed_dim=8, depths=(2,), num_heads=(1,), window_size=4)
IMAGES = torch.randn(2, 3, 8, 16, generator=torch.Generator().manual_seed(0))


@pytest.mark.slow
@needs_triton
def test_the_kernels_in_the_interpreter():
    """In another process, as Triton reads the variable when it is imported."""
    environment = {**os.environ, "TRITON_INTERPRET": "1", "SWIN_TEST_DEVICE": "cpu"}
    sample = "(each_precision and (7- or 12-torch.float16)) or padded-8-2 or second or refused"
    command = [sys.executable, "-m", "pytest", "-q", "tests/gpu/attention.py", "-k", sample]
    done = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0 and "6 passed" in done.stdout, done.stdout + done.stderr


@needs_triton
def test_the_cpu_refuses_it(project):
    project.train(opts=["MODEL.KERNELS", "triton"]).refused("MODEL.KERNELS", "CUDA", "cpu", "auto")
    assert not project.folder().exists()
    model = SwinTransformer(ARCH, kernels="triton")
    for module in (model, torch.compile(model, backend="eager", fullgraph=True)):
        with pytest.raises(InputError, match="needs a CUDA device"):
            module(IMAGES)


def test_the_ipu_refuses_it(project):
    project.train("--device", "ipu", opts=["MODEL.KERNELS", "triton"]).refused("KERNELS", "ipu")


@pytest.mark.parametrize(
    "name, value, words",
    [("has_triton", lambda: False, "not installed"), ("TRITON_OPERATORS", False, "torch 2.7")],
)
def test_it_is_refused_without_its_software(name, value, words, monkeypatch):
    monkeypatch.setattr(compat, name, value)
    with pytest.raises(InputError, match=words):
        kernels.describe("triton", torch.device("cuda"))
    with pytest.raises(InputError, match=words):
        SwinTransformer(ARCH, kernels="triton")(IMAGES)


@pytest.mark.filterwarnings("ignore")
def test_export_tracing_and_transforms_get_plain_torch():
    model, plain = (
        randomised(SwinTransformer(ARCH, kernels=k)).eval() for k in ("triton", "plain")
    )
    captured = [
        torch.export.export(model, (IMAGES * 0,), strict=False).module(),
        torch.export.export(model, (IMAGES * 0,), strict=True).module(),
        torch.jit.trace(model, IMAGES * 0, check_trace=False),
        torch.func.vmap(lambda image: model(image[None])[0]),
        torch.compile(torch.func.vmap(lambda image: model(image[None])[0]), backend="eager"),
    ]
    assert all(relative(module(IMAGES), plain(IMAGES)) < 1e-5 for module in captured)


def check_gpu(*arguments):
    environment = {**os.environ, "PYTHON": sys.executable, "CUDA_VISIBLE_DEVICES": ""}
    command = [ROOT / "scripts/check_gpu.sh", *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def test_the_gpu_check_says_that_there_is_no_gpu(tmp_path):
    done = check_gpu("--out", tmp_path / "out")
    assert done.returncode == 2 and "no GPU" in done.stderr and "--cpu" in done.stderr
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
@needs_triton
def test_the_gpu_check_lists_every_step_that_failed(tmp_path):
    done = check_gpu("--cpu", "--minutes", "0.003", "--out", tmp_path)
    found = json.loads((tmp_path / "gpu.json").read_text())
    assert done.returncode == 1 and not found["passed"]
    assert len(found["failures"]) == len(found["steps"]) > 5
    assert all("out of time" in line and line in done.stdout for line in found["failures"])
