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
from typing import Any, Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

from swin.data.transforms.preprocess import Normalize
from swin.errors import InputError, RunError
from swin.formats import hf, official, upernet
from swin.formats.base import Destination, Exported, Format, Settings
from swin.formats.end_to_end import EndToEnd
from swin.model import SwinTransformer
from swin.objectives import DEFAULT_TASK
from swin.utils import compat

log = logging.getLogger(__name__)

_TOLERANCE = 1e-4  # relative to the largest logit
_END_TO_END_TOLERANCE = 1e-2  # as a pixel may round to the next byte
_CHECKED_BATCHES = (1, 3)  # both differ from the traced batch size
_METADATA = ("classes", "preprocessing", "task", "problem_type", "thresholds", "mask_values")
_DATA_KEYS = (
    "mean",
    "std",
    "interpolation",
    "resize",
    "exif_rotate",
    "zoom",
    "bands",
    "pixel_range",
)
_TEST_KEYS = ("crop_pct", "crop_squash", "crop_rounding")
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
        if source.objective:
            graph = _capture_end_to_end(EndToEnd(model, source.objective))
        else:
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
    if source.objective:
        _check_end_to_end(content, EndToEnd(model, source.objective))
    else:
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


def _sample_image(module: EndToEnd, extra: int) -> Tensor:
    """Return seeded noise whose sides exceed those of the model's input by different amounts."""
    channels, height, width = module.preprocessing.shape
    shape = height + extra, width + 3 * extra, channels
    return torch.randint(256, shape, generator=torch.Generator().manual_seed(0)).byte()


@torch.no_grad()
def _capture_end_to_end(module: EndToEnd) -> Any:
    compat.require(compat.DYNAMO_ONNX, "--end-to-end", "2.9")
    example = _sample_image(module, 13)
    shapes = ({0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC},)
    names: dict[str, Any] = {"input_names": ["image"], "output_names": list(module(example))}
    with _silenced():
        program = torch.onnx.export(
            module, (example,), dynamic_shapes=shapes, verbose=False, **names
        )
    assert program is not None
    graph = program.model_proto
    for side, name in zip(graph.graph.input[0].type.tensor_type.shape.dim, ("height", "width")):
        side.dim_param = name
    return graph


@torch.no_grad()
def _check_end_to_end(content: bytes, module: EndToEnd) -> None:
    """Raise a RunError unless ONNX Runtime gives the module's result at a size it never saw."""
    image = _sample_image(module, 30)
    expected = next(iter(module(image).values()))
    actual = torch.from_numpy(_session(content).run(None, {"image": image.numpy()})[0])
    if expected.dim() == 2:  # Rounding may reorder detections, so the best score must do.
        expected, actual = (rows[:1, -1].sum() for rows in (expected, actual))
    error = float((actual - expected).abs().max() / expected.abs().max().clamp(min=1))
    if not error <= _END_TO_END_TOLERANCE:
        raise RunError(
            f"ONNX Runtime's result is off by {error:.1e}, so nothing was written. Try other "
            "releases of torch and onnxruntime."
        )
    log.info(f"ONNX Runtime agrees within {error:.1e}.")


def _session(content: bytes) -> Any:
    import onnxruntime

    return onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])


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
    session = _session(content)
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


class Graph:
    """An exported model in ONNX Runtime, with the config keys that its metadata stands for."""

    def __init__(self, content: bytes, name: str) -> None:
        if not importlib.util.find_spec("onnxruntime"):
            raise InputError(f"{name} needs another package: pip install onnxruntime")
        try:
            self._session = _session(content)
            stored = self._session.get_modelmeta().custom_metadata_map
            self.metadata = {key: json.loads(stored[key]) for key in _METADATA if key in stored}
            self.classes = list(self.metadata["classes"])
            self.is_end_to_end = self._session.get_inputs()[0].name == "image"
            self.settings = self._settings(self.metadata["preprocessing"])
        except Exception as error:  # ONNX Runtime's errors share no base.
            cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)[:200]
            raise InputError(f"{name} is not a whole export of swin's ({cause}).") from None
        self._name = name

    def _settings(self, stored: Mapping[str, Any]) -> Settings:
        keys = {f"DATA.{key.upper()}": stored[key] for key in _DATA_KEYS if key in stored}
        keys.update({f"TEST.{key.upper()}": stored[key] for key in _TEST_KEYS if stored[key]})
        keys.update({"DATA.IMG_SIZE": stored["size"], "MODEL.SWIN.IN_CHANS": stored["channels"]})
        output = self._session.get_outputs()[0]
        task = self.metadata.get("task") or hf.task_of(self.metadata, {}) or DEFAULT_TASK
        keys["MODEL.TASK"] = upernet.TASK if len(output.shape) == 4 else task
        if stored["resize"] == "windows":
            keys.update({"TEST.SLIDING_WINDOW": True, "DATA.RESIZE": ""})
        if self.is_end_to_end:
            keys["DATA.RESIZE"] = "keep"
        return {
            **keys,
            **upernet.mask_settings(self.metadata),
            "MODEL.NUM_CLASSES": len(self.classes),
        }

    def __call__(self, pixels: Tensor) -> Tensor:
        """Return the first output for one image of [channels, height, width], from 0 to 255.

        Images run one at a time, as those in a batch would share int8's activation scales.
        """
        if self.is_end_to_end:
            image = pixels.permute(1, 2, 0).contiguous().numpy()
            return torch.from_numpy(self._session.run(None, {"image": image})[0])
        stored = self.metadata["preprocessing"]
        if list(pixels.shape[1:]) != stored["size"]:
            raise InputError(
                f"{self._name} takes {stored['size']} px, and this image gives "
                f"{list(pixels.shape[1:])}. Export it with --end-to-end, for any size."
            )
        images = Normalize(stored["mean"], stored["std"])(pixels)[None].numpy()
        return torch.from_numpy(self._session.run(None, {"images": images})[0][0])


def _write(source: Exported, out: Destination) -> None:
    content = onnx_graph(source)
    with out.outputs.open(out.path, out.kind) as file:
        file.write(content)


# A graph records whatever the model computes. It lacks only "expert_capacity", as an expert's
# capacity depends on the batch size, which the graph leaves open.
_OFFERS = {"always_shift", "conv_stem", "custom_model", "dense_head", "experts", "extra_norms"}
_OFFERS |= {"int8", "end_to_end", "spatial_mlp", *official.OPTIONS}
FORMAT = Format(name="onnx", library="ONNX Runtime", offers=frozenset(_OFFERS), write=_write)
