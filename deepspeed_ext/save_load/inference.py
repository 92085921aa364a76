"""``load_checkpoint`` for an engine with no optimizer, such as frameworks build to validate or predict."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator

from .. import compat
from ..checkpoint import adapters
from ..checkpoint.directory import StrPath
from ..checkpoint.provenance import mark_created
from ..checkpoint.reader import Reader
from ..config import CheckpointConfig
from ..distributed.agreement import agree
from ..distributed.collectives import sum_unsigned
from ..errors import CheckpointError, warn
from ..selection import Catalog
from ..state.shard import Shard
from ..unsharded.model_access import ModelAccess
from . import engine_state
from .locating import OPERATION, locate, partly_loaded
from .weights import LoadOptions, WeightLoad


class _Weights(Shard):
    @property
    def weights(self) -> torch.Tensor:
        return compat.local_weights(self.param).detach().view(-1)


def load_weights(
    engine: compat.Engine, settings: CheckpointConfig, directory: StrPath, tag: str | None, options: LoadOptions
) -> tuple[str, dict[Any, Any]] | tuple[None, None]:
    """Call it on every rank. The model may be sharded or whole."""
    group, model = engine.seq_data_parallel_group, engine.module
    access = ModelAccess(model, compat.optimizer_of(model) or engine.optimizer)
    found = locate(group, directory, tag, {}, engine.use_node_local_storage())
    if found is None:
        return None, None
    path, manifest = found

    def plan() -> tuple[Reader, int, WeightLoad, dict[Any, Any]]:
        if manifest is None:
            raise CheckpointError(f"{path} is a checkpoint of ours on some ranks, and not on the first")
        access.check_writable("load a checkpoint")
        access.check_shards(OPERATION)
        reader = Reader(path, manifest)
        rank = dist.get_rank(group) if reader.manifest.world_size == dist.get_world_size(group) else 0
        tensors, whole = Catalog.of(model).tensors, compat.Partition(0, 1)
        shards = {
            name: _Weights(tensors[name], param, compat.partition_of(param) if compat.is_sharded(param) else whole)
            for name, param in model.named_parameters()
        }
        weights = WeightLoad(reader, rank, model, shards, options, settings.check_base)
        return reader, rank, weights, reader.value(rank, "client")

    reader, rank, weights, client_state = agree(group, OPERATION, plan)
    fingerprints = sum_unsigned(group, weights.fingerprints) if access.params else weights.fingerprints
    agree(group, OPERATION, lambda: weights.verify(fingerprints))
    access.release()

    def apply() -> None:
        with partly_loaded(path):
            weights.write()
            for param in access.params:
                compat.drop_copies(param)
            adapters.activate(model, reader.manifest.active_adapters)
            weights.write_other_state()
            mark_created(model, [s.name for name, s in weights.shards.items() if not reader.parameters[name].base])
            if options.progress:
                engine_state.restore_counters(engine, reader.manifest.counters)
            get_accelerator().synchronize()  # the all-gather stream does not wait for the one that wrote the shards

    agree(group, OPERATION, apply)
    if weights.match.missing or weights.match.unexpected:
        warn(f"{path} was loaded in part: {weights.match.describe()}")
    return str(reader.entry_point(rank)), client_state
