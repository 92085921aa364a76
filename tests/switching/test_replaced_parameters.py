"""A parameter that replaces another takes over its name's settings, and one that is removed is freed."""

import gc
import weakref

import pytest
import torch
from torch import nn

import deepspeed_ext as dsx
from tests.support.engines import device, initialize, make_config, weights
from tests.support.importance import schedule_state
from tests.support.models import build

pytestmark = [pytest.mark.ranks(1), pytest.mark.stages(2)]


def start(**block):
    model = build(lambda: nn.Sequential(*(nn.Linear(6, 6, bias=False) for _ in range(3))))
    return initialize(model, make_config(block), lambda params: torch.optim.Adam(params, lr=1e-3))


def train(engine):
    engine.backward(engine(torch.ones(2, 6, device=device())).sum())
    engine.step()


def test_a_smaller_replacement_keeps_the_factors_of_the_rows_that_remain():
    engine = start(lr_scale={"2.weight[2:6]": 0.01})
    engine.module[2] = nn.Linear(6, 4, bias=False, device=device())
    before = weights(engine.module)["2.weight"]
    train(engine)
    moved = (weights(engine.module)["2.weight"] - before).abs().amax(dim=1)
    assert moved.tolist() == pytest.approx([1e-3, 1e-3, 1e-5, 1e-5], rel=0.02)


def test_a_replacement_keeps_the_importance_of_its_name():
    engine = start(schedule={"type": "importance", "every": 1, "fraction": 0.4, "blocks": ["0", "1", "2"]})
    for _ in range(3):
        train(engine)
    averages = schedule_state(engine)["averages"]
    engine.module[1].weight = nn.Parameter(engine.module[1].weight.detach().clone())
    engine.optimizer.refresh_trainable()
    assert len(averages) == 3 and schedule_state(engine)["averages"] == averages


@pytest.mark.parametrize("history", ["a load", "a drop", "lr_scale"])
def test_a_removed_parameter_is_freed(history, tmp_path):
    engine = start(lr_scale={"2.weight[:2]": 0.5} if history == "lr_scale" else {})
    train(engine)
    if history == "a load":
        engine.save_checkpoint(tmp_path)
        engine.load_checkpoint(tmp_path)
    if history == "a drop":
        dsx.set_trainable(engine, ["0"])
    removed = weakref.ref(engine.module[2].weight)
    del engine.module[2]
    train(engine)
    gc.collect()
    assert removed() is None
