import csv
import logging
from unittest import mock

import deepspeed
import pytest
import torch.distributed as dist
from torch.testing import assert_close

import deepspeed_ext as dsx
from deepspeed_ext.state.memory import StateMemory
from tests.support.engines import (
    FP16,
    adamw,
    initialize,
    make_config,
    raises_everywhere,
    train_step,
    trainable_names,
    weights,
)
from tests.support.models import WIDTH, TwoLayers, build
from tests.support.twin import TIGHT, Twin
from tests.switching.test_windows import bypass_root

pytestmark = pytest.mark.every_stage

ASCENDING = {"type": "badam", "every": 2, "order": "ascending"}


def follow(twin, selections):
    for patterns in selections:
        twin.reference.select(patterns, twin.on_freeze)
        twin.train()


@pytest.mark.every_stage(1, world_size=3)
@pytest.mark.ranks(1, 3)
def test_skipped_steps_count_and_a_window_is_one_step():
    block = {"schedule": {**ASCENDING, "always": ["gain"]}, "drop_rounding": "nearest"}
    twin = Twin(["*"], block=block, gradient_accumulation_steps=2, **FP16)
    follow(twin, [["layers.0", "gain"]])
    twin.overflow()
    follow(twin, [["layers.1", "gain"]] * 2 + [["layers.2", "gain"]] * 2 + [["layers.0", "gain"]])


@pytest.mark.ranks(2)
def test_blocks_of_rows_and_a_block_drawn_twice_keeps_its_state():
    blocks = [["embed[:5]"], ["embed[:5]"], {"embed": slice(3, 9), "head": [0]}]
    twin = Twin(["*"], block={"schedule": {**ASCENDING, "every": 1, "blocks": blocks}})
    follow(twin, [["embed[:5]"], ["embed[:5]"], ["embed[3:9]", "head[0]"], ["embed[:5]"]])


@pytest.mark.ranks(2)
def test_a_function_from_mid_run_and_its_end():
    def function(step):
        return [f"layers.{step % 3}", "head.bias"]

    twin = Twin(["embed"])
    twin.train()
    assert dsx.set_schedule(twin.engine, function).left == ("embed.weight",)
    follow(twin, map(function, (1, 2, 3)))
    with raises_everywhere(dsx.SwitchError, r"set_schedule\(target, None\)"):
        dsx.set_trainable(twin.engine, ["embed"])
    assert not dsx.set_schedule(twin.engine, None)
    twin.train()
    twin.select(["embed"])
    twin.train()


@pytest.mark.ranks(2)
def test_a_schedule_owns_the_flags():
    twin = Twin(["*"], block={"schedule": ASCENDING})
    twin.reference.select(["layers.0"])
    twin.model.requires_grad_(True)
    loss = twin.engine(twin.batch())
    twin.model.requires_grad_(False)
    twin.engine.backward(loss)
    twin.finish(twin.expected_gradients())
    follow(twin, [["layers.0"], ["layers.1"]])


@pytest.mark.every_stage(0, 2)
@pytest.mark.ranks(2)
def test_a_schedule_keeps_time_for_callers_that_bypass_the_root():
    twin = Twin(["*"], make=TwoLayers, block={"schedule": {**ASCENDING, "every": 1, "blocks": ["first", "second"]}})
    for layer in ["first", "second", "first"]:
        twin.reference.select([layer])
        twin.engine.backward(bypass_root(twin.model, twin.batch()))
        twin.engine.step()
        twin.reference.step(twin.expected_gradients())
        for name, weight in weights(twin.model).items():
            assert_close(weight, twin.reference.params[name].data, **TIGHT)
    train_step(twin.engine)
    twin.engine.backward(bypass_root(twin.model, twin.batch()))
    with raises_everywhere(dsx.SwitchError, r"switches at step 4.*refresh_trainable\(\)"):
        twin.engine.step()


@pytest.mark.every_stage(2)
@pytest.mark.ranks(2)
def test_only_the_first_block_is_ever_allocated():
    with mock.patch.object(StateMemory, "empty", autospec=True, side_effect=StateMemory.empty) as empty:
        initialize(build(), make_config({"schedule": ASCENDING}))
    assert 0 < max(call.args[1] for call in empty.call_args_list) <= WIDTH * (WIDTH + 3) // 2 + 2


