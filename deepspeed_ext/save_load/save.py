"""``save_checkpoint``. Each rank works alone, and the ranks agree between the steps of Note [Commit]."""

from __future__ import annotations

import os
import secrets
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from deepspeed.accelerator import get_accelerator

from ..checkpoint import adapters, directory, hugging_face, schema
from ..checkpoint.buffers import other_state
from ..checkpoint.directory import Staging, StrPath
from ..checkpoint.dtypes import FLOAT_NAMES, SAFETENSORS_NAMES
from ..checkpoint.fingerprint import fingerprint_text
from ..checkpoint.schema import MASTER, WEIGHT, array_key, moment_field
from ..checkpoint.scripts import install_scripts
from ..checkpoint.values import Encoder
from ..checkpoint.writer import Array, RankWriter
from ..distributed.agreement import ToCompare, agree
from ..distributed.collectives import broadcast_object, gather_objects, sum_unsigned
from ..errors import CheckpointError, warn
from ..selection import NO_ROWS, Rows
from ..state.cohort import Cohort
from ..state.cohort_store import Status
from ..state.shard import Shard
from . import engine_state
from .arrays import weight_array
from .context import CheckpointContext
from .file_layout import file_numbers

_OPERATION = "save_checkpoint"


@dataclass(frozen=True)
class SaveOptions:
    """The arguments of ``save_checkpoint``."""

    directory: StrPath
    tag: str
    client_state: Any
    latest: bool
    exclude_base: bool


def save(context: CheckpointContext, options: SaveOptions) -> None:
    job = context.job
    job.auto_refresh.before_save()
    snapshot = agree(context.group, _OPERATION, lambda: _Snapshot(context, options), _Snapshot.to_compare)
    snapshot.settle_base()
    staging = Staging(snapshot.directory, options.tag, broadcast_object(context.group, secrets.token_hex(8)))
    try:
        # Rank 0 goes first, so that it leads on its file system.
        agree(context.group, _OPERATION, staging.claim if context.rank == 0 else lambda: None)
        writer, index = agree(context.group, _OPERATION, lambda: _write(context, snapshot, staging, options.tag))
        indexes = gather_objects(context.group, index)
        agree(context.group, _OPERATION, lambda: _place(snapshot, staging, indexes))
        agree(context.group, _OPERATION, lambda: staging.commit(options.tag if options.latest else None))
    except BaseException:
        staging.abandon()
        raise
    # No rank returns before the folder has stopped changing.
    agree(context.group, _OPERATION, staging.tidy)
    context.history.add(staging.checkpoint / staging.data / directory.rank_name(context.rank), writer.stamps)
    if job.window.is_open:
        warn(
            "save_checkpoint was called in the middle of an accumulation window. The gradients received since the "
            "last step are not saved; a resume begins the window again"
        )


def _write(context: CheckpointContext, snapshot: _Snapshot, staging: Staging, tag: str) -> tuple[RankWriter, str]:
    if context.rank != 0:
        staging.claim()
        if staging.leads and not context.job.engine.use_node_local_storage():
            raise CheckpointError(
                f"{staging.directory} is not the folder that rank 0 saves to. Pass every rank the same one on a shared "
                "file system, or set checkpoint.use_node_local_storage in the DeepSpeed config"
            )
    sources = context.history.sources(directory.rank_directories(staging.directory, tag, context.rank))
    writer = RankWriter(staging.rank_directory(context.rank), sources)
    return writer, snapshot.write(writer)


def _place(snapshot: _Snapshot, staging: Staging, indexes: list[str]) -> None:
    if staging.leads:
        install_scripts(staging.directory)
        staging.place(schema.seal(snapshot.manifest(staging.data, indexes)))


def _describe_for_export(model: torch.nn.Module) -> schema.HuggingFace | None:
    try:
        return hugging_face.describe(model)
    except Exception as error:  # a resume does not need it, so it must not cost the checkpoint
        warn(f"the model's config cannot be saved ({error!r}), so deepspeed-ext export will write the weights alone")
        return None


