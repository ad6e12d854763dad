"""No command replaces a file of the user's, and each writes where a shell's `>` would."""

import contextlib
import csv
import errno
import io
import os
import shutil
import stat
import types
from pathlib import Path

import numpy as np
import pytest
import torch

from swin.cli import main
from swin.inference.predictor import Predictor
from swin.utils import disk, outputs
from tests.support import ROOT, cli

# The command, and a file that it writes
COMMANDS = {
    "csv": ("predict photos --csv out", "out"),
    "wide csv": ("predict photos --wide --csv out", "out"),
    "heat map": ("predict photos --heatmaps out", "out/a.png.heatmap.png"),
    "embed": ("embed photos --out out", "out"),
    "report": ("eval --data-path few --report out", "out/report.html"),
    "report's table": ("eval --data-path few --report out", "out/predictions.csv"),
    "export": ("export --format official --out out", "out"),
    "hf export": ("export --format hf --out out", "out/config.json"),
}
ONE_FILE = ["predict photos --csv", "embed photos --out", "export --format official --out"]


@pytest.fixture(scope="module")
def small_run(tiny, images, tmp_path_factory):
    """Of a shape that every format can hold."""
    output, opts = tmp_path_factory.mktemp("small"), ["MODEL.SWIN.DEPTHS", 2, "TRAIN.EPOCHS", 1]
    opts += ["MODEL.SWIN.NUM_HEADS", 1]
    cli("train", "--cfg", tiny, "--data-path", images, "--output", output, "--opts", *opts).ok()
    return output / "tiny/default"


