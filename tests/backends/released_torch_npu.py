"""Our NPU backend on the released torch-npu, with no hardware: real calls, but no numbers.

It needs an environment of its own, so pytest collects it only by name; see check_release.sh.
"""

import os
import subprocess
import sys
from unittest import mock

import pytest

from swin.config import load
from swin.run.backends import build_backend
from swin.run.build import build_objective
from swin.run.resolve.setup import resolve_setup
from tests.standins import empty_cann
from tests.support import ROOT, free_port


@pytest.fixture(scope="module")
def cann(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cann")
    empty_cann.build(folder)
    return folder


def python(*arguments, **environment):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(
        command, env={**os.environ, **environment}, cwd=ROOT, capture_output=True, text=True
    )


@pytest.mark.parametrize(
    "chip, precision, expected",
    [
        ("Ascend910B1", "", "[bfloat16, float] fused=True"),
        ("Ascend910A", "float", "[float, float] fused=None"),
    ],
)
def test_one_step(cann, tiny, chip, precision, expected):
    module = "tests.backends.released_torch_npu"
    done = python("-m", module, tiny, precision, LD_LIBRARY_PATH=str(cann), EMPTY_CANN_CHIP=chip)
    assert f"npu:0 {expected} APPLIED" in done.stdout, done.stdout + done.stderr


def test_bfloat16_is_refused_on_a_910a(cann, project):
    command = project.command("--device", "npu", opts=["PRECISION", "bfloat16"])
    done = python("-m", "swin", *command, LD_LIBRARY_PATH=str(cann), EMPTY_CANN_CHIP="Ascend910A")
    assert done.returncode == 2 and "no bfloat16" in done.stderr, done.stderr


def test_without_cann(project, tiny, monkeypatch):
    monkeypatch.delenv("TORCH_DEVICE_BACKEND_AUTOLOAD", raising=False)
    assert python("-c", "import torch").returncode == 1
    done = python("-m", "swin", *project.command("--device", "npu"))
    assert done.returncode == 2 and "CANN" in done.stderr and "--device cpu" in done.stderr
    plain = [
        "AUG.CROP_SCALE",
        "1,1",
        "AUG.AUTO_AUGMENT",
        "none",
        "AUG.COLOR_JITTER",
        0,
        "AUG.REPROB",
        0,
    ]
    done = python("-m", "swin", "train", "--cfg", tiny, "--device", "cpu", "--opts", *plain)
    assert done.returncode == 0 and "update 3/3" in done.stdout, done.stderr


def one_step(config, precision):
    import torch
    import torch.distributed as dist
    from torch._subclasses import FakeTensor, FakeTensorMode

    import swin
    from swin.data.batch import Batch
    from swin.engine.devices import open_device
    from swin.engine.parallel.ranks import Ranks

    opts = ["MODEL.DEVICE", "npu", "PRECISION", precision, "DATA.PIN_MEMORY", False]
    cfg = swin.load_config(config, opts)
    device = open_device("npu", Ranks())
    dist.init_process_group(
        device.collectives, f"tcp://127.0.0.1:{free_port()}", rank=0, world_size=1
    )
    assert "torch_npu" in device.versions()
    assert ("float16" in device.describe()) == (os.environ["EMPTY_CANN_CHIP"] == "Ascend910A")

    def flags():
        return torch.npu.conv.allow_hf32, torch.npu.are_compatible_impl_enabled()

    assert flags() == (True, False)
    with device.configured():
        assert flags() == (False, True)
    assert flags() == (True, False)
    scaler = device.scaler(256.0)  # fake tensors cannot take it through a step
    assert scaler.get_scale() == 256 and "dynamic" in scaler.state_dict()
    model = swin.build_model(cfg)
    setup = resolve_setup(load(cfg), device, Ranks())
    # The model's code is compared with its substitutes once, which needs real tensors.
    model.check_sections([])
    model(torch.zeros(1, 3, 32, 32))

    def fake_tensors(module, place):
        """`Module.to` cannot swap real tensors for fake ones."""
        for part in module.modules():
            for tensors in (part._parameters, part._buffers):
                for name, old in tensors.items():
                    if old is not None:
                        new = torch.empty(old.shape, dtype=old.dtype, device=place)
                        tensors[name] = torch.nn.Parameter(new) if old.requires_grad else new
        return module

    with FakeTensorMode(allow_non_fake_inputs=True), mock.patch.object(
        torch.nn.Module, "to", fake_tensors
    ):
        # Fake tensors hold no values, so the few that the host reads are made up.
        with mock.patch.object(FakeTensor, "tolist", lambda self: [1.0] * len(self)):
            with mock.patch.object(FakeTensor, "item", lambda self: 1.0):
                backend = build_backend(setup, model, build_objective(setup.cfg))
                (update,) = backend.step(Batch.blank(12, (3, 32, 32), 12), 1e-3)
    fused = backend._optimizer.torch.defaults["fused"]
    state = backend._optimizer.torch.state[model.head.weight]
    print(state["exp_avg"].device, setup.precision, f"fused={fused}", update.outcome.name)


if __name__ == "__main__":
    one_step(*sys.argv[1:])
