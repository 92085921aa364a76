"""An engine with no optimizer saves and loads weights."""

import copy

import pytest
import torch
from accelerate import Accelerator, DeepSpeedPlugin, PartialState
from torch.testing import assert_close

import deepspeed_ext as dsx
from deepspeed_ext.cli import main
from tests.support import runs
from tests.support.engines import adamw, initialize, make_config, raises_everywhere
from tests.support.models import Net, build
from tests.support.trainer import ON_CPU, clean_state

pytestmark = pytest.mark.every_stage

CONFIGS = {
    "with the block": make_config(),
    "without it": make_config(None),
    "persistent": make_config(zero={"stage3_param_persistence_threshold": 1000}),
    "stage 0": make_config(zero={"stage": 0}),
    "no ZeRO": {"train_micro_batch_size_per_gpu": 1},
}


def trained(folder, **options):
    engine = runs.start()
    runs.advance(engine, 1)
    engine.save_checkpoint(folder, client_state={"epoch": 4}, **options)
    return engine


@torch.no_grad()
def loss_of(engine):
    return engine(runs.batch(9))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("config", CONFIGS)
def test_it_computes_what_the_trained_engine_does(config, tmp_path):
    engine = trained(tmp_path)
    inference = initialize(build(runs.Counting, seed=1), CONFIGS[config], optimizer=None)
    loss_of(inference)  # what this leaves gathered must not outlive the load
    assert inference.load_checkpoint(tmp_path, load_optimizer_states=False)[1] == {"epoch": 4}
    assert inference.global_steps == 1
    assert_close(dsx.full_state_dict(inference), dsx.full_state_dict(engine), atol=0, rtol=0)
    assert loss_of(inference) == loss_of(engine)


@pytest.mark.every_stage(0, config="no ZeRO")
@pytest.mark.ranks(2)
@pytest.mark.parametrize("config", ["without it", "no ZeRO"])
def test_weights_that_were_left_out_are_checked(config, tmp_path):
    engine = trained(tmp_path, exclude_frozen_parameters=True)
    right, wrong = (initialize(build(runs.Counting, seed), CONFIGS[config], optimizer=None) for seed in (0, 1))
    right.load_checkpoint(tmp_path)
    assert loss_of(right) == loss_of(engine)
    with raises_everywhere(dsx.CheckpointError, "another base model"):
        wrong.load_checkpoint(tmp_path)


@pytest.mark.stages(3)
@pytest.mark.ranks(2)
@pytest.mark.parametrize("config", ["with the block", "without it"])
def test_a_sharded_one_saves_beside_the_engine_that_trains(config, tmp_path):
    engine = runs.start()
    reference, other = (initialize(build(runs.Counting, seed), CONFIGS[config], optimizer=None) for seed in (1, 2))
    loss_of(reference)
    for tag, each in {"pytorch_model": engine, "pytorch_model_1": reference}.items():  # as Accelerate's save_state does
        assert each.save_checkpoint(tmp_path, tag, client_state={"tag": tag}) is True
    with raises_everywhere(dsx.CheckpointError, "saved by an engine with no optimizer"):
        engine.load_checkpoint(tmp_path, "pytorch_model_1")
    assert other.load_checkpoint(tmp_path, "pytorch_model_1")[1] == {"tag": "pytorch_model_1"}
    engine.load_checkpoint(tmp_path, "pytorch_model_1", load_module_only=True)
    expected = dsx.full_state_dict(reference)
    for each in (other, engine):
        assert_close(dsx.full_state_dict(each), expected, atol=0, rtol=0)
    assert_close(dsx.checkpoint.read_state_dict(tmp_path)["head.weight"], expected["head.weight"], atol=0, rtol=0)
    assert main(["inspect", str(tmp_path)]) == main(["verify", str(tmp_path)]) == 0


@pytest.mark.stages(3)
@pytest.mark.ranks(2)
def test_accelerate_saves_and_loads_its_state_with_a_reference_model(tmp_path):
    configs = {"policy": make_config({"trainable": ["head"]}), "reference": make_config()}
    with clean_state():
        PartialState(cpu=ON_CPU)
        plugins = {
            name: DeepSpeedPlugin(hf_ds_config=config, zero3_init_flag=False) for name, config in configs.items()
        }
        accelerator, model = Accelerator(deepspeed_plugins=plugins), build(Net)
        engine, optimizer = accelerator.prepare(model, adamw(model.parameters()))
        accelerator.state.select_deepspeed_plugin("reference")
        reference = accelerator.prepare(build(Net, seed=1))
        accelerator.state.select_deepspeed_plugin("policy")
        runs.step(engine)
        accelerator.save_state(tmp_path)
        losses, state = [loss_of(engine), loss_of(reference)], copy.deepcopy(optimizer.state_dict())
        runs.step(engine)
        runs.edit(reference, "head.bias", torch.Tensor.zero_)
        accelerator.load_state(tmp_path)
        assert [loss_of(engine), loss_of(reference)] == losses
        runs.step(engine)
        optimizer.load_state_dict(state)
        runs.assert_identical(optimizer.state_dict()["state"], state["state"])
        engine.destroy()
