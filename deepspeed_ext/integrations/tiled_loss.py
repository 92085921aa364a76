"""DeepSpeed's ``TiledFusedLogitsLoss`` works out the head's gradient in its forward.

That gradient misses whatever the loss is multiplied by afterwards, such as one over the number of micro-batches or of
tokens, and there is none at all if nothing below the head trains.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from .. import compat
from ..training.job import job_of


def apply(original: Callable, *arguments: Any) -> Any:
    """If the head trains, each tile's logits are computed again in the real backward. They take no more memory."""
    loss_of, module, hidden, targets, mask, count, params, reduction = arguments
    trains = any(param.requires_grad and job_of(compat.optimizer_of_parameter(param)) for param in params)
    if not trains or reduction not in ("mean", "sum") or hidden.shape[:2] != targets.shape[:2]:
        return original(*arguments)
    tiles = zip(*(part.flatten(0, 1).chunk(count) for part in (hidden, targets, mask) if part is not None), strict=True)
    losses = torch.stack([checkpoint(loss_of, module, *tile, use_reentrant=False) for tile in tiles])
    return losses.mean() if reduction == "mean" else losses.sum()
