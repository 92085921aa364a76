"""Parses the ways to write rows and columns: the text in a pattern's brackets, and the values of the mapping form."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np
import torch

from ..errors import SelectionError
from ..messages import quote
from .edits import check_runs
from .indices import Indices
from .part import Part

_INTEGER = re.compile(r"[+-]?[0-9]{1,18}")
_ALL = slice(None)


@dataclass(frozen=True)
class Along:
    """Indices along one dimension, not yet checked against a shape. A negative dimension counts from the last."""

    dim: int
    indices: object


def parse_indices(text: str) -> Along:
    """Parses text such as ``3,17,40:48`` for rows, and ``:, 3,17`` or ``..., :64`` for columns."""
    items, dim = [item.strip() for item in text.split(",")], 0
    if items[0] == "..." and len(items) > 1:
        items, dim = items[1:], -1
    else:
        dim = next((place for place, item in enumerate(items) if item != ":"), len(items) - 1)
        items = items[dim:]
    indices: list[Any] = []
    for item in items:
        if item == "...":
            raise _one_dimension()
        fields = [field.strip() for field in item.split(":")]
        if fields == [""] or len(fields) > 3 or not all(_INTEGER.fullmatch(field) for field in fields if field):
            raise SelectionError(f"{quote(item)} is neither a {_noun(dim)} number nor a slice such as 40:48")
        numbers = [int(field) if field else None for field in fields]
        indices.append(slice(*numbers) if len(numbers) > 1 else int(fields[0]))
    _refuse_dimensions(indices)
    return Along(dim, indices)


def part_from(value: object, shape: Sequence[int]) -> Part:
    """Returns the part that ``value`` picks from a tensor. Python's rules apply, but no bound is clamped."""
    if isinstance(value, str):
        value = parse_indices(value.strip().removeprefix("[").removesuffix("]"))
    elif isinstance(value, tuple) and any(isinstance(item, slice) or item is Ellipsis for item in value):
        value = _subscript(value, len(shape))
    along = value if isinstance(value, Along) else Along(0, value)
    if not -len(shape) <= along.dim < len(shape):
        raise SelectionError(f"it has the shape {list(shape)}, and so no dimension {along.dim} to pick columns from")
    dim = along.dim % len(shape)
    return Part.along(shape, dim, _Dimension(shape[dim], _noun(dim)).pick(along.indices, len(shape) - dim))


def _subscript(items: tuple[Any, ...], dimensions: int) -> Along:
    """Reads a tuple with a slice as Python does, with one item for each dimension."""
    dots = [place for place, item in enumerate(items) if item is Ellipsis]
    picking = [place for place, item in enumerate(items) if place not in dots and not _is_all(item)]
    if len(picking) > 1 or len(dots) > 1:
        raise _one_dimension("Python reads a tuple with a slice as dimensions, so give several ranges as a list")
    if len(items) - len(dots) > dimensions:
        raise SelectionError(f"the index has {len(items) - len(dots)} dimensions, and the tensor has {dimensions}")
    if not picking:
        return Along(0, _ALL)
    (place,) = picking
    return Along(place - len(items) if dots and dots[0] < place else place, items[place])


