"""Quantize the matmuls of an ONNX model to int8."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Iterable

import numpy as np
from torch import Tensor

from swin.inference.export_onnx import only_errors_logged


def quantized(content: bytes) -> bytes:
    """Return the model with dynamically quantized matmuls, which need no calibration.

    Weights get a scale for each output channel. Activations get theirs at each call.
    """
    import onnx
    from onnxruntime.quantization import quantize_dynamic

    graph = onnx.load_from_string(content)
    del graph.graph.value_info[:]  # the quantizer transposes weights, and fails on their old shapes
    # The quantizer's warnings are advice for graphs that were not optimized.
    with tempfile.TemporaryDirectory() as folder, only_errors_logged():
        path = Path(folder, "int8.onnx")
        # With all 8 bits in the weights, a CPU without VNNI would saturate its 16-bit sums.
        quantize_dynamic(graph, path, ["MatMul"], per_channel=True, reduce_range=True)
        return path.read_bytes()


def outputs_of(contents: Iterable[bytes], images: Iterable[Tensor]) -> np.ndarray:
    """Run each ONNX model on each image, and return [models, images, outputs].

    Images run one at a time, as those in a batch would share their activation scales.
    """
    import onnxruntime

    sessions = [
        onnxruntime.InferenceSession(c, providers=["CPUExecutionProvider"]) for c in contents
    ]
    found = [[s.run(None, {"images": x[None].numpy()})[0][0] for s in sessions] for x in images]
    return np.array(found).swapaxes(0, 1)
