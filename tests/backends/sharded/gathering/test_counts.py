"""Collectives and bytes of a step, on the set-up of benchmarks/whole_step.py. Times are there."""

import pytest
import torch.distributed as dist

import deepspeed_ext as dsx
from benchmarks import harness, whole_step
from tests.backends.sharded.gathering.support import traffic_of
from tests.support.engines import initialize

TOKENS = 4
LAYER = 4 * 3_540_096


def engine_with(block, model=None, micro_batches=1):
    model = model or whole_step.model()
    config = harness.config_without_reuse(block) | {"gradient_accumulation_steps": micro_batches}
    engine = initialize(model, config, harness.adamw(model))
    whole_step.window_of(engine, TOKENS)
    return engine


def step_of(engine):
    return traffic_of(whole_step.window_of, engine, TOKENS)


@pytest.mark.ranks(2)
def test_by_default_a_step_sends_about_what_fsdp2_does():
    fsdp2 = whole_step.WAYS["FSDP2"](1, TOKENS)
    fsdp2()
    peer, engine = traffic_of(fsdp2), engine_with({})
    steady = step_of(engine)
    dsx.set_trainable(engine, ["model.layers.6"])
    step_of(engine)
    dsx.set_trainable(engine, [f"model.layers.{whole_step.TRAINED}"])
    for ours in (steady, step_of(engine)):
        assert len(ours.collectives) <= len(peer.collectives) + 5
        assert sum(ours.gathers) <= sum(peer.gathers)
        assert ours.gradient_reductions == [LAYER]


@pytest.mark.ranks(2)
def test_with_all_kept_a_window_gathers_the_trainable_layer_once():
    engine = engine_with({"keep_gathered": "all"}, micro_batches=4)
    assert sum(step_of(engine).gathers) == LAYER
    dsx.set_trainable(engine, ["model.layers.1"])  # the copies stay, and only the last update is still to be gathered
    assert sum(step_of(engine).gathers) == sum(step_of(engine).gathers) == LAYER


@pytest.mark.ranks(2)
def test_half_of_the_model_lies_between():
    budget = sum(param.nbytes for param in whole_step.model().parameters()) // 2
    nothing, half = engine_with({}), engine_with({"keep_gathered": budget})
    # It saves more than its own size, since it keeps first what is gathered twice.
    assert LAYER < sum(step_of(half).gathers) < sum(step_of(nothing).gathers) - 1.5 * budget
    before = dsx.summary(half)
    assert 0.99 * budget < before.gathered_bytes <= budget
    assert "model.embed_tokens.weight" in before.gathered and "kept gathered" in repr(before)
    dsx.set_trainable(half, ["model.layers.2"])
    first, second = sum(step_of(half).gathers), sum(step_of(half).gathers)
    after = dsx.summary(half)
    new = sum(4 * half.module.get_parameter(name).ds_numel for name in {*after.gathered} - {*before.gathered})
    assert first - second <= new + LAYER  # the layer that has just been updated
    assert new < budget / 3 and after.gathered_bytes <= budget


@pytest.mark.ranks(2)
def test_rows_cost_their_own_bytes():
    model = harness.llama("135M", layers=1, vocab_size=whole_step.VOCABULARY, tie_word_embeddings=False)
    dsx.set_trainable(model, ["model.embed_tokens.weight[-32:]", "lm_head.weight[-32:]"])
    engine, own = engine_with({}, model), 2 * 32 * 576 * 4
    assert step_of(engine).gradient_reductions == [own]
    assert dsx.summary(engine).gradient_bytes == own * dist.get_rank()  # the last rank has all these rows
