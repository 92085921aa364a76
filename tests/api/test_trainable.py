"""The public functions, their targets, and the ways to start."""

from functools import partial

import deepspeed
import pytest
import torch
from accelerate import Accelerator
from accelerate.utils import DeepSpeedEngineWrapper, DeepSpeedOptimizerWrapper
from deepspeed.utils import safe_get_full_fp32_param
from torch import nn
from torch.testing import assert_close

import deepspeed_ext as dsx
from tests.support.engines import (
    BF16,
    adamw,
    assert_same_bits,
    initialize,
    make_config,
    train_step,
    trainable_names,
    weights,
)
from tests.support.models import VOCABULARY, WIDTH, Net, build, own_batch
from tests.support.twin import Twin

pytestmark = pytest.mark.every_stage

A, B = "layers.0.linear", "layers.2.linear"


class Subclass(dsx.DynamicStage3Optimizer):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.steps_taken = 0

    def step(self, closure=None):
        super().step(closure)
        self.steps_taken += 1


def groups_of(engine):
    return {tensor.name: tensor.group for tensor in dsx.summary(engine).trainable}


@pytest.mark.every_stage(0)
@pytest.mark.ranks(2)
def test_a_switch_says_what_changed():
    twin = Twin([A, "embed.weight[:4]"], block={"on_freeze": "keep"})
    assert twin.select([f"{A}.weight", "embed.weight[2:6]"]) == dsx.Change(
        joined=("embed.weight[4:6]",), left=("embed.weight[0:2]", f"{A}.bias")
    )
    assert twin.select([A, "embed.weight[2:6]"]) == dsx.Change(resumed=(f"{A}.bias",))
    assert not twin.select([A, "embed.weight[2:6]"])


@pytest.mark.ranks(2, fresh=True)
def test_every_kind_of_target():
    engine = initialize(build(), make_config({"trainable": ["gain"]}))
    Accelerator(cpu=not torch.cuda.is_available())  # its wrappers read global state
    targets = [engine, engine.optimizer, engine.module, DeepSpeedEngineWrapper(engine)]
    for index, target in enumerate([*targets, DeepSpeedOptimizerWrapper(engine.optimizer)]):
        dsx.set_trainable(target, [f"head.weight[{index}]"])
        assert dsx.summary(target).trainable[0].rows == ((index, index + 1),)

    dsx.set_trainable(engine.module.layers[1], ["norm.bias"])
    assert trainable_names(engine) == ["layers.1.norm.bias", "head.weight"]
    with pytest.raises(dsx.DeepSpeedExtError, match="got AdamW"):
        dsx.summary(engine.basic_optimizer)


@pytest.mark.ranks(2)
def test_which_group_a_parameter_joins():
    model = build()
    model.requires_grad_(False).head.requires_grad_(True)
    groups = [
        {"params": [model.head.bias]},
        {"params": [], "weight_decay": 0.0},
        {"params": [model.head.weight, model.embed.weight], "lr": 0.5},
    ]
    engine = initialize(model, make_config(), adamw(groups))
    dsx.set_trainable(engine, [A, "embed"])
    assert groups_of(engine) == {"embed.weight": 2, f"{A}.weight": 0, f"{A}.bias": 1}
    dsx.set_trainable(engine, ["head", B, A], group_of=lambda name, param: 2 if "weight" in name else None)
    assert groups_of(engine) == {
        f"{A}.weight": 0,
        f"{A}.bias": 1,
        f"{B}.weight": 2,
        f"{B}.bias": 1,
        "head.weight": 2,
        "head.bias": 0,
    }


