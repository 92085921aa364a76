"""Chooses between the compiled and the plain-torch kernels, once for each device type in a process."""

import os
import threading
from dataclasses import dataclass
from pathlib import Path

import torch

from deepspeed_ext.errors import ConfigError, warn
from deepspeed_ext.ops import cache, selfcheck, toolchain

MODE_VARIABLE = "DEEPSPEED_EXT_KERNELS"


@dataclass(frozen=True)
class KernelChoice:
    """Holds the compiled library in use, or None for the plain-torch kernels, and the reason for that choice."""

    library: Path | None
    reason: str
    is_faulty: bool = False
    """The compiled kernels have run, and given a wrong result."""

    @property
    def compiled(self) -> bool:
        return self.library is not None


_backends: dict[str, KernelChoice] = {}
_deciding = threading.Lock()


def prepare(device: torch.device | str) -> KernelChoice:
    """Builds, loads and checks the kernels for ``device`` now instead of at their first call.

    If any of those steps fails, the call warns once and chooses the plain-torch kernels. The call is not collective:
    ranks may choose differently, since both implementations give the same results.
    """
    device = torch.device(device)
    with _deciding:
        if device.type not in _backends:
            reason = _reason_not_to_compile(device)
            choice = _backends[device.type] = KernelChoice(None, reason) if reason else _load(device)
            if not reason and not choice.compiled:
                warn(
                    f"Using the slower plain-torch kernels on {device.type}: {choice.reason}\n"
                    f"`deepspeed-ext build` compiles them again; {MODE_VARIABLE}=reference silences this warning."
                )
        return _backends[device.type]


def _reason_not_to_compile(device: torch.device) -> str | None:
    mode = os.environ.get(MODE_VARIABLE) or "auto"
    if mode not in ("auto", "reference"):
        raise ConfigError(f"{MODE_VARIABLE} must be 'auto' or 'reference', not {mode!r}.")
    if mode == "reference":
        return f"{MODE_VARIABLE}=reference"
    if device.type not in toolchain.DEVICE_TYPES:
        return f"there are no compiled kernels for {device.type}"
    if device.type == "cuda" and torch.version.hip:
        return "there are no compiled kernels for ROCm"
    if device.type == "cuda" and not torch.cuda.is_available():
        return "torch sees no CUDA device"
    return None


def _load(device: torch.device) -> KernelChoice:
    try:
        library = cache.find(device.type) or cache.build(device.type)
        torch.ops.load_library(str(library))
        difference = selfcheck.first_difference(device)
    # The cache and the loader raise OSError. A launch raises RuntimeError, as on a GPU that the library lacks code for.
    except (toolchain.BuildError, OSError, RuntimeError) as error:
        return KernelChoice(None, f"{error}: {error.__cause__}" if error.__cause__ else str(error))
    if difference:
        reason = f"the compiled {difference} gives WRONG RESULTS on this machine; please report this"
        return KernelChoice(None, reason, is_faulty=True)
    return KernelChoice(library, "loaded, and equal to the reference in the self-check")
