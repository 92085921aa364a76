"""State dicts of other people's objects, such as schedulers, which may hold objects that a checkpoint cannot.

DeepSpeed pickles them. We save the data inside, and a load puts it into copies of the live objects, which the script
has built again. What has no data to save stays as it is in the live object, as a function does in torch's schedulers.
"""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Mapping
from enum import Enum
from typing import Any

import torch
from torch import nn

from ..checkpoint.values import Encoder
from ..errors import CheckpointError, warn

_KIND = "deepspeed_ext.object"
_MAX_DEPTH = 12


def to_plain(value: Any, where: str, depth: int = 0) -> Any:
    if _is_plain(value):
        return value
    if depth < _MAX_DEPTH and not isinstance(value, torch.optim.Optimizer | nn.Module):
        if isinstance(value, Mapping) and _is_plain(list(value)):
            return {key: to_plain(item, f"{where}[{key!r}]", depth + 1) for key, item in value.items()}
        if type(value) in (list, tuple):
            return type(value)(to_plain(item, f"{where}[{index}]", depth + 1) for index, item in enumerate(value))
        if isinstance(value, Enum):
            return {_KIND: "enum", "content": value.name}
        if hasattr(value, "state_dict") and hasattr(value, "load_state_dict"):
            return {_KIND: "state_dict", "content": to_plain(value.state_dict(), where, depth + 1)}
        if dataclasses.is_dataclass(value) and hasattr(value, "__dict__"):
            return {_KIND: "fields", "content": to_plain(vars(value), where, depth + 1)}
    if not (callable(value) or isinstance(value, torch.optim.Optimizer)):
        warn(f"{where} is a {type(value).__name__}, which is not saved. A resume keeps the one that it finds")
    return {_KIND: "live", "content": None}


def from_plain(saved: Any, live: Any) -> Any:
    """It changes neither argument, and the result shares no container with ``saved``: loaders pop keys."""
    if type(saved) is dict and _KIND in saved:
        return _object(saved[_KIND], saved["content"], live)
    if type(saved) is dict:
        own = live if isinstance(live, Mapping) else {}
        return {key: from_plain(item, own.get(key)) for key, item in saved.items()}
    if type(saved) in (list, tuple):
        items = dict(enumerate(live)) if isinstance(live, list | tuple) else {}
        return type(saved)(from_plain(item, items.get(index)) for index, item in enumerate(saved))
    return copy.deepcopy(saved)


def _object(kind: str, content: Any, live: Any) -> Any:
    if kind == "live":
        return live
    if kind == "enum":
        return type(live)[content]
    restored = copy.copy(live)
    if kind == "fields":
        vars(restored).update(from_plain(content, vars(live)))
    else:
        restored.load_state_dict(from_plain(content, live.state_dict()))
    return restored


def _is_plain(value: Any) -> bool:
    try:
        Encoder("trial").encode(value, "")
    except CheckpointError:
        return False
    return True
