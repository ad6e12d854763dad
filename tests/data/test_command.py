"""`swin data`"""

import io

import numpy as np
import pytest
from PIL import Image

from tests.data.downloads import image, images, pets, write
from tests.support import swin


def test_it_shows_what_training_would_read(project, tmp_path):
    files = {**images("train/{c}/{n}.png", pets()), **images("val/{c}/{n}.png", pets(3, 50))}
    files["val/cat/copy.png"] = image(0)
    files["train/fox/<b>.png"] = image(1)
    files["train/dog/cut.png"] = image(7)[:60]
    files["train/dog/scan.dcm"] = bytes(200)
    root = write(tmp_path / "data", files)
    command = ["data", "--cfg", project.cfg, "--data-path", root]
    found = swin(*command, "--json", "--opts", "DATA.IMG_SIZE", 8).json()

    assert [split["images"] for split in found["splits"].values()] == [14, 4]
    assert found["splits"]["train"]["sizes"]["median"] == [8, 8]
    assert found["counts"]["train"] == {"cat": 4, "dog": 5, "fox": 5}
    assert list(found["unreadable"]) == [str(root / "train/dog/cut.png")]
    assert found["duplicates"] == {
        "across_splits": [[str(root / "train/cat/0.png"), str(root / "val/cat/copy.png")]],
        "under_two_labels": [[str(root / "train/dog/1.png"), str(root / "train/fox/<b>.png")]],
        "other": [],
    }
    assert [entry["files"] for entry in found["ignored"]] == [1]
    assert len(found["warnings"]) == 4
    pixels = np.stack([Image.open(io.BytesIO(image(n))) for n in [*range(12), 1]]) / 255
    assert found["mean"] == pytest.approx(pixels.mean(axis=(0, 1, 2)), abs=1e-4)
    assert found["std"] == pytest.approx(pixels.std(axis=(0, 1, 2)), abs=1e-4)

    assert "Under two labels" in swin(*command, "--report", tmp_path / "report").ok().out
    page = (tmp_path / "report/data.html").read_text()
    assert page.count("data:image/jpeg") >= 20 and "<b>.png" not in page
