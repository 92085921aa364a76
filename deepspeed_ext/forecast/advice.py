"""Searches for changes with which a job that does not fit would, from the cheapest to the dearest."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, NamedTuple

from .. import compat
from ..config.block import BLOCK_KEY
from ..errors import DeepSpeedExtError
from .needs import Job, Needs

_SMALLEST_SHARE = 16  # a fraction below this part of the user's would be another job
_MOST_RANKS, _FEWEST_TOKENS = 1024, 512


class Remedy(NamedTuple):
    text: str
    apply: Callable[[Job], Job]


@dataclass(frozen=True)
class Advice:
    changes: list[str]
    needs: Needs


def advise(needs: Needs) -> list[Advice]:
    """Each piece of advice has been checked by a forecast of its own, and has no change that it could do without."""
    shorter: list[str] = []
    while True:
        search = _Search(needs)
        if found := _advise(needs, search) if search.has_room_for_activations() else []:
            return [Advice(shorter + advice.changes, advice.needs) for advice in found]
        # Nothing else makes the activations smaller, so fewer tokens are the very last resort.
        given, batch, length = needs.given, needs.micro_batch, needs.given.sequence_length or 0
        if given.activations is not None or batch * length < 2 * _FEWEST_TOKENS or given.device_memory is None:
            return []
        given = replace(given, micro_batch=batch // 2) if batch > 1 else replace(given, sequence_length=length // 2)
        needs = Needs(needs.forecast.model, needs.job, given)
        shorter = [f"{needs.micro_batch} x {given.sequence_length} tokens in a micro-batch"]
        if needs.fits:
            return [Advice(shorter, needs)]


def _advise(needs: Needs, search: _Search) -> list[Advice]:
    found: list[Advice] = []
    free = [*_smaller_budget(needs), *_higher_stages(needs), *_checkpointing(needs)]
    offloads = [*_offloads(needs)]
    fractions, ranks = [*_smaller_fractions(needs)], [*_more_ranks(needs)]
    # The free changes keep the job and its hardware. Every dearer one may be combined with them.
    ladders = [
        [free[: count + 1] for count in range(len(free))],
        [[*free, change] for change in fractions],
        [[*free, *offloads[: count + 1]] for count in range(len(offloads))],
        [[*free, change] for change in ranks],
    ]
    last_resorts = [[[*free, *offloads, change] for change in changes] for changes in (fractions, ranks)]
    for ladder in chain(ladders, last_resorts):
        advice = None if found and ladder in last_resorts else search.first_that_fits(ladder)
        if advice and not any(set(other.changes) <= set(advice.changes) for other in found):
            found.append(advice)
    return found


class _Search:
    """Remembers the forecasts that it has made."""

    def __init__(self, needs: Needs) -> None:
        self._start = needs
        self._tried: dict[tuple[str, ...], Needs | None] = {}

    def has_room_for_activations(self) -> bool:
        """The jobs that are tried share this measurement, so it comes first, with all that the user's job trains."""
        start = least = self._start
        for change in _checkpointing(start):
            least = Needs(start.forecast.model, change.apply(start.job), start.given, start.measured)
        return start.given.device_memory is None or least.activations < start.given.device_memory

    def first_that_fits(self, ladder: list[list[Remedy]]) -> Advice | None:
        for changes in ladder:
            if self._fitting(changes):
                for change in changes[-2::-1]:
                    without = [other for other in changes if other is not change]
                    changes = without if self._fitting(without) else changes
                needs = self._fitting(changes)
                assert needs
                return Advice([change.text for change in changes], needs)
        return None

    def _fitting(self, changes: list[Remedy]) -> Needs | None:
        if (key := tuple(change.text for change in changes)) not in self._tried:
            start, job = self._start, self._start.job
            for change in changes:
                job = change.apply(job)
            try:
                needs = Needs(start.forecast.model, job, start.given, start.measured)
                self._tried[key] = needs if needs.fits else None
            except DeepSpeedExtError:  # such as a fraction that is too small for the schedule
                self._tried[key] = None
        return self._tried[key]


def _set(text: str, *path: str, to: Any) -> Remedy:
    def updated(section: dict[str, Any], keys: tuple[str, ...]) -> dict[str, Any]:
        return section | {keys[0]: updated(section.get(keys[0]) or {}, keys[1:]) if keys[1:] else to}

    return Remedy(text, lambda job: replace(job, settings=updated(job.settings, ("zero_optimization", *path))))


def _smaller_budget(needs: Needs) -> Iterator[Remedy]:
    if needs.forecast.block.budget:
        if needs.given.device_memory is not None and isinstance(room := needs.largest_budget, int) and room:
            yield _set(f"keep_gathered {room}", BLOCK_KEY, "keep_gathered", to=room)
        yield _set("keep_gathered 0", BLOCK_KEY, "keep_gathered", to=0)


def _higher_stages(needs: Needs) -> Iterator[Remedy]:
    yield from (_set(f"stage {stage}", "stage", to=stage) for stage in (2, 3) if stage > needs.forecast.zero.stage)


def _checkpointing(needs: Needs) -> Iterator[Remedy]:
    is_measured = needs.given.sequence_length and needs.given.activations is None
    if (
        is_measured
        and not needs.job.checkpointing
        and getattr(needs.forecast.model, "supports_gradient_checkpointing", 0)
    ):
        yield Remedy("gradient checkpointing", lambda job: replace(job, checkpointing=True))


def _smaller_fractions(needs: Needs) -> Iterator[Remedy]:
    schedule = needs.forecast.block.schedule
    for key in ("fraction", "share"):
        divisor = 2
        while hasattr(schedule, key) and divisor <= _SMALLEST_SHARE:
            value = getattr(schedule, key) / divisor
            yield _set(f"{key} {value:g}", BLOCK_KEY, "schedule", key, to=value)
            divisor *= 2


def _offloads(needs: Needs) -> Iterator[Remedy]:
    for key in ("offload_optimizer", "offload_param"):
        if not compat.is_offloaded(getattr(needs.forecast.zero, key)):
            # DeepSpeed refuses to offload any other optimizer that a script passes.
            is_passed = key == "offload_optimizer" and not needs.forecast.config.optimizer_name
            yield _set(f"{key} with DeepSpeedCPUAdam" if is_passed else key, key, "device", to="cpu")


def _more_ranks(needs: Needs) -> Iterator[Remedy]:
    ranks, total = needs.job.world_size, needs.job.settings.get("train_batch_size")

    def on(ranks: int) -> Remedy:
        # Each rank keeps its batch, so a total that the config names must grow.
        batch = {"train_batch_size": total * ranks // needs.job.world_size} if isinstance(total, int) else {}
        text = " with ".join([f"{ranks} devices", *(f"{key} {size}" for key, size in batch.items())])
        return Remedy(text, lambda job: replace(job, settings=job.settings | batch, world_size=ranks))

    while (ranks := 2 * ranks) <= _MOST_RANKS:
        yield on(ranks)