@dataclass(frozen=True)
class _Dimension:
    """Checks indices against the size of one dimension."""

    count: int
    noun: str

    def pick(self, value: object, dimensions_left: int) -> Indices:
        count, value = self.count, _plain(value)
        if isinstance(value, range) and value:
            first, last = sorted((value[0], value[-1]))
            start, stop = self._position(first), self._position(last) + 1
            if first >= 0 or last < 0:  # unless it wraps around, it is a slice, and need not be listed
                value = slice(start, stop, abs(value.step))
        items: list[Any]
        items = list(map(_plain, value)) if isinstance(value, list | tuple | range | set | frozenset) else [value]
        _refuse_dimensions(items)
        if items and all(isinstance(item, bool) for item in items):
            if len(items) != count:
                raise SelectionError(
                    f"a mask needs one entry for each of the {count} {self.noun}s, and this one has {len(items)}"
                )
            items = [index for index, chosen in enumerate(items) if chosen]
        if set(map(type, items)) == {int} and -count <= min(items) and max(items) < count:  # there may be very many
            return Indices.at(np.array(items, dtype=np.int64) % count)
        ranges = list(map(self._range, items))
        check_runs(sum(len(picked) for picked in ranges if picked.step != 1))  # before they are listed
        if len(items) <= dimensions_left and any(_overlap(*pair) for pair in combinations(ranges, 2)):
            raise _one_dimension("These overlap, and so look like an index for each dimension")
        if not (indices := _indices_of(ranges)):
            raise SelectionError(f"it picks none of the {count} {self.noun}s")
        return indices

    def _range(self, item: object) -> range:
        """Returns the indices of an integer or a slice, in ascending order."""
        if not isinstance(item, slice):
            position = self._position(item)
            return range(position, position + 1)
        fields = (item.start, item.stop, item.step)
        start, stop, step = (None if field is None else self._integer(field) for field in fields)
        for bound in (start, stop):
            if bound is not None and not -self.count <= bound <= self.count:
                raise SelectionError(f"the bound {quote(bound)} lies outside its {self.count} {self.noun}s")
        if step == 0:
            raise SelectionError("a slice's step cannot be 0")
        picked = range(self.count)[start:stop:step]
        return picked if picked.step > 0 else picked[::-1]

    def _position(self, item: object) -> int:
        index = self._integer(item)
        if not -self.count <= index < self.count:
            raise SelectionError(f"{self.noun} {quote(index)} lies outside its {self.count} {self.noun}s")
        return index % self.count

    def _integer(self, item: object) -> int:
        item = _plain(item)
        if isinstance(item, int) and not isinstance(item, bool):
            return item
        raise SelectionError(
            f"{self.noun}s are integers, a slice, a range, or a tensor of indices or booleans, not {quote(item)}"
        )


def _noun(dim: int) -> str:
    return "column" if dim else "row"


def _is_all(item: object) -> bool:
    if not isinstance(item, slice) or item.stop is not None:
        return False
    return _plain(item.start) in (None, 0) and _plain(item.step) in (None, 1)


def _refuse_dimensions(items: list[Any]) -> None:
    """Among other indices, a slice of everything can only be meant as NumPy reads it: as a dimension to skip."""
    if any(item is Ellipsis or (len(items) > 1 and _is_all(item)) for item in items):
        raise _one_dimension()


def _overlap(first: range, second: range) -> bool:
    return bool(_indices_of([first]) & _indices_of([second]))


def _indices_of(ranges: list[range]) -> Indices:
    spans = [(picked.start, picked.stop) for picked in ranges if picked.step == 1]
    return Indices.of(spans + [(index, index + 1) for picked in ranges if picked.step != 1 for index in picked])


def _one_dimension(reason: str = "Anywhere but in front, ':' or '...' would train the whole tensor") -> SelectionError:
    return SelectionError(
        f"a tensor is restricted along one dimension: rows as in [3,17,40:48], or columns as in [:, 3,17]. {reason}"
    )


def _plain(value: object) -> Any:
    """Converts tensors and NumPy values to Python's types, so that no boolean is mistaken for row 0 or 1."""
    if not isinstance(value, torch.Tensor | np.ndarray | np.integer | np.bool_):
        return value
    if isinstance(value, torch.Tensor):
        if value.is_meta or value.is_nested or value.layout != torch.strided:
            raise SelectionError("indices cannot be read from a meta, nested or sparse tensor")
        if value.dtype == torch.uint8:
            raise SelectionError("a uint8 tensor could be a mask or indices; convert it with .bool() or .long()")
    if value.ndim > 1:
        raise SelectionError(f"indices are given by a one-dimensional tensor, not one of shape {tuple(value.shape)}")
    return value.tolist()
