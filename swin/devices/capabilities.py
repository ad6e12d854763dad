"""What each kind of device can do, known without its software."""

from __future__ import annotations

from typing import NamedTuple


class Precision(NamedTuple):
    compute: str
    weights: str

    def __str__(self) -> str:
        return f"[{self.compute}, {self.weights}]"


FLOAT = Precision("float", "float")
BFLOAT16 = Precision("bfloat16", "float")
INT16 = Precision("int16", "float")
MIXED_HALF = Precision("half", "float")
HALF = Precision("half", "half")

# Ways to fall short of float32, each with a bound on the relative error that it gives one unit.
TANH_GELU = {"tanh GELU": 1e-3}
HALF_PRODUCTS = {"float32 multiplied in float16": 1e-2}


class Capabilities(NamedTuple):
    precisions: tuple[Precision, ...] = (FLOAT, BFLOAT16, MIXED_HALF)
    optimizers: tuple[str, ...] = ("adamw", "sgd", "lamb", "muon")
    clipping: tuple[str, ...] = optimizers  # those whose gradients it can clip
    static_shapes: bool = False
    prefers_masking: bool = False  # skipping dropped samples would cost it more kernels
    compiles: bool = False  # with torch.compile
    compiles_ahead: bool = False  # one process drives every chip, through a compiler of its own


CAPABILITIES = {
    "cpu": Capabilities(precisions=(FLOAT, BFLOAT16, MIXED_HALF, INT16), compiles=True),
    "cuda": Capabilities(prefers_masking=True, compiles=True),
    "npu": Capabilities(static_shapes=True),
    "ipu": Capabilities(
        precisions=(FLOAT, HALF),
        optimizers=("adamw", "sgd", "lamb"),
        clipping=("adamw",),  # its LAMB takes no limit, and its SGD clips the momentum
        static_shapes=True,
        compiles_ahead=True,
    ),
}
