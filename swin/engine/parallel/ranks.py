"""Communication between the processes that torchrun starts. A single process sends nothing."""

from __future__ import annotations

import contextlib
import functools
import io
import itertools
import os
import pickle
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, Callable, Iterator, Sequence, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from swin.errors import InputError, RunError
from swin.utils import host

# Torch's object collectives hold several copies of what they send, which a checkpoint is too large
# for. So they send only pickled metadata, and each tensor follows on its own.


def pack(value: Any) -> tuple[bytes, list[Tensor]]:
    """Pickle `value` without its tensors' data, and return the bytes and those tensors, in order.

    The caller sends each tensor to other ranks separately, and `unpack` rebuilds the value there.
    """
    tensors: dict[int, Tensor] = {}

    class Packer(pickle.Pickler):
        def persistent_id(self, item: Any) -> Any:
            if not isinstance(item, Tensor) or item.is_meta:
                return None
            tensors[id(item)] = item
            return id(item), tuple(item.shape), item.dtype

    file = io.BytesIO()
    Packer(file).dump(value)
    return file.getvalue(), [tensor.detach().contiguous() for tensor in tensors.values()]


def outline(value: Any) -> Any:
    """Return a copy of nested dicts in which every tensor but a scalar is on the meta device."""
    if isinstance(value, dict):
        return {key: outline(inner) for key, inner in value.items()}
    return value.to("meta") if isinstance(value, Tensor) and value.dim() else value


def unpack(metadata: bytes, receive: Callable[[Tensor], object]) -> Any:
    """Rebuild an object from the pickled `metadata` that `pack` returned on another rank.

    `receive` is called with an empty tensor for each of the object's tensors, and must fill it.
    """
    tensors: dict[int, Tensor] = {}

    class Unpacker(pickle.Unpickler):
        def persistent_load(self, tensor_id: Any) -> Tensor:
            key, shape, dtype = tensor_id
            if key not in tensors:
                tensors[key] = torch.empty(shape, dtype=dtype)
                receive(tensors[key])
            return tensors[key]

    return Unpacker(io.BytesIO(metadata)).load()


T = TypeVar("T")

_JOINS = itertools.count()
# The gloo groups of the job that is joined. `host` carries tensors that are on the host, which a
# caller's NCCL group cannot. `patient` waits for one rank's long work, such as fitting a probe.
_GROUPS: dict[str, Any] = {}
_LONGEST_WORK = timedelta(days=7)  # A rank that dies closes its sockets, which ends any wait.


@functools.lru_cache(maxsize=None)
def _store(pid: int, address: Any) -> Any:
    """Return torch.distributed's rendezvous store. The arguments serve only as the cache key.

    The store is opened once for each process. If rank 0 opened it again for a second run, a faster
    rank could still join the old store.
    """
    return next(dist.rendezvous("env://"))[0]


