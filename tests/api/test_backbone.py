import pytest
import torch
from timm.models._features import FeatureGetterNet

import swin
from tests.support.peers import timm_model


@pytest.mark.parametrize("indices", [(0, 1, 2), (1,), (0, -1)])
def test_the_maps_and_their_description_are_timms(best, tmp_path, indices):
    swin.export(best, "timm", tmp_path / "timm.pth")
    theirs = timm_model(swin.load_model(best).arch)
    theirs.load_state_dict(torch.load(tmp_path / "timm.pth"))
    theirs = FeatureGetterNet(theirs, out_indices=indices)
    ours, images = swin.load_model(best, out_indices=indices), torch.randn(2, 3, 32, 32)
    torch.testing.assert_close(ours(images), theirs(images), atol=1e-4, rtol=1e-4)
    assert ours.feature_info.channels() == theirs.feature_info.channels()
    assert ours.feature_info.reduction() == theirs.feature_info.reduction()


def test_any_size_from_call_to_call(tiny):
    backbone = swin.build_model(tiny, out_indices=[1]).train()
    for height, width in [(32, 32), (75, 41), (9, 130)]:
        (found,) = backbone(torch.randn(2, 3, height, width))
        assert found.shape == (2, 16, -(-height // 8), -(-width // 8))
    found.sum().backward()
    assert all(parameter.grad is not None for parameter in backbone.parameters())
    with pytest.raises(swin.InputError, match="from 0 to 2"):
        swin.build_model(tiny, out_indices=[3])
