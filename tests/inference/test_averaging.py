"""Ensembles, flipped views and abstaining, against the same sums over plain models."""

import csv
import io

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn import metrics as reference

import swin
from swin.objectives import metrics as curves
from tests.support import Job, cli, slow
from tests.support.objectives import NUMBERS, TAGS, write_table
from tests.support.scores import flat

ACTIVATIONS = {"classes": lambda x: x.softmax(1), "tags": torch.sigmoid, "numbers": lambda x: x}


@pytest.fixture(scope="module", params=["classes", slow("tags"), slow("numbers")])
def pair(request, tiny, images, tmp_path_factory):
    """A task, its validation images, and two models that differ in size, flips and more."""
    folder = tmp_path_factory.mktemp("pair")
    task = request.param
    data, opts = images, []
    paths = sorted(images.glob("val/*/*"))
    if task != "classes":
        data, opts = folder / "data", {"tags": TAGS, "numbers": NUMBERS}[task]
        write_table(data, "train", 24, 0)
        write_table(data, "val", 20, 1)
        paths = [
            data / next(iter(row.values()))
            for row in csv.DictReader((data / "val.csv").read_text().splitlines())
        ]
    other = ["DATA.IMG_SIZE", 48, "DATA.RESIZE", "pad", "AUG.VFLIP", 0.5, "TEST.CALIBRATE", True]
    models = [
        swin.train(
            tiny,
            [*opts, *own, "AUG.HFLIP", 0.5, "TRAIN.EPOCHS", 1],
            data=data,
            output=folder,
            tag=tag,
        ).last
        for tag, own in (("a", []), ("b", other))
    ]
    return task, paths, models


@torch.no_grad()
def plain_answers(task, weights, paths, flips=()):
    model = swin.load_model(weights)
    pixels = torch.stack([model.transform(Image.open(path)) for path in paths])
    views = [pixels, *(pixels.flip(dimensions) for dimensions in flips)]
    return torch.stack([ACTIVATIONS[task](model(view)) for view in views]).mean(0)


def answers_of(results, classes):
    named = [
        r.get("values") or {p["label"]: p["probability"] for p in r["predictions"]} for r in results
    ]
    return torch.tensor([[row[name] for name in classes] for row in named])


@pytest.mark.parametrize("tta", [slow(False), True])
def test_an_ensemble_gives_the_mean_of_its_models(pair, tmp_path, tta):
    task, paths, (a, b) = pair
    flips = ([[3]], [[3], [2], [2, 3]]) if tta else ((), ())
    expected = (
        plain_answers(task, a, paths, flips[0]) + plain_answers(task, b, paths, flips[1])
    ) / 2
    predictor = swin.load_predictor([a, b])
    found = answers_of(predictor.predict(paths[:9], tta=tta), predictor.classes)
    torch.testing.assert_close(found, expected[:9], rtol=1e-4, atol=1e-5)

    flags = ["--report", tmp_path, "--json", *(["--tta"] if tta else [])]
    scores = cli("eval", "--checkpoint", a, b, *flags).json()
    rows = list(csv.DictReader((tmp_path / "predictions.csv").read_text().splitlines()))
    if task == "classes":
        labels = [predictor.classes.index(path.parent.name) for path in paths]
        assert scores["loss"] == pytest.approx(reference.log_loss(labels, expected), rel=1e-4)
    else:
        written = {
            row["path"]: [row[f"{n} (predicted)"] for n in predictor.classes] for row in rows
        }
        found = np.array([written[str(path)] for path in paths], float)
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.slow
def test_two_ranks_score_an_ensemble_as_one_does(pair):
    words = ["eval", "--checkpoint", *map(str, pair[2]), "--tta", "--json"]
    assert flat(Job(*words, ranks=2).wait().json()) == pytest.approx(
        flat(cli(*words).json()), rel=1e-4
    )


def test_classes_are_matched_by_name(best, images, tmp_path):
    stored = torch.load(best, weights_only=True)
    stored["classes"].reverse()
    for name in ("head.weight", "head.bias"):
        stored["model"][name] = stored["model"][name].flip(0)
    torch.save(stored, tmp_path / "reversed.pth")
    assert flat(swin.evaluate([best, tmp_path / "reversed.pth"])) == pytest.approx(
        flat(swin.evaluate(best)), rel=1e-5
    )
    stored["classes"][0] = "pink"
    torch.save(stored, tmp_path / "other.pth")
    both = ["--checkpoint", best, "--checkpoint", tmp_path / "other.pth"]
    cli("predict", *both, images / "val").refused("ensemble", "'pink'")


