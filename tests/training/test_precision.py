"""Which precision a run on a CPU gets, when it starts and when it resumes."""

import pytest
import torch

import swin
from swin.config import load
from swin.engine.devices.cpu import Cpu
from swin.engine.parallel.ranks import Ranks
from swin.kernels import cpu
from swin.run.resolve.setup import choose_precision
from swin.utils import host
from tests.support import assert_equal
from tests.support.models import needs_kernels
from tests.support.paths import ROOT

ZEN_3, ZEN_4, AMX = {"sse4a"}, {"sse4a", "avx512_bf16"}, {"avx512_bf16", "amx_bf16"}


@pytest.mark.parametrize(
    "features, has_kernels, width, opts, expected",
    [
        (ZEN_3, True, 64, [], "int16"),
        (ZEN_3, True, 48, [], "float"),
        (ZEN_3, False, 96, [], "float"),
        (ZEN_3, True, 96, ["MODEL.KERNELS", "torch"], "float"),
        (ZEN_3, True, 96, ["TRAIN.COMPILE", True], "float"),
        (ZEN_3, True, 96, ["AMP_ENABLE", False], "float"),
        (ZEN_4, True, 64, [], "bfloat16"),
        (ZEN_4, False, 64, [], "float"),
        (ZEN_4, False, 96, [], "bfloat16"),
        (AMX, True, 64, [], "int16"),
        (AMX, True, 96, [], "bfloat16"),
    ],
)
def test_the_default(features, has_kernels, width, opts, expected, monkeypatch):
    monkeypatch.setattr(host, "cpu_features", lambda: features)
    monkeypatch.setattr(cpu, "why_unavailable", lambda: None if has_kernels else "no compiler")
    shape = ["MODEL.SWIN.EMBED_DIM", width, "MODEL.SWIN.NUM_HEADS", [2, 2, 2, 2]]
    cfg = swin.load_config("swin_t", [*shape, *opts])
    assert choose_precision(load(cfg), Cpu(Ranks())).compute == expected


@needs_kernels
def test_a_run_keeps_its_precision_until_it_is_given_another_or_cannot(project):
    def stored():
        return project.checkpoint()["config"]["PRECISION"][0]

    unset = ["PRECISION", []]
    project.train("--max-steps", 1, opts=["PRECISION", "int16"]).ok()
    project.train("--max-steps", 2, opts=unset).ok()
    assert stored() == "int16"
    done = project.train("--max-steps", 3, opts=[*unset, "MODEL.KERNELS", "torch"]).ok()
    assert stored() == "float" and "PRECISION [int16, float] does not suit" in "".join(done[1:])
    project.train("--max-steps", 4, opts=["PRECISION", "int16"]).ok()
    assert stored() == "int16"


@pytest.mark.slow
def test_a_run_of_the_released_fashion_mnist_resumes_as_it_began(tmp_path):
    recipe = ROOT / "benchmarks/small_swin.yaml"
    released = {"PRECISION": "float", "MODEL.NAME": "fashion_mnist"}
    whole = swin.train(recipe, released, output=tmp_path, tag="whole", max_steps=2)
    last = swin.train(recipe, released, output=tmp_path, max_steps=1).last
    stored = torch.load(last, weights_only=True)
    del stored["config"]["TRAIN"]["PROBE"], stored["config"]["MODEL"]["STEM"]
    del stored["run"]["first_version"]
    stored["run"]["swin_version"] = "0.2.0"
    torch.save(stored, last)
    swin.train("fashion_mnist", output=tmp_path, max_steps=2)
    assert_equal(*(torch.load(path, weights_only=True)["model"] for path in (last, whole.last)))