@pytest.fixture(autouse=True)
def desk(small_run, images, tmp_path, monkeypatch):
    """The working folder: a run, two photos, a small data set, and a cache of its own."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        outputs, "host", types.SimpleNamespace(cache_folder=lambda: tmp_path / "cache")
    )
    shutil.copytree(small_run, "run")
    os.mkdir("photos")
    for name, path in zip("ab", sorted(images.glob("val/red/*"))):
        shutil.copy(path, f"photos/{name}.png")
    for colour in (images / "val").iterdir():
        os.makedirs(f"few/val/{colour.name}")
        shutil.copy(min(colour.iterdir()), f"few/val/{colour.name}")
    return tmp_path


def words(line, checkpoint="run/best.pth"):
    return [*line.split(), "--checkpoint", str(checkpoint)]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("line, name", COMMANDS.values(), ids=COMMANDS)
def test_only_an_earlier_output_is_replaced_unasked_and_its_mode_stays(desk, line, name):
    path = desk / name
    path.parent.mkdir(exist_ok=True)
    path.write_text("my notes")
    path.chmod(0o600)
    before = contents(desk)
    cli(*words(line)).refused(name, "--overwrite")
    assert contents(desk) == before
    cli(*words(line), "--overwrite").ok()
    assert path.read_bytes() != b"my notes"
    cli(*words(line)).ok()
    assert stat.S_IMODE(path.stat().st_mode) == 0o600 and not list(desk.rglob("*.partial"))


def test_the_csvs_name_is_forgotten(desk):
    before = contents(desk)
    cli(*words("predict --csv photos/a.png photos/b.png")).refused("photos/a.png")
    assert contents(desk) == before


@pytest.mark.parametrize("line", ONE_FILE)
def test_a_checkpoint_is_never_replaced(desk, line):
    shutil.copy(ROOT / "tests/fixtures/format_1/last.pth", "released.pth")
    os.symlink("run/last.pth", "link")
    before = contents(desk)
    for name in ("run/best.pth", "run/last.pth", "run/best.pth.state", "link", "released.pth"):
        cli(*words(f"{line} {name} --overwrite")).refused(name, "checkpoint")
    assert contents(desk) == before


def test_an_input_is_never_replaced_under_any_name(desk, tiny):
    cli(*words("export --format official --out bare.safetensors")).ok()
    cli(*words("export --format hf --out hf")).ok()
    shutil.copy(tiny, "mine.yaml")
    os.link("photos/a.png", "twin.png")
    before = contents(desk)
    shape = "--cfg mine.yaml --opts MODEL.SWIN.DEPTHS 2 MODEL.SWIN.NUM_HEADS 1"
    for line, checkpoint in [
        ("predict photos --csv photos/a.png", "run/best.pth"),
        ("embed photos/a.png --out twin.png", "run/best.pth"),
        (f"export --format official --out bare.safetensors {shape}", "bare.safetensors"),
        (f"export --format official --out mine.yaml {shape}", "bare.safetensors"),
        (f"predict photos --csv mine.yaml {shape}", "bare.safetensors"),
        ("export --format hf --out hf", "hf"),
        ("predict photos --csv hf/config.json", "hf"),
    ]:
        cli(*words(line, checkpoint), "--overwrite").refused("an input")
    assert contents(desk) == before


def test_an_output_of_another_kind_or_an_edited_one_is_the_users(desk):
    cli(*words("embed photos --out out")).ok()
    cli(*words("predict photos --csv out")).refused("--overwrite")
    cli(*words("predict photos --csv ranked.csv")).ok()
    with open("ranked.csv", "a") as file:
        file.write("c.png,1,red,1.0\n")
    cli(*words("predict photos --csv ranked.csv")).refused("--overwrite")


def test_a_heat_map_does_not_follow_a_link_to_a_photo(desk):
    os.mkdir("maps")
    os.symlink("../photos/b.png", "maps/a.png.heatmap.png")
    before = contents(desk)
    cli(*words("predict photos/a.png --heatmaps maps")).refused("--overwrite")
    assert contents(desk) == before


def test_the_page_of_swin_data_is_an_output_too(desk, tiny, images):
    command = ["data", "--cfg", tiny, "--data-path", images, "--report", "out"]
    cli(*command).ok()
    (page,) = (desk / "out").iterdir()
    cli(*command).ok()
    page.write_text("my notes")
    cli(*command).refused(page.name, "--overwrite")
    assert page.read_text() == "my notes"
    cli(*command, "--overwrite").ok()


@pytest.mark.parametrize("line", ONE_FILE[:2])
def test_links_pipes_and_descriptors_are_written_through(desk, line):
    def parsed(content):
        return np.load(io.BytesIO(content))["embeddings"].tolist() if "embed" in line else content

    os.symlink("target", "link")
    cli(*words(f"{line} link")).ok()
    expected = parsed((desk / "target").read_bytes())
    assert os.readlink("link") == "target" and expected

    os.mkfifo("pipe")
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        cli(*words(f"{line} pipe")).ok()
        assert parsed(reader.read()) == expected and (desk / "pipe").is_fifo()

    with open("redirected", "wb") as file:
        cli(*words(f"{line} /dev/fd/{file.fileno()}")).ok()
    assert parsed((desk / "redirected").read_bytes()) == expected


def test_a_device_is_written_through():
    screen, terminal = os.openpty()
    with open(screen, "rb", 0) as reader, open(terminal, "wb"):
        cli(*words(f"predict photos --csv {os.ttyname(terminal)}")).ok()
        assert reader.read(4) == b"path"


def test_a_bad_destination_is_found_before_the_work(desk, monkeypatch):
    monkeypatch.setattr(Predictor, "_run", lambda *args: pytest.fail("the work began"))
    for line in ONE_FILE[:2]:
        cli(*words(f"{line} photos/a.png/out")).refused("cannot be written")
        cli(*words(f"{line} few")).refused("is a folder")
        cli(*words(f"{line} {'x' * 300}")).refused("too long")


def test_a_failed_write_leaves_the_old_file_whole(desk, monkeypatch):
    def fill_the_disk(content, file):
        file.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    line = words("export --format official --out out")
    cli(*line).ok()
    before = contents(desk)
    monkeypatch.setattr(torch, "save", fill_the_disk)
    cli(*line).refused("out could not be written", "No space", code=1)
    assert contents(desk) == before


def rows_of(name):
    with open(name) as file:
        return list(csv.DictReader(file))


def test_the_csv_is_whole_when_the_reader_of_the_output_leaves():
    reader, writer = os.pipe()
    os.close(reader)
    err = io.StringIO()
    with io.TextIOWrapper(open(writer, "wb", 0), write_through=True) as out:
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            code = main(words("predict photos --csv a.csv"))
    assert code == 141 and "error" not in err.getvalue() and len(rows_of("a.csv")) == 6


def test_long_names_get_heat_maps_and_a_failed_map_is_the_one_blamed(desk):
    for ending in "12":
        shutil.copy("photos/a.png", f"photos/{'x' * 249}{ending}.png")
    line = words("predict photos --csv a.csv --heatmaps maps")
    cli(*line).ok()
    assert len(os.listdir("maps")) == 4
    os.remove("a.csv")
    os.remove("maps/a.png.heatmap.png")
    os.mkdir("maps/a.png.heatmap.png")
    assert "a.csv" not in cli(*line).refused("a.png.heatmap.png").err
    assert len(rows_of("a.csv")) == 12


@pytest.mark.parametrize("folder", [".", "photos", "photos/more"])
def test_an_output_folder_never_hides_input_images(desk, folder):
    os.mkdir("photos/more")
    shutil.copy("photos/a.png", "photos/more")
    cli(*words(f"predict photos --heatmaps {folder}")).refused("--heatmaps", "holds images")


def test_outputs_inside_an_input_folder_are_not_read_as_inputs(desk):
    for _ in range(2):
        cli(*words("predict photos --heatmaps photos/maps")).ok()
    assert sorted(os.listdir("photos/maps")) == ["a.png.heatmap.png", "b.png.heatmap.png"]


def test_images_of_one_name_get_a_file_each(desk):
    shutil.copy("photos/b.png", "3-a.png")
    shutil.copy("photos/b.png", "a.png")
    cli(*words("predict 3-a.png a.png photos/a.png --heatmaps maps")).ok()
    assert len(os.listdir("maps")) == 3


def test_one_output_never_replaces_another(desk):
    line = "predict photos --heatmaps maps --csv maps/a.png.heatmap.png --overwrite"
    cli(*words(line)).refused("Two outputs")
    assert (desk / "maps/a.png.heatmap.png").read_bytes().startswith(b"\x89PNG")


def test_writers_of_names_that_end_alike_keep_apart(desk):
    one, other = (desk / f"{n}{'x' * 60}" for n in range(2))
    with disk.replacing(one) as first, disk.replacing(other) as second:
        first.write(b"one")
        second.write(b"other")
    assert (one.read_bytes(), other.read_bytes()) == (b"one", b"other")


def test_an_output_is_known_from_the_moment_that_it_appears(desk, monkeypatch):
    rename = Path.replace

    def rename_and_stop(*paths):
        rename(*paths)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", rename_and_stop)
        outputs.Outputs().write_text(desk / "out", "note", "text")
    assert outputs.is_earlier_output(desk / "out", "note")
