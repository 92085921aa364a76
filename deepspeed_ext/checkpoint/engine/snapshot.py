"""Collects the data that one rank puts into a checkpoint, and the manifest's description of it."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from deepspeed.accelerator import get_accelerator

from ...compat import Engine
from ...distributed.collectives import sum_unsigned
from ...distributed.comparing import ToCompare
from ...errors import CheckpointError
from ...model import adapters
from ...selection import Part, TensorInfo, by_name
from ...state.cohort_store import Status
from ...state.shard import Shard, edits_of
from ..export.layer_kinds import layer_kinds
from ..format import schema
from ..format.array import Array
from ..format.buffers import plain_other_state
from ..format.dtypes import FLOAT_NAMES, STORABLE
from ..format.fingerprint import MODULUS, fingerprint_text
from ..format.object_state import to_plain
from ..format.schema import array_key
from ..format.values import Encoder
from ..storage import directory
from ..storage.directory import StrPath
from ..storage.writer import RankWriter
from . import engine_state
from .arrays import edited_master_array, unpadded, weight_array
from .base_weights import remainder_fingerprint
from .cohort_records import SavedCohorts
from .context import CheckpointContext
from .open_window import SavedWindow


class SaveOptions:
    """Takes the arguments of DeepSpeed's ``save_checkpoint``. They are checked later, inside a vote."""

    def __init__(
        self,
        engine: Engine,
        save_dir: StrPath,
        tag: object = None,
        client_state: Any = None,
        save_latest: bool = True,
        exclude_frozen_parameters: bool = False,
    ) -> None:
        self.tag = f"global_step{engine.global_steps}" if tag is None else str(tag)
        self.directory, self.client_state = save_dir, client_state
        self.latest, self.exclude_base = save_latest, exclude_frozen_parameters

    def checked_directory(self) -> Path:
        """Raises if any of the arguments is wrong."""
        if not isinstance(self.directory, str | os.PathLike) or not os.fspath(self.directory):
            raise CheckpointError(f"save_dir is the path of a folder, not {self.directory!r}")
        if not isinstance(self.client_state, Mapping | None):
            raise CheckpointError(f"client_state is a dict, not a {type(self.client_state).__name__}")
        directory.check_tag(self.tag)
        return Path(self.directory).absolute()

    def encode_client_state(self, encoder: Encoder, model: torch.nn.Module) -> Any:
        return encoder.encode(to_plain(dict(self.client_state or {}), "client_state", model=model), "client_state")

    def to_compare(self) -> ToCompare:
        return {
            "the tag": self.tag,
            "save_latest": str(bool(self.latest)),
            "exclude_frozen_parameters": str(bool(self.exclude_base)),
        }


def encode_module_state(encoder: Encoder, model: torch.nn.Module) -> Any:
    return encoder.encode(plain_other_state(model), "the model's state_dict()")


def whole_parameter(shard: Shard, **flags: Any) -> schema.Parameter:
    """Returns the record of a parameter whose weights are stored as one array in their own dtype."""
    return schema.parameter_record(shard.info.names, shard.info.shape, shard.weights.dtype, **flags)


