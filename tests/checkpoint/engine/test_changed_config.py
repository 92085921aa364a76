"""A resume follows a config whose selection has changed since the save."""

import copy

import pytest

import deepspeed_ext as dsx
from tests.support.engines import BF16, trainable_names
from tests.support.runs import assert_identical, host_weights, local_state, start, step

pytestmark = [pytest.mark.every_stage, pytest.mark.ranks(2)]

SCHEDULE = {"type": "badam", "every": 2}


@pytest.mark.parametrize("block", [{}, {"trainable": ["layers.1", "head"]}], ids=["empty", "trainable"])
def test_a_schedule_that_is_removed_from_the_config_ends(tmp_path, block):
    unbroken = start(None, block={"schedule": SCHEDULE})
    step(unbroken, 3)
    unbroken.save_checkpoint(tmp_path)
    dsx.set_schedule(unbroken, None)
    dsx.set_trainable(unbroken, block.get("trainable", ["*"]))
    resumed = start(None, seed=1, block=block)
    resumed.load_checkpoint(tmp_path)
    for engine in (unbroken, resumed):
        step(engine, 2)
    assert_identical(host_weights(resumed), host_weights(unbroken))


@pytest.mark.every_stage(1)
def test_a_schedule_that_the_script_sets_after_the_load_goes_on(tmp_path):
    unbroken, resumed = start(None), start(None, seed=1)
    dsx.set_schedule(unbroken, SCHEDULE)
    step(unbroken, 3)
    unbroken.save_checkpoint(tmp_path)
    resumed.load_checkpoint(tmp_path)
    assert trainable_names(resumed) == trainable_names(unbroken)
    dsx.set_schedule(resumed, SCHEDULE)
    for engine in (unbroken, resumed):
        step(engine, 2)
    assert_identical(local_state(resumed), local_state(unbroken))


@pytest.mark.parametrize(
    ("selected", "expected"),
    [(["layers.1"], ["layers.1", "gain"]), (["layers.1.norm", "head"],) * 2],
    ids=["same", "new"],
)
def test_load_state_dict_follows_the_config_as_a_checkpoint_does(selected, expected):
    unbroken = start(None, block={"trainable": ["layers.1"]}, scheduler=None, **BF16)
    dsx.set_trainable(unbroken, ["layers.1", "gain"])
    step(unbroken, 2)
    resumed = start(None, seed=1, block={"trainable": selected}, scheduler=None, **BF16)
    before, state = host_weights(resumed), copy.deepcopy(unbroken.optimizer.state_dict())
    resumed.optimizer.load_state_dict(state)
    assert_identical(host_weights(resumed), before)
    dsx.set_trainable(unbroken, expected)
    assert trainable_names(resumed) == trainable_names(unbroken)
    moments = [
        [each.get("exp_avg") for each in e.optimizer.state_dict()["state"].values()] for e in (resumed, unbroken)
    ]
    assert_identical(*moments)
    step(resumed)
    assert trainable_names(resumed) == trainable_names(unbroken)
