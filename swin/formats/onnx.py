"""The ONNX format: a graph that is verified in ONNX Runtime, and may be quantized to int8."""

from __future__ import annotations

import contextlib
import importlib.util
import io
import json
import logging
import math
import tempfile
import warnings
from pathlib import Path
from typing import Any, Callable, Iterator, Mapping

import torch
from torch import Tensor, nn

from swin.data.transforms.preprocess import WINDOW_OVERLAP, Normalize, Preprocessing
from swin.errors import InputError, RunError
from swin.formats import hf, official
from swin.formats.base import Exported, Format, Settings
from swin.model import SwinTransformer
from swin.objectives import DEFAULT_TASK
from swin.objectives.base import Objective
from swin.utils import compat

log = logging.getLogger(__name__)

_TOLERANCE = 1e-4  # relative to the largest logit
_END_TO_END_TOLERANCE = 1e-2  # as a pixel may round to the next byte
_CHECKED_BATCHES = (1, 3)  # both differ from the traced batch size
_METADATA = ("classes", "preprocessing", "task", "problem_type", "thresholds", "mask_values")
# The entries of the metadata's `preprocessing`, by the config section that they are read into
_DATA_KEYS = ("mean", "std", "interpolation", "resize", "exif_rotate")
_OPTIONAL_DATA_KEYS = ("zoom", "bands", "pixel_range")
_TEST_KEYS = ("crop_pct", "crop_squash", "crop_rounding")
_MAX_FILE_BYTES = 2**31 - 2**24  # protobuf's limit, less room for the graph


@torch.no_grad()
def onnx_graph(source: Exported) -> bytes:
    """Return the serialized ONNX model, with its classes and preprocessing as metadata."""
    model, preprocessing = source.model, source.preprocessing
    needed = ["onnx", "onnxruntime", *(["onnxscript"] if compat.DYNAMO_ONNX else [])]
    if absent := [name for name in needed if not importlib.util.find_spec(name)]:
        raise InputError(f"The ONNX export needs more packages: pip install {' '.join(absent)}")
    if (size := sum(4 * parameter.numel() for parameter in model.parameters())) > _MAX_FILE_BYTES:
        raise InputError(f"The weights take {size / 1e9:.1f} GB; one ONNX file holds 2 GB.")
    end_to_end = EndToEnd(model, source.objective) if source.objective else None
    with model.evaluating_plainly():
        if end_to_end:
            compat.require(compat.DYNAMO_ONNX, "--end-to-end", "2.9")
            example = _sample_image(preprocessing, 13)
            names = ["image", *end_to_end(example)]
            graph = _capture(end_to_end, example, names, {0: "height", 1: "width"})
        else:
            module = model if model.arch.head.per_pixel else _WithEmbeddings(model)
            names = ["images", "logits"] if module is model else ["images", "logits", "embeddings"]
            graph = _capture(module, torch.zeros(2, *preprocessing.shape), names, {0: "batch"})
    _strip_notes(graph)
    metadata = {"classes": model.classes, "preprocessing": _described(preprocessing), **source.task}
    for key, value in metadata.items():
        graph.metadata_props.add(key=key, value=json.dumps(value))
    content = graph.SerializeToString()
    if end_to_end:
        _check_end_to_end(_session(content), end_to_end)
    else:
        _check_logits(_session(content), model, preprocessing)
    return content


def _described(preprocessing: Preprocessing) -> dict[str, Any]:
    """Return the preprocessing's settings as a dict, to store in the ONNX file's metadata."""
    names = ["size", "channels", *_DATA_KEYS, *_TEST_KEYS]
    names += ["zoom"] if preprocessing.slides else []
    names += [name for name in ("bands", "pixel_range") if getattr(preprocessing, name)]
    described = {name: getattr(preprocessing, name) for name in names}
    described["interpolation"] = preprocessing.evaluation_filter
    described["resize"] = preprocessing.whole or preprocessing.resize
    return described


def _strip_notes(message: Any) -> None:
    """Recursively clear doc strings and metadata in an ONNX protobuf, as they hold local paths."""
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

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        inputs: list[Tensor] = []
        with self.model.head.register_forward_pre_hook(lambda _, given: inputs.append(given[0])):
            return self.model(images), inputs[0]


