"""Tells an engine when ``deepspeed.zero.GatheredParameters`` takes its parameters and gives them back.

Below stage 3 DeepSpeed's class does nothing, so an edit by its ``modifier_rank`` would stay on that rank.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from .. import compat
from ..backends.replicated.backend import WholeBackend
from ..training.job import job_of
from .peft_base_weights import share_marks

if TYPE_CHECKING:
    from ..backends.sharded.gathering.gatherer import Gatherer


_EDIT = "_deepspeed_ext_edit"


def create(
    original: Callable, context: Any, params: Any, modifier_rank: int | None = None, *args: Any, **kwargs: Any
) -> None:
    enabled = args[1] if len(args) > 1 else kwargs.get("enabled", True)
    if enabled and modifier_rank is not None:
        params = list(params) if isinstance(params, Iterable) and not torch.is_tensor(params) else [params]
        vars(context)[_EDIT] = (params, modifier_rank)
    original(context, params, modifier_rank, *args, **kwargs)


def enter(original: Callable, context: Any) -> Any:
    for gatherer, params in _by_gatherer(context).items():
        gatherer.before_gathered_parameters(params)
    result = original(context)
    compat.count_gathered_parameters(context, 1)
    return result


def leave(original: Callable, context: Any, *error: Any) -> Any:
    try:
        result = original(context, *error)
    finally:
        compat.count_gathered_parameters(context, -1)
    for gatherer, params in _by_gatherer(context).items():
        gatherer.after_gathered_parameters(params, modified=compat.has_modifier_rank(context))
    if _EDIT in vars(context):
        params, modifier_rank = vars(context)[_EDIT]
        _share_edit(params, modifier_rank)
        share_marks(params)
    return result


def gather_list(
    original: Callable, init: compat.ZeroInit, params: list[nn.Parameter], *args: Any, **kwargs: Any
) -> None:
    """Gathers the parameters one at a time if DeepSpeed's list form is unsafe. That takes as many all-gathers."""
    for batch in [params] if compat.gathers_lists_safely(params) else [[param] for param in params]:
        original(init, batch, *args, **kwargs)


def _share_edit(params: list[Any], modifier_rank: int) -> None:
    found: dict[WholeBackend, list[nn.Parameter]] = defaultdict(list)
    for param in dict.fromkeys(filter(torch.is_tensor, params)):
        if (job := job_of(compat.optimizer_of_parameter(param))) and isinstance(job.backend, WholeBackend):
            found[job.backend].append(param)
    for backend, own in found.items():
        backend.share_edit(own, modifier_rank)


def _by_gatherer(context: Any) -> dict[Gatherer, list[nn.Parameter]]:
    found = defaultdict(list)
    for param in compat.parameters_to_gather(context):
        if gatherer := getattr(compat.optimizer_of_parameter(param), "_gatherer", None):
            found[gatherer].append(param)
    return found
