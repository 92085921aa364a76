"""Registers the device with torch, and closes the gaps between a custom device and CUDA."""

import contextlib

import torch
import torch._dynamo  # It looks torch's functions up when it is imported, and must find the originals.
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils import backend_registration

from tests.support.simulated_device.observer import observer

DEVICE_TYPE = "sim"
DEVICE_NAME = f"{DEVICE_TYPE}:0"


class DeviceModule(backend_registration._DummyBackendModule):
    """``torch.sim``, the counterpart of ``torch.cuda``. Random numbers come from the host's generator."""

    # Activation checkpointing saves a device's generator only if this is set.
    _initialized = True

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        """Does nothing, because whoever restores a device's generator restores the host's too."""

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]

    def device(self, device):
        return contextlib.nullcontext()

    def synchronize(self, device=None):
        observer.host_wait("synchronize", observer.event())


def register(library):
    backend_registration._setup_privateuseone_for_python_backend(DEVICE_TYPE, DeviceModule())
    torch.ops.load_library(str(library))
    _let_data_change_device()
    observer.start(library)
    register_optimizer_step_pre_hook(_touch_what_is_stepped)
    # A barrier makes its tensor on this device, and Gloo serves only the host.
    torch._C._get_accelerator = lambda *_: torch.device("cpu")
    # Trainer calls this, and torch's own needs a caching allocator.
    torch.accelerator.empty_cache = lambda: None


def _let_data_change_device():
    """ZeRO-3 and ``Module.to`` move a parameter by setting ``.data``, which torch allows only for built-in devices."""
    data, is_compatible = torch._C.TensorBase.data, torch._has_compatible_shallow_copy_type

    def crosses(tensor, other):
        return {tensor.device.type, other.device.type} == {"cpu", DEVICE_TYPE}

    def set_data(tensor, other):
        if crosses(tensor, other):
            # A change of dtype resets the gradient accumulator, as the change of device would.
            dtype = torch.float32 if other.dtype == torch.float64 else torch.float64
            data.__set__(tensor, tensor.new_empty(0, dtype=dtype))
            torch.ops.sim.rebind(tensor, other.new_empty(0, dtype=dtype))
        if tensor.device.type == DEVICE_TYPE and tensor.is_inference() != other.is_inference():
            torch.ops.sim.rebind(tensor, other)  # for a custom device torch takes this for a change of type too
        data.__set__(tensor, other)

    torch.Tensor.data = property(data.__get__, set_data)
    torch._has_compatible_shallow_copy_type = lambda tensor, other: (
        crosses(tensor, other) or is_compatible(tensor, other)
    )


def _touch_what_is_stepped(optimizer, *_):
    """DeepSpeed's compiled optimizers go straight to the memory."""
    if type(optimizer).__module__.startswith("deepspeed.ops"):
        params = [param for group in optimizer.param_groups for param in group["params"] if param.grad is not None]
        torch.ops.sim.touch("step", [param.grad for param in params], [param.detach() for param in params])
