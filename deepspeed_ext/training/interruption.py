"""A collective call from a rank that an exception has thrown out of a forward or a backward, as a handler's save is."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from ..distributed.meeting import Meeting
from ..errors import RankMismatchError
from ..runtime.backend import Sent
from .job import TrainingJob

PATIENCE_SECONDS = 45


@contextmanager
def in_step_with_other_ranks(job: TrainingJob, operation: str) -> Iterator[None]:
    """Goes around the call, on every rank. It raises if the call's first collective could meet one of a pass."""
    meeting, interrupted = Meeting(job.backend.group, operation), job.passes.interrupted
    with meeting.attending([interrupted, *job.backend.sent]):
        if interrupted:
            _catch_up(job, operation, meeting)
        yield


def _catch_up(job: TrainingJob, operation: str, meeting: Meeting) -> None:
    notes, problem = meeting.wait_for_notes(PATIENCE_SECONDS), f"{operation} was called from an interrupted pass"
    if absent := [rank for rank, note in notes.items() if note is None]:
        raise RankMismatchError(
            f"{problem}, and rank {absent[0]} did not call it within {PATIENCE_SECONDS} s. It is probably still inside "
            "that forward or backward, waiting for this rank. Earlier checkpoints are unharmed"
        )
    # A rank that has finished the pass has met every collective of the others.
    if all(interrupted for interrupted, *_ in notes.values()):
        everyone = [Sent(*sent) for _, *sent in notes.values()] or [job.backend.sent]
        furthest = max(everyone, key=lambda sent: (sent.collectives, sent.last is not None))
        if any(sent.collectives < furthest.collectives - (furthest.last is not None) for sent in everyone):
            raise RankMismatchError(
                f"{problem}, and the ranks stopped too far apart to communicate again. Earlier checkpoints are unharmed"
            )
        job.backend.catch_up(furthest)
    job.passes.end()
