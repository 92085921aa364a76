"""Param groups that are added in mid-run work as in PyTorch."""

import pytest
import torch
import torch.distributed as dist
from torch.optim.lr_scheduler import ExponentialLR, LambdaLR

import deepspeed_ext as dsx
from tests.support.engines import (
    OFFLOAD_OPTIMIZER,
    adamw,
    device,
    initialize,
    make_config,
    our_warnings,
    raises_everywhere,
)
from tests.support.layers import assert_equals_unsharded, layers, moved, train, train_unsharded

pytestmark = pytest.mark.every_stage


def first_layer(model):
    model.requires_grad_(False)[0].requires_grad_(True)
    return adamw(model[0].parameters())


def start(seed=0, scheduler=None, **zero):
    optimizer = first_layer(model := layers(seed))
    config = make_config(zero=zero, zero_force_ds_cpu_optimizer=False)
    return initialize(model, config, optimizer, lr_scheduler=scheduler and scheduler(optimizer))


def add_layer(model, optimizer):
    optimizer.add_param_group({"params": model[2].requires_grad_(True).parameters(), "lr": 1e-3})


@pytest.mark.every_stage(1, how="ours")
@pytest.mark.ranks(2)
@pytest.mark.parametrize("how", ["inner", "ours", "after the thaw"])
def test_an_added_group_has_its_own_rate_also_after_a_resume(how, tmp_path):
    def decay(optimizer):
        return ExponentialLR(optimizer, 0.9)

    engine, plain = start(scheduler=decay), layers().to(device())
    scheduler = decay(optimizer := first_layer(plain))
    train(engine, 2)
    engine.save_checkpoint(tmp_path, "before")
    if how == "after the thaw":
        dsx.set_trainable(engine, ["0", "2"])
    add_layer(engine.module, engine.optimizer if how == "ours" else engine.basic_optimizer)
    train(engine, 2)
    engine.save_checkpoint(tmp_path, "after")

    train_unsharded(plain, optimizer, range(2), scheduler)
    add_layer(plain, optimizer)
    train_unsharded(plain, optimizer, range(2, 6), scheduler)
    resumed = start(seed=1, scheduler=decay)
    resumed.load_checkpoint(tmp_path, "after")
    engine.load_checkpoint(tmp_path, "before")
    assert len(engine.optimizer.param_groups) == 1
    add_layer(engine.module, engine.optimizer)
    for run, steps in ((resumed, 2), (engine, 4)):
        train(run, steps)
        assert_equals_unsharded(run, plain)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("zero", [{}, OFFLOAD_OPTIMIZER], ids=["device", "offload"])
def test_a_tensor_that_moves_to_another_group_keeps_its_state(zero):
    engine, plain = start(**zero), layers().to(device())
    optimizer = first_layer(plain)
    train(engine, 2)
    train_unsharded(plain, optimizer, range(2))
    engine.optimizer.add_param_group({"params": [engine.module[0].bias], "lr": 0.1})
    optimizer.add_param_group({"params": [optimizer.param_groups[0]["params"].pop()], "lr": 0.1})
    engine.optimizer.param_groups[1]["params"].append(engine.module[3].bias)  # it is still frozen
    optimizer.param_groups[1]["params"].append(plain[3].bias)
    for steps in (range(2, 3), range(3, 5)):
        train(engine, len(steps))
        train_unsharded(plain, optimizer, steps)
        for model in (engine.module, plain):
            model[3].bias.requires_grad_(True)
    assert_equals_unsharded(engine, plain)


@pytest.mark.ranks(2)
def test_a_scheduler_that_lacks_the_new_group_is_warned_of_and_its_failure_ends_the_run():
    engine = start(scheduler=lambda optimizer: LambdaLR(optimizer, lambda _: 1.0))
    add_layer(engine.module, engine.optimizer)
    with our_warnings() as messages, pytest.raises(ValueError, match="zip"):
        train(engine)
    assert len(messages) == 1 and "added after the LambdaLR" in messages[0]
    with raises_everywhere(dsx.DeepSpeedExtError, "failed after the update.*Load a checkpoint"):
        engine.step()


@pytest.mark.ranks(2)
def test_groups_that_cannot_be_followed_are_refused(stage):
    engine = start()
    groups = engine.optimizer.param_groups
    if dist.get_rank() == 0:
        engine.optimizer.add_param_group({"params": []})
    with raises_everywhere(dsx.RankMismatchError, "the number of param groups" if stage == 3 else "param groups"):
        train(engine)
    engine.optimizer.zero_grad()
    del groups[1:]
    engine.optimizer.add_param_group({"params": [torch.nn.Parameter(torch.ones(5))]})
    with raises_everywhere(dsx.UnsupportedError, "not a parameter of the model"):
        train(engine)
    groups[1]["params"].clear()
    train(engine)
    groups.reverse()
    with raises_everywhere(dsx.SwitchError, "removed or reordered"):
        train(engine)
    groups.reverse()
    assert list(moved(engine)) == ["0.weight", "0.bias"]
