"""Keeps the ranks in step, so that a call succeeds on all of them or raises the same error on all."""

from __future__ import annotations

import functools
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
import torch.distributed as dist

from ..compat import current_device, norm_dtype
from ..distributed.collectives import Group, follow_job_timeout, gather_objects, is_alone
from ..distributed.comparing import ToCompare, differences, digest, name_ranks, who_has
from ..distributed.flags import Flag
from ..errors import DeepSpeedExtError, OutOfMemoryError, RankMismatchError


@dataclass
class Vote:
    """A rank fills it in inside ``Coordinator.vote``. Afterwards each flag is true if it was true on any rank."""

    must_match: dict[str, str] = field(default_factory=dict)
    """If the ranks differ in these, the vote raises ``RankMismatchError``."""
    graph: str = ""
    """Describes the coming backward. The ranks may differ in it, and then ``graphs_differ`` is set."""
    graphs_differ: bool = False
    forward_seen: bool = False
    window_open: bool = False
    local_gradients: bool = False
    """The rank holds gradients that have not been reduced."""
    must_replan: bool = False
    """The flags, the schedule, the model or the param groups may call for a switch."""
    stale_weights: Flag = False


_FLAGS = ("forward_seen", "window_open", "local_gradients", "must_replan", "stale_weights")


class _Report(NamedTuple):
    operation: str
    must_match: ToCompare
    error: tuple[type[DeepSpeedExtError], str] | None


class Coordinator:
    """Owns the process group, and every vote that is taken on it. Call its methods on every rank."""

    def __init__(self, group: Group) -> None:
        self.group = group
        follow_job_timeout(group)
        self._operation = ""
        self._reported = False
        self._sums = torch.empty(0, device="cpu")

    @contextmanager
    def vote(self, operation: str, keep_error_type: bool = False) -> Iterator[Vote]:
        """The block must not communicate. If it raises on any rank, or the ranks' votes differ, all ranks raise.

        A vote is one all-reduce of a few integers. Every operation sends the same shape, so ranks that are in
        different operations get an error and do not hang. With ``keep_error_type``, another library's error is raised
        as it is if every rank has that same error.
        """
        vote, failure = Vote(), None
        try:
            yield vote
        except Exception as error:
            failure = error
        report = _Report(operation, vote.must_match, _as_our_error(operation, failure) if failure else None)
        if self._tally(vote, report):
            return
        reports = gather_objects(self.group, report)
        if failure and keep_error_type and all(other.error == report.error for other in reports):
            raise failure
        raise _common_error(reports) from failure

    @contextmanager
    def together(self, operation: str) -> Iterator[None]:
        """For work that communicates and may fail on some ranks only. If it does, all ranks raise the same error.

        A rank that fails reports that in the other ranks' next ``confirm``. So the work must call ``confirm`` after
        whatever can fail, and before it communicates or does something that cannot be undone.
        """
        self._operation, self._reported = operation, False
        try:
            yield
        except Exception as error:
            # The frames hold tensors, and the caller may need their memory to recover.
            traceback.clear_frames(error.__traceback__)
            if not self._reported:
                with self.vote(operation):
                    raise
            raise

    def confirm(self) -> None:
        """Inside ``together``, raises unless everything so far has worked on every rank."""
        try:
            with self.vote(self._operation):
                pass
        except DeepSpeedExtError:
            self._reported = True
            raise

    def reserve(self, count: int) -> None:
        """Makes room for ``add_up``, which must not run out of memory before it can report a failure."""
        if len(self._sums) <= count:
            self._sums = torch.zeros(count + 1, dtype=norm_dtype(), device=current_device())

    def add_up(self, count: int, compute: Callable[[], Sequence[torch.Tensor]]) -> list[float]:
        """Inside ``together``, sums vectors of ``count`` numbers in all. It also reports a failure of ``compute``."""
        sums, failure = self._sums[: count + 1].zero_(), None
        try:
            vectors = compute()
            for place, vector in zip(sums[:count].split(list(map(len, vectors))), vectors, strict=True):
                place.copy_(vector, non_blocking=True)
        except Exception as error:
            failure = error
            sums[-1].fill_(1)
        if not is_alone(self.group):
            dist.all_reduce(sums, group=self.group)
        *values, failed = sums.tolist()
        if failure:
            raise failure
        if failed:
            self.confirm()
        return values

    def _tally(self, vote: Vote, report: _Report) -> bool:
        """Combines the ranks' flags in ``vote``. Returns whether all ranks have the same report and no error."""
        if is_alone(self.group):
            return report.error is None
        subject, graph = (int(digest(x), 16) for x in ((report.operation, sorted(vote.must_match.items())), vote.graph))
        # The maximum of a number and that of its negative give its range in one reduction.
        own = [getattr(vote, name) for name in _FLAGS]
        numbers = [subject, -subject, graph, -graph, bool(report.error), *(not torch.is_tensor(x) and x for x in own)]
        ballot = _ballot(current_device(), len(numbers))
        ballot.copy_(torch.tensor(numbers, device="cpu"), non_blocking=True)
        for place, flag in enumerate(own, -len(own)):
            if torch.is_tensor(flag):
                ballot[place].copy_(flag)
        dist.all_reduce(ballot, op=dist.ReduceOp.MAX, group=self.group)
        highest, lowest, highest_graph, lowest_graph, failed, *flags = ballot.tolist()
        vars(vote).update(zip(_FLAGS, map(bool, flags), strict=True), graphs_differ=highest_graph != -lowest_graph)
        return highest == -lowest and not failed


@functools.cache
@torch.inference_mode(False)
def _ballot(device: torch.device, size: int) -> torch.Tensor:
    """NCCL needs a device tensor. It is allocated once, so that a rank that is out of memory can still say so."""
    return torch.empty(size, dtype=torch.int64, device=device)


def _as_our_error(operation: str, error: Exception) -> tuple[type[DeepSpeedExtError], str]:
    if isinstance(error, DeepSpeedExtError):
        return type(error), str(error)
    return OutOfMemoryError if _is_out_of_memory(error) else DeepSpeedExtError, f"{operation} failed with {error!r}"


def _is_out_of_memory(error: Exception) -> bool:
    # For host memory, pinned or not, torch raises a plain RuntimeError.
    says_so = isinstance(error, RuntimeError) and (
        "can't allocate memory" in str(error) or "out of memory" in str(error)
    )
    return says_so or isinstance(error, torch.OutOfMemoryError | MemoryError)


def _common_error(reports: list[_Report]) -> DeepSpeedExtError:
    for report in reports:
        if report.error:
            kind, message = report.error
            ranks = [rank for rank, other in enumerate(reports) if other.error == report.error]
            return kind(message if len(ranks) == len(reports) else f"on {name_ranks(ranks)}: {message}")
    operations, by_rank, _ = zip(*reports, strict=True)
    if len(set(operations)) > 1:
        return RankMismatchError(f"the ranks are in different collective calls: {who_has(operations)}")
    return RankMismatchError(f"the ranks disagree in {operations[0]} about {differences(by_rank)}")
