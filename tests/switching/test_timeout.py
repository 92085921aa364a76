"""Our votes wait as long as the job says, whatever time-out DeepSpeed's own process group was made with."""

import time
from datetime import timedelta
from unittest import mock

import pytest
import torch.distributed as dist

from deepspeed_ext.runtime.coordinator import Coordinator
from tests.support.engines import device, initialize, make_config
from tests.support.models import Net, build


def timeout_of(group):
    return group._get_backend(device()).options._timeout


@pytest.mark.ranks(2, fresh=True)
def test_the_engines_group_gets_the_jobs_longer_timeout():
    dist.distributed_c10d._set_pg_timeout(timedelta(hours=5))
    engine = initialize(build(Net), make_config())
    assert engine.data_parallel_group is not dist.group.WORLD
    assert timeout_of(engine.data_parallel_group) == timedelta(hours=5)


@pytest.mark.ranks(2)
def test_a_vote_outwaits_the_backends_default():
    """No test can wait for the real default."""
    dist.barrier()
    group = dist.new_group(timeout=(short := timedelta(seconds=3)))
    Coordinator(group)
    assert timeout_of(group) == short  # it is the group's own choice
    with mock.patch.object(dist.constants, "default_pg_timeout", short):
        coordinator = Coordinator(group)
    with coordinator.vote("a slow save"):
        time.sleep(4 * dist.get_rank())
