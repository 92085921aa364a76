"""A strided table lists elements that recur with a period, as a matrix's columns do in each row.

Note [Periods]
A *period* has ``units`` units of ``width`` adjacent elements, of which some are chosen. For a matrix's columns, a
period is a row and a unit is one element. The chosen elements of all periods, laid end to end, are numbered by
*positions*. A table is a range of those positions, so it may begin and end inside a period, and inside a unit. Its size
is that of one period, however many periods it covers.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import numpy.typing as npt
import torch

from deepspeed_ext.ops.table import RunTableError

_INT32_MAX = 2**31 - 1


class Period:
    """The chosen units of one period. It owns their copies on devices, which all tables with this period share."""

    def __init__(self, chosen: npt.ArrayLike, units: int, width: int = 1) -> None:
        """``chosen`` has the ascending numbers of at least one unit."""
        numbers = np.array(chosen, dtype=np.int64)
        gaps = np.diff(numbers, prepend=-1, append=units)
        if not len(numbers) or gaps.min() < 1 or width < 1 or units > _INT32_MAX:
            raise RunTableError(f"A period needs ascending numbers below its {units} units, and a positive width.")
        # Aligned ranges, such as whole attention heads, become wider units, which the kernels copy as spans.
        starts, lasts = numbers[np.append(True, gaps[1:-1] > 1)], numbers[np.append(gaps[1:-1] > 1, True)]
        factor = math.gcd(int(np.gcd.reduce(np.concatenate([starts, lasts + 1]))), units)
        self.chosen = (numbers[::factor] // factor).astype(np.int32)
        self.units, self.width = units // factor, width * factor
        self.numel = len(self.chosen) * self.width
        """The chosen elements of one period."""
        self._tensors: dict[tuple[torch.device, bool], torch.Tensor] = {}

    def element_at(self, position: int) -> int:
        unit, inside = divmod(position, self.width)
        period, entry = divmod(unit, len(self.chosen))
        return (period * self.units + int(self.chosen[entry])) * self.width + inside

    def entries(self, device: torch.device, as_flags: bool = False) -> torch.Tensor:
        """The chosen units, or a flag of -1 or 0 for every unit. The tensor is cached, so do not write to it."""
        if (device, as_flags) not in self._tensors:
            values = self.chosen
            if as_flags:
                values = np.zeros(self.units, dtype=np.int32)
                values[self.chosen] = -1
            # The copy blocks, so that every stream may read the result from now on.
            self._tensors[device, as_flags] = torch.from_numpy(values).to(device)
        return self._tensors[device, as_flags]


@dataclass(frozen=True, eq=False)
class StridedTable:
    """``numel`` positions from ``first`` on, in a buffer that begins ``origin`` elements into the first period."""

    period: Period
    origin: int
    first: int
    numel: int

    def __post_init__(self) -> None:
        if self.numel < 1 or self.first < 0 or self.begin < 0:
            raise RunTableError("A strided table needs at least one element, and cannot begin before its buffer.")

    @cached_property
    def begin(self) -> int:
        """The offset of the first element in the buffer."""
        return self.period.element_at(self.first) - self.origin

    @cached_property
    def end(self) -> int:
        """The size of the smallest buffer that holds the elements."""
        return self.period.element_at(self.first + self.numel - 1) + 1 - self.origin

    def cut(self, start: int, stop: int) -> StridedTable:
        """The table of the packed elements ``start`` to ``stop``, in the same buffer."""
        return StridedTable(self.period, self.origin, self.first + start, stop - start)

    def offsets(self, device: torch.device) -> torch.Tensor:
        """The offset of every element in the buffer. Cut a large table first."""
        period = self.period
        return offsets_at(period.entries(device), period.units, period.width, self.first, self.numel) - self.origin


def offsets_at(chosen: torch.Tensor, units: int, width: int, first: int, count: int) -> torch.Tensor:
    """The elements at ``count`` positions from ``first`` on, counted from the start of the first period."""
    positions = torch.arange(first, first + count, device=chosen.device)
    unit = positions // width
    return (unit // len(chosen) * units + chosen[unit % len(chosen)]) * width + positions % width
