"""The branches for devices with streams, on the simulated device, which logs what it is asked.

These tests show the order of synchronization and allocation. They cannot show a real race.
"""

import contextlib
import gc

import pytest
import torch
from deepspeed.accelerator import get_accelerator
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import deepspeed_ext as dsx
from tests.backends.sharded.test_costs import Wide
from tests.backends.test_parity import CPU_ADAM, ROWS, TENSORS, WINDOW, leaf_net, run
from tests.support import simulated_device
from tests.support.engines import BF16, FP16, OFFLOAD_OPTIMIZER, destroy_engines, train_step
from tests.support.twin import Twin


@contextlib.contextmanager
def streams():
    """Yields the log of synchronizations, and the set of pinned buffers."""
    with simulated_device.recording() as record:
        yield record.log, record.pinned
        destroy_engines()


class LoggingWork(TorchDispatchMode):
    """Adds "work" to the log for each op that allocates or writes floating-point memory on the device."""

    def __init__(self, log):
        super().__init__()
        self.log = log

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        tensors = [leaf for leaf in tree_leaves((args, result)) if torch.is_tensor(leaf)]
        if not op.is_view and any(each.numel() and each.is_floating_point() and not each.is_cpu for each in tensors):
            self.log.append("work")
        return result


@pytest.mark.ranks(2, simulated=True)
@pytest.mark.parametrize("options", [{**FP16, **WINDOW}, {"make": leaf_net}], ids=["fp16", "leaf module"])
def test_same_results_with_streams(options):
    with streams() as (log, _):
        run(TENSORS[:3] + ROWS[:2], **options)
    assert "sync side" in log


@pytest.mark.ranks(2, simulated=True)
@pytest.mark.parametrize("on_freeze", ["drop", "keep", "offload"])
def test_pinned_memory_is_given_back(on_freeze):
    with streams() as (_, pinned):
        run(TENSORS[:3] + ROWS[:2], zero=OFFLOAD_OPTIMIZER, block={"on_freeze": on_freeze}, **CPU_ADAM, **BF16)
        assert pinned
    assert not pinned


@pytest.mark.ranks(2, simulated=True)
def test_streams_are_idle_whenever_memory_changes_hands():
    with streams() as (log, _):
        twin = Twin(["layers.0"], **BF16)
        twin.train(2)
        twin.flip(["layers.0.norm", "layers.1"])
        log.clear()
        with LoggingWork(log):
            twin.engine.optimizer.refresh_trainable()
        assert log[0] == log[-1] == "sync device" and "work" in log

        twin.select(["embed.weight[2:9]"])
        twin.engine.backward(twin.engine(twin.batch()))
        log.clear()
        with LoggingWork(log):
            twin.engine.step()
        # The step waits for the reduction before it reads a gradient, and for its update before anything is gathered.
        work = [index for index, entry in enumerate(log) if entry == "work"]
        assert {"sync side", "sync device"} & set(log[: work[0]]), log
        assert {"sync compute", "sync device"} & set(log[work[-1] :]), log


@pytest.mark.ranks(2, simulated=True)
def test_a_switch_frees_state_before_it_allocates():
    twin, accelerator = Twin(["0"], Wide, **BF16), get_accelerator()
    train_step(twin.engine)
    gc.collect()
    before = accelerator.memory_allocated()
    accelerator.reset_peak_memory_stats()
    dsx.set_trainable(twin.engine, ["1"])
    assert accelerator.max_memory_allocated() - before < twin.model[1].weight.ds_tensor.nbytes
