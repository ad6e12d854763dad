"""The trainer against a loop written with nothing but torch and timm."""

import contextlib
import json
import os
import pty
import shutil
import subprocess
import sys

import pytest
import timm.optim
import timm.scheduler
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from timm.models.swin_transformer import SwinTransformer as TimmSwin
from torchvision import datasets, transforms

import swin
from swin.engine.optim import Schedule, parameter_groups
from swin.engine.optim.timm_based import BatchedMuon, Float32Muon
from swin.formats.timm import to_timm
from swin.run import monitor
from tests.support import ROOT, SGD, Job, assert_equal, cli, distance, relative

# One update an epoch on all 48 images, so that their order does not matter.
PLAIN = [
    *("DATA.BATCH_SIZE", 16, "TRAIN.ACCUMULATION_STEPS", 3, "TRAIN.EPOCHS", 5),
    *("TRAIN.WARMUP_EPOCHS", 1, "TRAIN.WARMUP_LR", 1e-3, "MODEL.DROP_PATH_RATE", 0),
    *("AUG.CROP_SCALE", "1,1", "AUG.AUTO_AUGMENT", "none", "TEST.CROP", False),
    *(f"AUG.{key}=0" for key in ("HFLIP", "COLOR_JITTER", "REPROB", "MIXUP", "CUTMIX")),
    *("TRAIN.OPTIMIZER.EPS", 1e-5, "MODEL.NUM_CLASSES", 3, "TRAIN.EMA_DECAY", 0.25),
]
OPTIMIZERS = {
    "adamw": lambda groups: torch.optim.AdamW(groups, 5e-3, eps=1e-5),
    "sgd": lambda groups: torch.optim.SGD(groups, 5e-3, momentum=0.9, nesterov=True),
    "lamb": lambda groups: timm.optim.Lamb(groups, 5e-3, eps=1e-5, max_grad_norm=None),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_five_updates_match_a_plain_loop(project, name):
    project.train("--optim", name, opts=PLAIN).ok()

    torch.manual_seed(0)
    first = swin.build_model(swin.load_config(project.cfg, PLAIN)).state_dict()
    shape = {"embed_dim": 8, "depths": (2, 2, 2), "num_heads": (1, 2, 2), "window_size": 4}
    model = TimmSwin(32, num_classes=3, drop_path_rate=0, **shape)
    model.load_state_dict(to_timm(first))
    steps = [
        transforms.Resize((32, 32), transforms.InterpolationMode.BICUBIC),
        transforms.ToTensor(),
        transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
    ]
    folder = datasets.ImageFolder(project.data / "train", transforms.Compose(steps))
    images, labels = torch.stack([image for image, _ in folder]), torch.tensor(folder.targets)
    groups = timm.optim.param_groups_weight_decay(
        model, 0.05, no_weight_decay_list=model.no_weight_decay()
    )
    optimizer = OPTIMIZERS[name](groups)
    scheduler = timm.scheduler.CosineLRScheduler(
        optimizer, 4, 5e-6, warmup_t=1, warmup_lr_init=1e-3, warmup_prefix=True
    )
    average = to_timm(first)
    for step, record in enumerate(project.metrics("train")):
        scheduler.step(step)
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(images), labels, label_smoothing=0.1)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        assert (record["loss"], record["grad_norm"]) == pytest.approx(
            (loss.item(), norm.item()), rel=1e-4
        )
        decay = min(0.25, (2 + step) / (11 + step))
        average = {
            key: value.lerp(average[key], decay) for key, value in model.state_dict().items()
        }

    checkpoint = project.checkpoint()
    assert checkpoint["step"] == 5
    assert distance(to_timm(checkpoint["backend"]["weights"]), model.state_dict()) < 1e-5
    assert distance(to_timm(checkpoint["model"]), average) < 1e-5


def test_schedules_match_timms():
    optimizer = torch.optim.SGD([torch.zeros(1)], 0.5)
    warm = {"warmup_t": 5, "warmup_lr_init": 0.01}
    pairs = [
        ({"name": "cosine", "cosine_after_warmup": False}, "CosineLRScheduler", (30, 0.02), {}),
        ({"name": "step", "decay_steps": 8}, "StepLRScheduler", (8, 0.1), {"warmup_prefix": False}),
    ]
    for ours, kind, arguments, options in pairs:
        theirs = getattr(timm.scheduler, kind)(optimizer, *arguments, **warm, **options)
        schedule = Schedule(steps=30, peak=0.5, warmup_steps=5, first=0.01, last=0.02, **ours)
        assert [schedule(n) for n in range(30)] == pytest.approx(
            [theirs._get_lr(n)[0] for n in range(30)]
        )
    assert [Schedule("linear", 12, 1, 2)(n) for n in (1, 2, 7, 12)] == pytest.approx(
        [0.5, 1, 0.505, 0.01]
    )
    stairs = Schedule("multistep", 9, 1, milestones=[2, 4])
    assert [stairs(n) for n in (1, 2, 3, 4)] == pytest.approx([1, 0.1, 0.1, 0.01])


