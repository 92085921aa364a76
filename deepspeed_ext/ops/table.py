"""A run table lists the elements of a flat buffer that train. A run is a range of adjacent elements.

Note [Totals]
A buffer alternates between gaps and runs: gap 0, run 0, gap 1, ..., run n-1, gap n. The kernels do not read
(offset, length) pairs but their *totals*, an int64 tensor of shape (2, n + 1):

    totals[0, i]   elements in the first i runs
    totals[1, i]   elements in the first i gaps

A search in row 0 finds the run of the k-th packed element, and one in row 1 the gap of the k-th masked element, so
work is shared out by element and not by run. The totals are valid if both rows start at 0 and never fall. The last
gap is not stored: it extends to the end of whatever buffer the table is applied to.
"""

import numpy as np
import numpy.typing as npt
import torch

from deepspeed_ext.ops.errors import RunTableError

_INT64_MAX = 2**63 - 1
_NO_RUNS = np.empty((0, 2), dtype=np.int64)


class RunTable:
    """An immutable list of sorted, disjoint (offset, length) runs, counted in elements.

    Empty runs are dropped and adjacent ones merged. Any other irregularity raises ``RunTableError``.
    """

    __slots__ = ("__weakref__", "_end", "_numel", "_runs", "_totals")

    def __init__(self, runs: npt.ArrayLike) -> None:
        array = _as_pairs(runs)
        # A switch makes a table of at most one run for each whole tensor, so that case skips the array passes.
        offset, length = array.tolist()[0] if len(array) == 1 else (0, 0)
        if len(array) <= 1 and offset >= 0 and 0 <= length <= _INT64_MAX - offset:
            array = array if length else _NO_RUNS
            self._numel: int = length
            self._end: int = offset + length if length else 0
        else:
            array = _normalize(array)
            self._numel = int(array[:, 1].sum())
            self._end = int(array[-1:].sum())
        array.setflags(write=False)
        self._runs = array
        self._totals: dict[torch.device, torch.Tensor] = {}

    @property
    def runs(self) -> npt.NDArray[np.int64]:
        """The (offset, length) pairs, read-only, of shape (n, 2)."""
        return self._runs

    @property
    def numel(self) -> int:
        """The number of elements in the runs."""
        return self._numel

    @property
    def end(self) -> int:
        """The size of the smallest buffer that holds the runs."""
        return self._end

    def totals(self, device: torch.device) -> torch.Tensor:
        """Returns the form that the torch ops take; see Note [Totals]. It is cached, so do not write to it."""
        if device not in self._totals:
            offsets, lengths = self._runs.T
            totals = np.zeros((2, len(self) + 1), dtype=np.int64)
            totals[0, 1:] = lengths.cumsum()
            totals[1, 1:] = offsets - totals[0, :-1]
            # A blocking copy, so that every stream may read the result from now on.
            self._totals[device] = torch.from_numpy(totals).to(device)
        return self._totals[device]

    def __len__(self) -> int:
        return len(self._runs)

    def __repr__(self) -> str:
        return f"<RunTable runs={len(self)} numel={self._numel} end={self._end}>"

    def __reduce__(self) -> tuple[type["RunTable"], tuple[npt.NDArray[np.int64]]]:
        # The cached device copies are not pickled.
        return RunTable, (self._runs,)


def _as_pairs(runs: npt.ArrayLike) -> npt.NDArray[np.int64]:
    """Copy ``runs`` into an int64 array of shape (n, 2)."""
    try:
        array = np.asarray(runs)
    except (TypeError, ValueError) as error:
        raise RunTableError(f"Runs must be (offset, length) pairs in host memory: {error}") from error
    if array.shape in ((0,), (0, 2)):
        return _NO_RUNS
    if array.shape[1:] != (2,) or array.dtype.kind not in "iu":
        raise RunTableError(f"Runs must be integers of shape (n, 2), not {array.dtype} of shape {array.shape}.")
    return array.astype(np.int64)


def _normalize(runs: npt.NDArray[np.int64]) -> npt.NDArray[np.int64]:
    """Check the runs, drop the empty ones and merge those that touch."""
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
