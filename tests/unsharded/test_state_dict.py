"""``full_state_dict``, ``load_full_state_dict`` and ``num_parameters`` against torch's and transformers' own."""

import subprocess
import sys

import deepspeed
import pytest
import torch
import torch.distributed as dist
from deepspeed.utils import safe_get_full_fp32_param
from torch import nn

import deepspeed_ext as dsx
from tests.hf import zoo
from tests.support.engines import (
    BF16,
    OFFLOAD_OPTIMIZER,
    assert_same_bits,
    device,
    initialize,
    make_config,
    raises_everywhere,
    train_step,
    weights,
)
from tests.support.models import Net, build, own_batch
from tests.support.twin import Twin

pytestmark = pytest.mark.every_stage


def sharded(make=Net):
    with deepspeed.zero.Init(config_dict_or_path=make_config()):
        model = make()
    dsx.load_full_state_dict(model, build(make).state_dict())
    return model


def assert_reads_alike(target, plain):
    state = dsx.full_state_dict(target)
    zoo.assert_same_tensors(state, plain.state_dict())
    assert list(state) == list(plain.state_dict())
    assert zoo.ties(state.items()) == zoo.ties(plain.state_dict(keep_vars=True).items())


@pytest.mark.every_stage(0, family="llama")
@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("family", zoo.FAMILIES)
def test_equal_to_the_plain_calls(saved, family):
    model, plain = zoo.load_both(zoo.class_of(family), saved / family)
    assert_reads_alike(model, plain)
    for each in (model, plain):
        each.get_input_embeddings().requires_grad_(False)
    for options in [{}, {"only_trainable": True}, {"exclude_embeddings": True}]:
        assert dsx.num_parameters(model, **options) == plain.num_parameters(**options)

    engine = initialize(model, make_config())
    other = {name: tensor.flip(0) for name, tensor in plain.state_dict().items()}
    assert dsx.load_full_state_dict(engine, other) == plain.load_state_dict(other)
    zoo.assert_sharded_copy(model, plain)
    zoo.assert_same_logits(engine, plain, zoo.batch())


@pytest.mark.every_stage(1)
@pytest.mark.ranks(3)
def test_a_part_of_a_model_and_rank_0s_values():
    model, plain = sharded(), build()
    result = dsx.load_full_state_dict(model.layers[1], build(seed=1 + dist.get_rank()).layers[2].state_dict())
    assert result == plain.layers[1].load_state_dict(build(seed=1).layers[2].state_dict())
    assert_reads_alike(model.layers, plain.layers)

    state = dsx.full_state_dict(model, rank0_only=True)
    zoo.assert_same_tensors(state, {} if dist.get_rank() else plain.state_dict())


class Hooked(nn.Module):
    """Has buffers and extra state, and its state dict holds the weight in another form."""

    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(3)
        self.weight = nn.Parameter(torch.randn(3, 5))
        self.note = "new"
        self.register_state_dict_post_hook(lambda _, state, *__: state.update(turned=state.pop("weight").T))
        self.register_load_state_dict_pre_hook(lambda _, state, *__: state.update(weight=state.pop("turned").T))

    def get_extra_state(self):
        return self.note

    def set_extra_state(self, state):
        self.note = state


@pytest.mark.ranks(2)
def test_buffers_hooks_and_extra_state():
    model, source = sharded(Hooked), build(Hooked, seed=1)
    source.norm(torch.randn(4, 3))
    source.note = "trained"
    expected = source.state_dict()
    dsx.load_full_state_dict(model, {**expected, "norm.running_var": expected["norm.running_var"] + dist.get_rank()})
    state = dsx.full_state_dict(model)
    assert state.pop("_extra_state") == expected.pop("_extra_state") == "trained"
    zoo.assert_same_tensors(state, expected)

    with raises_everywhere(RuntimeError, "Unexpected key"):
        dsx.load_full_state_dict(model, {**build(Hooked).state_dict(), "stray": 0})
    assert torch.equal(model.norm.running_mean.cpu(), source.norm.running_mean)


