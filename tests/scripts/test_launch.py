"""The launch scripts, with the real torchrun on loopback."""

import json
import os
import signal

import psutil
import pytest

from tests.support import ROOT, SGD, STANDINS, ended, free_port, wait_until

pytestmark = pytest.mark.slow

LAUNCHERS = ["train_node", "train_multinode", "train_slurm", "train_ipu", "eval_node"]


@pytest.mark.parametrize("script", [*LAUNCHERS, "quickstart", "test"])
def test_help(launch, script):
    code, out, _ = ended(launch(script, "--help"))
    assert code == 0 and out.startswith("Usage:") and f"{script}.sh" in out


@pytest.mark.parametrize("script", LAUNCHERS)
def test_the_first_argument_must_be_a_count(launch, script):
    code, _, err = ended(launch(script, "--cfg", "swin_t"))
    assert code == 2 and "'--cfg'" in err


def test_signals_reach_the_ranks_and_their_exit_code_comes_back(launch, project):
    opts = ["TRAIN.EPOCHS", 500, "SAVE_FREQ", 500, "PRINT_FREQ", 10]
    process = launch("train_node", 2, *project.command("--batch-size", 6, opts=opts, tag="a b")[1:])
    wait_until(lambda: project.metrics("val", "a b"))
    process.send_signal(signal.SIGUSR1)
    wait_until((project.folder("a b") / "last.pth").exists)
    process.send_signal(signal.SIGTERM)
    code, out, _ = ended(process)
    assert code == 143 and f"SIGTERM at step {project.checkpoint('a b')['step']} " in out


def test_a_refusal_shows_once_with_its_code_and_cann_is_sourced(launch, tmp_path):
    (tmp_path / "set_env.sh").write_text('echo "CANN $UNSET got $# arguments"')
    process = launch(
        "train_node", 2, "--opts", "SEED", "x", CANN_SET_ENV=str(tmp_path / "set_env.sh")
    )
    code, out, err = ended(process)
    assert code == 2 and err.count("SEED is 'x'") == 1 and "CANN  got 0 arguments" in out


def test_evaluation_on_several_ranks(launch, best, finished):
    code, out, err = ended(launch("eval_node", 2, "--checkpoint", best, "--json"))
    assert code == 0, err
    scores = json.loads(out)
    assert (scores["images"], scores["top1"]) == (
        101,
        max(r["top1"] for r in finished.metrics("val")),
    )


@pytest.mark.parametrize("restarts", [0, 1])
def test_two_nodes_end_or_restart_when_a_rank_is_killed(launch, project, restarts):
    opts = [*SGD, "TRAIN.EPOCHS", 6]
    shared = {"NODES": "2", "MASTER_PORT": str(free_port()), "MAX_RESTARTS": str(restarts)}
    command = project.command("--batch-size", 6, opts=opts)[1:]
    nodes = [launch("train_multinode", 1, *command, NODE_RANK=str(n), **shared) for n in range(2)]
    wait_until((project.folder() / "last.pth").exists)
    (torchrun,) = psutil.Process(nodes[1].pid).children()
    torchrun.children()[0].kill()
    results = [ended(node) for node in nodes]
    if restarts:
        assert [code for code, _, _ in results] == [0, 0], results
        assert "resuming" in results[0][1]
        project.train(opts=opts, tag="one").ok()
        project.assert_close_runs("default", "one", tolerance=1e-4)
    else:
        assert [code for code, _, _ in results] == [1, 1]
        assert "Another rank has failed" in results[0][2] and "SIGKILL" in results[1][2]


def test_slurm_saves_and_requeues_before_the_time_limit(launch, project, tmp_path):
    commands = {
        "srun": 'echo $$ >task; SLURM_NODEID=0 exec "$@"',
        "scancel": 'kill -"${1#--signal=}" "$(cat task)"',
        "scontrol": 'echo "$@" >asked',
    }
    (tmp_path / "bin").mkdir()
    for name, body in commands.items():
        (tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / "bin" / name).chmod(0o755)
    job = {
        "SLURM_JOB_ID": "7",
        "SLURM_JOB_NUM_NODES": "1",
        "PATH": f"{tmp_path}/bin:{os.environ['PATH']}",
    }
    command = project.command(opts=["TRAIN.EPOCHS", 500, "SAVE_FREQ", 500])[1:]
    process = launch("train_slurm", 1, *command, **job)
    wait_until(lambda: project.metrics("train"))
    process.send_signal(signal.SIGUSR1)
    assert ended(process)[0] == 143 and (tmp_path / "asked").read_text() == "requeue 7\n"
    assert project.checkpoint()["step"] == project.metrics("train")[-1]["step"]


def test_an_ipu_pod_runs_from_one_process(launch, project):
    command = project.command("--batch-size", 3, "--max-steps", 1, opts=["SEED", 1])[1:]
    code, out, err = ended(
        launch("train_ipu", 4, *command, PYTHONPATH=f"{ROOT}:{STANDINS / 'ipu'}")
    )
    assert code == 0 and "x 4 copies" in out, err
    assert project.checkpoint()["run"]["device"] == "ipu"
