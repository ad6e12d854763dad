"""The IPU backend. PopTorch compiles forward, loss, backward and the update into one call."""

from __future__ import annotations

import contextlib
import functools
import logging
import math
from typing import TYPE_CHECKING, Any, Iterator, Mapping

import torch
from torch import Tensor, nn

from swin.data.batch import Batch
from swin.data.transforms.preprocess import Normalize
from swin.engine.base import Backend, Infer, OptimOptions, Outcome, RuntimeOptions, Update
from swin.engine.devices.base import DTYPES
from swin.engine.devices.ipu import Ipu
from swin.engine.ipu.options import (
    IpuOptimizer,
    IpuSettings,
    compiler_options,
    inference_iterations,
    placement,
)
from swin.engine.optim import EMA, set_learning_rate, torch_groups
from swin.engine.parallel.ranks import Ranks
from swin.model import SwinTransformer
from swin.model.transformer import run_units

if TYPE_CHECKING:
    from swin.objectives.base import Objective
log = logging.getLogger(__name__)


class _Program(nn.Module):
    """The module that PopTorch compiles. It returns the loss, or without targets predictions."""

    def __init__(
        self,
        ipu: Ipu,
        model: SwinTransformer,
        objective: Objective,
        runtime: RuntimeOptions,
        recompute_midway: bool,
    ) -> None:
        super().__init__()
        self.model = model
        self.objective = objective
        self.normalize = Normalize(runtime.mean, runtime.std)
        self.stages = runtime.stages
        # The targets arrive as a tuple, which every release of PopTorch takes as an input.
        blank = objective.blank(1, model.arch.input_shape, 0, runtime.pixels)
        self.target_names = list(blank.targets)
        self.recompute_midway = recompute_midway
        # A mark holds until the next one, so an identity can open a stage between any two units.
        self.marks = nn.ModuleList(
            ipu.poptorch.BeginBlock(nn.Identity(), name, ipu_id=index)
            for name, index in placement(runtime).items()
        )
        self.mark_loss = ipu.poptorch.identity_loss
        self.store = ipu.poptorch.recomputationCheckpoint

    def forward(
        self,
        images: Tensor,
        keep: Tensor | None = None,
        targets: tuple[Tensor, ...] | None = None,
        lam: Tensor | None = None,
        weights: Tensor | None = None,
    ) -> Tensor:
        x = images
        head = len(self.model.arch.units) - 1
        for mark, stage in zip(self.marks, self.stages):
            x = mark(x)
            if stage.start == 0:
                x = self.normalize(x)
            middle = stage.start
            if self.recompute_midway and targets is not None and len(stage) > 1:
                middle += len(stage) // 2
                x = self.store(run_units(self.model.section(range(stage.start, middle)), x, keep))
            x = run_units(self.model.section(range(middle, min(stage.stop, head))), x, keep)
        if keep is None or targets is None or lam is None or weights is None:
            return self.objective.infer(self.model.head, x).float()
        batch = Batch(images, dict(zip(self.target_names, targets)), lam, weights, keep)
        losses = self.objective(self.model.head, x, batch)
        if self.model.arch.block.has_auxiliary_loss:
            losses = self.model.take_auxiliary_loss(losses)
        return self.mark_loss(losses * weights, "mean")


