"""The part of the model that one rank runs: its module, its buffers and its compilation."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, Collection, ContextManager, Mapping

import torch
from torch import Tensor, nn

from swin.data.batch import Batch
from swin.data.transforms.preprocess import Normalize
from swin.engine.base import RuntimeOptions
from swin.engine.devices.base import Device
from swin.kernels.attention import has_kernel
from swin.model import NpuDropPath, SwinTransformer
from swin.model.attention import WindowAttention
from swin.model.blocks import Block, is_custom
from swin.model.drop import Drop
from swin.model.transformer import run_units
from swin.utils import host

if TYPE_CHECKING:
    from swin.objectives.base import Objective


class StageModule(nn.Module):
    """The part of the model that one rank runs, as a module for DDP or FSDP to wrap.

    It takes pixels or the previous rank's activations. It returns activations or, if it has the
    head, each sample's weighted loss.
    """

    def __init__(
        self,
        model: SwinTransformer,
        objective: Objective,
        runtime: RuntimeOptions,
        device: Device,
        rank: int,
    ) -> None:
        super().__init__()
        self.model = model
        self.normalize = Normalize(runtime.mean, runtime.std)
        self.autocast = functools.partial(device.autocast, runtime.precision)
        names = model.arch.unit_names
        stages = runtime.stages or [range(len(names))]
        self.units = units = stages[rank % len(stages)]
        self.units_elsewhere = {name for index, name in enumerate(names) if index not in units}
        self.has_stem = units.start == 0
        self.has_head = units.stop == len(names)
        self.body = model.section(units[:-1] if self.has_head else units)
        self.needs_images = objective.needs_images
        self._model_input = objective.model_input
        if self.has_head:  # Only the last stage moves the objective's tensors to the device.
            self.objective = objective
            self.loss = objective.task.loss  # If the user's loss is a module, it moves and trains.

    def enter(self, x: Tensor, batch: Batch) -> Any:
        """Return the input of this rank's layers: x, normalized if it is the raw images."""
        return self._model_input(self.normalize(x), batch) if self.has_stem else x

    def forward(self, x: Tensor, batch: Batch, auxiliary: Tensor | None = None) -> Any:
        """Run a training micro-batch. `auxiliary` is the auxiliary loss of the earlier stages."""
        self.model.give_seeds(batch.keep)
        with self.autocast():
            x = run_units(self.body, self.enter(x, batch), batch.keep)
            if self.model.arch.block.has_auxiliary_loss:
                if auxiliary is None:
                    auxiliary = torch.zeros_like(batch.weights, requires_grad=True)
                auxiliary = self.model.take_auxiliary_loss(auxiliary.clone())
            if self.has_head:
                losses = self.objective(self.model.head, x, batch)
                return (losses if auxiliary is None else losses + auxiliary) * batch.weights
        x = x.float().contiguous()
        return x if auxiliary is None else (x, auxiliary)

    def infer(self, x: Tensor, batch: Batch) -> Tensor:
        with self.autocast():
            x = run_units(self.body, self.enter(x, batch), None)
            return (self.objective.infer(self.model.head, x, batch) if self.has_head else x).float()


class Buffers:
    """Saves and restores a model's persistent buffers, such as a user's BatchNorm statistics.

    An unmodified Swin has none. `elsewhere` names the layers that other pipeline ranks run, whose
    buffers are left out.
    """

    def __init__(self, model: SwinTransformer, elsewhere: Collection[str]) -> None:
        self._model = model
        self._names: list[str] = []
        self._aliases: dict[str, str] = {}  # a shared parameter's other names -> its first
        first_names = {id(parameter): name for name, parameter in model.named_parameters()}
        for name, value in model.state_dict(keep_vars=True).items():
            if model.unit_of(name) in elsewhere:
                continue
            if not isinstance(value, nn.Parameter):
                self._names.append(name)
            elif first_names[id(value)] != name:
                self._aliases[name] = first_names[id(value)]

    def __bool__(self) -> bool:
        return bool(self._names)

    def tensors(self) -> dict[str, Tensor]:
        """Return the buffers, looked up afresh because a module may have assigned new tensors."""
        state = self._model.state_dict() if self._names else {}
        return {name: state[name] for name in self._names}

    def copies(self) -> dict[str, Tensor]:
        """Return the buffers' present values, which `load` can restore."""
        return {name: tensor.clone() for name, tensor in self.tensors().items()}

    def add_to(self, weights: dict[str, Any]) -> None:
        """Complete the state dict `weights` with the buffers and tied parameters' other names."""
        weights.update({name: tensor.cpu() for name, tensor in self.tensors().items()})
        weights.update({alias: weights[name] for alias, name in self._aliases.items()})

    @torch.no_grad()
    def load(self, weights: Mapping[str, Tensor]) -> None:
        for name, tensor in self.tensors().items():
            tensor.copy_(weights[name])


class LossState:
    """Saves and restores the tensors of a loss that is an `nn.Module`, under the prefix `loss/`."""

    def __init__(self, loss: object) -> None:
        self.module = loss if isinstance(loss, nn.Module) else nn.Module()
        named = self.module.named_parameters()
        self.parameters = {f"loss/{name}": p for name, p in named if p.requires_grad}
        self._first = {name: value.to("cpu", copy=True) for name, value in self._tensors().items()}

    def _tensors(self) -> dict[str, Tensor]:
        return self.module.state_dict(prefix="loss/")

    def state(self) -> dict[str, Tensor]:
        """Return the loss's trainable parameters, and its other tensors that training changed.

        Constants such as class weights are left out, so that a resumed run may set new ones.
        """
        now = {name: value.cpu() for name, value in self._tensors().items()}
        return {
            name: value
            for name, value in now.items()
            if name in self.parameters or not torch.equal(value, self._first[name])
        }

    def load(self, state: Mapping[str, Tensor]) -> set[str]:
        """Load the loss's tensors, and return the names of the parameters that were not loaded.

        A parameter that is missing from `state`, or has another shape, keeps its initial value, as
        `--resume` allows a different loss.
        """
        lacking = set(self.parameters)
        for name, value in self._tensors().items():
            if name in state and state[name].shape == value.shape:
                value.copy_(state[name])
                lacking.discard(name)
        return lacking


# Graphs allowed for each image size. Every stage, shift and mode needs one, and torch's limit is 8.
_VARIANTS = 64


def compiling(
    model: SwinTransformer, units: Collection[str], sizes: int = 1
) -> ContextManager[None]:
    """Apply `torch.compile` to each block in place, so that blocks of one shape share their code.

    `units` names the layers that this rank runs, and `sizes` is the number of image sizes in
    training. The returned context manager raises torch's limit on recompilations.
    """
    import torch._dynamo

    for name, block in model.named_modules():
        if isinstance(block, WindowAttention):  # A compiled call cannot check its tables, or log.
            has_kernel(block)
        if is_custom(block):
            block.compile(dynamic=False)
        if not isinstance(block, Block):
            continue
        is_uncut = f"{name}.attn" in units and f"{name}.mlp" in units
        if is_uncut and isinstance(block.drop_path, NpuDropPath):
            block.compile(dynamic=False)  # or the second stage's shape would make all sizes vary
        else:  # no graph can hold a pipeline's cut, or the choice of the samples to skip
            for layer in block.children():
                if not isinstance(layer, (Drop, nn.LayerNorm)):
                    layer.compile()
    return host.setting(torch._dynamo.config, "cache_size_limit", _VARIANTS * sizes)
