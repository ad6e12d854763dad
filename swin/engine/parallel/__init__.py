"""Describes how a model and its global batch are divided among the devices."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Layout:
    """A run's parallel layout: its pipeline stages, micro-batch, accumulation and replicas."""

    device: str
    layers: list[int]  # blocks in each stage of the config's split
    stages: list[range]  # the range of units in each stage
    pipelined: bool  # whether each stage runs on a rank of its own
    micro_batch: int
    accumulation: int
    dp_size: int
    shard_size: int = 1  # ranks over which each parameter is divided

    @property
    def is_sharded(self) -> bool:
        return self.shard_size > 1

    @property
    def global_batch(self) -> int:
        return self.micro_batch * self.accumulation * self.dp_size

    def lr_scale(self, reference_batch: int) -> float:
        """Return global batch / `reference_batch`, to scale the learning rate, or 1 if given 0."""
        return self.global_batch / reference_batch if reference_batch else 1.0

    def describe_batch(self) -> str:
        copies = "1 copy" if self.dp_size == 1 else f"{self.dp_size} copies"
        return (
            f"{self.global_batch:,} = batch size {self.micro_batch} x accumulation "
            f"{self.accumulation} x {copies}"
        )
