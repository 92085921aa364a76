"""``load_checkpoint``: plan, verify, apply. The engine changes only after every rank has verified its data."""

from __future__ import annotations

from collections import defaultdict

import torch
from deepspeed.accelerator import get_accelerator

from ... import compat
from ...distributed.collectives import sum_unsigned
from ...distributed.comparing import ToCompare
from ...errors import warn
from ...model import adapters
from ...model.provenance import mark_created, mark_trained
from ...selection import Part, whole
from ...state.shard import mark_seen
from ...state.tables import pack
from ...switching.replacement import NewState
from ...training import calls
from ..export.adapter_files import trained_parameters
from ..format import schema
from ..format.schema import MASTER, WEIGHT
from ..from_deepspeed.source import DeepSpeedCheckpoint
from ..storage.reader import Reader, Source
from . import engine_state
from .arrays import Packed, round_again
from .context import CheckpointContext
from .locating import OPERATION, LoadOptions, LoadResult, locate, partly_loaded
from .open_window import WindowLoad, micro_steps_to_resume
from .optimizer_load import OptimizerLoad
from .weights import WeightLoad


def load(context: CheckpointContext, options: LoadOptions) -> LoadResult:
    job = context.job
    to_compare: ToCompare = {
        "load_optimizer_states": str(options.optimizer),
        "load_lr_scheduler_states": str(options.scheduler),
        "load_module_only": str(not options.progress),
        "checkpoint.check_base": str(job.config.checkpoint.check_base),
    }
    job.condition.require_running()
    job.switcher.follow_model()
    found = locate(job.engine, options, to_compare)
    if found is None:
        return None, None
    path, text = found

    with context.vote(OPERATION) as vote:
        context.check_partitioning()
        source = DeepSpeedCheckpoint(path, job.engine, options.optimizer) if text is None else Reader(path, text)
        loading = _Load(context, source, options)
        vote.must_match |= loading.to_compare()
    if loading.optimizer:
        with context.vote(OPERATION):
            loading.optimizer.try_step()
    # An earlier optimizer step may have failed on some ranks only, so the ranks combine their damage too.
    *fingerprints, damaged = sum_unsigned(context.group, [*loading.weights.fingerprints, bool(job.condition.damage)])
    with context.vote(OPERATION):
        loading.verify(fingerprints)

    job.backend.before_load()
    with job.condition.damaged_until_done(f"loading {path} failed halfway"):
        with context.vote(OPERATION), partly_loaded(path):
            loading.apply_weights()
        with partly_loaded(path):
            loading.apply_optimizer_state(bool(damaged))
            job.backend.publish_weights(job.state.by_shard(whole(job.index.catalog)))
        with context.vote(OPERATION), partly_loaded(path):
            loading.apply_the_rest()
        if loading.window:
            with partly_loaded(path):
                loading.window.apply()
    job.backend.after_load()
    loading.give_warnings()
    if selected := loading.newly_configured:
        calls.select(job, lambda: (selected, None))
    job.reporter.after_load(path, job.switcher.source, job.state.active)
    return str(loading.source.entry_point(loading.rank)), loading.weights.client_state


