"""The convolutional stem, against torch's layers in a row."""

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import swin
from swin.model import SwinTransformer
from swin.model.architecture import Architecture
from tests.support import randomised, relative

CONV = ["MODEL.STEM", "conv"]


@pytest.mark.parametrize("channels", [1, 3])
def test_it_is_two_convolutions_with_pools_and_is_counted(channels):
    arch = Architecture(1, (32, 24), 4, channels, 5, 64, (1,), (2,), 2, stem="conv")
    stem = randomised(SwinTransformer(arch, kernels="plain")).patch_embed
    first, second = nn.Conv2d(channels, 16, 3, padding=1), nn.Conv2d(16, 64, 3, padding=1)
    nn.ModuleList([first, second]).load_state_dict(stem.convs.state_dict())
    plain = nn.Sequential(first, nn.MaxPool2d(2), nn.GELU(), second, nn.MaxPool2d(2))
    images = torch.randn(1, channels, 32, 24)
    with FlopCounterMode(display=False) as counter:
        found = stem(images)
    assert relative(found, stem.norm(plain(images).permute(0, 2, 3, 1))) < 1e-5
    assert arch.units[0].flops == counter.get_total_flops()
    assert arch.units[0].parameters == sum(p.numel() for p in stem.parameters())
    assert stem(images[..., :29, :21]).shape == found.shape


def test_its_weights_bring_their_stem_and_only_onnx_takes_them(project, tmp_path):
    project.train("--max-steps", 1, opts=CONV).ok()
    last = project.folder() / "last.pth"
    model = swin.load_model(last)
    torch.save(model.state_dict(), tmp_path / "bare.pth")
    images = torch.randn(2, 3, 32, 32)
    bare = swin.load_model(tmp_path / "bare.pth", opts=["DATA.IMG_SIZE", 32])
    assert torch.equal(bare(images), model(images))
    grey = ["MODEL.SWIN.IN_CHANS", 1, "MODEL.PRETRAINED", last]
    assert swin.build_model(swin.load_config("finetune", grey), True).arch.stem == "conv"
    with pytest.raises(swin.InputError, match="MODEL.STEM conv.*onnx"):
        swin.export(last, "official", tmp_path / "out.pth")
    project.train("--max-steps", 2).refused("MODEL.STEM was 'conv'")


def test_a_patch_that_halving_cannot_reach_is_refused(project):
    project.train(opts=[*CONV, "MODEL.SWIN.PATCH_SIZE", 3]).refused("PATCH_SIZE is 3", "MODEL.STEM")


@pytest.mark.parametrize("stem", ["patch", "conv"])
def test_simmim_sees_every_visible_pixel_and_no_hidden_one(stem):
    keys = {"MODEL.STEM": stem, "MODEL.TASK": "simmim", "DATA.MASK_PATCH_SIZE": 8}
    model = randomised(swin.build_model(swin.load_config("quickstart", keys))).eval()
    mask = (torch.rand(2, 8, 8) < 0.5).float()
    images = torch.randn(2, 3, 30, 31, requires_grad=True)
    model(images, mask=mask).square().sum().backward()
    patches = torch.nn.functional.max_pool2d(images.grad.abs().sum(1), 4, ceil_mode=True)
    assert torch.equal(patches == 0, mask == 1)
