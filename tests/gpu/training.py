"""The commands on a GPU: parity with the CPU, resuming, queued updates, NCCL and sharding."""

import copy
import dataclasses

import pytest
import torch
import torch.distributed as dist

from swin import build_model, load_config
from swin.engine import eager
from swin.engine.parallel.strategy import Sharded
from swin.run.loop import Trainer
from tests.gpu.device import DEVICE, ON_GPU, needs_gpu
from tests.support import SGD, cli, distance, randomised, relative
from tests.support.layouts import start
from tests.support.queued import SMALL, queue_on_the_cpu, spoil, warnings

PRECISIONS = ["float", "[bfloat16, float]", "[half, float]"]


def small(version):
    """Opts for a model with the published head width, and shifted windows."""
    kind = "swin" if version == 1 else "swinv2"
    size, window, depths, heads = (
        (56, 6 + version, "2,2", "1,2") if ON_GPU else ("[8, 16]", 2, "[2]", "[1]")
    )
    shape = {"EMBED_DIM": 32, "WINDOW_SIZE": window, "DEPTHS": depths, "NUM_HEADS": heads}
    opts = ["MODEL.TYPE", kind, "DATA.IMG_SIZE", size, "DATA.BATCH_SIZE", 4 if ON_GPU else 2]
    for key, value in shape.items():
        opts += [f"MODEL.{kind.upper()}.{key}", value]
    return opts


def check(cfg, *opts):
    """`swin check` holds each unit, the logits and three updates to float32 on the CPU."""
    found = cli("check", "--cfg", cfg, "--device", DEVICE, "--json", "--opts", *opts).json()
    assert found["passed"] and found["device"].lower().startswith(DEVICE), found
    return found


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("drop", ["layer_dropout", "npu_drop_path"])
@pytest.mark.parametrize("precision", PRECISIONS)
def test_parity_with_the_cpu(tiny, version, drop, precision):
    found = check(tiny, *small(version), "PRECISION", precision, "MODEL.DROP.TYPE", drop)
    assert ("fused" in found["kernels"]) == ON_GPU


@pytest.mark.parametrize("precision", ["float", "half"])
def test_parity_with_narrow_heads(tiny, precision):
    check(tiny, "PRECISION", precision)


@pytest.mark.parametrize("version", [1, pytest.param(2, marks=needs_gpu)])
@pytest.mark.parametrize(
    "precision", ["[half, float]", *(pytest.param(p, marks=needs_gpu) for p in PRECISIONS[:2])]
)
def test_parity_in_triton(tiny, version, precision):
    found = check(tiny, *small(version), "PRECISION", precision, "MODEL.KERNELS", "triton")
    assert "Triton" in found["kernels"]


@needs_gpu
@pytest.mark.parametrize("version, kernels", [(1, "auto"), (2, "triton")])
def test_parity_when_compiled(tiny, version, kernels):
    check(tiny, *small(version), "TRAIN.COMPILE", True, "MODEL.KERNELS", kernels)


@needs_gpu
@pytest.mark.parametrize("cfg, kernels", [("swin_t", "triton"), ("swinv2_t", "auto")])
def test_parity_at_full_size(cfg, kernels):
    check(cfg, "MODEL.KERNELS", kernels)


@pytest.mark.parametrize(
    "precision, kernels",
    [
        ("float", "auto"),
        pytest.param("[half, float]", "auto", marks=needs_gpu),
        pytest.param("[bfloat16, float]", "auto", marks=needs_gpu),
        pytest.param("[bfloat16, float]", "triton", marks=needs_gpu),
    ],
)
def test_a_resumed_run_is_the_same_to_the_bit(project, precision, kernels):
    opts = ["MODEL.DEVICE", DEVICE, "PRECISION", precision, "MODEL.KERNELS", kernels]
    opts += ["TRAIN.DETERMINISTIC", True, "TRAIN.EMA_DECAY", 0.9]
    project.train(opts=opts, tag="whole").ok()
    project.train("--max-steps", 3, opts=opts, tag="resumed").ok()
    project.train(opts=opts, tag="resumed").ok()
    project.assert_same_run("whole", "resumed")


