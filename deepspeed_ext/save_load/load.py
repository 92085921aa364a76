"""``load_checkpoint``: plan, verify, apply. The engine is first touched when every rank has verified its part."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.utils import logger

from .. import ops
from ..checkpoint import adapters, schema
from ..checkpoint.directory import LATEST, StrPath, check_tag, latest_tag, read_manifest
from ..checkpoint.dtypes import convert
from ..checkpoint.fingerprint import fingerprint_text
from ..checkpoint.matching import match_other_state, match_parameters, misfit, other_state, wrong_base
from ..checkpoint.provenance import mark_created
from ..checkpoint.reader import Reader, SavedState, Source
from ..checkpoint.schema import MASTER, WEIGHT, moment_field
from ..distributed.agreement import Facts, agree
from ..errors import CheckpointError, name_some, warn
from ..selection import Rows, RowsByName
from ..state.cohort_store import Status
from ..state.shard import pack
from ..switching.switcher import Window
from . import engine_state
from .arrays import Chunks, PackedRows, fill
from .base_weights import shard_fingerprint
from .context import Job
from .deepspeed_format import StockCheckpoint
from .optimizer_state import WEIGHTS_ONLY, OptimizerFit

_OPERATION = "load_checkpoint"
_OTHER_BASE = ". To go on with the weights at hand, set checkpoint.check_base to false"


@dataclass(frozen=True)
class LoadOptions:
    strict: bool
    optimizer: bool
    """With it come the trainable set, the param groups and the loss scaler."""
    scheduler: bool
    progress: bool
    """The counters and the position in the data."""
    custom_load_fn: Callable[..., object] | None


def load(
    job: Job, directory: StrPath, tag: str | None, options: LoadOptions
) -> tuple[str, dict[Any, Any]] | tuple[None, None]:
    facts: Facts = {
        "the tag": str(tag),
        "load_optimizer_states": str(options.optimizer),
        "load_lr_scheduler_states": str(options.scheduler),
        "load_module_only": str(not options.progress),
        "checkpoint.check_base": str(job.switcher.config.checkpoint.check_base),
    }
    job.switcher.take_in()
    # Rank 0 alone says which checkpoint it is: after a kill, nodes with disks of their own may differ.
    found = job.from_first_rank(agree(job.group, _OPERATION, lambda: _locate(job, directory, tag), lambda _: facts))
    if found is None:
        logger.warning(f"Nothing was loaded: there is no {Path(directory) / LATEST}, and no tag was given")
        return None, None
    path, manifest = Path(directory).absolute() / found[0], found[1]

    def plan() -> _Load:
        return _Load(job, StockCheckpoint(path, job) if manifest is None else Reader(path, manifest), options)

    loading = agree(job.group, _OPERATION, plan, _Load.facts)
    fingerprints = job.add_up(loading.fingerprints)
    agree(job.group, _OPERATION, lambda: loading.verify(fingerprints))
    job.zero.checkpoint_event_prologue()
    agree(job.group, _OPERATION, loading.apply)
    job.zero.checkpoint_event_epilogue()
    for message in loading.warnings():
        warn(message)
    return str(loading.source.entry_point(loading.rank)), loading.client_state


def _locate(job: Job, directory: StrPath, tag: str | None) -> tuple[str, bytes | None] | None:
    if not isinstance(directory, str | os.PathLike):
        raise CheckpointError(f"load_dir is the path of a folder, not {directory!r}")
    job.check_partitioning()
    if job.rank != 0:
        return None
    tag = latest_tag(Path(directory)) if tag is None else check_tag(tag)
    return None if tag is None else (tag, read_manifest(Path(directory) / tag))


class _Load:
    """One rank's part. Tensors go by the checkpoint's names here, and ``shards`` leads to the model's."""

    def __init__(self, job: Job, source: Source, options: LoadOptions) -> None:
        job.switcher.require_closed("load a checkpoint")
        self.job, self.source, self.options = job, source, options
        self.manifest = manifest = source.manifest
        same_ranks = manifest.world_size == job.world_size
        self.rank = job.rank if same_ranks else 0
        """The saving rank whose buffers, schedulers and client state this one takes over."""
        self._same_shards = same_ranks and isinstance(source, Reader)
        self.client_state = source.value(self.rank, "client")
        self._engine_state = source.value(self.rank, "engine")

        self._match = match = match_parameters(source, job.switcher.planner.catalog)
        self.shards = {name: job.shards[own] for name, own in match.names.items()}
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

        checks = job.switcher.config.checkpoint.check_base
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

    def facts(self) -> Facts:
        """Each rank reads a stock checkpoint's description from its own files, which may be from different saves."""
        saved = f"step {self.manifest.counters.global_steps} of {self.manifest.world_size} ranks"
        return {"the checkpoint": saved, **dict.fromkeys(self.manifest.trainable, "trainable")}

    def verify(self, fingerprints: list[int]) -> None:
        """Read all that ``apply`` will. Reading twice costs less than a copy would, which may not fit in memory."""
        pairs = zip(self._checked, fingerprints, strict=True)
        if wrong := [parameter for parameter, total in pairs if fingerprint_text(total) != parameter.fingerprint]:
            if trained := [p.name for p in wrong if self.shards[p.name].name in self.job.switcher.reached]:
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
        # Stock's non-strict load of a checkpoint without frozen weights is routine, and lacks all of them.
        lacks_frozen = isinstance(self.source, StockCheckpoint) and self.source.lacks_frozen
        if self._match.unexpected or (self._match.missing and not lacks_frozen):
            messages.append(f"{self.source.path} was loaded in part: {self._match.describe()}")
        then, now = self.manifest.configured, self.job.configured
        if then is not None:
            then = {self._match.names.get(name, name): rows for name, rows in then.items()}
        if self._fit is not None and then != now and not self.job.switcher.scheduler:
            trainable = self.job.switcher.planner.catalog.describe(self.job.switcher.state.active)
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
            self.job.switcher.planner.check_rows(self._renamed(cohort.rows))
        with schema.decoding(self.source.entry_point(self.rank)):
            return OptimizerFit(self.source, self._engine_state["param_groups"], self.job.optimizer)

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
        job.switcher.state.store.follow_edits()  # for the tensors that this load passes over
        for name, shard in self.shards.items():
            for part in self.source.parameters[name].parts:
                PackedRows(shard.weights, shard.table(part.rows)).fill(self._read(WEIGHT, name, part.rows))
        if self._fit is None:
            self._refill_masters()
        else:
            self._fit.restore_groups()
            self._restore_cohorts(self._fit)
            self._restore_trainable_set()
            engine_state.restore_scaler(job, self._engine_state.get("loss_scaler"))
        for shard in self.shards.values():
            shard.mark_seen()
            shard.forget_copies()
        self._follow_base()
        self._load_module_state()

        for name, holder in engine_state.holders(job).items():
            saved = self._engine_state.get(name)
            if saved is not None and (options.scheduler if name == "lr_scheduler" else options.progress):
                holder.load_state_dict(saved)
        if options.progress:
            engine_state.restore_counters(job, self.manifest.counters)
        job.engine.loaded_checkpoint_dp_world_size = self.manifest.world_size
        job.engine.loaded_checkpoint_mp_world_size = job.engine.mp_world_size
        if isinstance(self.source, Reader) and self._same_shards:
            job.history.add(self.source.folder(job.rank))
        # The all-gather stream does not wait for the one that wrote the shards.
        get_accelerator().synchronize()

    def _restore_cohorts(self, fit: OptimizerFit) -> None:
        state = self.job.switcher.state
        state.clear()
        for saved, saved_state in zip(self.manifest.cohorts, self._states, strict=True):
            rows = {self.shards[name]: picked for name, picked in saved.rows.items()}
            cohort = state.store.add(rows, saved.group, Status[saved.status.upper()])
            cohort.steps = saved.steps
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
            cohort.state.update(fit.place(saved_state.other, saved.group, master, state.memory.device), **moments)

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

    def _restore_trainable_set(self) -> None:
        switcher = self.job.switcher
        parameters = [(self.source.parameters[name], shard) for name, shard in self.shards.items()]
        trainable = self._renamed(self.manifest.trainable)
        # The flags can differ from the set: a freeze may be waiting, and a row restriction outlives its flag.
        flagged = {shard.name for saved, shard in parameters if saved.requires_grad} or set(trainable)
        marked = {
            shard.name: saved.restriction or saved.all_rows
            for saved, shard in parameters
            if shard.info.can_train and (saved.restriction or shard.name in flagged)
        } | trainable
        adapters.activate(self.job.engine.module, self.manifest.active_adapters)  # first, since it sets flags too
        switcher.marks.write(marked)
        switcher.advisor.expect_gradients(trainable)
        switcher.state.activate(trainable)
        for name in marked.keys() - flagged:
            self.job.shards[name].param.requires_grad_(False)
        switcher.planner.groups.update({s.name: saved.group for saved, s in parameters if saved.group is not None})
        switcher.window = Window()

    def _masters_to_keep(self) -> dict[str, list[Rows]]:
        """The saved masters of tensors for which the engine has state of its own."""
        own = {shard for cohort in self.job.switcher.state.store.cohorts for shard in cohort.pieces}
        found = defaultdict(list)
        for cohort in self.manifest.cohorts:
            for name, rows in cohort.rows.items():
                if self.shards.get(name) in own:
                    found[name].append(rows)
        return found

    def _refill_masters(self) -> None:
        """The engine keeps its set and its moments. Its masters take the loaded weights, with the saved low bits."""
        store, saved_masters = self.job.switcher.state.store, self._masters_to_keep()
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
                job.switcher.reach([shard.name])
            if not saved.base:
                job.base.forget(shard)
                mark_created(job.engine.module, [shard.name])
            elif isinstance(self.source, Reader) and exact and (name in checked or not saved.omitted):
                job.base.adopt(shard, self._checksums_of(self.source, saved))

    def _checksums_of(self, reader: Reader, saved: schema.Parameter) -> list[str] | None:
        """Those of this rank's shard, if it was stored as one array in the blocks that a save would use now."""
        if not self._same_shards or len(saved.parts) != 1 or self.manifest.block_size != schema.BLOCK_SIZE:
            return None
        entry = reader.index(self.rank).arrays.get(schema.array_key(WEIGHT, saved.name, saved.all_rows))
        return None if entry is None else entry.checksums

    def _load_module_state(self) -> None:
        module = self.job.engine.module
        if self.options.custom_load_fn is not None:
            # As in stock, it sees the parameters only as empty placeholders.
            placeholders = {name: shard.param.detach() for shard in self.shards.values() for name in shard.info.names}
            self.options.custom_load_fn(src=placeholders | self._module_state, dst=module)
        elif self._module_state:
            module.load_state_dict(self._module_state, strict=False)

    def _read(self, field: str, name: str, rows: Rows) -> Chunks:
        shard = self.shards[name]
        return self.source.read(field, self.source.parameters[name], rows, shard.start, shard.stop)

    def _renamed(self, selected: RowsByName) -> RowsByName:
        return {self.shards[name].name: rows for name, rows in selected.items()}
