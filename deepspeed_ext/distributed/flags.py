"""A truth value that may still be on the device. It travels in a collective, so the host need not wait for it first."""

from __future__ import annotations

import torch

Flag = bool | torch.Tensor


def any_of(*flags: Flag) -> Flag:
    on_device = [flag for flag in flags if isinstance(flag, torch.Tensor)]
    if any(flag is True for flag in flags):
        return True
    return torch.stack(on_device).any() if on_device else False