@pytest.mark.ranks(2)
@pytest.mark.parametrize("source", ["callable", "config"])
def test_empty_groups_survive_however_the_optimizer_is_made(source):
    model = build()
    top = {"scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": 0.01, "warmup_num_steps": 2}}}
    if source == "config":
        top["optimizer"] = {"type": "AdamW", "params": {"weight_decay": 0.1, "torch_adam": True}}
    groups = [{"params": [], "weight_decay": 0.0}, {"params": list(model.head.parameters())}]
    config = make_config({"trainable": ["head", "gain"]}, **top)
    engine = initialize(model, config, adamw if source == "callable" else None, model_parameters=groups)
    for _ in range(3):
        train_step(engine)
    assert engine.get_lr() == [0.01, 0.01]
    assert groups_of(engine) == {"gain": 0, "head.weight": 1, "head.bias": 1}


@pytest.mark.ranks(1)
def test_the_config_can_thaw_a_wholly_frozen_model():
    config = make_config({"trainable": {"head.weight": [1, 5], "gain": None}})
    engine = initialize(build().requires_grad_(False), config, model_parameters=[])
    before = weights(engine.module)
    train_step(engine)
    moved = (weights(engine.module)["head.weight"] != before["head.weight"]).any(dim=1)
    assert moved.nonzero().flatten().tolist() == [1, 5]


@pytest.mark.stages(3)
@pytest.mark.ranks(2)
def test_a_subclass_of_the_optimizer():
    engine = initialize(build(), make_config({"optimizer_class": f"{__name__}.Subclass"}))
    train_step(engine)
    assert engine.optimizer.steps_taken == 1
    for path, message in [("torch.optim.AdamW", "not a subclass"), ("no.such.Class", "cannot import")]:
        with pytest.raises(dsx.ConfigError, match=message):
            initialize(build(), make_config({"optimizer_class": path}))


@pytest.mark.ranks(2)
@pytest.mark.stages(3, 0)  # DeepSpeed needs an optimizer at the others
def test_an_engine_without_an_optimizer_ignores_the_block():
    model = build()
    engine = initialize(model, make_config({"trainable": [A]}), optimizer=None)
    assert all(param.requires_grad for param in model.parameters())
    with torch.no_grad():
        assert_close(engine(own_batch(model)), build().to(engine.device)(own_batch(model)))
    with pytest.raises(dsx.ConfigError, match="trainble"):
        initialize(build(), make_config({"trainble": [A]}), optimizer=None)


@pytest.mark.every_stage(1)
@pytest.mark.ranks(2)
def test_rows_survive_a_second_initialize():
    model = build()
    engine, *_ = deepspeed.initialize(model=model, optimizer=adamw, config=make_config({"trainable": ["head[3]"]}))
    engine.destroy()
    rows = [tensor.rows for tensor in dsx.summary(initialize(model, make_config())).trainable]
    assert rows == [((3, 4),), ((3, 4),)]


@pytest.mark.ranks(1)
def test_rows_selected_before_a_resize_are_refused():
    model = build()
    dsx.set_trainable(model, ["embed.weight[-2:]"])
    model.embed.weight = nn.Parameter(torch.zeros(20, WIDTH))
    with pytest.raises(dsx.SelectionError, match=r"had 13 rows .* now has 20"):
        initialize(model, make_config())


@pytest.mark.stages(3)
@pytest.mark.ranks(2)
@pytest.mark.parametrize("when", ["before", "after"])
def test_only_the_last_row_of_the_head(when):
    with deepspeed.zero.Init(config_dict_or_path=make_config()):
        model = build()
    assert model.head.weight.shape == (0,)
    assert dsx.full_shape(model.head.weight) == (VOCABULARY, WIDTH)
    if when == "before":
        dsx.set_trainable(model, ["head.weight[-1]"])
    engine = initialize(model, make_config())
    if when == "after":
        dsx.set_trainable(model, ["head.weight[-1]"])
    before = weights(model)
    train_step(engine)
    after = weights(model)
    assert (after["head.weight"][-1] != before["head.weight"][-1]).all()
    after["head.weight"][-1] = before["head.weight"][-1]
    for name in before:
        assert_same_bits(after[name], before[name], name)


