"""The rules of saving and loading that need no process group."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

import deepspeed_ext as dsx
from deepspeed_ext import ops
from deepspeed_ext.backends.replicated.shard import WholeShard
from deepspeed_ext.checkpoint.engine.arrays import Packed, weight_array
from deepspeed_ext.checkpoint.engine.base_weights import BaseWeightTracker
from deepspeed_ext.checkpoint.engine.optimizer_state import OptimizerFit
from deepspeed_ext.checkpoint.storage.reader import SavedState
from deepspeed_ext.distributed.shard_math import Partition
from deepspeed_ext.selection import Catalog
from deepspeed_ext.state.checksums import Checksums

pytestmark = pytest.mark.every_stage


@pytest.mark.parametrize("chunk", [1, 2, 4, 6])
def test_packed_rows_are_read_and_written_in_chunks_of_any_size(chunk):
    flat = torch.zeros(10)
    packed, values = Packed(flat, ops.RunTable([(1, 2), (4, 3), (9, 1)])), torch.arange(1.0, 7)
    packed.fill((start, values[start : start + chunk]) for start in range(0, 6, chunk))
    assert flat.tolist() == [0, 1, 2, 0, 3, 4, 5, 0, 0, 6]
    assert torch.cat([packed.get(start, min(start + chunk, 6)) for start in range(0, 6, chunk)]).equal(values)


def test_an_edit_that_leaves_no_trace_ends_the_base_weights_of_its_rank_only():
    model, tracker = nn.Linear(4, 4), BaseWeightTracker()
    shard = WholeShard(Catalog.of(model).tensors["weight"], Partition(0, 2), Checksums(), is_watched=False)
    tracker.begin(shard)
    model.weight.data[3] += 1
    assert tracker.holds(shard, weight_array(shard, shard.info.whole, torch.float32))
    model.weight.data[0] += 1
    BaseWeightTracker().begin(shard)  # a later engine does not take the edit for its base
    assert not tracker.holds(shard, weight_array(shard, shard.info.whole, torch.float32))


def fit(saved_class, optimizer, groups=None):
    parameters = [SimpleNamespace(group=0)]
    manifest = SimpleNamespace(optimizer=saved_class, cohorts=[], parameters=parameters, world_size=2, version=3)
    groups = groups or [{"lr": 0.5, "fused": True, "amsgrad": True}]
    return OptimizerFit(SimpleNamespace(manifest=manifest, path="run"), {"param_groups": groups}, optimizer, 1)


def test_saved_options_are_restored_but_not_those_of_the_machine_or_of_another_adam():
    optimizer = torch.optim.AdamW([{"params": []}])
    fit("FusedAdam", optimizer).restore_groups()
    assert [optimizer.param_groups[0][key] for key in ("lr", "fused", "amsgrad")] == [0.5, None, False]


def test_state_of_another_kind_of_optimizer_is_refused():
    with pytest.raises(dsx.CheckpointError, match="is that of SGD, and the engine has AdamW"):
        fit("SGD", torch.optim.AdamW([{"params": []}]))


def test_state_that_is_not_by_element_fits_only_the_saved_shards():
    states = [SavedState({}, {"norm": torch.tensor(float(rank))}) for rank in range(2)]
    with pytest.raises(dsx.CheckpointError, match="fits only the 2 shards"):
        fit("Adafactor", torch.optim.Adafactor([{"params": []}])).merge(states, ["weight"])