@pytest.mark.ranks(2)
def test_errors_are_torchs_and_change_nothing():
    model, good = sharded(), build(seed=1).state_dict()
    short = {name: tensor for name, tensor in good.items() if name != "gain"}
    for bad in [
        short,
        {**good, "stray": torch.ones(1)},
        {**good, "head.bias": torch.ones(2)},
        {**good, "head.bias": [1.0]},
        {**good, "head.bias": good["head.bias"].to("meta")},
        model.state_dict(),
        None,
    ]:
        with pytest.raises((RuntimeError, TypeError)) as expected:
            build().load_state_dict(bad)
        with pytest.raises(expected.type) as actual:
            dsx.load_full_state_dict(model, bad)
        assert str(actual.value) == str(expected.value)

    with raises_everywhere(dsx.DeepSpeedExtError, "on rank 1: .*Missing key"):
        dsx.load_full_state_dict(model, short if dist.get_rank() else good)
    with raises_everywhere(dsx.RankMismatchError, "about gain"):
        dsx.load_full_state_dict(model, short if dist.get_rank() else good, strict=False)
    for message, hook in {
        "reads or computes gain": lambda module, _: module.gain.clamp_(0, 1),
        "assigns new objects to gain": lambda module, _: setattr(module, "gain", nn.Parameter(torch.ones(()))),
    }.items():
        with model.register_load_state_dict_post_hook(hook), raises_everywhere(dsx.UnsupportedError, message):
            dsx.load_full_state_dict(model, good)

    def fail_on_rank_1(*_):
        assert dist.get_rank() == 0

    with model.register_state_dict_post_hook(fail_on_rank_1), raises_everywhere(dsx.DeepSpeedExtError, "on rank 1"):
        dsx.full_state_dict(model)
    assert_reads_alike(model, build())
    assert dsx.load_full_state_dict(model, {**short, "stray": 0}, strict=False) == (["gain"], ["stray"])


@pytest.mark.every_stage(2, zero=OFFLOAD_OPTIMIZER)
@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "zero", [OFFLOAD_OPTIMIZER, {"stage3_param_persistence_threshold": 1000, "zero_hpz_partition_size": 2}]
)
def test_masters_take_the_full_precision_and_moments_stay(zero):
    options = {"block": {"on_freeze": "offload"}, "zero": zero, "zero_force_ds_cpu_optimizer": False, **BF16}
    twin = Twin(["embed.weight[3:9]", "layers", "head"], **options)
    twin.train()
    twin.select(["embed.weight[3:9]", "layers.0", "head"])
    twin.train(2)

    state = {name: tensor.to(device()) for name, tensor in build(seed=1).state_dict().items()}
    dsx.load_full_state_dict(twin.engine, state)
    twin.reference.model.load_state_dict(state)
    for (name, row), master in twin.reference.masters.items():
        master.data = state[name][row].clone()
    twin._weights = {name: tensor.bfloat16() for name, tensor in state.items()}
    twin.check(moved=False)
    with torch.no_grad():
        assert_same_bits(twin.engine(twin.batch()), twin.reference.model(twin.batch()))
    twin.select(["*"])
    twin.train()

    twin.engine.backward(twin.engine(twin.batch()))
    with raises_everywhere(dsx.SwitchError, "in the middle of an accumulation window"):
        dsx.load_full_state_dict(twin.engine, state)


@pytest.mark.ranks(2)
def test_a_backward_that_needs_the_old_weights_fails():
    engine = initialize(build(), make_config())
    loss = engine(own_batch(engine.module))
    dsx.load_full_state_dict(engine, build(seed=1).state_dict())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        engine.backward(loss)


@pytest.mark.ranks(2)
def test_a_module_that_was_just_added():
    engine = initialize(build(), make_config())
    train_step(engine)
    engine.module.head = nn.Linear(7, 13)
    dsx.load_full_state_dict(engine, build(seed=1).state_dict())
    assert_reads_alike(engine, build(seed=1))


@pytest.mark.stages(3)
@pytest.mark.ranks(2)
@pytest.mark.parametrize("zero", [{}, OFFLOAD_OPTIMIZER])
def test_on_a_plain_deepspeed_engine(zero):
    model, state = build(), build(seed=1).state_dict()
    model.embed.requires_grad_(False)
    config = make_config(block=None, zero=zero, zero_force_ds_cpu_optimizer=False, **BF16)
    engine = initialize(model, config, lambda params: torch.optim.SGD(params, lr=0))
    train_step(engine)
    model.layers[0].requires_grad_(False)  # DeepSpeed goes on writing its masters back
    dsx.load_full_state_dict(model, state)
    train_step(engine)
    zoo.assert_same_tensors(weights(model), {name: tensor.bfloat16() for name, tensor in state.items()})
    assert_same_bits(safe_get_full_fp32_param(model.head.weight).cpu(), state["head.weight"])


@pytest.mark.ranks(2)
def test_lower_zero_stages_are_refused():
    engine = initialize(build(), make_config(block=None, zero={"stage": 2}, **BF16))
    for target in (engine, engine.module.head):
        with raises_everywhere(dsx.UnsupportedError, "not ZeRO-3"):
            dsx.load_full_state_dict(target, {}, strict=False)
    assert engine(own_batch(engine.module)).isfinite()


def test_without_a_process_group_or_transformers():
    script = """
import sys
sys.modules["transformers"] = sys.modules["peft"] = None
import torch, deepspeed_ext as dsx
model, other = torch.nn.Linear(3, 2), torch.nn.Linear(3, 2)
dsx.load_full_state_dict(model, dsx.full_state_dict(other))
assert torch.equal(model.weight, other.weight) and dsx.num_parameters(model) == 8
"""
    subprocess.run([sys.executable, "-c", script], check=True)
