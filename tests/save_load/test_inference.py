"""An engine with no optimizer gets a checkpoint's weights."""

import pytest
import torch
from torch.testing import assert_close

import deepspeed_ext as dsx
from tests.support import runs
from tests.support.engines import initialize, make_config, raises_everywhere
from tests.support.models import build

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


@pytest.mark.ranks(2)
@pytest.mark.parametrize("config", ["without it", "no ZeRO"])
def test_weights_that_were_left_out_are_checked(config, tmp_path):
    engine = trained(tmp_path, exclude_frozen_parameters=True)
    right, wrong = (initialize(build(runs.Counting, seed), CONFIGS[config], optimizer=None) for seed in (0, 1))
    right.load_checkpoint(tmp_path)
    assert loss_of(right) == loss_of(engine)
    with raises_everywhere(dsx.CheckpointError, "another base model"):
        wrong.load_checkpoint(tmp_path)
