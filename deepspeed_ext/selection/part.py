"""A part of a tensor: the elements that train, that have state, or that one array of a checkpoint holds.

Note [Crossing parts]
    A part is a set of indices along one dimension: rows along the first, and *columns* along any other. Each row or
    column counts as a parameter of its own. Two parts *cross* if they go along different dimensions. They then have no
    parameter in common, so neither takes anything from the other, and their union is an error. A whole tensor crosses
    nothing, since it can be divided along any dimension.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import xxhash
from numpy.typing import NDArray

from ..errors import SelectionError
from .indices import NO_INDICES, Indices

K = TypeVar("K")


@dataclass(frozen=True, slots=True)
class Part:
    """An immutable set of the elements of a tensor. In ``|``, ``&`` and ``-``, None stands for no elements."""

    shape: tuple[int, ...]
    """The shape of the whole tensor. A scalar counts as one row."""
    indices: Indices
    dim: int = 0
    """It is 0 for a whole or an empty part, so that equal parts compare equal."""

    @staticmethod
    def whole(shape: Sequence[int]) -> Part:
        return _whole(tuple(shape))

    @staticmethod
    def along(shape: Sequence[int], dim: int, indices: Indices) -> Part:
        if dim and dim < len(shape) and indices.edges == (0, shape[dim]):
            return Part.whole(shape)
        return Part(tuple(shape), indices, dim if indices else 0)

    @staticmethod
    def of_intervals(shape: Sequence[int], intervals: Iterable[tuple[int, int]], dim: int = 0) -> Part:
        return Part.along(shape, dim, Indices.of(intervals))

    @staticmethod
    def at(shape: Sequence[int], indices: NDArray[np.int64], dim: int) -> Part:
        return Part.along(shape, dim, Indices.at(indices) if len(indices) else NO_INDICES)

    @property
    def is_whole(self) -> bool:
        return not self.dim and self.indices == _whole(self.shape).indices

    @property
    def length(self) -> int:
        """The size of the whole tensor along the part's dimension."""
        return self.shape[self.dim] if self.dim < len(self.shape) else int(not self.dim)

    @property
    def width(self) -> int:
        """How many adjacent elements of the flattened tensor one index stands for."""
        return math.prod(self.shape[self.dim + 1 :])

    @property
    def repeats(self) -> int:
        """How often the indices recur in the flattened tensor. For a matrix's columns, that is once in each row."""
        return math.prod(self.shape[: self.dim])

    @property
    def packed_shape(self) -> tuple[int, ...]:
        return (*self.shape[: self.dim], len(self.indices), *self.shape[self.dim + 1 :])

    @property
    def numel(self) -> int:
        return math.prod(self.packed_shape)

    @property
    def first(self) -> int:
        return self.indices.edges[0]

    def intervals(self) -> list[tuple[int, int]]:
        return self.indices.intervals()

    def listed(self) -> NDArray[np.int64]:
        return self.indices.listed()

    # Set algebra. See Note [Crossing parts].

    def crosses(self, other: Part | None) -> bool:
        return other is not None and self.dim != other.dim and all(p and not p.is_whole for p in (self, other))

    def __bool__(self) -> bool:
        return bool(self.indices)

    def __or__(self, other: Part | None) -> Part:
        if other is None:
            return self
        refuse_crossing("a tensor", self, other)
        dim = self.dim or other.dim
        return self._with(dim, self._along(dim) | other._along(dim))

    def __and__(self, other: Part | None) -> Part:
        if other is None or self.crosses(other):
            return Part(self.shape, NO_INDICES)
        dim = self.dim or other.dim
        return self._with(dim, self._along(dim) & other._along(dim))

    def __sub__(self, other: Part | None) -> Part:
        if other is None or self.crosses(other):
            return self
        dim = self.dim or other.dim
        return self._with(dim, self._along(dim) - other._along(dim))

    def cut(self, limit: int) -> list[Part]:
        """Divides the part into equal ones of at most ``limit`` elements, if it can be cut that finely."""
        if not 0 < (most := limit // (self.repeats * self.width)) < len(self.indices):
            return [self]
        pieces = np.array_split(self.listed(), -(-len(self.indices) // most))
        return [Part.at(self.shape, piece, self.dim) for piece in pieces]

    def among(self, outer: Part) -> Part:
        """This subset of ``outer``, as a part of the smaller tensor that ``outer`` packs into."""
        if outer.is_whole:
            return self
        if self == outer:
            return Part.whole(outer.packed_shape)
        edges = outer.indices.count_below(np.array(self.indices.edges, dtype=np.int64)).tolist()
        return Part.of_intervals(outer.packed_shape, zip(edges[::2], edges[1::2], strict=True), outer.dim)

    # In the flattened tensor

    def count_before(self, positions: Sequence[int]) -> list[int]:
        """Counts, for each flat position inside the tensor or beyond it, the part's elements that come before it."""
        width = self.width
        if not self.dim and len(edges := self.indices.edges) <= 2:
            low, high = (edge * width for edge in edges or (0, 0))
            return [min(max(position, low), high) - low for position in positions]
        units, rest = np.divmod(np.minimum(positions, math.prod(self.shape)), width)
        repeat, index = np.divmod(units, self.length)
        below, through = self.indices.count_below(np.stack([index, index + 1]))
        return ((repeat * len(self.indices) + below) * width + (through - below) * rest).tolist()

    # Through a resize

    def with_shape(self, shape: Sequence[int]) -> Part:
        """The same indices in a tensor of this shape, even if they lie outside it."""
        return self if tuple(shape) == self.shape else Part.along(shape, self.dim, self.indices)

    def within(self, shape: Sequence[int]) -> Part:
        """The rows or columns that a tensor still has after it is resized to ``shape``."""
        length = Part(tuple(shape), self.indices, self.dim).length
        return Part.along(shape, self.dim, self.indices & Indices.span(0, length))

    def resized(self, shape: Sequence[int]) -> Part:
        """As ``within``, except that a whole tensor stays whole at its new size."""
        return Part.whole(shape) if self.is_whole else self.within(shape)

    # As text and as plain data

    @property
    def noun(self) -> str:
        return "columns" if self.dim else "rows"

    def __str__(self) -> str:
        """The part in the syntax of a pattern. A long one is shortened."""
        return f"[{':, ' * self.dim}{self.indices}]"

    def exact_text(self) -> str:
        """As ``str``, with a digest if that is needed to tell this part from every other."""
        return f"{text}#{self.digest()}" if "..." in (text := str(self)) else text

    def digest(self) -> str:
        return xxhash.xxh3_64_hexdigest(f"{self.dim or ''}{self.indices.edges}".encode())

    def to_plain(self) -> list[int] | dict[str, Any]:
        """The form in which a checkpoint holds a part."""
        edges = list(self.indices.edges)
        return {"dim": self.dim, "edges": edges} if self.dim else edges

    @staticmethod
    def of_plain(plain: Sequence[int] | dict[str, Any]) -> Part:
        """The result has no shape yet."""
        dim, edges = (plain["dim"], plain["edges"]) if isinstance(plain, dict) else (0, plain)
        return Part((), Indices(tuple(edges)), dim)

    def to_record(self) -> dict[str, Any]:
        """The form in which a model holds a part. It includes the size, so that a later resize can be noticed."""
        return {"rows": self.intervals(), "length": self.length, "dim": self.dim}

    @staticmethod
    def of_record(record: Mapping[str, Any], shape: Sequence[int]) -> Part:
        dim = record.get("dim", 0)
        return Part.of_intervals((*shape[:dim], record["length"], *shape[dim + 1 :]), record["rows"], dim)

    def _along(self, dim: int) -> Indices:
        """The indices along ``dim``. Unless that is the part's own dimension, the part is whole or empty."""
        return self.indices if dim == self.dim or not self else Indices.span(0, self.shape[dim])

    def _with(self, dim: int, indices: Indices) -> Part:
        return self if indices is self.indices and dim == self.dim else Part.along(self.shape, dim, indices)


@functools.lru_cache(maxsize=1 << 12)
def _whole(shape: tuple[int, ...]) -> Part:
    return Part(shape, Indices.span(0, shape[0] if shape else 1))


def refuse_crossing(tensor: object, first: Part, second: Part | None, advice: str = "") -> None:
    if first.crosses(second):
        raise SelectionError(
            f"{getattr(tensor, 'name', tensor)} cannot be divided by {first} and by {second} at once. A tensor has "
            f"either rows or columns, along one dimension at a time{advice}"
        )


# Parts of several tensors. Such a dict holds no empty part.


def subtract(left: Mapping[K, Part], right: Mapping[K, Part]) -> dict[K, Part]:
    return {key: rest for key, part in left.items() if (rest := part - right.get(key))}


def intersect(left: Mapping[K, Part], right: Mapping[K, Part]) -> dict[K, Part]:
    return {key: both for key, part in left.items() if key in right and (both := part & right[key])}


def unite(left: Mapping[K, Part], right: Mapping[K, Part]) -> dict[K, Part]:
    for key, part in right.items():
        refuse_crossing(key, part, left.get(key))
    return {**left, **{key: part | left.get(key) for key, part in right.items()}}


def union(selections: Iterable[Mapping[K, Part]], widen: bool = False) -> dict[K, Part]:
    """As ``unite`` for many selections, in time that follows their total size.

    Selections for different times may cross. With ``widen``, such parts give the whole tensor instead of an error.
    """
    found: dict[K, list[Part]] = {}
    for selected in selections:
        for key, part in selected.items():
            found.setdefault(key, []).append(part)
    return {key: _union(key, parts, widen) if len(parts) > 1 else parts[0] for key, parts in found.items()}


def _union(key: object, parts: list[Part], widen: bool) -> Part:
    first = parts[0]
    crossing = next(filter(first.crosses, parts), None)
    if any(part.is_whole for part in parts) or (crossing and widen):
        return Part.whole(first.shape)
    refuse_crossing(key, first, crossing)
    return Part.of_intervals(first.shape, (span for part in parts for span in part.intervals()), first.dim)
