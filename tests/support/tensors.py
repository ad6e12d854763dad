"""Compares tensors and state dicts, and gives a model random weights."""

import torch


def assert_equal(a, b, where=""):
    if isinstance(a, dict):
        assert a.keys() == b.keys(), where
        for key in a:
            assert_equal(a[key], b[key], f"{where}/{key}")
    else:
        assert torch.equal(a, b) if isinstance(a, torch.Tensor) else a == b, where


def relative(found, expected):
    return float((found.detach() - expected.detach()).norm() / expected.detach().norm())


def distance(found, expected):
    """Return the relative error over a whole state dict."""
    assert found.keys() == expected.keys()
    return relative(
        *(torch.cat([state[key].flatten() for key in expected]) for state in (found, expected))
    )


def randomised(model, seed=0):
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            if parameter.dim() == 1:
                parameter.copy_(0.1 * noise + name.endswith("weight"))
            else:
                parameter.copy_(noise / parameter[0].numel() ** 0.5)
    return model
