"""The branches for devices with streams, on the simulated device, which logs what it is asked.

These tests show the order of synchronization and allocation. They cannot show a real race.
"""

import contextlib

import pytest

from deepspeed_ext import ops
from deepspeed_ext.state.memory import StateMemory
from tests.backends.test_parity import CPU_ADAM, ROWS, TENSORS, WINDOW, leaf_net, run
from tests.support import simulated_device
from tests.support.engines import BF16, FP16, OFFLOAD_OPTIMIZER, destroy_engines
from tests.support.twin import Twin


@contextlib.contextmanager
def streams():
    """Yields the log, with our allocations and kernels among the synchronizations, and the set of pinned buffers."""
    with simulated_device.recording() as record, pytest.MonkeyPatch.context() as patch:

        def logged(name, function):
            return lambda *args, **kwargs: record.log.append(name) or function(*args, **kwargs)

        patch.setattr(StateMemory, "release", logged("release", StateMemory.release))
        patch.setattr(StateMemory, "empty", logged("allocate", StateMemory.empty))
        for name in ("mask", "gather", "scatter"):
            patch.setattr(ops, name, logged(name, getattr(ops, name)))
        yield record.log, record.pinned
        destroy_engines()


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
        twin.engine.optimizer.refresh_trainable()
        assert log[0] == log[-1] == "sync device"
        assert log.index("release") < log.index("allocate")

        twin.select(["embed.weight[2:9]"])
        twin.engine.backward(twin.engine(twin.batch()))
        log.clear()
        twin.engine.step()
        assert log[:5] == ["sync side", "mask", "gather", "scatter", "sync compute"]
