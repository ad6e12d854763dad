"""One measurement in this process, printed as JSON. `harness` starts it."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import resource
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, Callable

import torch

OURS = {
    "swin": ["PRECISION", "float"],
    "swin, default precision": [],
    "swin, int16": ["PRECISION", "int16"],
    "swin, computing dropped samples": ["PRECISION", "float", "MODEL.DROP.TYPE", "npu_drop_path"],
    "swin, no C compiler": ["PRECISION", "float", "MODEL.KERNELS", "torch"],
}
# timm's name, width, depths, heads, drop rate
MODELS: dict[str, Any] = {
    "swin_t": ("swin_tiny_patch4_window7_224", 96, [2, 2, 6, 2], [3, 6, 12, 24], 0.2),
    "swin_b": ("swin_base_patch4_window7_224", 128, [2, 2, 18, 2], [4, 8, 16, 32], 0.5),
}
HEADS = {
    "1,000 classes": [],
    "1,000,000 classes, 8,192 sampled": [
        *("MODEL.NUM_CLASSES", 10**6, "MODEL.HEAD.SAMPLED_CLASSES", 8192)
    ],
}
WARM_UP = 1
_LOADER_BATCH = 24


def per_second(work: Callable[[], object], amount: float, repeats: int) -> float:
    for _ in range(WARM_UP):
        work()
    start = time.perf_counter()
    for _ in range(repeats):
        work()
    return amount * repeats / (time.perf_counter() - start)


def peer(side: str, name: str) -> Any:
    timm_name, width, depths, heads, drop = MODELS[name]
    if side == "torchvision":
        from torchvision.models import SwinTransformer

        return SwinTransformer([4, 4], width, depths, heads, [7, 7], stochastic_depth_prob=drop)
    if side == "transformers":
        import transformers

        config = transformers.SwinConfig(
            embed_dim=width, depths=depths, num_heads=heads, drop_path_rate=drop, num_labels=1000
        )
        return transformers.SwinForImageClassification(config)
    import timm

    model = timm.create_model(timm_name, drop_path_rate=drop)
    return torch.compile(model) if side.endswith("compiled") else model


def logits_of(model: Any, images: torch.Tensor, side: str) -> torch.Tensor:
    with torch.autocast("cpu", torch.bfloat16, enabled="bfloat16" in side):
        out = model(images)
    return getattr(out, "logits", out)


def train(args: argparse.Namespace) -> float:
    if args.side in OURS:
        return _train_with_the_real_command(args, OURS[args.side])
    model = peer(args.side, args.model).train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, weight_decay=0.05)
    images, labels = torch.randn(args.batch, 3, 224, 224), torch.randint(1000, (args.batch,))

    def step() -> None:
        optimizer.zero_grad()
        logits = logits_of(model, images, args.side)
        torch.nn.functional.cross_entropy(logits, labels, label_smoothing=0.1).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 5.0)
        optimizer.step()

    return per_second(step, args.batch, args.repeats)


def own_loop(args: argparse.Namespace) -> float:
    """The loop of docs/extending.md, with the trainer's clipping, beside the real command."""
    import swin

    if args.side == "swin train":
        return _train_with_the_real_command(args, [])
    torch.manual_seed(args.seed)
    model = swin.build_model(args.model).train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, weight_decay=0.05, fused=True)
    images, labels = torch.randn(args.batch, 3, 224, 224), torch.randint(1000, (args.batch,))
    context = swin.autocast if "autocast" in args.side else contextlib.nullcontext

    def step() -> None:
        optimizer.zero_grad()
        with context():
            loss = torch.nn.functional.cross_entropy(model(images), labels, label_smoothing=0.1)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 5.0)
        optimizer.step()

    return per_second(step, args.batch, args.repeats)


def epoch(args: argparse.Namespace) -> float:
    """The updates end an epoch, so an evaluation and both checkpoints follow."""
    images = args.batch * (WARM_UP + args.repeats)
    return _train_with_the_real_command(args, [*HEADS[args.side], "DATA.SYNTHETIC_IMAGES", images])


def _train_with_the_real_command(args: argparse.Namespace, more: list[Any]) -> float:
    """Making and mixing the images counts against us; the peers are handed theirs."""
    from swin.cli import main

    with tempfile.TemporaryDirectory() as output:
        flags = ["--cfg", args.model, "--device", "cpu", "--batch-size", args.batch]
        flags += ["--output", output, "--max-steps", WARM_UP + args.repeats]
        opts = ["DATA.DATASET", "synthetic", "PRINT_FREQ", 1, "SEED", args.seed, *more]
        if main(["train", *map(str, [*flags, "--opts", *opts])]):
            sys.exit(1)
        lines = next(Path(output).rglob("metrics.jsonl")).read_text().splitlines()
    timed = lines[WARM_UP : WARM_UP + args.repeats]
    return args.repeats / sum(1 / json.loads(line)["images_per_s"] for line in timed)


