"""One side of a comparison, which `harness` starts and gives its turns."""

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
from harness import ANSWER

OURS = {
    "swin": ["PRECISION", "float"],
    "swin, bfloat16": ["PRECISION", "bfloat16"],
    "swin, int16": ["PRECISION", "int16"],
    "swin, computing dropped samples": ["PRECISION", "float", "MODEL.DROP.TYPE", "npu_drop_path"],
    "swin, no C compiler": ["PRECISION", "float", "MODEL.KERNELS", "torch"],
}
# timm's name, width, depths, heads, drop rate
MODELS: dict[str, Any] = {
    "swin_t": ("swin_tiny_patch4_window7_224", 96, [2, 2, 6, 2], [3, 6, 12, 24], 0.2),
    "swin_b": ("swin_base_patch4_window7_224", 128, [2, 2, 18, 2], [4, 8, 16, 32], 0.5),
    "swinv2_t": ("swinv2_tiny_window8_256", 96, [2, 2, 6, 2], [3, 6, 12, 24], 0.2),
}
HEADS = {
    "1,000 classes": [],
    "1,000,000 classes, 8,192 sampled": [
        *("MODEL.NUM_CLASSES", 10**6, "MODEL.HEAD.SAMPLED_CLASSES", 8192)
    ],
}
WARM_UP = 2  # The heap still grows in the second step.
_LOADER_BATCH = 24
_DETECT_SIDE = 336


def answer(value: float) -> None:
    """Hand a number to the harness, and sleep until the next turn."""
    print(f"{ANSWER}{value}", flush=True)
    sys.stdin.readline()


def per_second(work: Callable[[], object], amount: float, args: argparse.Namespace) -> None:
    for _ in range(WARM_UP):
        work()
    answer(0)
    for _ in range(args.rounds):
        start = time.perf_counter()
        for _ in range(args.repeats):
            work()
        answer(amount * args.repeats / (time.perf_counter() - start))


def images_for(args: argparse.Namespace) -> torch.Tensor:
    side = 256 if args.model == "swinv2_t" else 224
    return torch.randn(args.batch, 3, side, side)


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


def train(args: argparse.Namespace) -> None:
    if args.side in OURS:
        return _train_with_the_real_command(args, OURS[args.side])
    model = peer(args.side, args.model).train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, weight_decay=0.05, fused=True)
    images, labels = images_for(args), torch.randint(1000, (args.batch,))

    def step() -> None:
        optimizer.zero_grad()
        logits = logits_of(model, images, args.side)
        torch.nn.functional.cross_entropy(logits, labels, label_smoothing=0.1).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 5.0)
        optimizer.step()

    return per_second(step, args.batch, args)


def own_loop(args: argparse.Namespace) -> None:
    """Time a user's plain loop, with the trainer's gradient clipping, or else `swin.train`."""
    import swin

    if args.side == "swin train":
        return _train_with_the_real_command(args, [])
    model = swin.build_model(args.model).train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, weight_decay=0.05, fused=True)
    images, labels = images_for(args), torch.randint(1000, (args.batch,))
    context = swin.autocast if "autocast" in args.side else contextlib.nullcontext

    def step() -> None:
        optimizer.zero_grad()
        with context():
            loss = torch.nn.functional.cross_entropy(model(images), labels, label_smoothing=0.1)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 5.0)
        optimizer.step()

    return per_second(step, args.batch, args)


def epoch(args: argparse.Namespace) -> None:
    """Time updates that complete an epoch, so that peak memory includes evaluating and saving."""
    images = args.batch * (WARM_UP + args.repeats * args.rounds)
    return _train_with_the_real_command(args, [*HEADS[args.side], "DATA.SYNTHETIC_IMAGES", images])


