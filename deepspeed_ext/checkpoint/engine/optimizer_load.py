"""Replaces the optimizer's state in a load, and with it the trainable set."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial

import torch

from ... import compat
from ...errors import name_some
from ...selection import Part, Selected
from ...state.cohort import Cohort
from ...state.cohort_store import NewCohort, Status
from ...state.shard import Shard
from ...switching.replacement import NewState
from ...training.adapter_flags import restore_remembered_flags
from ...training.job import TrainingJob
from ..format import schema
from ..format.schema import MASTER, moment_field
from ..storage.matching import WEIGHTS_ONLY, misfit
from ..storage.reader import SavedState, Source
from .arrays import Packed, round_again
from .optimizer_state import OptimizerFit
from .step_trial import Sample, StepTrial


class OptimizerLoad:
    """Loads one rank's optimizer state. Names are the source's, and ``shards`` maps them to the model's shards."""

    def __init__(
        self, job: TrainingJob, source: Source, shards: Mapping[str, Shard], saving_rank: int, same_shards: bool
    ) -> None:
        """Raises unless the state fits. ``same_shards`` is true if each rank saved the elements that it has now."""
        self._job, self._source, self._shards, self._same_shards = job, source, shards, same_shards
        self._engine_state = source.value(saving_rank, "engine")
        manifest = source.manifest
        if not manifest.cohorts:
            raise misfit(source, f"it was saved by an engine with no optimizer; {WEIGHTS_ONLY}")
        with_state = dict.fromkeys(name for cohort in manifest.cohorts for name in cohort.rows)
        if absent := [name for name in with_state if name not in shards]:
            problem = f"the model lacks {name_some(absent)}, for which there is optimizer state; {WEIGHTS_ONLY}"
            raise misfit(source, problem)
        for cohort in manifest.cohorts:
            job.state.rule.check_selection(self._in_model(cohort.rows))
        job.sequence.prepare(*(self._in_model(cohort.rows) for cohort in manifest.cohorts))
        with schema.decoding(source.entry_point(saving_rank)):
            self.fit = OptimizerFit(
                source, self._engine_state, job.state.optimizer, job.index.first_groups, job.engine.module
            )
        self._states = [self._state_of(number) for number in range(len(manifest.cohorts))]

    def try_step(self) -> None:
        """Raises unless the optimizer can step with the state. Call it on every rank."""
        state, model = self._job.state, self._job.engine.module
        like = torch.empty(0, dtype=state.store.master_dtype, device=state.memory.device)
        shared = [self._job.engine, *model.modules(), *model.parameters()]
        samples = [
            Sample(cohort.group, sum(self._shards[n].table(part).numel for n, part in cohort.rows.items()), saved)
            for cohort, saved in zip(self._source.manifest.cohorts, self._states, strict=True)
        ]
        trial = StepTrial(state.optimizer, shared, like, self.fit.restore_groups)
        if problem := trial.problem(samples, len(self._engine_state["param_groups"])):
            raise self.fit.refuse(problem)

    def verify(self) -> None:
        """Reads every array that ``replace_state`` will read, to find damage first."""
        for cohort, state in zip(self._source.manifest.cohorts, self._states, strict=True):
            for field in (MASTER, *map(moment_field, state.moments)):
                for name, part in cohort.rows.items():
                    self._source.verify(field, name, part, self._shards[name])

    @torch.no_grad()
    def replace_state(self) -> None:
        """Call it on every rank, after ``fit.restore_groups``. It raises on all ranks or on none."""
        job, manifest = self._job, self._source.manifest
        trainable = self._in_model(manifest.trainable)
        cohorts = [
            NewCohort(
                self._in_model(saved.rows),
                saved.group,
                Status[saved.status.upper()],
                saved.steps,
                partial(self._fill_cohort, saved, saved_state),
                saved.warming_up,
                saved.rested if saved.status == "kept" else None,
            )
            for saved, saved_state in zip(manifest.cohorts, self._states, strict=True)
        ]
        job.switcher.replace_state(NewState(discarded=job.state.shards, cohorts=cohorts, trainable=trainable))
        records = {shard.info: self._source.parameters[name] for name, shard in self._shards.items()}
        job.index.restore(
            # The flags differ from the set while a freeze is waiting for the next forward.
            flagged={tensor for tensor, saved in records.items() if saved.requires_grad} or trainable,
            restrictions={tensor: saved.restriction for tensor, saved in records.items() if saved.restriction}
            | trainable,
            groups={tensor: saved.group for tensor, saved in records.items() if saved.group is not None},
        )
        job.switcher.source.follow_load(self._in_model(manifest.schedule_baseline), trainable)
        job.reporter.advisor.expect_gradients(trainable)
        job.window.close()

    def restore_the_rest(self) -> None:
        compat.restore_loss_scaler(self._job.backend.zero.loss_scaler, self._engine_state.get("loss_scaler"))
        params = {name: shard.param for name, shard in self._shards.items()}
        restore_remembered_flags(params, self._engine_state.get("adapter_flags", {}))

    def _state_of(self, number: int) -> SavedState:
        """Takes a cohort's state from the ranks that saved this rank's elements. Other ranks may have had none."""
        source, members = self._source, self._source.manifest.cohorts[number].rows
        ranks = {s.rank for name, part in members.items() for s in source.stretches(name, part, self._shards[name])}
        states = [source.cohort_state(rank, number) for rank in sorted(ranks)]
        if not states:
            return SavedState({}, {})
        return self.fit.with_objects(states[0] if self._same_shards else self.fit.merge(states, members))

    def _fill_cohort(self, saved: schema.CohortRecord, saved_state: SavedState, cohort: Cohort) -> None:
        master = cohort.master
        moments = {
            key: torch.empty_like(master, dtype=master.dtype if dtype == saved.dtype else dtype)
            for key, dtype in saved_state.moments.items()
        }
        fields = schema.state_fields(master, moments)
        for name, part in saved.rows.items():
            piece = cohort.pieces[self._shards[name]]
            for field, flat in fields.items():
                Packed(piece.of(flat)).fill(self._source.read(field, name, part, piece.shard))
            round_again(piece.shard, part, Packed(piece.of(master)), self._source.parameters[name].dtype)
        other = self.fit.place(saved_state.other, saved.group, master, self._job.state.memory.device)
        cohort.update_state(other | moments)

    def _in_model(self, parts: Mapping[str, Part]) -> Selected:
        return {self._shards[name].info: part for name, part in parts.items() if name in self._shards}
