"""Refuses an optimizer that would reach the model's own parameters, when it steps our masters in their place."""

from __future__ import annotations

from collections.abc import Collection
from itertools import islice

from torch.optim import Optimizer

from ..errors import UnsupportedError
from .inner_optimizer import group_options, nested_optimizers
from .placement import Placement


def check_reach(optimizer: Optimizer, placement: Placement) -> None:
    """Call it while the groups still list their parameters. A dict by parameter is fine, since it counts as state."""
    kind, groups = type(optimizer).__name__, {id(group) for group in optimizer.param_groups}
    ids = {id(param) for group in optimizer.param_groups for param in group["params"]}
    for prefix, part in nested_optimizers(optimizer).items():
        if any(group["params"] and id(group) not in groups for group in part.param_groups):
            raise UnsupportedError(
                f"{kind}.{prefix}param_groups has groups that {kind}.param_groups lacks, and they would never train. "
                "Give the outer optimizer the very same dicts, as in super().__init__(inner.param_groups, defaults)"
            )
        if placement is not Placement.EVERY_RANK:
            continue
        options = (item for group in part.param_groups for item in group_options(group).items())
        for name, value in (*vars(part).items(), *options):
            if isinstance(value, dict | list | tuple | set | frozenset) and _names_a_parameter(value, ids):
                raise UnsupportedError(
                    f"{kind} knows parameters by identity, in {prefix}{name}, and under ZeRO it steps master weights "
                    "in their place. Use param groups, or a dict that has the parameters themselves for keys"
                )


def _names_a_parameter(items: Collection[object], ids: set[int]) -> bool:
    if isinstance(items, dict):
        return any(type(key) is int and key in ids for key in islice(items, 1)) or any(
            id(value) in ids for value in items.values()
        )
    return any((item if type(item) is int else id(item)) in ids for item in items)
