import torch

from swin.engine.parallel import ranks as serialization
from tests.support import assert_equal


def test_tensors_travel_beside_the_outline_and_once_each():
    large, turned = torch.randn(100_000), torch.arange(6).reshape(2, 3).t()
    value = {"a": large, "b": {"again": large, "turned": turned, "step": torch.tensor(3.0)}, "n": 7}
    outline, tensors = serialization.pack(value)
    assert len(outline) < 1000 and len(tensors) == 3

    arrived = serialization.unpack(outline, lambda empty: empty.copy_(tensors.pop(0)))
    assert_equal(arrived, value)
    assert arrived["a"] is arrived["b"]["again"] and not tensors
