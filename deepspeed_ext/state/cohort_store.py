"""The owner of all cohorts: those that train, and those kept or parked for a later thaw."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from enum import Enum, auto
from typing import Literal

import torch

from ..config.block import OnFreeze
from ..selection import NO_ROWS, Rows, RowsByName
from .cohort import Cohort, Piece, RowsByShard, lay_out
from .memory import StateMemory
from .optimizer_traits import can_merge_state
from .rates import Rates
from .shard import Shard

Fate = OnFreeze | Literal["rest"]
"""What happens to frozen state. Under "rest" it is kept at first, and parked if it is not wanted back soon."""

# A GAN's generator commonly rests for five steps of its critic, and its state should not move in each round.
FEW_STEPS = 5


class Status(Enum):
    ACTIVE = auto()
    KEPT = auto()
    """Frozen, with its state left in place."""
    PARKED = auto()
    """Frozen, with its state in pageable host memory."""


class CohortStore:
    """Creates, splits, merges, moves and frees cohorts. Given the same calls, every rank ends with the same ones.

    That holds even if an allocation fails on some ranks: a cohort is replaced by its copies only after ``confirm``,
    which raises unless they were made on every rank.
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        memory: StateMemory,
        master_dtype: torch.dtype,
        size_limit: int,
        rates: Rates,
        confirm: Callable[[], None],
    ) -> None:
        """A new cohort is closed once its shards reach ``size_limit`` elements; 0 gives each tensor its own."""
        self.optimizer = optimizer
        self.memory = memory
        self.master_dtype = master_dtype
        self.size_limit = size_limit
        self.rates = rates
        self.confirm = confirm
        self.cohorts: dict[Cohort, Status] = {}

    @property
    def active(self) -> list[Cohort]:
        return [cohort for cohort, status in self.cohorts.items() if status is Status.ACTIVE]

    def active_rows(self) -> RowsByName:
        return _rows_of(self.active)

    def frozen_rows(self) -> RowsByName:
        """What is frozen and still has state."""
        return _rows_of(cohort for cohort, status in self.cohorts.items() if status is not Status.ACTIVE)

    def parked_rows(self) -> RowsByName:
        return _rows_of(cohort for cohort, status in self.cohorts.items() if status is Status.PARKED)

    def pieces_of(self, shard: Shard) -> Iterator[tuple[Cohort, Piece]]:
        return ((cohort, cohort.pieces[shard]) for cohort in self.cohorts if shard in cohort.pieces)

    def join(self, rows: RowsByShard, groups: Mapping[str, int], late: bool) -> None:
        """Give fresh state to rows that have none. ``late`` says that step 0 is over, so that they warm up."""
        for part in self.rates.split(rows):
            for group, members in self._in_batches(part, groups):
                cohort = self.add(members, group, Status.ACTIVE)
                cohort.warming_up = self.rates.warms_up(late)
                cohort.read_weights()

    def leave(self, rows: RowsByShard, on_freeze: Fate) -> None:
        """The weights already hold the rounded masters, so they are not touched."""
        for cohort in self._isolate(rows, discard=on_freeze == "drop"):
            if on_freeze == "offload":
                self._move(cohort, Status.PARKED)
            else:
                self.cohorts[cohort] = Status.KEPT
            cohort.rested = 0 if on_freeze == "rest" else None

    def count_rest(self) -> list[Cohort]:
        """A step has passed. Returns the cohorts that have now rested for long enough to be parked."""
        due = []
        for cohort in self.cohorts:
            if cohort.rested is not None:
                cohort.rested += 1
                if cohort.rested > FEW_STEPS:
                    cohort.rested = None
                    due.append(cohort)
        return due

    def park(self, cohorts: Iterable[Cohort]) -> None:
        for cohort in cohorts:
            self._move(cohort, Status.PARKED)

    def resume(self, rows: RowsByShard, late: bool) -> None:
        """State that was frozen before its first step is still fresh. ``late`` is as for ``join``."""
        cohorts = self._isolate(rows)
        for cohort in cohorts:
            if self.cohorts[cohort] is Status.PARKED:
                self._move(cohort, Status.ACTIVE)
            self.cohorts[cohort], cohort.rested = Status.ACTIVE, None
            if not cohort.steps:
                cohort.warming_up = self.rates.warms_up(late)
        for cohort in cohorts:  # last, since it can fail and is not confirmed here
            for piece in cohort.pieces.values():
                cohort.follow_weights(piece)

    def reset(self, rows: RowsByShard, late: bool) -> None:
        """Forget moments and step counts, and keep the masters. ``late`` is as for ``join``."""
        for cohort in self._isolate(rows):
            cohort.forget_state()
            cohort.warming_up = self.rates.warms_up(late)

    def warm_up_unstepped(self, late: bool) -> None:
        """A load has moved the run to another step, and left the state that has not been stepped yet."""
        for cohort in self.cohorts:
            if not cohort.steps:
                cohort.warming_up = self.rates.warms_up(late)

    def split_by_rate(self) -> None:
        """For cohorts that were made under another ``lr_scale``, or before a change to the model."""
        for cohort, status in list(self.cohorts.items()):
            if len(parts := self.rates.split(cohort.rows)) > 1:
                with self._replacing([cohort]):
                    for rows in parts:
                        self.add(rows, cohort.group, status).copy_from(cohort)

    def regroup(self, groups: Mapping[Shard, int]) -> None:
        """Move these tensors to other param groups, with all their state."""
        by_group: dict[int, dict[Shard, Rows]] = defaultdict(dict)
        for shard, group in groups.items():
            by_group[group][shard] = shard.info.all_rows
        isolated = {group: self._isolate(rows) for group, rows in by_group.items()}
        for group, cohorts in isolated.items():
            for cohort in cohorts:
                cohort.group = group

    def merge_fragments(self) -> None:
        """Unite cohorts that have rows of the same tensor and have come to the same step count.

        Every change of rows splits cohorts, and kept ones stay, so there would be one for each row in the end.
        """
        if not can_merge_state(self.optimizer):
            return
        for batch in self._mergeable():
            rows: dict[Shard, Rows] = {}
            for cohort in batch:
                rows |= {shard: own | rows.get(shard, NO_ROWS) for shard, own in cohort.rows.items()}
            with self._replacing(batch):
                merged = self.add(rows, batch[0].group, self.cohorts[batch[0]])
                for cohort in batch:
                    merged.absorb(cohort)

    def follow_edits(self, only: Container[Shard] | None = None) -> None:
        """Bring the active masters, or those of some shards, up to date with weights that were edited by hand."""
        pieces = [(c, p) for c in self.active for p in c.pieces.values() if only is None or p.shard in only]
        shards = list(dict.fromkeys(piece.shard for _, piece in pieces))
        edited = shards[0].edited_among(shards) | set(filter(self._deepspeed_would_alias, shards)) if shards else set()
        for cohort, piece in pieces:
            if piece.shard in edited:
                cohort.follow_weights(piece)
        for seen in edited:
            seen.mark_seen()

    def add(self, rows: RowsByShard, group: int, status: Status) -> Cohort:
        """A cohort with no state and an unfilled master."""
        pieces, numel = lay_out(rows)
        cohort = Cohort(self.optimizer, group, pieces, self._allocate(numel, status))
        self.cohorts[cohort] = status
        return cohort

    def _in_batches(self, rows: RowsByShard, groups: Mapping[str, int]) -> list[tuple[int, RowsByShard]]:
        """The members of each new cohort, with their param group."""
        batches: dict[int, list[dict[Shard, Rows]]] = defaultdict(list)
        room: dict[int, int] = defaultdict(int)
        for shard, picked in rows.items():
            group = groups[shard.name]
            if room[group] <= 0:
                batches[group].append({})
                room[group] = self.size_limit
            batches[group][-1][shard] = picked
            room[group] -= _size({shard: picked})
        return [(group, members) for group, batch in batches.items() for members in batch]

    def _mergeable(self) -> Iterable[list[Cohort]]:
        """Batches of cohorts that share a tensor, a rate, a status and a step count, within the size limit."""
        keys: dict[Cohort, list[Hashable]] = {}
        for cohort, status in self.cohorts.items():
            kind = (cohort.group, self.rates.scale(cohort), cohort.warming_up, status, cohort.steps, cohort.rested)
            keys[cohort] = [(kind, shard) for shard in cohort.pieces]
        owners = Counter(key for own in keys.values() for key in own)
        batches: dict[Cohort, list[Cohort]] = {}  # each by its first member, like the next two
        room: dict[Cohort, int] = {}
        latest: dict[Hashable, Cohort] = {}
        for cohort, own in keys.items():
            # Sizing walks a cohort's rows, so one that has nothing to merge with is not sized.
            if shared := [key for key in own if owners[key] > 1]:
                size = _size(cohort.rows)
                first = next((latest[key] for key in shared if key in latest and room[latest[key]] >= size), cohort)
                batches.setdefault(first, []).append(cohort)
                room[first] = room.get(first, self.size_limit) - size
                latest.update(dict.fromkeys(shared, first))
        return [batch for batch in batches.values() if len(batch) > 1]

    def _deepspeed_would_alias(self, shard: Shard) -> bool:
        # In plain DeepSpeed such a master is the weight itself, so even an untraceable write through `.data` counts.
        return shard.weights.dtype == self.master_dtype and shard.weights.device == self.memory.device

    def _isolate(self, rows: RowsByShard, discard: bool = False) -> list[Cohort]:
        """Split cohorts until each lies inside or outside ``rows``, and return, or discard, those inside."""
        found = []
        for cohort, status in list(self.cohorts.items()) if rows else ():
            own = cohort.rows
            inside = {shard: both for shard, had in own.items() if (both := had & rows.get(shard, NO_ROWS))}
            if not inside:
                continue
            if inside == own:
                if discard:
                    self._remove(cohort)
                else:
                    found.append(cohort)
                continue
            outside = {shard: rest for shard, had in own.items() if (rest := had - inside.get(shard, NO_ROWS))}
            # Copies, since a surviving view would keep the whole old buffer alive.
            with self._replacing([cohort]):
                self.add(outside, cohort.group, status).copy_from(cohort)
                if not discard:
                    found.append(self.add(inside, cohort.group, status))
                    found[-1].copy_from(cohort)
        return found

    @contextmanager
    def _replacing(self, old: list[Cohort]) -> Iterator[None]:
        """The cohorts that the block adds take the place of ``old``, on every rank or on none."""
        count = len(self.cohorts)
        try:
            yield
            self.confirm()
        except BaseException:
            for cohort in list(self.cohorts)[count:]:
                self._remove(cohort)
            raise
        for cohort in old:
            self._remove(cohort)

    def _allocate(self, numel: int, status: Status) -> torch.Tensor:
        if status is Status.PARKED:
            return torch.empty(numel, dtype=self.master_dtype, device="cpu")
        return self.memory.empty(numel, self.master_dtype)

    def _move(self, cohort: Cohort, status: Status) -> None:
        old = cohort.allocation
        master = self._allocate(old.numel(), status)
        try:
            master.copy_(cohort.master)
            state = cohort.copy_state_to(master.device)
            self.confirm()
        except BaseException:
            if status is not Status.PARKED:
                self.memory.release(master)
            raise
        cohort.move_into(master, state)
        if self.cohorts[cohort] is not Status.PARKED:
            self.memory.release(old)
        self.cohorts[cohort] = status

    def _remove(self, cohort: Cohort) -> None:
        cohort.forget_state()
        if self.cohorts.pop(cohort) is not Status.PARKED:
            self.memory.release(cohort.allocation)


def _rows_of(cohorts: Iterable[Cohort]) -> RowsByName:
    intervals: dict[str, list[tuple[int, int]]] = defaultdict(list)
    for cohort in cohorts:
        for shard, piece in cohort.pieces.items():
            intervals[shard.name] += piece.rows.intervals()
    return {name: Rows.of(spans) for name, spans in intervals.items()}


def _size(rows: RowsByShard) -> int:
    """About a rank's elements, and the same number on every rank."""
    return sum(shard.size * len(picked) // len(shard.info.all_rows) for shard, picked in rows.items())