class IpuBackend(Backend):
    """Runs training and evaluation as two executables, which take turns on the same IPUs."""

    def __init__(
        self,
        model: SwinTransformer,
        objective: Objective,
        ipu: Ipu,
        runtime: RuntimeOptions,
        settings: IpuSettings,
        optim: OptimOptions | None = None,
    ) -> None:
        self.ranks = Ranks()
        self.updates_per_call = settings.device_iterations
        samples = runtime.micro_batch * settings.replicas
        self.eval_batch_size = samples * inference_iterations(runtime)
        self._samples_per_call = samples * runtime.accumulation * settings.device_iterations
        self._ipu = ipu
        self._runtime = runtime
        self._options = functools.partial(compiler_options, ipu, runtime, settings)
        self._model = model
        self._dtype = DTYPES[runtime.precision.weights]
        self.objective = objective
        self._program = _Program(ipu, model, objective, runtime, settings.recompute_midway)
        model.to(self._dtype)
        _narrow_indices(model)
        self._program.normalize.to(self._dtype)
        parameters = dict(model.named_parameters())
        self._ema = EMA(parameters, optim.ema_decay if optim else 0)
        self._trainer: Any = None
        self._predictor: Any = None
        self._random_state: list[int] | None = None
        if optim:
            self._groups = optim.optimizer.groups_among(parameters)
            groups = torch_groups(self._groups, parameters)
            self._optimizer = IpuOptimizer(ipu, optim, groups, self._dtype)

    def compile(self) -> None:
        """Compile the training and inference executables, which fills PopTorch's cache on disk."""
        self._compile_trainer()
        _detach(self._trainer)
        self._compile_predictor()

    def _blank(self, samples: int) -> Batch:
        arch = self._model.arch
        return self.objective.blank(samples, arch.input_shape, 2 * arch.depth, self._runtime.pixels)

    def _compile_trainer(self) -> None:
        options = self._options(training=True)
        self._program.train()
        optimizer = self._optimizer.poptorch
        self._trainer = self._ipu.poptorch.trainingModel(self._program, options, optimizer)
        self._trainer.compile(*self._inputs(self._blank(self._samples_per_call)))
        if self._random_state:
            try:
                self._trainer.rng_state = self._random_state
            except self._ipu.poptorch.Error:  # after the seed comes a part for every tile
                self._trainer.rng_state = self._random_state[:1]
                log.info("The saved random state is of other IPUs, so only its seed is kept.")

    def _compile_predictor(self) -> None:
        options = self._options(training=False)
        self._program.eval()
        self._predictor = self._ipu.poptorch.inferenceModel(self._program, options)
        self._predictor.compile(self._blank(self.eval_batch_size).images)

    def _inputs(self, batch: Batch) -> tuple[Any, ...]:
        # The IPU takes a mean over samples; with these weights that is the mean over real images.
        weights = batch.weights.reshape(self.updates_per_call, -1)
        weights = weights * weights.shape[1] / weights.sum(1, keepdim=True).clamp(min=1)
        batch = batch.map(Tensor.contiguous)
        targets = tuple(batch.targets[name] for name in self._program.target_names)
        return batch.images, batch.keep.to(self._dtype), targets, batch.lam, weights.flatten()

    def step(self, batch: Batch, lr: float) -> list[Update]:
        if self._trainer is None:
            self._compile_trainer()
        self._program.train()
        # Attaching restores the saved learning rate, so the new one must be sent after it.
        _attach(self._trainer)
        set_learning_rate(self._optimizer.poptorch, self._groups, lr)
        self._trainer.setOptimizer(self._optimizer.poptorch)
        losses = self._trainer(*self._inputs(batch)).float().reshape(self.updates_per_call, -1)
        if self._ema.decay:
            self._trainer.copyWeightsToHost()
        self._ema.update(self.updates_per_call)
        return [
            Update(loss, None, Outcome.APPLIED if math.isfinite(loss) else Outcome.DIVERGED)
            for loss in losses.mean(1).tolist()
        ]

    @contextlib.contextmanager
    def predicting(self) -> Iterator[Infer]:
        _detach(self._trainer)  # which brings the weights to the host
        with self._ema.swapped_in():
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
        padded = self._blank(self.eval_batch_size).images
        padded[: len(images)] = images
        return self._predictor(padded)[: len(images)].clone()

    def _weights(self) -> dict[str, Tensor]:
        """Return the model's state dict in float32, without PopTorch's tensor subclasses."""
        state = self._program.state_dict()
        return {
            name[len("model.") :]: value.detach().float()
            for name, value in state.items()
            if name.startswith("model.")
        }

    def first_non_finite_unit(self, batch: Batch) -> str | None:
        """Run the model on the CPU, and name the first layer that gives inf or NaN, if any.

        The IPU has already applied the bad update, so the fault may have begun in another layer.
        """
        model = SwinTransformer(self._model.arch, kernels="plain").eval()
        model.load_state_dict(self._weights())
        normalize = Normalize(self._runtime.mean, self._runtime.std)
        x = normalize(batch.images[: self._runtime.micro_batch])
        with torch.no_grad():
            for unit in model.units():
                x = unit.run(x, None)
                if not x.to(self._dtype).isfinite().all():
                    return unit.name
        return None

    def state(self) -> dict[str, Any]:
        random_state = self._random_state if self._trainer is None else self._trainer.rng_state
        return {
            **self._ema.state(self._weights()),
            "optimizer": self._optimizer.state(),
            "random_state": random_state,
        }

    def load(self, state: Mapping[str, Any]) -> None:
        self._model.load_state_dict(self._ema.load(state))
        if "optimizer" in state:
            self._optimizer.load(state["optimizer"])
        self._random_state = state.get("random_state")

    def close(self) -> None:
        for executor in (self._predictor, self._trainer):
            if executor is not None:
                executor.destroy()


def _narrow_indices(model: nn.Module) -> None:
    """Convert int64 buffers, which the IPU lacks and PopTorch would warn of, to int32."""
    for module in model.modules():
        for name, buffer in list(module.named_buffers(recurse=False)):
            if buffer.dtype == torch.int64:
                setattr(module, name, buffer.int())


def _attach(executor: Any) -> None:
    if not executor.isAttachedToDevice():
        executor.attachToDevice()


def _detach(executor: Any) -> None:
    if executor is not None and executor.isAttachedToDevice():
        executor.detachFromDevice()
