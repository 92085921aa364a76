"""Carries what a module writes to its own weights in ``forward`` back to the shards. ZeRO-3 alone drops it.

A write through ``.data`` leaves no trace but the values, and reading every weight twice in every forward would cost too
much. So values are compared in every call of a module whose code mentions ``data`` or that has been seen to write. For
the others they are compared in calls number 1, 2, 4, 8 and so on. Any other kind of write is seen in any call.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from deepspeed.accelerator import get_accelerator
from torch import nn

from .... import compat
from ....distributed.comparing import ToCompare, digest
from ....distributed.shard_math import Partition
from ....state.checksums import Checksums, content_digest
from .units import Unit


class WeightsBefore(NamedTuple):
    versions: dict[nn.Parameter, int]
    contents: Checksums[nn.Parameter]
    """It is empty in a call that does not compare values."""


class ForwardWrites:
    """Owns the record of what has been written. It never communicates."""

    def __init__(self, on_write: Callable[[nn.Parameter], None]) -> None:
        self._on_write = on_write
        self._calls: Counter[tuple[nn.Module, bool]] = Counter()
        self._writers: set[nn.Module] = set()
        self._written: dict[nn.Parameter, str] = {}

    def before(self, unit: Unit, params: Iterable[nn.Parameter]) -> WeightsBefore:
        """The parameters are whole."""
        key = (unit.module, unit.module.training)
        self._calls[key] += 1
        if self._calls[key] == 1 and any(map(_mentions_data, _classes_of(unit))):
            self._writers.add(unit.module)
        snapshot = WeightsBefore({param: param._version for param in params if _is_plain(param)}, Checksums())
        if self._calls[key].bit_count() == 1 or unit.module in self._writers:
            snapshot.contents.record({param: param for param in snapshot.versions})
        return snapshot

    def after(self, unit: Unit, params: Iterable[nn.Parameter], snapshot: WeightsBefore) -> None:
        """``params`` includes those of other modules that the call turned out to use."""
        versions, contents = snapshot
        for param in params:
            if param not in versions and _is_plain(param):
                shard, own = _own_parts(param)
                if not torch.equal(shard, own.to(shard.device)):
                    self._write_back(param)
        suspects = {
            p: p for p, version in versions.items() if (p in contents or version != p._version) and _is_plain(p)
        }
        for param in contents.compare(suspects).changed() if suspects else ():
            self._writers.add(unit.module)
            self._write_back(param)
            self._written[param] = digest((self._written.get(param), content_digest(param)))

    def to_compare(self, names: dict[nn.Parameter, str]) -> ToCompare:
        """Each rank keeps only its shard of what it wrote, so different writes have been mixed."""
        return {_SUBJECT.format(names.get(param)): f"#{content}" for param, content in self._written.items()}

    def forget(self) -> None:
        """A load replaces what has been written."""
        self._written = {}

    def _write_back(self, param: nn.Parameter) -> None:
        shard, own = _own_parts(param)
        with torch.inference_mode(False), torch.no_grad():
            shard.copy_(own)
        get_accelerator().synchronize()  # the all-gather stream does not wait for this one
        self._on_write(param)


_SUBJECT = (
    "what a forward has written to {}, of which ZeRO-3 keeps one copy. Write the same on every rank, or keep those "
    "values in a buffer, and load a checkpoint before you train on"
)


def _classes_of(unit: Unit) -> set[type]:
    return {type(part) for part in (unit.module, *unit.inside)}


@functools.cache
def _mentions_data(cls: type) -> bool:
    """Whether ``forward`` does, or a method or a function of its own file that it leads to."""
    seen: set[str] = set()
    waiting = {"forward"}
    namespaces: list[Mapping[str, Any]] = [vars(base) for base in cls.__mro__ if base is not nn.Module]
    in_file = getattr(sys.modules.get(cls.__module__), "__dict__", {})
    namespaces.append({name: f for name, f in in_file.items() if getattr(f, "__module__", None) == cls.__module__})
    while waiting:
        seen |= waiting
        found = (inspect.unwrap(own[name]) for own in namespaces for name in waiting if callable(own.get(name)))
        waiting = {name for function in filter(inspect.isfunction, found) for name in function.__code__.co_names} - seen
    return "data" in seen


def _is_plain(param: nn.Parameter) -> bool:
    """A subclass, such as a quantized weight, may rearrange its data as it likes."""
    return type(param) is nn.Parameter and param.shape == compat.full_shape(param)


def _own_parts(param: nn.Parameter) -> tuple[torch.Tensor, torch.Tensor]:
    """This rank's shard without its padding, and the same elements of the whole copy."""
    shard = compat.local_weights(param)
    own = param.detach().reshape(-1)[Partition.of(compat.group_of_parameter(param)).rank * len(shard) :][: len(shard)]
    return shard[: len(own)], own
