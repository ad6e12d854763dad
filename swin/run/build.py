"""Builds the model, the objective, the loaders and the schedule from a resolved config."""

from __future__ import annotations

import contextlib
import copy
from dataclasses import replace
from typing import Any, Sequence

import torch
from torch import nn

from swin.config import Config, needs
from swin.data.loader import Shard, TrainingLoader
from swin.data.split import Split
from swin.data.transforms.augment import Augmentation
from swin.engine.base import Backend
from swin.engine.devices.base import CAPABILITIES
from swin.engine.optim import Schedule, freeze_stages
from swin.engine.parallel import Layout
from swin.errors import InputError
from swin.model import LayerDropout, NpuDropPath, SwinTransformer
from swin.model.drop import Drop
from swin.model.layers import without_weights
from swin.model.resolution import Curriculum
from swin.model.transformer import Origin
from swin.objectives import DEFAULT_TASK
from swin.objectives.base import Objective
from swin.objectives.parts import Loss, Task
from swin.objectives.sampled import ChunkedSoftmax, SampledSoftmax
from swin.run.resolve.setup import Setup

_MOST_CLASSES_AT_ONCE = 50_000
_LEARNING_LOSS = needs.Feature(
    "A `loss` with parameters", "freeze them", ["eager_torch", "unsharded_model", "updates"]
)


def numbered_classes(count: int) -> list[str]:
    return [str(number) for number in range(count)]


def build_model(cfg: Config, device: str | None = None) -> SwinTransformer:
    """Build a randomly initialized model on the CPU, with layers that suit the target device.

    `device` is a device type such as "cuda" or "ipu", and defaults to MODEL.DEVICE.
    """
    device = device or cfg.model.device.replace("auto", "cpu")
    can = CAPABILITIES[device]
    model = SwinTransformer(
        cfg.arch,
        cfg.drop_schedule,
        drop_class=_drop_class(cfg, device),
        dropout=cfg.model.drop_rate,
        # Such a compiler has its own recomputation, and knows only torch's plain operators.
        checkpointing=cfg.train.use_checkpoint and not can.compiles_ahead,
        kernels="plain" if can.compiles_ahead else cfg.model.kernels,
    )
    model.origin = Origin(cfg.values)
    freeze_stages(model, cfg.model.freeze_stages)
    return model


def model_for(setup: Setup) -> SwinTransformer:
    """Build this rank's model. With sharding, ranks other than 0 build it without weight values."""
    with contextlib.nullcontext() if setup.holds_weights else without_weights():
        return build_model(setup.cfg, setup.device.name)


def adapt_model(model: SwinTransformer, cfg: Config, device: str) -> SwinTransformer:
    """Apply the config's drop path, checkpointing, kernels and freezing to a user's model.

    The model is changed in place and returned. `device` is a device type such as "cuda".
    """
    model.arch = cfg.arch
    before = model.drop.block_rates(model.arch.depth)
    model.drop = cfg.drop_schedule
    after = model.drop.block_rates(model.arch.depth)
    for block, old, new in zip(model.blocks(), before, after):
        for holder in list(block.modules()):
            for name, drop in list(holder.named_children()):
                if not isinstance(drop, Drop):
                    continue
                rate = new if drop.rate == old else 0  # one that the user has turned off stays so
                if type(drop) in (LayerDropout, NpuDropPath):
                    setattr(holder, name, _drop_class(cfg, device)(rate))
                getattr(holder, name).set_rate(rate, model.drop.rescale)
    if cfg.train.use_checkpoint:
        model.set_grad_checkpointing(True)
    if model.kernels != cfg.model.kernels:
        model.use_kernels(cfg.model.kernels)
    freeze_stages(model, cfg.model.freeze_stages)
    return model


def _drop_class(cfg: Config, device: str) -> type[Drop]:
    can = CAPABILITIES[device]
    is_masked = cfg.model.drop.type == "npu_drop_path"
    if cfg.model.drop.type == "auto":
        is_masked = cfg.train.compile or can.prefers_masking
    return NpuDropPath if is_masked or can.static_shapes else LayerDropout


def _task(cfg: Config, classes: Sequence[str] | None = None, loss: Loss | None = None) -> Task:
    return Task(
        classes=classes or numbered_classes(cfg.model.num_classes),
        mixing=cfg.mixing,
        label_smoothing=cfg.model.label_smoothing,
        loss=loss,
        balances_loss=cfg.train.balance == "loss",
        preprocessing=cfg.preprocessing,
        arch=cfg.arch,
        settings=cfg.task_settings,
        calibrates=cfg.test.calibrate,
    )


