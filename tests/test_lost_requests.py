"""A request that would get lost is an error, or is said aloud."""

import copy
import logging
import os
import pickle
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator
from peft import LoraConfig, get_peft_model
from torch import nn
from transformers import Trainer

import deepspeed_ext as dsx
from deepspeed_ext.state.optimizer_traits import may_step_in_parts
from tests.support import trainer
from tests.support.engines import device, initialize, make_config, our_warnings, raises_everywhere, weights
from tests.support.layers import layers, moved, train
from tests.support.models import build
from tests.support.transformers import FAMILIES, collate, samples

pytestmark = pytest.mark.every_stage


@pytest.mark.ranks(1)
@pytest.mark.parametrize("key", ["deepspeed_ext", "deepspeed-ext", "zero_optimization.deepspeed_ext"])
def test_a_block_in_accelerates_yaml_is_refused(key):
    with mock.patch.dict(os.environ, ACCELERATE_CONFIG_DS_FIELDS=f"zero_stage,{key},zero3_init_flag"):
        with pytest.raises(dsx.ConfigError, match=r"Accelerate has dropped.*deepspeed_config_file"):
            initialize(layers(), make_config(None))
        initialize(layers(), make_config())


@pytest.mark.ranks(1)
def test_a_block_under_another_name_or_in_another_place_is_refused():
    for stray in (
        {"deepspeed-ext": {}},
        {"zero_optimization.deepspeed_ext": {}},
        {"optimizer": {"type": "AdamW", "deepspeed_ext": {}}},
    ):
        with pytest.raises(dsx.ConfigError, match="belongs inside zero_optimization"):
            initialize(layers(), make_config(None, **stray))


REQUESTS = {
    "rows": (lambda model: dsx.set_trainable(model, ["lm_head.weight[-2:]"]), r"only the rows \[29:31\]"),
    "schedule": (lambda model: dsx.set_schedule(model, {"type": "badam"}), "has a schedule"),
}


def plain_loop(model, _):
    optimizer = torch.optim.AdamW(model.parameters())
    model(**collate(samples("llama", 2), model.device)).loss.backward()
    optimizer.step()


def accelerate_loop(model, _):
    accelerator = Accelerator(cpu=trainer.ON_CPU)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters()))
    accelerator.backward(model(**collate(samples("llama", 2), accelerator.device)).loss)
    optimizer.step()


def trainer_loop(model, directory):
    Trainer(model, trainer.arguments(directory, None, 1), collate, samples("llama", 12)).train()


@pytest.mark.ranks(1)
@pytest.mark.stages(3)
@pytest.mark.parametrize("loop", [plain_loop, accelerate_loop, trainer_loop])
@pytest.mark.parametrize("kind", REQUESTS)
def test_a_request_that_no_engine_took_over_stops_a_plain_optimizer(kind, loop, tmp_path):
    request, message = REQUESTS[kind]
    request(model := build(FAMILIES["llama"]).to(device()))
    before = weights(model)
    with trainer.clean_state(), pytest.raises(dsx.ConfigError, match=f"{message}.*no DeepSpeed engine"):
        loop(model, tmp_path)
    assert all(torch.equal(weight, before[name]) for name, weight in weights(model).items())


@pytest.mark.parametrize("kind", REQUESTS)
def test_a_plain_optimizer_steps_other_models_and_one_whose_request_was_withdrawn(kind):
    REQUESTS[kind][0](model := build(FAMILIES["llama"]))
    plain_loop(build(FAMILIES["llama"]), None)
    dsx.set_schedule(model, None)
    dsx.set_trainable(model, ["lm_head"])
    before = model.lm_head.weight.clone()
    plain_loop(model, None)
    assert not torch.equal(model.lm_head.weight, before)
    assert may_step_in_parts(torch.optim.AdamW(model.parameters()))  # so an engine's step takes no more memory


def assigned(model):
    model.load_state_dict({name: value.clone() for name, value in model.state_dict().items()}, assign=True)
    return model


def with_adapters(model):
    return get_peft_model(model, LoraConfig(target_modules=["q_proj"]))


def copied_twice(model):
    return copy.deepcopy(copy.deepcopy(model))


def pickled(model):
    return pickle.loads(pickle.dumps(model))


@pytest.mark.parametrize(
    ("kind", "replace"),
    [*((kind, how) for kind in REQUESTS for how in (copied_twice, assigned, pickled)), ("schedule", with_adapters)],
)
def test_a_request_outlives_the_parameters_that_it_was_made_for(kind, replace):
    request, message = REQUESTS[kind]
    request(model := build(FAMILIES["llama"]))
    model = replace(model)
    with pytest.raises(dsx.ConfigError, match=f"{message}.*no DeepSpeed engine"):
        plain_loop(model, None)
    dsx.set_schedule(model, None)
    dsx.set_trainable(model, ["lm_head"])
    plain_loop(model, None)


@pytest.mark.ranks(1)
@pytest.mark.parametrize("block", ["rows", "schedule"])
def test_a_copy_stops_neither_an_engine_nor_an_optimizer_that_leaves_it_frozen(block):
    model = layers()
    if block == "rows":
        dsx.set_trainable(model, ["3.weight[2:]"])
    else:
        dsx.set_schedule(model, {"type": "badam", "blocks": ["3.weight[2:]"]})
    average, reference = copy.deepcopy(model), copy.deepcopy(model).requires_grad_(False)
    torch.optim.SGD([*reference.parameters(), *layers().parameters()]).step()
    assert moved(initialize(copy.deepcopy(average), make_config()))["3.weight"] == [2, 3]


