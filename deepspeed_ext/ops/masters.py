"""Which of a master weight and its rounded copy is the current value."""

from __future__ import annotations

import torch


def newest_values(masters: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """A master counts where it still rounds to its weight. Any other weight has been edited since the last step."""
    return torch.where(masters.to(weights.dtype) == weights, masters, weights)
