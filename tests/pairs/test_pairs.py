"""Every pair of features learns and gives the same answers, or is refused by both names."""

import functools
import json

import numpy as np
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import jaccard_score

import swin
from tests.pairs import colours, features, runs

BY_NEEDS = features.refused_by_needs()
BY_CONTENT = features.refused_by_content()
REFUSED = {*BY_NEEDS, *BY_CONTENT}
ROWS = features.covering_rows(REFUSED)
IN_CI = ROWS[: len(features.IN_CI)]
SUFFIXES = {"hf": "", "timm folder": "", "onnx": ".onnx", "int8": ".onnx"}


def name_of(row):
    return ",".join(f"{k}={v}" for k, v in sorted(row.items()) if v != features.PLAINEST[k])


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    @functools.lru_cache(maxsize=None)
    def trained(task, format, block="swin", stem="patch", for_masks=False):
        folder = tmp_path_factory.mktemp("weights")
        if format != "checkpoint":
            return export(trained(task, "checkpoint", block, stem, for_masks), format, folder)
        row = {**features.PLAINEST, "task": task, "block": block, "stem": stem}
        given = runs.arguments_of(row, folder, None)
        if for_masks:
            given["opts"].update(runs.three_stages(block))
        return runs.train(row, given) / "last.pth"

    return trained


def export(checkpoint, format, folder, model=None):
    path = folder / f"exported{SUFFIXES.get(format, '.pth')}"
    swin.export(checkpoint, features.format_of(format), path, int8=format == "int8", model=model)
    return path


def outputs_of(path, cfg, pixels):
    if path.suffix == ".onnx":
        session = onnxruntime.InferenceSession(path)
        return torch.from_numpy(session.run(None, {"images": pixels.numpy()})[0])
    return swin.load_model(path, cfg)(pixels).detach()


def answers_of(task, outputs):
    """Turn a model's outputs into the numbers that `predict` gives."""
    if task == "masks":
        return F.interpolate(outputs, (32, 32), mode="bilinear").argmax(1)
    return {"classes": outputs.softmax(1), "tags": outputs.sigmoid(), "numbers": outputs}[task]


def unseen(task):
    return [colours.image_of(*sample, task) for sample in colours.samples("val")]


def predicted(task, predictor):
    results = predictor.predict(unseen(task), top_k=len(predictor.classes))
    if task == "masks":
        return torch.from_numpy(np.stack([result["mask"] for result in results]))
    rows = []
    for result in results:
        named = result.get("values") or {
            p["label"]: p["probability"] for p in result["predictions"]
        }
        rows.append([named[name] for name in predictor.classes])
    return torch.tensor(rows)


def truth_of(task, classes):
    if task == "masks":
        return torch.from_numpy(np.stack([colours.mask_of(*s) for s in colours.samples("val")]))
    targets = [colours.target_of(number, task) for number, _ in colours.samples("val")]
    if task == "classes":
        return torch.tensor([classes.index(target["label"]) for target in targets])
    return torch.tensor([[target[name] for name in classes] for target in targets])


def assert_has_learned(task, answers, truth, scores):
    """`scores` are those of `eval` on the same images, and must follow from the answers."""
    if task == "classes":
        top1 = 100 * (answers.argmax(1) == truth).float().mean().item()
        assert top1 >= 70 and scores["top1"] == pytest.approx(top1)
    elif task == "masks":
        miou = 100 * jaccard_score(truth.flatten(), answers.flatten(), average="macro")
        assert miou >= 70 and scores["miou"] == pytest.approx(miou)
    elif task == "tags":
        assert ((answers > 0.5) == truth).float().mean() > 0.85 and scores["map"] > 85
    else:
        errors = (answers - truth).abs().mean(0)
        assert (errors < 0.3 * truth.std(0)).all()
        assert scores["mae"] == pytest.approx(errors.mean().item(), rel=1e-3)


def test_the_rows_hold_every_pair_that_is_not_refused():
    covered = set().union(*map(features.pairs_of, ROWS))
    assert covered == set(features.all_pairs()) - REFUSED


