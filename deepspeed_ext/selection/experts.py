"""Finds the routed experts of a mixture by their names: a list of modules, or fused tensors, called ``experts``."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from .catalog import Catalog, Selected, TensorInfo, whole
from .part import Part

# PEFT keeps the module that it wraps as `base_layer`, once for each parameter that it adapts.
_FUSED = re.compile(r"(?P<path>(?:.+\.)?experts)(?:\.base_layer)*\.\w+")
_LISTED = re.compile(r"(?P<member>(?P<path>(?:.+\.)?experts)\.(?:expert_)?(?P<index>\d+))\..+")
_ON_DISK = re.compile(r"experts\W+(\d{1,9})")


@dataclass(frozen=True, eq=False)
class ExpertLayer:
    """The experts that one router chooses among."""

    path: str
    count: int
    tensors: tuple[TensorInfo, ...]
    members: dict[int, tuple[str, list[TensorInfo]]]
    """The path and the tensors of each expert of a list. Fused experts are rows of all tensors instead."""

    @property
    def number(self) -> int | None:
        """The number of the model's layer that it is in."""
        return _last_number(self.path)

    def select(self, indices: Iterable[int]) -> Selected:
        chosen = sorted(set(indices))
        if self.members:
            return whole(tensor for index in chosen for tensor in self.members.get(index, ("", []))[1])
        rows = np.array(chosen, dtype=np.int64)
        return {tensor: Part.at(tensor.shape, rows, 0) for tensor in self.tensors if chosen}

    def label(self, index: int) -> str:
        """The pattern that selects one expert."""
        return self.members[index][0] if index in self.members else f"{self.path}[{index}]"


def find_experts(catalog: Catalog) -> list[ExpertLayer]:
    """In the model's order."""
    tensors: dict[str, list[TensorInfo]] = defaultdict(list)
    members: dict[str, dict[int, tuple[str, list[TensorInfo]]]] = defaultdict(dict)
    for tensor in catalog:
        if match := _LISTED.fullmatch(tensor.name):
            members[match["path"]].setdefault(int(match["index"]), (match["member"], []))[1].append(tensor)
        if match := match or (_FUSED.fullmatch(tensor.name) if tensor.shape else None):
            tensors[match["path"]].append(tensor)
    layers = []
    for path, own in tensors.items():
        count = max(members[path]) + 1 if members[path] else next((t.shape[0] for t in own if len(t.shape) == 3), 0)
        if count > 1:
            fitting = tuple(tensor for tensor in own if members[path] or tensor.shape[0] == count)
            layers.append(ExpertLayer(path, count, fitting, members[path]))
    return layers


def pattern_for_name_on_disk(name: str, catalog: Catalog) -> str | None:
    """A model's files have a module for each expert. If ``name`` means one that is fused now, returns our pattern."""
    if not (match := _ON_DISK.search(name)):
        return None
    index, number = int(match[1]), _last_number(name[: match.start()])
    layers = [layer for layer in find_experts(catalog) if not layer.members and number in (None, layer.number)]
    if not layers or index >= layers[0].count:
        return None
    return layers[0].label(index) if len(layers) == 1 else f"*.experts[{index}]"


def _last_number(text: str) -> int | None:
    numbers = re.findall(r"(?<!\w)\d{1,9}(?!\w)", text)
    return int(numbers[-1]) if numbers else None
