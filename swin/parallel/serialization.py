"""Objects for other ranks, with their tensors apart.

torch's object collectives hold several copies of all that they carry, which a checkpoint is too
large for. So they carry only an outline, and each tensor follows on its own.
"""

from __future__ import annotations

import io
import pickle
from typing import Any, Callable

import torch
from torch import Tensor


def pack(value: Any) -> tuple[bytes, list[Tensor]]:
    """The outline, and the host tensors in the order in which `unpack` asks for them."""
    tensors: dict[int, Tensor] = {}

    class Packer(pickle.Pickler):
        def persistent_id(self, item: Any) -> Any:
            if not isinstance(item, Tensor):
                return None
            tensors[id(item)] = item
            return id(item), tuple(item.shape), item.dtype

    file = io.BytesIO()
    Packer(file).dump(value)
    return file.getvalue(), [tensor.detach().contiguous() for tensor in tensors.values()]


def unpack(outline: bytes, receive: Callable[[Tensor], object]) -> Any:
    """`receive` fills an empty tensor with the next one."""
    tensors: dict[int, Tensor] = {}

    class Unpacker(pickle.Unpickler):
        def persistent_load(self, note: Any) -> Tensor:
            key, shape, dtype = note
            if key not in tensors:
                tensors[key] = torch.empty(shape, dtype=dtype)
                receive(tensors[key])
            return tensors[key]

    return Unpacker(io.BytesIO(outline)).load()
