"""The branches for devices with streams, on the simulated device, which fails a test that has a race."""

import contextlib
import gc
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator

import deepspeed_ext as dsx
from deepspeed_ext.backends.sharded.gathering.copies import Copies
from deepspeed_ext.state.checksums import Checksums
from tests.backends.sharded.test_costs import Wide
from tests.backends.test_parity import CPU_ADAM, ROWS, TENSORS, WINDOW, leaf_net, run
from tests.support import simulated_device
from tests.support.engines import (
    BF16,
    FP16,
    OFFLOAD_OPTIMIZER,
    destroy_engines,
    device,
    initialize,
    make_config,
    train_step,
)
from tests.support.models import Net, build
from tests.support.twin import Twin

OVERLAP = {"overlap_comm": True}


@contextlib.contextmanager
def streams():
    """Yields the host's waits, and the set of pinned buffers."""
    with simulated_device.recording() as record:
        yield record.waits, record.pinned
        destroy_engines()


@pytest.mark.ranks(2, simulated=True)
@pytest.mark.parametrize("options", [{**FP16, **WINDOW}, {"make": leaf_net}], ids=["fp16", "leaf module"])
def test_same_results_with_streams(options):
    with streams() as (waits, _):
        run(TENSORS[:3] + ROWS[:2], zero=OVERLAP, **options)
    assert any(work.op == "Event.synchronize" for work in waits), "DeepSpeed has not used its streams"


class OddLayers(torch.nn.Module):
    """Each weight is gathered alone, into a buffer with padding, out of which a kept copy is cloned."""

    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(*(torch.nn.Linear(5, 5, bias=False) for _ in range(4)))

    def batch(self, *_):
        return torch.ones(5, device=device())

    def forward(self, hidden):
        return self.layers(hidden).sum()


def train(make=Net, block=(), **zero):
    """Nothing is compared, since that would wait for the device."""
    engine = initialize(build(make), make_config(block, OVERLAP | zero))
    for step in range(3):
        train_step(engine, step)


KEEPING = partial(train, OddLayers, {"keep_gathered": "all"}, stage3_prefetch_bucket_size=0)

# The function that waits, a job that needs that wait, and what races without it.
WAITS = {
    "keep_for_present_stream": (KEEPING, r"the reuse of freed memory .* wait for aten::copy_ in \S*copies._finish"),
    "finish_request": (KEEPING, "wait for all_gather"),
    "changed": (KEEPING, "checksums.changed"),
    "on_reduce_stream": (partial(train, block={"trainable": ROWS[0]}), "packed_reduction.reduce"),
    "partition_grads": (partial(train, contiguous_gradients=False), "the reuse of freed memory"),
    "_land": (partial(train, stage=2), "wait for reduce_scatter"),
}


@pytest.mark.ranks(2, simulated=True)
@pytest.mark.parametrize("function", WAITS)
def test_the_check_fails_without_a_wait_and_passes_with_it(function):
    job, race = WAITS[function]
    job()
    simulated_device.check_streams()
    with simulated_device.without_waits_in(function):
        job()
    with pytest.raises(AssertionError, match=race):
        simulated_device.check_streams()


@pytest.mark.ranks(2, simulated=True)
@pytest.mark.parametrize("on_freeze", ["drop", "keep", "offload"])
def test_pinned_memory_is_given_back(on_freeze):
    with streams() as (_, pinned):
        run(TENSORS[:3] + ROWS[:2], zero=OFFLOAD_OPTIMIZER, block={"on_freeze": on_freeze}, **CPU_ADAM, **BF16)
        assert pinned
    assert not pinned


@pytest.mark.ranks(2, simulated=True)
def test_a_switch_frees_state_before_it_allocates():
    twin, accelerator = Twin(["0"], Wide, **BF16), get_accelerator()
    train_step(twin.engine)
    gc.collect()
    before = accelerator.memory_allocated()
    accelerator.reset_peak_memory_stats()
    dsx.set_trainable(twin.engine, ["1"])
    assert accelerator.max_memory_allocated() - before < twin.model[1].weight.ds_tensor.nbytes


@pytest.mark.ranks(2, simulated=True)
@pytest.mark.parametrize("failing", ["prefetch", "_finish"])
def test_a_gather_that_raises_writes_nothing_to_the_shards(failing):
    """The weight of the layer that was to run has its whole shape by then, and no values yet."""
    engine = initialize(build(OddLayers), make_config(zero={"stage3_prefetch_bucket_size": 25}))
    train_step(engine)
    shards = [param.ds_tensor for param in engine.module.parameters()]
    versions = [shard._version for shard in shards]
    with mock.patch.object(Copies, failing, side_effect=torch.OutOfMemoryError), pytest.raises(torch.OutOfMemoryError):
        engine(engine.module.batch())
    simulated_device.check_streams()
    assert [shard._version for shard in shards] == versions


@pytest.mark.ranks(2, simulated=True)
def test_a_rank_with_no_room_for_its_checksums_after_a_step_trains_on():
    twin = Twin(ROWS[0], keep="all", zero={"stage3_param_persistence_threshold": 10})
    twin.train()
    publish = twin.engine.optimizer._backend.prepare_publishing

    def prepare_to_fail():
        failing = mock.patch.object(Checksums, "record", mock.Mock(side_effect=torch.OutOfMemoryError))
        return failing(publish()) if dist.get_rank() else publish()

    with mock.patch.object(twin.engine.optimizer._backend, "prepare_publishing", prepare_to_fail):
        twin.train()
    twin.train(2)