def _capture(module: nn.Module, example: Tensor, names: list[str], axes: dict[int, str]) -> Any:
    """Export the module to an ONNX ModelProto, by tracing it on the input `example`.

    `names` is the input's name followed by the outputs'. `axes` names the input's dynamic axes.
    """
    import onnx

    options: dict[str, Any] = {"input_names": names[:1], "output_names": names[1:]}
    with _silenced():
        if compat.DYNAMO_ONNX:
            options.update(dynamic_shapes=(axes,), verbose=False)
            program: Any = torch.onnx.export(module, (example,), **options)
            return program.model_proto
        traced: Any = io.BytesIO()
        options.update(dynamic_axes=dict.fromkeys(names, axes), opset_version=17)
        torch.onnx.export(module, (example,), traced, **options)
    return onnx.load_from_string(traced.getvalue())


def _sample_image(preprocessing: Preprocessing, extra: int) -> Tensor:
    """Return a seeded random uint8 image of [height, width, channels] to trace or test a graph.

    It is `extra` pixels taller, and 3 * `extra` pixels wider, than the model's input.
    """
    channels, height, width = preprocessing.shape
    shape = height + extra, width + 3 * extra, channels
    return torch.randint(256, shape, generator=torch.Generator().manual_seed(0)).byte()


def _check_logits(session: Any, model: SwinTransformer, preprocessing: Preprocessing) -> None:
    generator = torch.Generator().manual_seed(0)
    for samples in _CHECKED_BATCHES:
        images = torch.randn(samples, *preprocessing.shape, generator=generator)
        _check_close(_run(session, images), model(images), _TOLERANCE, f"at batch {samples}")


def _check_end_to_end(session: Any, module: EndToEnd) -> None:
    image = _sample_image(module.preprocessing, 30)
    actual, expected = _run(session, image), next(iter(module(image).values()))
    if expected.dim() == 2:  # Rounding may reorder detections, so only the best score is compared.
        actual, expected = (rows[:1, -1].sum() for rows in (actual, expected))
    _check_close(actual, expected, _END_TO_END_TOLERANCE, "on an image of another size")


def _check_close(actual: Tensor, expected: Tensor, tolerance: float, where: str) -> None:
    """Raise a RunError if ONNX Runtime's output, `actual`, is too far from torch's, `expected`.

    `tolerance` is relative to the largest expected magnitude, or to 1 if that is larger. `where`
    describes the test input in the message.
    """
    error = float("inf")
    if actual.shape == expected.shape:
        error = float((actual - expected).abs().max() / expected.abs().max().clamp(min=1))
    if not error <= tolerance:
        raise RunError(
            f"ONNX Runtime's result is off by {error:.1e} {where}, so nothing was written. Try "
            "other releases of torch and onnxruntime."
        )
    log.info(f"ONNX Runtime agrees within {error:.1e} {where}.")


def _session(content: bytes) -> Any:
    import onnxruntime

    return onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])


def _run(session: Any, x: Tensor) -> Tensor:
    """Run an ONNX Runtime session on its only input, `x`, and return its first output."""
    return torch.from_numpy(session.run(None, {session.get_inputs()[0].name: x.numpy()})[0])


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


