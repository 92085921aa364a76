"""A second torch device, ``sim:0``, in host memory. It shows a tensor on the wrong device without a GPU.

Its ops make CUDA's same-device check, and its collectives refuse host and non-contiguous tensors as NCCL does.
DeepSpeed takes its branches for devices with streams. All work is done at once by the CPU's kernels, so a race never
changes a result. But every access is checked by Note [Stream order], and a race fails the test. The device cannot show
a missing pin, a generator on the wrong device, or anything in the CUDA kernels.

A test asks for it with ``@pytest.mark.ranks(2, simulated=True)``; ``pytest --simulated-device`` puts all ranks on it.
DeepSpeed's accelerator reports its bytes exactly, in ``memory_allocated`` and ``max_memory_allocated``.

DeepSpeed is imported late here, because on a machine with GPUs ``install`` must hide them first.
"""

import contextlib
import os
import sys
import traceback
from unittest import mock

import torch

from tests.support.simulated_device.observer import Record, observer


def install(library):
    """Make the device DeepSpeed's accelerator, before any process group exists. This cannot be undone."""
    os.environ.update(CUDA_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu")

    from deepspeed.accelerator import set_accelerator

    from tests.support.simulated_device import collectives, torch_backend
    from tests.support.simulated_device.accelerator import SimulatedAccelerator

    torch_backend.register(library)
    collectives.register()
    set_accelerator(SimulatedAccelerator())
    torch.accelerator.empty_host_cache = lambda: observer.record and observer.record.log.append("empty host cache")
    # Accelerate does not detect the device, and transformers has no kernels to fetch for it.
    os.environ.update(ACCELERATE_TORCH_DEVICE=torch_backend.DEVICE_NAME, USE_HUB_KERNELS="0")


def check_streams():
    """Raises if there has been a race since the last call, in our code or DeepSpeed's. It follows every test."""
    if races := observer.take_races():
        raise AssertionError("\n".join(["streams race:", *map(str, races)]))


@contextlib.contextmanager
def recording():
    """Yields the ``Record`` of the block."""
    assert observer.record is None, "recordings do not nest"
    observer.record = Record()
    try:
        yield observer.record
    finally:
        observer.record = None


@contextlib.contextmanager
def without_waits_in(function):
    """Leaves out the waits and the ``record_stream`` calls that a function of this name makes, or its callees do."""

    def unless_inside(call):
        def maybe(*args):
            callers = (frame.f_code.co_name for frame, _ in traceback.walk_stack(sys._getframe()))
            return None if function in callers else call(*args)

        return maybe

    with (
        mock.patch.multiple(observer, wait=unless_inside(observer.wait), host_wait=unless_inside(observer.host_wait)),
        mock.patch.object(torch.Tensor, "record_stream", unless_inside(torch.Tensor.record_stream)),
    ):
        yield


def allocation_count():
    """How many allocations this rank has made on the device. Empty tensors do not count."""
    _, _, allocations = torch.ops.sim.read_usage()
    return allocations


@contextlib.contextmanager
def failing_allocation(nth=1):
    """The block's nth allocation on this rank's device raises ``torch.OutOfMemoryError``; later ones work again.

    A block that ends before it gets that far fails the test.
    """
    assert nth >= 1, "allocations are counted from 1"
    torch.ops.sim.fail_allocation(nth)
    try:
        yield
    finally:
        remaining = torch.ops.sim.fail_allocation(0)
    assert not remaining, f"allocation {nth} was to fail, but the block made only {nth - remaining}"
