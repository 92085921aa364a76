"""Fits each saved cohort to the place where this engine keeps its state, which need not be where it was saved.

Flat shards are read by element at any world size. Whole state goes to its new owner. Between the two forms, state is
converted if it is laid out by element. See Note [Placement].
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from ...distributed.exchange import assign_owners
from ...distributed.shard_math import Partition
from ...selection import Part
from ...state.cohort import seen_shape
from ...state.nested import arrays_in
from ...state.placement import Placement
from ...state.shard import Shard
from ...state.update_rule import UpdateRule
from ..format.schema import CohortRecord, moment_field
from ..storage.reader import SavedState, Source
from .arrays import Packed
from .optimizer_state import OptimizerFit
from .step_trial import Sample, StepTrial, WholeSample


@dataclass
class Incoming:
    """One of the engine's cohorts after the load. The masters are always read from the checkpoint's arrays."""

    record: CohortRecord
    number: int
    """The saved cohort that it comes from."""
    placement: Placement
    owner: int | None = None
    state: SavedState = field(default_factory=lambda: SavedState({}, {}))
    """This rank's state. The moments are to be read from the arrays, unless they are in ``cut``."""
    cut: dict[str, torch.Tensor] = field(default_factory=dict)
    """The moments that have been cut from whole state."""

    @property
    def only(self) -> tuple[str, Part]:
        return next(iter(self.record.rows.items()))


