"""Training on small images first, against timm's Swin at each size and an uninterrupted run."""

import math

import pytest
import timm
import torch
from torch.utils.flop_counter import FlopCounterMode

import swin
from swin.formats.timm import to_timm
from swin.model import SwinTransformer
from swin.model.architecture import Architecture
from swin.model.resolution import SmallerWindows, at_size, fitting_sizes
from tests.data.downloads import class_folders, loader_of
from tests.support import SGD, V2, cli, randomised, relative, slow
from tests.support.configs import tiny_as
from tests.support.layouts import start

SIZES = ["DATA.IMG_SIZE", 64, "TRAIN.IMG_SIZES", "32,48,48,64"]


@pytest.mark.parametrize("size", [32, 48])
def test_a_small_window_reads_the_middle_of_the_table(size):
    shape = {"embed_dim": 8, "depths": (2, 2, 2), "num_heads": (1, 2, 2), "num_classes": 5}
    ours = randomised(SwinTransformer(Architecture(1, (64, 64), window_size=4, **shape))).eval()
    window = size // 16
    state = to_timm(ours.state_dict())
    middle = slice(4 - window, 3 + window)
    for name in [name for name in state if name.endswith("bias_table")]:
        state[name] = state[name].reshape(7, 7, -1)[middle, middle].flatten(0, 1)
    theirs = timm.models.SwinTransformer(size, window_size=window, **shape).eval()
    theirs.load_state_dict(state)
    small, large = torch.randn(2, 3, size, size), torch.randn(2, 3, 64, 64)
    before = ours(large)
    with SmallerWindows(ours, (size, size)).in_use():
        assert relative(ours(small), theirs(small)) < 1e-5
    assert torch.equal(ours(large), before)


def test_swin_t_fast_is_half_the_arithmetic():
    assert fitting_sizes(Architecture()) == [(32 * n, 32 * n) for n in range(1, 8)]
    plan = swin.plan("swin_t_fast")["arithmetic"]
    whole = swin.plan("swin_t")["arithmetic"]
    assert plan["flops_per_image"] / whole["flops_per_image"] == pytest.approx(0.5, abs=0.02)
    shares = [3 * row["epochs"] * row["flops"] / plan["flops_per_image"] for row in plan["sizes"]]
    assert shares == pytest.approx([0.2, 0.4, 0.4], abs=0.02)
    model = SwinTransformer(at_size(Architecture(), (96, 96)), kernels="plain").eval()
    with FlopCounterMode(display=False) as counter:
        model(torch.zeros(1, 3, 96, 96))
    assert plan["sizes"][0]["flops"] == counter.get_total_flops()
    assert "96 x 96" in cli("plan", "--cfg", "swin_t_fast").ok().out


def test_the_loader_follows_the_step_and_the_magnitude_rises(tiny, images, monkeypatch):
    policies = []
    build = timm.data.rand_augment_transform
    monkeypatch.setattr(
        timm.data, "rand_augment_transform", lambda *a: policies.append(build(*a)) or policies[-1]
    )
    cfg = swin.load_config(tiny, [*SIZES, "TRAIN.EPOCHS", 8])
    loader = loader_of(cfg, class_folders(images / "train"), 12)
    batches = [loaded.batch.images for loaded in loader.batches(range(32))]
    assert [batch.shape[-1] for batch in batches] == [32] * 8 + [48] * 16 + [64] * 8
    magnitudes = [policy.ops[0].magnitude for policy in policies]
    assert magnitudes == sorted(magnitudes) and set(magnitudes) == set(range(10))
    for step in (3, 31, 9):
        assert torch.equal(next(loader.batches(range(step, step + 1))).batch.images, batches[step])


@pytest.mark.slow
def test_it_resumes_exactly_and_the_rate_follows_the_arithmetic(project, tmp_path):
    opts = [*SIZES, "TRAIN.WARMUP_EPOCHS", 0, "TRAIN.MIN_LR", 0]
    project.train(opts=opts, tag="whole").ok()
    for flags in (["--max-steps", 1], ["--max-steps", 5], []):
        project.train(*flags, opts=opts).ok()
    project.assert_same_run("default", "whole")
    rows = swin.plan(project.cfg, [*opts, "MODEL.NUM_CLASSES", 3])["arithmetic"]["sizes"]
    work = [rows[n]["flops"] for n in (0, 0, 1, 1, 1, 1, 2, 2)]
    cosine = [2.5e-3 * (1 + math.cos(math.pi * sum(work[:n]) / sum(work))) for n in range(8)]
    assert [line["lr"] for line in project.metrics("train")] == pytest.approx(cosine, rel=1e-3)
    swin.export(project.folder() / "last.pth", "timm", tmp_path / "timm")
    exported = timm.create_model(f"local-dir:{tmp_path / 'timm'}", pretrained=True).eval()
    pixels = torch.randn(2, 3, 64, 64)
    assert relative(exported(pixels), swin.load_model(project.folder() / "last.pth")(pixels)) < 1e-5


@pytest.mark.parametrize(
    "layout, more",
    [
        ("2 stages", []),
        *(slow(name, []) for name in ("2 ranks", "2 shards", "2 stages x 2 replicas")),
        slow("4 stages with the 21k mapping", [*V2, "TRAIN.USE_CHECKPOINT", True]),
    ],
)
@pytest.mark.slow
def test_every_layout_gives_one_result(project, reference, layout, more):
    opts = [*SGD, *SIZES, *more]
    reference(opts=opts, tag="one")
    start(project, layout, opts=opts).wait().ok()
    project.assert_close_runs("default", "one", tolerance=1e-4)


@pytest.mark.slow
def test_each_size_is_compiled_once(project, monkeypatch):
    graphs = []
    compile_ = torch.nn.Module.compile

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(
        torch.nn.Module, "compile", lambda self, **o: compile_(self, backend=backend, **o)
    )
    torch.compiler.reset()
    counts = []
    opts = [*SGD, *SIZES, "MODEL.SWIN.DEPTHS", "2,1,1", "TRAIN.EVAL_FREQ", 2]
    swin.train(
        project.cfg,
        [*opts, "TRAIN.COMPILE", True],
        data=project.data,
        output=project.output,
        callbacks=[lambda line: counts.append(len(graphs))],
    )
    added = [after > before for before, after in zip([0, *counts], counts[:8])]
    assert added == [True, False, True, False, False, False, True, False]
    project.train(opts=opts, tag="eager").ok()
    project.assert_close_runs("default", "eager", tolerance=1e-4)


@pytest.mark.parametrize(
    "opts, words",
    [
        (["TRAIN.IMG_SIZES", "32,48"], "must end in DATA.IMG_SIZE, 64"),
        (["TRAIN.IMG_SIZES", "40,64"], "leaves 16, 32, 48, 64"),
        (["TRAIN.IMG_SIZES", "96,64"], "leaves 16, 32, 48, 64"),
        (["TRAIN.IMG_SIZES", "32,64", "MODEL.DEVICE", "npu"], "MODEL.DEVICE npu"),
        (["TRAIN.IMG_SIZES", "32,64", *tiny_as("swin_mlp")], "MODEL.TYPE swin_mlp"),
    ],
)
def test_sizes_that_cannot_work_are_refused(project, opts, words):
    project.train(opts=["DATA.IMG_SIZE", 64, *opts]).refused("TRAIN.IMG_SIZES", words)
