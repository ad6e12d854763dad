"""This module opens and configures an NVIDIA GPU."""

from __future__ import annotations

import contextlib
from typing import Iterator

import torch

from swin.devices.base import Device, claim
from swin.devices.capabilities import BFLOAT16, MIXED_HALF, Precision
from swin.errors import DeviceMissing
from swin.parallel.ranks import Ranks
from swin.utils import host


class Cuda(Device):
    """The NVIDIA GPU that belongs to this rank."""

    name = "cuda"
    collectives = "cpu:gloo,cuda:nccl"
    streams = torch.cuda
    fused_adamw_can_skip = True

    def __init__(self, ranks: Ranks) -> None:
        if not torch.cuda.is_available():
            found = "finds no GPU" if torch.version.cuda else "was built without CUDA"
            remedy = "Install NVIDIA's driver and a CUDA build of torch"
            raise DeviceMissing("cuda", f"torch {torch.__version__} {found}", remedy)
        self.torch_device = claim(torch.cuda, "cuda", ranks)

    @contextlib.contextmanager
    def configured(self, deterministic: bool = False) -> Iterator[None]:
        variables = {"CUBLAS_WORKSPACE_CONFIG": ":4096:8"} if deterministic else {}
        # TF32 is on by default for convolutions, and `float` must mean float32.
        without_tf32 = host.setting(torch.backends.cudnn, "allow_tf32", False)
        with without_tf32, host.default_environment(**variables), super().configured(deterministic):
            yield

    def describe(self) -> str:
        return f"{self.torch_device} ({torch.cuda.get_device_name(self.torch_device)})"

    def default_precision(self, width: int) -> Precision:
        return MIXED_HALF if self.lacks(BFLOAT16) else BFLOAT16

    def lacks(self, precision: Precision) -> str | None:
        if precision == BFLOAT16 and torch.cuda.get_device_capability(self.torch_device)[0] < 8:
            return f"{self.describe()} has no bfloat16"
        return None

    def versions(self) -> dict[str, str]:
        return {"CUDA": str(torch.version.cuda)}
