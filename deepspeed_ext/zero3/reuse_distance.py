"""Which gathered parameters to release after a module, worked out in time that does not grow with the trace.

ZeRO keeps a parameter that is needed again within ``stage3_max_reuse_distance``. DeepSpeed finds out by walking the
trace once for each module, which is quadratic. It does that once for each trace, but every switch makes a new one.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict

from deepspeed.utils import z3_leaf_module
from torch import nn

from ..compat import Prefetcher, full_shape, id_of, is_persistent


class ReuseIndex:
    """A ``ReleasePolicy`` that gives the same answers as DeepSpeed's own. It owns an index of the present trace."""

    def __init__(self, prefetcher: Prefetcher) -> None:
        self._prefetcher = prefetcher
        self._original = prefetcher.release_policy
        self._answers: dict[tuple[nn.Module, int], frozenset[int]] = {}
        self._uses: dict[int, list[int]] = defaultdict(list)
        """For each parameter's id, the positions in the trace that use it."""
        self._elements_before: list[int] = []

    def __call__(self, module: nn.Module, position: int) -> frozenset[int]:
        if (module, position) not in self._answers:
            # For a leaf module DeepSpeed measures the distance in another way.
            find = self._original if z3_leaf_module(module) else self._find
            self._answers[module, position] = find(module, position)
        return self._answers[module, position]

    def cache_clear(self) -> None:
        """The coordinator calls this when it forgets its trace."""
        for cache in (self._answers, self._uses, self._elements_before):
            cache.clear()
        self._original.cache_clear()

    def _find(self, module: nn.Module, position: int) -> frozenset[int]:
        if not self._elements_before:
            self._index_trace()
        prefetcher = self._prefetcher
        return frozenset(
            id_of(param)
            for param in prefetcher.parameters_of(module)
            if not (is_persistent(param) or prefetcher.prefetched_for(param) > position)
            and not self._needed_soon(id_of(param), position)
        )

    def _needed_soon(self, param_id: int, position: int) -> bool:
        uses, before = self._uses[param_id], self._elements_before
        coming = bisect_left(uses, position)
        return coming < len(uses) and before[uses[coming]] - before[position] < self._prefetcher.max_reuse_distance

    def _index_trace(self) -> None:
        prefetcher, elements = self._prefetcher, 0
        for position, module in enumerate(prefetcher.trace):
            self._elements_before.append(elements)
            for param in prefetcher.parameters_of(module):
                self._uses[id_of(param)].append(position)
                elements += full_shape(param).numel()
