"""`eval --split test` scores the test images, wherever they are named, and no others."""

import pytest

import swin
from tests.support import cli, write_classes
from tests.support.scores import flat


def score(best, data):
    return cli("eval", "--checkpoint", best, "--data-path", data, "--split", "test", "--json")


@pytest.mark.parametrize("layout", ["folders", "tables", "a split column"])
def test_it_scores_what_naming_those_images_would(best, tmp_path, layout):
    counts = {"train": 12, "val": 6, "test": 9}
    root = tmp_path if layout == "folders" else tmp_path / "images"
    rows = {}
    for seed, (part, count) in enumerate(counts.items(), 5):
        paths = sorted(write_classes(root / part, count, seed).glob("*/*"))
        rows[part] = [f"{path.relative_to(tmp_path)},{path.parent.name}" for path in paths]
        if layout == "tables":
            (tmp_path / f"{part}.csv").write_text("\n".join(["image,label", *rows[part]]))
    if layout == "a split column":
        lines = [f"{row},{part}" for part in rows for row in rows[part]]
        (tmp_path / "labels.csv").write_text("\n".join(["image,label,split", *lines]))
    done = score(best, tmp_path)
    assert flat(done.json()) == pytest.approx(flat(swin.evaluate(best, root / "test")))
    assert done.json()["images"] == 9 and "warning" not in done.err


def test_a_test_split_that_is_absent_or_unlabelled_is_refused(best, images, tmp_path):
    score(best, images).refused("--split is test", "no test/")
    data = tmp_path / "data"
    write_classes(data / "train", 12, 5)
    write_classes(data / "test", 6, 6, {"images": (0, 0, 0)})
    score(best, data).refused("--split is test", "swin predict")
