"""A kernel stands in for a layer only while it gives that layer's result."""

import ast
import contextlib
import copy
import inspect
import json
import logging
import os
import shutil
import subprocess
import sys
import textwrap
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.flop_counter import FlopCounterMode

from swin.kernels import fusing, triton_attention
from swin.kernels.formulas import attend_in_place
from swin.model import Block, SwinTransformer, attention, drop, equivalence, replaceable, windows
from swin.model.architecture import Architecture
from swin.model.blocks import Mlp
from swin.model.blocks.v2 import BlockV2, CosineAttention
from swin.model.drop import DropSchedule
from swin.model.layers import Stage
from tests.support import ROOT, distance, randomised, relative
from tests.support.models import needs_kernels

pytestmark = needs_kernels

ARCH = Architecture(
    1, (16, 16), 2, num_classes=3, embed_dim=8, depths=(2,), num_heads=(2,), window_size=4
)
IMAGES = torch.randn(3, 3, 16, 16, generator=torch.Generator().manual_seed(0))
KEEP = torch.tensor([[1.0, 1, 1, 0], [1, 1, 0, 1], [1, 1, 1, 1]])


@pytest.fixture(autouse=True)
def lines(monkeypatch):
    """What is logged about kernels, as in a fresh process."""
    found = []
    monkeypatch.setattr(equivalence, "_LOGGED", set())
    monkeypatch.setattr(equivalence, "_COMPARED", {})
    monkeypatch.setattr(logging.getLogger(equivalence.__name__), "warning", found.append)
    return found


@pytest.fixture
def fused_halves(monkeypatch):
    """A list that gets an entry for each call of the fused kernel."""
    calls = []
    kernel = fusing.branch
    monkeypatch.setattr(fusing, "branch", lambda *given: calls.append(1) or kernel(*given))
    return calls


def result(kernels, change=lambda model: None, version=1):
    """Return the logits and the gradients of a model, after that change to it."""
    arch = replace(ARCH, version=version)
    model = randomised(SwinTransformer(arch, DropSchedule(0.3), kernels=kernels))
    model(IMAGES, KEEP)  # a change may come after the first call
    torch.manual_seed(0)
    change(model)
    logits = model(IMAGES, KEEP)
    logits.square().sum().backward()
    grads = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {"logits": logits.detach(), **grads}


@pytest.mark.parametrize("version", [1, 2])
def test_the_unmodified_code_is_fused_and_matches_its_kernels(version, fused_halves, lines):
    assert distance(result("auto", version=version), result("plain", version=version)) < 1e-5
    assert len(fused_halves) == 8 and not lines


