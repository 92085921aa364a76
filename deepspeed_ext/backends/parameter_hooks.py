"""The autograd hooks that every backend puts on a trainable parameter."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from ..model.requires_grad import set_flag
from ..runtime.window import GradientWindow


def hook_parameter(
    param: nn.Parameter,
    window: GradientWindow,
    before: Callable[[nn.Parameter, torch.Tensor | None], None] | None,
    after: Callable[[nn.Parameter], None],
) -> list[RemovableHandle]:
    """``before`` and ``after`` go around the addition to ``param.grad``, which starts empty."""
    # Registering needs the flag, which is off while a freeze waits for the next forward.
    flag, param.grad = param.requires_grad, None
    set_flag(param, True)
    handles = [param.register_hook(window.average_at_parameter), param.register_post_accumulate_grad_hook(after)]
    if before:
        handles.append(param.register_hook(partial(before, param)))
    set_flag(param, flag)
    return handles
