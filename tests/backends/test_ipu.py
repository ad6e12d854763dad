"""The real commands, through the IPU backend, against the stand-in. Also run on torch 2.0.1."""

import importlib
import pkgutil
import shutil
import sys

import pytest
import torch

import swin as package
from swin.architecture.shape import unit_of
from tests.support import SGD, STANDINS, V2, Job, distance, swin

# Two stages, two replicas and three micro-batches of two: the tiny config's global batch of 12.
PIPELINE = ["IPU.LAYERS_PER_IPU", "3,3", "IPU.NUM_LOCALREPLICA", 2, "DATA.BATCH_SIZE", 2]
IPU = ["MODEL.DEVICE", "ipu", *PIPELINE, "IPU.GRADIENT_ACCUMULATION_STEPS", 3]
LOSSES = ("loss", "lr")


@pytest.fixture
def poptorch(monkeypatch):
    monkeypatch.syspath_prepend(str(STANDINS / "ipu"))
    yield importlib.import_module("poptorch")
    for name in [name for name in sys.modules if name.startswith("poptorch")]:
        del sys.modules[name]


def test_every_module_imports():
    names = [module.name for module in pkgutil.walk_packages(package.__path__, "swin.")]
    assert "swin.parallel.pipeline" in names
    for name in names:
        if name != "swin.__main__":
            importlib.import_module(name)


@pytest.mark.parametrize(
    "opts",
    [
        SGD,
        [*SGD, *V2, "TRAIN.CLIP_GRAD", 0],
        ["TRAIN.OPTIMIZER.EPS", 1e-4, "TRAIN.EMA_DECAY", 0.9, "TRAIN.LAYER_DECAY", 0.7],
        ["TRAIN.OPTIMIZER.NAME", "lamb", "TRAIN.OPTIMIZER.EPS", 1e-4, "TRAIN.CLIP_GRAD", 0],
        [*SGD, "MODEL.FREEZE_STAGES", 1],
    ],
    ids=["sgd", "v2", "adamw", "lamb", "frozen"],
)
def test_training_matches_the_cpu(poptorch, project, opts):
    project.train(opts=opts, tag="cpu").ok()
    project.train(opts=[*opts, *IPU]).ok()
    project.assert_close_runs("default", "cpu", keys=LOSSES)
    training, inference = poptorch.seen_executors
    assert (training.seen_training_flag, inference.seen_training_flag) == (True, False)
    assert training.seen_rates == pytest.approx([r["lr"] for r in project.metrics("train")])


def test_an_unreadable_image_weighs_nothing(poptorch, project, tmp_path):

    project.data = shutil.copytree(project.data, tmp_path / "copy")
    next(project.data.glob("train/red/*")).write_bytes(b"broken")
    project.train(opts=SGD, tag="cpu").ok()
    project.train(opts=[*SGD, *IPU]).ok()
    project.assert_close_runs("default", "cpu", keys=LOSSES)


@pytest.mark.parametrize("stop", [3, 4])
def test_resume_is_exact(poptorch, project, stop):
    opts = [*IPU, "TRAIN.EMA_DECAY", 0.9, "MODEL.DROP_RATE", 0.1]
    project.train(opts=opts, tag="whole").ok()
    project.train("--max-steps", stop, opts=opts).ok()
    project.train(opts=opts).ok()
    project.assert_same_run("default", "whole")


def test_eval_pads_the_last_batch_and_the_checkpoint_opens_anywhere(poptorch, project):
    project.train(opts=IPU).ok()
    command = ["eval", "--checkpoint", project.folder() / "last.pth", "--json"]
    on_ipu, logged = swin(*command, "--device", "ipu").json(), project.metrics("val")[-1]
    elsewhere = Job(*command, "--device", "cpu").wait().json()
    assert on_ipu["images"] == elsewhere["images"] == 101
    assert on_ipu["top1"] == elsewhere["top1"] == logged["top1"]
    assert on_ipu["loss"] == pytest.approx(elsewhere["loss"], rel=1e-5)


def test_units_land_where_the_plan_says(poptorch, project):
    opts = [
        *("MODEL.DEVICE", "ipu", "IPU.LAYERS_PER_IPU", "1,3,2,0", "IPU.MAPPING_FOR_21K", True),
        *("DATA.BATCH_SIZE", 1, "TRAIN.ACCUMULATION_STEPS", 7, "TRAIN.USE_CHECKPOINT", True),
    ]
    project.train("--max-steps", 1, opts=opts).ok()
    plan = swin("plan", "--cfg", project.cfg, "--json", "--opts", *opts).json()
    planned = {unit: stage["device"] for stage in plan["stages"] for unit in stage["units"]}
    (executor,) = poptorch.seen_executors
    seen = {(unit_of(name[len("model.") :]), ipu) for name, ipu in executor.seen_placement.items()}
    assert seen == set(planned.items())
    assert executor.seen_checkpoints == [0, 1, 2]


