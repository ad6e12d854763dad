"""`predict`, heatmaps and the report."""

import csv
import json
import re
import shutil
from html.parser import HTMLParser

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms

import swin
from swin.inference.heatmaps import class_activation_map
from swin.objectives.metrics import Outcomes
from tests.support import COLOURS, cli, write_classes

ODD_NAMES = ["<img src=x onerror=alert(1)>", "=1+1", '[red]\x1b[2J"&']


def test_predictions_are_those_of_the_model_in_every_form(best, images, tmp_path):
    shutil.copytree(images / "val/red", tmp_path / "photos")
    (tmp_path / "photos/broken.jpg").write_text("no")
    lone = min(images.glob("val/blue/*"))
    command = ["predict", "--checkpoint", best, tmp_path / "photos", "--top-k", 2, lone]
    result = cli(*command, "--json", "--csv", tmp_path / "a.csv").ok()
    lines = [json.loads(line) for line in result.out.splitlines()]
    assert len(lines) == 34 and lines[-1]["path"] == str(lone) and "broken.jpg" in result.err

    pixels = transforms.functional.to_tensor(
        Image.open(lone).resize((32, 32), Image.Resampling.BICUBIC)
    )
    pixels = transforms.functional.normalize(pixels, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    expected = swin.load_model(best)(pixels[None]).softmax(1)[0, 0].item()
    assert lines[-1]["predictions"][0] == {
        "label": "blue",
        "probability": pytest.approx(expected, abs=1e-5),
    }
    with (tmp_path / "a.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert list(rows.pop(66).values()) == [str(tmp_path / "photos/broken.jpg"), "", "", ""]
    assert len(rows) == 68 and float(rows[-2]["probability"]) == pytest.approx(expected, abs=1e-5)
    assert f"{lone}\n  {expected:7.2%}  blue\n" in cli(*command).ok().out


@pytest.mark.parametrize("flags", [["--top-k", 1], ["--wide"]])
def test_a_csv_has_a_row_for_every_file_and_the_screen_a_summary(best, images, tmp_path, flags):
    photos = shutil.copytree(images / "val/red", tmp_path / "photos")
    for name in ("0.jpg", "1-050.jpg", "z.jpg"):
        (photos / name).write_text("no")
    result = cli("predict", "--checkpoint", best, photos, "--csv", tmp_path / "a.csv", *flags).ok()
    assert len(result.out.splitlines()) < 20 and "33 images" in result.err
    assert "3 unreadable files" in result.err
    rows = list(csv.DictReader((tmp_path / "a.csv").read_text().splitlines()))
    assert [row["path"] for row in rows] == sorted(map(str, photos.iterdir()))
    assert [row["label"] == "" for row in rows] == [row["path"].endswith("jpg") for row in rows]


def test_predict_refuses_what_holds_no_image(best, tmp_path):
    cli("predict", "--checkpoint", best, tmp_path / "absent.png").refused("absent.png")
    cli("predict", "--checkpoint", best, tmp_path, "--csv", tmp_path / "a.csv").refused(
        "no readable image"
    )
    assert not list(tmp_path.iterdir())


def test_the_evidence_adds_up_to_the_logit(best):
    model, image = swin.load_model(best), torch.randn(3, 32, 32)
    logits = model(image[None])[0]
    assert class_activation_map(model, image, 1).mean().item() == pytest.approx(
        (logits[1] - logits.mean()).item(), abs=1e-5
    )


def test_a_heatmap_marks_the_side_that_has_the_class(best, tmp_path):
    image = Image.new("RGB", (128, 128), COLOURS["blue"])
    image.paste(COLOURS["red"], (0, 0, 96, 128))
    for folder in ("a", "b"):
        (tmp_path / folder).mkdir()
        image.save(tmp_path / folder / "same.png")
    options = ["--heatmaps", tmp_path / "maps", "--json"]
    out = cli("predict", "--checkpoint", best, tmp_path / "a", tmp_path / "b", *options).ok().out
    assert json.loads(out.splitlines()[0])["predictions"][0]["label"] == "red"
    written = sorted((tmp_path / "maps").rglob("*.png"))
    overlay = np.asarray(Image.open(written[0])).astype(int)[:, 224:]
    heat = overlay[..., 0] - overlay[..., 2]
    assert len(written) == 2 and heat[:, :56].mean() > heat[:, -56:].mean() + 30


def test_the_reports_figures():
    rows = [[0, 0, 0, 0.95], [1, 0, 1, 0.91], [2, 1, 1, 0.55], [3, 1, 3, 0.52], [4, 1, 1, 1.0]]
    outcomes = Outcomes(*map(np.array, zip(*rows)))
    assert outcomes.per_class() == [(0, 2, 1, 0.5), (1, 3, 2 / 3, 2 / 3), (3, 0, 0, None)]
    assert outcomes.confusions() == {(0, 0): 1, (0, 1): 1, (1, 1): 2, (1, 3): 1}
    assert outcomes.calibration_error() == pytest.approx((0.86 + 0.07) / 5)
    assert outcomes.confident_mistakes(5).tolist() == [1, 3]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.text, self.links = [], []
        self.feed(path.read_text())

    def handle_data(self, data):
        self.text.append(data)

    def handle_starttag(self, tag, attributes):
        self.links += [value for name, value in attributes if name in ("src", "href")]


@pytest.mark.parametrize("others, heading", [(0, "Confusion matrix"), (30, "Most confused pairs")])
def test_the_report_stands_alone_and_names_stay_text(project, tmp_path, others, heading):
    colours = dict.fromkeys([*ODD_NAMES, *map(str, range(others))], (9, 9, 9))
    project.data = write_classes(tmp_path / "odd", 6 * len(colours), colours=colours)
    shown = project.train("--max-steps", 1).ok().out
    last = project.folder() / "last.pth"
    scores = cli("eval", "--checkpoint", last, "--report", tmp_path / "report", "--json").json()
    page = Page(tmp_path / "report/report.html")
    assert {heading, f"{scores['top1']:.2f}%", *ODD_NAMES[:2]} <= set(page.text)
    assert page.links and all(link.startswith("data:image/jpeg") for link in page.links)
    assert ("top5" in scores) == bool(others)
    assert "'=1+1" in (tmp_path / "report/predictions.csv").read_text()
    shown += cli("predict", "--checkpoint", last, project.data, "--top-k", 40).ok().out
    assert "\x1b" not in shown and re.search(r"%  \[red\]\\x1b", shown)
