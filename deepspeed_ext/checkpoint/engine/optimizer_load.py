"""Replaces the optimizer's state in a load, and with it the trainable set."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial

import torch

from ... import compat
from ...distributed.comparing import ToCompare
from ...errors import name_some, warn
from ...selection import Part, Selected
from ...state.cohort import Cohort
from ...state.cohort_store import NewCohort, Status
from ...state.placement import Placement
from ...state.shard import Shard
from ...switching.replacement import NewState
from ...training.adapter_flags import restore_remembered_flags
from ...training.job import TrainingJob
from ..format import schema
from ..format.schema import MASTER, moment_field
from ..storage.matching import WEIGHTS_ONLY, misfit
from ..storage.reader import Source
from .arrays import Packed, round_again
from .incoming import Incoming, IncomingState
from .optimizer_state import OptimizerFit
from .step_trial import StepTrial


class OptimizerLoad:
    """Loads one rank's optimizer state. Names are the source's, and ``shards`` maps them to the model's shards."""

    def __init__(
        self, job: TrainingJob, source: Source, shards: Mapping[str, Shard], saving_rank: int, same_shards: bool
    ) -> None:
        """Raises unless the state fits. ``same_shards`` is true if each rank saved the elements that it has now."""
        self._job, self._source, self._shards = job, source, shards
        manifest, rule = source.manifest, job.state.rule
        self._engine_state = source.value(saving_rank, "engine")
        self._was_flat = rule.placement.is_whole and {cohort.owner for cohort in manifest.cohorts} == {None}
        self._becomes_common = self._was_flat and rule.placement is Placement.EVERY_RANK
        if not manifest.cohorts and manifest.optimizer is None:
            raise misfit(source, f"it was saved by an engine with no optimizer; {WEIGHTS_ONLY}")
        with_state = dict.fromkeys(name for cohort in manifest.cohorts for name in cohort.rows)
        if absent := [name for name in with_state if name not in shards]:
            problem = f"the model lacks {name_some(absent)}, for which there is optimizer state; {WEIGHTS_ONLY}"
            raise misfit(source, problem)
        for cohort in manifest.cohorts:
            rule.check_selection(self._in_model(cohort.rows))
        job.sequence.prepare(*(self._in_model(cohort.rows) for cohort in manifest.cohorts))
        with schema.decoding(source.entry_point(saving_rank)):
            self.fit = OptimizerFit(
                source,
                self._engine_state,
                rule.optimizer,
                job.index.first_groups,
                job.engine.module,
                job.state.memory.device,
            )
        self._dropped_keys = self.fit.drop_own_arrays() if self._becomes_common else []
        self._incoming = IncomingState(source, shards, rule, self.fit, same_shards)

    def to_compare(self) -> ToCompare:
        return {"whether they can read all ranks' files": str(self._was_flat and self._source.lacks_other_ranks)}

    def try_step(self) -> None:
        """Raises unless the optimizer can step with the state. Call it on every rank."""
        state, model = self._job.state, self._job.engine.module
        if self._becomes_common:  # with flat shards each rank has learnt other values, and now all must step alike
            self.fit.share(self._job.backend.group)
        like = torch.empty(0, dtype=state.store.master_dtype, device=state.memory.device)
        shared = [self._job.engine, *model.modules(), *model.parameters()]
        trial = StepTrial(state.rule, shared, like, self.fit.restore_groups)
        if problem := self._incoming.problem(trial):
            raise self.fit.refuse(problem)

    def verify(self) -> None:
        """Reads every array that ``replace_state`` will read, to find damage first."""
        for cohort in self._incoming.cohorts:
            for field in (MASTER, *map(moment_field, cohort.state.moments.keys() - cohort.cut.keys())):
                for name, part in cohort.record.rows.items():
                    self._source.verify(field, name, part, self._shards[name])

    @torch.no_grad()
    def replace_state(self) -> None:
        """Call it on every rank, after ``fit.restore_groups``. It raises on all ranks or on none."""
        job, manifest = self._job, self._source.manifest
        trainable = self._in_model(manifest.trainable)
        cohorts = list(map(self._new_cohort, self._incoming.cohorts))
        names = dict.fromkeys([*self._engine_state.get("order", ()), *self._shards])
        records = {self._shards[name].info: self._source.parameters[name] for name in names if name in self._shards}
        groups = {tensor: saved.group for tensor, saved in records.items() if saved.group is not None}
        job.switcher.replace_state(
            NewState(discarded=job.state.shards, cohorts=cohorts, trainable=trainable, groups=groups)
        )
        job.index.restore(
            # The flags differ from the set while a freeze is waiting for the next forward.
            flagged={tensor for tensor, saved in records.items() if saved.requires_grad} or trainable,
            restrictions={tensor: saved.restriction for tensor, saved in records.items() if saved.restriction}
            | trainable,
            groups=groups,
            reorders=bool(self._engine_state.get("order")),
        )
        job.switcher.source.follow_load(self._in_model(manifest.schedule_baseline), trainable)
        job.reporter.advisor.expect_gradients(trainable)
        job.window.close()

    def restore_the_rest(self) -> None:
        compat.restore_loss_scaler(self._job.backend.zero.loss_scaler, self._engine_state.get("loss_scaler"))
        params = {name: shard.param for name, shard in self._shards.items()}
        restore_remembered_flags(params, self._engine_state.get("adapter_flags", {}))

    def give_warnings(self) -> None:
        path, kind = self._source.path, type(self._job.state.optimizer).__name__
        if self.fit.lacks_own_state:
            warn(f"{path} holds the optimizer's state by parameter only, and not the rest of its state_dict")
        if fresh := [*self._incoming.fresh, *self._dropped_keys]:
            warn(
                f"{path} holds the optimizer's state in flat shards, and {kind} now gets whole tensors. The state of "
                f"{name_some(fresh)} could not be converted, and starts fresh"
            )

    def _new_cohort(self, incoming: Incoming) -> NewCohort:
        saved = incoming.record
        return NewCohort(
            self._in_model(saved.rows),
            saved.group,
            Status[saved.status.upper()],
            saved.steps,
            partial(self._fill_cohort, incoming),
            saved.warming_up,
            saved.rested if saved.status == "kept" else None,
            incoming.owner,
        )

    def _fill_cohort(self, incoming: Incoming, cohort: Cohort) -> None:
        master, saved = cohort.master, incoming.record
        moments = {
            key: torch.empty_like(master, dtype=master.dtype if dtype == saved.dtype else dtype)
            for key, dtype in incoming.state.moments.items()
        }
        for key, values in incoming.cut.items():
            moments[key].copy_(values)
        fields = schema.state_fields(master, {key: own for key, own in moments.items() if key not in incoming.cut})
        for name, part in saved.rows.items():
            piece = cohort.pieces[self._shards[name]]
            for field, flat in fields.items():
                Packed(piece.of(flat)).fill(self._source.read(field, name, part, piece.shard))
            round_again(piece.shard, part, Packed(piece.of(master)), self._source.parameters[name].dtype)
        other = self.fit.place(incoming.state.other, saved.group, master, self._job.state.memory.device)
        cohort.update_state(other | moments)

    def _in_model(self, parts: Mapping[str, Part]) -> Selected:
        return {self._shards[name].info: part for name, part in parts.items() if name in self._shards}
