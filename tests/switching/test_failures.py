"""A failure on one rank leaves every rank in the same, known state."""

import os
from contextlib import nullcontext
from functools import partial
from itertools import count
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from deepspeed.ops.adam import DeepSpeedCPUAdam

import deepspeed_ext as dsx
from deepspeed_ext import ops
from deepspeed_ext.ops import backend
from tests.support import simulated_device
from tests.support.engines import (
    BF16,
    OFFLOAD_OPTIMIZER,
    adamw,
    device,
    initialize,
    make_config,
    our_warnings,
    raises_everywhere,
    trainable_names,
    weights,
)
from tests.support.failures import attempt, attempt_step, attempt_switch
from tests.support.layers import inputs, layers, moved, train
from tests.support.reference import pick
from tests.support.runs import assert_identical
from tests.support.twin import Twin

pytestmark = pytest.mark.every_stage

FIRST = ["layers.0.linear", "gain", "embed.weight[2:9]"]
SECOND = ["layers.0.linear.weight", "head.bias", "embed.weight[6:]"]
OFFLOAD = {"optimizer": partial(adamw, cls=DeepSpeedCPUAdam), "reference_optimizer": adamw, "zero": OFFLOAD_OPTIMIZER}


@pytest.mark.every_stage(2, on_freeze="drop")
@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("on_freeze", "options"), [("drop", BF16), ("keep", OFFLOAD), ("offload", BF16)], ids=["drop", "keep", "offload"]
)
def test_any_allocation_of_a_switch_may_fail(on_freeze, options):
    twin = Twin(FIRST, block={"on_freeze": on_freeze}, **options)
    for patterns in (SECOND, FIRST):
        twin.train()
        leaving, losses = twin.reference.active - pick(twin.reference.model, patterns), []
        for nth in count(1):
            if (lost := attempt_switch(twin, patterns, None, nth)) is None:
                break
            losses.append(lost)
            if nth % 4 == 1:
                twin.train()
        # A switch drops all that leaves before it allocates for what joins, which is where it fails last.
        assert losses[-1] == (leaving if on_freeze == "drop" else set())
    twin.train()


@pytest.mark.every_stage(0)
@pytest.mark.ranks(2)
def test_a_failed_switch_undoes_its_stochastic_rounding(tmp_path):
    engine = initialize(layers(), make_config({"trainable": ["0", "1"], "drop_rounding": "stochastic"}, **BF16))
    train(engine, 2)
    before = weights(engine.module)
    ops.prepare(device())  # its self-check would take the failure
    with mock.patch.object(ops, "scatter_rounded", wraps=ops.scatter_rounded) as rounding:
        for nth in count(1):
            # The row that stays is copied out of its cohort after the others have been rounded.
            error = attempt(lambda: dsx.set_trainable(engine, ["0", "1.weight[-1:]"]), nth)
            if error is None or "dropped" in str(error):
                break
            assert_identical(weights(engine.module), before)
    assert nth > 3 and rounding.call_count > 3
    with pytest.raises(AssertionError):  # so there was something to undo
        assert_identical(weights(engine.module), before)


@pytest.mark.ranks(2, simulated=True)
def test_the_devices_own_error_is_caught_as_torchs_on_every_rank(tmp_path):
    train(engine := initialize(layers(), make_config({"trainable": ["0"]})))
    failing = simulated_device.failing_allocation() if dist.get_rank() else nullcontext()
    with raises_everywhere(torch.OutOfMemoryError, r"on rank 1: .*as it was before.*0\.weight, 0\.bias had"), failing:
        dsx.set_trainable(engine, ["1", "2", "3"])
    assert trainable_names(engine) == [name for name, param in engine.module.named_parameters() if param.requires_grad]
    dsx.set_trainable(engine, ["1.bias"])
    assert list(moved(engine)) == ["1.bias"]
    engine.save_checkpoint(tmp_path)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "block",
    [{}, {"schedule": {"type": "badam", "every": 1, "blocks": ["0", "1.weight"], "order": "ascending"}}],
    ids=["flags", "schedule"],
)
def test_if_the_way_back_fails_too_nothing_trains_until_the_next_switch(block, tmp_path):
    model = layers().requires_grad_(False)
    model[0].requires_grad_(True)
    train(engine := initialize(model, make_config(block)))
    model.requires_grad_(False)[1].weight.requires_grad_(True)
    assert "nothing trains until the next switch" in str(attempt(engine.optimizer.refresh_trainable, 1, lasting=True))
    assert trainable_names(engine) == [] and dsx.summary(engine).state_bytes == 0
    engine.save_checkpoint(tmp_path)
    assert list(moved(engine, 1)) == ["1.weight"]


