"""A run table lists the elements of a flat buffer that train. A run is a range of adjacent elements.

Note [Totals]
A buffer alternates between gaps and runs: gap 0, run 0, gap 1, ..., run n-1, gap n. The kernels do not read
(offset, length) pairs but their *totals*, an int64 tensor of shape (2, n + 1):

    totals[0, i]   elements in the first i runs
    totals[1, i]   elements in the first i gaps

A search in row 0 finds the run of the k-th packed element, and one in row 1 the gap of the k-th masked element, so
work is shared out by element and not by run. The totals are valid if both rows start at 0 and never fall. The last
gap is not stored, and extends to the end of whatever buffer the table is applied to.
"""

from typing import Final

import numpy as np
import numpy.typing as npt
import torch

from deepspeed_ext.errors import DeepSpeedExtError

_INT64_MAX = 2**63 - 1


class RunTableError(DeepSpeedExtError):
    """A table is malformed, or does not fit the tensors that it is applied to."""


class RunTable:
    """An immutable list of sorted, disjoint (offset, length) runs, counted in elements.

    The constructor drops empty runs and merges adjacent ones. Negative or overlapping runs raise ``RunTableError``.
    """

    def __init__(self, runs: npt.ArrayLike) -> None:
        array = np.array(runs, dtype=np.int64).reshape(-1, 2)
        # A switch makes a table of at most one run for each whole tensor, so that case skips the array passes.
        offset, numel = array.tolist()[0] if len(array) == 1 else (0, 0)
        if len(array) <= 1 and offset >= 0 and 0 <= numel <= _INT64_MAX - offset:
            array, end = (array, offset + numel) if numel else (array[:0], 0)
        else:
            array = _normalize(array)
            numel, end = int(array[:, 1].sum()), int(array[-1:].sum())
        array.setflags(write=False)
        self.runs: Final = array
        """The (offset, length) pairs, of shape (n, 2)."""
        self.numel: Final[int] = numel
        """The number of elements in the runs."""
        self.end: Final[int] = end
        """The size of the smallest buffer that holds the runs."""
        self._totals: dict[torch.device, torch.Tensor] = {}

    def totals(self, device: torch.device) -> torch.Tensor:
        """Returns the table as the kernels read it; see Note [Totals]. It may be cached, so do not write to it."""
        if device in self._totals:
            return self._totals[device]
        offsets, lengths = self.runs.T
        totals = np.zeros((2, len(self) + 1), dtype=np.int64)
        totals[0, 1:] = lengths.cumsum()
        totals[1, 1:] = offsets - totals[0, :-1]
        # The copy blocks, so that every stream may read the result from now on.
        stored = torch.from_numpy(totals).to(device)
        # One run needs this only for rounding, and a whole tensor's table lives as long as the model.
        if len(self) > 1:
            self._totals[device] = stored
        return stored

    @property
    def begin(self) -> int:
        """The offset of the first element in the buffer."""
        return int(self.runs[0, 0]) if len(self) else 0

    def cut(self, start: int, stop: int) -> "RunTable":
        """The table of the packed elements ``start`` to ``stop``, in the same buffer. There must be at least one."""
        if stop - start == self.numel:
            return self
        ends = self.totals(torch.device("cpu"))[0, 1:].numpy()
        first, last = np.searchsorted(ends, [start, stop - 1], side="right")
        runs = self.runs[first : last + 1].copy()
        skipped = start - (ends[first] - runs[0, 1])
        runs[0] += (skipped, -skipped)
        runs[-1, 1] -= ends[last] - stop
        return RunTable(runs)

    def offsets(self, device: torch.device) -> torch.Tensor:
        """The offset of every element in the buffer. Cut a large table first."""
        if len(self) <= 1:
            return torch.arange(self.begin, self.end, device=device)
        kept, skipped = self.totals(device)
        shifts = skipped[1:].repeat_interleave(kept.diff(), output_size=self.numel)
        return shifts.add_(torch.arange(self.numel, device=device))

    def __len__(self) -> int:
        return len(self.runs)


def _normalize(runs: npt.NDArray[np.int64]) -> npt.NDArray[np.int64]:
    """Checks the runs, drops the empty ones and merges those that touch."""
    offsets, lengths = runs.T
    outside = (offsets < 0) | (lengths < 0) | (offsets > _INT64_MAX - lengths)
    if outside.any():
        raise RunTableError(f"The run {runs[outside.argmax()].tolist()} is negative or ends beyond 2**63 - 1.")

    runs = runs[lengths > 0]
    if len(runs) < 2:
        return runs
    starts = runs[:, 0]
    ends = starts + runs[:, 1]
    gaps = starts[1:] - ends[:-1]
    if gaps.min() < 0:
        at = (gaps < 0).argmax()
        raise RunTableError(
            f"Runs must be sorted and disjoint, but {runs[at + 1].tolist()} follows {runs[at].tolist()}."
        )

    apart = gaps > 0
    starts, ends = starts[np.append(True, apart)], ends[np.append(apart, True)]
    return np.stack([starts, ends - starts], axis=1)
