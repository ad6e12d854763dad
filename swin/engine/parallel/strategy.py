"""Data parallelism, in which each rank holds a whole replica of the model or a shard of one."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Callable, Iterable, Iterator, Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from swin.data.batch import Batch
from swin.engine.parallel.ranks import Ranks
from swin.errors import InputError
from swin.model.geometry import ceil_div
from swin.utils import compat

if TYPE_CHECKING:
    from swin.engine.base import RuntimeOptions
    from swin.engine.stage import StageModule

Transform = Callable[[Tensor], Tensor]
BY_PARAMETER = ("model", "weights", "optimizer", "loss")  # the parts of a state with tensors


class Strategy:
    """Spreads a model and its batches over ranks.

    This class keeps a replica on each rank, and averages their gradients with torch's DDP. Its
    subclasses divide each replica among several ranks.
    """

    shards: Shards | None = None  # set if this rank holds only some rows of each parameter
    _peers: Any = None  # the group of the ranks that run this stage, if that is not all ranks

    def __init__(
        self, stage: StageModule, ranks: Ranks, runtime: RuntimeOptions, device: torch.device
    ) -> None:
        self.module: Any = stage  # or its wrapper, which runs the training passes
        self.chunk = runtime.chunk or runtime.micro_batch  # samples in one forward pass
        self._stage: Any = stage
        self._ranks = ranks
        self._runtime = runtime
        self._device = device
        self._stage_count = len(runtime.stages) or 1
        self.dp_rank, self._stage_index = divmod(ranks.rank, self._stage_count)
        self.dp_size = ranks.world_size // self._stage_count
        self._in_first_replica = self.dp_rank < (runtime.shard_size or 1)

    def place(self) -> dict[str, nn.Parameter]:
        """Move this rank's part of the model to the device, and return its parameters by name."""
        self._stage.to(self._device)
        return {name: p for name, p in self._stage.model.named_parameters() if p.numel()}

    def trained(self) -> list[nn.Parameter]:
        """Return this rank's trainable parameters, whose `.grad` is filled by `accumulate`."""
        return [parameter for parameter in self._stage.parameters() if parameter.requires_grad]

    def connect(self, scaled: Transform, blank: Batch) -> None:
        """Prepare for training, by wrapping the model in DDP if there are several replicas.

        `scaled` multiplies a loss by the loss scale. `blank` is a dummy batch for a warm-up pass.
        """
        self._scaled = scaled
        if self.dp_size > 1:
            self.module = DistributedDataParallel(
                self._stage, gradient_as_bucket_view=True, **compat.DDP_WITHOUT_BUFFER_SYNC
            )
            # DDP regroups its buckets after its first backward pass, which changes the order of
            # its sums. Getting that over with makes the step after a resume like any other.
            self.accumulate(blank)

    def accumulate(self, batch: Batch) -> Tensor:
        """Accumulate the gradients of the global mean loss, and return this rank's summed loss."""
        parts = batch.split(self.chunk)
        total = torch.zeros_like(batch.weights[0])
        for part in parts:
            # Only DDP waits for the last chunk. Under FSDP, waiting gradients would stay unsharded.
            waits = isinstance(self.module, DistributedDataParallel) and part is not parts[-1]
            with self.module.no_sync() if waits else contextlib.nullcontext():
                loss = self.module(part.images, part).sum()
                self._scaled(loss / len(batch.weights)).backward()
            total += loss.detach()
        return total

    def grad_norm(self, grads: list[Tensor]) -> Tensor:
        """Return the L2 norm of `grads`, or 0 on a rank outside the first model replica.

        The squares of all ranks' results then add up to the square of the global gradient norm.
        """
        if not (grads and self._in_first_replica):
            return torch.zeros((), device=self._device)
        return torch.stack(torch._foreach_norm(grads)).norm()

    def share_buffers(self, buffers: Iterable[Tensor]) -> None:
        """Overwrite `buffers` with the first replica's values, as checkpoints save only those."""
        if self.dp_size > 1:
            for buffer in buffers:
                dist.broadcast(buffer, self._stage_index, self._peers)

    def broadcast_batch(self, batch: Batch) -> Batch:
        """Return the batch. In a pipeline, first send its targets to the later stages' ranks."""
        return batch

    def forward_eval(self, images: Tensor, run: Transform) -> Tensor:
        """Return the whole model's output, where `run` is this rank's part of the model."""
        return run(images)

    def passes_to_match(self, passes: int) -> int:
        """Return how many dummy forward passes this rank must add to its `passes` real ones.

        Under FSDP, ranks exchange parameters in every pass, so all must make the same number.
        """
        return 0

    @contextlib.contextmanager
    def running(self, unit: str) -> Iterator[None]:
        """Under FSDP, temporarily gather the parameters of the layer `unit`, so that it can run."""
        yield

    def gather(self, rank_state: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """Combine every rank's `rank_state()` into the full training state, on the main rank."""
        return rank_state() if self._in_first_replica else {}

    def local_state(self, state: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return the checkpoint `state`, with each tensor cut to this rank's shard under FSDP."""
        return state


@dataclass(frozen=True)
class Shards:
    """An FSDP process group, whose ranks each hold one slice along dim 0 of every parameter."""

    group: Any
    size: int
    index: int  # of this rank in the group
    full_shapes: dict[Tensor, torch.Size] = field(default_factory=dict)  # by this rank's shard

    def rows(self, full: Tensor, index: int) -> Tensor:
        """Return the slice of `full` along dim 0 that rank `index` holds, which may be empty."""
        count = ceil_div(len(full), self.size)
        return full[index * count : (index + 1) * count]

    def collect(self, shard: Tensor, shape: Sequence[int], owner: int) -> Tensor | None:
        """Gather every rank's `shard` into a tensor of `shape` on rank `owner`. Others get None."""
        if self.index != owner:
            if shard.numel():
                dist.send(shard.contiguous(), group=self.group, group_dst=owner)
            return None
        full = shard.new_empty(shape)
        for index in range(self.size):
            rows = self.rows(full, index)
            if index == owner:
                rows.copy_(shard)
            elif rows.numel():
                dist.recv(rows, group=self.group, group_src=index)
        return full

    def scatter(self, full: Tensor | None, shard: Tensor, owner: int) -> None:
        """Fill each rank's `shard` from the full tensor, which only the rank `owner` has."""
        if full is None:
            if shard.numel():
                dist.recv(shard, group=self.group, group_src=owner)
            return
        for index in range(self.size):
            rows = self.rows(full, index)
            if index == owner:
                shard.copy_(rows)
            elif rows.numel():
                dist.send(rows.to(shard.dtype).contiguous(), group=self.group, group_dst=index)

    def apply_to_full(
        self, function: Callable[[Tensor], Tensor], shards: list[Tensor], shapes: list[torch.Size]
    ) -> None:
        """Gather each sharded tensor, apply `function`, and write the result back into the shards.

        The ranks share the work, by taking one tensor each.
        """
        for start in range(0, len(shards), self.size):
            turn = range(start, min(start + self.size, len(shards)))
            collected = [self.collect(shards[n], shapes[n], n - start) for n in turn]
            results = [None if full is None else function(full) for full in collected]
            for n, result in zip(turn, results):
                self.scatter(result, shards[n], n - start)

    def norms(self, shards: list[Tensor]) -> Tensor:
        """Return the norm of each sharded tensor, taken over all of its shards."""
        squares = torch.stack([shard.norm() for shard in shards]).square()
        dist.all_reduce(squares, group=self.group)
        return squares.sqrt()


class Sharded(Strategy):
    """Shards the parameters with `fully_shard`, over each `shard_size` consecutive ranks.

    The backend gets this rank's shards as ordinary parameters that share FSDP's storage, so its
    optimizer, EMA, clipping and loss scaler never meet a DTensor. Only rank 0's model needs values.
    """

    shards: Shards

    def place(self) -> dict[str, nn.Parameter]:
        from torch.distributed.device_mesh import init_device_mesh

        size = self._runtime.shard_size
        shape = self._ranks.world_size // size, size
        mesh = init_device_mesh(self._device.type, shape, mesh_dim_names=("replica", "shard"))
        self.shards = Shards(mesh.get_group("shard"), size, self._ranks.rank % size)
        self._shard(mesh if self._ranks.world_size > size else mesh["shard"])
        self._sharded: dict[str, Any] = dict(self._stage.model.named_parameters())
        self._local = {
            name: nn.Parameter(sharded.detach().to_local(), sharded.requires_grad)
            for name, sharded in self._sharded.items()
        }
        for name, shard in self._local.items():
            self.shards.full_shapes[shard] = self._sharded[name].shape
        return self._local

    def _shard(self, mesh: Any) -> None:
        """Apply FSDP to rank 0's weights a block at a time, so no other rank holds them all."""
        from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method

        stage, model = self._stage, self._stage.model
        # Nothing below a block is a group, as ranks skip different branches of it.
        units = [unit for unit in model.arch.unit_names if unit.startswith("layers.")]
        self._groups = {_group_of(unit): model.get_submodule(_group_of(unit)) for unit in units}
        for value in model.state_dict(keep_vars=True).values():
            if not isinstance(value, nn.Parameter):
                dist.broadcast(value, 0, self._ranks.host_group)
        names = [name for name, _ in model.named_parameters(remove_duplicate=False)]
        for group, module in self._groups.items():
            self._receive(model, [name for name in names if name.startswith(f"{group}.")])
            fully_shard(module, mesh=mesh)
        self._receive(model, [name for name in names if not name.startswith("layers.")])
        stage.to(self._device)
        outside_model = set(stage.parameters()) - set(model.parameters())  # such as a teacher's
        fully_shard(stage, mesh=mesh, ignored_params=outside_model)
        register_fsdp_forward_method(stage, "infer")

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

    def trained(self) -> list[nn.Parameter]:
        return [shard for shard in self._local.values() if shard.requires_grad and shard.numel()]

    def connect(self, scaled: Transform, blank: Batch) -> None:
        self._scaled = scaled
        # In its first pass, FSDP may move a shard that it has to pad.
        self.accumulate(blank)
        for name, shard in self._local.items():
            shard.data = self._sharded[name].detach().to_local()
            shard.grad = None

    def accumulate(self, batch: Batch) -> Tensor:
        total = super().accumulate(batch)
        for name, sharded in self._sharded.items():
            if sharded.grad is not None:
                self._local[name].grad = sharded.grad.to_local()
                sharded.grad = None
        return total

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
        # A shared parameter is stored under each of its names.
        parameters = dict(self._stage.model.named_parameters(remove_duplicate=False))

        def collect(name: str, shard: Tensor) -> Tensor | None:
            if name not in parameters:  # a buffer
                return shard
            # The mesh's group may be a caller's NCCL, which takes no tensor from the host.
            full = self.shards.collect(shard.to(self._device), parameters[name].shape, 0)
            return None if full is None else full.cpu()

        state = _map_tensors(super().gather(rank_state), collect)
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
    """Return the name of the module that FSDP wraps for the layer named `unit`.

    Half a block, such as `layers.0.blocks.1.attn`, gives its block. Other names are unchanged.
    """
    return ".".join(unit.split(".")[:4])


def _map_tensors(state: Mapping[str, Any], change: Callable[[str, Tensor], Any]) -> dict[str, Any]:
    """Return a training state with each tensor replaced by `change(parameter's name, tensor)`.

    That covers the weights, their EMA and the optimizer's state, but no scalars.
    """

    def changed(name: str, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: changed(name, inner) for key, inner in value.items()}
        return change(name, value) if isinstance(value, Tensor) and value.dim() else value

    parts = [part for part in BY_PARAMETER if part in state]
    mapped = {part: {name: changed(name, v) for name, v in state[part].items()} for part in parts}
    return {**state, **mapped}
