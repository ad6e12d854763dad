"""How the launch scripts stop, requeue and set up a job."""

import os
import signal
import sys

import psutil
import pytest

from tests.support import ROOT, ended, free_port, wait_until

pytestmark = pytest.mark.slow

# Imported by every Python of the job. An update lasts until the test removes the file `hold`,
# and torchrun's 30 seconds become a tenth of one.
SLOW_UPDATE = """
import os, pathlib, time

if "LOCAL_RANK" in os.environ:
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    def hold(*_):
        pathlib.Path("updating").touch()
        while os.path.exists("hold"):
            time.sleep(0.01)

    register_optimizer_step_pre_hook(hold)
else:
    from torch.distributed.elastic.multiprocessing.api import SubprocessContext

    close = SubprocessContext._close
    SubprocessContext._close = lambda self, death_sig, timeout: close(self, death_sig, 0.1)
"""

# In place of train.py: ranks that all stop when one is signalled, without the cost of torch.
# The last then hangs, as gloo can while it shuts down.
RANK = """
import os, pathlib, signal, sys, time

signal.signal(signal.SIGTERM, lambda *_: pathlib.Path("stop").touch())
with open("started", "a") as file:
    file.write(os.environ["RANK"])
while not os.path.exists("stop"):
    time.sleep(0.01)
if os.environ["RANK"] == "3":
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    time.sleep(600)
with open(os.environ["SWIN_EXIT_CODE_FILE"], "a") as file:
    file.write("143\\n")
sys.exit(143)
"""


def program(path, body):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/bash\n{body}\n")
    path.chmod(0o755)
    return str(path)


