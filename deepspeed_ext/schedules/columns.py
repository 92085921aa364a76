"""The ``columns`` schedule, which trains a random share of every matrix's input features. The idea is that of PaCA."""

from __future__ import annotations

import math
from collections.abc import Iterable
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..errors import ConfigError
from ..selection import Part, Selected, TensorInfo, describe, elements, refuse_crossing, union, unite
from ..selection.edits import MAX_RUNS
from ..selection.matrices import input_dim
from .blocks import Subject, elements_allowed, resolve_always, resolve_blocks
from .config import ColumnsConfig
from .schedule import Phase, Schedule


class _Matrix(NamedTuple):
    dim: int
    order: NDArray[np.int64]
    """The input features that can be drawn, in the order in which they are."""


class Columns(Schedule):
    """Holds a random order of each matrix's input features. An interval trains the next few of each order."""

    def __init__(self, config: ColumnsConfig, subject: Subject) -> None:
        self._every, self._catalog = config.every, subject.catalog
        in_blocks = subject.catalog.ordered(union(block for _, block in resolve_blocks(config, subject)))
        dims = {tensor: dim for tensor in in_blocks if (dim := _input_dim(subject, tensor)) is not None}
        self.always = resolve_always(config, subject, {tensor: in_blocks[tensor] for tensor in dims})
        self._matrices: dict[TensorInfo, _Matrix] = {}
        self._pool: Selected = {}
        for number, (tensor, dim) in enumerate(dims.items()):
            for given in (in_blocks[tensor], self.always.get(tensor)):
                one = Part.of_intervals(tensor.shape, [(0, 1)], dim)
                refuse_crossing(tensor, one, given, ". The columns schedule divides a matrix by its input features")
            if part := in_blocks[tensor] - self.always.get(tensor):
                features = np.arange(tensor.shape[dim]) if part.is_whole else part.listed()
                self._pool[tensor] = part
                self._matrices[tensor] = _Matrix(dim, _shuffled(features, f"{config.seed}:{number}"))
        if not self._matrices:
            raise ConfigError("the columns schedule finds no matrix that may train in its blocks, outside of always")
        self._counts = self._share_out(config)
        self._first = self._drawn(0)
        self._latest: tuple[int, Phase] | None = None

    def at(self, step: int) -> Phase:
        interval = step // self._every if self._every else 0
        if self._latest is None or self._latest[0] != interval:
            self._latest = interval, self._draw(interval)
        return self._latest[1]

    def parts(self) -> list[Phase]:
        drawn = Phase("columns", self._first, (0,))
        return [drawn, Phase("always", self.always)] if self.always else [drawn]

    def reach(self) -> Selected:
        return unite(self.always, self._pool if self._every else self._first)

    def starts(self, steps: int) -> Iterable[int]:
        return range(0, steps, self._every or max(steps, 1))

    def typical_steps(self) -> int:
        """Enough for every feature to have its turn."""
        turns = max(-(-len(matrix.order) // self._counts[tensor]) for tensor, matrix in self._matrices.items())
        return self._every * turns if self._every else 1

    def _draw(self, interval: int) -> Phase:
        label = f"columns of {len(self._matrices)} matrices" + (f", draw {interval}" if self._every else "")
        return Phase(label, self._catalog.ordered(unite(self.always, self._drawn(interval))), (0,))

    def _drawn(self, interval: int) -> Selected:
        drawn = {}
        for tensor, (dim, order) in self._matrices.items():
            first = interval * self._counts[tensor] % len(order)
            features = order.take(np.arange(first, first + self._counts[tensor]), mode="wrap")
            drawn[tensor] = Part.at(tensor.shape, features, dim)
        return drawn

    def _share_out(self, config: ColumnsConfig) -> dict[TensorInfo, int]:
        """How many features of each matrix train at a time."""
        total, fixed, pool = self._catalog.total_elements, elements(self.always), elements(self._pool)
        allowed = elements_allowed(config.fraction, total)
        share = min(Fraction(allowed - fixed, pool), Fraction(1))
        counts = {tensor: math.floor(share * len(matrix.order)) for tensor, matrix in self._matrices.items()}
        if min(counts.values()) < 1:
            narrowest = min(counts, key=lambda tensor: len(self._matrices[tensor].order))
            features = len(self._matrices[narrowest].order)
            needed = math.ceil(Fraction(fixed + -(-pool // features), total) * 10**6) / 10**6
            taken = f", of which schedule.always takes {fixed:,} for {describe(self.always, 3)}" if fixed else ""
            raise ConfigError(
                f"schedule.fraction allows {allowed:,} of the model's {total:,} elements{taken}. That is too few to "
                f"give each matrix a column: {narrowest.name} has {features:,} input features. Use a fraction of at "
                f"least {needed:g}, or leave that matrix out of schedule.blocks"
            )
        # A checkpoint lists each range of adjacent features, and this job must not fail at its first save.
        runs = sum(n * (1 - (n - 1) / len(self._matrices[tensor].order)) for tensor, n in counts.items())
        if runs > MAX_RUNS:
            raise ConfigError(
                f"the columns schedule would train about {runs:,.0f} separate ranges of columns, and a checkpoint has "
                f"room for {MAX_RUNS:,}; lower schedule.fraction, or list fewer matrices in schedule.blocks"
            )
        return counts


def _input_dim(subject: Subject, tensor: TensorInfo) -> int | None:
    path, _, key = tensor.name.rpartition(".")
    return input_dim(subject.model.get_submodule(path), key) if tensor.can_train else None


def _shuffled(features: NDArray[np.int64], seed: str) -> NDArray[np.int64]:
    """NumPy guarantees the raw stream of a bit generator in every release, and not what ``Generator`` makes of it."""
    keys = np.random.PCG64(int.from_bytes(seed.encode(), "little")).random_raw(len(features))
    return features[np.argsort(keys, kind="stable")]
