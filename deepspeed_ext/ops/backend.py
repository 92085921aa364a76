"""Which implementation serves a device."""

import torch


def prepare(device: torch.device | str) -> None:
    """Get the back end for ``device`` ready. The plain-torch kernels need nothing."""
