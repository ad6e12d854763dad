"""Where a CPU kernel may stand for several modules. It calls none, so none may be a user's."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as every_module

from swin.model.drop import Branch, Layer
from swin.model.kernels.cpu.branches import Options, Weights, branch

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def is_untouched(module: nn.Module, kind: type) -> bool:
    """Whether calling it would run the `forward` of that class and nothing else."""
    own = vars(module)
    return (
        type(module) is kind
        and not ("forward" in own or any(own[hooks] for hooks in _HOOKS))
        and not any(vars(every_module)[f"_global{hooks}"] for hooks in _HOOKS)
    )


def is_idle(dropout: Any) -> bool:
    return is_untouched(dropout, nn.Dropout) and not (dropout.training and dropout.p)


class FusedBranch(Branch):
    def __init__(self, layer: Layer, norm: Any, weights: Weights, options: Options) -> None:
        super().__init__(layer)
        self._weights = weights._replace(norm=norm.weight, norm_bias=norm.bias)
        self._options = options._replace(eps=norm.eps)

    def added_to(self, x: Tensor, scale: float = 1.0, kept: Tensor | None = None) -> Tensor:
        kept = None if kept is None else kept.cpu()
        return branch(x, self._weights, self._options._replace(scale=scale, kept=kept))
