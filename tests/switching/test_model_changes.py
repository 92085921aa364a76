"""Modules and parameters that are added, replaced or removed after ``initialize``."""

import contextlib
import copy
import gc
import weakref

import deepspeed
import pytest
import torch
import torch.distributed as dist
from deepspeed.utils import set_z3_leaf_modules, z3_leaf_module
from torch import nn

import deepspeed_ext as dsx
from tests.support.engines import (
    BF16,
    OFFLOAD_PARAM,
    device,
    initialize,
    is_partitioned,
    make_config,
    raises_everywhere,
    train_step,
    weights,
)
from tests.support.models import VOCABULARY, WIDTH, Block, Experts, Net, build
from tests.support.twin import Twin
from tests.support.versions import needs_deepspeed

pytestmark = pytest.mark.every_stage


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base
        self.adapter = nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, hidden):
        return self.base(hidden) + self.adapter(hidden)


def change(twin, edit, trainable, sharded=False):
    """Make the same edit on both sides. Every rank has its own seed, and the reference has rank 0's."""
    torch.manual_seed(100 + dist.get_rank())
    with (
        deepspeed.zero.Init(config_dict_or_path=make_config(), dtype=torch.float32)
        if sharded
        else contextlib.nullcontext()
    ):
        edit(twin.model)
    torch.manual_seed(100)
    with torch.device(device() if sharded else "cpu"):
        edit(twin.reference.model)
    twin.reference.reread(device(), twin.dtype)
    twin.params = dict(twin.model.named_parameters())
    twin.flip(trainable)


def wrap_a_layer(model):
    model.layers[1].linear = Adapted(model.layers[1].linear)


def replace_the_head(model):
    model.head = nn.Linear(WIDTH, VOCABULARY)


def append_a_layer(model):
    model.layers.append(Block())


def remove_a_layer(model):
    del model.layers[0]


def replace_a_parameter(model):
    model.gain = nn.Parameter(torch.rand(()) + 1)


def add_a_leaf(model):
    model.moe = Experts()
    set_z3_leaf_modules(model, [Experts])


def assert_hooked_once(model):
    inside_leaves = {inner for leaf in filter(z3_leaf_module, model.modules()) for inner in [*leaf.modules()][1:]}
    for module in model.modules():
        hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
        if list(module.parameters()) and is_partitioned(model):
            assert sum("GatherHooks" in hook.__qualname__ for hook in hooks) == (0 if module in inside_leaves else 2)


MODES = {
    "fp32": {},
    "bf16, persistent": {**BF16, "zero": {"stage3_param_persistence_threshold": 20}, "zero_init": True},
    "parameter offload": {"zero": OFFLOAD_PARAM},
}


@pytest.mark.every_stage(0, 2, mode="fp32")
@pytest.mark.ranks(3)
@pytest.mark.parametrize("mode", MODES)
def test_changes_are_followed(mode, stage):
    trainable = ["layers", "head", "gain"]
    twin = Twin(trainable, **MODES[mode])
    twin.train(2)
    for index, edit in enumerate([wrap_a_layer, replace_the_head, append_a_layer, remove_a_layer, replace_a_parameter]):
        change(twin, edit, trainable, sharded=edit is append_a_layer and stage == 3)
        if index % 2 or stage < 3:  # there, a forward without gradients does not communicate
            twin.engine.optimizer.refresh_trainable()
        else:
            with torch.inference_mode():
                twin.engine(twin.batch())
        twin.resync()
        twin.train()
        assert_hooked_once(twin.model)
    change(twin, add_a_leaf, ["moe", "head"])
    twin.engine.backward(twin.engine(twin.batch()))
    twin.resync()
    twin.finish(twin.expected_gradients())
    twin.train(2)


@pytest.mark.every_stage(1)
@pytest.mark.ranks(2)
def test_a_copy_of_a_hooked_module():
    twin = Twin(["layers.2"])
    twin.train(2)
    with deepspeed.zero.GatheredParameters(twin.model.layers[2].parameters()):
        twin.model.layers.append(copy.deepcopy(twin.model.layers[2]))
    twin.reference.model.layers.append(copy.deepcopy(twin.reference.model.layers[2]))
    change(twin, lambda _: None, ["layers.2", "layers.3"])
    assert twin.engine.optimizer.refresh_trainable().joined[0] == "layers.3.norm.weight"
    twin.resync()
    twin.train(3)
    assert_hooked_once(twin.model)


