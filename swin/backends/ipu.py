"""The IPU backend. PopTorch compiles forward, loss, backward and the update into one call."""

from __future__ import annotations

import contextlib
import math
from typing import Any, Iterator, Mapping

import torch
from torch import Tensor, nn

from swin.backends import ipu_options
from swin.backends.averaging import MovingAverage
from swin.backends.base import Backend, Execution, Learning, Outcome, Predictor, Update
from swin.backends.devices import DTYPES
from swin.backends.ipu_options import Ipu, IpuSettings
from swin.backends.objective import Normalise, weighted_losses
from swin.backends.optimizers import set_learning_rate, torch_groups
from swin.backends.ranks import Ranks
from swin.data.batch import Batch
from swin.model import SwinTransformer
from swin.spec.devices import HALF

_HALF_LOSS_SCALE = 128.0
_DEVICE_STATE = ("ipu_state", "ipu_param")


class _Program(nn.Module):
    """All that runs on the IPUs. With labels it returns the loss, and without, the logits."""

    def __init__(
        self,
        ipu: Ipu,
        model: SwinTransformer,
        execution: Execution,
        recompute_midway: bool,
        smoothing: float,
    ) -> None:
        super().__init__()
        self.model = model
        self.normalise = Normalise(execution.mean, execution.std)
        self.stages = execution.stages
        self.recompute_midway = recompute_midway
        self.smoothing = smoothing
        # A mark holds until the next one, so an identity can open a stage between any two units.
        self.marks = nn.ModuleList(
            ipu.poptorch.BeginBlock(nn.Identity(), f"stage{index}", ipu_id=index)
            for index in range(len(self.stages))
        )
        self.mark_loss = ipu.poptorch.identity_loss
        self.store = ipu.poptorch.recomputationCheckpoint

    def forward(
        self,
        images: Tensor,
        keep: Tensor | None = None,
        labels: Tensor | None = None,
        share: Tensor | None = None,
        weights: Tensor | None = None,
    ) -> Tensor:
        x, units = images, self.model.units()
        for mark, stage in zip(self.marks, self.stages):
            x = mark(x)
            if stage.start == 0:
                x = self.normalise(x)
            for place, index in enumerate(stage):
                if self.recompute_midway and labels is not None and 0 < place == len(stage) // 2:
                    x = self.store(x)
                x = units[index].run(x, keep)
        if labels is None or share is None or weights is None:
            return x.float()
        losses = weighted_losses(x, labels, share, weights, self.smoothing)
        return self.mark_loss(losses, "mean")


