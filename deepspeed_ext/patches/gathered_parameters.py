"""Tells an engine's gathering when ``deepspeed.zero.GatheredParameters`` takes its parameters and gives them back."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import nn

from .. import compat

if TYPE_CHECKING:
    from ..zero3.gathering.gatherer import Gatherer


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
    return result


def gather_list(
    original: Callable, init: compat.ZeroInit, params: list[nn.Parameter], *args: Any, **kwargs: Any
) -> None:
    """One at a time, they take the same all-gathers."""
    for part in [params] if compat.gathers_lists_safely(params) else [[param] for param in params]:
        original(init, part, *args, **kwargs)


def _by_gatherer(context: Any) -> dict[Gatherer, list[nn.Parameter]]:
    found = defaultdict(list)
    for param in compat.parameters_to_gather(context):
        if gatherer := getattr(compat.optimizer_of_parameter(param), "_gatherer", None):
            found[gatherer].append(param)
    return found