@dataclass(frozen=True)
class Ranks:
    """This process's rank within its job, and the collectives over all ranks."""

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_world_size: int = 1
    # This is read before a device is opened, as torch_npu may then pin this thread to one core.
    cpus: frozenset[int] = field(default_factory=host.cpus, compare=False)

    @classmethod
    def from_environment(cls) -> Ranks:
        variables = {
            name: os.environ.get(name, "") for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK")
        }
        if variables["WORLD_SIZE"] in ("", "1"):
            return cls()
        if not (all(map(str.isdecimal, variables.values())) and "MASTER_ADDR" in os.environ):
            raise InputError(
                f"The environment has {variables}, which is only part of what a launcher sets. "
                "Start the job with torchrun, or unset WORLD_SIZE."
            )
        rank, world_size, local_rank = map(int, variables.values())
        local_world_size = int(os.environ.get("LOCAL_WORLD_SIZE", world_size))
        return cls(rank, world_size, local_rank, local_world_size)

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def host_group(self) -> Any:
        """The gloo process group of all ranks, for CPU tensors, or None outside `joined`."""
        return _GROUPS.get("host")

    @contextlib.contextmanager
    def joined(self, collectives: str) -> Iterator[None]:
        """Join the process group until the context ends. `collectives` is torch's `backend`."""
        if self.world_size == 1 or _GROUPS:
            yield
            return
        is_callers = dist.is_initialized()
        if not is_callers:
            self._join(collectives)
        host_group = dist.new_group(backend="gloo")
        _GROUPS.update(host=host_group, patient=dist.new_group(None, _LONGEST_WORK, "gloo"))
        try:
            yield
            # The rest is skipped after a failure, as it would wait for ranks that never arrive.
            self.sum([0])
            for group in _GROUPS.values() if is_callers else [None]:
                dist.destroy_process_group(group)
        finally:
            _GROUPS.clear()

    def _join(self, collectives: str) -> None:
        if "TORCHELASTIC_RUN_ID" in os.environ:
            host.die_with_parent()
        address = os.environ["MASTER_ADDR"], os.environ.get("MASTER_PORT")
        # The store outlives a call and a restart, and still holds the earlier groups' addresses.
        restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        store = dist.PrefixStore(f"{restarts}/{next(_JOINS)}", _store(os.getpid(), address))
        # An accelerator's collectives keep torch's timeout, as only that detects a hung card.
        timeout: dict[str, Any] = {"timeout": _LONGEST_WORK} if collectives == "gloo" else {}
        dist.init_process_group(
            collectives, store=store, rank=self.rank, world_size=self.world_size, **timeout
        )

    def sum(self, values: Sequence[float]) -> list[float]:
        """Sum each value over all ranks, on the host, as an NPU cannot reduce float64."""
        return self._reduce(values, "SUM")

    def max(self, values: Sequence[float]) -> list[float]:
        """Return the maximum of each value over all ranks."""
        return self._reduce(values, "MAX")

    def _reduce(self, values: Sequence[float], operation: str) -> list[float]:
        if self.world_size == 1:
            return list(values)
        reduced = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(reduced, getattr(dist.ReduceOp, operation), self.host_group)
        return reduced.tolist()

    def all_gather(self, value: T) -> list[T]:
        """Return the list of every rank's value, on every rank."""
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value, _GROUPS.get("patient"))
        return values

    def gather(self, value: T) -> list[T]:
        """Return the list of every rank's value on rank 0, and an empty list on the others."""
        message, tensors = (b"", []) if self.is_main else pack(value)
        messages = [message] * self.world_size if self.is_main else []
        if self.world_size > 1:
            dist.gather_object(message, messages or None, 0, self.host_group)
        for tensor in tensors:
            dist.send(tensor, 0, self.host_group)
        receive = functools.partial(dist.recv, group=self.host_group)
        return [
            unpack(message, functools.partial(receive, src=rank)) if rank else value
            for rank, message in enumerate(messages)
        ]

    def each(self, work: Callable[[], T]) -> T:
        """Return this rank's `work()`. If it raises InputError on any rank, raise on every rank.

        `work` must not communicate with other ranks.
        """
        refusal = None
        try:
            result = work()
        except InputError as error:
            refusal = error
        messages = self.all_gather(refusal and str(refusal))
        if refusal:
            raise refusal
        for rank, message in enumerate(messages):
            if message:
                raise InputError(f"On rank {rank}: {message}")
        return result

    def broadcast(self, work: Callable[[], T], for_others: Callable[[Any], T] | None = None) -> T:
        """Call `work` on rank 0 only, and return its result on every rank.

        An InputError or RunError is raised on every rank too. If `for_others` is given, the other
        ranks get `for_others(result)` instead, unless the result is None.
        """
        if self.world_size == 1:
            return work()
        outcome: list[Any] = [None, None]
        if self.is_main:
            try:
                outcome[0] = work()
            except (InputError, RunError) as error:
                outcome[1] = error
        sent = outcome
        if for_others and outcome[0] is not None:
            sent = [for_others(outcome[0]), None]
        message, tensors = pack(sent)
        messages = [message]
        dist.broadcast_object_list(messages, 0, _GROUPS.get("patient"))
        share = functools.partial(dist.broadcast, src=0, group=self.host_group)
        for tensor in tensors:
            share(tensor)
        if not self.is_main:
            outcome = unpack(messages[0], share)
        if outcome[1]:
            raise outcome[1]
        return outcome[0]
