"""The base class of a task, through which the engine trains, scores and reports it."""

from __future__ import annotations

import inspect
import math
from pathlib import Path
from typing import Any, Callable, Iterator, Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from swin.data.batch import Batch
from swin.data.spec import TargetKind
from swin.engine.base import UpdateHook
from swin.engine.optim import OptimizerRecipe
from swin.errors import InputError
from swin.model.architecture import Architecture
from swin.model.heads import HeadSpec
from swin.objectives.parts import (
    Evaluator,
    Metric,
    Pictures,
    Records,
    ReportSection,
    Settings,
    Task,
)
from swin.utils import compat, host

__all__ = ["Metric", "Objective", "Pictures", "ReportSection"]

TEMPLATES = Path(__file__).parent / "templates"

# The capabilities that only some tasks offer, in words that complete "this feature needs ...".
TASK_OFFERS = {
    "targets": "targets from the data",
    "class_logits": "one softmax over classes for each image",
    "balancing": "weights for rare classes",
    "probe": "a head that can be fitted to pooled features",
    "resizing": "training at smaller image sizes",
    "image_augmentation": "targets that stay right when only the image is changed",
    "image_outputs": "one output for each image",
    "dense_output": "an output for each pixel",
    "objects": "a list of objects for each image",
    "zooming": "targets that are zoomed and cropped with their image",
    "averaging": "predictions that can be averaged",
    "confidence": "a probability for each prediction",
}
# The keys of the augmentations that change an image but not its targets, each turned off.
IMAGE_AUGMENTATION_OFF: dict[str, Any] = {
    "AUG.CROP_SCALE": [1.0, 1.0],
    "AUG.CROP_RATIO": None,
    "AUG.AUTO_AUGMENT": "none",
    "AUG.CUTMIX_MINMAX": None,
    "AUG.SHIFT": 0,
    **dict.fromkeys(("AUG.REPROB", "AUG.MIXUP", "AUG.CUTMIX"), 0.0),
}