class IncomingState:
    """Owns the cohorts of one load. Names are the source's, and ``shards`` maps them to the model's shards."""

    def __init__(
        self, source: Source, shards: Mapping[str, Shard], rule: UpdateRule, fit: OptimizerFit, same_shards: bool
    ) -> None:
        """``same_shards`` is true if each rank saved the elements that it has now."""
        self._source, self._shards, self._fit, self._same_shards = source, shards, fit, same_shards
        self._partition: Partition = next(iter(shards.values())).partition
        self.cohorts = list(self._divided(rule))
        self.fresh: list[str] = []
        """The tensors whose saved state could not be converted."""
        # Rows that had step counts of their own cannot become one parameter. The engine gives them fresh state.
        pieces = Counter(cohort.only[0] for cohort in self.cohorts if cohort.placement is not Placement.ELEMENTS)
        self.fresh += [name for name, count in pieces.items() if count > 1]
        self.cohorts = [cohort for cohort in self.cohorts if pieces[cohort.only[0]] <= 1]
        self._choose_owners()
        for cohort in self.cohorts:
            if cohort.record.owner is not None:
                self._read_whole(cohort)
            elif not cohort.placement.is_whole:
                cohort.state = self._flat_state(cohort)

    def problem(self, trial: StepTrial) -> str | None:
        """Converts flat state where that is needed, and returns why the optimizer cannot step with the result.

        Call it on every rank, in case the optimizer communicates.
        """
        flat, whole = [], []
        for cohort in self.cohorts:
            group, rows = cohort.record.group, cohort.record.rows
            if not cohort.placement.is_whole:
                size = sum(self._shards[name].table(part).numel for name, part in rows.items())
                flat.append(Sample(group, size, cohort.state))
                continue
            name, part = cohort.only
            sample = WholeSample(group, self._shards[name].info, part, cohort.state.other)
            if cohort.record.owner is None:
                self._convert(cohort, trial.fresh_shapes(sample))
            elif self._holds(cohort):
                whole.append(sample)
        return (trial.problem(flat, {sample.group for sample in flat}) if flat else None) or trial.problem_with_whole(
            whole
        )

    def _divided(self, rule: UpdateRule) -> Iterator[Incoming]:
        for number, record in enumerate(self._source.manifest.cohorts):
            placement = rule.placement_in(self._fit.options_of(record.group))
            together = placement is Placement.ELEMENTS
            for rows in [record.rows] if together else [{name: part} for name, part in record.rows.items()]:
                yield Incoming(record.model_copy(update={"rows": rows}), number, placement)

    def _choose_owners(self) -> None:
        """On the same ranks an owner stays. Otherwise the active cohorts are evened out, and so are the others."""
        owned = [cohort for cohort in self.cohorts if cohort.placement is Placement.OWNER]
        for is_active in (True, False):
            loads, waiting = np.zeros(self._partition.world_size, dtype=np.int64), []
            for cohort in (own for own in owned if (own.record.status == "active") == is_active):
                if self._same_shards and cohort.record.owner is not None:
                    cohort.owner = cohort.record.owner
                    loads[cohort.owner] += cohort.only[1].numel
                else:
                    waiting.append(cohort)
            for cohort, owner in zip(waiting, assign_owners([c.only[1].numel for c in waiting], loads), strict=True):
                cohort.owner = owner

    def _holds(self, cohort: Incoming) -> bool:
        return cohort.owner in (None, self._partition.rank)

    def _flat_state(self, cohort: Incoming) -> SavedState:
        """Takes the state from the ranks that saved this rank's elements. Other ranks may have had none."""
        source, members = self._source, cohort.record.rows
        ranks = {s.rank for name, part in members.items() for s in source.stretches(name, part, self._shards[name])}
        states = [source.cohort_state(rank, cohort.number) for rank in sorted(ranks)]
        if not states:
            return SavedState({}, {})
        return self._fit.with_objects(states[0] if self._same_shards else self._fit.merge(states, members))

    def _read_whole(self, cohort: Incoming) -> None:
        source, rank, (name, part) = self._source, self._partition.rank, cohort.only
        own = self._shards[name].stretch_of(part)
        if not (self._holds(cohort) if cohort.placement.is_whole else own.stop > own.start):
            return
        assert cohort.record.owner is not None
        saver = rank if self._same_shards and source.has_state(rank, cohort.number) else cohort.record.owner
        cohort.state = self._fit.with_objects(source.cohort_state(saver, cohort.number))
        if cohort.placement.is_whole:
            return
        entries, shape = cohort.state.other, seen_shape(part)
        # A scalar's moments look like its step count, which is the one scalar that optimizers agree on.
        moments = {k: v for k, v in entries.items() if torch.is_tensor(v) and v.shape == shape and k != "step"}
        other = {key: value for key, value in entries.items() if key not in moments}
        if arrays_in(other):
            raise self._fit.refuse(f"of {name} is not laid out by element, so it does not fit in flat shards")
        cohort.cut = {key: value.reshape(-1)[own].clone() for key, value in moments.items()}
        cohort.state = SavedState({key: value.dtype for key, value in moments.items()}, other)

    def _convert(self, cohort: Incoming, shapes: Mapping[str, torch.Size | None] | None) -> None:
        """``shapes`` are those of the optimizer's own state for the whole tensor. Every rank decides alike."""
        source, (name, part) = self._source, cohort.only
        ranks = [] if source.lacks_other_ranks else [stretch.rank for stretch in source.stretches(name, part)]
        states = [source.cohort_state(rank, cohort.number) for rank in ranks]
        if not (shapes is not None and states and _can_become(shapes, states, part)):
            if cohort.record.steps:
                self.fresh.append(name)
            cohort.record = cohort.record.model_copy(update={"steps": 0, "warming_up": False})
        elif self._holds(cohort):
            entries = self._fit.with_objects(states[0]).other
            for key, dtype in states[0].moments.items():
                flat = torch.empty(part.numel, dtype=dtype, device="cpu")
                Packed(flat).fill(source.read(moment_field(key), name, part))
                entries[key] = flat.view(shapes.get(key) or seen_shape(part))
            cohort.state = SavedState({}, entries)


def _can_become(shapes: Mapping[str, torch.Size | None], states: list[SavedState], part: Part) -> bool:
    """Whether these ranks' states hold each entry that the optimizer needs, with all its elements."""
    first = states[0]

    def fits(key: str, shape: torch.Size | None) -> bool:
        if key in first.moments:
            return shape is not None and shape.numel() == part.numel
        value: Any = first.other.get(key)
        return key in first.other and (not shape or getattr(value, "shape", None) == shape)

    return all(state.moments == first.moments for state in states) and all(map(fits, shapes, shapes.values()))