@pytest.mark.parametrize(
    "context", [contextlib.nullcontext, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_the_first_call_is_like_any_other(context, lines):
    """It is the one that compares the kernels with the code."""
    model = randomised(SwinTransformer(ARCH, checkpointing=True))
    state = torch.get_rng_state()
    with context():
        first, second = model(IMAGES), model(IMAGES)
    if first.requires_grad:
        first.sum().backward()
    assert torch.equal(first, second) and torch.equal(torch.get_rng_state(), state) and not lines


COUNT_KERNELS = """
import collections, json, torch, swin
from swin.kernels.cpu import branches, operations

calls = collections.Counter()
for module in (branches, operations):
    module.call = lambda name, *rest, call=module.call: calls.update([name]) or call(name, *rest)
skipped = []
for kind, section in [("swin", "SWIN"), ("swinv2", "SWINV2"), ("swin_moe", "SWIN_MOE")]:
    opts = {"MODEL.TYPE": kind, "DATA.IMG_SIZE": 64, f"MODEL.{section}.EMBED_DIM": 12}
    model = swin.build_model(swin.load_config("swin_t", opts)).eval()
    for _ in range(2):
        model(torch.randn(1, 3, 64, 64))
        for block in model.blocks():  # The second call has a kernel for each layer.
            block.norm1 = torch.nn.Sequential(block.norm1)
            block.norm2 = torch.nn.Sequential(block.norm2)
    skipped.append([model.skipped_by(range(2, 9)), model.unit_of("layers.0.blocks.0.mlp.fc1")])
print(json.dumps({"calls": calls, "skipped": skipped, "file": swin.__file__}))
"""


@pytest.mark.slow
def test_a_statement_that_does_nothing_turns_off_no_kernel(tmp_path):
    for folder in ("swin", "configs"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    for path in (tmp_path / "swin/model").rglob("*.py"):
        tree = ast.parse(path.read_text())
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef):
                node.body.insert(0, ast.parse("unused = 1 + 1").body[0])
        path.write_text(ast.unparse(tree))
    before, after = (
        json.loads(
            subprocess.check_output(
                [sys.executable, "-c", COUNT_KERNELS],
                cwd=root,
                env={**os.environ, "PYTHONPATH": str(root)},
            )
        )
        for root in (ROOT, tmp_path)
    )
    assert after["file"].startswith(str(tmp_path))
    assert {"branch", "attend", "layer_norm", "matmul"} <= after["calls"].keys()
    assert after["calls"] == before["calls"]
    assert after["skipped"] == [[None, "layers.0.blocks.0.mlp"]] * 3


def scaled(x):
    return x * 1.01 if isinstance(x, torch.Tensor) and x.is_floating_point() else x


def with_half_the_gradient(x):
    return (x + x.detach()) / 2 if isinstance(x, torch.Tensor) and x.is_floating_point() else x


def each_edit(owner, name, change):
    """Put in a method's place, as if it had been imported so, each version of its source in which
    one assigned or returned value passes through `change`."""
    function = inspect.unwrap(getattr(owner, name))
    source = textwrap.dedent(inspect.getsource(function))
    source = source.replace("super()", f"super({owner.__name__}, self)")
    for position, statement in enumerate(ast.walk(ast.parse(source))):
        if not isinstance(statement, (ast.Assign, ast.Return, ast.Lambda)):
            continue
        tree = ast.parse(source)
        node = list(ast.walk(tree))[position]
        field = "body" if isinstance(node, ast.Lambda) else "value"
        setattr(node, field, ast.Call(ast.Name("change"), [getattr(node, field)], []))
        names = {**function.__globals__, "change": change}
        exec("from __future__ import annotations\n" + ast.unparse(tree), names)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(owner, name, names[name])
            patch.setattr(equivalence, "_COMPARED", {})
            equivalence.remember(getattr(owner, name))
            yield


@pytest.mark.parametrize("change", [scaled, with_half_the_gradient])
@pytest.mark.parametrize(
    "owner, name, version",
    [
        (attention.WindowAttention, "forward", 1),
        (attention.WindowAttention, "attend", 1),
        (attention.DotProductAttention, "project", 1),
        (CosineAttention, "unit_length", 2),
        *((windows.Windows, name, 1) for name in ("pad", "crop", "split", "join")),
        *((kind, "forward", 1) for kind in (Mlp, replaceable.Linear, replaceable.LayerNorm)),
        (Block, "branch", 1),
        (BlockV2, "branch", 2),
        (drop.Branch, "added_to", 1),
    ],
)
def test_an_edit_to_any_line_is_honoured(owner, name, version, change):
    untouched = result("plain", version=version)
    effects = 0
    for number, _ in enumerate(each_edit(owner, name, change)):
        expected = result("plain", version=version)
        effects += distance(expected, untouched) > 1e-4
        for kernels in ("auto", "fused"):
            assert distance(result(kernels, version=version), expected) < 1e-5, (kernels, number)
    assert effects


def test_a_placeholder_that_an_edit_adds_can_be_filled_later(monkeypatch):
    build = Mlp.__init__

    def build_with_a_gate(self, *sizes):
        build(self, *sizes)
        self.gate = nn.Identity()

    @replaceable.replaceable("mlp")
    def forward(self, x):
        return self.fc2(self.gate(self.act(self.fc1(x))))

    monkeypatch.setattr(Mlp, "__init__", build_with_a_gate)
    monkeypatch.setattr(Mlp, "forward", forward)
    equivalence.remember(forward)
    change = assign("mlp.gate", lambda _: nn.Tanh())
    assert distance(result("auto", change), result("plain", change)) < 1e-5


def test_a_block_whose_forward_is_edited_is_not_cut():
    model = randomised(SwinTransformer(ARCH)).eval()
    for _ in each_edit(Block, "forward", scaled):
        x = IMAGES
        for unit in model.units():
            x = unit.run(x, KEEP)
        assert torch.equal(x, model(IMAGES, KEEP))


@pytest.mark.parametrize("owner", [SwinTransformer, Stage])
def test_an_edit_that_a_cut_bypasses_is_reported(owner):
    model = SwinTransformer(ARCH)
    cut = range(3, len(ARCH.units))
    reasons = {model.skipped_by(cut) for _ in each_edit(owner, "forward", scaled)}
    assert f"{owner.__name__}.forward is edited" in reasons and model.skipped_by(cut) is None


def halved(function):
    return lambda *given, **named: function(*given, **named) / 2


@pytest.mark.parametrize(
    "owner, name",
    [
        (attention.DotProductAttention, "forward"),
        (attention.WindowAttention, "attend"),
        (attention.WindowAttention, "position_bias"),
        (Mlp, "forward"),
        (Mlp, "__call__"),
        (replaceable.Linear, "forward"),
        (replaceable.LayerNorm, "forward"),
        *((kind, "forward") for kind in (nn.Linear, nn.LayerNorm, nn.GELU, nn.Dropout, nn.Softmax)),
        *((F, name) for name in ("linear", "layer_norm", "gelu", "dropout", "softmax")),
        (torch.Tensor, "softmax"),
    ],
)
def test_a_patched_class_or_function(owner, name, lines):
    found = []
    for kernels in ("plain", "auto"):
        with pytest.MonkeyPatch.context() as patch:
            patched = halved(getattr(owner, name))
            found.append(result(kernels, lambda _, p=patch, f=patched: p.setattr(owner, name, f)))
    assert distance(*found) < 1e-5 and distance(found[0], result("plain")) > 1e-3
    assert lines and all(f".{name} is replaced" in line for line in lines)


def assign(path, make):
    """Return a change that sets an attribute of the second block to `make(its value)`."""

    def change(model):
        holder, _, name = path.rpartition(".")
        module = model.blocks()[1].get_submodule(holder)
        setattr(module, name, make(getattr(module, name)))

    return change


class Doubled(torch.Tensor):
    """A weight that counts twice in a linear layer, as a quantized one has its own matmul."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is F.linear:
            return 2 * F.linear(args[0], args[1].as_subclass(torch.Tensor), args[2])
        return super().__torch_function__(function, types, args, kwargs or {})


CHANGES = {
    "bias of a LayerNorm is None": assign("norm1.bias", lambda _: None),
    "weight of a LayerNorm is None": assign("norm2.weight", lambda _: None),
    "act is a torch.nn.modules.activation.ReLU": assign("mlp.act", lambda _: nn.ReLU()),
    "softmax is a torch": assign("attn.softmax", lambda _: nn.Sigmoid()),
    "attend of one": assign("attn.attend", halved),
    "project of one": assign("attn.project", halved),
    "join of one": assign("attn.windows.join", halved),
    "scale is a tensor": assign("attn.scale", lambda _: nn.Parameter(torch.tensor(0.1))),
    "shift or mask": assign("attn.windows.mask", lambda _: None),
    "or mask is changed": assign("attn.windows.mask", lambda mask: mask.zero_()),
    "windows' shift": assign("attn.windows.shift", lambda _: (1, 1)),
    "is a Doubled": assign("mlp.fc1.weight", lambda w: nn.Parameter(w.data.as_subclass(Doubled))),
    "ParametrizedLinear": assign("attn.proj", parametrizations.spectral_norm),
    "fc2 has a hook": assign("mlp.fc2", lambda fc: prune.l1_unstructured(fc, "weight", 0.5)),
}


@pytest.mark.parametrize("words", CHANGES)
def test_a_changed_layer_alone_leaves_the_fast_path_and_says_why(words, lines, fused_halves):
    expected = result("plain", CHANGES[words])
    assert distance(result("auto", CHANGES[words]), expected) < 1e-5
    assert relative(expected["logits"], result("plain")["logits"]) > 1e-4
    assert len(fused_halves) >= 7
    assert lines[0].startswith("layers.0.blocks.1.") and words in lines[0]


@pytest.mark.parametrize(
    "path", ["attn.qkv.bias", "attn.proj.bias", "mlp.fc1.bias", "mlp.fc2.bias"]
)
def test_the_kernel_does_without_a_linear_bias(path, lines):
    change = assign(path, lambda _: None)
    assert distance(result("auto", change), result("plain", change)) < 1e-5 and not lines


def test_one_line_serves_all_layers_with_the_same_change(lines):
    def change(model):
        for block in model.blocks():
            block.mlp.act = nn.ReLU()

    result("auto", change)
    assert len(lines) == 1


def test_triton_stands_in_for_unmodified_attention_only(monkeypatch):
    calls = []

    def kernel(qkv, bias, own, scale):
        calls.append(1)
        return attend_in_place(qkv, bias, own.tokens, own.regions, scale)

    monkeypatch.setattr(triton_attention, "attention", kernel)
    change = CHANGES["join of one"]
    assert distance(result("triton", change), result("plain", change)) < 1e-5
    assert len(calls) == 3
    with FlopCounterMode(display=False):
        result("triton")
    assert len(calls) == 3


@pytest.mark.slow
def test_a_compiled_model_keeps_its_kernel_until_a_later_patch(monkeypatch):
    model = randomised(SwinTransformer(ARCH, kernels="fused")).eval()
    block = model.blocks()[1]
    x = torch.randn(2, 8, 8, 8)
    graphs = []
    compiled = torch.compile(block, backend=lambda g, _: graphs.append(g.code) or g, fullgraph=True)
    before = compiled(x)
    assert "scaled_dot_product" in graphs[0]
    monkeypatch.setattr(windows.Windows, "join", halved(windows.Windows.join))
    plain = copy.deepcopy(block)
    plain.attn.kernels = "plain"
    assert relative(compiled(x), plain(x)) < 1e-5 < relative(before, plain(x))


def test_a_dispatch_mode_sees_every_matmul(lines):
    model = SwinTransformer(ARCH).eval()
    with FlopCounterMode(display=False) as counter:
        model(IMAGES[:1])
    assert counter.get_total_flops() == sum(unit.flops for unit in ARCH.units)
    assert len(lines) == 1 and "FlopCounterMode" in lines[0]


def test_a_default_device_keeps_the_kernels(fused_halves):
    with torch.device("cpu"):
        result("auto")
    assert len(fused_halves) == 8
