import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import swin
from swin.model import LayerDropout, NpuDropPath, SwinTransformer
from swin.model.architecture import Architecture
from swin.model.drop import DropSchedule
from tests.support import distance, randomised, relative

both = pytest.mark.parametrize("kind", [LayerDropout, NpuDropPath])
CURVES = {
    "uniform": [1, 1, 1, 1, 1],
    "linear": [0, 0.25, 0.5, 0.75, 1],
    "exp": [0, 0.1892, 0.4142, 0.6818, 1],
    "log": [0, math.log(2, 5), math.log(3, 5), math.log(4, 5), 1],
    "sin": [0, 0.3827, 0.7071, 0.9239, 1],
    "sigmoid": [0.0067, 0.0759, 0.5, 0.9241, 1],
    "step": [0, 0, 0, 0, 1],
}


@pytest.mark.parametrize("curve", CURVES)
def test_measured_rates_follow_the_curve(curve):
    schedule, expected = DropSchedule(0.4, curve), 0.4 * np.array(CURVES[curve])
    np.testing.assert_allclose(schedule.block_rates(5), expected, atol=1e-4)
    dropped = 1 - schedule.draw_mask(5, 40_000, np.random.default_rng(0)).mean(0)
    np.testing.assert_allclose(dropped, expected.repeat(2), atol=0.01)


@pytest.mark.parametrize("layers, blocks", [("::2", [0, 2, 4]), ("0,4,5", [0, 4, 5]), ("-1", [5])])
def test_only_the_chosen_blocks_drop(layers, blocks):
    assert np.flatnonzero(DropSchedule(0.5, "uniform", layers).block_rates(6)).tolist() == blocks


def test_whole_blocks_drop_both_branches_together():
    mask = DropSchedule(0.5, "uniform", whole_blocks=True).draw_mask(
        3, 100, np.random.default_rng(0)
    )
    assert (mask[:, ::2] == mask[:, 1::2]).all() and 0.3 < mask.mean() < 0.7


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("rescale", [True, False])
def test_the_classes_agree_on_one_mask_with_and_without_checkpointing(version, rescale):
    arch = Architecture(
        version, (32, 32), embed_dim=8, depths=(2, 2), num_heads=(1, 2), window_size=4
    )
    drop = DropSchedule(0.5, "uniform", rescale=rescale)
    keep = torch.from_numpy(drop.draw_mask(4, 5, np.random.default_rng(0)))
    keep[:, 2], keep[:, 5] = 0, 1  # a branch that nobody runs, and one that all do
    images, results = torch.randn(5, 3, 32, 32), []
    for kind in (NpuDropPath, LayerDropout):
        for recomputes in (False, True):
            model = randomised(SwinTransformer(arch, drop, kind, checkpointing=recomputes))
            logits = model(images, keep)
            logits.square().mean().backward()
            results.append((logits, {name: p.grad for name, p in model.named_parameters()}))
    for logits, gradients in results[1:]:
        assert relative(logits, results[0][0]) < 1e-5 and distance(gradients, results[0][1]) < 1e-5
    assert relative(model.eval()(images), results[0][0]) > 1e-2


@both
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_first_call_drops_at_an_unbiased_rate(kind, dtype):
    out = kind(0.01, seed=0)(torch.ones_like, torch.zeros(400_000, 1, dtype=dtype), add=True)
    assert (out == 0).float().mean() == pytest.approx(0.01, rel=0.05)
    assert out.float().mean() == pytest.approx(1, rel=0.005)


def test_dropped_samples_are_never_computed():
    layer, rows, x = nn.Linear(2, 2), [], torch.randn(4, 2)
    layer.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
    out = LayerDropout(0.5, rescale=False)(layer, x, torch.tensor([1.0, 0, 0, 1]))
    assert rows == [2] and torch.equal(out[1:3], x[1:3])
    torch.testing.assert_close(out[[0, 3]], layer(x[[0, 3]]))


def masks(drop, calls=2):
    return torch.stack([drop(torch.ones_like, torch.zeros(64), add=True) > 0 for _ in range(calls)])


@both
def test_a_seed_is_private_and_differs_by_call_and_rank(kind, monkeypatch):
    one, other = kind(0.5, seed=1), kind(0.5, seed=1)
    first = masks(one)
    assert torch.equal(first, masks(other)) and not torch.equal(first[0], first[1])
    monkeypatch.setenv("RANK", "1")
    assert not torch.equal(first, masks(kind(0.5, seed=1)))


@both
def test_evaluation_drops_only_when_asked(kind):
    assert masks(kind(0.5).eval()).all()
    assert not masks(kind(0.5, drop_in_eval=True).eval()).all()


@both
@pytest.mark.parametrize("seed", [None, 3])
def test_recomputation_uses_the_mask_of_its_forward_pass(kind, seed):
    drop, x = kind(0.5, seed=seed), torch.ones(64, requires_grad=True)
    outs = [
        checkpoint(lambda x: drop(torch.square, x, add=True), x, use_reentrant=False) for _ in "ab"
    ]
    for out in outs:
        (gradient,) = torch.autograd.grad(out.sum(), x)
        assert torch.equal(gradient > 1, out > 1)


def test_the_builder_chooses_the_class_and_keys_stay_the_same(tiny):
    choices = {"auto": LayerDropout, "npu_drop_path": NpuDropPath}
    models = [
        swin.build_model(swin.load_config(tiny, ["MODEL.DROP.TYPE", name])) for name in choices
    ]
    assert [type(m.layers[0].blocks[1].drop_path) for m in models] == list(choices.values())
    assert list(models[0].state_dict()) == list(models[1].state_dict())
    on_npu = swin.build_model(swin.load_config(tiny, ["MODEL.DEVICE", "npu"]))
    assert type(on_npu.layers[0].blocks[1].drop_path) is NpuDropPath