def test_an_update_may_outlast_torchruns_patience(launch, project, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text(SLOW_UPDATE)
    (tmp_path / "hold").touch()
    environment = {"PYTHONPATH": f"{ROOT}:{tmp_path / 'site'}", "MASTER_PORT": str(free_port())}
    process = launch("train_node", 1, *project.command()[1:], MAX_RESTARTS="1", **environment)
    wait_until((tmp_path / "updating").exists)
    (torchrun,) = psutil.Process(process.pid).children()
    (rank,) = torchrun.children()
    # Slurm may signal every process of a job, and more than once.
    for target in (process, torchrun, torchrun):
        target.send_signal(signal.SIGTERM)
        assert not psutil.wait_procs([rank], timeout=0.4)[0], "the rank was killed"
    (tmp_path / "hold").unlink()
    code, _, err = ended(process)
    assert code == 143 and "Traceback" not in err, err
    assert project.checkpoint()["step"] == 1


def test_a_stop_on_one_node_ends_every_rank_and_restarts_none(launch, tmp_path):
    (tmp_path / "my checkout" / "train.py").write_text(RANK)
    shared = {"NODES": "2", "MASTER_PORT": str(free_port()), "MAX_RESTARTS": "1"}
    nodes = [launch("train_multinode", 2, NODE_RANK=str(n), **shared) for n in range(2)]
    started = tmp_path / "started"
    wait_until(lambda: started.exists() and len(started.read_text()) == 4)
    nodes[1].send_signal(signal.SIGHUP)
    assert [node.wait(timeout=30) for node in nodes] == [143, 143]
    assert sorted(started.read_text()) == list("0123")


def test_a_stop_before_the_ranks_have_started_leaves_nothing_behind(launch, project):
    process = launch("train_node", 1, *project.command()[1:], MASTER_PORT=str(free_port()))
    script = psutil.Process(process.pid)

    def torchrun():
        try:
            return [child for child in script.children() if child.cmdline()[:1] == [sys.executable]]
        except psutil.NoSuchProcess:
            return []

    wait_until(torchrun)
    (child,) = torchrun()
    process.send_signal(signal.SIGTERM)
    assert ended(process)[0] == 143
    assert not child.is_running() and not project.output.exists()


ADVISED = {
    "TASK_QUEUE_ENABLE": "2",
    "CPU_AFFINITY_CONF": "2",
    "PYTORCH_NPU_ALLOC_CONF": "expandable_segments:True",
}
OWN = {"TASK_QUEUE_ENABLE": "0", "CPU_AFFINITY_CONF": "", "PYTORCH_NPU_ALLOC_CONF": "page_size:1g"}


@pytest.mark.parametrize(
    "script, given, expected",
    [
        ("train_node", {}, ADVISED),
        ("eval_node", {}, ADVISED),
        ("train_multinode", OWN, OWN),
        # torch_npu refuses to start with both.
        (
            "train_node",
            {"PYTORCH_ALLOC_CONF": "max_split_size_mb:64"},
            {**ADVISED, "PYTORCH_NPU_ALLOC_CONF": None},
        ),
    ],
)
def test_the_advised_npu_environment(launch, tmp_path, monkeypatch, script, given, expected):
    for name in (*ADVISED, "PYTORCH_ALLOC_CONF"):
        monkeypatch.delenv(name, raising=False)
    python = program(tmp_path / "python", "env")
    _, out, _ = ended(launch(script, 1, PYTHON=python, MASTER_PORT="1", **given))
    found = dict(line.partition("=")[::2] for line in out.splitlines())
    assert {name: found.get(name) for name in ADVISED} == expected


@pytest.fixture
def job(launch, tmp_path):
    """A Slurm job whose torchrun ends on SIGTERM, after its ranks have reported `code`."""

    def start(code, state="", **environment):
        commands = {
            "srun": 'env >srun.env; echo $$ >task; SLURM_NODEID=0 exec "$@"',
            "scancel": 'kill -"${1#--signal=}" "$(cat task)"',
            "scontrol": f'if [ "$1" = show ]; then echo "{state}"; else echo "$@" >asked; fi',
            "python": f"""
                trap 'stopped=1' TERM
                touch running
                until [ -n "$stopped" ] && [ ! -e hold ]; do sleep 0.01; done
                printf '{code}' >>"$SWIN_EXIT_CODE_FILE"
                exit 1""",
        }
        for name, body in commands.items():
            program(tmp_path / "bin" / name, body)
        environment.update(
            SLURM_JOB_ID="7",
            SLURM_JOB_NUM_NODES="1",
            MASTER_PORT="1",
            PYTHON=str(tmp_path / "bin" / "python"),
            PATH=f"{tmp_path}/bin:{os.environ['PATH']}",
        )
        process = launch("train_slurm", 1, **environment)
        wait_until((tmp_path / "running").exists)
        return process

    return start


PREEMPTED, RUNNING = "PreemptTime=2030-01-01T00:00:00", "Reason=None PreemptTime=None"


@pytest.mark.parametrize(
    "signals, ranks_code, state, code, requeued",
    [
        pytest.param("USR1", 143, RUNNING, 143, True, id="notice"),
        pytest.param("USR1", 1, RUNNING, 1, False, id="the save fails"),
        pytest.param("USR1", "", RUNNING, 143, False, id="the notice comes before training"),
        pytest.param("USR1 TERM", 143, RUNNING, 143, False, id="cancelled while saving"),
        pytest.param("USR1 TERM", 143, "Reason=TimeLimit", 143, True, id="saved after the limit"),
        pytest.param("HUP", 143, RUNNING, 143, False, id="hang-up"),
        pytest.param("task", 143, PREEMPTED, 143, True, id="pre-empted with a grace time"),
        pytest.param("task TERM", 143, PREEMPTED, 143, False, id="left to Slurm's own requeue"),
        pytest.param("task", 143, RUNNING, 143, False, id="stopped by its owner"),
    ],
)
def test_when_slurm_requeues(job, tmp_path, signals, ranks_code, state, code, requeued):
    (tmp_path / "hold").touch()
    process = job(ranks_code, state)
    for name in signals.split():
        if name == "task":
            os.kill(int((tmp_path / "task").read_text()), signal.SIGTERM)
        else:
            process.send_signal(signal.Signals[f"SIG{name}"])
    assert not (tmp_path / "asked").exists()
    (tmp_path / "hold").unlink()
    assert process.wait(timeout=30) == code
    assert (tmp_path / "asked").exists() == requeued


def test_slurm_is_asked_for_cores_and_srun_gets_them(job, tmp_path):
    assert "\n#SBATCH --exclusive\n" in (ROOT / "scripts" / "train_slurm.sh").read_text()
    job(143, SLURM_CPUS_PER_TASK="24")
    assert "SRUN_CPUS_PER_TASK=24" in (tmp_path / "srun.env").read_text().splitlines()
