"""The processes of a job, as torchrun starts them. With one process, nothing is sent."""

from __future__ import annotations

import contextlib
import functools
import os
from dataclasses import dataclass
from typing import Any, Callable, Iterator, Sequence, TypeVar

import torch
import torch.distributed as dist

from swin import host
from swin.backends import parcels
from swin.errors import InputError, RunError

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    count: int = 1
    local_rank: int = 0
    local_count: int = 1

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
        rank, count, local_rank = map(int, found.values())
        return cls(rank, count, local_rank, int(os.environ.get("LOCAL_WORLD_SIZE", count)))

    @property
    def leads(self) -> bool:
        return self.rank == 0

    @contextlib.contextmanager
    def joined(self, collectives: str) -> Iterator[None]:
        """`collectives` names gloo for host tensors, and the device's library for its own."""
        if self.count == 1:
            yield
            return
        if "TORCHELASTIC_RUN_ID" in os.environ:
            host.die_with_parent()
        store = next(dist.rendezvous("env://"))[0]
        if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
            # torchrun's store outlives a restart, and still holds the dead ranks' addresses.
            store = dist.PrefixStore(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"), store)
        dist.init_process_group(collectives, store=store, rank=self.rank, world_size=self.count)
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
        if self.count == 1:
            return list(values)
        reduced = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(reduced, getattr(dist.ReduceOp, operation))
        return reduced.tolist()

    def exchange(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(values, value)
        return values

    def collect(self, value: T) -> list[T]:
        """Every rank's value on the first rank; nothing on the others."""
        outline, tensors = (b"", []) if self.leads else parcels.pack(value)
        outlines = [outline] * self.count if self.leads else []
        if self.count > 1:
            dist.gather_object(outline, outlines or None)
        for tensor in tensors:
            dist.send(tensor, 0)
        return [
            parcels.unpack(outline, functools.partial(dist.recv, src=rank)) if rank else value
            for rank, outline in enumerate(outlines)
        ]

    def from_leader(self, work: Callable[[], T]) -> T:
        """The first rank does the work. All get its result, or its refusal."""
        if self.count == 1:
            return work()
        outcome: list[Any] = [None, None]
        if self.leads:
            try:
                outcome[0] = work()
            except (InputError, RunError) as error:
                outcome[1] = error
        outline, tensors = parcels.pack(outcome)
        outlines = [outline]
        dist.broadcast_object_list(outlines)
        for tensor in tensors:
            dist.broadcast(tensor, 0)
        if not self.leads:
            outcome = parcels.unpack(outlines[0], functools.partial(dist.broadcast, src=0))
        if outcome[1]:
            raise outcome[1]
        return outcome[0]
