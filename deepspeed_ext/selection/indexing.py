"""The ways to write rows: the text in a pattern's brackets, and the values of the mapping form."""

from __future__ import annotations

import operator
import re
from collections.abc import Iterable

import numpy as np
import torch

from ..errors import SelectionError
from .rows import Rows

Index = int | slice

_INTEGER = re.compile(r"[+-]?[0-9]{1,18}")


def parse_indices(text: str) -> list[Index]:
    """Read ``3,17,40:48``."""
    indices: list[Index] = []
    for item in text.split(","):
        fields = [field.strip() for field in item.split(":")]
        if fields == [""] or len(fields) > 3 or not all(_INTEGER.fullmatch(field) for field in fields if field):
            raise SelectionError(f"{item.strip()!r} is neither a row number nor a slice such as 40:48")
        numbers = [int(field) if field else None for field in fields]
        indices.append(slice(*numbers) if len(numbers) > 1 else int(fields[0]))
    return indices


def rows_from(value: object, count: int) -> Rows:
    """The rows that ``value`` picks out of ``count``, by Python's rules, except that no bound is clamped."""
    if isinstance(value, torch.Tensor | np.ndarray):
        if value.ndim > 1:
            raise SelectionError(f"rows are given by a one-dimensional tensor, not one of shape {tuple(value.shape)}")
        value = value.tolist()
    if isinstance(value, str):
        value = parse_indices(value.strip().removeprefix("[").removesuffix("]"))
    if isinstance(value, range) and value:
        # Its ends are checked first, so that a huge range fails at once.
        _position(value[0], count)
        _position(value[-1], count)
    items = list(value) if isinstance(value, list | tuple | range | set | frozenset) else [value]
    if items and all(isinstance(item, bool) for item in items):
        if len(items) != count:
            raise SelectionError(f"a mask needs one entry for each of the {count} rows, and this one has {len(items)}")
        items = [index for index, chosen in enumerate(items) if chosen]
    rows = Rows.of(interval for item in items for interval in _intervals(item, count))
    if not rows:
        raise SelectionError(f"it picks none of the {count} rows")
    return rows


def _intervals(item: object, count: int) -> Iterable[tuple[int, int]]:
    if not isinstance(item, slice):
        position = _position(item, count)
        return [(position, position + 1)]
    for bound in (item.start, item.stop):
        if bound is not None and not -count <= _integer(bound) <= count:
            raise SelectionError(f"the bound {bound} lies outside its {count} rows")
    if item.step is not None and _integer(item.step) == 0:
        raise SelectionError("a slice's step cannot be 0")
    picked = range(*item.indices(count))
    return [(picked.start, picked.stop)] if picked.step == 1 else ((row, row + 1) for row in picked)


def _position(item: object, count: int) -> int:
    index = _integer(item)
    if not -count <= index < count:
        raise SelectionError(f"row {index} lies outside its {count} rows")
    return index % count


def _integer(item: object) -> int:
    if isinstance(item, int | np.integer | torch.Tensor) and not isinstance(item, bool):
        try:
            return operator.index(item)
        except TypeError:
            pass
    raise SelectionError(f"rows are integers, a slice, a range, or a tensor of indices or booleans, not {item!r}")