def freeze_parameters_hook(gradient):
    """It has the name of axolotl's."""
    gradient[:2] = 0


@pytest.mark.ranks(2)
def test_axolotls_mask_is_refused_unless_the_block_selects_the_rows():
    model = layers()
    model[3].weight.register_hook(freeze_parameters_hook)
    later = {"type": "stages", "stages": [{"step": 0, "trainable": ["0"]}, {"step": 900, "trainable": ["3"]}]}
    for block in ({}, {"schedule": later}):
        with raises_everywhere(dsx.UnsupportedError, r"axolotl masks rows of 3\.weight.*unfrozen_parameters"):
            initialize(model, make_config(block))
    engine = initialize(model, make_config({"unfrozen_parameters": ["^3.weight$[2:]", "^2.weight$"]}))
    assert moved(engine)["3.weight"] == [2, 3]
    model[2].weight.register_hook(freeze_parameters_hook)
    with raises_everywhere(dsx.UnsupportedError, r"axolotl masks rows of 2\.weight"):
        train(engine)


@pytest.mark.every_stage(0)
@pytest.mark.ranks(2)
@pytest.mark.parametrize("register", ["register_hook", "register_post_accumulate_grad_hook"])
def test_a_foreign_hook_under_weight_decay_is_warned_of_once(register):
    model = layers()
    groups = [{"params": model[:2].parameters()}, {"params": model[2:].parameters(), "weight_decay": 0.0}]
    engine = initialize(model, make_config(), torch.optim.AdamW(groups))
    with our_warnings() as messages:
        train(engine)
        for layer in (model[1], model[2]):
            getattr(layer.weight, register)(lambda _: None)
        train(engine, 2)
    assert len(messages) == 1 and messages[0].startswith("1.weight have a gradient hook and weight decay")


def test_an_unsupported_deepspeed_fails_only_where_the_package_is_used():
    code = """
import deepspeed, pytest, sys
from deepspeed.runtime import engine
from deepspeed.runtime.zero import stage3
deepspeed.__version__ = "0.16.9"
del engine.DeepSpeedEngine._zero3_consolidated_16bit_state_dict, stage3.OPTIMIZER_STEP_TIMER
import deepspeed_ext as dsx
deepspeed.DeepSpeedConfig({"train_batch_size": 1, "zero_optimization": {"stage": 3}}).print_user_config()
for use in (
    lambda: deepspeed.DeepSpeedConfig({"train_batch_size": 1, "zero_optimization": {"stage": 3, "deepspeed_ext": {}}}),
    lambda: dsx.DynamicStage3Optimizer,
    lambda: dsx.set_trainable,
    lambda: dsx.hf,
):
    with pytest.raises(dsx.UnsupportedError, match="does not support DeepSpeed 0.16.9"):
        use()
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.ranks(2)
def test_rank_0_says_what_trains_at_start_up_and_after_a_load(tmp_path):
    schedule = {"type": "badam", "every": 2, "blocks": ["0", "1"], "order": "ascending"}
    train(saved := initialize(layers(), make_config({"schedule": schedule})), 2)
    saved.save_checkpoint(tmp_path / "scheduled")
    with mock.patch.object(logging.getLogger("deepspeed_ext"), "handle") as handle:
        fixed = initialize(layers(), make_config({"trainable": ["2.weight[:2]"]}))
        fixed.save_checkpoint(tmp_path / "fixed")
        initialize(layers(), make_config({"trainable": ["2.weight[:2]"]})).load_checkpoint(tmp_path / "fixed")
        initialize(layers(), make_config({"schedule": schedule})).load_checkpoint(tmp_path / "scheduled")
    expected = [
        "step 0: training 2.weight[0:2] (8 elements, 10.00% of the model)",
        "step 0: training 2.weight[0:2] (8 elements, 10.00% of the model)",
        "step 0: training 2.weight[0:2] (8 elements, 10.00% of the model) after loading",
        "step 0: training 0 (20 elements, 25.00% of the model); the schedule never trains 2.weight",
        "step 2: training 1 (20 elements, 25.00% of the model) after loading",
    ] * (dist.get_rank() == 0)
    lines = [call.args[0].getMessage() for call in handle.call_args_list]
    assert [line[: len(start)] for line, start in zip(lines, expected, strict=True)] == expected


@pytest.mark.ranks(1)
def test_a_load_at_the_last_step_does_not_need_a_selection_for_the_next(tmp_path):
    dsx.set_schedule(model := layers(), [["0"], ["1"]].__getitem__)
    train(engine := initialize(model, make_config()), 2)
    engine.save_checkpoint(tmp_path)
    assert engine.load_checkpoint(tmp_path)[0]


@pytest.mark.ranks(1)
@pytest.mark.parametrize(
    "pattern", ["model.layers.1.block_sparse_moe.gate", r"^model.layers.[0-9]+.block_sparse_moe.gate"]
)
def test_a_renamed_module_is_suggested_with_the_share_that_is_left(pattern):
    def layer():
        return nn.ModuleDict({"self_attn": nn.Linear(4, 4), "mlp": nn.ModuleDict({"gate": nn.Linear(4, 4)})})

    model = nn.ModuleDict({"model": nn.ModuleDict({"layers": nn.ModuleList([layer(), layer()])})})
    model["lm_head"] = nn.Linear(4, 4)
    with our_warnings() as messages:
        initialize(model, make_config({"unfrozen_parameters": ["^lm_head", pattern]}))
    (message,) = messages
    assert "did you mean 'model.layers." in message and ".mlp.gate'" in message
    assert "leaves 20.00% of the model training: lm_head.weight, lm_head.bias" in message
