"""Four linear layers in an engine, beside the same job in plain PyTorch. For tests that bring their own optimizer."""

import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

from tests.support.engines import device, weights
from tests.support.models import build, seeded
from tests.support.twin import TIGHT


def layers(seed=0):
    return build(lambda: nn.Sequential(*(nn.Linear(4, 4) for _ in range(4))), seed)


def inputs(step, rank=None):
    return torch.randn(3, 4, generator=seeded(step, dist.get_rank() if rank is None else rank)).to(device())


def train(engine, steps=1):
    dtype = next(engine.module.parameters()).dtype
    for _ in range(steps):
        engine.backward(engine(inputs(engine.global_steps).to(dtype)).square().mean())
        engine.step()


def train_unsharded(model, optimizer, steps, scheduler=None):
    """``steps`` is a range."""
    ranks = range(dist.get_world_size())
    for step in steps:
        optimizer.zero_grad()
        torch.stack([model(inputs(step, rank)).square().mean() for rank in ranks]).mean().backward()
        optimizer.step()
        if scheduler:
            scheduler.step()


def assert_equals_unsharded(engine, model):
    assert_close(weights(engine.module), {name: param.data for name, param in model.named_parameters()}, **TIGHT)


def moved(engine, steps=2, train=train):
    """Trains, and returns the rows that changed for each tensor in which any did."""
    before = weights(engine.module)
    train(engine, steps)
    changed = {name: (now != before[name]).view(len(now), -1).any(1) for name, now in weights(engine.module).items()}
    return {name: rows.nonzero().flatten().tolist() for name, rows in changed.items() if rows.any()}
