"""Opens the checkpoints of an ensemble, and averages their predictions."""

from __future__ import annotations

import contextlib
import tempfile
from dataclasses import asdict
from typing import IO, Any, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from swin.config import Opts, needs
from swin.data.split import Split
from swin.engine.base import Backend, Infer
from swin.errors import InputError, some_of
from swin.objectives.base import Objective
from swin.objectives.parts import Flips, Records
from swin.run.evaluation import Evaluation, inference_backend, score
from swin.run.resolve.checkpoint import LoadedCheckpoint, load_checkpoint, load_graph
from swin.run.resolve.setup import Setup


class Ensemble:
    """Averages the predictions of several models, given each model's objective (its task logic).

    Classes are matched by name, and the result has the first model's class order and output form.
    """

    def __init__(self, objectives: Sequence[Objective]) -> None:
        self.objective, *others = objectives
        self._others = []
        for other in others:
            column_of = {name: column for column, name in enumerate(other.task.classes)}
            columns = torch.tensor([column_of[name] for name in self.objective.task.classes])
            self._others.append((other, columns))
        if others:
            self.objective.average_with(others)

    def mean(self, outputs: Sequence[Tensor]) -> Tensor:
        """Average the models' predictions, such as probabilities, and convert back to a raw output.

        `outputs` holds each model's raw output for the same images.
        """
        total = self.objective.answers(outputs[0])
        for (objective, columns), output in zip(self._others, outputs[1:]):
            total = total + objective.answers(output).index_select(objective.class_axis, columns)
        return self.objective.outputs_for(total / len(outputs))


def shares_inputs(members: Sequence[LoadedCheckpoint]) -> bool:
    """Return whether the checkpoints are an ensemble whose models must run each batch together.

    That is so for tasks such as segmentation, whose outputs are too large to store for each image.
    """
    return len(members) > 1 and "image_outputs" not in members[0].cfg.objective_class.offers


class JointBackend(Backend):
    """An inference backend that runs all models of an ensemble on each batch, and averages them."""

    def __init__(self, members: Sequence[LoadedCheckpoint], setups: Sequence[Setup]) -> None:
        self._backends = [inference_backend(*pair, averages=True) for pair in zip(members, setups)]
        self._ensemble = Ensemble([backend.objective for backend in self._backends])
        first = self._backends[0]
        self.ranks, self.objective = first.ranks, first.objective
        self.dp_rank, self.dp_size = first.dp_rank, first.dp_size
        self.eval_batch_size = min(backend.eval_batch_size for backend in self._backends)

    @contextlib.contextmanager
    def predicting(self) -> Iterator[Infer]:
        with contextlib.ExitStack() as stack:
            infers = [stack.enter_context(backend.predicting()) for backend in self._backends]
            yield lambda images: self._ensemble.mean([infer(images) for infer in infers])

    def close(self) -> None:
        for backend in self._backends:
            backend.close()


def load_members(checkpoints: Any, given: Any, opts: Opts, model: Any) -> list[LoadedCheckpoint]:
    """Load one checkpoint or ONNX file, or a list of them for an ensemble, and return a list.

    `given` is a config for weights that have none, and `opts` are config overrides. `model` is the
    user's modified Swin to load the weights into. `given` and `model` may be None.
    """
    names = list(checkpoints) if isinstance(checkpoints, (list, tuple)) else [checkpoints]
    if not names:
        raise InputError("`checkpoint` is an empty list; give at least one.")
    return [
        load_graph(str(name), opts)
        if str(name).lower().endswith(".onnx") and given is None and model is None
        else load_checkpoint(name, given, opts, model)
        for name in names
    ]


def check_members(members: Sequence[LoadedCheckpoint]) -> None:
    """Raise an InputError unless the checkpoints can form an ensemble.

    They need the same task and class names, in any order, and for some tasks equal preprocessing.
    """
    first, *others = members
    for other in others:
        pair = f"{first.weights.name} and {other.weights.name} cannot form an ensemble"
        tasks = first.cfg.model.task, other.cfg.model.task
        if tasks[0] != tasks[1]:
            raise InputError(f"{pair}: their MODEL.TASK is {tasks[0]} and {tasks[1]}.")
        needs.check(needs.ENSEMBLE, needs.task_feature(tasks[0]))
        if odd := sorted(set(first.class_names()) ^ set(other.class_names())):
            raise InputError(f"{pair}: only one has {some_of(odd)}. Classes are matched by name.")
        inputs = first.cfg.preprocessing, other.cfg.preprocessing
        must_agree = shares_inputs(members) or "keep" in (each.whole for each in inputs)
        if must_agree and inputs[0] != inputs[1]:
            ours, theirs = map(asdict, inputs)
            name = next(name for name in ours if ours[name] != theirs[name])
            raise InputError(
                f"{pair}: these need the same preprocessing, but `{name}` is {ours[name]} and "
                f"{theirs[name]}. Give them one value of its key, with --opts or in training."
            )


