"""``load_checkpoint``: plan, verify, apply. The engine is first touched when every rank has verified its part."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.utils import logger

from .. import compat, ops
from ..checkpoint import adapters, schema
from ..checkpoint.directory import LATEST, StrPath, check_tag, latest_tag, read_manifest
from ..checkpoint.dtypes import convert
from ..checkpoint.fingerprint import fingerprint_text
from ..checkpoint.matching import match_other_state, match_parameters, misfit, other_state, wrong_base
from ..checkpoint.provenance import mark_created
from ..checkpoint.reader import Reader, SavedState, Source
from ..checkpoint.schema import MASTER, WEIGHT, moment_field
from ..distributed.agreement import ToCompare, agree
from ..distributed.collectives import broadcast_object, sum_unsigned
from ..errors import CheckpointError, name_some, warn
from ..selection import Rows, RowsByName
from ..state.cohort import Cohort
from ..state.cohort_store import Status
from ..state.runs import pack
from ..state.trainable_state import NewCohort
from ..switching.new_state import NewState, SavedSelection
from ..switching.plan import check_row_support
from . import engine_state
from .arrays import Chunks, PackedRows, fill
from .base_weights import shard_fingerprint
from .context import CheckpointContext
from .deepspeed_format import DeepSpeedCheckpoint
from .optimizer_state import WEIGHTS_ONLY, OptimizerFit

_OPERATION = "load_checkpoint"
_OTHER_BASE = ". To go on with the weights at hand, set checkpoint.check_base to false"


@dataclass(frozen=True)
class LoadOptions:
    """Which parts of a checkpoint to load."""

    strict: bool
    optimizer: bool
    """With it come the trainable set, the param groups and the loss scaler."""
    scheduler: bool
    progress: bool
    """The counters and the position in the data."""
    custom_load_fn: Callable[..., object] | None


def load(
    context: CheckpointContext, directory: StrPath, tag: str | None, options: LoadOptions
) -> tuple[str, dict[Any, Any]] | tuple[None, None]:
    job = context.job
    to_compare: ToCompare = {
        "the tag": str(tag),
        "load_optimizer_states": str(options.optimizer),
        "load_lr_scheduler_states": str(options.scheduler),
        "load_module_only": str(not options.progress),
        "checkpoint.check_base": str(job.config.checkpoint.check_base),
    }
    job.switcher.follow_model()
    # Rank 0 alone says which checkpoint it is: after a kill, nodes with disks of their own may differ.
    located = agree(context.group, _OPERATION, lambda: _locate(context, directory, tag), lambda _: to_compare)
    found = broadcast_object(context.group, located)
    if found is None:
        logger.warning(f"Nothing was loaded: there is no {Path(directory) / LATEST}, and no tag was given")
        return None, None
    path, manifest = Path(directory).absolute() / found[0], found[1]

    def plan() -> _Load:
        return _Load(
            context, DeepSpeedCheckpoint(path, context) if manifest is None else Reader(path, manifest), options
        )

    loading = agree(context.group, _OPERATION, plan, _Load.to_compare)
    fingerprints = sum_unsigned(context.group, loading.fingerprints)
    agree(context.group, _OPERATION, lambda: loading.verify(fingerprints))
    job.backend.before_load()
    agree(context.group, _OPERATION, loading.apply)
    job.backend.after_load()
    for message in loading.warnings():
        warn(message)
    return str(loading.source.entry_point(loading.rank)), loading.client_state


def _locate(context: CheckpointContext, directory: StrPath, tag: str | None) -> tuple[str, bytes | None] | None:
    if not isinstance(directory, str | os.PathLike):
        raise CheckpointError(f"load_dir is the path of a folder, not {directory!r}")
    context.check_partitioning()
    if context.rank != 0:
        return None
    tag = latest_tag(Path(directory)) if tag is None else check_tag(tag)
    return None if tag is None else (tag, read_manifest(Path(directory) / tag))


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

        self._match = match = match_parameters(source, job.switcher.catalog)
        self.shards = {name: job.state.shards[own] for name, own in match.names.items()}
        self._module_state = source.value(self.rank, "module")
        if options.custom_load_fn is None:
            own = other_state(job.engine.module)
            match_other_state(source, self._module_state, own, match)
            self._module_state = {name: value for name, value in self._module_state.items() if name in own}
        if options.strict and (match.missing or match.unexpected):
            raise misfit(source, f"{match.describe()}. To load the rest, pass load_module_strict=False")
        for name, shard in self.shards.items():
            if source.parameters[name].dtype.is_floating_point != shard.weights.is_floating_point():
                dtypes = f"{source.parameters[name].dtype} in the checkpoint and {shard.weights.dtype} in the model"
                raise misfit(source, f"{name} is {dtypes}")

        checks = job.config.checkpoint.check_base
        self._checked = [parameter for parameter in manifest.parameters if parameter.omitted and checks]
        if absent := [parameter for parameter in self._checked if parameter.name not in self.shards]:
            raise wrong_base(source, absent, _OTHER_BASE)
        get_accelerator().synchronize()
        self.fingerprints = [shard_fingerprint(self.shards[p.name], p.dtype) for p in self._checked]
        """This rank's shares, for the omitted weights."""

        self._fit = self._plan_optimizer() if options.optimizer else None
        self._states = [self._state_of(number) for number in range(len(manifest.cohorts))] if self._fit else []
        if options.scheduler and job.engine.lr_scheduler is not None:
            engine_state.try_scheduler(job, self._engine_state.get("lr_scheduler"))

    def to_compare(self) -> ToCompare:
        """Each rank reads a plain DeepSpeed checkpoint from its own files, which may be from different saves."""
        saved = f"step {self.manifest.counters.global_steps} of {self.manifest.world_size} ranks"
        return {"the checkpoint": saved, **dict.fromkeys(self.manifest.trainable, "trainable")}

    def verify(self, fingerprints: list[int]) -> None:
        """Read all that ``apply`` will. Reading twice costs less than a copy would, which may not fit in memory."""
        pairs = zip(self._checked, fingerprints, strict=True)
        if wrong := [parameter for parameter, total in pairs if fingerprint_text(total) != parameter.fingerprint]:
            if trained := [p.name for p in wrong if self.shards[p.name].name in self.job.switcher.non_base]:
                raise CheckpointError(
                    f"{self.source.path} leaves out {name_some(trained)}, which this run has since trained or changed. "
                    "Load it into a fresh copy of the base model"
                )
            raise wrong_base(self.source, wrong, _OTHER_BASE)
        for name, shard in self.shards.items():
            for part in self.source.parameters[name].parts:
                for _, chunk in self._read(WEIGHT, name, part.rows):
                    convert(chunk, shard.weights.dtype, name)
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
    def apply(self) -> None:
        try:
            self._apply()
        except Exception as error:
            problem = str(error) if isinstance(error, CheckpointError) else repr(error)
            raise CheckpointError(
                f"{self.source.path} was verified, but loading it then failed: {problem}. The engine is partly "
                "loaded; do not train on with it unless another load succeeds"
            ) from error

    def warnings(self) -> list[str]:
        messages = []
        # DeepSpeed's non-strict load of a checkpoint without frozen weights is routine, and lacks all of them.
        lacks_frozen = isinstance(self.source, DeepSpeedCheckpoint) and self.source.lacks_frozen
        if self._match.unexpected or (self._match.missing and not lacks_frozen):
            messages.append(f"{self.source.path} was loaded in part: {self._match.describe()}")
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
            return OptimizerFit(self.source, self._engine_state["param_groups"], self.job.state.optimizer)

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

    def _apply(self) -> None:
        job, options = self.job, self.options
        get_accelerator().synchronize()
        job.state.store.follow_edits()  # for the tensors that this load passes over
        for name, shard in self.shards.items():
            for part in self.source.parameters[name].parts:
                PackedRows(shard.weights, shard.table(part.rows)).fill(self._read(WEIGHT, name, part.rows))
        if self._fit is None:
            self._refill_masters()
        else:
            self._fit.restore_groups()
            adapters.activate(job.engine.module, self.manifest.active_adapters)  # first, since it sets flags too
            job.switcher.replace_state(self._new_state(self._fit))
            compat.restore_loss_scaler(job.backend.loss_scaler, self._engine_state.get("loss_scaler"))
        for shard in self.shards.values():
            shard.mark_seen()
        self._follow_base()
        self._load_module_state()

        for name, member in compat.stateful_members(job.engine).items():
            saved = self._engine_state.get(name)
            if saved is not None and (options.scheduler if name == "lr_scheduler" else options.progress):
                member.load_state_dict(saved)
        if options.progress:
            engine_state.restore_counters(job, self.manifest.counters)
        compat.record_loaded_world_size(job.engine, self.manifest.world_size)
        if isinstance(self.source, Reader) and self._same_shards:
            self.context.history.add(self.source.folder(self.context.rank))
        # The all-gather stream does not wait for the one that wrote the shards.
        get_accelerator().synchronize()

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
            )
            for saved, saved_state in zip(self.manifest.cohorts, self._states, strict=True)
        ]
        selection = SavedSelection(
            flagged={shard.name for saved, shard in parameters if saved.requires_grad} or set(trainable),
            restrictions={shard.name: saved.restriction for saved, shard in parameters if saved.restriction}
            | trainable,
            groups={shard.name: saved.group for saved, shard in parameters if saved.group is not None},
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
        job, checked = self.job, {parameter.name for parameter in self._checked}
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

    def _load_module_state(self) -> None:
        module = self.job.engine.module
        if self.options.custom_load_fn is not None:
            # As in plain DeepSpeed, it sees the parameters only as empty placeholders.
            placeholders = {name: shard.param.detach() for shard in self.shards.values() for name in shard.info.names}
            self.options.custom_load_fn(src=placeholders | self._module_state, dst=module)
        elif self._module_state:
            module.load_state_dict(self._module_state, strict=False)

    def _read(self, field: str, name: str, rows: Rows) -> Chunks:
        shard = self.shards[name]
        return self.source.read(field, self.source.parameters[name], rows, shard.start, shard.stop)

    def _renamed(self, selected: RowsByName) -> RowsByName:
        return {self.shards[name].name: rows for name, rows in selected.items()}