def quantized(content: bytes) -> bytes:
    """Return the serialized ONNX model `content` with its matmuls dynamically quantized to int8.

    Weights get a scale for each output channel. Activations are scaled anew at each call, so no
    calibration data is needed.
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
    """Runs an ONNX file that swin exported, and exposes its metadata as swin config values."""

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
        present = [key for key in (*_DATA_KEYS, *_OPTIONAL_DATA_KEYS) if key in stored]
        keys = {f"DATA.{key.upper()}": stored[key] for key in present}
        keys.update({f"TEST.{key.upper()}": stored[key] for key in _TEST_KEYS if stored[key]})
        keys.update({"DATA.IMG_SIZE": stored["size"], "MODEL.SWIN.IN_CHANS": stored["channels"]})
        output = self._session.get_outputs()[0]
        task = self.metadata.get("task") or hf.task_of(self.metadata, {}) or DEFAULT_TASK
        keys["MODEL.TASK"] = "segmentation" if len(output.shape) == 4 else task
        if stored["resize"] == "windows":
            keys.update({"TEST.SLIDING_WINDOW": True, "DATA.RESIZE": ""})
        if self.is_end_to_end:
            keys["DATA.RESIZE"] = "keep"
        return {**keys, **hf.mask_settings(self.metadata), "MODEL.NUM_CLASSES": len(self.classes)}

    def __call__(self, pixels: Tensor) -> Tensor:
        """Return the ONNX model's first output for one image, [channels, height, width].

        `pixels` is not yet normalized: its values run from 0 to 255. There is no batch, because
        under dynamic int8 quantization an image's result would depend on the others in its batch.
        """
        if self.is_end_to_end:
            return _run(self._session, pixels.permute(1, 2, 0).contiguous())
        stored = self.metadata["preprocessing"]
        if list(pixels.shape[1:]) != stored["size"]:
            raise InputError(
                f"{self._name} takes {stored['size']} px, and this image gives "
                f"{list(pixels.shape[1:])}. Export it with --end-to-end, for any size."
            )
        return _run(self._session, Normalize(stored["mean"], stored["std"])(pixels)[None])[0]


def _sinc(x: Tensor) -> Tensor:
    x = math.pi * x.clamp(min=1e-6)
    return x.sin() / x


def _bicubic(x: Tensor) -> Tensor:
    return torch.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2)


# Each of Pillow's filters, with the distance at which it ends
_FILTERS: dict[str, tuple[Callable[[Tensor], Tensor], int]] = {
    "bilinear": (lambda x: 1 - x, 1),
    "hamming": (lambda x: _sinc(x) * (0.54 + 0.46 * (math.pi * x).cos()), 1),
    "bicubic": (_bicubic, 2),
    "lanczos": (lambda x: _sinc(x) * _sinc(x / 3), 3),
}


def _resampling(pixels: Tensor, resized: Tensor, wanted: Tensor, filter_: str) -> Tensor:
    """Return the [len(wanted), len(pixels)] matrix that resizes one image axis as Pillow does.

    `pixels` is 0..n-1 for the original axis, and `resized` is the new length. `wanted` are the
    indices to compute on the resized axis; an index outside that axis gets a row of zeros.
    """
    step = (pixels[-1] + 1) / resized
    centres = (wanted[:, None] + 0.5) * step
    if filter_ == "nearest":
        weights = (pixels == centres.floor()).float()
    else:
        kernel, support = _FILTERS[filter_]
        distances = (pixels + 0.5 - centres).abs() / step.clamp(min=1)
        weights = kernel(distances) * (distances < support)
    is_inside = ((wanted >= 0) & (wanted < resized))[:, None]
    return weights * is_inside / weights.sum(1, keepdim=True).clamp(min=1e-6)


class EndToEnd(nn.Module):
    """Wraps a model with its pre- and postprocessing, for ONNX export as a single graph.

    The input is one uint8 image of [height, width, channels]. Resizing is done by two matmuls, as
    ONNX's Resize lacks some of Pillow's filters, and some runtimes ignore its antialiasing.
    """

    def __init__(self, model: nn.Module, objective: Objective) -> None:
        super().__init__()
        self.model = model
        self.training = model.training
        self.reported = objective.reported
        self.preprocessing = preprocessing = objective.task.preprocessing
        self.normalize = Normalize(preprocessing.mean, preprocessing.std)

    def forward(self, image: Tensor) -> dict[str, Tensor]:
        preprocessing = self.preprocessing
        pixels = image.permute(2, 0, 1).float()
        # Counting gives the sides as tensors, whose arithmetic stays in the graph.
        indices = [torch.ones_like(side).cumsum(0) - 1 for side in (pixels[0, :, 0], pixels[0, 0])]
        source = torch.stack([side[-1] + 1 for side in indices])
        if preprocessing.slides:
            zoomed = (source * preprocessing.zoom).round().clamp(min=1)
            starts = [self._starts(axis, image.shape[axis], zoomed[axis]) for axis in (0, 1)]
            filter_ = "bilinear"
        else:
            zoomed, corner = self._placement(source)
            starts = list(corner[:, None])
            filter_ = preprocessing.evaluation_filter
        # The model's inputs are laid side by side, as one mosaic of the resized image's pixels.
        height, width = preprocessing.size
        offsets = torch.arange(height), torch.arange(width)
        wanted = [(starts[axis][:, None] + offsets[axis]).flatten() for axis in (0, 1)]
        down, across = (
            _resampling(indices[axis], zoomed[axis], wanted[axis], filter_) for axis in (0, 1)
        )
        # Pillow rounds to bytes after each of its two passes.
        mosaic = (down @ (pixels @ across.T).round().clamp(0, 255)).round().clamp(0, 255)
        is_image = (down.sum(1, keepdim=True) > 0.5) & (across.sum(1) > 0.5)
        fill = torch.tensor(preprocessing.fill).float()[:, None, None]
        mosaic = self.normalize(torch.where(is_image, mosaic, fill))
        counts = starts[0].shape[0], starts[1].shape[0]
        inputs = mosaic.reshape(len(mosaic), counts[0], height, counts[1], width)
        outputs = self.model(inputs.permute(1, 3, 0, 2, 4).flatten(0, 1))
        if outputs.dim() < 4:
            return self.reported(outputs[0], source, zoomed)
        # Maps of logits go back to the image's own pixels.
        logits = outputs.unflatten(0, counts).permute(2, 0, 3, 1, 4).flatten(3).flatten(1, 2)
        down, across = (
            _blending(indices[axis], zoomed[axis], starts[axis], offsets[axis]) for axis in (0, 1)
        )
        return self.reported(down @ logits @ across.T, source, zoomed)

    def _starts(self, axis: int, pixels: int, zoomed: Tensor) -> Tensor:
        """Return the pixel offset of each sliding-window crop along one axis of the resized image.

        `pixels` is the length of that axis before resizing, and `zoomed` is its length after.
        """
        side = self.preprocessing.size[axis]
        window = max(1, int(side / self.preprocessing.zoom))
        stride = max(1, int(window * (1 - WINDOW_OVERLAP)))
        gaps = (torch.sym_max(pixels, window) - window + stride - 1) // stride
        steps = torch.arange(gaps + 1)
        return ((zoomed - side).clamp(min=0) * steps / steps[-1].clamp(min=1)).floor()

    def _placement(self, source: Tensor) -> tuple[Tensor, Tensor]:
        """Return the (height, width) to resize an image to, and the (top, left) of its crop.

        `source` is the original (height, width). A negative offset means that the image is padded.
        """
        preprocessing = self.preprocessing
        size = torch.tensor(preprocessing.size).float()
        how = preprocessing.whole or preprocessing.resize
        if how == "squash":
            return size, 0 * size
        if how == "pad":
            zoomed = torch.minimum(size, (source * size.flip(0) / source.flip(0)).round()).clamp(
                min=1
            )
            return zoomed, 0 * size if preprocessing.whole else -((size - zoomed) / 2).floor()
        assert preprocessing.crop_pct is not None
        zoomed = torch.tensor(
            [math.floor(side / preprocessing.crop_pct) for side in preprocessing.size]
        ).float()
        if not preprocessing.crop_squash:
            zoomed = torch.maximum(zoomed, (source * zoomed.flip(0) / source.flip(0)).floor())
        margins = (zoomed - size) / 2
        return zoomed, margins.floor() if preprocessing.crop_rounding == "down" else margins.round()


def _blending(pixels: Tensor, zoomed: Tensor, starts: Tensor, offsets: Tensor) -> Tensor:
    """Return the matrix that maps sliding-window logits back to the original image along one axis.

    It blends overlapping crops and undoes the resize. `pixels` and `offsets` are the indices along
    the original image and one crop. `starts` locates the crops on the resized axis, `zoomed` long.
    """
    places = ((pixels + 0.5) * zoomed / (pixels[-1] + 1) - 0.5).clamp(min=0).minimum(zoomed - 1)
    logits = (starts[:, None] + offsets).flatten()
    taper = torch.minimum(offsets, offsets.flip(0)) + 0.5  # Logits near an edge count least.
    taper = (0 * starts[:, None] + taper).flatten()
    shares = taper / ((logits[:, None] == logits) * taper).sum(1)
    return (1 - (places[:, None] - logits).abs()).clamp(min=0) * shares


# A graph records whatever the model computes. It lacks only "expert_capacity", as an expert's
# capacity depends on the batch size, which the graph leaves open.
_OFFERS = {"always_shift", "conv_stem", "custom_model", "dense_head", "experts", "extra_norms"}
_OFFERS |= {"int8", "end_to_end", "spatial_mlp", *official.OPTIONS}
FORMAT = Format(
    "onnx", "ONNX Runtime", frozenset(_OFFERS), write=lambda source, _: onnx_graph(source)
)