class _Snapshot:
    """What this rank will write. It refers to the live tensors and copies none; making it touches no file."""

    def __init__(self, context: CheckpointContext, options: SaveOptions) -> None:
        if not isinstance(options.directory, str | os.PathLike) or not os.fspath(options.directory):
            raise CheckpointError(f"save_dir is the path of a folder, not {options.directory!r}")
        if not isinstance(options.client_state, Mapping | None):
            raise CheckpointError(f"client_state is a dict, not a {type(options.client_state).__name__}")
        directory.check_tag(options.tag)
        context.check_partitioning()
        job = context.job
        job.condition.require_sound()
        self._context, self._job, self._options = context, job, options
        self.directory = Path(options.directory).absolute()
        self._store = job.state.store
        self._store.follow_edits()
        get_accelerator().synchronize()

        # Buffers have a file of their own, because many never change.
        self._buffers, self._small = Encoder("buffer"), Encoder("value")
        self._values = {
            "module": self._buffers.encode(other_state(job.engine.module), "the model's state_dict()"),
            "engine": self._small.encode(engine_state.capture(job, context.first_groups), "the engine's state"),
            "client": self._small.encode(dict(options.client_state or {}), "client_state"),
        }
        self._states = [self._cohort_state(cohort) for cohort in self._store.cohorts]
        self._with_frozen_state = self._store.frozen_rows().keys()
        self._weights = {name: self._weight_arrays(shard) for name, shard in job.state.shards.items()}

        never_base = job.switcher.non_base | adapters.adapter_names(job.engine.module)
        self._base = {
            name: context.base.fingerprint(shard) if options.exclude_base else 0
            for name, shard in job.state.shards.items()
            if name not in never_base and context.base.holds(shard, list(self._weights[name].values()))
        }
        """The tensors that are still the base model's, and their fingerprints if they are to be omitted."""

    def to_compare(self) -> ToCompare:
        options = self._options
        return {
            "the tag": options.tag,
            "save_latest": str(bool(options.latest)),
            "exclude_frozen_parameters": str(bool(options.exclude_base)),
            "checkpoint.frozen_dtype": str(self._job.config.checkpoint.frozen_dtype),
        }

    def settle_base(self) -> None:
        """A tensor is the base model's if every shard of it is. Call it on every rank."""
        names = list(self._weights)
        sums = sum_unsigned(
            self._context.group, [n for name in names for n in (name not in self._base, self._base.get(name, 0))]
        )
        totals = zip(names, sums[::2], sums[1::2], strict=True)
        self._base = {name: fingerprint for name, changed, fingerprint in totals if not changed}

    def write(self, writer: RankWriter) -> str:
        active = self._job.state.active
        numbers = file_numbers({name: shard.size for name, shard in self._job.state.shards.items()})
        # What trains changes at every step, so it needs no more than one file.
        weights: dict[tuple[str, int], list[Array]] = defaultdict(list)
        for name, parts in self._weights.items():
            for rows, array in parts.items() if not self._omits(name) else ():
                weights[("trainable", 0) if rows == active.get(name) else ("frozen", numbers[name])].append(array)
        for (kind, _), arrays in weights.items():
            writer.add_file(kind, arrays)

        states: dict[tuple[str, int], list[Array]] = defaultdict(list)
        for cohort, status in self._store.cohorts.items():
            moments = cohort.moments()
            for shard, piece in cohort.pieces.items():
                arrays = states[("optimizer", 0) if status is Status.ACTIVE else ("kept", numbers[shard.name])]
                master = Array.of(array_key(MASTER, shard.name, piece.rows), piece.of(cohort.master))
                # In an fp32 model the master is the weights over again.
                if not writer.add_alias(master, array_key(WEIGHT, shard.name, piece.rows)):
                    arrays.append(master)
                for key, moment in moments.items():
                    arrays.append(Array.of(array_key(moment_field(key), shard.name, piece.rows), piece.of(moment)))
        for (kind, _), arrays in states.items():
            writer.add_file(kind, arrays)

        writer.add_file("buffers", self._buffers.arrays)
        writer.add_file("values", self._small.arrays)
        return writer.finish(self._states, self._values)

    def manifest(self, data: str, indexes: list[str]) -> schema.Manifest:
        context, job, switcher = self._context, self._job, self._job.switcher
        restrictions = switcher.restrictions
        parameters = [
            schema.Parameter(
                names=list(shard.info.names),
                shape=list(shard.info.shape),
                dtype=shard.weights.dtype,
                parts=[
                    schema.Part(rows=rows, dtype=array.dtype)
                    for rows, array in self._weights[name].items()
                    if not self._omits(name)
                ],
                fingerprint=fingerprint_text(self._base[name]) if self._omits(name) else None,
                base=name in self._base,
                reached=name in switcher.non_base,
                requires_grad=shard.param.requires_grad,
                restriction=restrictions.get(name),
                group=switcher.groups.get(name),
            )
            for name, shard in job.state.shards.items()
        ]
        cohorts = [
            schema.Cohort(
                status=status.name.lower(),  # type: ignore[arg-type]
                group=cohort.group,
                steps=cohort.steps,
                dtype=cohort.master.dtype,
                rows={shard.name: rows for shard, rows in cohort.rows.items()},
            )
            for cohort, status in self._store.cohorts.items()
        ]
        return schema.Manifest(
            data=data,
            world_size=context.world_size,
            indexes=indexes,
            counters=engine_state.counters(job),
            optimizer=type(job.state.optimizer).__name__,
            parameters=parameters,
            trainable=job.state.active,
            configured=context.configured,
            cohorts=cohorts,
            active_adapters=adapters.active_adapters(job.engine.module),
            hugging_face=_describe_for_export(job.engine.module),
        )

    def _omits(self, name: str) -> bool:
        return self._options.exclude_base and name in self._base

    def _weight_arrays(self, shard: Shard) -> dict[Rows, Array]:
        job, dtype = self._job, shard.weights.dtype
        if dtype not in SAFETENSORS_NAMES:
            raise CheckpointError(f"{shard.name} has the dtype {dtype}, which a checkpoint cannot hold")
        active = job.state.active.get(shard.name, NO_ROWS)
        narrow = job.config.checkpoint.frozen_dtype
        # A thaw would take a narrowed weight for an edit, and rebuild the kept master from it.
        narrows = narrow is not None and dtype == FLOAT_NAMES["fp32"] and shard.name not in self._with_frozen_state
        parts = ((shard.info.all_rows - active, FLOAT_NAMES[str(narrow)] if narrows else dtype), (active, dtype))
        return {rows: weight_array(shard, rows, stored) for rows, stored in parts if rows}

    def _cohort_state(self, cohort: Cohort) -> schema.CohortState | None:
        if not cohort.master.numel():
            return None
        moments = cohort.moments()
        other = {key: value for key, value in cohort.state.items() if key not in moments}
        return schema.CohortState(
            moments={key: moment.dtype for key, moment in moments.items()},
            other=self._small.encode(other, "the optimizer's state"),
        )
