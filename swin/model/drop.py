"""Stochastic depth: which residual branches are dropped, and the two modules that drop them."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass
from typing import Any, Callable, Iterable

import numpy as np
import torch
from torch import Tensor, nn

from swin.utils import compat
from swin.utils.seeding import Stream, generator

# Each curve maps block i of n to a fraction of the last block's drop rate.
CURVES: dict[str, Callable[[int, int], float]] = {
    "uniform": lambda i, n: 1.0,
    "linear": lambda i, n: i / (n - 1),
    "exp": lambda i, n: 2 ** (i / (n - 1)) - 1,
    "log": lambda i, n: math.log(i + 1) / math.log(n),
    "sin": lambda i, n: math.sin(math.pi * i / (n - 1) / 2),
    "sigmoid": lambda i, n: 1 / (1 + math.exp(-10 * (i / (n - 1) - 0.5))),
    "step": lambda i, n: 0.0,
}


def select_blocks(layers: str, depth: int) -> list[int]:
    """Return the block indices that a slice (`"::2"`) or a list (`"0,4,5"`) selects."""
    expected = f'a slice such as "::2" or a list such as "0,1" of blocks 0 to {depth - 1}'
    try:
        if ":" in layers:
            bounds = [int(part) if part.strip() else None for part in layers.split(":")]
            blocks = list(range(depth)[slice(*bounds)])
        else:
            blocks = [range(depth)[int(part)] for part in layers.split(",")]
    except (ValueError, IndexError, TypeError):
        raise ValueError(expected) from None
    if not blocks:
        raise ValueError(expected)
    return blocks


@dataclass(frozen=True)
class DropSchedule:
    """The stochastic depth settings, which give each block its drop rate."""

    rate: float = 0.0
    curve: str = "linear"
    layers: str = ":"
    whole_blocks: bool = False
    rescale: bool = True
    with_seeds: bool = False  # The mask gets a column of seeds, for blocks with other noise.

    def block_rates(self, depth: int) -> list[float]:
        chosen = select_blocks(self.layers, depth)
        fractions = [CURVES[self.curve](block, depth) for block in range(depth - 1)] + [1.0]
        return [self.rate * fractions[block] if block in chosen else 0.0 for block in range(depth)]

    def draw_mask(self, depth: int, samples: int, rng: np.random.Generator) -> np.ndarray:
        """Draw a float32 [samples, 2 * depth] mask that is 1 where a sample runs a branch.

        The columns alternate between each block's attention and its MLP. `with_seeds` adds a last
        column of integer seeds, from which a block can derive each sample's noise.
        """
        draws = rng.random((samples, depth, 2))
        if self.whole_blocks:
            draws[..., 1] = draws[..., 0]
        rates = [[rate] for rate in self.block_rates(depth)]
        mask = (draws >= rates).reshape(samples, 2 * depth).astype("float32")
        if not self.with_seeds:
            return mask
        seeded = rng.integers(2**24, size=(samples, 2 * depth + 1)).astype("float32")
        seeded[:, :-1] = mask
        return seeded


Layer = Callable[[Tensor], Tensor]

_REMEMBERED_DRAWS = 4096


class Branch:
    """A residual branch around the function `layer`. A subclass may fuse the two in one kernel."""

    def __init__(self, layer: Layer) -> None:
        self.layer = layer

    def added_to(self, x: Tensor, scale: float = 1.0, kept: Tensor | None = None) -> Tensor:
        """Return `x + scale * layer(x)`. Given `kept`, only the samples at those indices change."""
        if kept is None:
            return x + self.layer(x) if scale == 1 else torch.add(x, self.layer(x), alpha=scale)
        kept = kept.to(x.device, non_blocking=True)
        return x.index_add(0, kept, self.layer(x.index_select(0, kept)).to(x.dtype), alpha=scale)


def _call_id() -> int:
    """Draw an id from torch's generator. A call that checkpointing repeats gets the same id."""
    return int(torch.randint(2**62, (), device="cpu"))


def _rank() -> int:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank()
    return int(os.environ.get("RANK", 0))


def ambient_generator() -> np.random.Generator:
    """Return a NumPy generator that follows `torch.manual_seed` but differs between ranks."""
    return generator(_call_id(), Stream.DROP, _rank())


