"""Decides whether a master weight or its rounded copy in the model holds the current value."""

from __future__ import annotations

import torch


def newest_values(masters: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """Takes each master that still rounds to its weight. Elsewhere the script has edited the weight, which wins."""
    return torch.where(masters.to(weights.dtype) == weights, masters, weights)
