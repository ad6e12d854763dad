"""Pickle objects for other ranks, leaving out their tensors.

torch's object collectives hold several copies of what they send, and a checkpoint is too large for
that. So they send only the pickled metadata, and each tensor follows on its own.
"""

from __future__ import annotations

import io
import pickle
from typing import Any, Callable

import torch
from torch import Tensor


def pack(value: Any) -> tuple[bytes, list[Tensor]]:
    """Return the pickled metadata, and the host tensors in the order that `unpack` needs."""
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
    """Rebuild a packed object. `receive` must fill an empty tensor with the next one sent."""
    tensors: dict[int, Tensor] = {}

    class Unpacker(pickle.Unpickler):
        def persistent_load(self, tensor_id: Any) -> Tensor:
            key, shape, dtype = tensor_id
            if key not in tensors:
                tensors[key] = torch.empty(shape, dtype=dtype)
                receive(tensors[key])
            return tensors[key]

    return Unpacker(io.BytesIO(metadata)).load()
