"""The checkpoints of an engine with no optimizer, such as a reference model's, or one that only validates."""

from __future__ import annotations

from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator

from ... import compat
from ...distributed.collectives import sum_unsigned
from ...distributed.comparing import ToCompare
from ...distributed.shard_math import Partition
from ...model import adapters
from ...model.provenance import mark_created
from ...runtime.coordinator import Coordinator
from ...selection import Catalog, TensorInfo
from ...state.shard import Shard
from ...unsharded.model_access import ModelAccess
from ..format.values import Encoder
from ..from_deepspeed.source import DeepSpeedCheckpoint
from ..storage.reader import Reader
from ..storage.writer import RankWriter
from . import engine_state
from .arrays import weight_array
from .context import SaveContext
from .locating import OPERATION, LoadOptions, LoadResult, locate, partly_loaded
from .save import not_nested, write
from .snapshot import SaveOptions, encode_module_state, whole_parameter
from .weights import WeightLoad

_contexts: WeakKeyDictionary[compat.Engine, SaveContext] = WeakKeyDictionary()


class _FrozenShard(Shard):
    @property
    def weights(self) -> torch.Tensor:
        flat = compat.local_weights(self.param).detach().view(-1)
        return flat if compat.is_sharded(self.param) else flat[self.start : self.stop]


def _shards(model: torch.nn.Module, of_whole: Partition) -> dict[TensorInfo, Shard]:
    """``of_whole`` is the partition to use for the parameters that ZeRO has not sharded."""

    def partition(param: torch.Tensor) -> Partition:
        return Partition.of(compat.group_of_parameter(param)) if compat.is_sharded(param) else of_whole

    return {tensor: _FrozenShard(tensor, partition(tensor.param)) for tensor in Catalog.of(model)}


def save_weights(engine: compat.Engine, options: SaveOptions) -> None:
    """Call it on every rank. No weight is known to be the base model's, so none is left out."""
    context = _contexts.setdefault(engine, SaveContext(engine))
    with not_nested():
        write(engine, context, options, lambda: _FrozenModel(engine, context, options))


class _FrozenModel:
    """The ``Content`` of a save in which nothing trains."""

    def __init__(self, engine: compat.Engine, context: SaveContext, options: SaveOptions) -> None:
        self._engine, self._context = engine, context
        model, self._small = engine.module, Encoder("value")
        ModelAccess(model, engine.optimizer).check_shards("save_checkpoint")
        get_accelerator().synchronize()
        self._shards = _shards(model, Partition(context.rank, context.world_size, context.group)).values()
        self._weights = [weight_array(s, s.info.whole, s.weights.dtype) for s in self._shards if s.info.whole]
        self._values = {
            "engine": self._small.encode({}, "the engine's state"),
            "client": options.encode_client_state(self._small, model),
            "module": encode_module_state(self._small, model),
        }

    def to_compare(self) -> ToCompare:
        return {}

    def write_what_trains(self, writer: RankWriter) -> None:
        writer.write_changed("other", self._small.arrays)

    def examine_the_rest(self) -> None:
        self._context.checksums.fill_in(self._weights)
        self._context.checksums.end_save()

    def settle_base(self) -> None:
        """There is no record of the base model."""

    def write_the_rest(self, writer: RankWriter) -> str:
        writer.write_the_rest(self._weights)
        return writer.finish({}, [], self._values)

    def manifest_fields(self) -> dict[str, Any]:
        counters, parameters = engine_state.counters_of(self._engine), list(map(whole_parameter, self._shards))
        return {"counters": counters, "optimizer": None, "parameters": parameters, "trainable": {}, "cohorts": []}


def load_weights(engine: compat.Engine, options: LoadOptions, check_base: bool) -> LoadResult:
    """Call it on every rank. The model may be sharded or whole."""
    group, model = engine.seq_data_parallel_group, engine.module
    access = ModelAccess(model, compat.optimizer_of(model) or engine.optimizer)
    found = locate(engine, options, {})
    if found is None:
        return None, None
    (path, manifest), coordinator = found, Coordinator(group)

    with coordinator.vote(OPERATION):
        access.check_writable("load a checkpoint")
        access.check_shards(OPERATION)
        reader = DeepSpeedCheckpoint(path, engine, with_optimizer=False) if manifest is None else Reader(path, manifest)
        rank = dist.get_rank(group) if reader.manifest.world_size == dist.get_world_size(group) else 0
        shards = _shards(model, Partition(0, 1))
        weights = WeightLoad(reader, rank, model, shards, options, check_base)
    fingerprints = sum_unsigned(group, weights.fingerprints) if access.params else weights.fingerprints
    with coordinator.vote(OPERATION):
        weights.verify(fingerprints)
    access.release()

    with coordinator.vote(OPERATION), partly_loaded(path):
        weights.write()
        for param in access.params:
            compat.drop_copies(param)
        adapters.activate(model, reader.manifest.active_adapters)
        weights.write_other_state()
        mark_created(model, [s.name for name, s in weights.shards.items() if not reader.parameters[name].base])
        if options.progress:
            engine_state.restore_counters(engine, reader.manifest.counters)
        get_accelerator().synchronize()  # the all-gather stream does not wait for the one that wrote the shards

    weights.warn_if_partial()
    return str(reader.entry_point(rank)), weights.client_state
