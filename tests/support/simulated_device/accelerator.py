"""The device as DeepSpeed sees it: an accelerator with streams, events, pinned memory and memory statistics."""

import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.accelerator.cpu_accelerator import CPU_Accelerator

from tests.support.simulated_device.torch_backend import DEVICE_NAME, DEVICE_TYPE


class Stream(torch.Stream):
    """Work is done when it is queued, so a stream has only to log that the host waited for it."""

    def __new__(cls, name="side"):
        device_type = int(torch._C._autograd.DeviceType.PrivateUse1)
        stream = super().__new__(cls, stream_id=0, device_index=0, device_type=device_type)
        stream.name = name
        return stream

    def synchronize(self):
        get_accelerator().log(f"sync {self.name}")

    def wait_stream(self, stream):
        pass

    def wait_event(self, event):
        pass


class Event:
    """An event that has always happened."""

    def __init__(self, **options):
        pass

    def record(self, stream=None):
        pass

    def wait(self, stream=None):
        pass

    def synchronize(self):
        pass

    def query(self):
        return True


class SimulatedAccelerator(CPU_Accelerator):
    """Keeps the CPU accelerator's Gloo backend and op builders, whose kernels can read the device's memory."""

    Stream = Stream
    Event = Event

    def __init__(self):
        super().__init__()
        self.record = None
        """Set inside ``simulated_device.recording``."""
        self._compute_stream = Stream("compute")

    def log(self, entry):
        if self.record:
            self.record.log.append(entry)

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
        self.log("sync device")

    def current_stream(self, device_index=None):
        return self._compute_stream

    default_stream = current_stream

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
        if self.record:
            self.record.pinned.add(buffer.untyped_storage())
        return buffer

    def unpin_memory(self, tensor):
        if self.record:
            assert tensor.untyped_storage() in self.record.pinned, "this buffer is not pinned"
            self.record.pinned.remove(tensor.untyped_storage())

    def _torch_is_pinned(self, tensor):
        return False
