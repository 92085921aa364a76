"""Our votes wait as long as the job says, whatever time-out DeepSpeed's own process group was made with."""

import time
from datetime import timedelta

import pytest
import torch.distributed as dist

import deepspeed_ext as dsx
from deepspeed_ext.distributed.collectives import follow_job_timeout
from tests.support.engines import device, initialize, make_config
from tests.support.models import Net, build


def timeout_of(group):
    return group._get_backend(device()).options._timeout


@pytest.mark.ranks(2, fresh=True)
def test_a_vote_has_the_jobs_timeout():
    """No test can outwait the default, so this job's is the shorter one."""
    dist.barrier()
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=4))
    engine = initialize(build(Net), make_config())
    assert engine.data_parallel_group is not dist.group.WORLD
    assert timeout_of(engine.data_parallel_group) == timedelta(seconds=4)
    if dist.get_backend() != "gloo":  # NCCL's watchdog would end the process
        return
    if dist.get_rank() == 0:
        with pytest.raises(RuntimeError, match="Timed out waiting 4000ms"):
            dsx.set_trainable(engine, ["head"])
    else:
        time.sleep(5)


@pytest.mark.ranks(2)
def test_a_group_keeps_a_timeout_of_its_own():
    group = dist.new_group(timeout=timedelta(seconds=77))
    follow_job_timeout(group)
    assert timeout_of(group) == timedelta(seconds=77)
