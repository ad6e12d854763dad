"""Swin-MoE against a loop over tokens, in every layout, and from Microsoft's files."""

import dataclasses
import math
import random

import numpy as np
import onnxruntime
import pytest
import torch
import torch.nn.functional as F

import swin
from swin.model import SwinTransformer
from swin.model.architecture import BLOCKS
from swin.model.blocks.moe import Experts
from swin.model.drop import DropSchedule
from swin.utils.seeding import hashed_keys, hashed_uniforms
from tests.support import SGD, assert_equal, changed, cli, randomised, slow
from tests.support.configs import tiny_as
from tests.support.layouts import start
from tests.support.models import ARCH

BLOCKS_WITH_EXPERTS = "[[-1], [1], [0, 1]]"
MOE = tiny_as("swin_moe", MOE_BLOCKS=BLOCKS_WITH_EXPERTS, NUM_EXPERTS=4, MOE_DROP=0.1)


def moe(**keys):
    return changed(MOE, {f"MODEL.SWIN_MOE.{key}": value for key, value in keys.items()})


def random_model(seed, **fixed):
    rng = random.Random(seed)
    settings = Experts(
        moe_blocks=((0,),),
        num_experts=rng.choice([3, 4, 7]),
        top_value=1 + seed % 2,
        capacity_factor=rng.choice([0.7, 1.0, 1.25]),
        group_size=rng.choice([1, 2, 4]),
        use_bpr=seed % 3 > 0,
        normalize_gate=rng.random() < 0.5,
        gate_noise=rng.choice([1.0, 3.0]),
        is_gshard_loss=seed % 4 > 1,
        cosine_router=seed % 5 > 2,
        cosine_router_dim=5,
        moe_drop=rng.choice([0, 0.3]),
        mlp_fc2_bias=rng.random() < 0.5,
        **fixed,
    )
    shape = {"img_size": (12, 16), "depths": (2,), "num_heads": (2,)}
    arch = dataclasses.replace(ARCH, **shape, custom_block=BLOCKS["swin_moe"], experts=settings)
    model = SwinTransformer(arch, DropSchedule(0.5, "uniform"), checkpointing=seed % 3 == 1)
    return randomised(model, seed).double()


def logits_of(router, token):
    if hasattr(router, "wg"):
        return router.wg.weight @ token
    projected = router.cosine_projector(token)
    cosines = F.cosine_similarity(projected[:, None], router.sim_matrix, dim=0)
    return cosines * router.temperature.clamp(max=math.log(100)).exp()


def one_group(layer, tokens, noise, dropout):
    """Return each token's output, the loss and the overflow, one token at a time."""
    settings = layer.settings
    experts = layer._moe_layer.experts
    count, k = settings.num_experts, settings.top_value
    deviation = settings.gate_noise / count
    clean = [logits_of(layer._moe_layer.gates[0], token) for token in tokens]
    noisy = [logits + deviation * own for logits, own in zip(clean, noise)]
    chances = [logits.softmax(0) for logits in noisy]
    choices = [sorted(range(count), key=lambda e, p=p: -p[e].item())[:k] for p in chances]
    order = list(range(len(tokens)))
    if settings.use_bpr:
        order.sort(key=lambda n: -chances[n].max().item())
    room = [k * math.floor(settings.capacity_factor * math.ceil(len(tokens) / count))] * count
    outputs = [0 * token for token in tokens]
    for choice in range(k):
        for n in order:
            e = choices[n][choice]
            room[e] -= 1
            if room[e] < 0:
                continue
            hidden = F.gelu(experts.batched_fc1_w[e] @ tokens[n] + experts.batched_fc1_bias[e])
            output = (hidden * dropout[n, choice]) @ experts.batched_fc2_w[e]
            if settings.mlp_fc2_bias:
                output = output + experts.batched_fc2_bias[e]
            total = chances[n][choices[n]].sum() if settings.normalize_gate and k > 1 else 1
            outputs[n] = outputs[n] + chances[n][e] / total * output

    if settings.is_gshard_loss:
        firsts = [own[0] for own in choices]
        mean = sum(chances) / len(tokens)
        loss = count * sum(mean[e] * firsts.count(e) / len(tokens) for e in range(count))
    else:
        cdf = torch.distributions.Normal(0, torch.tensor(deviation, dtype=torch.float64)).cdf
        importance = sum(logits.softmax(0) for logits in clean)
        load = sum(cdf(a.softmax(0) - b[own[-1]]) for a, b, own in zip(clean, noisy, choices))
        loss = sum(v.var() / (v.mean() ** 2 + 1e-10) for v in (importance, load)) / 2
    return torch.stack(outputs), loss, sum(-left for left in room if left < 0)