def training_flips(members: Sequence[LoadedCheckpoint], tta: bool) -> list[Flips]:
    """Return, for each model, the NCHW dimensions to flip in each test-time augmentation view.

    With `tta`, every model gets a horizontal flip, and vertical flips if it was trained with them.
    Without `tta`, each model's entry is empty.
    """
    if not tta:
        return [() for _ in members]
    needs.check(needs.TTA, needs.task_feature(members[0].cfg.model.task))
    return [[(3,), (2,), (2, 3)] if member.cfg.aug.vflip > 0 else [(3,)] for member in members]


def check_held_out_by_all(members: Sequence[LoadedCheckpoint], split: Split) -> None:
    """Raise an InputError if evaluating an ensemble on `split` would leak training images.

    That is when `split` is the first model's held-out validation set, and another model was trained
    on the same data with a different validation set.
    """
    first, *others = ((member.weights.checkpoint or {}).get("run", {}) for member in members)
    if not (others and first.get("held_out")):
        return
    has_trained = any(
        run.get("data") == first["data"] and run["validation"] != first["validation"]
        for run in others
    )
    if has_trained and split.fingerprint() == first["validation"]:
        raise InputError(
            f"The images that {members[0].weights.name} held out trained other models of the "
            "ensemble. Pass --data-path with images that none has seen. For the folds of one "
            "cross-validation, `train --folds` prints the out-of-fold scores."
        )


class _Spool:
    """Keeps one ensemble model's per-image outputs in a file, as they may not fit in memory."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.offsets: dict[int, int] = {}  # by each image's index in the split

    def write(self, records: Records) -> Records:
        """Move a batch's outputs into the file, and return only the images' indices."""
        for index, output in zip(records["index"].tolist(), records["model_output"]):
            self.offsets[index] = self._file.tell()
            np.save(self._file, output.numpy())
        return {"index": records["index"]}

    def read(self, index: int) -> Tensor:
        self._file.seek(self.offsets[index])
        return torch.from_numpy(np.load(self._file))


def evaluate_together(
    members: Sequence[LoadedCheckpoint],
    setups: Sequence[Setup],
    flips: Sequence[Flips],
    split: Split,
) -> tuple[Objective, Evaluation]:
    """Evaluate one model or an ensemble on `split`, and return the objective and the results.

    `members`, `setups` and `flips` give each model's checkpoint, device set-up and test-time flips.
    An ensemble's models run one after another, unless their outputs are too large to store.
    """
    if len(members) == 1:
        backend = inference_backend(members[0], setups[0], averages=bool(flips[0]))
        return backend.objective, score(setups[0], backend, split, flips=flips[0])
    if shares_inputs(members):
        backend = JointBackend(members, setups)
        return backend.objective, score(setups[0], backend, split, flips=flips[0])

    def averaged(records: Records) -> Records:
        """Average a batch's outputs with the other models' stored ones, and return metric inputs.

        `records` are the first model's outputs. Images that any model skipped are left out.
        """
        indices = records["index"].tolist()
        rows = [n for n, index in enumerate(indices) if all(index in s.offsets for s in spools)]
        if not rows:
            return {}
        others = [torch.stack([spool.read(indices[row]) for row in rows]) for spool in spools]
        mean = ensemble.mean([records["model_output"][rows], *others])
        batch = ensemble.objective.batch_of(split.labels[indices][rows])
        scored = ensemble.objective.accumulate(mean, batch, len(split))
        return {"index": records["index"][rows], **scored}

    with contextlib.ExitStack() as stack:
        spools = [_Spool(stack.enter_context(tempfile.TemporaryFile())) for _ in members[1:]]
        objectives = []
        for member, setup, views, spool in zip(members[1:], setups[1:], flips[1:], spools):
            backend = inference_backend(member, setup, averages=True)
            objectives.append(backend.objective)
            score(setup, backend, split, flips=views, keep=spool.write)
            del backend  # before the next model is built
        backend = inference_backend(members[0], setups[0], averages=True)
        ensemble = Ensemble([backend.objective, *objectives])
        return ensemble.objective, score(setups[0], backend, split, flips=flips[0], keep=averaged)
