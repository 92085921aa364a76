"""Work that may fail on some ranks only, such as an allocation, after the ranks have agreed to do it."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NoReturn

import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator

from ..compat import norm_dtype
from ..errors import DeepSpeedExtError
from .agreement import agree
from .collectives import Group, is_alone


class Lockstep:
    """Lets the ranks stop at the same point when one of them fails.

    Inside ``together``, a rank that fails reports that in the all-reduce of the other ranks' next ``confirm``. So the
    work must call ``confirm`` after whatever can fail, before it communicates or does what cannot be undone.
    """

    def __init__(self, group: Group) -> None:
        self._group = group
        self._operation = ""
        self._reported = False
        self._sums = torch.zeros(2, dtype=norm_dtype(), device=get_accelerator().current_device_name())

    @contextmanager
    def together(self, operation: str) -> Iterator[None]:
        """If the block fails on any rank, it raises the same ``DeepSpeedExtError`` on all."""
        self._operation, self._reported = operation, False
        try:
            yield
        except Exception as error:
            # The frames hold tensors, and the caller may need their memory to recover.
            traceback.clear_frames(error.__traceback__)
            if not self._reported:
                self._report(error)
            raise

    def confirm(self) -> None:
        """Raise unless everything so far has worked on every rank."""
        try:
            agree(self._group, self._operation, lambda: None)
        except DeepSpeedExtError:
            self._reported = True
            raise

    def reserve(self, count: int) -> None:
        """Make room for ``add_up``, which must not run out of memory before it can report that."""
        if len(self._sums) <= count:
            self._sums = self._sums.new_zeros(count + 1)

    def add_up(self, count: int, compute: Callable[[], Sequence[torch.Tensor]]) -> list[float]:
        """Sums vectors of ``count`` numbers in all. Nothing that can fail may come between this and the last check."""
        sums, failure = self._sums[: count + 1].zero_(), None
        try:
            vectors = compute()
            for place, vector in zip(sums[:count].split(list(map(len, vectors))), vectors, strict=True):
                place.copy_(vector)
        except Exception as error:
            failure = error
            sums[-1].fill_(1)
        if not is_alone(self._group):
            dist.all_reduce(sums, group=self._group)
        *values, failed = sums.tolist()
        if failure:
            raise failure
        if failed:
            self.confirm()
        return values

    def _report(self, error: Exception) -> None:
        def fail() -> NoReturn:
            raise error

        agree(self._group, self._operation, fail)
