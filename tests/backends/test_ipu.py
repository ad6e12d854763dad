"""The real commands, through the IPU backend, against the stand-in. Also run on torch 2.0.1."""

import importlib
import pkgutil
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import swin
from swin.config import load
from swin.engine.devices.base import CAPABILITIES, FLOAT
from swin.model.architecture import unit_of
from swin.model.blocks.v2 import CosineAttention
from swin.objectives.multilabel import Multilabel
from swin.objectives.parts import Task
from swin.run.backends import ipu_settings
from swin.run.build import build_objective
from swin.run.dry_run import compile_for_ipu
from tests import support
from tests.support import V2, Job, changed, cli, distance, slow
from tests.support.ipu import IPU

SGD = [*support.SGD, "TRAIN.CLIP_GRAD", 0]
LAMB = ["TRAIN.OPTIMIZER.NAME", "lamb", "TRAIN.OPTIMIZER.EPS", 1e-4, "TRAIN.CLIP_GRAD", 0]
LOSSES = ("loss", "lr")


def test_every_module_imports():
    names = [module.name for module in pkgutil.walk_packages(swin.__path__, "swin.")]
    assert "swin.engine.parallel.pipeline" in names
    for name in names:
        if name != "swin.__main__":
            importlib.import_module(name)


@pytest.mark.parametrize(
    "opts",
    [
        SGD,
        [*SGD, *V2],
        slow(changed(V2, {"MODEL.SWINV2.WINDOW_SIZE": 3, "TRAIN.OPTIMIZER.EPS": 1e-4})),
        slow(["TRAIN.OPTIMIZER.EPS", 1e-4, "TRAIN.EMA_DECAY", 0.9, "TRAIN.LAYER_DECAY", 0.7]),
        slow(LAMB),
        slow([*SGD, "MODEL.FREEZE_STAGES", 1]),
    ],
    ids=["sgd", "v2", "v2 with padded windows", "adamw", "lamb", "frozen"],
)
def test_training_matches_the_cpu(poptorch, project, opts):
    project.train(opts=opts, tag="cpu").ok()
    project.train(opts=[*opts, *IPU]).ok()
    project.assert_close_runs("default", "cpu", keys=LOSSES)
    training, inference = poptorch.seen_executors
    assert (training.seen_training_flag, inference.seen_training_flag) == (True, False)
    assert training.seen_rates == pytest.approx([r["lr"] for r in project.metrics("train")])
    assert training.seen_warnings == inference.seen_warnings == []


def test_v2_compiles_with_three_blocks_of_one_stage_on_an_ipu(poptorch, project, monkeypatch):
    opts = changed([*V2, *IPU], {"MODEL.SWINV2.DEPTHS": "1,1,4"})
    project.train("--compile-only", opts=opts).ok()
    monkeypatch.setattr(CosineAttention, "unit_length", lambda _, x, padded: F.normalize(x, dim=-1))
    with pytest.raises(poptorch.Error, match="groupGatherNodes"):
        compile_for_ipu(load(project.cfg, opts))


def test_the_multilabel_loss_stays_finite_at_extreme_logits(poptorch):
    logits, values = torch.tensor([[-110.0, 110, -110, 110]]), torch.tensor([[0.0, 0, 1, 1]])
    objective = Multilabel(Task(list("abcd"), label_smoothing=0))
    with poptorch.tracing.reset(objective):
        lowered = F.logsigmoid(logits)
        losses = objective.elementwise_loss(logits, values)
    assert lowered.isinf().any()
    expected = F.binary_cross_entropy_with_logits(logits, values, reduction="none")
    torch.testing.assert_close(losses, expected)


def test_sgd_with_clipping_is_refused_as_it_would_make_another_update(
    poptorch, project, monkeypatch
):
    project.train(opts=[*support.SGD, *IPU]).refused("TRAIN.CLIP_GRAD", "sgd", "use 0", "adamw")
    monkeypatch.setitem(CAPABILITIES, "ipu", CAPABILITIES["ipu"]._replace(cannot_clip=()))
    project.train("--max-steps", 3, opts=[*support.SGD, *IPU]).ok()
    project.train("--max-steps", 3, opts=support.SGD, tag="cpu").ok()
    assert distance(project.checkpoint()["model"], project.checkpoint("cpu")["model"]) > 1e-3


@pytest.mark.slow
def test_an_unreadable_image_weighs_nothing(poptorch, project, tmp_path):
    project.data = shutil.copytree(project.data, tmp_path / "copy")
    next(project.data.glob("train/red/*")).write_bytes(b"broken")
    project.train(opts=SGD, tag="cpu").ok()
    project.train(opts=[*SGD, *IPU]).ok()
    project.assert_close_runs("default", "cpu", keys=LOSSES)


