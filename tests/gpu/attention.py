"""The Triton attention against the plain path, on a GPU or in Triton's interpreter."""

import copy
import random

import pytest
import torch

from swin import InputError, kernels
from swin.inference.check import Target, compare
from swin.kernels import triton_attention
from swin.kernels.formulas import MASKED, attend_in_place
from swin.model import SwinTransformer
from swin.model.architecture import Architecture
from swin.model.attention import DotProductAttention
from swin.model.blocks.v2 import CosineAttention
from swin.model.windows import Windows
from tests.gpu.device import DEVICE, ON_GPU, needs_gpu
from tests.support import randomised, relative

TOLERANCE = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}
DTYPES = [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=needs_gpu)]


def inputs(size, window, shifted, dtype, batch=1, heads=2, width=32):
    generator = torch.Generator(DEVICE).manual_seed(0)
    windows = Windows(size, window, shifted).to(DEVICE)
    tokens, channels = window[0] * window[1], heads * width
    qkv, bias, pull = (
        torch.randn(shape, generator=generator, device=DEVICE)
        for shape in [
            (batch, *windows.padded, 3 * channels),
            (heads, tokens, tokens),
            (batch, *windows.padded, channels),
        ]
    )
    return qkv.to(dtype), bias, windows, pull.to(dtype)


def results(attend, qkv, bias, windows, pull):
    """The output, and the gradients of the queries, keys, values and bias."""
    qkv, bias = qkv.detach().requires_grad_(), bias.detach().requires_grad_()
    out = attend(qkv, bias, windows, 0.2)
    d_qkv, d_bias = torch.autograd.grad(out, [qkv, bias], pull.to(out.dtype))
    return [out.detach(), *d_qkv.chunk(3, -1), d_bias]


def plain(qkv, bias, windows, scale):
    return attend_in_place(qkv.double(), bias.double(), windows.tokens, windows.regions, scale)


def error(*given):
    found, expected = results(triton_attention.attention, *given), results(plain, *given)
    errors = [relative(a.double(), b.double()) for a, b in zip(found, expected)]
    return torch.tensor(errors).max()  # Python's `max` would pass over a NaN


def layer(version, size, window, shifted, setting):
    arch = Architecture(
        version, size, 1, embed_dim=32, depths=(2,), num_heads=(1,), window_size=window
    )
    attention = DotProductAttention if version == 1 else CosineAttention
    module = randomised(attention(arch, 0, shifted, 0.0))
    module.kernels = setting
    return module


def tiny_models(version=1):
    arch = Architecture(
        version, (8, 16), 2, embed_dim=16, depths=(2,), num_heads=(1,), window_size=4
    )
    models = [randomised(SwinTransformer(arch, kernels=name)) for name in ("triton", "plain")]
    images = torch.randn(1, 3, 8, 16, generator=torch.Generator().manual_seed(0))
    return [model.to(DEVICE) for model in models], images.to(DEVICE)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("window", [7, 8, 12, 16])
def test_each_precision(window, dtype):
    given = inputs(
        (window, 2 * window), (window, window), True, dtype, heads=2 if window < 12 else 1
    )
    assert given[2].mask is not None
    assert error(*given) < TOLERANCE[dtype]


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("window", [7, 8, 12, 16])
@pytest.mark.parametrize(
    "case", [pytest.param("unshifted", marks=needs_gpu), "shifted", "padded", "shrunk"]
)
def test_a_layer_and_all_its_parameters(version, window, case, monkeypatch):
    if not ON_GPU:  # the tiles of half precision, held to the tolerance of float32
        monkeypatch.setattr(triton_attention, "_SMALL_BLOCK", triton_attention._BLOCK)
    size = {
        "unshifted": (window, 2 * window),
        "shifted": (2 * window, 2 * window),
        "padded": (window + 1, window + 3),
        "shrunk": (window - 2, window - 3),
    }[case]
    expected, found = (
        layer(version, size, window, case != "unshifted", name) for name in ("plain", "triton")
    )
    windows = found.windows
    assert any(windows.shift) == (case in ("shifted", "padded"))
    assert (windows.padded != size) == (case == "padded")
    assert (windows.window != (window, window)) == (case == "shrunk")
    x = torch.randn(1, *size, 32, generator=torch.Generator().manual_seed(0))
    assert max(compare(expected, [x], Target(torch.device(DEVICE)), found.to(DEVICE))) < 1e-4


