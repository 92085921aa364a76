"""Seeded random shapes, row sets and dtypes on a real engine."""

import random

import pytest
import torch
from torch import nn

from tests.support.engines import BF16, FP16, device
from tests.support.models import seeded
from tests.support.twin import Twin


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