@pytest.mark.slow
@pytest.mark.parametrize("stop", [3, 4])
def test_resume_is_exact(poptorch, project, stop):
    opts = [*IPU, "TRAIN.EMA_DECAY", 0.9, "MODEL.DROP_RATE", 0.1]
    project.train(opts=opts, tag="whole").ok()
    project.train("--max-steps", stop, opts=opts).ok()
    project.train(opts=opts).ok()
    project.assert_same_run("default", "whole")


@pytest.mark.slow
@pytest.mark.parametrize(
    "opts, first, second",
    [
        ([], "float,float", "half,half"),
        ([], "half,half", "float,float"),
        (SGD, "half,half", "float"),
    ],
    ids=["to half", "to float", "sgd, whose velocity has the loss scale"],
)
def test_a_resume_in_the_other_precision_keeps_the_momentum(poptorch, project, opts, first, second):
    project.train("--max-steps", 2, opts=[*opts, *IPU, "PRECISION", first]).ok()
    resume, moved = ["--resume", project.folder() / "last.pth", "--max-steps", 3], {}
    start = project.checkpoint()["model"]
    for tag, precision in (("same", first), ("other", second)):
        project.train(*resume, opts=[*opts, *IPU, "PRECISION", precision], tag=tag).ok()
        moved[tag] = {
            name: end - start[name] for name, end in project.checkpoint(tag)["model"].items()
        }
    assert distance(moved["other"], moved["same"]) < 0.15  # half rounds a gain by a tenth of a step


@pytest.mark.slow
def test_a_resume_on_more_ipus(poptorch, project):
    project.train("--max-steps", 3, opts=[*SGD, *IPU], tag="whole").ok()
    project.train("--max-steps", 2, opts=[*SGD, *IPU]).ok()
    more = changed(IPU, {"IPU.NUM_LOCALREPLICA": 4, "DATA.BATCH_SIZE": 1})
    project.train("--max-steps", 3, opts=[*SGD, *more]).ok()
    assert [executor.seen_target[1] for executor in poptorch.seen_executors] == [4, 4, 8]
    assert distance(project.checkpoint()["model"], project.checkpoint("whole")["model"]) < 1e-5


@pytest.mark.parametrize("other", [["MODEL.LABEL_SMOOTHING", 0.5], ["MODEL.SWIN.QK_SCALE", 30]])
def test_the_cache_serves_no_program_with_other_constants(poptorch, project, other):
    for tag, opts in (("first", IPU), ("second", [*IPU, *other]), ("cpu", other)):
        project.train("--max-steps", 1, opts=[*SGD, *opts], tag=tag).ok()
    project.assert_close_runs("second", "cpu", keys=LOSSES)


def test_the_cache_is_keyed_on_the_objective_and_on_the_keys(tiny, monkeypatch):
    cfg = load(tiny)

    def folder(objective):
        return ipu_settings(cfg, FLOAT, objective).cache

    folders = {folder(build_objective(cfg))}
    for middle in (1.0, 1.00001):  # a repr would show neither
        objective = build_objective(cfg)
        objective.register_buffer("weights", torch.ones(5001), persistent=False)
        objective.weights[2500] = middle
        folders.add(folder(objective))
    cfg = load(cfg, {"TRAIN.WEIGHT_DECAY": 0.5})
    folders.add(folder(build_objective(cfg)))
    assert len(folders) == 4 and all(folders)

    class Own(type(objective)):
        pass

    assert folder(Own(objective.task)) == folder(build_objective(cfg, loss=torch.sub)) == ""


@pytest.mark.slow
@pytest.mark.parametrize("version, split, ipus", [(21, "3,3", 4), (2, "2,2,2", 8)], ids=str)
def test_a_run_finds_what_compile_only_built(poptorch, project, monkeypatch, version, split, ipus):
    monkeypatch.setattr(poptorch._devices, "HARDWARE_VERSION", version)
    opts = changed(IPU, {"IPU.LAYERS_PER_IPU": split, "IPU.GRADIENT_ACCUMULATION_STEPS": 6})
    target = ["MODEL.NUM_CLASSES", 3, *(["IPU.VERSION", version] if version != 2 else [])]
    cli("train", "--cfg", project.cfg, "--compile-only", "--opts", *opts, *target).ok()
    project.train(opts=[*opts, "TRAIN.EPOCHS", 1, "TRAIN.BASE_LR", 1e-3]).ok()
    assert {executor.seen_target for executor in poptorch.seen_executors} == {(version, ipus)}
    assert [e.seen_cache_hit for e in poptorch.seen_executors] == [False, False, True, True]