def _runtime(args: argparse.Namespace) -> Callable[[Any], Any]:
    """On our export, in float32 unless the side says otherwise, with torch's number of threads."""
    import swin
    from swin.builders.pixels import build_preprocessing
    from swin.inference.export_onnx import onnx_graph
    from swin.inference.quantize import quantized

    cfg, threads = swin.load_config(args.model), torch.get_num_threads()
    content = onnx_graph(swin.build_model(cfg).eval(), [], build_preprocessing(cfg), {})
    if args.side.startswith("OpenVINO"):
        from openvino import Core

        core, precision = Core(), "bf16" if "bfloat16" in args.side else "f32"
        options = {"INFERENCE_PRECISION_HINT": precision, "INFERENCE_NUM_THREADS": threads}
        model = core.read_model(content)
        model.reshape([args.batch, 3, 224, 224])
        return core.compile_model(model, "CPU", options)
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = threads
    graph = quantized(content) if args.side.endswith("int8") else content
    session = onnxruntime.InferenceSession(graph, settings)
    return lambda images: session.run(None, {"images": images})


def infer(args: argparse.Namespace) -> float:
    if args.side.startswith(("ONNX Runtime", "OpenVINO")):
        run, array = _runtime(args), torch.randn(args.batch, 3, 224, 224).numpy()
        return per_second(lambda: run(array), args.batch, args.repeats)
    if args.side not in OURS:
        model, images = peer(args.side, args.model).eval(), torch.randn(args.batch, 3, 224, 224)
        with torch.inference_mode():
            return per_second(lambda: logits_of(model, images, args.side), args.batch, args.repeats)
    import swin
    from swin.builders import backends
    from swin.devices.opening import open_device
    from swin.parallel.ranks import Ranks
    from swin.resolve.layout import build_layout
    from swin.resolve.setup import choose_precision

    cfg = swin.load_config(args.model, ["DATA.BATCH_SIZE", args.batch, *OURS[args.side]])
    device, layout = open_device("cpu", Ranks()), build_layout(cfg, "cpu")
    precision = choose_precision(cfg, device)
    backend = backends.build_backend(
        cfg, swin.build_model(cfg), device, Ranks(), layout, precision, False
    )
    pixels = torch.randint(256, (args.batch, 3, 224, 224), dtype=torch.uint8)
    with device.configured(), backend.predicting() as predict:
        return per_second(lambda: predict(pixels), args.batch, args.repeats)


def load(args: argparse.Namespace) -> float:
    """From files to mixed uint8 batches. We also erase, which timm leaves to the device."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:1])
    torch.set_num_threads(1)
    batches = (_our_batches if args.side in OURS else _timm_batches)(args)
    return per_second(lambda: next(batches), _LOADER_BATCH, args.repeats)


def _our_batches(args: argparse.Namespace) -> Any:
    import swin
    from swin.builders.loaders import training_loader
    from swin.data.loader import Shard
    from swin.data.sources.folders import read_class_folders

    cfg, split = swin.load_config("swin_t", ["SEED", args.seed]), read_class_folders(args.photos)
    return training_loader(cfg, split, Shard(), _LOADER_BATCH).batches(range(10**6))


def _timm_batches(args: argparse.Namespace) -> Any:
    from timm.data import FastCollateMixup, ImageDataset, create_transform

    recipe = {"auto_augment": "rand-m9-mstd0.5-inc1", "interpolation": "bicubic"}
    transform = create_transform(224, is_training=True, use_prefetcher=True, **recipe)
    dataset = ImageDataset(str(args.photos), transform=transform)
    mixing = FastCollateMixup(mixup_alpha=0.8, cutmix_alpha=1.0)
    while True:
        yield from torch.utils.data.DataLoader(
            dataset, _LOADER_BATCH, shuffle=True, drop_last=True, collate_fn=mixing
        )


def multiply(args: argparse.Namespace) -> float:
    """GFLOP/s of a large float32 product."""
    from swin.model.kernels.cpu.operations import matmul

    a, b, out = torch.randn(3, 1536, 1536)
    if args.side in OURS:
        return per_second(lambda: matmul(a, b, out, False), 2 * 1536**3 / 1e9, args.repeats)
    return per_second(lambda: torch.mm(a, b, out=out), 2 * 1536**3 / 1e9, args.repeats)


def main() -> None:
    tasks = {task.__name__: task for task in (train, own_loop, epoch, infer, load, multiply)}
    args = argparse.Namespace(**json.loads(sys.argv[1]))
    args.photos = Path(args.photos)
    torch.manual_seed(args.seed)
    rate = tasks[args.task](args)
    kilobytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # as Linux counts
    print(json.dumps({"rate": rate, "megabytes": kilobytes * 1024 / 1e6}))


if __name__ == "__main__":
    main()
