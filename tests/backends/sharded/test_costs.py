"""What a switch must not do, and what it must not leave behind. Times are in benchmarks/."""

import gc
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator
from torch import nn

import deepspeed_ext as dsx
from benchmarks.memory import live_tensor_bytes
from benchmarks.traffic import Traffic
from tests.backends.test_parity import leaf_net
from tests.support.costs import assert_little_bookkeeping
from tests.support.engines import BF16, initialize, make_config, train_step
from tests.support.models import build, own_batch
from tests.support.twin import Twin


def hook_count(model):
    on_params = sum(len(param._post_accumulate_grad_hooks or ()) for param in model.parameters())
    return on_params + sum(len(m._forward_pre_hooks) + len(m._forward_hooks) for m in model.modules())


@pytest.mark.ranks(2)
def test_a_switch_sends_a_few_integers_and_collects_no_garbage():
    engine = initialize(build(), make_config({"trainable": ["layers.0"]}, **BF16))
    train_step(engine)
    shards = [param.ds_tensor.data_ptr() for param in engine.parameters()]
    with (
        mock.patch.object(gc, "collect", wraps=gc.collect) as collect,
        mock.patch.object(get_accelerator(), "empty_cache") as empty_cache,
        Traffic() as sent,
    ):
        dsx.set_trainable(engine, ["layers.0.norm", "layers.2", "embed.weight[3:5]"])
    assert not sent.payloads
    assert_little_bookkeeping(sent, at_most=4)  # the plan, the rounding, the split of a cohort, and the outcome
    assert not collect.called and not empty_cache.called
    train_step(engine)
    assert shards == [param.ds_tensor.data_ptr() for param in engine.parameters()]


@pytest.mark.ranks(2)
def test_a_no_grad_forward_adds_no_collective():
    engine = initialize(build(), make_config())
    with torch.no_grad(), Traffic() as sent:
        engine(own_batch(engine.module))
    assert 0 < len(sent.gathers) == len(sent.collectives)


# In processes of their own, where no other test's tensors come or go.
@pytest.mark.ranks(2, fresh=True)
def test_100_switches_leave_nothing_behind():
    sets = [
        ["layers.0", "layers.1", "embed.weight[:9]"],
        ["layers.1", "layers.2", "embed.weight[4:]", "moe.experts.1"],
        ["layers.2", "head", "moe"],
        ["head.weight", "layers.0.norm"],
    ]
    engine = initialize(build(leaf_net), make_config({"trainable": sets[0]}, **BF16))
    train_step(engine)  # so that the first switch, like the last, finds state to keep
    seen = []
    for switch in range(1, 102):
        dsx.set_trainable(engine, sets[switch % len(sets)])
        if switch % 25 < 2:
            train_step(engine)
        if switch in (1, 101):
            seen.append((live_tensor_bytes(), hook_count(engine.module), dsx.summary(engine).state_bytes))
    assert seen[0] == seen[1], seen


class Wide(nn.Sequential):
    def __init__(self):
        super().__init__(*(nn.Linear(128, 128) for _ in range(4)))

    def batch(self, *_):
        return torch.ones(2, 128, dtype=self[0].weight.dtype, device=self[0].weight.device)

    def forward(self, inputs):
        return super().forward(inputs).sum()


@pytest.mark.ranks(2, fresh=True)
@pytest.mark.parametrize(("precision", "extra_copies"), [({}, 1), (BF16, 0)], ids=["fp32", "bf16"])
def test_state_after_a_switch_is_no_larger_than_plain_deepspeed_from_the_start(precision, extra_copies):
    def bytes_of(block):
        before, model = live_tensor_bytes(), build(Wide)
        model.requires_grad_(block is not None)[2].requires_grad_(True)
        engine = initialize(model, make_config(block, **precision))
        train_step(engine)
        if block is not None:
            dsx.set_trainable(engine, ["2"])
        train_step(engine)
        return live_tensor_bytes() - before - sum(param.ds_tensor.nbytes for param in model.parameters())

    one_copy = 4 * 128 * 129 // dist.get_world_size()
    assert 3 * one_copy < bytes_of({}) <= 1.03 * bytes_of(None) + extra_copies * one_copy


@pytest.mark.ranks(2)
def test_a_step_gathers_frozen_persistent_parameters_again_only_if_a_shard_was_written_to():
    twin = Twin(["head.bias"], zero={"stage3_param_persistence_threshold": 1000})
    twin.train(2)
    twin.engine.backward(twin.engine(twin.batch()))
    with Traffic() as sent:
        twin.engine.step()
    assert sent.payloads == sent.gathers == [4 * 14]  # the bias of 13 elements, with its padding
    assert_little_bookkeeping(sent, at_most=3)  # the flags, the norm, and the outcome
    twin.reference.step(twin.expected_gradients())
    twin.check()

    if dist.get_rank() == 0:
        twin.model.gain.ds_tensor.data.fill_(3.0)
    train_step(twin.engine)
    assert twin.model.gain.data == 3.0