def test_layer_decay_and_what_has_no_weight_decay():
    with torch.device("meta"):
        model = swin.build_model(swin.load_config("swinv2_t"))
    groups = {name: group for group in parameter_groups(model, 0.05, 0.5) for name in group.names}
    expected = {
        "head.weight": (1, 0.05),
        "norm.weight": (1, 0),
        "layers.3.blocks.1.attn.logit_scale": (0.5, 0),
        "layers.3.blocks.0.attn.cpb_mlp.0.weight": (0.25, 0),
        "layers.2.downsample.reduction.weight": (0.125, 0.05),
        "patch_embed.proj.weight": (0.5**13, 0.05),
    }
    assert {
        name: (groups[name].lr_scale, groups[name].weight_decay) for name in expected
    } == expected


@pytest.mark.parametrize(
    "opts",
    [
        ["TRAIN.CHUNK_SIZE", 5],
        ["MODEL.KERNELS", "plain"],
        ["MODEL.DROP.TYPE", "npu_drop_path"],
        ["TRAIN.USE_CHECKPOINT", 1],
    ],
    ids=lambda opts: opts[0],
)
def test_speed_and_memory_settings_change_no_result(project, reference, opts):
    reference(opts=SGD, tag="usual")
    project.train(opts=[*SGD, *opts]).ok()
    project.assert_close_runs("default", "usual")


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler")
def test_compiled_blocks_change_no_result(project):
    opts = [*SGD, "MODEL.SWIN.DEPTHS", 2, "MODEL.SWIN.NUM_HEADS", 2]
    project.train("--max-steps", 3, opts=opts, tag="usual").ok()
    Job(*project.command("--max-steps", 3, opts=[*opts, "TRAIN.COMPILE", True])).wait().ok()
    project.assert_close_runs("default", "usual")


@pytest.mark.parametrize(
    "part, expected, left_to_adamw",
    [
        ("stem", "patch_embed.convs.1.weight", "patch_embed.convs.0.weight"),
        ("head", "head.decode_head.fpn_bottleneck.weight", "head.decode_head.classifier.weight"),
    ],
)
def test_muon_takes_the_hidden_convolutions_of_the_chosen_part(part, expected, left_to_adamw):
    opts = {"MODEL.STEM": "conv", "MODEL.PRETRAINED": "", "MODEL.NUM_CLASSES": 3}
    with torch.device("meta"):
        model = swin.build_model(swin.load_config("segment", opts))
    groups = parameter_groups(model, 0.05, 1.0, [part])
    taken = {name for group in groups if group.hidden_matrices for name in group.names}
    assert expected in taken and left_to_adamw in dict(model.named_parameters()).keys() - taken
    assert {name.split(".")[0] for name in taken} == {expected.split(".")[0]}


def test_muon_without_any_weights_is_refused(project):
    opts = ["TRAIN.OPTIMIZER.MUON_PARTS", "stem,head"]
    project.train("--optim", "muon", opts=opts).refused("MUON_PARTS", "add blocks")


def test_muon_orthogonalises_in_float32_when_the_run_is_float32(project, monkeypatch):
    monkeypatch.setattr(timm.optim.muon, "_COEFFICIENTS", None)  # which is private
    real, types = timm.optim.muon.zeropower_via_newtonschulz, []

    def watched(*args, **options):
        types.append(options["dtype"])
        return real(*args, **options)

    monkeypatch.setattr(timm.optim.muon, "zeropower_via_newtonschulz", watched)
    project.train("--optim", "muon", "--max-steps", 1).ok()
    assert set(types) == {torch.float32}