class IpuBackend(Backend):
    """Training and evaluation are two executables, which take turns on the same IPUs."""

    def __init__(
        self,
        model: SwinTransformer,
        ipu: Ipu,
        execution: Execution,
        settings: IpuSettings,
        learning: Learning | None = None,
    ) -> None:
        self.ranks = Ranks()
        self.updates_per_call = settings.device_iterations
        rows = execution.micro_batch * settings.replicas
        self.evaluation_rows = rows * ipu_options.inference_iterations(execution)
        self._rows_per_call = rows * execution.accumulation * settings.device_iterations
        self._ipu, self._execution, self._settings = ipu, execution, settings
        self._model, self._dtype = model, DTYPES[execution.precision.weights]
        smoothing = learning.label_smoothing if learning else 0.0
        self._program = _Program(ipu, model, execution, settings.recompute_midway, smoothing)
        self._program.to(self._dtype)
        parameters = dict(model.named_parameters())
        self._average = MovingAverage(parameters, learning.ema_decay if learning else 0)
        self._trainer: Any = None
        self._predictor: Any = None
        self._random_state: list[int] | None = None
        if learning:
            self._groups = learning.optimizer.groups_among(parameters)
            self._optimizer = self._make_optimizer(learning, torch_groups(self._groups, parameters))

    def _make_optimizer(self, learning: Learning, groups: list[dict[str, Any]]) -> Any:
        optim, recipe = self._ipu.poptorch.optim, learning.optimizer
        default_scale = _HALF_LOSS_SCALE if self._execution.precision == HALF else 1.0
        arguments = {
            **recipe.arguments,
            "weight_decay": 0.0,  # each group has its own
            "loss_scaling": learning.loss_scale or default_scale,
            "accum_type": self._dtype,
        }
        if recipe.name == "lamb":
            return optim.LAMB(groups, **arguments, bias_correction=True)
        arguments["max_grad_norm"] = learning.largest_norm  # 0 would be a real limit
        if recipe.name == "sgd":  # only a separate accumulator gives torch's mathematics
            return optim.SGD(groups, **arguments, use_combined_accum=False)
        return optim.AdamW(groups, **arguments, first_order_momentum_accum_type=self._dtype)

    def compile(self) -> None:
        """Both executables, into the cache."""
        self._compile_trainer()
        _detach(self._trainer)
        self._compile_predictor()

    def _blank(self, rows: int) -> Batch:
        arch = self._model.arch
        return Batch.blank(rows, arch.boundary_shapes[0], 2 * arch.depth)

    def _compile_trainer(self) -> None:
        options = ipu_options.training_options(self._ipu, self._execution, self._settings)
        self._program.train()
        self._trainer = self._ipu.poptorch.trainingModel(self._program, options, self._optimizer)
        self._trainer.compile(*self._inputs(self._blank(self._rows_per_call)))
        if self._random_state:
            self._trainer.rng_state = self._random_state

    def _compile_predictor(self) -> None:
        options = ipu_options.inference_options(self._ipu, self._execution, self._settings)
        self._program.eval()
        self._predictor = self._ipu.poptorch.inferenceModel(self._program, options)
        self._predictor.compile(self._blank(self.evaluation_rows).images)

    def _inputs(self, batch: Batch) -> tuple[Tensor, ...]:
        # The IPU takes a mean over rows; with these weights that is the mean over real images.
        weights = batch.weights.reshape(self.updates_per_call, -1)
        weights = weights * weights.shape[1] / weights.sum(1, keepdim=True).clamp(min=1)
        inputs = (batch.images, batch.keep.to(self._dtype), batch.labels, batch.share, weights)
        return (*(tensor.contiguous() for tensor in inputs[:-1]), weights.flatten())

    def step(self, batch: Batch, lr: float) -> list[Update]:
        if self._trainer is None:
            self._compile_trainer()
        self._program.train()
        # Attaching restores the saved learning rate, so the new one must be sent after it.
        _attach(self._trainer)
        set_learning_rate(self._optimizer, self._groups, lr)
        self._trainer.setOptimizer(self._optimizer)
        losses = self._trainer(*self._inputs(batch)).float().reshape(self.updates_per_call, -1)
        if self._average.decay:
            self._trainer.copyWeightsToHost()
        self._average.update(self.updates_per_call)
        return [
            Update(loss, None, Outcome.APPLIED if math.isfinite(loss) else Outcome.SPOILED)
            for loss in losses.mean(1).tolist()
        ]

    @contextlib.contextmanager
    def predicting(self) -> Iterator[Predictor]:
        _detach(self._trainer)  # which brings the weights to the host
        with self._average.in_place_of_weights():
            if self._predictor is None:
                self._compile_predictor()
            self._program.eval()
            _attach(self._predictor)
            self._predictor.copyWeightsToDevice()
            try:
                yield self._predict
            finally:
                _detach(self._predictor)

    def _predict(self, images: Tensor) -> Tensor:
        padded = self._blank(self.evaluation_rows).images
        padded[: len(images)] = images
        return self._predictor(padded)[: len(images)].clone()

    def _weights(self) -> dict[str, Tensor]:
        """Only the wrapped module's own `state_dict` is free of PopTorch's classes."""
        state = self._program.state_dict()
        return {name[len("model.") :]: value.detach().float() for name, value in state.items()}

    def first_non_finite_unit(self, batch: Batch) -> str | None:
        """On the host. The update has happened by now, so this shows where it spread."""
        model = SwinTransformer(self._model.arch, path="plain").eval()
        model.load_state_dict(self._weights())
        normalise = Normalise(self._execution.mean, self._execution.std)
        x = normalise(batch.images[: self._execution.micro_batch])
        with torch.no_grad():
            for unit in model.units():
                x = unit.run(x, None)
                if not x.to(self._dtype).isfinite().all():
                    return unit.name
        return None

    def state(self) -> dict[str, Any]:
        optimizer = self._optimizer.state_dict()
        random_state = self._random_state if self._trainer is None else self._trainer.rng_state
        return {
            **self._average.state(self._weights()),
            "optimizer": {key: optimizer[key] for key in _DEVICE_STATE},
            "random_state": random_state,
        }

    def load(self, state: Mapping[str, Any]) -> None:
        self._model.load_state_dict(self._average.load(state))
        if "optimizer" in state:
            self._optimizer.load_state_dict({**self._optimizer.state_dict(), **state["optimizer"]})
        self._random_state = state.get("random_state")

    def close(self) -> None:
        for executor in (self._predictor, self._trainer):
            if executor is not None:
                executor.destroy()


def _attach(executor: Any) -> None:
    if not executor.isAttachedToDevice():
        executor.attachToDevice()


def _detach(executor: Any) -> None:
    if executor is not None and executor.isAttachedToDevice():
        executor.detachFromDevice()
