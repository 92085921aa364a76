"""``load_checkpoint``: plan, verify, apply. The engine is first touched when every rank has verified its part."""

from __future__ import annotations

from collections import defaultdict
from functools import partial
from typing import Any

import torch
from deepspeed.accelerator import get_accelerator

from .. import compat, ops
from ..checkpoint import adapters, schema
from ..checkpoint.directory import StrPath
from ..checkpoint.matching import misfit
from ..checkpoint.provenance import mark_created
from ..checkpoint.reader import Reader, SavedState, Source
from ..checkpoint.schema import MASTER, WEIGHT, moment_field
from ..distributed.agreement import ToCompare, agree
from ..distributed.collectives import sum_unsigned
from ..errors import name_some, warn
from ..schedules import ScheduleState
from ..selection import Rows, RowsByName
from ..state.cohort import Cohort
from ..state.cohort_store import Status
from ..state.runs import pack
from ..state.trainable_state import NewCohort
from ..switching.adapter_flags import restore_remembered_flags
from ..switching.new_state import NewState, SavedSelection
from ..switching.plan import check_row_support
from . import engine_state
from .arrays import PackedRows, fill
from .context import CheckpointContext
from .deepspeed_format import DeepSpeedCheckpoint
from .locating import OPERATION, locate, partly_loaded
from .optimizer_state import WEIGHTS_ONLY, OptimizerFit
from .weights import LoadOptions, WeightLoad


def load(
    context: CheckpointContext, directory: StrPath, tag: str | None, options: LoadOptions
) -> tuple[str, dict[Any, Any]] | tuple[None, None]:
    job = context.job
    to_compare: ToCompare = {
        "load_optimizer_states": str(options.optimizer),
        "load_lr_scheduler_states": str(options.scheduler),
        "load_module_only": str(not options.progress),
        "checkpoint.check_base": str(job.config.checkpoint.check_base),
    }
    job.condition.require_running()
    job.switcher.follow_model()
    found = locate(context.group, directory, tag, to_compare, job.engine.use_node_local_storage())
    if found is None:
        return None, None
    path, manifest = found

    def plan() -> _Load:
        context.check_partitioning()
        source = DeepSpeedCheckpoint(path, context, options.optimizer) if manifest is None else Reader(path, manifest)
        return _Load(context, source, options)

    loading = agree(context.group, OPERATION, plan, _Load.to_compare)
    # A step may have failed on some ranks only.
    *fingerprints, damaged = sum_unsigned(context.group, [*loading.weights.fingerprints, bool(job.condition.damage)])
    agree(context.group, OPERATION, lambda: loading.verify(fingerprints))
    job.backend.before_load()
    job.condition.damage = f"loading {path} failed halfway"
    agree(context.group, OPERATION, partly_loaded(path)(loading.apply_weights))
    with partly_loaded(path):
        loading.apply_optimizer_state(bool(damaged))
        job.backend.publish_weights({shard: shard.info.all_rows for shard in job.state.shards.values()})
    agree(context.group, OPERATION, partly_loaded(path)(loading.apply_the_rest))
    job.condition.damage = None
    job.backend.after_load()
    for message in loading.warnings():
        warn(message)
    job.switcher.report_load(path)
    return str(loading.source.entry_point(loading.rank)), loading.client_state


