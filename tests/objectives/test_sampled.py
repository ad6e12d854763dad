"""The sampled head, against the dense one and against a plain loop."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import swin
from swin.data.batch import Batch, Position
from swin.engine.optim import Group, OptimizerRecipe
from swin.engine.parallel.ranks import Ranks
from swin.model.architecture import Architecture
from swin.objectives import sampled
from swin.objectives.parts import Task
from tests.support import SGD, assert_equal, cli, distance
from tests.support.objectives import PLAIN, first_model, normalised
from tests.support.scores import flat

KEY = "MODEL.HEAD.SAMPLED_CLASSES"
CLASSES, K = 30, 16


@pytest.mark.parametrize("opts", [SGD, ["TRAIN.OPTIMIZER.EPS", 1e-4]], ids=["sgd", "adamw"])
def test_all_classes_give_the_dense_heads_run(project, forty_classes, opts):
    project.data, opts = forty_classes, [*opts, "TRAIN.EMA_DECAY", 0.9]
    project.train(opts=opts, tag="dense").ok()
    project.train(opts=[*opts, KEY, 40]).ok()
    project.assert_close_runs("default", "dense")


class Twelve(list):
    classes = [f"c{number}" for number in range(CLASSES)]


def twelve():
    rng = np.random.default_rng(0)
    labels = [0, 0, 0, 3, 3, 7, 8, 15, 15, 20, 28, 29]
    return Twelve((rng.integers(256, size=(32, 32, 3), dtype=np.uint8), n) for n in labels)


@torch.no_grad()
def adamw_with_dense_second_moments(squares, gradients, step, lr, decay):
    """Every row's second moment takes every step. The first averages the row's own gradients."""
    for row, square in squares.items():
        square.mul_(0.9)
        if row.grad is not None:
            square.add_(0.1 * row.grad**2)
            gradients[row].insert(0, row.grad)
            shares = [0.5**age for age in range(len(gradients[row]))]
            mean = sum(map(torch.mul, gradients[row], shares)) / sum(shares)
            row.mul_(1 - lr * decay if row.dim() else 1)
            row.sub_(lr * mean / ((square / (1 - 0.9**step)).sqrt() + 1e-4))
            row.grad = None


@pytest.mark.parametrize("name", ["sgd", "adamw"])
def test_fewer_match_a_plain_loop_with_an_optimizer_for_each_row(tiny, tmp_path, name):
    data, decay, clip, ema_decay = twelve(), 0.1, 0.5, 0.2
    opts = {
        **PLAIN,
        KEY: K,
        "TRAIN.OPTIMIZER.NAME": name,
        "TRAIN.OPTIMIZER.EPS": 1e-4,
        "TRAIN.OPTIMIZER.BETAS": [0.5, 0.9],
        "TRAIN.BASE_LR": 0.01,
        "TRAIN.MIN_LR": 0.005,
        "TRAIN.WEIGHT_DECAY": decay,
        "TRAIN.CLIP_GRAD": clip,
        "TRAIN.EMA_DECAY": ema_decay,
        "DATA.COPIES": "keep",
    }
    states = []
    for step in range(1, 5):
        run = swin.train(tiny, opts, data=data, val_data=data, output=tmp_path, max_steps=step)
        states.append(torch.load(run.last, weights_only=True))

    def optimizer(decayed, others):
        groups = [{"params": decayed, "weight_decay": decay}, {"params": others, "weight_decay": 0}]
        if name == "sgd":
            return torch.optim.SGD(groups, 0.0, momentum=0.9, nesterov=True)
        return torch.optim.AdamW(groups, betas=(0.5, 0.9), eps=1e-4)

    model = first_model(run)
    body = {n: p for n, p in model.named_parameters() if not n.startswith("head")}
    decays = {n for n, p in body.items() if p.dim() > 1 and "bias_table" not in n}
    trunk = optimizer([body[n] for n in decays], [body[n] for n in body.keys() - decays])
    weights, biases = (
        [row.detach().clone().requires_grad_() for row in table]
        for table in model.head.parameters()
    )
    by_row = [optimizer([weight], [bias]) for weight, bias in zip(weights, biases)]
    images, labels = normalised([image for image, _ in data]), [label for _, label in data]
    before = average = model.head.weight.detach().clone()
    sets, rates = [], [line["lr"] for line in run.metrics if line["split"] == "train"]
    squares = {row: torch.zeros_like(row) for row in (*weights, *biases)}
    gradients = {row: [] for row in squares}
    for step, (state, lr) in enumerate(zip(states, rates), 1):
        after = state["backend"]["weights"]["head.weight"]
        chosen = (after != before).any(1).nonzero()[:, 0].tolist()
        assert len(chosen) == K and set(labels) <= set(chosen)
        sets.append(chosen)
        rows = [torch.stack([table[n] for n in chosen]) for table in (weights, biases)]
        logits = F.linear(model.embed(images), *rows)
        targets = torch.tensor([chosen.index(label) for label in labels])
        F.cross_entropy(logits, targets, label_smoothing=0.1).backward()
        used = [*body.values(), *(table[n] for table in (weights, biases) for n in chosen)]
        torch.nn.utils.clip_grad_norm_(used, clip)
        if name == "adamw":
            adamw_with_dense_second_moments(squares, gradients, step, lr, decay)
        for each in (trunk, *(by_row[n] for n in chosen)):
            for group in each.param_groups:
                group["lr"] = lr
            each.step()
            each.zero_grad()
        expected = {**body, "head.weight": torch.stack(weights), "head.bias": torch.stack(biases)}
        assert distance(state["backend"]["weights"], expected) < 1e-5
        torch.testing.assert_close(after, expected["head.weight"], atol=2e-6, rtol=0)
        average = after.lerp(average, min(ema_decay, (1 + step) / (10 + step)))
        torch.testing.assert_close(state["model"]["head.weight"][chosen], average[chosen])
        before = after
    assert len({tuple(chosen) for chosen in sets}) == 4


def test_a_rarely_drawn_row_takes_no_growing_steps():
    objective = sampled.SampledSoftmax(Task(["a", "b"], arch=Architecture(sampled_classes=1)))
    copies = objective.rows
    head = torch.nn.Linear(copies["weight"].shape[1], 2)
    groups = [Group(["head.weight", "head.bias"], 1, 0, False)]
    optimizer = objective.update_hook(head, OptimizerRecipe("adamw", groups, (0.9, 0.95)), False)
    optimizer.param_groups[0]["lr"] = 1
    biases = [head.bias[0].item()]
    for step in range(600):
        optimizer.choose(torch.tensor([int(step % 100 != 99)]))
        for rows in copies.values():  # row 0 is a label once, and then an easy negative
            rows.grad = torch.full_like(rows, 1 if step < 100 else 1e-6)
        optimizer.step()
        optimizer.after_update(1)
        biases.append(head.bias[0].item())
    moves = -np.diff(biases[::100])
    assert moves[0] == pytest.approx(0.05**-0.5, rel=0.01) and (np.diff(moves) < 0).all()


def test_resuming_is_exact(project, forty_classes):
    project.data = forty_classes
    project.train("--max-steps", 5, opts=[KEY, 16], tag="whole").ok()
    for steps in (2, 5):
        project.train("--max-steps", steps, opts=[KEY, 16]).ok()
    for part in ("model", "backend"):
        assert_equal(project.checkpoint()[part], project.checkpoint("whole")[part])


def test_every_other_class_is_drawn_alike_and_padding_brings_none():
    objective = sampled.SampledSoftmax(Task(Twelve.classes, arch=Architecture(sampled_classes=8)))
    labels = torch.tensor([5, 5, 29, 0, 17])
    batch = Batch.blank(5, ())._replace(
        targets={"labels": torch.stack([labels, labels], 1)},
        weights=torch.tensor([1.0, 1, 1, 1, 0]),
    )
    counts = np.zeros(CLASSES)
    for step in range(1500):
        prepared = objective.prepare(batch, Position(0, step, range(5)))
        ids, placed = objective.choose_rows(prepared, Ranks())
        assert len(set(ids.tolist())) == 8
        assert ids[placed.targets["rows"][:4, 0]].tolist() == [5, 5, 29, 0]
        counts[ids] += 1
    assert (counts[[0, 5, 29]] == 1500).all()
    assert np.delete(counts, [0, 5, 29]) / 1500 == pytest.approx([5 / 27] * 27, abs=0.04)


def test_streamed_answers_are_the_dense_heads(project, forty_classes, monkeypatch, tmp_path):
    monkeypatch.setattr(sampled, "_CLASSES_AT_ONCE", 7)
    project.data = forty_classes
    project.train("--max-steps", 4, opts=[KEY, 20]).ok()
    best, paths = project.folder() / "best.pth", sorted(forty_classes.glob("val/c0*/*"))
    streamed, dense = swin.evaluate(best, report=tmp_path), swin.evaluate(best, opts=[KEY, 0])
    expected = {name: value for name, value in flat(dense).items() if "auroc" not in name}
    assert flat(streamed) == pytest.approx(expected, rel=1e-4)
    found, expected = (swin.load_predictor(best, opts=o).predict(paths, 9) for o in ([], [KEY, 0]))
    for ours, theirs in zip(found, expected):
        assert len(ours["predictions"]) == 9
        for one, other in zip(ours["predictions"], theirs["predictions"]):
            assert one == {**other, "probability": pytest.approx(other["probability"], 1e-5)}
    swin.export(best, "official", tmp_path / "plain.pth")
    assert torch.load(tmp_path / "plain.pth")["model"]["head.weight"].shape == (40, 32)


@pytest.mark.parametrize(
    "opts, words",
    [
        ([KEY, 11], ["12"]),
        ([KEY, 20, "TRAIN.OPTIMIZER.NAME", "lamb"], ["lamb", "adamw"]),
    ],
)
def test_refusals(project, forty_classes, opts, words):
    project.data = forty_classes
    project.train(opts=opts).refused(KEY, *words)


def test_the_plan_counts_no_dense_gradient():
    def megabytes(*opts):
        words = ["plan", "--cfg", "swin_t", "--json", "--opts", "MODEL.NUM_CLASSES", 10**6, *opts]
        return cli(*words).json()["stages"][0]["bytes"] / 1e6

    assert megabytes() - megabytes(KEY, 8192) > 0.9 * 4 * 768