@pytest.mark.ranks(2)
def test_a_schedule_set_before_initialize():
    model = build()
    dsx.set_trainable(model, ["layers.*.linear.bias"])
    dsx.set_schedule(model, {**ASCENDING, "order": "descending"})
    with raises_everywhere(dsx.SwitchError, "a schedule decides"):
        dsx.set_trainable(model, ["gain"])
    with raises_everywhere(dsx.ConfigError, "plain DeepSpeed would ignore"):
        initialize(model, make_config(block=None))
    with raises_everywhere(dsx.ConfigError, "schedule also says what trains"):
        initialize(model, make_config({"schedule": ASCENDING}))
    engine, *_ = deepspeed.initialize(model=model, optimizer=adamw, config=make_config())
    assert trainable_names(engine) == ["layers.2.linear.bias"]
    engine.destroy()
    assert trainable_names(model) == [f"layers.{index}.linear.bias" for index in range(3)]
    assert trainable_names(initialize(model, make_config())) == ["layers.2.linear.bias"]


@pytest.mark.ranks(2)
def test_a_schedule_on_a_submodule_is_refused():
    engine = initialize(build(), make_config())
    with raises_everywhere(dsx.ConfigError, "for the whole model"):
        dsx.set_schedule(engine.module.layers, ASCENDING)
    model = build()
    dsx.set_schedule(model.layers, ASCENDING)
    with raises_everywhere(dsx.ConfigError, "for the whole model"):
        initialize(model, make_config())


@pytest.mark.ranks(2)
def test_bad_schedules_raise_on_every_rank_and_training_goes_on():
    with raises_everywhere(dsx.RankMismatchError, "the schedule"):
        initialize(build(), make_config({"schedule": {**ASCENDING, "every": 5000 + dist.get_rank()}}))
    twin = Twin(["gain"])
    with raises_everywhere(dsx.ConfigError, "only what requires a gradient"):
        dsx.set_schedule(twin.engine, ASCENDING)
    dsx.set_schedule(twin.engine, lambda step: [["gain"], [f"layers.{dist.get_rank()}"]][step])
    twin.train()
    with raises_everywhere(dsx.RankMismatchError, "layers.0"):
        twin.engine(twin.batch())
    dsx.set_schedule(twin.engine, None)
    twin.train()


@pytest.mark.ranks(2)
def test_each_switch_is_logged_and_monitored(tmp_path):
    monitor = {"csv_monitor": {"enabled": True, "output_path": str(tmp_path), "job_name": "job"}}
    with mock.patch.object(logging.getLogger("deepspeed_ext"), "handle") as handle:
        engine = initialize(build(), make_config({"schedule": ASCENDING}, **monitor))
        for _ in range(5):
            train_step(engine)
    lines = [call.args[0].getMessage().partition(" elements")[0] for call in handle.call_args_list]
    assert lines == ([f"step {2 * i}: training layers.{i} (70" for i in range(3)] if dist.get_rank() == 0 else [])
    with open(tmp_path / "job" / "Train_Trainable_block_0.csv") as file:
        assert list(csv.reader(file))[1:] == [["0", "0"], ["16", "1"], ["32", "2"]]
    assert dsx.summary(engine).switches == 2


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stop", [3, 4], ids=["inside an interval", "between two"])
def test_the_monitor_is_told_once_what_trains_after_a_load(stop, tmp_path):
    engine = initialize(build(), make_config({"schedule": ASCENDING}))
    for _ in range(stop):
        train_step(engine)
    engine.save_checkpoint(tmp_path)
    monitor = {"csv_monitor": {"enabled": True, "output_path": str(tmp_path), "job_name": "job"}}
    resumed = initialize(build(), make_config({"schedule": ASCENDING}, **monitor))
    resumed.load_checkpoint(tmp_path)
    train_step(resumed)
    with open(tmp_path / "job" / "Train_Trainable_block_0.csv") as file:
        assert list(csv.reader(file))[1:] == [["0", "0"], [str(8 * stop), str(stop // 2)]]