def draws_of(seeds, tokens, hidden, settings):
    """Return the router's noise and the dropout's factors that block 0 derives from the seeds."""
    of_tokens = hashed_keys(hashed_keys(seeds, 1)[:, 0], tokens).flatten()
    keys = hashed_keys(of_tokens, 1 + settings.top_value)
    noise = math.sqrt(2) * torch.erfinv(2 * hashed_uniforms(keys[:, 0], settings.num_experts) - 1)
    is_kept = hashed_uniforms(keys[:, 1:], hidden) >= settings.moe_drop
    return noise.double(), is_kept.double() / (1 - settings.moe_drop)


@pytest.mark.parametrize("seed", range(10))
def test_it_equals_a_loop_over_tokens(seed):
    model = random_model(seed)
    settings = model.arch.experts
    block = model.layers[0].blocks[0]
    torch.manual_seed(seed)
    x = torch.randn(4, 3, 4, 8, dtype=torch.float64, requires_grad=True)
    keep = torch.tensor([1.0, 0, 1, 1])
    block.seeds = seeds = torch.randint(2**24, (4,))
    found = block.mlp_half(x, keep)

    per_group = 12 * settings.group_size
    parts = (block.norm2(x).flatten(0, 2), *draws_of(seeds, 12, 32, settings))
    groups = zip(*(part.split(per_group) for part in parts))
    outputs, losses, overflows = zip(*(one_group(block.mlp, *group) for group in groups))
    expected = x + 2 * keep.reshape(4, 1, 1, 1) * torch.cat(outputs).reshape(x.shape)
    loss = 0.01 * torch.stack(losses).repeat_interleave(settings.group_size)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(block.auxiliary_loss, loss.float())
    assert (
        block.expert_counts[-1] == sum(overflows)
        and block.expert_counts.sum() == 48 * settings.top_value
    )

    inputs = [x, *block.mlp.parameters(), *block.norm2.parameters()]
    totals = [
        y.square().sum() + 100 * a.sum()
        for y, a in [(found, block.auxiliary_loss), (expected, loss)]
    ]
    torch.testing.assert_close(
        *(torch.autograd.grad(t, inputs) for t in totals), atol=1e-6, rtol=1e-6
    )
    assert sum(u.parameters for u in model.arch.units) == sum(p.numel() for p in model.parameters())


def test_the_derived_noise_is_uniform_and_uncorrelated():
    numbers = hashed_uniforms(hashed_keys(torch.arange(50), 400).flatten(), 8).double()
    counts = numbers.histc(10, 0, 1)
    assert ((counts - 16_000).abs() < 4 * 120).all() and 0 < numbers.min() < numbers.max() < 1
    neighbours = torch.cat([numbers[:-400], numbers[1:-399], numbers[400:]], 1)
    assert (neighbours.T.corrcoef() - torch.eye(24)).abs().max() < 0.035


@pytest.mark.parametrize("eval_capacity", [False, True])
@torch.no_grad()
def test_a_prediction_depends_on_its_batch_only_on_request(eval_capacity):
    model = random_model(0, eval_capacity=eval_capacity).eval()
    images = torch.randn(6, 3, 12, 16, generator=torch.Generator().manual_seed(0)).double()
    alone = torch.cat([model(image[None]) for image in images])
    assert torch.allclose(model(images), alone) != eval_capacity


@pytest.mark.parametrize(
    "width, heads, millions",
    [
        (96, "3,6,12,24", [65.8, 173.3, 296.1, 541.8]),
        (128, "4,8,16,32", [109.3, 300.3, 518.7, 955.3]),
    ],
)
def test_the_published_sizes(width, heads, millions):
    variants = [{"MOE_BLOCKS": "[[-1]]"}, *({"NUM_EXPERTS": n} for n in (8, 16, 32))]
    for keys, expected in zip(variants, millions):
        opts = {"MODEL.SWIN_MOE": {"EMBED_DIM": width, "NUM_HEADS": heads, **keys}}
        assert round(swin.plan("swin_moe_s", opts)["parameters"] / 1e6, 1) == expected


@pytest.mark.parametrize(
    "layout, opts",
    [
        ("accumulation", [*SGD, *moe(GROUP_SIZE=3)]),
        slow("2 stages x 2 replicas", [*SGD, *moe(GROUP_SIZE=3, TOP_VALUE=2, COSINE_ROUTER=True)]),
        slow("3 shards", [*MOE, "TRAIN.OPTIMIZER.NAME", "muon", "TRAIN.OPTIMIZER.EPS", 1e-4]),
    ],
    ids=["accumulation", "pipeline", "shards"],
)
def test_the_layout_does_not_change_the_result(project, layout, opts):
    project.train("--max-steps", 4, opts=opts, tag="one").ok()
    start(project, layout, "--max-steps", 4, "--use-checkpoint", opts=opts).wait().ok()
    project.assert_close_runs("default", "one")
    found, expected = (
        [line["expert_shares"] for line in project.metrics("train", tag)]
        for tag in ("default", "one")
    )
    assert found == expected and len(found[0]) == 3
    assert all(len(shares) == 4 and 0.3 < sum(shares) < 1.001 for shares in found[0].values())
    assert "experts of layers.1.blocks.1: " in (project.folder() / "train.log").read_text()


