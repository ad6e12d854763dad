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
    """A task: its head and its loss, with the targets, evaluator and predictor of `parts`.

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
        """Return `offers`, and the capabilities that follow from the task's other members."""
        implied = {
            "targets": cls.targets != TargetKind.NONE,
            "averaging": cls.averages,
            "confidence": cls.has_confidence,
        }
        return {*cls.offers, *(name for name, is_offered in implied.items() if is_offered)}

    @classmethod
    def check_settings(cls, settings: Settings, arch: Architecture) -> Iterator[tuple[str, str]]:
        """Yield each of `config_keys` whose value cannot work, and the rest of the message."""
        yield from ()

    def state(self) -> dict[str, Any]:
        """Return what the objective has fitted, as plain values for the checkpoint."""
        return {}

    def load(self, state: Mapping[str, Any]) -> None:
        """Restore what `state` returned. The mapping may be empty."""

    def update_hook(self, head: Any, recipe: OptimizerRecipe, keeps_ema: bool) -> UpdateHook:
        """Return the hook on each update. `head` is None on a rank that does not hold the head."""
        return UpdateHook()

    def model_input(self, images: Tensor, batch: Batch) -> Any:
        """Return the stem's input: the normalized images, or those and a mask of patches."""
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
        """Return targets for a user's loss: each sample's (side 0) or its mixup partner's (1)."""
        return batch.targets["labels"][:, side]

    def loss_weights(self, batch: Batch, side: int) -> Tensor:
        """Return the weight that `TRAIN.BALANCE loss` gives to each value of a user's loss."""
        raise NotImplementedError

    def infer(self, head: nn.Module, features: Tensor, batch: Batch | None = None) -> Tensor:
        """Return the outputs for `accumulate` and `postprocess`, as [samples, any width]."""
        return head(features)

    def accumulate(self, outputs: Tensor, batch: Batch, images: int) -> Records:
        """Keep each image's loss, whose mean is the default score."""
        return {"loss": self.loss(outputs, batch)}

    def fold_into(self, head: nn.Module) -> None:
        """Move any fitted scaling of the outputs, such as a temperature, into the head."""

    def adopt_rows(self, head: Any, rows: Mapping[int, int], state: Mapping[str, Any]) -> None:
        """Rescale the rows that the head took from pretrained weights, so that they predict alike.

        `rows` maps a row of this head to the pretrained one, and `state` is what the pretrained
        weights' objective had fitted.
        """

    def _user_loss(self, outputs: Tensor, batch: Batch, side: int) -> Tensor:
        losses = sample_losses(self.task.loss, outputs, self.plain_targets(batch, side))
        return losses * self.loss_weights(batch, side) if self.task.balances_loss else losses


class Embedding(Objective):
    """Gives the pooled features instead of the head's output, for `embed` and for probes."""

    def __init__(self) -> None:
        super().__init__(Task(classes=()))

    def infer(self, head: nn.Module, features: Tensor, batch: Batch | None = None) -> Tensor:
        return features

    def accumulate(self, outputs: Tensor, batch: Batch, images: int) -> Records:
        return {"features": outputs}

    def summarize(self, records: Records) -> dict[str, float]:
        return {}


def sample_losses(loss: Any, outputs: Tensor, targets: Tensor) -> Tensor:
    """Return a user's loss of each sample, even if that loss reduces over the batch."""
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
    """Call a user's loss with the targets in the form that it takes."""
    if type(loss).__name__ == "SoftTargetCrossEntropy" and targets.dim() == 1:  # timm's
        targets = F.one_hot(targets, outputs.shape[1]).to(outputs.dtype)
    return loss(outputs, targets, **options)


def check_loss_is_by_sample(loss: Any, outputs: Tensor, targets: Tensor) -> None:
    """Refuse a batch's loss that is neither the mean nor the sum of its samples' own losses."""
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
    """Return whether a module or a function can be asked not to reduce, as torch's can."""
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
        """Divide the head's weights by the temperature, which then is 1."""
        if self.temperature != 1:
            head.weight.div_(self.temperature)
            head.bias.div_(self.temperature)
            self.temperature = 1.0


def fit_temperature(summed_loss: Callable[[float], Tensor]) -> float:
    """Return the most probable temperature, given the negative log-likelihood at any."""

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
