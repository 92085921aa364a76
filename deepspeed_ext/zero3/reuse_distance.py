"""Which gathered parameters to release after a module, worked out in time that does not grow with the trace.

ZeRO keeps a parameter that is needed again within ``stage3_max_reuse_distance``. Stock finds out by walking the trace
once for each module, which is quadratic. It does that once for each trace, but every switch makes a new one.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from typing import Any

from deepspeed.runtime.zero.partitioned_param_coordinator import iter_params
from deepspeed.utils import z3_leaf_module
from torch import nn

_PRIVATE = "_PartitionedParameterCoordinator__"


class ReuseIndex:
    """Takes the place of the coordinator's cached ``__params_to_release``, and gives the same answers."""

    def __init__(self, coordinator: Any) -> None:
        self._coordinator = coordinator
        self._stock = self._read("params_to_release")
        self._answers: dict[tuple[nn.Module, int], frozenset[int]] = {}
        self._uses: dict[int, list[int]] = defaultdict(list)
        """For each parameter's id, the positions in the trace that use it."""
        self._elements_before: list[int] = []

    @classmethod
    def install(cls, coordinator: Any) -> None:
        setattr(coordinator, f"{_PRIVATE}params_to_release", cls(coordinator))

    def __call__(self, module: nn.Module, position: int) -> frozenset[int]:
        if (module, position) not in self._answers:
            # For a leaf module stock measures the distance in another way.
            find = self._stock if z3_leaf_module(module) else self._find
            self._answers[module, position] = find(module, position)
        return self._answers[module, position]

    def cache_clear(self) -> None:
        """The coordinator calls this when it forgets its trace."""
        for cache in (self._answers, self._uses, self._elements_before):
            cache.clear()
        self._stock.cache_clear()

    def _find(self, module: nn.Module, position: int) -> frozenset[int]:
        if not self._elements_before:
            self._index_trace()
        prefetched_for = self._read("most_recent_step_id_param_fetched_for")
        return frozenset(
            param.ds_id
            for param in iter_params(module)
            if not (param.ds_persist or prefetched_for[param] > position or self._needed_soon(param.ds_id, position))
        )

    def _needed_soon(self, param_id: int, position: int) -> bool:
        uses, before = self._uses[param_id], self._elements_before
        coming = bisect_left(uses, position)
        return coming < len(uses) and before[uses[coming]] - before[position] < self._read("max_reuse_dist_in_numel")

    def _index_trace(self) -> None:
        elements = 0
        for position, module in enumerate(self._read("submodule_order")):
            self._elements_before.append(elements)
            for param in iter_params(module):
                self._uses[param.ds_id].append(position)
                elements += param.ds_numel

    def _read(self, name: str) -> Any:
        return getattr(self._coordinator, _PRIVATE + name)