def test_compile_only_refuses_a_count_that_it_cannot_build_for(poptorch, project):
    opts = changed(IPU, {"IPU.NUM_LOCALREPLICA": 3})
    project.train("--compile-only", opts=opts).refused("IPU.NUM_LOCALREPLICA is 3", "power of two")


@pytest.mark.parametrize("name", ["POPTORCH_IPU_MODEL", "POPTORCH_SMALL_IPU_MODEL"])
def test_the_emulator_is_accepted_and_named(poptorch, project, monkeypatch, name):
    monkeypatch.setenv(name, "1")
    assert "emulator" in project.train("--max-steps", 1, opts=IPU).ok().out
    project.train("--compile-only", opts=IPU).ok()
    emulated, offline, _ = poptorch.seen_executors
    assert (emulated.seen_target, emulated.seen_warnings) == (("model", 4), [])
    assert offline.seen_target == (2, 4) and offline.seen_options["cache"]


@pytest.mark.slow
def test_eval_pads_the_last_batch_and_the_checkpoint_opens_anywhere(poptorch, project):
    project.train(opts=IPU).ok()
    command = ["eval", "--checkpoint", project.folder() / "last.pth", "--json"]
    on_ipu, logged = cli(*command, "--device", "ipu").json(), project.metrics("val")[-1]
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
    plan = cli("plan", "--cfg", project.cfg, "--json", "--opts", *opts).json()
    planned = {unit: stage["device"] for stage in plan["stages"] for unit in stage["units"]}
    (executor,) = poptorch.seen_executors
    seen = {(unit_of(name[len("model.") :]), ipu) for name, ipu in executor.seen_placement.items()}
    assert seen == set(planned.items())
    assert executor.seen_checkpoints == [0, 1, 2]


@pytest.mark.slow
def test_options_and_half_precision(poptorch, project, tmp_path):
    opts = [
        *("PRECISION", "half,half", "TRAIN.LOSS_SCALING", 64, "TRAIN.OPTIMIZER.RTS", True),
        *("IPU.AMP", 0.3, "IPU.EXECUTABLE_CACHE", tmp_path, "SEED", 5),
    ]
    project.train(opts=[*IPU, *opts]).ok()
    training, inference = poptorch.seen_executors
    options = training.seen_options
    assert (options["replicas"], options["accumulation"], options["seed"]) == (2, 3, 5)
    assert options["memory"] == {"IPU0": 0.3, "IPU1": 0.3}
    assert Path(options["cache"]).parent == tmp_path
    assert (
        options["defaultBufferingDepth"] == options["accumulateOuterFragmentSettings.schedule"] == 3
    )
    assert options["replicatedCollectivesSettings.mergeAllReduceCollectives"]
    assert options["partials"] == torch.half and options["optimizer_location"].seen_sharding
    assert options["stochastic_rounding"] and not inference.seen_options["stochastic_rounding"]
    fixed = training.seen_optimizer.seen_fixed
    assert (fixed["loss_scaling"], fixed["max_grad_norm"]) == (64, 0.5)
    weight = project.checkpoint()["model"]["head.weight"]
    assert weight.dtype == torch.float32 and torch.equal(weight, weight.half().float())
    assert (
        cli("eval", "--checkpoint", project.folder() / "last.pth", "--json").json()["images"] == 101
    )


@pytest.mark.slow
def test_device_iterations_round_stops_up_to_a_call(poptorch, project):
    constant = [*SGD, "TRAIN.WARMUP_EPOCHS", 0, "TRAIN.LR_SCHEDULER.NAME", "step"]
    project.train("--max-steps", 4, opts=[*constant, *IPU, "IPU.DEVICE_ITERATIONS", 3]).ok()
    project.train("--max-steps", 6, opts=constant, tag="cpu").ok()
    assert [record["step"] for record in project.metrics("train")] == [1, 2, 3, 4, 5, 6]
    assert distance(project.checkpoint()["model"], project.checkpoint("cpu")["model"]) < 1e-5


@pytest.mark.slow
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
    cli(
        "train", "--cfg", project.cfg, "--output", project.output, "--compile-only", "--opts", *IPU
    ).ok()
    assert [executor.seen_rates for executor in poptorch.seen_executors] == [[], []]
    assert not project.output.exists()
    project.train(opts=IPU).refused("no IPU", "--device cpu")
    project.train("--compile-only").refused("--compile-only", "cpu")


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["float,float", "half,half"])
def test_check_and_rehearsal_use_the_device(poptorch, project, precision):
    options = ["--cfg", project.cfg, "--opts", *IPU, "PRECISION", precision]
    assert cli("check", "--json", *options).json()["versions"]["poptorch"] == poptorch.__version__
    assert "on ipu" in cli("train", *options).ok().out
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