class Objective(Evaluator, nn.Module):
    """The base class of a task: its head, loss, target preparation, evaluation and prediction.

    `forward` and `infer` may be compiled for an IPU, so they keep shapes fixed and avoid `.item()`.
    """

    head: type[HeadSpec] = HeadSpec  # the linear head, or a subclass of `swin.model.Head`
    config_keys: Sequence[str] = ()  # those whose values it finds in `task.settings`
    defaults: Mapping[str, Any] = {}  # config keys that have another default for this task

    # `swin.config.needs` refuses a device, layout or feature that does not fit these.
    offers = frozenset({"image_augmentation", "image_outputs"})  # from TASK_OFFERS
    needs: Sequence[str] = ()  # from `swin.config.needs.NEEDS`
    needs_images = False  # in the loss, which may be on another rank than the stem
    needs_host = False  # in every update, for `update_hook`

    def __init__(self, task: Task) -> None:
        super().__init__()
        self.task = task
        self.mixing = task.mixing

    @classmethod
    def all_offers(cls) -> set[str]:
        """Return the names of the capabilities (from `TASK_OFFERS`) that this task supports.

        They are those in the attribute `offers`, plus those that other class attributes imply.
        """
        implied = {
            "targets": cls.targets != TargetKind.NONE,
            "averaging": cls.averages,
            "confidence": cls.has_confidence,
        }
        return {*cls.offers, *(name for name, is_offered in implied.items() if is_offered)}

    @classmethod
    def check_settings(cls, settings: Settings, arch: Architecture) -> Iterator[tuple[str, str]]:
        """Yield (config key, error text to follow the key's name) for each invalid task setting."""
        yield from ()

    def state(self) -> dict[str, Any]:
        """Return values fitted to the data, such as a softmax temperature, for the checkpoint."""
        return {}

    def load(self, state: Mapping[str, Any]) -> None:
        """Restore the fitted values that `state()` saved. An empty mapping means the defaults."""

    def update_hook(self, head: Any, recipe: OptimizerRecipe, keeps_ema: bool) -> UpdateHook:
        """Return the hook that runs around each optimizer step; by default it does nothing.

        In pipeline parallelism, `head` is None on a rank that does not hold the model's head.
        """
        return UpdateHook()

    def model_input(self, images: Tensor, batch: Batch) -> Any:
        """Return the backbone's input: the normalized images, or (images, patch mask) in SimMIM."""
        return images

    def forward(self, head: nn.Module, features: Tensor, batch: Batch) -> Tensor:
        """Apply the head, and return each sample's training loss as float32 [samples]."""
        outputs = head(features).float()
        with compat.without_autocast(outputs.device.type):
            if self.task.loss is None:
                return self.loss(outputs, batch)
            first, partner = (self._user_loss(outputs, batch, side) for side in (0, 1))
            return batch.lam * first + (1 - batch.lam) * partner

    def loss(self, outputs: Tensor, batch: Batch) -> Tensor:
        """Return each sample's loss, given the head's outputs."""
        raise NotImplementedError

    def plain_targets(self, batch: Batch, side: int) -> Tensor:
        """Return the batch's targets in the form that a user-supplied loss function takes.

        `side` 0 selects each sample's own target, and 1 the target of its mixup partner.
        """
        return batch.targets["labels"][:, side]

    def loss_weights(self, batch: Batch, side: int) -> Tensor:
        """Return each sample's class-balancing weight, to multiply a user-supplied loss by.

        `side` 0 uses each sample's own label, and 1 the label of its mixup partner.
        """
        raise NotImplementedError

    def infer(self, head: nn.Module, features: Tensor, batch: Batch | None = None) -> Tensor:
        """Apply the head for evaluation or prediction, and return one output for each sample."""
        return head(features)

    def accumulate(self, outputs: Tensor, batch: Batch, images: int) -> Records:
        """Return {"loss": each image's loss} for an evaluated batch. `images` is unused here."""
        return {"loss": self.loss(outputs, batch)}

    def fold_into(self, head: nn.Module) -> None:
        """Bake any fitted output scaling, such as a temperature, into the head's parameters."""

    def adopt_rows(self, head: Any, rows: Mapping[int, int], state: Mapping[str, Any]) -> None:
        """Rescale head parameters copied from a pretrained model, to preserve their predictions.

        `rows` maps an output index of this head to that of the pretrained head. `state` is what the
        pretrained model's objective had fitted, such as its targets' mean and standard deviation.
        """

    def _user_loss(self, outputs: Tensor, batch: Batch, side: int) -> Tensor:
        losses = sample_losses(self.task.loss, outputs, self.plain_targets(batch, side))
        return losses * self.loss_weights(batch, side) if self.task.balances_loss else losses


class Embedding(Objective):
    """An objective that outputs pooled backbone features, for `swin embed` and linear probes."""

    def __init__(self) -> None:
        super().__init__(Task(classes=()))

    def infer(self, head: nn.Module, features: Tensor, batch: Batch | None = None) -> Tensor:
        return features

    def accumulate(self, outputs: Tensor, batch: Batch, images: int) -> Records:
        return {"features": outputs}

    def summarize(self, records: Records) -> dict[str, float]:
        return {}


def sample_losses(loss: Any, outputs: Tensor, targets: Tensor) -> Tensor:
    """Return a user-supplied loss for each sample, as [samples], even if `loss` would reduce."""
    has_reduction = _has_reduction(loss)
    if not has_reduction:
        losses = batch_loss(loss, outputs, targets)
    elif hasattr(loss, "reduction"):
        with host.setting(loss, "reduction", "none"):
            losses = batch_loss(loss, outputs, targets)
    else:
        losses = batch_loss(loss, outputs, targets, reduction="none")
    if has_reduction and losses.dim() > 1:
        losses = losses.flatten(1).mean(1)
    if isinstance(losses, Tensor) and losses.dim() == 0:
        pairs = zip(outputs.split(1), targets.split(1))
        losses = torch.stack([batch_loss(loss, *pair) for pair in pairs])
    if not isinstance(losses, Tensor) or losses.shape != (len(outputs),):
        given = f"shape {list(losses.shape)}" if isinstance(losses, Tensor) else repr(losses)
        raise InputError(
            f"`loss` returned {given} for {len(outputs)} samples; it must return their mean, or "
            'one value for each, as with reduction="none".'
        )
    return losses


