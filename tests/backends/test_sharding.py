"""A sharded run is the run of one process, and only its first rank ever has the whole model."""

import functools
import gc
import time

import pytest
import torch

import swin
from swin.run import train
from tests.support import SGD, V2, assert_equal, cli, slow, write_classes
from tests.support.configs import MUON_ON_THE_STEM
from tests.support.layouts import start

SMOOTH = ["TRAIN.OPTIMIZER.EPS", 1e-4]  # or Adam makes whole steps of the gradients' rounding
EMA = ["TRAIN.EMA_DECAY", 0.9]


def optimizer(name):
    return [*SMOOTH, "TRAIN.OPTIMIZER.NAME", name]


@pytest.mark.parametrize(
    "layout, opts",
    [
        ("2 shards", [*SMOOTH, *EMA]),
        slow(
            "3 shards", [*optimizer("muon"), *MUON_ON_THE_STEM, *V2, "TRAIN.USE_CHECKPOINT", True]
        ),
        slow("2 shards x 2 replicas", [*optimizer("lamb"), *EMA, "MODEL.SWIN.APE", True]),
        slow("2 shards", [*SGD, "MODEL.FREEZE_STAGES", 1, "TRAIN.PROBE", "first"]),
    ],
    ids=["adamw", "muon", "lamb", "probe"],
)
@pytest.mark.slow
def test_it_is_the_run_of_one_process(project, layout, opts):
    project.train("--max-steps", 5, opts=opts, tag="one").ok()
    out = start(project, layout, "--max-steps", 5, opts=opts).wait().ok().out
    assert "sharded over" in out
    project.assert_close_runs("default", "one")
    found, expected = (project.checkpoint(tag)["backend"] for tag in ("default", "one"))
    for name, state in expected["optimizer"].items():
        torch.testing.assert_close(
            *(
                {k: torch.as_tensor(v) for k, v in s.items()}
                for s in (found["optimizer"][name], state)
            ),
            atol=1e-5,
            rtol=1e-3,
        )


@pytest.mark.slow
def test_a_run_goes_from_shards_to_a_pipeline_to_one_process_and_back(project):
    opts = [*SMOOTH, *EMA]
    project.train(opts=opts, tag="one").ok()
    for steps, layout in [(2, "3 shards"), (3, "2 stages"), (5, "accumulation"), (8, "2 shards")]:
        start(project, layout, "--max-steps", steps, opts=opts).wait().ok()
    project.assert_close_runs("default", "one")


@pytest.mark.slow
def test_a_rank_without_validation_images_keeps_in_step(project, images, tmp_path):
    write_classes(tmp_path / "val", 3, seed=5)
    opts = [*SGD, "DATA.VAL", tmp_path / "val"]
    project.train("--max-steps", 4, opts=opts, tag="one").ok()
    start(project, "4 shards", "--max-steps", 4, opts=opts).wait().ok()
    project.assert_close_runs("default", "one")


def tie_the_norms():
    from swin.model.blocks import Block

    build = Block.__init__

    def tied(self, *arguments, **keywords):
        build(self, *arguments, **keywords)
        self.norm2.weight = self.norm1.weight

    Block.__init__ = tied


@pytest.mark.slow
def test_a_shared_parameter_is_saved_whole_under_each_name(project):
    for steps in (1, 2):
        start(project, "2 shards", "--max-steps", steps, prepare=tie_the_norms).wait().ok()
    weights = project.checkpoint()["model"]
    assert torch.equal(*(weights[f"layers.1.blocks.0.norm{n}.weight"] for n in (1, 2)))


def watch_memory():
    """Print how many of the model's values this rank holds, whenever it has loaded or run any."""
    from swin.engine.eager import EagerBackend

    def count():
        time.sleep(0.1)  # A collective's worker thread may still hold the tensor that it moved.
        gc.collect()
        plain = (t for t in gc.get_objects() if type(t) in (torch.Tensor, torch.nn.Parameter))
        storages = [t.untyped_storage() for t in plain if not t.is_meta]
        sizes = {s.data_ptr(): s.nbytes() for s in storages if s.nbytes()}
        print(f"holds {torch.distributed.get_rank()} {sum(sizes.values())}\n", end="", flush=True)

    def watched(function, *arguments):
        count()
        result = function(*arguments)
        count()
        return result

    train.build_backend = functools.partial(watched, train.build_backend)
    for name in ("load", "_predict", "state"):
        function = getattr(EagerBackend, name)
        setattr(
            EagerBackend,
            name,
            functools.partialmethod(lambda s, f, *a: watched(f, s, *a), function),
        )


