"""A save between two micro-batches holds their gradients."""

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import deepspeed_ext as dsx
from deepspeed_ext.cli import main
from tests.support.engines import BF16, FP16, OFFLOAD_OPTIMIZER, our_warnings
from tests.support.runs import assert_identical, batch, host_weights, local_state, start, step
from tests.support.twin import TIGHT

FIRST = ["layers.1", "embed.weight[1:]", "head.weight[2:5]", "gain"]
MODES = {
    "fp32": {},
    "bf16 with fp32 sums": {**BF16, "data_types": {"grad_accum_dtype": "fp32"}},
    "fp16 on the host": {**FP16, "zero": OFFLOAD_OPTIMIZER, "zero_force_ds_cpu_optimizer": False},
}


def backward(engine, micro):
    engine.backward(engine(batch(1, micro, dist.get_rank(), dist.get_world_size())))


def micro_batches(engine, micros):
    for micro in micros:
        backward(engine, micro)
        engine.step()


@pytest.mark.every_stage(0, 1, 2, mode="fp32")
@pytest.mark.ranks(2)
@pytest.mark.parametrize("mode", MODES)
def test_the_run_goes_on_bit_for_bit(mode, tmp_path):
    unbroken, saving, resumed = (start(FIRST, gradient_accumulation_steps=4, **MODES[mode]) for _ in range(3))
    step(unbroken, 2)
    step(saving)
    with our_warnings() as messages:
        micro_batches(saving, [0, 1])
        saving.save_checkpoint(tmp_path, "between")
        micro_batches(saving, [2])
        backward(saving, 3)
        saving.save_checkpoint(tmp_path, "before the step")
        saving.step()
    assert not messages
    assert_identical(local_state(saving), local_state(unbroken))

    resumed.load_checkpoint(tmp_path, "between")
    micro_batches(resumed, [2, 3])
    assert_identical(local_state(resumed), local_state(unbroken))
    resumed.load_checkpoint(tmp_path, "before the step")
    resumed.step()
    assert_identical(local_state(resumed), local_state(unbroken))


def save_half_way(folder):
    engine = start(FIRST, gradient_accumulation_steps=4)
    step(engine)
    micro_batches(engine, [0, 1])
    engine.save_checkpoint(folder)
    micro_batches(engine, [2, 3])
    return {name: weight.numpy() for name, weight in host_weights(engine).items()}


def resume(folder, to_stage, window):
    engine = start(FIRST, seed=1, zero={"stage": to_stage}, gradient_accumulation_steps=window)
    engine.load_checkpoint(folder)
    if window == 4:
        micro_batches(engine, [2, 3])
    else:
        own = [batch(1, micro, dist.get_rank(), dist.get_world_size()) for micro in (2, 3)]
        engine.backward(engine(torch.cat(own)))
        engine.step()
    assert engine.global_steps == 2
    return {name: weight.numpy() for name, weight in host_weights(engine).items()}


@pytest.mark.every_stage(1)
def test_it_goes_on_at_another_world_size_stage_and_batch_size(launch, stage, tmp_path):
    expected = launch(2, save_half_way, folder=tmp_path)[0]
    assert not main(["verify", str(tmp_path)])
    for size, to_stage, window in [(1, 3 - stage, 4), (3, stage, 2), (2, (stage + 2) % 4, 4)]:
        assert_close(launch(size, resume, folder=tmp_path, to_stage=to_stage, window=window)[0], expected, **TIGHT)


@pytest.mark.stages(1, 3)
@pytest.mark.ranks(2)
def test_a_load_that_cannot_go_on_with_it_begins_the_window_again(tmp_path):
    save_half_way(tmp_path)
    for window, options, warns in [(3, {}, 1), (4, {"load_optimizer_states": False}, 0)]:
        engine = start(FIRST, gradient_accumulation_steps=window)
        with our_warnings() as messages:
            engine.load_checkpoint(tmp_path, **options)
        assert (engine.micro_steps, len(messages)) == (window, warns)
        assert dsx.set_trainable(engine, ["gain"])


@pytest.mark.stages(0, 3)
@pytest.mark.ranks(2)
def test_a_schedule_can_be_set_after_the_load(tmp_path):
    schedule = {"type": "badam", "every": 1}
    engines = [start(None, gradient_accumulation_steps=2) for _ in range(2)]
    dsx.set_schedule(engines[0], schedule)
    step(engines[0])
    micro_batches(engines[0], [0])
    engines[0].save_checkpoint(tmp_path)
    engines[1].load_checkpoint(tmp_path)
    dsx.set_schedule(engines[1], schedule)
    for engine in engines:
        micro_batches(engine, [1])
        step(engine)
    assert_identical(*map(host_weights, engines))


@pytest.mark.stages(1, 3)
@pytest.mark.ranks(2)
def test_a_loop_that_saves_before_its_step_and_resumes_from_the_top(tmp_path):
    saving, resumed = (start(FIRST, gradient_accumulation_steps=2) for _ in range(2))
    step(saving)
    micro_batches(saving, [0])
    backward(saving, 1)
    saving.save_checkpoint(tmp_path)
    saving.step()
    for _ in range(2):  # a load may follow a load
        resumed.load_checkpoint(tmp_path)
    with our_warnings() as messages:
        step(resumed)
    assert len(messages) == 1 and "That step begins again" in messages[0]
    assert_identical(host_weights(resumed), host_weights(saving))


@pytest.mark.stages(2, 3)
@pytest.mark.ranks(2)
def test_flags_that_are_waiting_are_saved_and_not_applied(tmp_path):
    unbroken, saving, resumed = (start(["layers.1"], block={"on_freeze": "drop"}, **BF16) for _ in range(3))
    for engine in (unbroken, saving):
        step(engine)
        engine.module.layers[1].requires_grad_(False)
        engine.module.head.requires_grad_(True)
    before = local_state(saving)
    saving.save_checkpoint(tmp_path)
    assert_identical(local_state(saving), before)
    resumed.load_checkpoint(tmp_path)
    for engine in (unbroken, resumed):
        step(engine)
    assert_identical(local_state(resumed), local_state(unbroken))