@pytest.mark.ranks(1, 3)
def test_reset_optimizer_state():
    twin = Twin([A, B, "embed"], block={"on_freeze": "keep"}, **BF16)
    twin.train(2)
    twin.reset([f"{A}.weight", "embed.weight[5:9]", "head"])
    twin.train()
    steps = {tensor.name: tensor.steps for tensor in dsx.summary(twin.engine).trainable}
    assert (steps[f"{A}.weight"], steps[f"{A}.bias"], steps["embed.weight"]) == ((1,), (3,), (3, 1))
    twin.select([A])
    twin.reset([f"{B}.weight"])
    twin.select([A, B])
    twin.train()


@pytest.mark.every_stage(0, precision=BF16, on_freeze="keep")
@pytest.mark.every_stage(2, precision={}, on_freeze="offload")
@pytest.mark.ranks(2)
@pytest.mark.parametrize("precision", [{}, BF16], ids=["fp32", "bf16"])
@pytest.mark.parametrize("on_freeze", ["keep", "offload"])
def test_masters_follow_weights_that_are_edited_by_hand(on_freeze, precision):
    twin = Twin([A, B], block={"on_freeze": on_freeze}, **precision)
    twin.train(2)
    twin.select([B])
    twin.edit(f"{A}.weight", lambda weight: weight[2:5].mul_(0.5))
    twin.edit(f"{B}.weight", lambda weight: weight[1].zero_())
    twin.edit(f"{B}.bias", lambda weight: None)  # as when a model is saved: the master's low bits must stay
    twin.train()
    twin.select([A, B])
    twin.train()


@pytest.mark.stages(3)
@pytest.mark.ranks(2)
def test_in_fp32_even_an_untraceable_edit_counts_as_it_does_on_plain_deepspeed():
    engine = initialize(build(), make_config({"trainable": [A]}), partial(torch.optim.SGD, lr=0.0))
    weight = engine.module.get_parameter(f"{A}.weight")
    weight.ds_tensor.data.fill_(0.25)
    train_step(engine)
    assert (safe_get_full_fp32_param(weight) == 0.25).all()


@pytest.mark.every_stage(2)
@pytest.mark.ranks(3)
def test_summary():
    model = build(partial(Net, tied=True))
    dsx.set_trainable(model, ["head.weight[-2:]", f"{A}.bias"])
    assert dsx.summary(model).trainable_elements == 3 * WIDTH
    assert dsx.summary(model).total_elements == sum(param.numel() for param in model.parameters())
    engine = initialize(model, make_config({"on_freeze": "offload"}, **BF16))
    train_step(engine)
    dsx.set_trainable(engine, ["head.weight[-2:]"])

    summary = dsx.summary(engine)
    rank = torch.distributed.get_rank()
    assert summary.master_bytes == [0, 0, 4 * 2 * WIDTH][rank]
    assert summary.moment_bytes == 2 * summary.master_bytes
    assert summary.gradient_bytes == [0, 0, 2 * 2 * WIDTH][rank]
    assert summary.parked_bytes == 12 * [3, 3, 1][rank]
    assert summary.state_bytes == 3 * summary.master_bytes + summary.gradient_bytes + summary.parked_bytes
    line = next(line for line in str(summary).splitlines() if "embed.weight" in line)
    assert line.split() == ["embed.weight", "[13,", "7]", "[11:13]", "14", "0", "1"]


@pytest.mark.every_stage(0)
@pytest.mark.ranks(2)
def test_switches_after_and_inside_inference_mode():
    twin = Twin([A], **BF16)
    twin.train()
    with torch.inference_mode():
        twin.engine(twin.batch())
        twin.engine.empty_partition_cache()  # as in plain DeepSpeed, what stays gathered is unfit for training
    twin.select([B])
    twin.train()
    with torch.inference_mode():
        dsx.set_trainable(twin.engine, [A, f"{B}.weight"])
    twin.reference.select([A, f"{B}.weight"])
    twin.train()