@pytest.mark.slow
def test_only_the_first_rank_ever_holds_the_whole_model(project, tmp_path):
    write_classes(tmp_path / "val", 4, seed=5)
    # Plain SGD has no state, so a rank needs a quarter of the weights, and as much while it loads.
    opts = [*SGD, "TRAIN.OPTIMIZER.MOMENTUM", 0, "MODEL.SWIN.EMBED_DIM", 48]
    opts += ["DATA.VAL", tmp_path / "val"]
    project.train("--max-steps", 1, opts=opts, tag="first").ok()
    whole = sum(4 * value.numel() for value in project.checkpoint("first")["model"].values())
    flags = ["--pretrained", project.folder("first") / "last.pth", "--max-steps"]
    for steps in (3, 4):  # the second resumes and evaluates
        job = start(project, "4 shards", *flags, steps, opts=opts, prepare=watch_memory)
        lines = [line.split() for line in job.wait().ok().out.splitlines()]
        held = [(int(line[1]), int(line[2])) for line in lines if line[:1] == ["holds"]]
        assert max(size for rank, size in held if rank) < 0.4 * whole
        assert max(size for rank, size in held if not rank) > whole
    project.train(*flags, 4, opts=opts, tag="one").ok()
    project.assert_close_runs("default", "one")


@pytest.mark.slow
def test_the_first_weights_are_those_of_any_layout(project):
    still = [word for key in ("BASE", "WARMUP", "MIN") for word in (f"TRAIN.{key}_LR", 0)]
    project.train("--max-steps", 1, opts=still, tag="one").ok()
    start(project, "2 shards", "--max-steps", 1, opts=still).wait().ok()
    assert_equal(project.checkpoint()["model"], project.checkpoint("one")["model"])
    scores = cli("eval", "--checkpoint", project.folder() / "last.pth", "--json").json()
    assert scores["images"] == 101


@pytest.mark.slow
def test_a_divergence_is_traced_to_its_unit(project):
    opts = ["TRAIN.OPTIMIZER.NAME", "sgd", "TRAIN.BASE_LR", 1e25, "TRAIN.MAX_SKIPPED_STEPS", 1]
    alone = project.train(opts=opts, tag="one")
    result = start(project, "2 shards", opts=opts).wait()
    assert "The first unit" in alone.err and alone.err in result.err
    assert "Traceback" not in result.err


@pytest.mark.parametrize(
    "flags, opts, words",
    [
        ([], ["TRAIN.SHARD_SIZE", 2], ["multiple of 2", "1 rank"]),
        ([], ["TRAIN.SHARD_SIZE", "most"], ["all, a number"]),
        (["--shard", "--pipeline"], [], ["--pipeline", "SHARD_SIZE"]),
        (["--shard"], ["MODEL.HEAD.SAMPLED_CLASSES", 12], ["SAMPLED_CLASSES"]),
        (["--shard", "--device", "ipu"], [], ["TRAIN.OPTIMIZER.RTS"]),
    ],
)
def test_what_cannot_be_sharded_is_refused(project, flags, opts, words):
    project.train(*flags, opts=opts).refused("TRAIN.SHARD_SIZE", *words)


def test_the_plan_finds_the_fewest_cards():
    def planned(*opts):
        return swin.plan("swin_l", ["MODEL.DEVICE", "cpu", "DATA.BATCH_SIZE", 1, *opts])

    whole = planned()["stages"][0]["memory"]
    eighth = planned("TRAIN.SHARD_SIZE", 8)["stages"][0]["memory"]
    assert eighth["optimizer"] == whole["optimizer"] // 8
    assert whole["weights"] / 8 < eighth["weights"] < whole["weights"] / 2
    assert eighth["activations"] == whole["activations"]

    assert len(swin.plan("swin_b_ipu", "MODEL.DEVICE cpu TRAIN.SHARD_SIZE 2")["stages"]) == 1

    fewest = planned("IPU.MEMORY_LIMIT_MB", 1500)["sharding"]["fewest_cards"]
    needs = [planned("TRAIN.SHARD_SIZE", n)["stages"][0]["bytes"] for n in (fewest - 1, fewest)]
    assert needs[0] > 1500e6 >= needs[1]
    flags = ["plan", "--cfg", "swin_l", "--shard", "--batch-size", 1, "--opts"]
    assert f"that fit: {fewest}." in cli(*flags, "IPU.MEMORY_LIMIT_MB", 1500).ok().out
    assert "No number of cards" in cli(*flags, "IPU.MEMORY_LIMIT_MB", 100).ok().out


def run_out_of_memory():
    from swin.engine.eager import EagerBackend

    def step(*arguments):
        raise RuntimeError("CUDA out of memory.")

    EagerBackend.step = step


@pytest.mark.slow
@pytest.mark.parametrize("width, helps", [(8, False), (96, True)])
def test_running_out_of_memory_suggests_sharding_where_it_helps(project, width, helps):
    opts = ["MODEL.SWIN.EMBED_DIM", width, "MODEL.SWIN.DEPTHS", "2,2,12" if helps else "2,2,2"]
    result = start(project, "2 ranks", opts=opts, prepare=run_out_of_memory).wait()
    assert "Out of memory" in result.err and ("--shard on 2" in result.err) == helps
