"""The processes of a job, as torchrun starts them. With one process, nothing is sent."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
from dataclasses import dataclass, field
from typing import Any, Callable, Iterator, Sequence, TypeVar

import torch
import torch.distributed as dist

from swin.errors import InputError, RunError
from swin.parallel import serialization
from swin.utils import host

T = TypeVar("T")

_JOINS = itertools.count()


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_world_size: int = 1
    # Asked before a device is opened, as torch_npu may then pin this thread to one core.
    cpus: frozenset[int] = field(default_factory=host.cpus, compare=False)

    @classmethod
    def from_environment(cls) -> Ranks:
        found = {name: os.environ.get(name, "") for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK")}
        if found["WORLD_SIZE"] in ("", "1"):
            return cls()
        if not (all(map(str.isdecimal, found.values())) and "MASTER_ADDR" in os.environ):
            raise InputError(
                f"The environment has {found}, which is only part of what a launcher sets. "
                "Start the job with torchrun, or unset WORLD_SIZE."
            )
        rank, world_size, local_rank = map(int, found.values())
        return cls(
            rank, world_size, local_rank, int(os.environ.get("LOCAL_WORLD_SIZE", world_size))
        )

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @contextlib.contextmanager
    def joined(self, collectives: str) -> Iterator[None]:
        """`collectives` names gloo for host tensors, and the device's library for its own."""
        if self.world_size == 1 or dist.is_initialized():  # the latter by a caller of the API
            yield
            return
        if "TORCHELASTIC_RUN_ID" in os.environ:
            host.die_with_parent()
        store = next(dist.rendezvous("env://"))[0]
        if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
            # torchrun's store outlives a restart, and still holds the dead ranks' addresses.
            restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
            store = dist.PrefixStore(f"{restarts}/{next(_JOINS)}", store)
        dist.init_process_group(
            collectives, store=store, rank=self.rank, world_size=self.world_size
        )
        yield
        # Not after a failure: it would wait for ranks that never come.
        self.sum([0])
        dist.destroy_process_group()

    def sum(self, values: Sequence[float]) -> list[float]:
        """In float64 on the host, which an NPU could not reduce."""
        return self._reduce(values, "SUM")

    def max(self, values: Sequence[float]) -> list[float]:
        return self._reduce(values, "MAX")

    def _reduce(self, values: Sequence[float], operation: str) -> list[float]:
        if self.world_size == 1:
            return list(values)
        reduced = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(reduced, getattr(dist.ReduceOp, operation))
        return reduced.tolist()

    def all_gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value)
        return values

    def gather(self, value: T) -> list[T]:
        """Every rank's value on the first rank; nothing on the others."""
        outline, tensors = (b"", []) if self.is_main else serialization.pack(value)
        outlines = [outline] * self.world_size if self.is_main else []
        if self.world_size > 1:
            dist.gather_object(outline, outlines or None)
        for tensor in tensors:
            dist.send(tensor, 0)
        return [
            serialization.unpack(outline, functools.partial(dist.recv, src=rank)) if rank else value
            for rank, outline in enumerate(outlines)
        ]

    def broadcast(self, work: Callable[[], T]) -> T:
        """The first rank does the work. All get its result, or its refusal."""
        if self.world_size == 1:
            return work()
        outcome: list[Any] = [None, None]
        if self.is_main:
            try:
                outcome[0] = work()
            except (InputError, RunError) as error:
                outcome[1] = error
        outline, tensors = serialization.pack(outcome)
        outlines = [outline]
        dist.broadcast_object_list(outlines)
        for tensor in tensors:
            dist.broadcast(tensor, 0)
        if not self.is_main:
            outcome = serialization.unpack(outlines[0], functools.partial(dist.broadcast, src=0))
        if outcome[1]:
            raise outcome[1]
        return outcome[0]
