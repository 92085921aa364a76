"""The owner of all cohorts: those that train, and those kept or parked for a later thaw."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from enum import Enum, auto
from typing import Literal, NamedTuple

import numpy as np
import torch

from ..config.block import OnFreeze
from ..distributed.exchange import assign_owners
from ..selection import Part, Selected, TensorInfo, intersect, subtract, union
from .checksums import Comparison
from .cohort import Cohort, PartsByShard, Piece, WholeCohort, lay_out
from .memory import StateMemory, StateOptions
from .nested import map_arrays
from .placement import Placement
from .rates import Rates
from .shard import Shard, edits_of, mark_seen
from .update_rule import UpdateRule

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


class NewCohort(NamedTuple):
    """A cohort that comes from elsewhere, such as a checkpoint."""

    parts: Selected
    group: int
    status: Status
    steps: int
    fill: Callable[[Cohort], None]
    """Writes the master and the optimizer's state, once the cohort is allocated."""
    warming_up: bool = False
    rested: int | None = None
    owner: int | None = None
    """The rank that has the state, if its param group gives each tensor to one."""


class CohortStore:
    """Creates, splits, merges, moves and frees cohorts. Given the same calls, every rank ends with the same ones.

    That holds even if an allocation fails on some ranks: a cohort is replaced by its copies only after ``confirm``,
    which raises unless they were made on every rank.
    """

    def __init__(
        self, rule: UpdateRule, memory: StateMemory, options: StateOptions, rates: Rates, confirm: Callable[[], None]
    ) -> None:
        self.rule, self.memory, self.rates, self.confirm = rule, memory, rates, confirm
        self.master_dtype = options.master_dtype
        self.size_limit = options.cohort_size
        """A new divisible cohort is closed once its shards reach this many elements."""
        self.cohorts: dict[Cohort, Status] = {}

    @property
    def active(self) -> list[Cohort]:
        return [cohort for cohort, status in self.cohorts.items() if status is Status.ACTIVE]

    def active_parts(self) -> Selected:
        return _parts_of(self.active)

    def frozen_parts(self) -> Selected:
        """What is frozen and still has state."""
        return _parts_of(cohort for cohort, status in self.cohorts.items() if status is not Status.ACTIVE)

    def parked_parts(self) -> Selected:
        return _parts_of(cohort for cohort, status in self.cohorts.items() if status is Status.PARKED)

    def pieces_of(self, shard: Shard) -> Iterator[tuple[Cohort, Piece]]:
        return ((cohort, cohort.pieces[shard]) for cohort in self.cohorts if shard in cohort.pieces)

    def in_the_way(self, selected: Selected) -> Selected:
        """For each tensor whose state cannot be divided to fit its selected part, one piece of that state.

        The piece goes along another dimension, or the optimizer treats it as one parameter.
        """
        return {
            shard.info: piece.part
            for cohort in self.cohorts
            for shard, piece in cohort.pieces.items()
            if (part := selected.get(shard.info))
            and (piece.part.crosses(part) if cohort.is_divisible else piece.part != part)
        }

    def join(self, parts: PartsByShard, groups: Mapping[TensorInfo, int], late: bool) -> None:
        """Give fresh state to parts that have none. ``late`` says that step 0 is over, so that they warm up."""
        self.rule.check_undivided(self.rates, {shard.info: groups[shard.info] for shard in parts})
        owned = {s: part for s, part in parts.items() if self.rule.placement_in(groups[s.info]) is Placement.OWNER}
        owners = self._choose_owners(owned) if owned else {}
        for same_rate in self.rates.split(parts):
            for group, members in self._in_batches(same_rate, groups):
                cohort = self.add(members, group, Status.ACTIVE, owners.get(next(iter(members))))
                cohort.warming_up = self.rates.warms_up(late)
                cohort.read_weights()

    def leave(self, parts: PartsByShard, on_freeze: Fate) -> None:
        """The weights already hold the rounded masters, so they are not touched."""
        for cohort in self._isolate(parts, discard=on_freeze == "drop"):
            if on_freeze == "offload":
                self._move(cohort, Status.PARKED)
            else:
                self.cohorts[cohort] = Status.KEPT
            cohort.rested = 0 if on_freeze == "rest" else None

    def restore(self, new: NewCohort, parts: PartsByShard) -> None:
        cohort = self.add(parts, new.group, new.status, new.owner)
        cohort.steps, cohort.warming_up, cohort.rested = new.steps, new.warming_up, new.rested
        new.fill(cohort)

    def count_step(self) -> None:
        for cohort in self.active:
            cohort.steps += 1
            cohort.warming_up &= cohort.steps < self.rates.warmup_steps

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

    def resume(self, parts: PartsByShard, late: bool) -> None:
        """State that was frozen before its first step is still fresh. ``late`` is as for ``join``."""
        cohorts = self._isolate(parts)
        for cohort in cohorts:
            if self.cohorts[cohort] is Status.PARKED:
                self._move(cohort, Status.ACTIVE)
            self.cohorts[cohort], cohort.rested = Status.ACTIVE, None
            if not cohort.steps:
                cohort.warming_up = self.rates.warms_up(late)
        for cohort in cohorts:  # last, since it can fail and is not confirmed here
            for piece in cohort.pieces.values():
                cohort.follow_weights(piece)

    def reset(self, parts: PartsByShard, late: bool) -> None:
        """Forget moments and step counts, and keep the masters. ``late`` is as for ``join``."""
        for cohort in self._isolate(parts):
            cohort.forget_state()
            cohort.warming_up = self.rates.warms_up(late)

    def warm_up_unstepped(self, late: bool) -> None:
        """A load has moved the run to another step, and left the state that has not been stepped yet."""
        for cohort in self.cohorts:
            if not cohort.steps:
                cohort.warming_up = self.rates.warms_up(late)

    def split_by_rate(self) -> None:
        """Splits the cohorts whose elements have different rates now, after a load or a change to the model."""
        for cohort, status in list(self.cohorts.items()):
            if len(by_rate := self.rates.split(cohort.parts)) > 1:
                with self._replacing([cohort]):
                    for parts in by_rate:
                        self.add(parts, cohort.group, status).take_over(cohort)

    def regroup(self, groups: Mapping[Shard, int], late: bool) -> None:
        """Move these tensors to other param groups, with all their state, unless the new group has another kind."""
        by_group: dict[int, dict[Shard, Part]] = defaultdict(dict)
        for shard, group in groups.items():
            by_group[group][shard] = shard.info.whole
        moves = {cohort: group for group, parts in by_group.items() for cohort in self._isolate(parts)}
        placement = self.rule.placement_in
        if unfit := [cohort for cohort, group in moves.items() if placement(group) is not placement(cohort.group)]:
            active = union(cohort.parts for cohort in unfit if self.cohorts[cohort] is Status.ACTIVE)
            with self._replacing(unfit):
                self.join(active, {shard.info: group for shard, group in groups.items()}, late)
        for cohort, group in moves.items():
            cohort.group = group

    def merge_fragments(self) -> None:
        """Unite cohorts that have parts of the same tensor and have come to the same step count.

        Every change of the trainable parts splits cohorts, and kept ones stay, so there would be very many in the end.
        """
        if not self.rule.can_merge:
            return
        for batch in self._mergeable():
            with self._replacing(batch):
                merged = self.add(union(cohort.parts for cohort in batch), batch[0].group, self.cohorts[batch[0]])
                for cohort in batch:
                    merged.take_over(cohort)

    def find_edits(self, only: Container[Shard] | None = None) -> Comparison[Shard]:
        """Begins to look for weights that were edited by hand, among all that train or among some shards."""
        return edits_of({shard for cohort in self.active for shard in cohort.pieces if only is None or shard in only})

    def follow_edits(self, only: Container[Shard] | None = None, found: Comparison[Shard] | None = None) -> None:
        """Brings the active masters up to date with such weights. ``found`` is from an earlier ``find_edits``."""
        edited, followed = (found or self.find_edits(only)).changed(), set()
        for cohort in self.active:
            for shard, piece in cohort.pieces.items():
                if shard in edited or ((only is None or shard in only) and self._deepspeed_would_alias(shard)):
                    cohort.follow_weights(piece)
                    followed.add(shard)
        mark_seen(followed)

    def add(self, parts: PartsByShard, group: int, status: Status, owner: int | None = None) -> Cohort:
        """A cohort with no state and an unfilled master."""
        pieces, numel = lay_out(parts)
        arguments = self.rule, group, pieces, self._allocate(numel, status)
        cohort = WholeCohort(*arguments, owner) if self.rule.placement_in(group).is_whole else Cohort(*arguments)
        self.cohorts[cohort] = status
        return cohort

    def _choose_owners(self, parts: PartsByShard) -> dict[Shard, int]:
        """Evens out the work of a step, and then the state that is kept for later. No state changes its owner."""
        active, kept = np.zeros((2, next(iter(parts)).partition.world_size), dtype=np.int64)
        for cohort, status in self.cohorts.items():
            if isinstance(cohort, WholeCohort):
                (active if status is Status.ACTIVE else kept)[cohort.owner] += cohort.part.numel
        return dict(zip(parts, assign_owners([part.numel for part in parts.values()], active, kept), strict=True))

    def _in_batches(self, parts: PartsByShard, groups: Mapping[TensorInfo, int]) -> list[tuple[int, PartsByShard]]:
        """The members of each new cohort, with their param group."""
        batches: dict[int, list[dict[Shard, Part]]] = defaultdict(list)
        room: dict[int, int] = defaultdict(int)
        for shard, part in parts.items():
            group = groups[shard.info]
            if room[group] <= 0:
                batches[group].append({})
                room[group] = self.size_limit if self.rule.placement_in(group) is Placement.ELEMENTS else 0
            batches[group][-1][shard] = part
            room[group] -= _size({shard: part})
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
            # Sizing walks a cohort's parts, so one that has nothing to merge with is not sized.
            if shared := [key for key in own if owners[key] > 1]:
                size = _size(cohort.parts)
                first = next((latest[key] for key in shared if key in latest and room[latest[key]] >= size), cohort)
                batches.setdefault(first, []).append(cohort)
                room[first] = room.get(first, self.size_limit) - size
                latest.update(dict.fromkeys(shared, first))
        return [batch for batch in batches.values() if len(batch) > 1]

    def _deepspeed_would_alias(self, shard: Shard) -> bool:
        # In plain DeepSpeed such a master is the weight itself, so even an untraceable write through `.data` counts.
        return shard.weights.dtype == self.master_dtype and shard.weights.device == self.memory.device

    def _isolate(self, parts: PartsByShard, discard: bool = False) -> list[Cohort]:
        """Split cohorts until each lies inside or outside ``parts``, and return, or discard, those inside."""
        found = []
        for cohort, status in list(self.cohorts.items()) if parts else ():
            own = cohort.parts
            inside = intersect(own, parts)
            if not inside:
                continue
            if inside == own:
                if discard:
                    self._remove(cohort)
                else:
                    found.append(cohort)
                continue
            # Copies, since a surviving view would keep the whole old buffer alive.
            with self._replacing([cohort]):
                self.add(subtract(own, inside), cohort.group, status).take_over(cohort)
                if not discard:
                    found.append(self.add(inside, cohort.group, status))
                    found[-1].take_over(cohort)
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
            state = map_arrays(cohort.state.entries, lambda array: array.to(master.device))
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


def _parts_of(cohorts: Iterable[Cohort]) -> Selected:
    return union({shard.info: piece.part for shard, piece in cohort.pieces.items()} for cohort in cohorts)


def _size(parts: PartsByShard) -> int:
    """About a rank's elements, and the same number on every rank."""
    return sum(shard.size * part.numel // shard.info.numel for shard, part in parts.items())