@pytest.mark.parametrize("ours, tolerance", [(BatchedMuon, 0.05), (Float32Muon, 0.1)])
def test_muon_on_stacked_matrices_moves_each_as_timms_does(ours, tolerance):
    shapes, moves = [(8, 24), (24, 8), (8, 8), (8, 24), (16, 4), (8, 6, 2, 2), (40, 2, 3, 3)], []
    for muon in (ours, timm.optim.Muon):
        torch.manual_seed(0)
        matrices = [torch.zeros(shape, requires_grad=True) for shape in shapes]
        groups = [{"params": [*matrices, torch.ones(8, 8)], "use_fallback": False}]
        optimizer = muon(groups, lr=0.1, weight_decay=2, nesterov=True)
        for _ in range(3):
            for scale, matrix in enumerate(matrices):
                matrix.grad = 10**scale * torch.randn_like(matrix)
            optimizer.step()
        moves.append(matrices)
    assert max(map(relative, *moves)) < tolerance


def test_the_run_folder(finished, best):
    folder, (train, val) = finished.folder(), map(finished.metrics, ("train", "val"))
    assert [record["step"] for record in train] == list(range(1, 25))
    assert [(r["step"], r["epoch"], r["images"]) for r in val] == [
        (4 * n, n, 101) for n in range(1, 7)
    ]
    first = json.loads((folder / "metrics.jsonl").read_text().splitlines()[0])
    assert first.keys() >= {"split", "step", "epoch", "loss", "lr", "grad_norm", "images_per_s"}
    assert "global batch" in (folder / "train.log").read_text()

    events = EventAccumulator(str(folder / "tensorboard")).Reload()
    assert [e.value for e in events.Scalars("train/loss")] == pytest.approx(
        [r["loss"] for r in train]
    )
    assert events.Images("train/augmented")[0].width == 8 * 34

    top = max(val, key=lambda record: (record["top1"], -record["loss"]))
    scores = cli("eval", "--checkpoint", best, "--json").json()
    assert scores.pop("absent") == [] and set(scores.pop("intervals")) < set(scores)
    assert scores == {
        "images": 101,
        "skipped": 0,
        "top1": top["top1"],
        **{
            key: pytest.approx(top[key])
            for key in ("loss", "balanced_accuracy", "macro_f1", "auroc")
        },
    }
    assert top["top1"] > 90 and not swin.load_model(best).training


def test_the_saved_config_repeats_the_run(project):
    project.train(
        "--accumulation-steps", 2, "--batch-size", 6, opts=["IPU.NUM_LOCALREPLICA", 2]
    ).ok()
    cli("train", "--cfg", project.folder() / "config.yaml", "--tag", "again").ok()
    project.assert_same_run("again", "default")


@pytest.mark.parametrize(
    "stages, learners", [(1, ("layers.1", "layers.2", "norm", "head")), (3, ("head",))]
)
def test_frozen_stages_stay_as_they_were(project, stages, learners):
    opts = ["MODEL.FREEZE_STAGES", stages, "MODEL.NUM_CLASSES", 3]
    project.train(opts=opts).ok()
    torch.manual_seed(0)
    before = swin.build_model(swin.load_config(project.cfg, opts)).state_dict()
    for name, value in project.checkpoint()["model"].items():
        assert torch.equal(value, before[name]) != name.startswith(learners), name


@pytest.mark.slow
def test_profile_writes_a_trace_and_changes_nothing(project, reference):
    reference(tag="usual")
    project.train("--profile").ok()
    trace = json.loads((project.folder() / "trace.json").read_text())
    assert any("AdamW" in event.get("name", "") for event in trace["traceEvents"])
    assert_equal(project.checkpoint()["model"], project.checkpoint("usual")["model"])


def test_a_starved_run_is_told_once_what_to_change(caplog):
    watcher = monitor.Monitor(100, 1, 8, workers=2, shows=False)
    for step in range(1, 50):
        watcher.advance(step, 1, 1.0, 1, waiting=0.75, working=0.25)
    assert watcher.take_speed() == {"images_per_s": 8, "data_wait": 0.75}
    assert caplog.text.count("75% of the time") == 1 and "DATA.NUM_WORKERS" in caplog.text


@pytest.mark.slow
def test_a_terminal_gets_a_bar_instead_of_lines(project):
    ours, theirs = pty.openpty()
    environment = {**os.environ, "TERM": "xterm", "COLUMNS": "100"}
    command = [sys.executable, "train.py", *project.command()[1:]]
    with subprocess.Popen(
        command, cwd=ROOT, stdout=theirs, stderr=theirs, env=environment
    ) as process:
        os.close(theirs)
        shown = b""
        with open(ours, "rb", buffering=0) as screen, contextlib.suppress(OSError):
            while block := screen.read(4096):
                shown += block
    assert process.returncode == 0
    assert b"images/s" in shown and b"100%" in shown and b"step 3/8" not in shown
    assert b"eval.py --checkpoint" in shown
    assert "step 3/8" in (project.folder() / "train.log").read_text()
