"""Sharding on torch's `fully_shard`: each rank stores a part of every parameter."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, Iterator, Mapping

import torch
import torch.distributed as dist
from torch import Tensor, nn

from swin.data.batch import Batch
from swin.engine.parallel.ranks import Ranks
from swin.engine.parallel.strategy import Shards, Strategy, Transform
from swin.errors import InputError

_BY_PARAMETER = ("model", "weights", "optimizer", "loss")  # the parts of a state with tensors


class Sharded(Strategy):
    """Shards the parameters over each `size` consecutive ranks, which together hold one replica.

    The backend gets this rank's shards as ordinary parameters that share FSDP's storage, so its
    optimizer, EMA, clipping and loss scaler never meet a DTensor. Only rank 0's model needs values.
    """

    shards: Shards

    def __init__(
        self, ranks: Ranks, units: range, chunk: int, size: int, device: torch.device
    ) -> None:
        from torch.distributed.device_mesh import init_device_mesh

        self.dp_rank = ranks.rank
        self.dp_size = ranks.world_size
        self.units = units
        self.chunk = chunk
        self._ranks = ranks
        self._device = device
        self._in_first_replica = ranks.rank < size
        replicas = ranks.world_size // size
        mesh = init_device_mesh(device.type, (replicas, size), mesh_dim_names=("replica", "shard"))
        self._mesh = mesh if replicas > 1 else mesh["shard"]
        self.shards = Shards(mesh.get_group("shard"), size, ranks.rank % size)

    def hold(self, stage: Any, device: torch.device) -> dict[str, nn.Parameter]:
        from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method

        model = stage.model
        # Nothing below a block is a group, as ranks skip different branches of it.
        units = [unit for unit in model.arch.unit_names if unit.startswith("layers.")]
        self._groups = {_group_of(unit): model.get_submodule(_group_of(unit)) for unit in units}
        for value in model.state_dict(keep_vars=True).values():
            if not isinstance(value, nn.Parameter):
                dist.broadcast(value, 0, self._ranks.host_group)
        names = [name for name, _ in model.named_parameters(remove_duplicate=False)]
        for group, module in self._groups.items():
            self._receive(model, [name for name in names if name.startswith(f"{group}.")])
            fully_shard(module, mesh=self._mesh)
        self._receive(model, [name for name in names if not name.startswith("layers.")])
        stage.to(device)
        outside_model = set(stage.parameters()) - set(model.parameters())  # such as a teacher's
        self._stage: Any = fully_shard(stage, mesh=self._mesh, ignored_params=outside_model)
        register_fsdp_forward_method(stage, "infer")

        self._sharded: dict[str, Any] = dict(model.named_parameters())
        self._local = {
            name: nn.Parameter(sharded.detach().to_local(), sharded.requires_grad)
            for name, sharded in self._sharded.items()
        }
        for name, shard in self._local.items():
            self.shards.full_shapes[shard] = self._sharded[name].shape
        return self._local

    def _receive(self, model: nn.Module, names: list[str]) -> None:
        """Replace the named parameters by rank 0's values, on this rank's device."""
        received: dict[Tensor, nn.Parameter] = {}  # a shared parameter stays shared
        for name in names:
            parameter = model.get_parameter(name)
            if not parameter.dim():
                raise InputError(
                    f"TRAIN.SHARD_SIZE (--shard) divides parameters by rows, and {name} is a "
                    "scalar. Give it the shape [1]."
                )
            if parameter not in received:
                if self._ranks.is_main:
                    values = parameter.detach().to(self._device).contiguous()
                else:
                    values = torch.empty(parameter.shape, device=self._device)
                dist.broadcast(values, 0)
                received[parameter] = nn.Parameter(values, parameter.requires_grad)
            owner, _, last = name.rpartition(".")
            setattr(model.get_submodule(owner), last, received[parameter])

    def trained(self, stage: nn.Module) -> list[nn.Parameter]:
        return [shard for shard in self._local.values() if shard.requires_grad and shard.numel()]

    def connect(self, stage: nn.Module, scaled: Transform, blank: Batch) -> None:
        self._scaled = scaled
        # In its first pass, FSDP may move a shard that it has to pad.
        self.accumulate(blank)
        for name, shard in self._local.items():
            shard.data = self._sharded[name].detach().to_local()
            shard.grad = None

    def accumulate(self, batch: Batch) -> Tensor:
        total = torch.zeros_like(batch.weights[0])
        # Each chunk's gradients are reduced at once, as they would otherwise stay unsharded.
        for part in batch.split(self.chunk):
            loss = self._stage(part.images, part).sum()
            self._scaled(loss / len(batch.weights)).backward()
            total += loss.detach()
        for name, sharded in self._sharded.items():
            if sharded.grad is not None:
                self._local[name].grad = sharded.grad.to_local()
                sharded.grad = None
        return total

    def grad_norm(self, grads: list[Tensor]) -> Tensor:
        if not (grads and self._in_first_replica):
            return torch.zeros((), device=self._device)
        return torch.stack(torch._foreach_norm(grads)).norm()

    def forward_eval(self, images: Tensor, run: Transform) -> Tensor:
        outputs = run(images)
        # Without a backward pass the root stays gathered, and would miss any change to its shards.
        self._stage.reshard()
        return outputs

    def passes_to_match(self, passes: int) -> int:
        return int(self._ranks.max([passes])[0]) - passes

    @contextlib.contextmanager
    def running(self, unit: str) -> Iterator[None]:
        group = self._groups.get(_group_of(unit), self._stage)
        group.unshard()
        yield
        group.reshard()

    def gather(self, rank_state: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        if not self._in_first_replica:
            return {}

        def collect(name: str, shard: Tensor) -> Tensor | None:
            if name not in self._local:  # a buffer
                return shard
            # The mesh's group may be a caller's NCCL, which takes no tensor from the host.
            full = self.shards.collect(shard.to(self._device), self._sharded[name].shape, 0)
            return None if full is None else full.cpu()

        state = _map_tensors(rank_state(), collect)
        return state if self._ranks.is_main else {}

    def local_state(self, state: Mapping[str, Any]) -> Mapping[str, Any]:
        def scatter(name: str, full: Tensor) -> Tensor:
            if not self._ranks.is_main:
                full = torch.empty(full.shape, dtype=full.dtype)
            full = full.contiguous()
            dist.broadcast(full, 0, self._ranks.host_group)
            is_sharded = name in self._local
            return self.shards.rows(full, self.shards.index).clone() if is_sharded else full

        return _map_tensors(state, scatter)


def _group_of(unit: str) -> str:
    """Return the name of the module that FSDP wraps for a unit: its block, if it is in one."""
    return ".".join(unit.split(".")[:4])


def _map_tensors(state: Mapping[str, Any], change: Callable[[str, Tensor], Any]) -> dict[str, Any]:
    """Return a training state with each tensor replaced by `change(parameter's name, tensor)`.

    That covers the weights, their EMA and the optimizer's state, but no scalars.
    """

    def changed(name: str, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: changed(name, inner) for key, inner in value.items()}
        return change(name, value) if isinstance(value, Tensor) and value.dim() else value

    parts = [part for part in _BY_PARAMETER if part in state]
    mapped = {part: {name: changed(name, v) for name, v in state[part].items()} for part in parts}
    return {**state, **mapped}