def segment(args: argparse.Namespace) -> None:
    """Time UperNet's updates, at the width, batch size and drop rate of the config `segment`."""
    import swin

    if args.side == "swin":
        return _train_with_the_real_command(args, ["MODEL.PRETRAINED", "", "MODEL.NUM_CLASSES", 3])
    import transformers

    cfg = swin.load_config(args.model)
    stages = [f"stage{number}" for number in (1, 2, 3, 4)]
    backbone = transformers.SwinConfig(out_features=stages, drop_path_rate=cfg.MODEL.DROP_PATH_RATE)
    width = cfg.MODEL.SEG.CHANNELS
    config = transformers.UperNetConfig(
        backbone_config=backbone, hidden_size=width, auxiliary_channels=width // 2, num_labels=3
    )
    model = transformers.UperNetForSemanticSegmentation(config).train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, weight_decay=0.05, fused=True)
    images, masks = images_for(args), torch.randint(3, (args.batch, 224, 224))

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled="bfloat16" in args.side):
            loss = model(images, labels=masks).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 5.0)
        optimizer.step()

    return per_second(step, args.batch, args)


def detect(args: argparse.Namespace) -> None:
    """Time FCOS's updates, with the pyramid, head, image size and drop rate of `detect`."""
    if args.side == "swin":
        return _train_with_the_real_command(args, ["MODEL.PRETRAINED", "", "MODEL.NUM_CLASSES", 3])
    from torchvision.models.detection import fcos
    from torchvision.models.detection.anchor_utils import AnchorGenerator

    backbone = _Pyramid()
    model = fcos.FCOS(
        backbone,
        num_classes=3,
        min_size=_DETECT_SIDE,
        max_size=_DETECT_SIDE,
        size_divisible=16,
        anchor_generator=AnchorGenerator([(8,), (16,), (32,)], [(1.0,)] * 3),
        head=fcos.FCOSHead(backbone.out_channels, 1, 3, num_convs=2),
    ).train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, weight_decay=0.05, fused=True)
    images = list(torch.rand(args.batch, 3, _DETECT_SIDE, _DETECT_SIDE))
    target = {
        "boxes": torch.tensor([[0.0, 0, _DETECT_SIDE, _DETECT_SIDE]]),
        "labels": torch.tensor([1]),
    }

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled="bfloat16" in args.side):
            loss = sum(model(images, [target] * args.batch).values())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 5.0)
        optimizer.step()

    return per_second(step, args.batch, args)


class _Pyramid(torch.nn.Module):
    """torchvision's feature pyramid over the last three stages of timm's Swin-T."""

    out_channels = 96

    def __init__(self) -> None:
        import timm
        from torchvision.ops import FeaturePyramidNetwork

        super().__init__()
        name, *_, drop = MODELS["swin_t"]
        options = {"features_only": True, "out_indices": (1, 2, 3), "drop_path_rate": drop}
        self.stages = timm.create_model(name, img_size=_DETECT_SIDE, **options)
        widths = self.stages.feature_info.channels()
        self.norms = torch.nn.ModuleList(map(torch.nn.LayerNorm, widths))
        self.pyramid = FeaturePyramidNetwork(widths, self.out_channels)

    def forward(self, images: torch.Tensor) -> dict[str, torch.Tensor]:
        maps = (norm(x).permute(0, 3, 1, 2) for norm, x in zip(self.norms, self.stages(images)))
        return self.pyramid({str(level): x for level, x in enumerate(maps)})


def _train_with_the_real_command(args: argparse.Namespace, more: list[Any]) -> None:
    """Time `swin.train`, which also makes and mixes its images, while the peers reuse a batch."""
    import swin

    seconds = []

    def after_update(line: dict[str, Any]) -> None:
        if line["split"] != "train":
            return
        seconds.append(1 / line["images_per_s"])
        if line["step"] == WARM_UP:
            answer(0)
        elif (line["step"] - WARM_UP) % args.repeats == 0:
            answer(args.repeats / sum(seconds[-args.repeats :]))

    opts = ["MODEL.DEVICE", "cpu", "DATA.BATCH_SIZE", args.batch, "DATA.DATASET", "synthetic"]
    steps = WARM_UP + args.repeats * args.rounds
    with tempfile.TemporaryDirectory() as output:
        opts += ["PRINT_FREQ", 1, *more]
        swin.train(args.model, opts, output=output, max_steps=steps, callbacks=[after_update])


