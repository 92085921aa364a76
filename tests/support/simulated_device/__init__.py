"""A second torch device, ``sim:0``, in host memory. It shows a tensor on the wrong device without a GPU.

Its ops make CUDA's same-device check, and its collectives refuse host and non-contiguous tensors as NCCL does.
DeepSpeed takes its branches for devices with streams. All work is done at once by the CPU's kernels, so it cannot show
a race between streams, a missing pin, a generator on the wrong device, or anything in the CUDA kernels.

A test asks for it with ``@pytest.mark.ranks(2, simulated=True)``; ``pytest --simulated-device`` puts all ranks on it.
DeepSpeed's accelerator reports its bytes exactly, in ``memory_allocated`` and ``max_memory_allocated``.

DeepSpeed is imported late here, because on a machine with GPUs ``install`` must hide them first.
"""

import contextlib
import os
from dataclasses import dataclass, field

import torch


def install(library):
    """Make the device DeepSpeed's accelerator, before any process group exists. This cannot be undone."""
    os.environ.update(CUDA_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu")

    from deepspeed.accelerator import set_accelerator

    from tests.support.simulated_device import torch_backend
    from tests.support.simulated_device.accelerator import SimulatedAccelerator

    torch_backend.register(library)
    set_accelerator(accelerator := SimulatedAccelerator())
    torch.accelerator.empty_host_cache = lambda: accelerator.log("empty host cache")
    # Accelerate does not detect the device, and transformers has no kernels to fetch for it.
    os.environ.update(ACCELERATE_TORCH_DEVICE=torch_backend.DEVICE_NAME, USE_HUB_KERNELS="0")


@dataclass
class Record:
    """What this rank has asked of the accelerator since the recording began."""

    log: list[str] = field(default_factory=list)
    """"sync device", "sync compute" or "sync side" for each time that the host waited. A test may add entries."""
    pinned: set[torch.UntypedStorage] = field(default_factory=set)
    """The buffers from ``pin_empty`` that have not been unpinned. To unpin any other is an error."""


@contextlib.contextmanager
def recording():
    """Yields the ``Record`` of the block."""
    from deepspeed.accelerator import get_accelerator

    accelerator = get_accelerator()
    assert accelerator.record is None, "recordings do not nest"
    accelerator.record = Record()
    try:
        yield accelerator.record
    finally:
        accelerator.record = None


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
