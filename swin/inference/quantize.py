"""An ONNX graph with 8-bit products."""

from __future__ import annotations

import logging
import tempfile
from pathlib import Path
from typing import Iterable

import numpy as np
from torch import Tensor


def quantized(content: bytes) -> bytes:
    """Weights get a scale for each column. Inputs get theirs at each call: no calibration."""
    import onnx
    from onnxruntime.quantization import quantize_dynamic

    graph = onnx.load_from_string(content)
    del graph.graph.value_info[:]  # the quantiser transposes a weight, and trips on its old shape
    with tempfile.TemporaryDirectory() as folder:
        path, before = Path(folder, "int8.onnx"), logging.root.manager.disable
        logging.disable(logging.WARNING)  # its advice is for graphs that were not optimised
        try:
            # With all 8 bits in the weights, a CPU without VNNI would saturate its 16-bit sums.
            quantize_dynamic(graph, path, ["MatMul"], per_channel=True, reduce_range=True)
        finally:
            logging.disable(before)
        return path.read_bytes()


def outputs_of(contents: Iterable[bytes], images: Iterable[Tensor]) -> np.ndarray:
    """[graphs, images, outputs]. One image at a time, as a batch would share its scales."""
    import onnxruntime

    sessions = [
        onnxruntime.InferenceSession(c, providers=["CPUExecutionProvider"]) for c in contents
    ]
    found = [[s.run(None, {"images": x[None].numpy()})[0][0] for s in sessions] for x in images]
    return np.array(found).swapaxes(0, 1)