@pytest.mark.ranks(2)
def test_what_is_removed_releases_its_state():
    engine = initialize(build(), make_config({"trainable": ["layers.0"], "on_freeze": "keep"}))
    train_step(engine)
    dsx.set_trainable(engine, ["layers.1", "gain"])
    train_step(engine)
    masters = [weakref.ref(master) for master in engine.basic_optimizer.state]
    del engine.module.layers[:2]
    train_step(engine)
    gc.collect()
    assert not any(master() is not None and master().numel() > 1 for master in masters)
    assert dsx.summary(engine).state_bytes <= 16


@pytest.mark.ranks(2)
def test_a_schedule_takes_in_a_new_layer():
    engine = initialize(build(), make_config({"schedule": {"type": "badam", "every": 1, "order": "descending"}}))
    append_a_layer(engine.module)
    train_step(engine)
    assert {tensor.name[:8] for tensor in dsx.summary(engine).trainable} == {"layers.3"}


@pytest.mark.stages(3)
@pytest.mark.ranks(2)
def test_changes_that_cannot_be_followed_raise_on_every_rank():
    twin = Twin(["head"], gradient_accumulation_steps=2)
    model, before = twin.model, weights(twin.model)
    model.extra = nn.Linear(WIDTH, 1 + dist.get_rank())
    with raises_everywhere(dsx.RankMismatchError, r"extra.weight.*\[1, 7\].*\[2, 7\]"):
        twin.engine(twin.batch())
    model.extra = copy.deepcopy(model.head)
    with raises_everywhere(dsx.SwitchError, "extra.weight, extra.bias have no values"):
        twin.engine.optimizer.refresh_trainable()
    del model.extra
    if dist.get_rank() == 1:
        model.extra = nn.Linear(WIDTH, 1)
    with raises_everywhere(dsx.RankMismatchError, "extra"):
        twin.engine(twin.batch())
    model._modules.pop("extra", None)

    twin.engine.backward(twin.engine(twin.batch(0)))
    twin.engine.step()
    model.extra = nn.Linear(WIDTH, 1)
    with raises_everywhere(dsx.SwitchError, "extra.weight.*accumulation window"):
        twin.engine(twin.batch(1))
    del model.extra
    assert weights(model).keys() == before.keys()
    twin.engine.backward(twin.engine(twin.batch(1)))
    twin.finish(twin.expected_gradients([0, 1]))


@pytest.mark.ranks(2)
def test_a_call_finds_the_engine_when_the_first_parameter_is_new():
    engine = initialize(build(), make_config())
    replace_a_parameter(engine.module)
    assert dsx.set_schedule(engine.module, {"type": "badam"}).left


@pytest.mark.ranks(2)
@needs_deepspeed("0.19.1", "the engine fails on any module that it has not seen")
def test_a_module_without_parameters_may_come_and_go_at_any_time():
    class AssignsInForward(Net):
        def forward(self, tokens):
            self.squash = nn.Tanh()
            return self.squash(super().forward(tokens) / 10)

    twin = Twin(["head"], make=AssignsInForward, gradient_accumulation_steps=2)
    twin.train(3)
    assert dsx.summary(twin.engine).switches == 0


@pytest.mark.stages(2)
@pytest.mark.ranks(2, fresh=True)  # after any zero.Init, DeepSpeed's own linear function cannot be scripted
def test_a_model_with_a_scripted_part_trains_switches_saves_and_loads(tmp_path):
    """Its tables of children and parameters are not dicts."""
    model = nn.Sequential(nn.Linear(4, 4), torch.jit.script(nn.Sequential(nn.GELU(), nn.Linear(4, 4))))
    engine = initialize(model, make_config({"trainable": ["0"]}))
    for trained, rows in (("0.bias", ""), ("1.1.weight", ""), ("1.1.weight", "[:1]")):
        dsx.set_trainable(engine, [trained + rows])
        before = weights(model)
        engine.backward(engine(torch.ones(4, device=device())).sum())
        engine.step()
        assert [name for name, weight in weights(model).items() if not weight.equal(before[name])] == [trained]
    engine.save_checkpoint(tmp_path)
    saved = weights(model)
    dsx.load_full_state_dict(engine, before)
    torch.testing.assert_close(weights(model), before, rtol=0, atol=0)
    engine.load_checkpoint(tmp_path)
    torch.testing.assert_close(weights(model), saved, rtol=0, atol=0)