@pytest.mark.ranks(2)
def test_a_failed_reset_or_schedule_changes_nothing():
    twin = Twin(FIRST)
    twin.train()
    assert attempt(lambda: dsx.reset_optimizer_state(twin.engine, ["embed.weight[3]"]), 2)
    twin.train()
    assert "as it was before" in str(attempt(lambda: dsx.set_schedule(twin.engine, lambda _: [*FIRST, "head"]), 1))
    twin.train()


@pytest.mark.ranks(2)
def test_a_misspelt_kernel_mode_on_one_rank_is_refused_before_anything_changes():
    twin = Twin(["head"])
    twin.train()
    mode = {backend.MODE_VARIABLE: "refrence"} if dist.get_rank() else {}
    with mock.patch.dict(backend._backends, clear=bool(mode)), mock.patch.dict(os.environ, mode):
        with raises_everywhere(dsx.ConfigError, "on rank 1: .*refrence"):
            dsx.set_trainable(twin.engine, ["embed.weight[::2]"])
        twin.train()
        twin.select(["layers.0"])
    twin.train()


@pytest.mark.ranks(2)
def test_a_failed_start_leaves_the_model_usable():
    model = layers()
    allocate = mock.patch("deepspeed_ext.state.memory.StateMemory.empty", side_effect=lambda *_: torch.empty(1 << 60))
    with allocate if dist.get_rank() else nullcontext(), raises_everywhere(torch.OutOfMemoryError, "on rank 1"):
        initialize(model, make_config())
    assert len(moved(initialize(model, make_config()))) == 8


def backward(engine):
    engine.backward(engine(inputs(engine.global_steps).bfloat16()).square().mean())


@pytest.mark.every_stage(1)
@pytest.mark.ranks(2)
def test_after_any_failure_in_a_step_only_a_load_lets_training_go_on(tmp_path):
    def start():
        engine = initialize(layers(), make_config({"trainable": ["0"]}, **BF16, wall_clock_breakdown=True))
        train(engine)
        dsx.set_trainable(engine, ["0", "2.weight[1:]"])  # the second cohort's moments are allocated in the step
        return engine

    unbroken, engine = start(), start()
    engine.save_checkpoint(tmp_path)
    train(unbroken)
    for nth in count(1):
        backward(engine)
        if attempt_step(engine, nth) is None:
            break
        for call in (engine.step, lambda: backward(engine), lambda: engine.save_checkpoint(tmp_path)):
            with raises_everywhere(dsx.DeepSpeedExtError, "step failed.*Load a checkpoint"):
                call()
        engine.load_checkpoint(tmp_path)
    assert nth > 4
    assert_identical(weights(engine.module), weights(unbroken.module))


@pytest.mark.every_stage(0)
@pytest.mark.ranks(2)
def test_an_interrupt_on_one_rank_stops_all_and_a_load_of_weights_starts_fresh(tmp_path):
    train(engine := initialize(layers(), make_config({"trainable": ["0"]}, **BF16)))
    engine.save_checkpoint(tmp_path)
    backward(engine)
    engine.lr_scheduler = mock.Mock(**{"step.side_effect": KeyboardInterrupt if dist.get_rank() else None})
    with pytest.raises(KeyboardInterrupt) if dist.get_rank() else nullcontext():
        engine.step()
    engine.lr_scheduler = None
    with raises_everywhere(dsx.DeepSpeedExtError, "on rank 1: .*KeyboardInterrupt"):
        backward(engine)
    engine.optimizer.zero_grad()  # stages 0 and 1 learn of it after their backward
    with our_warnings() as messages:
        engine.load_checkpoint(tmp_path, load_optimizer_states=False)
    assert "starts fresh" in messages[0] and [t.steps for t in dsx.summary(engine).trainable] == [(0,), (0,)]
    assert list(moved(engine)) == ["0.weight", "0.bias"]


@pytest.mark.every_stage(2)
@pytest.mark.ranks(2)
def test_a_load_that_fails_halfway_blocks_training_until_another_succeeds(tmp_path):
    train(engine := initialize(layers(), make_config(**BF16)))
    engine.save_checkpoint(tmp_path)
    engine.optimizer.add_param_group({"params": [engine.module[0].bias]})  # the load removes it before it fails
    train(engine)
    allocate = mock.patch("deepspeed_ext.state.memory.StateMemory.empty", side_effect=MemoryError)
    with allocate if dist.get_rank() else nullcontext(), raises_everywhere(dsx.CheckpointError, "partly loaded"):
        engine.load_checkpoint(tmp_path)
    with raises_everywhere(dsx.DeepSpeedExtError, "Load a checkpoint"):
        backward(engine)
    engine.load_checkpoint(tmp_path)
    assert len(moved(engine)) == 8