@pytest.mark.parametrize("name", ["adamw", "sgd"])  # the one skips by itself; the other is undone
def test_a_queued_update_is_skipped_as_on_the_cpu(project, monkeypatch, name):
    opts = [*SMALL, "TRAIN.OPTIMIZER.NAME", name, "DATA.NUM_WORKERS", 1]
    spoil({1, 4}, monkeypatch.setattr)
    expected = project.train("--max-steps", 8, opts=opts, tag="cpu").ok()
    if not ON_GPU:
        queue_on_the_cpu(can_skip=True, patch=monkeypatch.setattr)
    found = project.train("--max-steps", 8, opts=[*opts, "MODEL.DEVICE", DEVICE]).ok()
    assert warnings(found) == warnings(expected) != []
    assert distance(project.checkpoint()["model"], project.checkpoint("cpu")["model"]) < 1e-3


@needs_gpu
def test_an_ordinary_update_does_not_wait(project, monkeypatch):
    step, watched = Trainer._step, []

    def strict(self, *arguments):
        if self.progress.step in (2, 3, 4):  # the next one is logged
            watched.append(self.progress.step)
            torch.cuda.set_sync_debug_mode("error")
        try:
            step(self, *arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(Trainer, "_step", strict)
    opts = ["MODEL.DEVICE", DEVICE, "DATA.NUM_WORKERS", 1, "DATA.BATCH_SIZE", 4, "PRINT_FREQ", 6]
    project.train("--max-steps", 8, opts=opts).ok()
    assert watched == [2, 3, 4]
    assert project.checkpoint()["config"]["MODEL"]["DROP"]["TYPE"] == "npu_drop_path"


def test_collectives_with_one_rank(project, tmp_path):
    """`swin train` sends nothing with one rank, so the model goes through DDP here by itself."""
    model = randomised(build_model(load_config(project.cfg, small(1)))).to(DEVICE).eval()
    alone, images = copy.deepcopy(model), torch.randn(2, 3, 32, 32, device=DEVICE)
    backend = "cpu:gloo,cuda:nccl" if ON_GPU else "gloo"
    dist.init_process_group(backend, f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        parallel = torch.nn.parallel.DistributedDataParallel(model)
        parallel(images).square().sum().backward()
        on_host = torch.tensor([1.5], dtype=torch.float64)
        dist.all_reduce(on_host)
        project.train("--max-steps", 2, opts=["MODEL.DEVICE", DEVICE]).ok()
    finally:
        dist.destroy_process_group()
    alone(images).square().sum().backward()
    grads = [torch.cat([p.grad.flatten() for p in m.parameters()]) for m in (model, alone)]
    assert relative(*grads) < 1e-4 and on_host.item() == 1.5
    assert len(project.metrics("train")) == 2


def test_a_sharded_step(project, tmp_path, monkeypatch):
    """`--shard` does nothing with one rank, so the strategy is forced here."""

    def sharded(stage, ranks, runtime, device):
        return Sharded(stage, ranks, dataclasses.replace(runtime, shard_size=1, chunk=0), device)

    opts = [*SGD, "MODEL.DEVICE", DEVICE, "PRECISION", "float", "TRAIN.EMA_DECAY", 0.9]
    project.train("--max-steps", 4, opts=opts, tag="whole").ok()
    monkeypatch.setattr(eager, "Strategy", sharded)
    backend = "cpu:gloo,cuda:nccl" if ON_GPU else "gloo"
    dist.init_process_group(backend, f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        for steps in (2, 4):
            project.train("--max-steps", steps, opts=opts).ok()
    finally:
        dist.destroy_process_group()
    assert distance(project.checkpoint()["model"], project.checkpoint("whole")["model"]) < 1e-3


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_sharding_over_two_cards(project):
    opts = [*SGD, "MODEL.DEVICE", DEVICE, "PRECISION", "float"]
    project.train("--max-steps", 4, opts=opts, tag="whole").ok()
    start(project, "2 shards", "--max-steps", 4, opts=opts).wait().ok()
    assert distance(project.checkpoint()["model"], project.checkpoint("whole")["model"]) < 1e-3
