"""Our changes to three autograd functions of torch and DeepSpeed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

from .. import compat
from ..model.requires_grad import with_gradient_output
from ..training.job import job_of
from ..training.live_engines import live_jobs


def checkpoint_function(original: Callable, function: Callable, preserve_rng_state: bool, *args: Any) -> Any:
    """Gives gradients to the parameters inside a reentrant checkpoint when nothing below that checkpoint trains.

    Torch runs no backward for such a checkpoint, since none of its inputs requires a gradient. That would starve every
    block of a schedule. This wrapper acts only inside the forward of an engine with our block.
    """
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
    return tree_map_only(torch.Tensor, torch.Tensor.detach, output)  # so that backward stops above this checkpoint


def tiled_loss(original: Callable, *arguments: Any) -> Any:
    """If the head trains, computes each tile's logits again in the real backward, which takes no more memory.

    DeepSpeed computes the head's gradient in the forward. That gradient misses any later factor of the loss, such as
    one over the number of micro-batches, and there is none at all if nothing below the head trains.
    """
    loss_of, module, hidden, targets, mask, count, params, reduction = arguments
    trains = any(param.requires_grad and job_of(compat.optimizer_of_parameter(param)) for param in params)
    if not trains or reduction not in ("mean", "sum") or hidden.shape[:2] != targets.shape[:2]:
        return original(*arguments)
    tiles = zip(*(each.flatten(0, 1).chunk(count) for each in (hidden, targets, mask) if each is not None), strict=True)
    losses = torch.stack([checkpoint(loss_of, module, *tile, use_reentrant=False) for tile in tiles])
    return losses.mean() if reduction == "mean" else losses.sum()


def linear(original: Callable, inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> Any:
    """ZeRO-3's ``F.linear`` does not keep the weight alive for the backward, which is no gain if all weights are kept.

    Torch's own function is then quicker. It is not used with a bias, which it would round differently.
    """
    gatherer = getattr(compat.optimizer_of_parameter(weight), "_gatherer", None)
    if gatherer is not None and gatherer.keeps_everything and bias is None:
        return torch._C._nn.linear(inputs, weight)
    return original(inputs, weight, bias)