def _runtime(args: argparse.Namespace) -> Callable[[Any], Any]:
    """Return a call of our ONNX export, in the side's runtime and precision, on torch's threads."""
    import swin

    threads = torch.get_num_threads()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        swin.export(swin.build_model(args.model), "onnx", path, int8=args.side.endswith("int8"))
        content = path.read_bytes()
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
    session = onnxruntime.InferenceSession(content, settings)
    return lambda images: session.run(None, {"images": images})


def infer(args: argparse.Namespace) -> None:
    if args.side.startswith(("ONNX Runtime", "OpenVINO")):
        run, array = _runtime(args), images_for(args).numpy()
        return per_second(lambda: run(array), args.batch, args)
    if args.side not in OURS:
        model, images = peer(args.side, args.model).eval(), images_for(args)
        with torch.inference_mode():
            return per_second(lambda: logits_of(model, images, args.side), args.batch, args)
    # No public call takes a batch of decoded pixels, so this builds the backend of `predict`.
    from swin.config import load
    from swin.engine.devices import open_device
    from swin.engine.parallel.ranks import Ranks
    from swin.run import build
    from swin.run.backends import build_backend
    from swin.run.resolve.setup import resolve_setup

    cfg = load(args.model, ["DATA.BATCH_SIZE", args.batch, *OURS[args.side]])
    device = open_device("cpu", Ranks())
    setup = resolve_setup(cfg, device, Ranks(), training=False)
    backend = build_backend(setup, build.model_for(setup), build.build_objective(cfg), False)
    pixels = torch.randint(256, (args.batch, 3, 224, 224), dtype=torch.uint8)
    with device.configured(), backend.predicting() as predict:
        return per_second(lambda: predict(pixels), args.batch, args)


def loader(args: argparse.Namespace) -> None:
    """Time a loader from files to mixed uint8 batches. Only ours also does random erasing."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:1])
    torch.set_num_threads(1)
    batches = (_our_batches if args.side in OURS else _timm_batches)(args)
    return per_second(lambda: next(batches), _LOADER_BATCH, args)


def _our_batches(args: argparse.Namespace) -> Any:
    return training_loader(args.photos, _LOADER_BATCH).batches(range(10**6))


def training_loader(path: Path, batch_size: int) -> Any:
    """Return the loader with which Swin-T's ImageNet recipe would read every image under `path`."""
    from swin.config import load
    from swin.data.loader import Shard
    from swin.run import build
    from swin.run.resolve.data import training_data

    opts = {"DATA.DATA_PATH": str(path), "DATA.VAL_SHARE": 0}
    cfg, data = training_data(load("swin_t", opts))
    return build.training_loader(cfg, data.train, Shard(), batch_size, build.build_objective(cfg))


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


def multiply(args: argparse.Namespace) -> None:
    """Measure the GFLOP/s of a large matmul, for a side such as "torch, float32"."""
    from swin.kernels.cpu.operations import matmul
    from swin.kernels.cpu.state import Rounding

    whose, kind = args.side.split(", ")
    a, b, out = torch.randn(3, 1536, 1536)
    gflop = 2 * 1536**3 / 1e9
    if whose == "swin":
        types = {"float32": Rounding.FLOAT, "int16": Rounding.INT16, "bfloat16": Rounding.BF16}
        return per_second(lambda: matmul(a, b, out, types[kind]), gflop, args)
    a, b, out = (matrix.to(getattr(torch, kind)) for matrix in (a, b, out))
    return per_second(lambda: torch.mm(a, b, out=out), gflop, args)


def main() -> None:
    tasks = (train, own_loop, epoch, segment, detect, infer, loader, multiply)
    args = argparse.Namespace(**json.loads(sys.argv[1]))
    args.photos = Path(args.photos)
    torch.manual_seed(0)
    {task.__name__: task for task in tasks}[args.task](args)
    kilobytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # as Linux counts
    print(f"{ANSWER}{kilobytes * 1024 / 1e6}")


if __name__ == "__main__":
    main()
