"""ZeRO-3 replaces ``F.linear`` with a function in Python whose backward does not keep the weight alive."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from .. import compat


def apply(original: Callable, inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> Any:
    """Where the whole model is kept that saves nothing, and torch's own is quicker. A bias would round differently."""
    gatherer = getattr(compat.optimizer_of_parameter(weight), "_gatherer", None)
    if gatherer is not None and gatherer.keeps_everything and bias is None:
        return torch._C._nn.linear(inputs, weight)
    return original(inputs, weight, bias)
