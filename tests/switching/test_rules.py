"""The rules of switching, each in its simplest case."""

import pytest
import torch
from torch import nn

import deepspeed_ext as dsx
from tests.support.engines import device, initialize, make_config
from tests.support.models import build, seeded

pytestmark = [pytest.mark.every_stage, pytest.mark.ranks(1)]


def layers():
    return nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)))


def loss_of(model, seed=0):
    return model(torch.randn(5, 4, generator=seeded(seed)).to(device())).square().mean()


def start(model, **block):
    return initialize(model, make_config(block))


def train(engine):
    engine.backward(loss_of(engine))
    engine.step()


def trainable(engine):
    return [tensor.name for tensor in dsx.summary(engine).trainable]


def test_a_change_tells_joining_from_resuming():
    engine = start(build(layers), trainable=["0.weight[:2]"], on_freeze="keep")
    train(engine)
    assert dsx.set_trainable(engine, ["1.bias"]) == dsx.Change(joined=("1.bias",), left=("0.weight[0:2]",))
    assert dsx.set_trainable(engine, ["0.weight"]) == dsx.Change(("0.weight[2:4]",), ("0.weight[0:2]",), ("1.bias",))
    assert not dsx.set_trainable(engine, ["0.weight"])


def test_a_refused_switch_changes_nothing():
    engine = start(model := build(layers), trainable=["0"])
    engine.backward(loss_of(engine))
    with pytest.raises(dsx.SwitchError, match="middle of an accumulation window"):
        dsx.set_trainable(engine, ["1"])
    engine.step()
    with pytest.raises(dsx.SwitchError, match="would be empty"):
        dsx.set_trainable(engine, ["0", "!0"])
    assert [name for name, param in model.named_parameters() if param.requires_grad] == trainable(engine)
    assert trainable(engine) == ["0.weight", "0.bias"]


@pytest.mark.every_stage(0, 1, 2)
def test_a_freeze_inside_a_window_waits_and_a_thaw_is_refused():
    engine = start(model := build(layers), trainable=["0", "1"])
    engine.backward(loss_of(engine))
    model[0].requires_grad_(False)
    engine.backward(loss_of(engine))
    model[2].requires_grad_(True)
    with pytest.raises(dsx.SwitchError, match=r"turned on for 2\.weight"):
        loss_of(model)
    model[2].requires_grad_(False)
    before = dsx.full_state_dict(engine)["0.weight"]
    engine.step()
    assert not torch.equal(dsx.full_state_dict(engine)["0.weight"], before)
    loss_of(model)
    assert trainable(engine) == ["1.weight", "1.bias"]


def test_a_schedule_owns_the_flags():
    schedule = {"type": "badam", "every": 1, "blocks": [["0"], ["2"]], "order": "ascending"}
    engine = start(model := build(layers), schedule=schedule)
    trained = []
    for _ in range(3):
        model.requires_grad_(True)
        train(engine)
        trained.append(trainable(engine)[0])
    assert trained == ["0.weight", "2.weight", "0.weight"]
    with pytest.raises(dsx.SwitchError, match="a schedule decides"):
        dsx.set_trainable(engine, ["1"])
