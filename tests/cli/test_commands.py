import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.support import ROOT, cli

NARROW = ["MODEL.SWIN.EMBED_DIM", 8, "DATA.IMG_SIZE", 32]


@pytest.mark.parametrize(
    "arguments, words",
    [
        (["train", "--seed", 3], ["--seed", "--opts SEED"]),
        (["keys", "zebra"], ["zebra"]),
        (["compare", "nowhere"], ["nowhere", "no run"]),
        (["train", "--batch", 3], ["nearest flag is --batch-size"]),
        (["train", "--data_path=x"], ["nearest flag is --data-path"]),
        (["train", "--opts", "TRAIN.LR", 1], ["TRAIN.BASE_LR or"]),
        (["train", "--batch-size", "many"], ["DATA.BATCH_SIZE", "'many'"]),
        (["train", "--max-steps", 0], ["--max-steps", "at least 1"]),
        (["train", "--device", "tpu"], ["tpu", "cpu, cuda, npu, ipu"]),
        (["train", "--eval"], ["swin eval"]),
        (["train", "--throughput"], ["synthetic"]),
        (["train", "--cache-mode", "part"], ["--cache-mode"]),
        (["train", "--cfg", "swin_x"], ["swin_x", "swin_t"]),
        (["train", "--opts", "SEED"], ["SEED has no value"]),
        (["train", "--data-path", ""], ["empty"]),
        (["train", "--cfg", "swin_t", "--data-path", ""], ["empty"]),
        (["train", "--cfg", "swin_t", "--opts", "DATA.DATA_PATH", ""], ["empty"]),
        (["train", "--resume", "absent.pth"], ["absent.pth"]),
        (["train", "--opts", "PRECISION", "half,half"], ["PRECISION", "[half, float]"]),
        (["eval"], ["--checkpoint"]),
        (["eval", "--checkpoint", "runs/absent.pth"], ["runs/absent.pth"]),
        ([], ["COMMAND"]),
    ],
)
def test_bad_input_gets_one_message_and_leaves_nothing(arguments, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cli(*arguments).refused(*words)
    assert not list(tmp_path.iterdir())


def test_microsofts_flags(project):
    project.train("--disable_amp", "--optim", "fused_adam", "--local_rank=0", "--max-steps", 1).ok()
    config = project.checkpoint()["config"]
    assert (config["AMP_ENABLE"], config["TRAIN"]["OPTIMIZER"]["NAME"]) == (False, "adamw")
    project.train("--zip").refused("train.zip")


@pytest.mark.parametrize("name", ["swin_b_ipu", "swin_t_npu"])
def test_without_data_or_device_it_rehearses(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    heads = ["MODEL.SWIN.NUM_HEADS", "1,1,1,1"]
    out = (
        cli("train", "--cfg", ROOT / "configs" / f"{name}.yaml", "--opts", *NARROW, *heads).ok().out
    )
    for words in ("dry run", "on the CPU", "estimate", "update 3/3", "--data-path /path/to/data"):
        assert words in out
    assert not list(tmp_path.iterdir())


def test_synthetic_data_trains_and_evaluates(tiny, tmp_path):
    opts = ["DATA.DATASET", "synthetic", "DATA.SYNTHETIC_IMAGES", 30, "MODEL.SWIN.IN_CHANS", 6]
    cli("train", "--cfg", tiny, "--output", tmp_path, "--opts", *opts).ok()
    assert (
        cli("eval", "--checkpoint", tmp_path / "tiny/default/last.pth", "--json").json()["images"]
        == 3
    )


@pytest.mark.slow
def test_the_wheel_holds_every_file_and_runs_outside_the_checkout(tmp_path):
    source = tmp_path / "source"
    for name in ("swin", "configs"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    wanted = {path.relative_to(source).as_posix() for path in source.rglob("*") if path.is_file()}
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    build = "from setuptools import build_meta; build_meta.build_wheel('..')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name.replace("swin/configs/", "configs/") for name in wheel.namelist()} >= wanted
        wheel.extractall(tmp_path / "installed")
    command = [sys.executable, "-m", "swin", "train", "--max-steps", "1"]
    subprocess.run(command, cwd=tmp_path / "installed", check=True, capture_output=True)
    assert (tmp_path / "installed/output/quickstart/default/last.pth").exists()