class _Load:
    """One rank's part of one load. Tensors go by the checkpoint's names here, and ``shards`` leads to the model's."""

    def __init__(self, context: CheckpointContext, source: Source, options: LoadOptions) -> None:
        job = context.job
        job.window.require_closed("load a checkpoint")
        self.context, self.job, self.source, self.options = context, job, source, options
        self.manifest = manifest = source.manifest
        same_ranks = manifest.world_size == context.world_size
        self.rank = context.rank if same_ranks else 0
        """The saving rank whose buffers, schedulers and client state this one takes over."""
        self._same_shards = same_ranks and isinstance(source, Reader)
        self.client_state = source.value(self.rank, "client")
        self._engine_state = source.value(self.rank, "engine")

        self.weights = WeightLoad(
            source, self.rank, job.engine.module, job.state.shards, options, job.config.checkpoint.check_base
        )
        self.shards, self._match, self._read = self.weights.shards, self.weights.match, self.weights.read
        with_rows = [cohort.rows for cohort in manifest.cohorts]
        job.switcher.prepare_for(*(self._renamed(rows) for rows in with_rows if rows.keys() <= self.shards.keys()))
        self._fit = self._plan_optimizer() if options.optimizer else None
        self._states = [self._state_of(number) for number in range(len(manifest.cohorts))] if self._fit else []
        if options.scheduler and job.engine.lr_scheduler is not None:
            engine_state.try_scheduler(job, self._engine_state.get("lr_scheduler"))

    def to_compare(self) -> ToCompare:
        """Each rank reads a plain DeepSpeed checkpoint from its own files, which may be from different saves."""
        saved = f"step {self.manifest.counters.global_steps} of {self.manifest.world_size} ranks"
        return {"the checkpoint": saved, **dict.fromkeys(self.manifest.trainable, "trainable")}

    def verify(self, fingerprints: list[int]) -> None:
        self.weights.verify(fingerprints, self.job.switcher.non_base)
        if self._fit is None:
            arrays = [(MASTER, name, rows) for name, pieces in self._masters_to_keep().items() for rows in pieces]
        else:
            arrays = [
                (field, name, rows)
                for cohort, state in zip(self.manifest.cohorts, self._states, strict=True)
                for field in (MASTER, *map(moment_field, state.moments))
                for name, rows in cohort.rows.items()
            ]
        for array in arrays:
            for _ in self._read(*array):
                pass

    @torch.no_grad()
    def apply_weights(self) -> None:
        get_accelerator().synchronize()
        self.job.state.store.follow_edits()  # for the tensors that this load passes over
        self.weights.write()
        if self._fit is None:
            self._refill_masters()
        else:
            self._fit.restore_groups()
            adapters.activate(self.job.engine.module, self.manifest.active_adapters)  # first, since it sets flags too

    @torch.no_grad()
    def apply_optimizer_state(self, damaged: bool) -> None:
        """It communicates, and raises on every rank or on none."""
        switcher = self.job.switcher
        if self._fit is not None:
            switcher.replace_state(self._new_state(self._fit))
        elif damaged:
            switcher.replace_state(NewState(discarded=self.job.state.shards, trainable=switcher.last_trainable))
            warn("the optimizer's state was half changed and this load has none, so it starts fresh")

    @torch.no_grad()
    def apply_the_rest(self) -> None:
        job, options = self.job, self.options
        if self._fit is not None:
            compat.restore_loss_scaler(job.backend.loss_scaler, self._engine_state.get("loss_scaler"))
            params = {name: shard.param for name, shard in self.shards.items()}
            restore_remembered_flags(params, self._engine_state.get("adapter_flags", {}))
        for shard in self.shards.values():
            shard.mark_seen()
        self._follow_base()
        self.weights.write_other_state()
        for name, member in compat.stateful_members(job.engine).items():
            saved = self._engine_state.get(name)
            if saved is not None and (options.scheduler if name == "lr_scheduler" else options.progress):
                engine_state.load_member(member, saved)
        if options.progress:
            engine_state.restore_counters(job.engine, self.manifest.counters)
            names = {name: shard.name for name, shard in self.shards.items()}
            job.switcher.restore_progress(self.manifest.history, ScheduleState(**dict(self.manifest.importance)), names)
            if self._fit is None:
                job.state.store.warm_up_unstepped(late=job.engine.global_steps > 0)
        job.gradient_norms = {}
        compat.record_loaded_world_size(job.engine, self.manifest.world_size)
        if isinstance(self.source, Reader) and self._same_shards:
            self.context.history.note_load(self.source.index_path(self.context.rank))
        # The all-gather stream does not wait for the one that wrote the shards.
        get_accelerator().synchronize()

    def warnings(self) -> list[str]:
        messages = []
        # DeepSpeed's non-strict load of a checkpoint without frozen weights is routine, and lacks all of them.
        lacks_frozen = isinstance(self.source, DeepSpeedCheckpoint) and self.source.lacks_frozen
        if self._match.unexpected or (self._match.missing and not lacks_frozen):
            messages.append(f"{self.source.path} was loaded in part: {self._match.describe()}")
        if self._fit is not None and self._fit.lacks_own_state:
            messages.append(
                f"{self.source.path} holds the optimizer's state by parameter only, and not the rest of its state_dict"
            )
        messages += self.source.doubts if isinstance(self.source, DeepSpeedCheckpoint) and self._fit else []
        then, now = self.manifest.configured, self.context.configured
        if then is not None:
            then = {self._match.names.get(name, name): rows for name, rows in then.items()}
        if self._fit is not None and then != now and not self.job.switcher.has_schedule:
            trainable = self.job.switcher.catalog.describe(self.job.state.active)
            messages.append(
                f"the config asks for another selection than it did when {self.source.path} was saved. The saved set "
                f"was restored and trains: {trainable}. To go on with another, call set_trainable after the load, or "
                "pass load_optimizer_states=False"
            )
        return messages

    def _plan_optimizer(self) -> OptimizerFit:
        with_state = dict.fromkeys(name for cohort in self.manifest.cohorts for name in cohort.rows)
        if absent := [name for name in with_state if name not in self.shards]:
            problem = f"the model lacks {name_some(absent)}, for which there is optimizer state; {WEIGHTS_ONLY}"
            raise misfit(self.source, problem)
        for cohort in self.manifest.cohorts:
            check_row_support(self.job.state.optimizer, self.job.switcher.catalog, self._renamed(cohort.rows))
        with schema.decoding(self.source.entry_point(self.rank)):
            return OptimizerFit(self.source, self._engine_state, self.job.state.optimizer, self.context.first_groups)

    def _state_of(self, number: int) -> SavedState:
        """A cohort's optimizer state comes from the ranks that had this rank's elements; others may have had none."""
        assert self._fit is not None
        members = self.manifest.cohorts[number].rows
        ranks = {
            stretch.rank
            for name, rows in members.items()
            for stretch in self.source.stretches(
                self.source.parameters[name], rows, self.shards[name].start, self.shards[name].stop
            )
        }
        states = [self.source.cohort_state(rank, number) for rank in sorted(ranks)]
        if not states:
            return SavedState({}, {})
        return states[0] if self._same_shards else self._fit.merge(states, members)

    def _new_state(self, fit: OptimizerFit) -> NewState:
        parameters = [(self.source.parameters[name], shard) for name, shard in self.shards.items()]
        trainable = self._renamed(self.manifest.trainable)
        cohorts = [
            NewCohort(
                self._renamed(saved.rows),
                saved.group,
                Status[saved.status.upper()],
                saved.steps,
                partial(self._fill_cohort, fit, saved, saved_state),
                saved.warming_up,
            )
            for saved, saved_state in zip(self.manifest.cohorts, self._states, strict=True)
        ]
        baseline = {name: rows for name, rows in self.manifest.schedule_baseline.items() if name in self.shards}
        selection = SavedSelection(
            flagged={shard.name for saved, shard in parameters if saved.requires_grad} or set(trainable),
            restrictions={shard.name: saved.restriction for saved, shard in parameters if saved.restriction}
            | trainable,
            groups={shard.name: saved.group for saved, shard in parameters if saved.group is not None},
            first_groups=self.context.first_groups,
            schedule_baseline=self._renamed(baseline),
        )
        return NewState(discarded=self.job.state.shards, cohorts=cohorts, selection=selection, trainable=trainable)

    def _fill_cohort(self, fit: OptimizerFit, saved: schema.Cohort, saved_state: SavedState, cohort: Cohort) -> None:
        master = cohort.master
        moments = {
            key: torch.empty_like(master, dtype=master.dtype if dtype == saved.dtype else dtype)
            for key, dtype in saved_state.moments.items()
        }
        fields = {MASTER: master, **{moment_field(key): moment for key, moment in moments.items()}}
        for name, picked in saved.rows.items():
            piece = cohort.pieces[self.shards[name]]
            for field, flat in fields.items():
                fill(piece.of(flat), self._read(field, name, picked))
            self._round_again(name, picked, PackedRows(master, ops.RunTable([(piece.offset, piece.table.numel)])))
        cohort.state.update(fit.place(saved_state.other, saved.group, master, self.job.state.memory.device), **moments)

    def _round_again(self, name: str, rows: Rows, masters: PackedRows) -> None:
        """Weights that were saved in another 16-bit dtype are made from their masters, unless they had been edited."""
        shard, saved_dtype = self.shards[name], self.source.parameters[name].dtype
        if saved_dtype in (shard.weights.dtype, torch.float32) or not masters.count:
            return
        packed = PackedRows(shard.weights, shard.table(rows))
        master = masters.get(0, masters.count)
        weights = packed.get(0, masters.count).to(master.device)
        unedited = master.to(saved_dtype).to(weights.dtype) == weights
        packed.fill([(0, torch.where(unedited, master.to(weights.dtype), weights))])

    def _masters_to_keep(self) -> dict[str, list[Rows]]:
        """The saved masters of tensors for which the engine has state of its own."""
        own = {shard for cohort in self.job.state.store.cohorts for shard in cohort.pieces}
        found = defaultdict(list)
        for cohort in self.manifest.cohorts:
            for name, rows in cohort.rows.items():
                if self.shards.get(name) in own:
                    found[name].append(rows)
        return found

    def _refill_masters(self) -> None:
        """The engine keeps its set and its moments. Its masters take the loaded weights, with the saved low bits."""
        store, saved_masters = self.job.state.store, self._masters_to_keep()
        owners = defaultdict(list)
        for cohort in store.cohorts:
            for shard, piece in cohort.pieces.items():
                owners[shard].append((cohort, piece))
        for name, shard in self.shards.items():
            if shard not in owners or self.source.parameters[name].omitted:
                continue
            values = shard.weights.to("cpu", store.master_dtype, copy=True)
            for rows in saved_masters.get(name, ()):
                packed = PackedRows(values, shard.table(rows))
                packed.fill(self._read(MASTER, name, rows))
                self._round_again(name, rows, packed)
            for cohort, piece in owners[shard]:
                pack(values, piece.table, piece.of(cohort.master))
                cohort.follow_weights(piece)

    def _follow_base(self) -> None:
        """Carry over which weights are the base model's. Where the checkpoint cannot tell, their content will."""
        job, checked = self.job, {parameter.name for parameter in self.weights.checked}
        for name, shard in self.shards.items():
            saved = self.source.parameters[name]
            exact = all(dtype == shard.weights.dtype for dtype in (saved.dtype, *(p.dtype for p in saved.parts)))
            if saved.reached:
                job.switcher.mark_non_base([shard.name])
            if not saved.base:
                self.context.base.forget(shard)
                mark_created(job.engine.module, [shard.name])
            elif isinstance(self.source, Reader) and exact and (name in checked or not saved.omitted):
                self.context.base.adopt(shard, self._checksums_of(self.source, saved))

    def _checksums_of(self, reader: Reader, saved: schema.Parameter) -> list[str] | None:
        """Those of this rank's shard, if it was stored as one array in the blocks that a save would use now."""
        if not self._same_shards or len(saved.parts) != 1 or self.manifest.block_size != schema.BLOCK_SIZE:
            return None
        entry = reader.index(self.rank).arrays.get(schema.array_key(WEIGHT, saved.name, saved.all_rows))
        return None if entry is None else entry.checksums

    def _renamed(self, selected: RowsByName) -> RowsByName:
        return {self.shards[name].name: rows for name, rows in selected.items()}
