"""What flags do under an empty block: as in PyTorch, and at the cost of what trains."""

import logging
import re

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import deepspeed_ext as dsx
from tests.support.engines import adamw, device, initialize, make_config, raises_everywhere, trainable_names
from tests.support.layers import assert_equals_unsharded, inputs, layers, moved, train, train_unsharded
from tests.support.twin import Twin

pytestmark = [pytest.mark.every_stage, pytest.mark.ranks(2)]

A, B = "layers.0.linear", "layers.2.linear"


def pair(given=lambda model: model.parameters(), block=(), **top):
    """An engine, and the same model and optimizer in plain PyTorch."""
    model, plain = layers(), layers().to(device())
    return initialize(model, make_config(block, **top), adamw(given(model))), plain, adamw(given(plain))


@pytest.mark.every_stage(1)
def test_halves_that_take_turns_keep_their_state_where_it_is():
    engine, plain, optimizer = pair()
    for step in range(14):
        for model in (engine.module, plain):
            for index, layer in enumerate(model):
                layer.requires_grad_(index // 2 == step % 2)
        train(engine)
        train_unsharded(plain, optimizer, [step])
        assert not dsx.summary(engine).parked_bytes
    assert_equals_unsharded(engine, plain)


def test_state_that_stays_frozen_is_parked_and_comes_back():
    engine, plain, optimizer = pair()
    places = []
    for step in range(10):
        for model in (engine.module, plain):
            model[1].requires_grad_(step in (0, 9))
        train(engine)
        train_unsharded(plain, optimizer, [step])
        summary = dsx.summary(engine)
        places.append("k" if summary.kept_bytes else "p" if summary.parked_bytes else "-")
    assert "".join(places) == "-kkkkkppp-"
    assert_equals_unsharded(engine, plain)


@pytest.mark.stages(2, 3)
def test_calls_drop_state_and_so_does_a_freeze_before_the_first_step():
    engine, *_ = pair()
    engine.module[0].requires_grad_(False)
    train(engine)
    engine.module[1].requires_grad_(False)
    engine.optimizer.refresh_trainable()
    dsx.set_trainable(engine, ["3"])
    assert dsx.summary(engine).kept_bytes == dsx.summary(engine).parked_bytes == 0


def upper_half(model):
    return model[2:].parameters()


@pytest.mark.every_stage(0)
def test_what_the_optimizer_was_not_given_does_not_train():
    engine, plain, optimizer = pair(upper_half)
    train(engine, 2)
    train_unsharded(plain, optimizer, range(2))
    assert_equals_unsharded(engine, plain)
    assert sorted(dsx.gradient_norms(engine)) == ["2.bias", "2.weight", "3.bias", "3.weight"]
    assert all(param.grad is None for param in engine.module.parameters())

    for model, owner in [(engine.module, engine.optimizer), (plain, optimizer)]:
        owner.add_param_group({"params": list(model[1].parameters())})
    train(engine, 2)
    train_unsharded(plain, optimizer, range(2, 4))
    assert_equals_unsharded(engine, plain)
    engine.destroy()
    assert all(param.requires_grad for param in engine.module.parameters())


@pytest.mark.stages(2, 3)
@pytest.mark.parametrize("way", ["thaw", "selection", "schedule"])
def test_it_trains_once_it_is_asked_for(way):
    engine, *_ = pair(upper_half)
    if way == "thaw":
        engine.module[0].requires_grad_(True)
    elif way == "selection":
        dsx.set_trainable(engine, ["0"])
    else:
        dsx.set_schedule(engine, {"type": "badam", "order": "ascending"})
    assert {name for name in moved(engine) if name[0] in "01"} == {"0.weight", "0.bias"}


@pytest.mark.stages(0)
def test_another_optimizer_is_told_that_it_gets_no_gradient():
    engine, *_ = pair(upper_half)
    with pytest.raises(dsx.UnsupportedError, match="param group of their own"):
        adamw(engine.module[0].parameters()).step()


@pytest.mark.stages(2, 3)
def test_a_reentrant_checkpoint_may_depend_on_its_flag():
    engine, plain, optimizer = pair(upper_half)
    model = engine.module
    engine.backward(checkpoint(model[2:], model[:2](inputs(0)), use_reentrant=True).square().mean())
    engine.step()
    train_unsharded(plain, optimizer, [0])
    assert_equals_unsharded(engine, plain)


def cached(twin):
    """Gradient caching: the forward with gradients runs inside the backward."""

    def replay(gradient):
        with torch.enable_grad():
            twin.engine(twin.batch()).backward(gradient)

    with torch.no_grad():
        loss = twin.engine(twin.batch())
    loss = loss.requires_grad_().clone()
    loss.register_hook(replay)
    return loss


@pytest.mark.every_stage(2)
@pytest.mark.parametrize("through_engine", [True, False])
def test_flags_are_followed_when_the_first_forward_runs_inside_a_backward(through_engine, stage):
    twin = Twin([A])
    for patterns in ([A], [B], [A, "head"]):
        twin.flip(patterns)
        if through_engine or not stage:  # DeepSpeed refuses a plain backward at stage 0
            twin.engine.backward(cached(twin))
        else:
            cached(twin).backward()
        twin.finish(twin.expected_gradients())


@pytest.mark.stages(3)
@pytest.mark.parametrize("through_engine", [True, False])
def test_one_rank_freezes_between_forward_and_backward(through_engine):
    twin = Twin([A, B])
    loss = twin.engine(twin.batch())
    twin.model.get_submodule(B).requires_grad_(not dist.get_rank())
    with raises_everywhere(dsx.RankMismatchError, f"{B}.weight.*rank 1: freeze"):
        twin.engine.backward(loss) if through_engine else loss.backward()
    twin.flip([A, B])
    twin.train(2)


@pytest.mark.stages(2, 3)
def test_the_log_tells_of_switches_and_thins_out():
    lines, handler = [], logging.Handler()
    handler.emit = lambda record: lines.append(re.sub(r"; the switch took .*? ms", "", record.getMessage()))
    logging.getLogger("deepspeed_ext").addHandler(handler)
    try:
        engine, *_ = pair(upper_half)
        dsx.set_trainable(engine, ["0.bias"])
        for step in range(45):
            train(engine)
            for index in (0, 1):
                engine.module[index].bias.requires_grad_(index != step % 2 if step < 30 else index == 1)
    finally:
        logging.getLogger("deepspeed_ext").removeHandler(handler)
    assert trainable_names(engine) == ["1.bias"]
    if dist.get_rank() == 0:
        assert lines[:3] == [
            "step 0: training 2.weight, 2.bias, 3.weight and 1 more (40 elements, 50.00% of the model); "
            "the optimizer was not given 0.weight, 0.bias, 1.weight, 1.bias",
            "step 0: training 0.bias (4 elements, 5.00% of the model)",
            "step 1: training 1.bias (4 elements, 5.00% of the model)",
        ]
        assert len(lines) <= 15 and lines[-1].startswith("step 31: training 1.bias ")
        assert sum(1 + int(*re.findall(r"(\d+) earlier", line) or [0]) for line in lines) == 33
