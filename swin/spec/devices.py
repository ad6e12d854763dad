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
    fastest_path: str = "gather"  # one of `swin.model.transformer.PATHS`
    compiles: bool = False


CAPABILITIES = {
    "cpu": Capabilities(fastest_path="native", compiles=True),
    "cuda": Capabilities(fastest_path="fused", compiles=True),
    # Any float mask sends the NPU's fused attention down the matmul path, so it gains nothing.
    "npu": Capabilities(static_shapes=True),
    "ipu": Capabilities((FLOAT, HALF), ("adamw", "sgd", "lamb"), True, "plain"),
}