def batch_loss(loss: Any, outputs: Tensor, targets: Tensor, **options: str) -> Any:
    """Return `loss(outputs, targets)`, with one-hot targets for timm's SoftTargetCrossEntropy."""
    if type(loss).__name__ == "SoftTargetCrossEntropy" and targets.dim() == 1:  # timm's
        targets = F.one_hot(targets, outputs.shape[1]).to(outputs.dtype)
    return loss(outputs, targets, **options)


def check_loss_is_by_sample(loss: Any, outputs: Tensor, targets: Tensor) -> None:
    """Raise InputError if a user-supplied loss cannot be split into a loss for each sample.

    That is so if its value for the batch is neither the mean nor the sum of the per-sample values.
    """
    losses = sample_losses(loss, outputs, targets)
    total = batch_loss(loss, outputs, targets)
    if total.dim() or _has_reduction(loss):
        return
    if not torch.stack([losses.mean(), losses.sum()]).isclose(total, rtol=1e-3).any():
        raise InputError(
            "`loss` gives one number for a batch, which is not the mean of its samples' own, as "
            "happens with class weights. Return a value for each sample, as with "
            'reduction="none".'
        )


def _has_reduction(loss: Any) -> bool:
    """Return whether a loss module or function has a `reduction` option, as torch's losses do."""
    if isinstance(loss, nn.Module):
        return isinstance(getattr(loss, "reduction", None), str)
    try:
        return "reduction" in inspect.signature(loss).parameters
    except ValueError:  # a built-in function
        return False


# The deviation of a normal prior on log T. Without one, a few validation images that are all
# classified correctly would drive T to 0, and every answer to certainty.
_PRIOR = 0.5
_WIDEST = 4.0  # log T
_TOLERANCE = 1e-4
_GOLDEN = (math.sqrt(5) - 1) / 2


class TemperatureScaled(Objective):
    """The base of the tasks whose logits TEST.CALIBRATE divides by a temperature."""

    averages = True
    has_confidence = True
    temperature = 1.0

    def state(self) -> dict[str, Any]:
        return {} if self.temperature == 1 else {"temperature": self.temperature}

    def load(self, state: Mapping[str, Any]) -> None:
        self.temperature = state.get("temperature", 1.0) if self.task.calibrates else 1.0

    @torch.no_grad()
    def fold_into(self, head: Any) -> None:
        """Divide the head's weight and bias by the temperature, and reset the temperature to 1."""
        if self.temperature != 1:
            head.weight.div_(self.temperature)
            head.bias.div_(self.temperature)
            self.temperature = 1.0


def fit_temperature(summed_loss: Callable[[float], Tensor]) -> float:
    """Return the softmax or sigmoid temperature T that minimizes `summed_loss(T)` plus a prior.

    `summed_loss` gives the total negative log-likelihood. The prior on log T is normal, with mean
    0.
    """

    def cost(logarithm: float) -> float:
        return float(summed_loss(math.exp(logarithm))) + (logarithm / _PRIOR) ** 2 / 2

    # A golden-section search, which needs one new value in each round.
    near, far = -_WIDEST, _WIDEST
    best = far - _GOLDEN * (far - near)
    lowest = cost(best)
    while abs(far - near) > _TOLERANCE:
        trial = near + _GOLDEN * (far - near)
        if (value := cost(trial)) < lowest:
            near, best, lowest = best, trial, value
        else:
            near, far = trial, near
    return math.exp(best)
