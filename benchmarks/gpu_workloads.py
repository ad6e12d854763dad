"""One step of the GPU benchmark, in this process. `gpu` starts it, and reads the RESULT line."""

from __future__ import annotations

import argparse
import gzip
import itertools
import json
import os
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any, Iterator, NamedTuple

import numpy as np
import torch
from PIL import Image

import swin


class Size(NamedTuple):
    cfg: str
    batch: int
    warm_up: int = 40  # updates; enough to use up what the loaders made while the model compiled
    timed: int = 60
    classes: int = 1000
    opts: dict[str, Any] = {}


_TINY = {"EMBED_DIM": 16, "DEPTHS": [1], "NUM_HEADS": [1], "WINDOW_SIZE": 4}
SIZES = {
    "swin_t": Size("swin_t", 128),
    "swin_b": Size("swin_b", 64),
    "tiny": Size(
        "swin_t",
        2,
        1,
        2,
        2,
        {"DATA.IMG_SIZE": 16, **{f"MODEL.SWIN.{k}": v for k, v in _TINY.items()}},
    ),
}
_DISTINCT_PHOTOS = 200


class Clock:
    """Images per second between two updates, with the device idle at both."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.size, self.on_gpu = args.size, args.device == "cuda"
        self.times: dict[int, float] = {}
        self.marks = self.size.warm_up, self.size.warm_up + self.size.timed
        if self.on_gpu:
            torch.cuda.reset_peak_memory_stats()

    def after(self, update: int) -> None:
        if update in self.marks:
            if self.on_gpu:
                torch.cuda.synchronize()
            self.times[update] = time.perf_counter()

    def result(self) -> dict[str, Any]:
        seconds = self.times[self.marks[1]] - self.times[self.marks[0]]
        return {
            "batch": self.size.batch,
            "images_per_s": self.size.batch * self.size.timed / seconds,
            "peak_gb": torch.cuda.max_memory_allocated() / 1e9 if self.on_gpu else None,
        }


def photos(args: argparse.Namespace) -> None:
    """Class folders of 500 x 375 JPEGs, ImageNet's usual size, for one long enough epoch."""
    size, rng = args.size, np.random.default_rng(0)
    images = max(
        s.batch * (s.warm_up + s.timed + 4) for s in SIZES.values() if s.classes == size.classes
    )
    for split, count in (("train", images), ("val", size.classes)):
        paths = [
            Path(
                args.scratch,
                "photos",
                split,
                f"n{number % size.classes:04}",
                f"{split}{number}.jpg",
            )
            for number in range(count)
        ]
        for number, path in enumerate(paths):
            path.parent.mkdir(parents=True, exist_ok=True)
            if number < _DISTINCT_PHOTOS:
                _photo(rng).save(path, quality=92)
            else:
                os.link(paths[number % _DISTINCT_PHOTOS], path)


def _photo(rng: np.random.Generator) -> Image.Image:
    """Smooth colours under grain, which sets the file's size and so the time to decode it."""
    colours = Image.fromarray(rng.integers(256, size=(12, 16, 3), dtype=np.uint8))
    pixels = np.asarray(colours.resize((500, 375))) + rng.normal(0, 18, (375, 500, 1))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def run_ours(args: argparse.Namespace, data: str, updates: int, **given: Any) -> Any:
    size = args.size
    opts = {
        **size.opts,
        "MODEL.DEVICE": args.device,
        "MODEL.KERNELS": "triton" if "triton" in args.side else "auto",
        "TRAIN.COMPILE": "compiled" in args.side,
        "PRECISION": "[bfloat16, float]" if args.device == "cuda" else "float",
        "DATA.BATCH_SIZE": size.batch,
        "PRINT_FREQ": int(np.gcd(size.warm_up, size.timed)),
    }
    if data == "synthetic":
        opts["DATA.DATASET"] = "synthetic"
        opts["DATA.SYNTHETIC_IMAGES"] = size.batch * (updates + 10)
    else:
        given["data"] = Path(args.scratch, "photos")
    if args.device == "cpu":
        opts["DATA.NUM_WORKERS"] = 0
    output = tempfile.mkdtemp(dir=args.scratch)
    return swin.train(size.cfg, opts, output=output, max_steps=updates, **given)


def time_ours(args: argparse.Namespace, data: str) -> dict[str, Any]:
    """The real loop. Even synthetic images are made, mixed and copied; timm is handed its own."""
    clock = Clock(args)
    # Two more updates, so that both marks are logged as any other update is, and not as the last.
    run = run_ours(
        args, data, clock.marks[1] + 2, callbacks=[lambda line: clock.after(line["step"])]
    )
    waits = [line["data_wait"] for line in run.metrics if line["step"] > clock.marks[0]]
    return {**clock.result(), "data_wait": float(np.mean(waits))}