def test_the_rows_of_ci_hold_every_value():
    values = {(name, value) for name, values in features.FEATURES.items() for value in values}
    assert set().union(*(row.items() for row in IN_CI)) == values


@pytest.mark.slow
@pytest.mark.parametrize(
    "row",
    [row if row in IN_CI else pytest.param(row, marks=pytest.mark.release) for row in ROWS],
    ids=name_of,
)
def test_it_learns_and_every_command_agrees(row, weights, tmp_path, poptorch):
    task = row["task"]
    given = runs.arguments_of(row, tmp_path / "run", weights)
    folder = runs.train(row, given)
    last = folder / "last.pth"
    model = runs.model_of(row, given)
    evaluate = functools.partial(swin.evaluate, last, model=model)
    lines = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]

    if row["source"] == "dataset":
        scores = evaluate(given.get("val_data", given["data"])) if has_labels(row) else None
    else:
        read = swin.inspect_data(given["cfg"], given["opts"], data=given["data"])
        assert read["splits"]["val"]["images"] == lines[-1]["images"]
        scores = evaluate() if has_labels(row) else None
    if scores:
        assert scores["images"] == lines[-1]["images"] == 20
        assert scores["loss"] == pytest.approx(lines[-1]["loss"], rel=1e-3, abs=1e-5)
    if task == "simmim":
        assert scores["loss"] < (0.9 * lines[0]["loss"] if row["start"] != "checkpoint" else 1.1)
        with pytest.raises(swin.InputError, match="simmim"):
            export(last, row["export"], tmp_path, model)
        return

    predictor = swin.load_predictor(last, model=model)
    answers = predicted(task, predictor)
    targets = "one tag" if (task, row["source"]) == ("tags", "folders") else task
    scores = evaluate(colours.Colours("val", targets))
    assert_has_learned(task, answers, truth_of(targets, predictor.classes), scores)

    if words := features.export_refusals(row, row["export"]):
        with pytest.raises(swin.InputError) as refusal:
            export(last, row["export"], tmp_path, model)
        assert all(word in str(refusal.value) for word in words), refusal.value
        return
    transform = swin.load_model(last, model=model).transform
    pixels = torch.stack([transform(image) for image in unseen(task)])
    exported = export(last, row["export"], tmp_path, model)
    keys = features.FEATURES["block"][row["block"]]
    cfg = None if task == "masks" else swin.load_config(given["cfg"], keys)
    from_export = answers_of(task, outputs_of(exported, cfg, pixels))
    if task == "masks":
        assert (from_export == answers).float().mean() > (
            0.98 if row["export"] == "int8" else 0.999
        )
        return
    tolerance = 0.15 if row["export"] == "int8" else 1e-3
    spread = answers.std(0) if task == "numbers" else 1
    np.testing.assert_allclose(from_export / spread, answers / spread, atol=tolerance)


def has_labels(row):
    return row["teacher"] != "unlabelled"


@pytest.mark.parametrize(
    "pair",
    [*BY_NEEDS, *(pytest.param(pair, marks=pytest.mark.slow) for pair in BY_CONTENT)],
    ids=lambda pair: name_of(dict(pair)),
)
def test_it_is_refused_before_training_by_both_names(pair, weights, tmp_path, poptorch):
    row = {**features.PLAINEST, **dict(pair)}
    given = runs.arguments_of(row, tmp_path, weights)
    with pytest.raises(swin.InputError) as refusal:
        runs.train_here(row, given)
    for word in BY_NEEDS.get(pair) or BY_CONTENT[pair]:
        assert word in str(refusal.value)
    assert not list(tmp_path.glob("pairs/default/*.pth"))


def test_a_custom_loss_cannot_balance_pixels(tmp_path):
    row = {**features.PLAINEST, **features.REFUSED_TRIPLE}
    with pytest.raises(swin.InputError, match="TRAIN.BALANCE.*`loss`"):
        runs.train_here(row, runs.arguments_of(row, tmp_path, None))
