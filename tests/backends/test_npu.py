"""The real commands, through the NPU backend, on the simulated device."""

import functools
import json
import os
import subprocess
import sys

import pytest
import torch

from tests.support import ROOT, SGD, V2
from tests.support.npu import FLOAT, SMALL, install, on_npu


@pytest.mark.slow
@pytest.mark.parametrize("opts", [SGD, [*V2, "TRAIN.OPTIMIZER.EPS", 1e-4]], ids=["sgd", "v2 adamw"])
def test_training_resume_and_eval_match_the_cpu(project, opts):
    opts = [*opts, *FLOAT, "TRAIN.EMA_DECAY", 0.9]
    project.train(opts=opts, tag="cpu").ok()
    assert (
        "npu:0 (Ascend910B)"
        in on_npu(*project.command(*SMALL, "--max-steps", 3, opts=opts)).ok().out
    )
    on_npu(*project.command(*SMALL, opts=opts)).ok()
    project.assert_close_runs("default", "cpu")
    scores = on_npu("eval", "--checkpoint", project.folder() / "last.pth", "--json").json()
    assert (scores["images"], scores["top1"]) == (101, project.metrics("val", "cpu")[-1]["top1"])


@pytest.mark.slow
@pytest.mark.parametrize("chip, precision", [("910A", "half"), ("910B", "bfloat16")])
def test_each_chip_gets_its_precision(project, reference, chip, precision):
    opts = ["TRAIN.LOSS_SCALING", 256]
    reference("--max-steps", 3, tag="cpu")
    for steps in (2, 3):
        on_npu(*project.command(*SMALL, "--max-steps", steps, opts=opts), SIMULATED_CHIP=chip).ok()
    project.assert_close_runs("default", "cpu", tolerance=0.05)
    checkpoint = project.checkpoint()
    assert checkpoint["config"]["PRECISION"] == [precision, "float"]
    assert checkpoint["backend"]["scaler"] == (
        {"scale": 256, "dynamic": True} if chip == "910A" else {}
    )


def test_bfloat16_is_refused_on_a_910a(project):
    result = on_npu(*project.command(*SMALL, opts=["PRECISION", "bf16"]), SIMULATED_CHIP="910A")
    result.refused("Ascend910A", "no bfloat16", "[half, float]")


def forget(name):
    from swin.engine.eager import EagerBackend

    install()
    if name == "transfer":
        EagerBackend._to_device = lambda self, tensor: tensor
    else:
        import torch_npu

        torch.Tensor.record_stream = lambda tensor, stream: torch_npu


@pytest.mark.parametrize("name, words", [("transfer", "same device"), ("record", "record_stream")])
def test_the_simulation_notices_what_is_forgotten(project, name, words):
    result = on_npu(*project.command(*SMALL), prepare=functools.partial(forget, name))
    assert result.code == 1 and words in result.err


@pytest.mark.parametrize(
    "fault, unit",
    [
        ("", None),
        ("gelu", "layers.0.blocks.0.mlp"),
        ("_softmax_backward_data", "layers.0.blocks.0.attn"),
    ],
)
@pytest.mark.slow
def test_check_names_the_unit_of_a_faulty_operator(tiny, fault, unit):
    command = ["check", "--cfg", tiny, "--device", "npu", "--json", "--opts", *FLOAT]
    result = on_npu(*command, SIMULATED_FAULT=fault)
    assert json.loads(result.out)["first_failure"] == unit
    result.refused(unit, code=1) if unit else result.ok()


@pytest.mark.slow
@pytest.mark.parametrize(
    "environment, caveat",
    [
        ({"SIMULATED_CHIP": "910A"}, "float32 multiplied in float16"),
        ({"TORCH_NPU_USE_COMPATIBLE_IMPL": "0"}, "tanh GELU"),
    ],
)
def test_check_allows_for_what_cannot_be_turned_off(tiny, environment, caveat):
    command = ["check", "--cfg", tiny, "--device", "npu", "--json", "--opts", *FLOAT]
    healthy = on_npu(*command, **environment).json()
    assert caveat in healthy["device"]
    assert max(row["backward"] or 0 for row in healthy["units"]) > 1e-4
    on_npu(*command, **environment, SIMULATED_FAULT="gelu").refused("blocks.0.mlp", code=1)


def test_without_torch_npu(project):
    project.train("--device", "npu").refused("torch-npu is not installed", "--device cpu")


@pytest.mark.slow
def test_torch_npu_without_cann_leaves_the_cpu_working(project, tmp_path):
    """As installed, torch-npu has an entry point through which `import torch` loads it."""
    (tmp_path / "torch_npu.py").write_text("raise ImportError('libhccl.so: cannot open')")
    record = tmp_path / "torch_npu-1.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Name: torch_npu\nVersion: 1\n")
    (record / "entry_points.txt").write_text("[torch.backends]\ntorch_npu = torch_npu:_autoload\n")
    environment = {**os.environ, "PYTHONPATH": str(tmp_path)}
    environment.pop("TORCH_DEVICE_BACKEND_AUTOLOAD", None)

    def run(*arguments):
        command = [sys.executable, *arguments]
        return subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)

    assert run("-c", "import torch").returncode == 1
    refused = run("train.py", *project.command("--device", "npu")[1:])
    assert refused.returncode == 2 and "libhccl.so" in refused.stderr and "CANN" in refused.stderr
    assert (
        run("train.py", *project.command("--device", "cpu", "--max-steps", 1)[1:]).returncode == 0
    )


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_without_cuda(project):
    project.train("--device", "cuda").refused("cuda", "--device cpu")