@pytest.mark.parametrize("seed", range(4))
def test_any_shape_with_several_windows_for_a_program(seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(triton_attention, "_PROGRAMS", rng.choice([1, 7]))
    window = rng.randint(2, 6), rng.randint(2, 9)
    size = window[0] + rng.randint(0, 3), window[1] + rng.randint(1, 3)
    dtype = [torch.float32, torch.float16][seed % 2]
    shape = {"batch": 2, "heads": rng.randint(2, 3), "width": rng.choice([5, 17, 48, 80])}
    assert error(*inputs(size, window, True, dtype, **shape)) < TOLERANCE[dtype]


def test_scores_far_from_zero():
    """V2's reach 116, and a tile may hold masked keys only."""
    qkv, bias, windows, pull = inputs((7, 14), (7, 7), True, torch.float32, heads=1)
    for offset in (-200, 200):
        assert error(3 * qkv, bias + offset, windows, pull) < 1e-4


def test_an_empty_batch():
    given = inputs((4, 8), (4, 4), True, torch.float32, batch=0)
    out, *_, d_bias = results(triton_attention.attention, *given)
    assert out.shape == (0, 4, 8, 64) and not d_bias.any()


def test_the_operators_contract():
    qkv, bias, windows, _ = inputs((4, 8), (4, 4), True, torch.float32, heads=1)
    given = (
        qkv.requires_grad_(),
        bias.requires_grad_(),
        windows.tokens,
        windows.regions,
        0.2,
        MASKED,
    )
    torch.library.opcheck(torch.ops.swin.window_attention.default, given)


def test_second_derivatives():
    models, images = tiny_models()
    found = []
    for model in models:
        x = images.clone().requires_grad_()
        (slope,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        found.append(torch.autograd.grad(slope.square().sum(), x)[0])
    assert relative(*found) < 1e-3


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("setting", ["triton", "fused"])
def test_a_compiled_model_is_one_graph_and_keeps_its_kernels(version, setting):
    (model, expected), images = tiny_models(version)
    model.use_kernels(setting)
    graphs = []

    def backend(graph, examples):
        graphs.append(graph.print_readable(print_output=False))
        return torch._dynamo.lookup_backend("inductor" if ON_GPU else "aot_eager")(graph, examples)

    torch.compiler.reset()
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    for _ in range(2):
        model.zero_grad()
        compiled(images).square().sum().backward()
    (graph,) = graphs
    assert ("swin.window_attention" if setting == "triton" else "scaled_dot_product") in graph
    expected(images).square().sum().backward()
    grads = [torch.cat([p.grad.flatten() for p in m.parameters()]) for m in (model, expected)]
    assert relative(*grads) < 1e-3


def test_what_the_kernels_cannot_do_is_refused():
    (model, _), images = tiny_models()
    with pytest.raises(InputError, match="MODEL.KERNELS.*float64"):
        copy.deepcopy(model).double()(images.double())
    with pytest.raises(InputError, match="MODEL.KERNELS.*128 channels.*160"):
        error(*inputs((4, 4), (4, 4), False, torch.float32, width=160))
    if not ON_GPU:
        with pytest.raises(InputError, match="interpreter.*bfloat16"):
            with torch.autocast("cpu", torch.bfloat16):
                model(images)
    assert "Triton" in kernels.describe("triton", torch.device(DEVICE))


@needs_gpu
@pytest.mark.parametrize("window", [7, 12])
def test_gradients_repeat_to_the_bit(window):
    given = inputs((8 * window, 8 * window), (window, window), True, torch.bfloat16, 32, heads=3)
    first, *others = (results(triton_attention.attention, *given) for _ in range(5))
    assert all(torch.equal(a, b) for other in others for a, b in zip(first, other))
    assert error(*given) < TOLERANCE[torch.bfloat16]


@needs_gpu
def test_a_map_of_more_than_two_billion_elements():
    if torch.cuda.mem_get_info()[0] < 20e9:
        pytest.skip("needs 20 GB")
    qkv, bias, windows, pull = inputs((56, 56), (7, 7), True, torch.bfloat16, heads=3)
    copies = 2**31 // qkv.numel() + 2
    once = results(triton_attention.attention, qkv, bias, windows, pull)
    qkv, pull = (tensor.repeat(copies, 1, 1, 1) for tensor in (qkv, pull))
    *maps, d_bias = results(triton_attention.attention, qkv, bias, windows, pull)
    assert all(torch.equal(many[-1], one[0]) for many, one in zip(maps, once))
    assert relative(d_bias / copies, once[-1]) < 1e-3


@pytest.mark.parametrize("setting", ["fused", "triton"])
def test_the_bias_gradient_past_65535_windows(setting):
    """There torch's efficient attention goes in chunks, and a CUDA grid's second axis ends."""
    chunk, chunks = (1024, 65) if ON_GPU else (2, 2)  # a map is one window
    generator = torch.Generator(DEVICE).manual_seed(0)
    x, pull = torch.randn(2, chunk * chunks, 7, 7, 32, generator=generator, device=DEVICE)
    found, expected = (layer(1, (7, 7), 7, False, name).to(DEVICE) for name in (setting, "plain"))
    with torch.autocast(DEVICE, torch.bfloat16, enabled=ON_GPU):
        out = found(x)
    out.backward(pull.to(out.dtype))
    for part, own in zip(x.split(chunk), pull.split(chunk)):
        expected(part).backward(own)
    grads = [module.relative_position_bias_table.grad for module in (found, expected)]
    assert relative(*grads) < 0.03


def test_a_frozen_bias_keeps_cudnn_out():
    module = layer(1, (14, 14), 7, True, "fused").to(DEVICE)
    module.relative_position_bias_table.requires_grad_(False)
    x, allowed = torch.randn(3, 14, 14, 32, device=DEVICE), []

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.nn.functional.scaled_dot_product_attention:
                allowed.append(torch.backends.cuda.cudnn_sdp_enabled())
            return function(*args, **kwargs or {})

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        with Watch(), torch.autocast(DEVICE, torch.bfloat16):
            module(x)
    assert allowed == [False] and torch.backends.cuda.cudnn_sdp_enabled()
    wanted = "aten::_scaled_dot_product_efficient" if ON_GPU else "aten::_scaled_dot_product_flash"
    assert any(event.name.startswith(wanted) for event in profile.events())
