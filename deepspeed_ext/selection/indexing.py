"""Parses the ways to write rows: the text in a pattern's brackets, and the values of the mapping form."""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import combinations
from typing import Any

import numpy as np
import torch

from ..errors import SelectionError
from ..messages import quote
from .edits import check_runs
from .rows import Rows

Index = int | slice

_INTEGER = re.compile(r"[+-]?[0-9]{1,18}")


def parse_indices(text: str) -> list[Index]:
    """Parses text such as ``3,17,40:48``."""
    indices: list[Index] = []
    for item in text.split(","):
        if item.strip() == "...":
            raise _columns()
        fields = [field.strip() for field in item.split(":")]
        if fields == [""] or len(fields) > 3 or not all(_INTEGER.fullmatch(field) for field in fields if field):
            raise SelectionError(f"{quote(item.strip())} is neither a row number nor a slice such as 40:48")
        numbers = [int(field) if field else None for field in fields]
        indices.append(slice(*numbers) if len(numbers) > 1 else int(fields[0]))
    _refuse_columns(indices)
    return indices


def rows_from(value: object, shape: Sequence[int]) -> Rows:
    """Returns the rows that ``value`` picks from a tensor. Python's rules apply, but no bound is clamped."""
    count = shape[0]
    if isinstance(value, tuple) and any(isinstance(item, slice) for item in value):
        raise _columns("Python reads a tuple with a slice as dimensions; give several runs of rows as a list")
    value = _plain(value)
    if isinstance(value, str):
        value = parse_indices(value.strip().removeprefix("[").removesuffix("]"))
    if isinstance(value, range) and value:
        first, last = sorted((value[0], value[-1]))
        start, stop = _position(first, count), _position(last, count) + 1
        if first >= 0 or last < 0:  # unless it wraps around, it is a slice, and need not be listed
            value = slice(start, stop, abs(value.step))
    items: list[Any]
    items = list(map(_plain, value)) if isinstance(value, list | tuple | range | set | frozenset) else [value]
    _refuse_columns(items)
    if items and all(isinstance(item, bool) for item in items):
        if len(items) != count:
            raise SelectionError(f"a mask needs one entry for each of the {count} rows, and this one has {len(items)}")
        items = [index for index, chosen in enumerate(items) if chosen]
    if set(map(type, items)) == {int} and -count <= min(items) and max(items) < count:  # there may be very many
        return Rows.at(np.array(items, dtype=np.int64) % count)
    ranges = [_range(item, count) for item in items]
    check_runs(sum(len(picked) for picked in ranges if picked.step != 1))  # before they are listed
    if len(items) <= len(shape) and any(_overlap(*pair) for pair in combinations(ranges, 2)):
        raise _columns("these overlap, and so look like an index for each dimension")
    rows = _rows_of(ranges)
    if not rows:
        raise SelectionError(f"it picks none of the {count} rows")
    return rows


def _refuse_columns(items: list[Any]) -> None:
    """Beside other indices, a slice of all rows can only be meant as NumPy reads it: as a dimension to skip."""
    for item in items:
        if item is Ellipsis:
            raise _columns()
        if isinstance(item, slice) and len(items) > 1 and item.stop is None:
            start, step = _plain(item.start), _plain(item.step)
            if start in (None, 0) and step in (None, 1):
                raise _columns()


def _overlap(first: range, second: range) -> bool:
    return bool(_rows_of([first]) & _rows_of([second]))


def _rows_of(ranges: list[range]) -> Rows:
    spans = [(picked.start, picked.stop) for picked in ranges if picked.step == 1]
    return Rows.of(spans + [(row, row + 1) for picked in ranges if picked.step != 1 for row in picked])


def _columns(reason: str = "':' or '...' beside other indices would train the whole tensor") -> SelectionError:
    return SelectionError(
        f"columns cannot be selected. Commas separate rows, as in [3,17,40:48], and not dimensions: {reason}"
    )


def _plain(value: object) -> Any:
    """Converts tensors and NumPy values to Python's types, so that no boolean is mistaken for row 0 or 1."""
    if not isinstance(value, torch.Tensor | np.ndarray | np.integer | np.bool_):
        return value
    if isinstance(value, torch.Tensor):
        if value.is_meta or value.is_nested or value.layout != torch.strided:
            raise SelectionError("rows cannot be read from a meta, nested or sparse tensor")
        if value.dtype == torch.uint8:
            raise SelectionError("a uint8 tensor could be a mask or indices; convert it with .bool() or .long()")
    if value.ndim > 1:
        raise SelectionError(f"rows are given by a one-dimensional tensor, not one of shape {tuple(value.shape)}")
    return value.tolist()


def _range(item: object, count: int) -> range:
    """Returns the rows of an index or a slice, in ascending order."""
    if not isinstance(item, slice):
        position = _position(item, count)
        return range(position, position + 1)
    start, stop, step = (None if field is None else _integer(field) for field in (item.start, item.stop, item.step))
    for bound in (start, stop):
        if bound is not None and not -count <= bound <= count:
            raise SelectionError(f"the bound {quote(bound)} lies outside its {count} rows")
    if step == 0:
        raise SelectionError("a slice's step cannot be 0")
    picked = range(count)[start:stop:step]
    return picked if picked.step > 0 else picked[::-1]


def _position(item: object, count: int) -> int:
    index = _integer(item)
    if not -count <= index < count:
        raise SelectionError(f"row {quote(index)} lies outside its {count} rows")
    return index % count


def _integer(item: object) -> int:
    item = _plain(item)
    if isinstance(item, int) and not isinstance(item, bool):
        return item
    raise SelectionError(f"rows are integers, a slice, a range, or a tensor of indices or booleans, not {quote(item)}")
