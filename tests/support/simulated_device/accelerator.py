"""The device as DeepSpeed sees it: an accelerator with streams, events, pinned memory and memory statistics."""

import itertools

import torch
from deepspeed.accelerator.cpu_accelerator import CPU_Accelerator

from tests.support.simulated_device.observer import COMPUTE_STREAM, observer
from tests.support.simulated_device.torch_backend import DEVICE_NAME, DEVICE_TYPE

_stream_numbers = itertools.count(COMPUTE_STREAM + 1)


class Stream(torch.Stream):
    def __new__(cls, number=None):
        device_type = int(torch._C._autograd.DeviceType.PrivateUse1)
        number = next(_stream_numbers) if number is None else number
        return super().__new__(cls, stream_id=number, device_index=0, device_type=device_type)

    def synchronize(self):
        observer.host_wait("Stream.synchronize", observer.event(self.stream_id))

    def wait_stream(self, stream):
        observer.wait(self.stream_id, observer.event(stream.stream_id))

    def wait_event(self, event):
        event.wait(self)


class Event:
    def __init__(self, **options):
        self._clock = {}

    def record(self, stream=None):
        self._clock = observer.event(_number_of(stream))

    def wait(self, stream=None):
        observer.wait(_number_of(stream), self._clock)

    def synchronize(self):
        observer.host_wait("Event.synchronize", self._clock)

    def query(self):
        """The device is as slow as it may be: work is done only once the host has waited for it."""
        return observer.has_happened(self._clock)


def _number_of(stream):
    return observer.stream if stream is None else stream.stream_id


class SimulatedAccelerator(CPU_Accelerator):
    """Keeps the CPU accelerator's Gloo backend and op builders, whose kernels can read the device's memory."""

    Stream = Stream
    Event = Event

    def device_name(self, device_index=None):
        return DEVICE_TYPE if device_index is None else DEVICE_NAME

    def current_device_name(self):
        return DEVICE_NAME

    def current_device(self):
        return 0

    def on_accelerator(self, tensor):
        return tensor.device.type == DEVICE_TYPE

    def create_op_builder(self, op_name):
        # The shared-memory all-reduce would go around the checks on collectives.
        return None if op_name == "ShareMemCommBuilder" else super().create_op_builder(op_name)

    def is_synchronized_device(self):
        return False

    def use_host_timers(self):
        return True

    def synchronize(self, device_index=None):
        observer.host_wait("synchronize", observer.event())

    def stream(self, stream):
        return observer.on_stream(_number_of(stream))

    def current_stream(self, device_index=None):
        return Stream(observer.stream)

    def default_stream(self, device_index=None):
        return Stream(COMPUTE_STREAM)

    def memory_allocated(self, device_index=None):
        live_bytes, _, _ = torch.ops.sim.read_usage()
        return live_bytes

    def max_memory_allocated(self, device_index=None):
        _, peak_bytes, _ = torch.ops.sim.read_usage()
        return peak_bytes

    def reset_peak_memory_stats(self, device_index=None):
        torch.ops.sim.reset_peak()

    reset_max_memory_allocated = reset_peak_memory_stats

    def pin_empty(self, *size, dtype, device="cpu"):
        buffer = torch.empty(*size, dtype=dtype, device=device)
        if buffer.is_floating_point():
            # NaN shows at once if the buffer is read before it is written.
            buffer.fill_(float("nan"))
        if observer.record:
            observer.record.pinned.add(buffer.untyped_storage())
        return buffer

    def unpin_memory(self, tensor):
        if observer.record:
            assert tensor.untyped_storage() in observer.record.pinned, "this buffer is not pinned"
            observer.record.pinned.remove(tensor.untyped_storage())

    def _torch_is_pinned(self, tensor):
        return False
