"""Gives gradients to what trains inside a reentrant ``torch.utils.checkpoint`` when nothing below it trains.

Torch runs no backward for such a checkpoint, since none of its inputs requires a gradient. That never happens to a
model that trains whole, and it would starve every block of a schedule.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils._pytree import tree_map_only

from ..model.requires_grad import with_gradient_output
from ..training.live_engines import live_jobs


def apply(original: Callable, function: Callable, preserve_rng_state: bool, *args: Any) -> Any:
    """It acts only inside the forward of an engine with our block."""
    starves = torch.is_grad_enabled() and not any(torch.is_tensor(arg) and arg.requires_grad for arg in args)
    if not starves or not any(job.passes.running for job in live_jobs()):
        return original(function, preserve_rng_state, *args)
    owner = getattr(getattr(function, "func", function), "__self__", None)  # of a method, which runs no hook
    called = [owner] if isinstance(owner, nn.Module) else []
    anchor = torch.empty(0, device="cpu", requires_grad=True)
    with register_module_forward_pre_hook(lambda module, _: called.append(module)):
        output = original(lambda _, *own: with_gradient_output(function(*own)), preserve_rng_state, anchor, *args)
    if any(param.requires_grad for module in called for param in module.parameters()):
        return output
    return tree_map_only(torch.Tensor, torch.Tensor.detach, output)  # so that backward stops above this
