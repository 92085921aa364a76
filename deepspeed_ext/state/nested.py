"""Reaches the tensors in an optimizer's state, which may be inside lists, dicts and objects such as a projector."""

from __future__ import annotations

import copy
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch


def arrays_in(value: Any) -> list[torch.Tensor]:
    """Scalars do not count, since an optimizer may keep them on another device than its parameters."""
    found: list[torch.Tensor] = []
    map_arrays(value, lambda array: found.append(array) or array)  # type: ignore[func-returns-value]
    return found


def map_arrays(value: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """Returns the value with each array changed. Whatever holds a changed array is copied, and the rest is shared."""
    done: dict[int, Any] = {}

    def visit(item: Any) -> Any:
        if id(item) not in done:
            done[id(item)] = item  # for an object that refers to itself
            done[id(item)] = rebuild(item)
        return done[id(item)]

    def rebuild(item: Any) -> Any:
        if torch.is_tensor(item):
            return change(item) if item.dim() else item
        if type(item) in (list, tuple):
            return type(item)(map(visit, item))
        is_data = hasattr(item, "__dict__") and not callable(item) and not isinstance(item, _NOT_STATE)
        members = item if isinstance(item, dict) else vars(item) if is_data else {}
        if changed := {key: new for key, old in members.items() if (new := visit(old)) is not old}:
            item = copy.copy(item)
            (item if isinstance(item, dict) else vars(item)).update(changed)
        return item

    return visit(value)


_NOT_STATE = (torch.optim.Optimizer, ModuleType)
