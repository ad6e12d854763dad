"""However ranks share the work, the mathematics is that of one process."""

import shutil
import signal

import pytest

from tests.support import SGD, V2, Job, Project, cli, distance, slow, wait_until
from tests.support.layouts import LAYOUTS, TWO, start
from tests.support.scores import flat


@pytest.fixture(scope="module")
def shared(tiny, images, tmp_path_factory):
    project = Project(tiny, images, tmp_path_factory.mktemp("layouts"))
    project.train("--max-steps", 5, opts=SGD, tag="one").ok()
    assert all(record["grad_norm"] > 0.5 for record in project.metrics("train", "one"))  # it clips
    return project


@pytest.mark.parametrize("layout", [n if n.startswith("2") else slow(n) for n in LAYOUTS])
def test_five_updates_and_101_images(shared, layout):
    result = start(shared, layout, "--max-steps", 5, opts=SGD, tag=layout).wait().ok()
    shared.assert_close_runs(layout, "one")
    assert shared.metrics("val", layout)[0]["images"] == 101
    assert result.out.count("global batch") == 1
    assert "FutureWarning" not in result.err


@pytest.mark.slow
def test_v2_with_checkpointing_in_a_pipeline(project):
    project.train("--max-steps", 4, opts=[*SGD, *V2], tag="one").ok()
    flags = ["--max-steps", 4, "--use-checkpoint"]
    start(project, "4 stages with the 21k mapping", *flags, opts=[*SGD, *V2]).wait().ok()
    project.assert_close_runs("default", "one")


@pytest.mark.slow
def test_a_run_goes_on_through_every_kind_of_layout(project):
    opts = ["TRAIN.OPTIMIZER.EPS", 1e-4, "TRAIN.EMA_DECAY", 0.9]
    project.train(opts=opts, tag="one").ok()
    for steps, layout in [(2, "2 stages x 2 replicas"), (3, "3 ranks"), (6, "2 stages")]:
        start(project, layout, "--max-steps", steps, opts=opts).wait().ok()
    project.train("--batch-size", 4, opts=opts).refused("was 12", "--accumulation-steps 3")
    project.train(opts=opts).ok()
    project.assert_close_runs("default", "one")


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["2 ranks", "2 stages", "2 shards"])
def test_ranks_agree_on_overflow(project, layout):
    opts = [*SGD, "PRECISION", "half", "TRAIN.LOSS_SCALING", 2**21, "TRAIN.EPOCHS", 3]
    result = start(project, layout, opts=opts).wait().ok()
    checkpoint = project.checkpoint()
    skipped = checkpoint["progress"]["skipped"]
    assert 0 < skipped < 12 and result.out.count("overflowed") == skipped
    assert checkpoint["backend"]["scaler"]["scale"] == 2 ** (21 - skipped)


def watch_stage():
    from swin.engine.eager import EagerBackend

    step = EagerBackend.step

    def watched(self, batch, lr):
        updates = step(self, batch, lr)
        held = sum(parameter.numel() for parameter in self.model.parameters())
        state = sum(s["exp_avg"].numel() for s in self._optimizer.torch.state.values())
        print(f"holds {self.ranks.rank} {held} {state}\n", end="", flush=True)
        return updates

    EagerBackend.step = watched


def test_a_stage_holds_only_its_own_weights(project):
    out = start(project, "2 stages", "--max-steps", 1, prepare=watch_stage).wait().ok().out
    plan = cli(
        "plan", "--cfg", project.cfg, "--json", "--opts", *TWO, "MODEL.NUM_CLASSES", 3
    ).json()
    for stage in plan["stages"]:
        assert "holds {device} {parameters} {parameters}\n".format(**stage) in out


def count_reductions():
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

    from swin.engine.parallel.strategy import Strategy

    connect = Strategy.connect

    def hook(group, bucket):
        print("all-reduce\n" * bucket.is_last(), end="", flush=True)
        return allreduce_hook(group, bucket)

    def connected(self, *arguments):
        connect(self, *arguments)
        self.module.register_comm_hook(None, hook)

    Strategy.connect = connected


def test_one_reduction_per_update(project):
    out = start(project, "3 ranks", "--max-steps", 2, prepare=count_reductions).wait().ok().out
    assert out.count("all-reduce") == 3 * 2


def test_eval_with_fewer_images_than_ranks(best, images, tmp_path):
    for name in ("red", "blue"):
        (tmp_path / "few" / name).mkdir(parents=True)
        shutil.copy(min(images.glob(f"val/{name}/*")), tmp_path / "few" / name)
    command = ["eval", "--checkpoint", best, "--data-path", tmp_path / "few", "--json"]
    alone = Job(*command).wait().json()
    together = (
        Job(*command, "--local_rank", 0, "--report", tmp_path / "report", ranks=3).wait().json()
    )
    assert flat(together) == pytest.approx(flat(alone)) and alone["images"] == 2
    assert len((tmp_path / "report" / "predictions.csv").read_text().splitlines()) == 3


@pytest.mark.parametrize("layout", ["3 ranks", "2 stages"])
@pytest.mark.slow
def test_a_signal_to_one_rank_saves_and_stops_all(project, layout):
    job = start(project, layout, opts=["TRAIN.EPOCHS", 500])
    wait_until(lambda: project.metrics("train"))
    job.signal(signal.SIGTERM, ranks=[1])
    job.wait()
    assert set(job.codes) == {143}
    assert project.checkpoint()["step"] == project.metrics("train")[-1]["step"]


@pytest.mark.parametrize("layout", ["3 ranks", "2 stages"])
@pytest.mark.slow
def test_a_dead_rank_ends_the_others(project, layout):
    job = start(project, layout, opts=["TRAIN.EPOCHS", 500])
    wait_until(lambda: project.metrics("train"))
    job.signal(signal.SIGKILL, ranks=[1])
    result = job.wait()
    assert job.codes[0] == 1 and "Another rank has failed" in result.err
    assert "Traceback" not in result.err


@pytest.mark.parametrize(
    "ranks, opts, words",
    [
        (1, [], "IPU.LAYERS_PER_IPU"),
        (3, [*TWO, "TRAIN.ACCUMULATION_STEPS", 2], "multiple of 2"),
        (2, TWO, "at least 2"),
    ],
)
def test_a_pipeline_that_cannot_work_is_refused(project, ranks, opts, words):
    result = Job(*project.command("--pipeline", opts=opts), ranks=ranks).wait()
    assert result.code == 2 and words in result.err


@pytest.mark.slow
def test_replicas_that_no_rank_provides_become_accumulation(shared):
    opts = [*SGD, "IPU.NUM_LOCALREPLICA", 4, "DATA.BATCH_SIZE", 3]
    out = Job(*shared.command("--max-steps", 5, opts=opts, tag="replicas"), ranks=2).wait().ok().out
    assert "12 = batch size 3 x accumulation 2 x 2 copies" in out
    assert (
        distance(shared.checkpoint("replicas")["model"], shared.checkpoint("one")["model"]) < 1e-5
    )