class _Load:
    """One rank's work in one load. Names are the checkpoint's, and ``shards`` maps them to the model's shards."""

    def __init__(self, context: CheckpointContext, source: Source, options: LoadOptions) -> None:
        job = context.job
        job.window.require_closed("load a checkpoint")
        self.context, self.job, self.source, self.options = context, job, source, options
        self.manifest = manifest = source.manifest
        same_ranks = manifest.world_size == context.world_size
        self.rank = context.rank if same_ranks else 0
        """The saving rank whose buffers, schedulers and client state this one takes over."""
        self._same_shards = same_ranks and isinstance(source, Reader)
        self._engine_state = source.value(self.rank, "engine")

        self.weights = WeightLoad(
            source, self.rank, job.engine.module, job.state.shards, options, job.config.checkpoint.check_base
        )
        self.shards, self._match = self.weights.shards, self.weights.match
        self.optimizer = self.newly_configured = None
        if options.optimizer:
            self.optimizer = OptimizerLoad(job, source, self.shards, self.rank, self._same_shards)
            records = manifest.configured, self._engine_state.get("configured_patterns")
            self.newly_configured = context.configured.instead_of(*records, self._match.tensors)
            """The config's selection, if the user has changed it since the save. It then replaces the saved set."""
        else:
            masters = self._masters_to_keep().items()
            job.sequence.prepare(*({self.shards[name].info: part} for name, parts in masters for part in parts))
        self.window = None
        if manifest.window and self.optimizer and not self.newly_configured:
            micro_steps = micro_steps_to_resume(manifest, job.engine.gradient_accumulation_steps())
            self.window = None if micro_steps is None else WindowLoad(context, source, self.shards, micro_steps)
        if options.scheduler and job.engine.lr_scheduler is not None:
            engine_state.try_scheduler(job, self._engine_state.get("lr_scheduler"))

    def to_compare(self) -> ToCompare:
        """The ranks must compare, since each reads its own files of plain DeepSpeed, perhaps from different saves."""
        saved = f"step {self.manifest.counters.global_steps} of {self.manifest.world_size} ranks"
        of_optimizer = self.optimizer.to_compare() if self.optimizer else {}
        return {"the checkpoint": saved, **dict.fromkeys(self.manifest.trainable, "trainable"), **of_optimizer}

    def verify(self, fingerprints: list[int]) -> None:
        self.weights.verify(fingerprints, self.job.index.non_base)
        if self.optimizer:
            self.optimizer.verify()
            return
        for name, parts in self._masters_to_keep().items():
            for part in parts:
                self.source.verify(MASTER, name, part, self.shards[name])

    @torch.no_grad()
    def apply_weights(self) -> None:
        get_accelerator().synchronize()
        self.job.state.store.follow_edits()  # keep edits to the tensors that this load passes over
        self.weights.write()
        if self.optimizer is None:
            self._refill_masters()
        else:
            self.optimizer.fit.restore_groups()
            adapters.activate(self.job.engine.module, self.manifest.active_adapters)  # PEFT sets flags, so do it early

    @torch.no_grad()
    def apply_optimizer_state(self, damaged: bool) -> None:
        """Call it on every rank. It raises on all ranks or on none."""
        job, index = self.job, self.job.index
        if self.optimizer:
            self.optimizer.replace_state()
        elif damaged:
            # The failure may have left the ranks with different sets, so the flags decide.
            flagged = {tensor: part for tensor, part in index.flags.read().items() if tensor in index.groups}
            job.switcher.replace_state(NewState(discarded=job.state.shards, trainable=flagged))
            warn("the optimizer's state was half changed and this load has none, so it starts fresh")

    @torch.no_grad()
    def apply_the_rest(self) -> None:
        job, options = self.job, self.options
        if self.optimizer:
            self.optimizer.restore_the_rest()
        mark_seen(self.shards.values())
        self._follow_base()
        self.weights.write_other_state()
        for name in compat.stateful_members(job.engine):
            saved = self._engine_state.get(name)
            if saved is not None and (options.scheduler if name == "lr_scheduler" else options.progress):
                engine_state.load_member(job, name, saved)
        if options.progress:
            engine_state.restore_counters(job.engine, self.manifest.counters)
            history, tensors = self.manifest.history, self._match.tensors
            job.index.history.restore(history.model_dump() if history else None, tensors)
            job.schedule_state.restore(self.manifest.importance.model_dump(), tensors)
            job.schedule_state.routing.restore(self.manifest.routing.model_dump())
            job.switcher.source.restart()
            job.routing.stop()  # what this rank has counted belongs to the steps before the load
            if self.optimizer is None:
                job.state.store.warm_up_unstepped(late=job.engine.global_steps > 0)
        job.routing.follow_schedule()
        job.optimizer_step.forget_norms()
        compat.record_loaded_world_size(job.engine, self.manifest.world_size)
        if isinstance(self.source, Reader) and self._same_shards:
            self.context.history.note_load(self.source.index_path(self.context.rank))
        # The all-gather stream does not wait for the one that wrote the shards.
        get_accelerator().synchronize()

    def give_warnings(self) -> None:
        self.weights.warn_if_partial()
        if not self.optimizer:
            return
        path = self.source.path
        if self.manifest.window and not self.window:
            warn(
                f"{path} was saved inside an accumulation window, whose gradients do not fit this config's "
                "selection or gradient_accumulation_steps. That step begins again"
            )
        self.optimizer.give_warnings()
        for message in self.source.doubts if isinstance(self.source, DeepSpeedCheckpoint) else ():
            warn(message)

    def _masters_to_keep(self) -> dict[str, list[Part]]:
        """Returns the parts with saved masters, among the tensors for which the engine has state of its own."""
        own = {shard for cohort in self.job.state.store.cohorts for shard in cohort.pieces}
        found = defaultdict(list)
        for cohort in self.manifest.cohorts:
            for name, part in cohort.rows.items():
                if self.shards.get(name) in own:
                    found[name].append(part)
        return found

    def _refill_masters(self) -> None:
        """Sets the masters from the loaded weights and saved masters. The trainable set and the moments stay."""
        store, saved_masters = self.job.state.store, self._masters_to_keep()
        owners = defaultdict(list)
        for cohort in store.cohorts:
            for shard, piece in cohort.pieces.items():
                owners[shard].append((cohort, piece))
        for name, shard in self.shards.items():
            if shard not in owners or not self.source.parameters[name].parts:
                continue
            values = shard.weights.to("cpu", store.master_dtype, copy=True)
            for part in saved_masters.get(name, ()):
                packed = Packed(values, shard.table(part))
                packed.fill(self.source.read(MASTER, name, part, shard))
                round_again(shard, part, packed, self.source.parameters[name].dtype)
            for cohort, piece in owners[shard]:
                pack(values, piece.table, piece.of(cohort.master))
                cohort.follow_weights(piece)

    def _follow_base(self) -> None:
        """Carries over which weights are the base model's. Where the checkpoint cannot tell, the next save will."""
        job, checked = self.job, {parameter.name for parameter in self.weights.checked}
        base = self.context.base
        trained = trained_parameters(self.manifest) & self.shards.keys()
        mark_trained(job.engine.module, [self.shards[name].name for name in trained])
        for name, shard in self.shards.items():
            saved = self.source.parameters[name]
            exact = all(dtype == shard.weights.dtype for dtype in (saved.dtype, *(p.dtype for p in saved.parts)))
            if not saved.base:
                base.forget(shard)
                mark_created(job.engine.module, [shard.name])
            elif isinstance(self.source, Reader) and exact and (name in checked or not saved.omitted):
                base.adopt(shard, self._checksums_of(self.source, saved))
            if saved.reached:
                job.index.mark_non_base({shard.info: saved.changeable or saved.whole})
            if saved.changeable and saved.base_fingerprint:
                base.adopt_remainder(
                    shard, saved.changeable, 0 if self.context.rank else int(saved.base_fingerprint, 16)
                )
            if changeable := job.index.non_base.get(shard.info):
                base.follow(shard, changeable)

    def _checksums_of(self, reader: Reader, saved: schema.Parameter) -> list[str] | None:
        """Returns the saved checksums of this rank's shard, if it is one array with the present block size."""
        if not self._same_shards or len(saved.parts) != 1 or self.manifest.block_size != schema.BLOCK_SIZE:
            return None
        entry = reader.index(self.rank).arrays.get(schema.array_key(WEIGHT, saved.name, saved.whole))
        return None if entry is None else entry.checksums
