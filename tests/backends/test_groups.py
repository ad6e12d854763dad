"""Ranks work beside a caller's process group, and wait for rank 0's long work."""

import datetime
import time

import pytest
import torch
import torch.distributed as dist

from swin.engine.parallel.ranks import Ranks
from tests.support import Job


def beside_a_group_for_the_gpu():
    dist.init_process_group("cuda:gloo")  # Like NCCL, this group takes no tensor from the host.
    ranks = Ranks.from_environment()
    for _ in range(2):
        with ranks.joined("gloo"):
            assert ranks.sum([ranks.rank + 1]) == [3] and ranks.all_gather(ranks.rank) == [0, 1]
            assert ranks.broadcast(lambda: torch.ones(2)).tolist() == [1, 1]
            gathered = [part.item() for part in ranks.gather(torch.tensor(ranks.rank))]
            assert gathered == ([0, 1] if ranks.is_main else [])
    assert dist.get_backend() == "cuda:gloo"


def test_a_callers_group_need_not_carry_host_tensors():
    Job(ranks=2, main=beside_a_group_for_the_gpu).wait().ok()


def outlasting_the_default_timeout():
    dist.init_process_group("gloo")
    dist.barrier()
    dist.distributed_c10d.default_pg_timeout = datetime.timedelta(seconds=3)
    ranks = Ranks.from_environment()
    with ranks.joined("gloo"):
        assert ranks.broadcast(lambda: time.sleep(4) or "fitted") == "fitted"


@pytest.mark.slow
def test_ranks_wait_for_work_that_outlasts_torchs_timeout():
    Job(ranks=2, main=outlasting_the_default_timeout).wait().ok()
