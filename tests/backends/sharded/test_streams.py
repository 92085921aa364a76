"""The branches for devices with streams, on the simulated device, which fails a test that has a race."""

import contextlib
import gc

import pytest
from deepspeed.accelerator import get_accelerator

import deepspeed_ext as dsx
from tests.backends.sharded.test_costs import Wide
from tests.backends.test_parity import CPU_ADAM, ROWS, TENSORS, WINDOW, leaf_net, run
from tests.support import simulated_device
from tests.support.engines import BF16, FP16, OFFLOAD_OPTIMIZER, destroy_engines, train_step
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


@pytest.mark.ranks(2, simulated=True)
@pytest.mark.parametrize("keep", ["half", "all"])
def test_kept_weights_are_copied_out_of_their_buffer_in_time(keep):
    """A lone tensor of odd size is gathered into a buffer with padding."""
    run(TENSORS[:3] + ROWS[:2], zero=OVERLAP, keep=keep, **BF16)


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
