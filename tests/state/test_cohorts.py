"""Cohorts, slots and the update, for several ranks' shards in one process and with no process group."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from deepspeed_ext.backends.replicated.shard import WholeShard
from deepspeed_ext.distributed.shard_math import Partition
from deepspeed_ext.selection import Catalog, Factors, describe, intersect, resolve, subtract
from deepspeed_ext.state import cohort_store
from deepspeed_ext.state.checksums import Checksums
from deepspeed_ext.state.memory import StateOptions
from deepspeed_ext.state.rates import Rates
from deepspeed_ext.state.trainable_state import TrainableState
from deepspeed_ext.state.update_rule import UpdateRule
from tests.support.engines import adamw
from tests.support.models import build, seeded
from tests.support.reference import Reference

pytestmark = pytest.mark.every_stage


def tables():
    return nn.ParameterDict({name: torch.randn(5, 3) for name in "abc"})


class Rank:
    def __init__(self, model, rank=0, world_size=1, **options):
        self.catalog = Catalog.of(model)
        self.state = TrainableState(
            UpdateRule(adamw([{"params": []}])),
            StateOptions(device=torch.device("cpu"), **options),
            Rates(Factors({}, self.catalog), 0),
            listing=None,
            confirm=lambda: None,
        )
        partition, checksums = Partition(rank, world_size), Checksums()
        self.state.follow_model(self.catalog, lambda tensor: WholeShard(tensor, partition, checksums, is_watched=False))

    def select(self, patterns, on_freeze="keep"):
        state, target = self.state, resolve(patterns, self.catalog)
        thawing, frozen = subtract(target, state.active), state.store.frozen_parts()
        state.freeze(subtract(state.active, target), on_freeze)
        state.thaw(intersect(thawing, frozen), subtract(thawing, frozen), dict.fromkeys(target, 0), late=False)
        state.activate(target)
        state.store.merge_fragments()

    @torch.no_grad()
    def step(self, gradients):
        for shard in self.state.slots.by_shard:
            self.state.slots.write(shard, gradients[shard.name].flatten()[shard.start : shard.stop])
        squared_norm = self.state.squared_norms().sum()
        self.state.updater.update(1.0, self.state.store.find_edits())
        return squared_norm

    def cohorts(self):
        described = ((describe({s.info: r for s, r in c.parts.items()}), c) for c in self.state.store.cohorts)
        return sorted((rows, cohort.steps) for rows, cohort in described)


def gradients(seed=0):
    return dict(zip("abc", torch.randn(3, 5, 3, generator=seeded(seed)), strict=True))


@pytest.mark.parametrize("world_size", [1, 2, 4, 16])
@pytest.mark.parametrize("on_freeze", ["drop", "keep", "offload"])
def test_the_ranks_together_equal_pytorch(world_size, on_freeze):
    model, reference = build(tables), Reference(build(tables), adamw([{"params": []}]), lambda _: 0)
    ranks = [Rank(model, rank, world_size) for rank in range(world_size)]
    for seed, patterns in enumerate([["a", "b[1:4]"], ["a[::2]", "b"], ["c[4]"], ["*"], ["a[1]", "b[0]"]]):
        reference.select(patterns, on_freeze)
        for rank in ranks:
            rank.select(patterns, on_freeze)
        norm = sum(rank.step(gradients(seed)) for rank in ranks).sqrt()
        assert_close(norm.float(), reference.step(gradients(seed)))
        assert_close(model.state_dict(), reference.model.state_dict())
        assert all(rank.cohorts() == ranks[0].cohorts() for rank in ranks)


def test_fragments_are_merged_only_at_the_same_step_count():
    rank = Rank(build(tables))
    for patterns in (["a[0]"], ["a[1]"], ["a[1:3]"]):
        rank.select(patterns)
        rank.step(gradients())
    rank.select(["a[:3]"])
    assert rank.cohorts() == [("a[0,2]", 1), ("a[1]", 2)]


def test_a_cohort_is_closed_at_the_size_limit():
    rank = Rank(build(tables), cohort_size=20)
    rank.select(["*"])
    assert rank.cohorts() == [("a, b", 0), ("c", 0)]


def test_merging_does_not_size_a_cohort_that_shares_no_tensor(monkeypatch):
    rank = Rank(build(tables))
    for patterns in (["a"], ["b[0]"], ["b[:2]"]):
        rank.select(patterns)
    rank.select(["c"])
    rank.state.store.join(
        rank.state.by_shard(resolve(["b[3]"], rank.catalog)), {rank.catalog.tensors["b"]: 0}, late=False
    )
    rank.state.store.join(
        rank.state.by_shard(resolve(["b[4]"], rank.catalog)), {rank.catalog.tensors["b"]: 0}, late=False
    )
    sized, size = [], cohort_store._size
    monkeypatch.setattr(cohort_store, "_size", lambda rows: sized.extend(shard.name for shard in rows) or size(rows))
    rank.state.store.merge_fragments()
    assert sized == ["b", "b"]
    assert ("b[3:5]", 0) in rank.cohorts()
