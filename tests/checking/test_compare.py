import copy
import math

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

from swin.inference.check import Target, compare
from tests.support import V2, cli


@pytest.fixture
def lstm():
    torch.manual_seed(0)
    return nn.LSTM(5, 7, num_layers=2, bidirectional=True)


def inputs(dtype):
    packed = pack_padded_sequence(torch.randn(6, 3, 5).to(dtype), [2, 6, 4], enforce_sorted=False)
    return [packed, (torch.randn(4, 3, 7).to(dtype), torch.randn(4, 3, 7).to(dtype))]


@pytest.mark.parametrize("given", [torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize(
    "weights, low, high", [(torch.float64, 0, 1e-5), (torch.bfloat16, 1e-4, 0.05)]
)
def test_a_packed_lstm_with_inputs_of_another_type(lstm, given, weights, low, high):
    errors = compare(lstm, inputs(given), Target(dtype=weights))
    assert low < min(errors) and max(errors) < high
    assert lstm.weight_ih_l0.dtype == torch.float32 and lstm.weight_ih_l0.grad is None


def test_a_fault_in_a_nested_output_or_only_in_backward_is_found(lstm):
    nested, backward = copy.deepcopy(lstm), copy.deepcopy(lstm)
    nested.register_forward_hook(lambda _, __, out: (out[0], (out[1][0], out[1][1] * 1.1)))
    assert compare(lstm, inputs(torch.float32), Target(), nested).forward == pytest.approx(
        0.1, rel=1e-3
    )
    backward.weight_hh_l1_reverse.register_hook(lambda grad: grad * math.nan)
    assert compare(lstm, inputs(torch.float32), Target(), backward) == (0, math.inf)


@pytest.mark.parametrize("precision", ["float", "bfloat16", "half"])
@pytest.mark.parametrize("opts", [[], V2], ids=["v1", "v2"])
def test_check_passes_on_the_cpu(tiny, precision, opts):
    result = cli("check", "--cfg", tiny, "--json", "--opts", "PRECISION", precision, *opts)
    rows = {row["unit"]: row for row in result.json()["units"]}
    assert list(rows)[0] == "patch_embed" and rows["update 3"]["backward"] is not None
    assert (rows["layers.1.blocks.0.mlp"]["forward"] > 1e-5) == (precision != "float")
    assert torch.__version__ in result.err
