"""Opens and configures an NVIDIA GPU."""

from __future__ import annotations

import contextlib
import re
from typing import Iterator

import torch

from swin.engine.devices.base import BFLOAT16, MIXED_HALF, Device, Precision, claim
from swin.engine.parallel.ranks import Ranks
from swin.errors import DeviceMissing
from swin.utils import compat, host


class Cuda(Device):
    """The NVIDIA GPU that belongs to this rank."""

    name = "cuda"
    collectives = "cpu:gloo,cuda:nccl"
    streams = torch.cuda
    fused_adamw_can_skip = True

    def __init__(self, ranks: Ranks) -> None:
        if not torch.cuda.is_available():
            problem = "finds no GPU" if torch.version.cuda else "was built without CUDA"
            remedy = "Install NVIDIA's driver and a CUDA build of torch"
            raise DeviceMissing("cuda", f"torch {torch.__version__} {problem}", remedy)
        self.torch_device = claim(torch.cuda, "cuda", ranks)
        self._check_build()

    def _check_build(self) -> None:
        """Refuse a GPU that this build of torch has no kernels for."""
        major, minor = capability = torch.cuda.get_device_capability(self.torch_device)
        listings = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
        built = [(kind, (int(first), int(second))) for kind, first, second in listings]
        # A binary runs on the later minors of its major. PTX, named `compute`, runs on all later.
        usable = [version for kind, version in built if version[0] == major or kind == "compute"]
        if not built or any(version <= capability for version in usable):  # ROCm names none
            return
        listed = ", ".join(
            "{}.{}".format(*version) for version in sorted({version for _, version in built})
        )
        build = "CUDA 13 (cu130) or later" if major >= 10 else "CUDA 12.6 (cu126)"
        raise DeviceMissing(
            "cuda",
            f"{self.describe()} has compute capability {major}.{minor}, and torch "
            f"{torch.__version__} has kernels for {listed} only",
            f"Install torch's build for {build}" if major >= 5 else "Use a newer GPU",
        )

    @contextlib.contextmanager
    def configured(self, deterministic: bool = False) -> Iterator[None]:
        # Torch may read this only at the process's first matmul, which a later run depends on.
        environment = host.default_environment(CUBLAS_WORKSPACE_CONFIG=":4096:8")
        with compat.without_tf32(), environment, super().configured(deterministic):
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
