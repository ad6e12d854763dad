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
MIXED_HALF = Precision("half", "float")
HALF = Precision("half", "half")


class Capabilities(NamedTuple):
    precisions: tuple[Precision, ...] = (FLOAT, BFLOAT16, MIXED_HALF)
    optimizers: tuple[str, ...] = ("adamw", "sgd", "lamb", "muon")
    static_shapes: bool = False
    compiles: bool = False  # with torch.compile
    whole_programs: bool = False  # one process drives every chip, through a compiler of its own


CAPABILITIES = {
    "cpu": Capabilities(compiles=True),
    "cuda": Capabilities(compiles=True),
    "npu": Capabilities(static_shapes=True),
    "ipu": Capabilities(
        precisions=(FLOAT, HALF),
        optimizers=("adamw", "sgd", "lamb"),
        static_shapes=True,
        whole_programs=True,
    ),
}