class Drop(nn.Module):
    """The base of the stochastic depth modules. It draws a mask when the caller gives none."""

    _scale: Tensor

    def __init__(
        self,
        rate: float,
        *,
        rescale: bool = True,
        seed: int | None = None,
        drop_in_eval: bool = False,
    ) -> None:
        super().__init__()
        if not 0 <= rate <= 1:
            raise ValueError(f"The drop rate is {rate}; it must be from 0 to 1.")
        self.set_rate(rate, rescale)
        self.seed = seed
        self.drop_in_eval = drop_in_eval
        self._draws = 0
        self._draw_of_call: dict[int, int] = {}

    def set_rate(self, rate: float, rescale: bool) -> None:
        """Set the drop probability. With `rescale`, kept branches are divided by `1 - rate`."""
        self.rate = rate
        self.scale = 1 / (1 - rate) if rescale and rate < 1 else 1.0
        # A compiler treats a float as a constant, and would build a graph for each block's rate.
        self.register_buffer("_scale", torch.tensor(self.scale), persistent=False)

    def extra_repr(self) -> str:
        return f"rate={self.rate:.4g}, scale={self.scale:.4g}"

    @property
    def rate(self) -> float:
        return self._rate

    @rate.setter
    def rate(self, rate: float) -> None:
        self._rate = rate
        self._drops = bool(rate > 0)  # a compiled graph guards on this flag, not on the rate

    @property
    def is_active(self) -> bool:
        return self._drops and (self.training or self.drop_in_eval)

    def draw(self, x: Tensor) -> Tensor:
        """Draw a boolean [batch] mask that is True for the samples of x that are kept."""
        if compat.is_capturing():  # a graph would record NumPy's numbers as constants
            return torch.rand(x.shape[0], device=x.device) >= self.rate
        return torch.from_numpy(self._generator().random(len(x)) >= self.rate)

    def forward(
        self,
        layer: Layer | Branch,
        x: Tensor,
        keep: Tensor | None = None,
        *,
        add: bool = False,
        owners: Iterable[nn.Module] = (),
    ) -> Tensor:
        """Apply `layer` with stochastic depth: dropped samples of x pass through unchanged.

        `keep` is [batch], 1 for a sample that runs the layer, and is drawn at random if None. With
        `add`, the layer's output is added to x. If `layer` is a plain function, `owners` are the
        modules with its parameters, which get zero gradients when every sample is dropped.
        """
        if isinstance(layer, Branch):
            branch = layer
        elif add:
            branch = Branch(layer)
        elif self.is_active:
            branch = Branch(lambda kept: layer(kept) - kept)
        else:
            return layer(x)
        if not self.is_active:
            return branch.added_to(x)
        if keep is None:
            keep = self.draw(x)
        return self._add_kept(branch, x, keep, [layer] if isinstance(layer, nn.Module) else owners)

    def _add_kept(
        self, branch: Branch, x: Tensor, keep: Tensor, owners: Iterable[nn.Module]
    ) -> Tensor:
        mask = keep.to(x.device, x.dtype).reshape(-1, *[1] * (x.dim() - 1))
        if compat.is_only_compiling():
            return x + branch.layer(x).to(x.dtype) * (mask * self._scale)
        return torch.addcmul(x, branch.layer(x).to(x.dtype), mask, value=self.scale)

    def _generator(self) -> np.random.Generator:
        if self.seed is None:
            return ambient_generator()
        # A recomputation runs inside backward, and draws the same id as the call that it repeats.
        call_id = _call_id()
        if torch._C._current_graph_task_id() == -1:
            self._draws += 1
            self._draw_of_call[call_id] = self._draws
            if len(self._draw_of_call) > _REMEMBERED_DRAWS:
                del self._draw_of_call[next(iter(self._draw_of_call))]
        elif call_id not in self._draw_of_call:
            raise RuntimeError(
                "This recomputation cannot find the mask of its forward pass. "
                "Checkpoint with preserve_rng_state=True, or pass the mask as `keep`."
            )
        return generator(self.seed, Stream.DROP, _rank(), self._draw_of_call[call_id])


class NpuDropPath(Drop):
    """Stochastic depth that computes every sample and masks the result, so shapes are static.

    The layer is an argument of each call, so its keys in the `state_dict` do not change.

    Args:
        rate: The probability that a sample skips the layer.
        rescale: Whether to divide the kept samples' branch by `1 - rate`.
        seed: The seed of the masks. With None, they follow `torch.manual_seed`.
        drop_in_eval: Whether to drop samples in eval mode too.

    Example:
        >>> drop = NpuDropPath(0.1)
        >>> y = drop(layer, x, add=True)  # x + layer(x) / 0.9 for the kept samples, else x
    """


class LayerDropout(Drop):
    """Stochastic depth that saves time by computing only the kept samples.

    If you pass a mask as `keep`, leave it on the host, or each call waits for the device.

    Args:
        rate: The probability that a sample skips the layer.
        rescale: Whether to divide the kept samples' branch by `1 - rate`.
        seed: The seed of the masks. With None, they follow `torch.manual_seed`.
        drop_in_eval: Whether to drop samples in eval mode too.

    Example:
        >>> drop = LayerDropout(0.1, rescale=False, seed=0)
        >>> y = drop(layer, x)  # layer(x) for the kept samples, else x
        >>> y = drop(layer, x, add=True)  # x + layer(x) for the kept samples, else x
    """

    def _add_kept(
        self, branch: Branch, x: Tensor, keep: Tensor, owners: Iterable[nn.Module]
    ) -> Tensor:
        if compat.is_capturing():  # a captured graph needs static shapes
            return super()._add_kept(branch, x, keep, owners)
        kept = keep.nonzero().squeeze(1)
        if len(kept) == len(x):
            return branch.added_to(x, self.scale)
        if len(kept) == 0:
            return _ZeroGradients.apply(x, *(p for owner in owners for p in owner.parameters()))
        return branch.added_to(x, self.scale, kept)


class _ZeroGradients(torch.autograd.Function):
    """An identity that gives zero gradients to the parameters of a skipped layer.

    Without a gradient, DDP would wait for those parameters and AdamW would skip them.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, *parameters: Tensor) -> Tensor:
        ctx.save_for_backward(*parameters)
        return x.clone()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, ...]:
        return (grads[0], *map(torch.zeros_like, ctx.saved_tensors))