def build_objective(
    cfg: Config, classes: Sequence[str] | None = None, loss: Loss | None = None
) -> Objective:
    """Build the training objective (the task's loss and metrics), and validate TRAIN.BEST_METRIC.

    `classes` are the class names, and `loss` is a user's replacement for the task's loss.
    """
    if isinstance(loss, nn.Module) and any(p.requires_grad for p in loss.parameters()):
        device = needs.device_feature(cfg.model.device.replace("auto", "cpu"))
        needs.check(_LEARNING_LOSS, device, *needs.features_of(cfg))
    task = _task(cfg, classes, loss)
    sampled = task.arch.sampled_classes
    objective = SampledSoftmax(task) if sampled else cfg.objective_class(task)
    if cfg.train.best_metric not in ("", *objective.metrics):
        raise InputError(
            f"TRAIN.BEST_METRIC is {cfg.train.best_metric!r}; for this task it must be one of "
            f"{', '.join(objective.metrics)}."
        )
    return objective


def inference_objective(cfg: Config, classes: Sequence[str], can_chunk: bool) -> Objective:
    """Build the objective (the task's loss and metrics) for evaluation and prediction.

    `can_chunk` lets a very large classifier compute its logits a chunk of classes at a time.
    """
    objective = cfg.objective_class
    is_large = cfg.model.head.sampled_classes or len(classes) > _MOST_CLASSES_AT_ONCE
    if can_chunk and is_large and cfg.model.task == DEFAULT_TASK:
        objective = ChunkedSoftmax
    return objective(_task(cfg, classes))


def probe_objective(cfg: Config, split: Split, loss: Loss | None = None) -> Objective:
    """Build the objective for fitting a linear probe to `split`, without label smoothing.

    A probe has no sampler, so any TRAIN.BALANCE setting weights the loss by class instead.
    """
    if isinstance(loss, nn.Module):
        loss = loss_copy(loss, torch.device("cpu")).requires_grad_(False)
    task = _task(cfg, split.classes, loss)
    task = replace(task, label_smoothing=0.0, balances_loss=cfg.train.balance != "none")
    objective = cfg.objective_class(task)
    objective.fit_targets(split.labels)
    return objective


def loss_copy(loss: nn.Module, device: torch.device) -> nn.Module:
    """Deep-copy a user's loss module, copying its parameters and buffers directly to `device`."""
    moved: dict[int, Any] = {id(b): b.to(device, copy=True) for b in loss.buffers()}
    for parameter in loss.parameters():
        values = parameter.detach().to(device, copy=True)
        moved[id(parameter)] = nn.Parameter(values, parameter.requires_grad)
    return copy.deepcopy(loss, moved)


def shard_of(backend: Backend, workers: int) -> Shard:
    """Return the `Shard` that tells the data loader this rank's slice of each global batch."""
    reads = backend.reads_images
    return Shard(
        backend.dp_rank, backend.dp_size, reads, workers if reads else 0, backend.ranks.cpus
    )


def training_loader(
    cfg: Config,
    split: Split,
    shard: Shard,
    global_batch: int,
    objective: Objective,
    augmentation: Augmentation | None = None,
) -> TrainingLoader:
    balances = cfg.train.balance == "sampler"
    return objective.training_loader(
        split,
        cfg.preprocessing,
        shard,
        augmentation=augmentation or cfg.augmentation,
        mixing=objective.mixing,
        drop=cfg.drop_schedule,
        depth=cfg.arch.depth,
        global_batch=global_batch,
        seed=cfg.seed,
        prepare=objective.prepare,
        sample_weights=objective.sample_weights(split.labels) if balances else None,
        curriculum=_curriculum(cfg, cfg.train.epochs * (len(split) // global_batch)),
    )


def build_schedule(cfg: Config, layout: Layout, per_epoch: int) -> Schedule:
    train = cfg.train
    scheduler = train.lr_scheduler
    scale = layout.lr_scale(train.lr_reference_batch)
    return Schedule(
        name=scheduler.name,
        steps=train.epochs * per_epoch,
        peak=train.base_lr * scale,
        warmup_steps=int(train.warmup_epochs * per_epoch),
        first=train.warmup_lr * scale,
        last=train.min_lr * scale,
        cosine_after_warmup=scheduler.warmup_prefix,
        decay_steps=max(1, int(scheduler.decay_epochs * per_epoch)),
        milestones=[int(epoch * per_epoch) for epoch in scheduler.multisteps],
        decay=scheduler.gamma if scheduler.name == "multistep" else scheduler.decay_rate,
        curriculum=_curriculum(cfg, train.epochs * per_epoch),
    )


def _curriculum(cfg: Config, steps: int) -> Curriculum | None:
    sizes = cfg.training_sizes
    return Curriculum.of(cfg.backbone, sizes, steps) if sizes else None