def test_what_cannot_be_averaged_is_refused(best, images, tmp_path):
    both = ["--checkpoint", best, "--checkpoint", best]
    cli("predict", *both, images / "val", "--heatmaps", tmp_path).refused("Heat maps", "ensemble")
    cli("embed", *both, images / "val", "--out", tmp_path / "a.npz").refused("one --checkpoint")
    cli("predict", "--checkpoint", best, best, images / "val").refused("its own --checkpoint")
    cli("predict", "--checkpoint", best, images, "--min-confidence", 90).refused("from 0 to 1")


def test_a_head_that_is_evaluated_in_chunks_can_be_averaged_too(best, images):
    paths = sorted(images.glob("val/red/*"))[:2]
    predictor = swin.load_predictor(best, opts={"MODEL.HEAD.SAMPLED_CLASSES": 2, "AUG.HFLIP": 0})
    for flips in ((), [[3]]):
        found = answers_of(predictor.predict(paths, tta=bool(flips)), predictor.classes)
        torch.testing.assert_close(found, plain_answers("classes", best, paths, flips))


def test_an_unsure_image_gets_no_answer_but_keeps_its_row(pair, tmp_path):
    task, paths, (weights, _) = pair
    predictor = swin.load_predictor(weights)
    if task == "numbers":
        with pytest.raises(swin.InputError, match="regression"):
            predictor.predict(paths, min_confidence=0.5)
        return
    paths = paths[:10]
    answers = plain_answers(task, weights, paths).double()
    confidence = answers.amax(1)
    if task == "tags":
        is_chosen = answers >= torch.tensor(predictor.objective.thresholds)
        confidence = torch.where(is_chosen, answers, 1 - answers).amin(1)
    least = float(confidence.quantile(0.5))
    is_sure = (confidence >= least).tolist()
    results = predictor.predict(paths, min_confidence=least)
    assert [bool(result["predictions"]) for result in results] == is_sure
    flags = ["--checkpoint", weights, "--min-confidence", least, "--top-k", 1]
    assert cli("predict", *paths, *flags).ok().out.count("no answer") == 5
    for wide in ([], ["--wide"]):
        cli("predict", *paths, *flags, *wide, "--csv", tmp_path / "a.csv").ok()
        rows = list(csv.DictReader((tmp_path / "a.csv").read_text().splitlines()))
        labels = [row.get("label", row.get("labels")) for row in rows]
        assert len(rows) == 10 and not any(a for a, sure in zip(labels, is_sure) if not sure)


def test_bytes_and_open_files_are_images(best, images):
    path = min(images.glob("val/red/*"))
    predictor = swin.load_predictor([best, best])
    expected = predictor.predict(path)[0]["predictions"]
    with open(path, "rb") as file:
        for given in (path.read_bytes(), [io.BytesIO(path.read_bytes())], file):
            assert predictor.predict(given) == [{"path": None, "predictions": expected}]
    with open(path) as file, pytest.raises(swin.InputError, match="'rb'"):
        predictor.predict(file)
    with pytest.raises(swin.InputError, match=r"images\[0\] cannot be read"):
        predictor.predict([b"no image"])


@pytest.mark.parametrize("seed", range(5))
def test_the_reports_curves_are_scikit_learns(seed):
    rng = np.random.default_rng(seed)
    is_positive = rng.random(60) < 0.4
    scores = (rng.random(60) * 0.7 + 0.3 * is_positive).round(1)
    (ranking,) = curves.rankings([("a", is_positive, scores), ("all", scores < 2, scores)])
    across, up, _ = reference.roc_curve(is_positive, scores, drop_intermediate=False)
    np.testing.assert_allclose(ranking.roc, np.column_stack([across, up]))
    area = reference.auc(*ranking.precision.T)
    assert area == pytest.approx(reference.average_precision_score(is_positive, scores))
    expected = [((scores >= s).mean(), is_positive[scores >= s].mean()) for s in np.unique(scores)]
    np.testing.assert_allclose(curves.coverage(is_positive, scores).points[::-1], expected)


@pytest.mark.slow
def test_an_ipu_scores_an_ensemble_in_turns_and_cannot_predict_with_one(best, images, poptorch):
    flags = ["--checkpoint", best, "--checkpoint", best, "--tta"]
    on_ipu = cli("eval", *flags, "--device", "ipu", "--json").json()
    assert flat(on_ipu) == pytest.approx(flat(cli("eval", *flags, "--json").json()), rel=1e-3)
    cli("predict", images / "val", *flags, "--device", "ipu").refused("ensemble", "ipu")
