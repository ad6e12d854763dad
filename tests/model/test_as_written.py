"""A kernel stands in for a layer only while it gives that layer's result."""

import ast
import copy
import importlib.util
import inspect
import logging
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.flop_counter import FlopCounterMode

from swin.kernels import fusing, layers, triton_attention
from swin.model import Block, SwinTransformer, attention, drop, stock, windows
from swin.model.architecture import Architecture
from swin.model.blocks import v1
from swin.model.drop import DropSchedule
from tests.support import distance, randomised, relative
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
    monkeypatch.setattr(stock, "_LOGGED", set())
    monkeypatch.setattr(stock, "_MIRRORED", stock.mirrored_functions())
    monkeypatch.setattr(logging.getLogger(stock.__name__), "warning", found.append)
    return found


@pytest.fixture
def fused_halves(monkeypatch):
    """A list that gets an entry for each call of the fused kernel."""
    calls = []
    kernel = fusing.branch
    monkeypatch.setattr(fusing, "branch", lambda *given: calls.append(1) or kernel(*given))
    return calls


def result(kernels, change=lambda model: None):
    """Return the logits and the gradients of a model, after that change to it."""
    model = randomised(SwinTransformer(ARCH, DropSchedule(0.3), kernels=kernels))
    model(IMAGES, KEEP)  # a change may come after the first call
    torch.manual_seed(0)
    change(model)
    logits = model(IMAGES, KEEP)
    logits.square().sum().backward()
    grads = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {"logits": logits.detach(), **grads}


def test_the_stock_code_matches_its_kernels_and_its_digests(fused_halves, lines):
    digests = {f.__qualname__: stock.digest(f) for f in stock.mirrored_functions()}
    outdated = [f'"{k}": "{v}",' for k, v in digests.items() if stock.DIGESTS.get(k) != v]
    with pytest.MonkeyPatch.context() as patch:
        for function in stock.mirrored_functions():
            patch.setitem(stock._CODE, function, function.__code__)
        assert distance(result("auto"), result("plain")) < 1e-5
    assert len(fused_halves) == 8 and not lines
    assert not outdated, f"The kernels still match. Put into stock.DIGESTS: {' '.join(outdated)}"
    assert digests.keys() == stock.DIGESTS.keys()


def edited(module, source, path):
    """Import other source in the place of a module's."""
    path.write_text(source + "\n\ndef nudged(x):\n    return x * 1.5 if is_float(x) else x\n")
    spec = importlib.util.spec_from_file_location(module.__name__, path)
    twin = importlib.util.module_from_spec(spec)
    twin.is_float = lambda x: isinstance(x, torch.Tensor) and x.is_floating_point()
    spec.loader.exec_module(twin)
    return twin


def each_edit(function):
    """Yield the function's file once for each value that it assigns or returns, scaled."""
    rows = Path(inspect.getfile(function)).read_text().splitlines(keepends=True)
    body, start = inspect.getsourcelines(function)
    for node in ast.walk(ast.parse("".join(rows))):
        if isinstance(node, (ast.Assign, ast.Return)) and 0 <= node.lineno - start < len(body):
            value = node.value
            changed = list(rows)
            ends = [(value.end_lineno, value.end_col_offset), (value.lineno, value.col_offset)]
            for (row, column), text in zip(ends, ["))", "nudged(("]):
                changed[row - 1] = changed[row - 1][:column] + text + changed[row - 1][column:]
            yield "".join(changed)


@pytest.mark.parametrize(
    "owner, name",
    [
        (attention.WindowAttention, "forward"),
        (attention.WindowAttention, "_attend"),
        (attention.DotProductAttention, "project"),
        (windows.Windows, "split"),
        (windows.Windows, "join"),
        (v1.Mlp, "forward"),
        (Block, "forward"),
        (Block, "residual"),
        (drop.Branch, "added_to"),
        (fusing, "pre_norm_branch"),
    ],
)
def test_an_edit_to_any_line_counts_as_under_plain(owner, name, tmp_path, monkeypatch):
    function = getattr(owner, name)
    module = inspect.getmodule(function)
    untouched = result("plain")
    effects = 0
    for number, source in enumerate(each_edit(function)):
        twin = edited(module, source, tmp_path / f"edit{number}.py")
        holder = twin if owner is module else getattr(twin, owner.__name__)
        monkeypatch.setattr(owner, name, getattr(holder, name))
        expected = result("plain")
        effects += distance(expected, untouched) > 1e-3
        for kernels in ("auto", "fused", "gather"):
            assert distance(result(kernels), expected) < 1e-5, (kernels, number)
    assert effects


def test_a_comment_is_no_edit(tmp_path, monkeypatch, fused_halves, lines):
    source = Path(attention.__file__).read_text()
    source = source.replace("        bias = self.pos", "        # Why?\n\n        bias = self.pos")
    twin = edited(attention, source, tmp_path / "commented.py")
    monkeypatch.setattr(Block, "attention_class", twin.DotProductAttention)
    result("auto")
    assert len(fused_halves) == 8 and not lines


def halved(function):
    return lambda *given, **named: function(*given, **named) / 2


@pytest.mark.parametrize(
    "owner, name",
    [
        (attention.DotProductAttention, "forward"),
        (attention.WindowAttention, "_attend"),
        (attention.WindowAttention, "position_bias"),
        (v1.Mlp, "forward"),
        (v1.Mlp, "__call__"),
        (layers.Linear, "forward"),
        (layers.LayerNorm, "forward"),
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
    assert lines and all(f".{name} is edited or replaced" in line for line in lines)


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
    "_attend of one": assign("attn._attend", halved),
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


def test_triton_stands_in_for_stock_attention_only(monkeypatch):
    calls = []

    def kernel(qkv, bias, own, scale):
        calls.append(1)
        return windows.attend_in_place(qkv, bias, own.tokens, own.regions, scale)

    monkeypatch.setattr(triton_attention, "attention", kernel)
    change = CHANGES["_attend of one"]
    assert distance(result("triton", change), result("plain", change)) < 1e-5
    assert len(calls) == 3
    with FlopCounterMode(display=False):
        result("triton")
    assert len(calls) == 3


@pytest.mark.slow
def test_a_compiled_model_sees_a_later_patch(monkeypatch):
    model = randomised(SwinTransformer(ARCH, kernels="fused")).eval()
    block = model.blocks()[1]
    x = torch.randn(2, 8, 8, 8)
    compiled = torch.compile(block, backend="eager", fullgraph=True)
    before = compiled(x)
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
