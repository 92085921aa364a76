"""The branches for devices with streams, on a CPU accelerator that pretends to have them and logs what it is asked.

It shows the order of synchronization and allocation. It cannot show a real race, or a tensor on the wrong device.
"""

import contextlib

import pytest
import torch
from deepspeed.accelerator import get_accelerator

from deepspeed_ext import ops
from deepspeed_ext.state.memory import StateMemory
from tests.support.engines import BF16, FP16, OFFLOAD_OPTIMIZER, destroy_engines
from tests.support.twin import Twin
from tests.zero3.test_parity import CPU_ADAM, ROWS, TENSORS, WINDOW, leaf_net, run

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the other tests run on real streams")


class Stream:
    def __init__(self, log, name):
        self.log, self.name = log, name

    def synchronize(self):
        self.log.append(f"sync {self.name}")

    def wait_stream(self, _):
        pass

    wait_event = wait_stream


class Event:
    def record(self, *_):
        pass

    synchronize = record

    def query(self):
        return True


@contextlib.contextmanager
def streams():
    """Yields the log, and the set of pinned buffers."""
    log, pinned = [], set()
    compute = Stream(log, "compute")

    def pin_empty(numel, dtype):
        # Filled with what would show at once if it were ever read.
        buffer = torch.full((numel,), float("nan"), dtype=dtype)
        pinned.add(buffer.data_ptr())
        return buffer

    def logged(name, function):
        return lambda *args, **kwargs: log.append(name) or function(*args, **kwargs)

    stubs = {
        "is_synchronized_device": lambda: False,
        "use_host_timers": lambda: True,
        "Stream": lambda: Stream(log, "side"),
        "Event": Event,
        "current_stream": lambda *_: compute,
        "default_stream": lambda *_: compute,
        "synchronize": lambda *_: log.append("sync device"),
        "pin_empty": pin_empty,
        "unpin_memory": lambda buffer: pinned.remove(buffer.data_ptr()),
    }
    with pytest.MonkeyPatch.context() as patch:
        accelerator = get_accelerator()
        patch.setattr(accelerator, "__class__", type("WithStreams", (type(accelerator),), _static(stubs)))
        patch.setattr(torch.Tensor, "record_stream", lambda *_: None)
        patch.setattr(StateMemory, "release", logged("release", StateMemory.release))
        patch.setattr(StateMemory, "empty", logged("allocate", StateMemory.empty))
        for name in ("mask", "gather", "scatter"):
            patch.setattr(ops, name, logged(name, getattr(ops, name)))
        yield log, pinned
        destroy_engines()


def _static(functions):
    return {name: staticmethod(function) for name, function in functions.items()}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("options", [{**FP16, **WINDOW}, {"make": leaf_net}], ids=["fp16", "leaf module"])
def test_same_results_with_streams(options):
    with streams() as (log, _):
        run(TENSORS[:3] + ROWS[:2], **options)
    assert "sync side" in log


@pytest.mark.ranks(2)
@pytest.mark.parametrize("on_freeze", ["drop", "keep", "offload"])
def test_pinned_memory_is_given_back(on_freeze):
    with streams() as (_, pinned):
        run(TENSORS[:3] + ROWS[:2], zero=OFFLOAD_OPTIMIZER, block={"on_freeze": on_freeze}, **CPU_ADAM, **BF16)
        assert pinned
    assert not pinned


@pytest.mark.ranks(2)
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