class Timm:
    """The same model and recipe, as timm's train.py runs them."""

    def __init__(self, args: argparse.Namespace) -> None:
        from timm.models.swin_transformer import SwinTransformer

        self.args, self.cfg = args, swin.load_config(args.size.cfg, args.size.opts)
        shape = self.cfg.MODEL.SWIN
        torch.backends.cudnn.benchmark = True
        model = SwinTransformer(
            img_size=self.cfg.DATA.IMG_SIZE,
            num_classes=args.size.classes,
            embed_dim=shape.EMBED_DIM,
            depths=shape.DEPTHS,
            num_heads=shape.NUM_HEADS,
            window_size=shape.WINDOW_SIZE,
            drop_path_rate=self.cfg.MODEL.DROP_PATH_RATE,
        ).to(args.device)
        self.shape = (3, *model.patch_embed.img_size)
        self.optimizer = torch.optim.AdamW(model.parameters(), 1e-5, weight_decay=0.05, fused=True)
        self.model = torch.compile(model) if "compiled" in args.side else model

    def batches(self, data: str) -> Iterator[Any]:
        from timm.data import FastCollateMixup, ImageDataset, create_loader

        size, device = self.args.size, torch.device(self.args.device)
        if data == "synthetic":
            images = torch.randn(size.batch, *self.shape, device=device)
            targets = torch.randn(size.batch, size.classes, device=device).softmax(1)
            return itertools.repeat((images, targets))
        workers = len(os.sched_getaffinity(0)) - 1 if device.type == "cuda" else 0
        loader = create_loader(
            ImageDataset(str(Path(self.args.scratch, "photos", "train"))),
            self.shape,
            size.batch,
            is_training=True,
            re_prob=self.cfg.AUG.REPROB,
            re_mode=self.cfg.AUG.REMODE,
            auto_augment=self.cfg.AUG.AUTO_AUGMENT,
            interpolation=self.cfg.DATA.INTERPOLATION,
            collate_fn=FastCollateMixup(
                self.cfg.AUG.MIXUP, self.cfg.AUG.CUTMIX, num_classes=size.classes
            ),
            num_workers=workers,
            persistent_workers=False,
            pin_memory=device.type == "cuda",
            device=device,
        )
        return iter(loader)

    def step(self, images: torch.Tensor, targets: torch.Tensor) -> None:
        with torch.autocast(self.args.device, torch.bfloat16, enabled=images.is_cuda):
            loss = torch.nn.functional.cross_entropy(self.model(images), targets)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.cfg.TRAIN.CLIP_GRAD)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def time(self, data: str) -> dict[str, Any]:
        clock, batches = Clock(self.args), self.batches(data)
        for update in range(1, clock.marks[1] + 1):
            self.step(*next(batches))
            clock.after(update)
        return clock.result()


def train(args: argparse.Namespace) -> list[dict[str, Any]]:
    timm = Timm(args) if args.side.startswith("timm") else None
    return [
        {"data": data, **(timm.time(data) if timm else time_ours(args, data))}
        for data in ("synthetic", "JPEGs")
    ]


def fill_cache(args: argparse.Namespace) -> None:
    if args.side.startswith("timm"):
        timm = Timm(args)
        timm.step(*next(timm.batches("synthetic")))
    else:
        run_ours(args, "synthetic", 1)


def profile(args: argparse.Namespace) -> dict[str, Any]:
    """Keeps the trace of a few updates, and lists the kernels that took longest in it."""
    trace = (run_ours(args, "synthetic", 6, profile=True).folder / "trace.json").read_bytes()
    path = Path(args.out, "trace.json.gz")
    path.write_bytes(gzip.compress(trace))
    milliseconds: Counter[str] = Counter()
    for event in json.loads(trace)["traceEvents"]:
        if event.get("cat") == ("kernel" if args.device == "cuda" else "cpu_op"):
            milliseconds[event["name"]] += event["dur"] / 1000
    if not milliseconds:
        sys.exit(f"{path} holds no kernel: the profiler cannot see this device.")
    return {
        "model": args.model,
        "side": args.side,
        "trace": path.name,
        "total_ms": sum(milliseconds.values()),
        "longest_ms": dict(milliseconds.most_common(30)),
    }


def main() -> None:
    args = argparse.Namespace(**json.loads(sys.argv[1]))
    args.size = SIZES[args.model]
    torch.manual_seed(0)
    if args.device == "cpu":  # graphs are captured, but generating C++ would take minutes
        torch.compiler.set_stance(force_backend="aot_eager")
    tasks = {"photos": photos, "compile": fill_cache, "train": train, "profile": profile}
    print("\nRESULT", json.dumps(tasks[args.task](args)))


if __name__ == "__main__":
    main()