@pytest.mark.parametrize(
    "opts, words",
    [
        (moe(NUM_EXPERTS=0), ["NUM_EXPERTS", "NUM_LOCAL_EXPERTS"]),
        (moe(MOE_BLOCKS="[[1], [2], [1]]"), ["block 2 of stage 1"]),
        (moe(MOE_BLOCKS="[[1], [1]]"), ["MOE_BLOCKS", "3 stages"]),
        (moe(MOE_BLOCKS="[1, 1, 1]"), ["a list of blocks for each stage"]),
        (moe(TOP_VALUE=5), ["TOP_VALUE", "4 experts"]),
        (moe(GATE_NOISE=0), ["GATE_NOISE", "IS_GSHARD_LOSS"]),
        (moe(CAPACITY_FACTOR=0.5), ["CAPACITY_FACTOR", "no token"]),
        (moe(GROUP_SIZE=5), ["DATA.BATCH_SIZE", "GROUP_SIZE"]),
        ([*MOE, "TRAIN.COMPILE", True], ["swin_moe", "TRAIN.COMPILE"]),
        ([*MOE, "MODEL.DEVICE", "ipu"], ["swin_moe", "ipu"]),
    ],
)
def test_what_cannot_work_is_refused(tiny, opts, words):
    cli("plan", "--cfg", tiny, "--opts", *opts).refused(*words)


def test_microsofts_name_gives_the_number_of_experts(tiny):
    opts = tiny_as("swin_moe", NUM_LOCAL_EXPERTS=-2)
    opts += ["MODEL.SWIN_MOE.MOE_BLOCKS", *BLOCKS_WITH_EXPERTS.split()]  # as a shell splits it
    cfg = swin.load_config(tiny, [*opts, "MODEL.NAME", "swin_moe_16expert_32gpu"])
    assert cfg.MODEL.SWIN_MOE.NUM_EXPERTS == 16


def write_as_microsoft(state, path, ranks, has_master):
    """Write four experts as that many ranks would, which share each one if they are more."""
    sharing = max(1, ranks // 4)
    for rank in range(ranks):
        own = dict(state)
        for name in [name for name in state if name.endswith("fc1_w")]:
            own[name.replace("experts.batched_fc1_w", "_num_global_experts")] = torch.tensor(4)
            own.setdefault(name.replace("fc1_w", "fc2_bias"), torch.zeros_like(state[name][:, 0]))
        experts = [name for name in own if ".experts." in name]
        for name in experts:
            own[name] = own[name].chunk(ranks // sharing)[rank // sharing]
            own[name] = own[name].chunk(sharing, 1)[rank % sharing].clone()
            if name.endswith("bias") and has_master:
                own[name] = own[name][:, None]
        if has_master:
            trained = {name: own.pop(name) for name in experts if name in state}
            torch.save({"model": own}, f"{path}.master")
            own = trained
        torch.save({"model": own}, f"{path}.rank{rank}")


@pytest.mark.parametrize(
    "ranks, has_master, has_bias",
    [(2, False, True), (4, True, False), (8, True, False), (8, False, True)],
)
def test_each_ranks_file_is_joined(tiny, tmp_path, ranks, has_master, has_bias):
    cfg = swin.load_config(tiny, moe(MLP_FC2_BIAS=has_bias, COSINE_ROUTER=has_master))
    state = dict(randomised(swin.build_model(cfg)).state_dict())
    path = tmp_path / "moe.pth"
    write_as_microsoft(state, path, ranks, has_master)
    assert_equal(dict(swin.load_model(path, cfg).state_dict()), state)
    sizes = ["MODEL.TYPE", "swin_moe", "MODEL.SWIN_MOE.WINDOW_SIZE", 4, "DATA.IMG_SIZE", 32]
    assert_equal(dict(swin.load_model(f"{path}.rank1", opts=sizes).state_dict()), state)

    for rank in range(ranks // 2, ranks):
        (tmp_path / f"moe.pth.rank{rank}").unlink()
    with pytest.raises(swin.InputError, match="files of all ranks"):
        swin.load_model(path, cfg)


@pytest.mark.slow
def test_it_resumes_to_the_bit_and_exports_to_onnx(project, tmp_path):
    project.train("--max-steps", 4, opts=MOE, tag="whole").ok()
    for steps in (1, 4):
        project.train("--max-steps", steps, opts=MOE).ok()
    project.assert_same_run("default", "whole")
    last = project.folder() / "last.pth"
    swin.export(last, "onnx", tmp_path / "moe.onnx")
    images = torch.randn(5, 3, 32, 32)
    session = onnxruntime.InferenceSession(tmp_path / "moe.onnx")
    expected = swin.load_model(last)(images).detach()
    np.testing.assert_allclose(
        session.run(None, {"images": images.numpy()})[0], expected, atol=1e-4
    )
    flags = ["--checkpoint", last, "--out", tmp_path / "moe.pth"]
    cli("export", "--format", "official", *flags).refused("swin_moe", "onnx")
