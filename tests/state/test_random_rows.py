"""Seeded random shapes, row sets and dtypes on a real engine."""

import random
from functools import partial

import pytest
import torch
from torch import nn

from tests.support.engines import BF16, FP16, adamw, device
from tests.support.models import seeded
from tests.support.twin import Twin

pytestmark = pytest.mark.every_stage


class Tensors(nn.Module):
    def __init__(self, shapes):
        super().__init__()
        for index, shape in enumerate(shapes):
            self.register_parameter(f"t{index}", nn.Parameter(torch.randn(shape)))

    def batch(self, *seeds):
        return torch.rand(2, generator=seeded(*seeds)).to(device())

    def forward(self, inputs):
        return sum((param.float() * inputs[0] + inputs[1]).sin().mean() for param in self.parameters())


def random_patterns(rng, shapes):
    patterns = []
    for index in rng.sample(range(len(shapes)), rng.randint(1, len(shapes))):
        rows = rng.sample(range(shapes[index][0]), rng.randint(1, shapes[index][0]))
        patterns.append(f"t{index}[{','.join(map(str, rows))}]")
    return patterns


@pytest.mark.every_stage(0, seed=0, world_size=3)
@pytest.mark.every_stage(1, seed=1, world_size=3)
@pytest.mark.every_stage(2, seed=2, world_size=3)
@pytest.mark.ranks(1, 2, 3)
@pytest.mark.parametrize("seed", range(6))
def test_random_rows(seed, world_size):
    rng = random.Random(seed * 10 + world_size)
    shapes = [[rng.randint(1, 12), *(rng.randint(1, 5) for _ in range(rng.randint(0, 3)))] for _ in range(3)]
    twin = Twin(random_patterns(rng, shapes), make=lambda: Tensors(shapes), **[{}, BF16, FP16][seed % 3])
    for _ in range(6):
        twin.train()
        twin.select(random_patterns(rng, shapes), rng.choice(["drop", "keep", "offload"]))
    twin.train()


@pytest.mark.ranks(3)
@pytest.mark.parametrize("on_freeze", ["keep", "offload"])
@pytest.mark.parametrize(
    ("optimizer", "merges"),
    [(adamw, True), (partial(torch.optim.SGD, lr=0.1, momentum=0.9), True), (torch.optim.NAdam, False)],
    ids=["AdamW", "SGD", "NAdam"],
)
def test_rows_that_keep_changing_have_one_cohort_for_each_step_count(on_freeze, optimizer, merges):
    rng, shapes = random.Random(0), [[40, 2], [25, 3]]
    twin = Twin(["t0"], make=lambda: Tensors(shapes), optimizer=optimizer)
    for _ in range(8):
        twin.train()
        twin.select([f"t{index}{rng.sample(range(shape[0]), 12)}" for index, shape in enumerate(shapes)], on_freeze)
    cohorts = twin.engine.optimizer._job.state.store.cohorts
    kinds = [(status, cohort.steps, shard) for cohort, status in cohorts.items() for shard in cohort.pieces]
    assert (len(set(kinds)) == len(kinds)) == merges
    twin.select(["*"])
    twin.train()
