"""Lists what each kind of device supports, without importing its software."""

from __future__ import annotations

from typing import NamedTuple


class Precision(NamedTuple):
    """The number format of the computation, and that of the stored weights."""

    compute: str
    weights: str

    def __str__(self) -> str:
        return f"[{self.compute}, {self.weights}]"


FLOAT = Precision("float", "float")
BFLOAT16 = Precision("bfloat16", "float")
INT16 = Precision("int16", "float")
MIXED_HALF = Precision("half", "float")
HALF = Precision("half", "half")

# Each approximation that a device may make, with a bound on its relative error in one unit.
TANH_GELU = {"tanh GELU": 1e-3}
HALF_MATMULS = {"float32 multiplied in float16": 1e-2}


class Capabilities(NamedTuple):
    """The precisions, optimizers and execution modes that a kind of device supports."""

    precisions: tuple[Precision, ...] = (FLOAT, BFLOAT16, MIXED_HALF)
    optimizers: tuple[str, ...] = ("adamw", "sgd", "lamb", "muon")
    clipping: tuple[str, ...] = optimizers  # the optimizers for which it can clip gradients
    static_shapes: bool = False
    prefers_masking: bool = False  # skipping dropped samples would launch more kernels
    compiles: bool = False  # it supports torch.compile
    # The vendor compiles the whole update, and one process drives all chips.
    compiles_ahead: bool = False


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