def test_options_and_half_precision(poptorch, project, tmp_path):
    opts = [
        *("PRECISION", "half,half", "TRAIN.LOSS_SCALING", 64, "TRAIN.OPTIMIZER.RTS", True),
        *("IPU.AMP", 0.3, "IPU.EXECUTABLE_CACHE", tmp_path, "SEED", 5),
    ]
    project.train(opts=[*IPU, *opts]).ok()
    training, inference = poptorch.seen_executors
    options = training.seen_options
    assert (options["replicas"], options["accumulation"], options["seed"]) == (2, 3, 5)
    assert (options["memory"], options["cache"]) == ({"IPU0": 0.3, "IPU1": 0.3}, str(tmp_path))
    assert options["partials"] == torch.half and options["optimizer_location"].seen_sharding
    assert options["stochastic_rounding"] and not inference.seen_options["stochastic_rounding"]
    fixed = training.seen_optimizer.seen_fixed
    assert (fixed["loss_scaling"], fixed["max_grad_norm"]) == (64, 0.5)
    weight = project.checkpoint()["model"]["head.weight"]
    assert weight.dtype == torch.float32 and torch.equal(weight, weight.half().float())
    assert (
        swin("eval", "--checkpoint", project.folder() / "last.pth", "--json").json()["images"]
        == 101
    )


def test_device_iterations_round_stops_up_to_a_call(poptorch, project):
    constant = [*SGD, "TRAIN.WARMUP_EPOCHS", 0, "TRAIN.LR_SCHEDULER.NAME", "step"]
    project.train("--max-steps", 4, opts=[*constant, *IPU, "IPU.DEVICE_ITERATIONS", 3]).ok()
    project.train("--max-steps", 6, opts=constant, tag="cpu").ok()
    assert [record["step"] for record in project.metrics("train")] == [1, 2, 3, 4, 5, 6]
    assert distance(project.checkpoint()["model"], project.checkpoint("cpu")["model"]) < 1e-5


def test_only_weights_cross_to_another_device(poptorch, project):
    project.train("--max-steps", 2, opts=IPU).ok()
    project.train().refused("only the weights carry over", "--resume")
    result = project.train("--resume", project.folder() / "last.pth").ok()
    assert "only the weights carry over" in result.err
    assert int(project.checkpoint()["backend"]["optimizer"]["head.bias"]["step"]) == 6


def test_divergence_never_reaches_a_checkpoint(poptorch, project):
    opts = [*IPU, "TRAIN.BASE_LR", 1e30, "TRAIN.SAVE_STEPS", 1]
    project.train(opts=opts).refused("diverged", code=1)
    assert all(value.isfinite().all() for value in project.checkpoint()["model"].values())


def test_compile_only_needs_no_hardware_or_data(poptorch, project, monkeypatch):
    monkeypatch.setattr(poptorch, "ipuHardwareIsAvailable", lambda num_ipus=1: False)
    swin(
        "train", "--cfg", project.cfg, "--output", project.output, "--compile-only", "--opts", *IPU
    ).ok()
    assert [executor.seen_rates for executor in poptorch.seen_executors] == [[], []]
    assert not project.output.exists()
    project.train(opts=IPU).refused("no IPU", "--device cpu")
    project.train("--compile-only").refused("--compile-only", "cpu")


@pytest.mark.parametrize("precision", ["float,float", "half,half"])
def test_check_and_rehearsal_use_the_device(poptorch, project, precision):
    options = ["--cfg", project.cfg, "--opts", *IPU, "PRECISION", precision]
    assert swin("check", "--json", *options).json()["versions"]["poptorch"] == poptorch.__version__
    assert "on ipu" in swin("train", *options).ok().out
    assert len(poptorch.seen_executors[-1].seen_rates) == 3


def test_without_poptorch(project):
    project.train(opts=IPU).refused("poptorch is not installed", "Poplar SDK", "--device cpu")


def test_the_stand_in_enforces_the_rules(poptorch):
    class Model(torch.nn.Module):
        def __init__(self, extra=None):
            super().__init__()
            self.layer, self.extra = poptorch.BeginBlock(torch.nn.Linear(2, 2), "a", 1), extra

        def forward(self, x):
            if self.extra:
                self.extra(x)
            return poptorch.identity_loss(self.layer(x), "mean")

    x, options = torch.ones(6, 2), poptorch.Options()
    options.Training.gradientAccumulation(3)
    for wrapped, words in [
        (poptorch.trainingModel(Model()), "gradientAccumulation of 3"),
        (poptorch.inferenceModel(Model()), "2 deviceIterations"),
        (poptorch.trainingModel(Model(torch.nonzero), options), "nonzero"),
        (poptorch.trainingModel(Model(lambda x: x.sum().item()), options), "scalar"),
    ]:
        with pytest.raises(poptorch.Error, match=words):
            wrapped(x)
    model = Model()
    optimizer = poptorch.optim.AdamW(model.parameters(), 0.1)
    wrapped, before = poptorch.trainingModel(model, options, optimizer), model.layer.bias.clone()
    optimizer.param_groups[0]["lr"] = 0.5
    wrapped(x)
    assert wrapped.seen_rates == [0.1] and torch.equal(model.layer.bias, before)
    assert not torch.equal(model.state_dict()["layer.bias"], before)
    with pytest.raises(poptorch.Error, match="compiled for"):
        wrapped(x[:3])