class Snapshot:
    """The ``Content`` of an engine that trains. It refers to the live tensors, and neither copies nor changes them."""

    def __init__(self, context: CheckpointContext, options: SaveOptions, window: SavedWindow) -> None:
        context.check_partitioning()
        job = context.job
        job.condition.require_sound()
        self._context, self._job, self._options = context, job, options
        self._store, self._window = job.state.store, window
        get_accelerator().synchronize()
        self._edited = self._edited_shards()

        self._buffers, self._small = Encoder("buffer"), Encoder("value")
        engine = engine_state.capture(job) | {"configured_patterns": context.configured.patterns}
        self._values = {
            "engine": self._small.encode(engine, "the engine's state"),
            "client": options.encode_client_state(self._small, job.engine.module),
        }
        if window.record:
            self._values["gradients"] = self._small.encode(window.local, "the gradients")
        self._cohorts = SavedCohorts(job)
        self._with_frozen_state = self._store.frozen_parts().keys()
        # Work on all of the model's tensors is left to examine_the_rest, which runs while the disk is busy.
        self._weights = {tensor: self._weight_arrays(job.state.shards[tensor]) for tensor in job.state.active}
        self._aliases: dict[str, str] = {}
        self._frozen_state: list[Array] = []
        self._omitted: dict[TensorInfo, str] = {}
        self._base: dict[TensorInfo, int] = {}
        """The tensors that are still the base model's, and their fingerprints if they are to be omitted."""
        self._remainders: dict[TensorInfo, tuple[int, int]] = {}
        """The recorded fingerprint of each remainder, and the present one if it is to be omitted."""

    def to_compare(self) -> ToCompare:
        return {
            **self._job.backend.describe_passes(),
            **self._job.auto_refresh.changed_flags(),
            "checkpoint.frozen_dtype": str(self._job.config.checkpoint.frozen_dtype),
        }

    def write_what_trains(self, writer: RankWriter) -> None:
        weights = [self._weights[tensor][part] for tensor, part in self._job.state.active.items()]
        self._context.checksums.fill_in(weights)
        writer.write_changed(
            "optimizer", [*self._state_arrays(active=True), *self._window.reduced, *self._small.arrays]
        )
        writer.write_changed("trainable", weights)

    def examine_the_rest(self) -> None:
        """Hashes the frozen state, to find what has changed all the same and what is still the base model's."""
        context, job = self._context, self._job
        self._values["module"] = encode_module_state(self._buffers, job.engine.module)
        self._weights = {t: self._weights.get(t) or self._weight_arrays(shard) for t, shard in job.state.shards.items()}
        of_adapters = adapters.adapter_names(job.engine.module)
        never_base = job.index.non_base.keys() | {tensor for tensor in job.index.catalog if tensor.name in of_adapters}
        exact = {
            tensor: self._as_it_is(shard) for tensor, shard in job.state.shards.items() if tensor not in never_base
        }
        frozen = [array for _, array in self._frozen_weights()]
        context.checksums.fill_in(dict.fromkeys([*frozen, *exact.values(), *self._buffers.arrays]))
        self._frozen_state = self._state_arrays(active=False)
        context.checksums.end_save()
        for tensor, array in exact.items():
            if context.base.holds(shard := job.state.shards[tensor], array):
                self._base[tensor] = context.base.fingerprint(shard) if self._options.exclude_base else 0
        for tensor, changeable in job.index.non_base.items():
            recorded = context.base.recorded_remainder(shard := job.state.shards[tensor])
            if recorded is not None and tensor.name not in of_adapters:
                present = remainder_fingerprint(shard, changeable) if self._options.exclude_base else 0
                self._remainders[tensor] = recorded, present

    def settle_base(self) -> None:
        """A tensor or a remainder is the base model's if every shard of it is. Call it on every rank."""
        job, tensors = self._job, list(self._weights)
        terms = (
            (t not in self._base, self._base.get(t, 0), t not in self._remainders, *self._remainders.get(t, (0, 0)))
            for t in tensors
        )
        sums = iter(sum_unsigned(self._context.group, [term for own in terms for term in own]))
        self._base, self._remainders, unchanged = {}, {}, []
        for tensor, changed, fingerprint, unknown, recorded, present in zip(tensors, *[sums] * 5, strict=True):
            if not changed:
                self._base[tensor] = fingerprint
                if self._options.exclude_base:
                    self._omitted[tensor], self._weights[tensor] = fingerprint_text(fingerprint), {}
            elif not unknown:
                self._remainders[tensor] = recorded, present
                if self._options.exclude_base and (recorded - present) % MODULUS == 0:
                    unchanged.append((tensor, job.index.non_base[tensor], fingerprint_text(recorded)))
        context = self._context
        lacking = (
            context.base_files.lacking(job.index.model, unchanged, context.group, context.rank) if unchanged else ()
        )
        for tensor, changeable, text in unchanged:
            if tensor in lacking:
                del self._remainders[tensor]
            else:
                self._omitted[tensor] = text
                self._weights[tensor] = self._weight_arrays(job.state.shards[tensor], changeable)

    def write_the_rest(self, writer: RankWriter) -> str:
        weights = [array for _, array in self._frozen_weights()]
        writer.write_the_rest([*weights, *self._frozen_state, *self._buffers.arrays])
        return writer.finish(self._aliases, self._cohorts.states, self._values)

    def manifest_fields(self) -> dict[str, Any]:
        job, index = self._job, self._job.index
        restrictions, layers, parameters = index.flags.restrictions, layer_kinds(index.model), []
        for tensor, shard in job.state.shards.items():
            recorded = fingerprint_text(self._remainders[tensor][0]) if tensor in self._remainders else None
            record = schema.parameter_record(
                tensor.names,
                tensor.shape,
                shard.weights.dtype,
                tuple((part, array.dtype) for part, array in self._weights[tensor].items()),
                fingerprint=self._omitted.get(tensor),
                base=tensor in self._base,
                reached=tensor in index.non_base,
                changeable=None if recorded is None else index.non_base[tensor],
                base_fingerprint=recorded,
                layer=layers.get(tensor.param),
                requires_grad=shard.param.requires_grad,
                restriction=restrictions.get(tensor),
                group=index.groups.get(tensor),
            )
            parameters.append(record)
        return {
            "counters": engine_state.counters_of(job.engine, self._window.unfinished_micro_steps),
            "window": self._window.record,
            "optimizer": type(job.state.optimizer).__name__,
            "parameters": parameters,
            "trainable": by_name(job.state.active),
            "configured": self._context.configured.parts,
            "cohorts": self._cohorts.records,
            "schedule_baseline": by_name(job.switcher.source.baseline),
            "history": index.history.record(),
            "importance": job.schedule_state.record(),
            "routing": job.schedule_state.routing.record(),
        }

    def _edited_shards(self) -> set[Shard]:
        """Returns the shards with weights that may be edited. Their masters stay, since the edit may yet be undone."""
        shards = [self._job.state.shards[tensor] for tensor in self._job.state.active]
        same_dtype = {shard for shard in shards if shard.weights.dtype == self._store.master_dtype}
        others = [shard for shard in shards if shard not in same_dtype]
        return same_dtype | edits_of(others).changed()

    def _frozen_weights(self) -> Iterator[tuple[TensorInfo, Array]]:
        active = self._job.state.active
        for tensor, parts in self._weights.items():
            yield from ((tensor, array) for part, array in parts.items() if part != active.get(tensor))

    def _as_it_is(self, shard: Shard) -> Array:
        """Returns the whole shard in its own dtype. If the save has that array already, it is hashed only once."""
        array = self._weights[shard.info].get(shard.info.whole)
        if array is not None and array.dtype == shard.weights.dtype:
            return array
        return Array.of(shard.name, unpadded(shard))

    def _state_arrays(self, active: bool) -> list[Array]:
        """Returns the masters and moments of the active cohorts, or else of the kept and parked ones."""
        arrays, masters = [], {}
        for cohort, status in self._store.cohorts.items():
            if (status is Status.ACTIVE) != active:
                continue
            arrays += self._cohorts.other_arrays[cohort]
            fields = schema.state_fields(cohort.master, cohort.state.moments)
            for shard, piece in cohort.pieces.items():
                own = [Array.of(array_key(f, shard.name, piece.part), piece.of(flat)) for f, flat in fields.items()]
                if active and shard in self._edited:
                    own[0] = edited_master_array(shard, piece.part, piece.of(cohort.master))
                masters[own[0]] = self._weights[shard.info].get(piece.part)
                arrays += own
        self._context.checksums.fill_in(arrays)
        for master, weight in masters.items():
            # In an fp32 model the master equals the weights, and is stored as an alias of them.
            if weight and weight.count and weight.dtype == master.dtype and weight.checksums == master.checksums:
                self._aliases[master.key] = weight.key
        return [array for array in arrays if array.key not in self._aliases]

    def _weight_arrays(self, shard: Shard, stored: Part | None = None) -> dict[Part, Array]:
        job, dtype = self._job, shard.weights.dtype
        if dtype not in STORABLE:
            raise CheckpointError(f"{shard.name} has the dtype {dtype}, which a checkpoint cannot hold")
        active = job.state.active.get(shard.info)
        narrow = job.config.checkpoint.frozen_dtype
        frozen = (stored or shard.info.whole) - active
        # A thaw would take a narrowed weight for an edit, and rebuild the kept master from it.
        narrows = narrow is not None and dtype == FLOAT_NAMES["fp32"] and shard.info not in self._with_frozen_state
        parts = ((frozen, FLOAT_NAMES[str(narrow)] if narrows else dtype), (active, dtype))
        return {part: weight_array(shard, part, stored_as) for part, stored_as in parts if part}
