"""Agreement across ranks, so that a call succeeds on all of them or raises the same error on all."""

from __future__ import annotations

import functools
import hashlib
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar, cast

import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator

from ..errors import DeepSpeedExtError, OutOfMemoryError, RankMismatchError, name_some
from .collectives import Group, gather_objects, is_alone

T = TypeVar("T")

ToCompare = Mapping[str, str]
"""What must be the same on every rank. Each key, such as a parameter's name, maps to what is to happen to it."""


_MAY_DIFFER = "the graph of the loss"
_FAILED = 2  # in a vote, above yes and no


class _Report(NamedTuple):
    operation: str
    to_compare: ToCompare
    error: tuple[type[DeepSpeedExtError], str] | None


def agree(
    group: Group,
    operation: str,
    prepare: Callable[[], T],
    to_compare: Callable[[T], ToCompare] = lambda _: {},
) -> T:
    """Run ``prepare``, which must not communicate, and return its result if it worked and matches on every rank.

    The usual cost is one all-reduce of three integers. Every operation sends the same shape, so ranks that are in
    different operations find that out and do not hang.
    """
    return agree_and_ask(group, operation, prepare, to_compare, bool)[0]


def agree_and_ask(
    group: Group,
    operation: str,
    prepare: Callable[[], T],
    to_compare: Callable[[T], ToCompare],
    question: Callable[[], bool],
) -> tuple[T, bool]:
    """``agree``, whose all-reduce also finds out whether the answer to a local question is yes on any rank."""
    both, report, cause = _attempt(operation, lambda: (prepare(), question()), lambda both: to_compare(both[0]))
    alike, anywhere = _vote(group, report, yes=report.error is None and both[1])
    if alike:
        return both[0], anywhere
    raise _common_error(gather_objects(group, report)) from cause


def all_equal(group: Group, operation: str, prepare: Callable[[], tuple[ToCompare, str]]) -> bool:
    """``agree`` on the first of ``prepare``'s results. Returns whether the ranks have the same second one too."""
    _, report, cause = _attempt(operation, prepare, lambda both: {**both[0], _MAY_DIFFER: both[1]})
    if _vote(group, report)[0]:
        return True
    reports = gather_objects(group, report._replace(to_compare={**report.to_compare, _MAY_DIFFER: "any"}))
    if any(other.error or other != reports[0] for other in reports):
        raise _common_error(reports) from cause
    return False


def agree_keeping_error_type(
    group: Group, operation: str, prepare: Callable[[], T], to_compare: Callable[[T], ToCompare]
) -> T:
    """``agree``, except that another library's error is raised as it is if every rank has that same error."""
    try:
        return agree(group, operation, prepare, to_compare)
    except DeepSpeedExtError as error:
        cause = error.__cause__
        if cause is None or str(error) != f"{operation} failed with {cause!r}":
            raise
    raise cause


def digest(value: object) -> str:
    """A short hash, to compare something that is too long to show in a message."""
    return hashlib.blake2b(repr(value).encode(errors="replace"), digest_size=7).hexdigest()


def _attempt(
    operation: str, prepare: Callable[[], T], to_compare: Callable[[T], ToCompare]
) -> tuple[T, _Report, Exception | None]:
    try:
        result = prepare()
        return result, _Report(operation, to_compare(result), None), None
    except DeepSpeedExtError as error:
        return cast("T", None), _Report(operation, {}, (type(error), str(error))), error
    except Exception as error:
        kind = OutOfMemoryError if _is_out_of_memory(error) else DeepSpeedExtError
        return cast("T", None), _Report(operation, {}, (kind, f"{operation} failed with {error!r}")), error


def _is_out_of_memory(error: Exception) -> bool:
    # For host memory, pinned or not, torch raises a plain RuntimeError.
    says_so = isinstance(error, RuntimeError) and (
        "can't allocate memory" in str(error) or "out of memory" in str(error)
    )
    return says_so or isinstance(error, torch.OutOfMemoryError | MemoryError)


def _vote(group: Group, report: _Report, yes: bool = False) -> tuple[bool, bool]:
    """Whether all ranks have the same report and no error, and whether any says yes."""
    if is_alone(group):
        return report.error is None, yes
    number = int(digest((report.operation, sorted(report.to_compare.items()))), 16)
    # The maximum of a number and of its negative give its range in one reduction.
    votes = _ballot(get_accelerator().current_device_name())
    votes.copy_(torch.tensor([number, -number, _FAILED if report.error else yes], device="cpu"))
    dist.all_reduce(votes, op=dist.ReduceOp.MAX, group=group)
    highest, lowest, outcome = votes.tolist()
    return highest == -lowest and outcome != _FAILED, bool(outcome)


@functools.cache
@torch.inference_mode(False)
def _ballot(device: str) -> torch.Tensor:
    """NCCL needs a device tensor. It is allocated once, so that a rank that is out of memory can still say so."""
    return torch.empty(3, dtype=torch.int64, device=device)


def _common_error(reports: list[_Report]) -> DeepSpeedExtError:
    for report in reports:
        if report.error:
            kind, message = report.error
            ranks = [rank for rank, other in enumerate(reports) if other.error == report.error]
            return kind(message if len(ranks) == len(reports) else f"on {name_ranks(ranks)}: {message}")
    operations = [report.operation for report in reports]
    if len(set(operations)) > 1:
        return RankMismatchError(f"the ranks are in different collective calls: {_by_rank(operations)}")
    subjects: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for subject in dict.fromkeys(subject for report in reports for subject in report.to_compare):
        values = tuple(report.to_compare.get(subject, "nothing") for report in reports)
        if len(set(values)) > 1:
            subjects[values].append(subject)
    differences = [f"{name_some(names)} ({_by_rank(list(values))})" for values, names in subjects.items()]
    return RankMismatchError(f"the ranks disagree in {operations[0]} about {name_some(differences, limit=4)}")


def _by_rank(values: list[str]) -> str:
    ranks: dict[str, list[int]] = defaultdict(list)
    for rank, value in enumerate(values):
        ranks[value].append(rank)
    return "; ".join(f"{name_ranks(those)}: {value}" for value, those in list(ranks.items())[:4])


def name_ranks(ranks: list[int]) -> str:
    return ("rank " if len(ranks) == 1 else "ranks ") + name_some(map(str, ranks))
