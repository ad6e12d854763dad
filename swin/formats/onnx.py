"""The ONNX format: a graph that is verified in ONNX Runtime, and may be quantized to int8."""

from __future__ import annotations

import contextlib
import importlib.util
import io
import json
import logging
import tempfile
import warnings
from pathlib import Path
from typing import Any, Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from swin.errors import InputError, RunError
from swin.formats import official
from swin.formats.base import Destination, Exported, Format
from swin.model import SwinTransformer
from swin.utils import compat

log = logging.getLogger(__name__)

_TOLERANCE = 1e-4  # relative to the largest logit
_CHECKED_BATCHES = (1, 3)  # both differ from the traced batch size
_MAX_FILE_BYTES = 2**31 - 2**24  # protobuf's limit, less room for the graph


def onnx_graph(source: Exported) -> bytes:
    """Return the serialized ONNX model, with its classes and preprocessing as metadata."""
    model, preprocessing = source.model, source.preprocessing
    needed = ["onnx", "onnxruntime", *(["onnxscript"] if compat.DYNAMO_ONNX else [])]
    if absent := [name for name in needed if not importlib.util.find_spec(name)]:
        raise InputError(f"The ONNX export needs more packages: pip install {' '.join(absent)}")
    if (size := sum(4 * parameter.numel() for parameter in model.parameters())) > _MAX_FILE_BYTES:
        raise InputError(f"The weights take {size / 1e9:.1f} GB; one ONNX file holds 2 GB.")
    with model.evaluating_plainly():
        graph = _capture(model, torch.zeros(2, *preprocessing.shape))
    _strip_notes(graph)
    settings = {
        "size": preprocessing.size,
        "channels": preprocessing.channels,
        "mean": preprocessing.mean,
        "std": preprocessing.std,
        "interpolation": preprocessing.evaluation_filter,
        "resize": preprocessing.whole or preprocessing.resize,
        "crop_pct": preprocessing.crop_pct,
        "crop_squash": preprocessing.crop_squash,
        "crop_rounding": preprocessing.crop_rounding,
        "exif_rotate": preprocessing.exif_rotate,
    }
    if preprocessing.slides:
        settings["zoom"] = preprocessing.zoom
    if preprocessing.bands:
        settings["bands"] = preprocessing.bands
    if preprocessing.pixel_range:
        settings["pixel_range"] = preprocessing.pixel_range
    metadata = {"classes": source.classes, "preprocessing": settings, **source.task}
    for key, value in metadata.items():
        graph.metadata_props.add(key=key, value=json.dumps(value))
    content = graph.SerializeToString()
    _check(content, model, preprocessing.shape)
    return content


def _strip_notes(message: Any) -> None:
    """Remove the exporter's notes throughout a graph, as their tracebacks hold local paths."""
    for field, value in message.ListFields():
        if field.name in ("doc_string", "metadata_props"):
            message.ClearField(field.name)
        elif field.message_type:
            for part in [value] if hasattr(value, "ListFields") else value:
                _strip_notes(part)


class _WithEmbeddings(nn.Module):
    """Wraps a model so that it returns its logits and its embeddings, the input of its head."""

    def __init__(self, model: SwinTransformer) -> None:
        super().__init__()
        self.model = model
        self.training = model.training

    def forward(self, images: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        inputs: list[torch.Tensor] = []
        with self.model.head.register_forward_pre_hook(lambda _, given: inputs.append(given[0])):
            return self.model(images), inputs[0]


def _capture(swin: SwinTransformer, example: torch.Tensor) -> Any:
    import onnx

    model: nn.Module = swin if swin.arch.head.per_pixel else _WithEmbeddings(swin)
    outputs = ["logits"] if model is swin else ["logits", "embeddings"]
    names: dict[str, Any] = {"input_names": ["images"], "output_names": outputs}
    with _silenced():
        if compat.DYNAMO_ONNX:
            shapes = ({0: torch.export.Dim("batch")},)
            program = torch.onnx.export(
                model, (example,), dynamic_shapes=shapes, verbose=False, **names
            )
            assert program is not None
            return program.model_proto
        traced: Any = io.BytesIO()
        axes = {name: {0: "batch"} for name in ("images", *outputs)}
        torch.onnx.export(model, (example,), traced, dynamic_axes=axes, opset_version=17, **names)
    return onnx.load_from_string(traced.getvalue())


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    """Hide a library's prints, warnings and log lines below errors, within the block."""
    before = logging.root.manager.disable
    logging.disable(max(before, logging.WARNING))
    try:
        with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)


@torch.no_grad()
def _check(content: bytes, model: SwinTransformer, shape: Sequence[int]) -> None:
    """Raise a RunError unless ONNX Runtime computes the model's logits from the graph."""
    import onnxruntime

    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    generator = torch.Generator().manual_seed(0)
    for samples in _CHECKED_BATCHES:
        images = torch.randn(samples, *shape, generator=generator)
        expected = model(images)
        actual = torch.from_numpy(session.run(None, {"images": images.numpy()})[0])
        error = float((actual - expected).abs().max() / expected.abs().max().clamp(min=1))
        if actual.shape != expected.shape or not error <= _TOLERANCE:
            raise RunError(
                f"ONNX Runtime's logits are off by {error:.1e} at batch {samples}, so nothing was "
                "written. Try other releases of torch and onnxruntime."
            )
        log.info(f"ONNX Runtime agrees within {error:.1e} at batch {samples}.")


def quantized(content: bytes) -> bytes:
    """Return the model with dynamically quantized matmuls, which need no calibration.

    Weights get a scale for each output channel. Activations are scaled anew at each call.
    """
    import onnx
    from onnxruntime.quantization import quantize_dynamic

    graph = onnx.load_from_string(content)
    del graph.graph.value_info[:]  # the quantizer transposes weights, and fails on their old shapes
    # The quantizer's warnings are advice for graphs that were not optimized.
    with tempfile.TemporaryDirectory() as folder, _silenced():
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
    outputs = [[s.run(None, {"images": x[None].numpy()})[0][0] for s in sessions] for x in images]
    return np.array(outputs).swapaxes(0, 1)


def _write(source: Exported, out: Destination) -> None:
    content = onnx_graph(source)
    with out.outputs.open(out.path, out.kind) as file:
        file.write(content)


# A graph records whatever the model computes. It lacks only "expert_capacity", as an expert's
# capacity depends on the batch size, which the graph leaves open.
_OFFERS = {"always_shift", "conv_stem", "custom_model", "dense_head", "experts", "extra_norms"}
_OFFERS |= {"int8", "spatial_mlp", *official.OPTIONS}
FORMAT = Format(name="onnx", library="ONNX Runtime", offers=frozenset(_OFFERS), write=_write)
