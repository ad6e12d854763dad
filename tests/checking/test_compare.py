import copy
import math

import pytest
import torch
from torch import nn

from swin.inference.check import Target, compare
from tests.support import V2, cli


@pytest.fixture
def lstm():
    torch.manual_seed(0)
    return nn.LSTM(5, 7, num_layers=2, bidirectional=True)


def inputs():
    return [torch.randn(6, 3, 5), [torch.randn(4, 3, 7), torch.randn(4, 3, 7)]]


def test_an_equal_module_has_no_error_and_gets_no_gradient(lstm):
    assert compare(lstm, inputs(), Target(), copy.deepcopy(lstm)) == (0, 0)
    assert lstm.weight_ih_l0.grad is None


def test_a_fault_in_a_nested_output_or_only_in_backward_is_found(lstm):
    nested, backward = copy.deepcopy(lstm), copy.deepcopy(lstm)
    nested.register_forward_hook(lambda _, __, out: (out[0], (out[1][0], out[1][1] * 1.1)))
    assert compare(lstm, inputs(), Target(), nested)[0] == pytest.approx(0.1, rel=1e-3)
    backward.weight_hh_l1_reverse.register_hook(lambda grad: grad * math.nan)
    assert compare(lstm, inputs(), Target(), backward) == (0, math.inf)


@pytest.mark.parametrize("precision", ["float", "bfloat16", "half"])
@pytest.mark.parametrize("opts", [[], V2], ids=["v1", "v2"])
def test_check_passes_on_the_cpu(tiny, precision, opts):
    result = cli("check", "--cfg", tiny, "--json", "--opts", "PRECISION", precision, *opts)
    rows = {row["unit"]: row for row in result.json()["units"]}
    assert list(rows)[0] == "patch_embed" and rows["update 3"]["backward"] is not None
    assert (rows["layers.1.blocks.0.mlp"]["forward"] > 1e-5) == (precision != "float")
    assert torch.__version__ in result.err


@pytest.mark.slow
def test_the_relus_of_a_detectors_head_raise_no_false_alarm():
    opts = ["PRECISION", "bfloat16", "DATA.IMG_SIZE", 64, "MODEL.PRETRAINED", ""]
    assert cli("check", "--cfg", "detect", "--json", "--opts", *opts).json()["passed"]
