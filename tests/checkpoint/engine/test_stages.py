"""Checkpoints cross between ZeRO stages, ours and plain DeepSpeed's."""

import os
from functools import partial

import pytest
import torch
from deepspeed.ops.adam import FusedAdam
from deepspeed.utils import safe_get_full_fp32_param
from torch.testing import assert_close

import deepspeed_ext as dsx
from tests.checkpoint.engine.test_resume import WithEmptyTensors
from tests.support.engines import BF16, FP16, adamw, our_warnings, raises_everywhere
from tests.support.runs import (
    STEPS,
    Counting,
    advance,
    assert_identical,
    host_weights,
    local_state,
    on_first_rank,
    start,
    step,
    unsharded_weights,
)
from tests.support.twin import TIGHT
from tests.support.versions import needs_deepspeed

TIED = partial(Counting, tied=True)
FIRST = ["embed", "layers.1", "gain"]


def leg(directory, number, until):
    engine = start(seed=int(until > 1), zero={"stage": number})
    engine.load_checkpoint(directory)
    advance(engine, until)
    engine.save_checkpoint(directory)
    if until == STEPS:
        assert_close(host_weights(engine), unsharded_weights(), **TIGHT)
    return engine.global_steps


def test_a_run_changes_its_stage_and_size_at_every_step(launch, tmp_path):
    for until, (number, size) in enumerate([(2, 2), (3, 3), (0, 2), (1, 3), (3, 1), (2, 3)], start=1):
        assert launch(size, leg, directory=tmp_path, number=number, until=until) == [until] * size


@pytest.mark.ranks(2)
def test_a_rank_writes_only_its_share_of_whole_weights(tmp_path):
    def sizes(number):
        start(zero={"stage": number}).save_checkpoint(tmp_path / str(number))
        files = (tmp_path / str(number)).rglob("other*")
        return sorted((file.parent.name, file.stat().st_size) for file in files)

    assert sizes(2) == sizes(3) != []


start_plain = partial(start, FIRST, make=TIED, block=None)
STEADY_FP16 = {"fp16": {**FP16["fp16"], "loss_scale_window": 100}}
PLAIN = {
    "stage 0": {"zero": {"stage": 0}},
    "stage 0, bf16": {"zero": {"stage": 0}, **BF16},
    "stage 0, fused": {"zero": {"stage": 0}, "optimizer": partial(adamw, cls=FusedAdam), **BF16},
    "stage 1": {"zero": {"stage": 1}},
    "stage 1, fp32 gradients": {"zero": {"stage": 1}, "data_types": {"grad_accum_dtype": "fp32"}, **BF16},
    "stage 2, fp16": {"zero": {"stage": 2}, **STEADY_FP16},
    "stage 2, round robin": {"zero": {"stage": 2, "round_robin_gradients": True}},
    "stage 2, aligned": {"zero": {"stage": 2, "parameter_alignment": True}},
}
NEEDS = {
    "stage 1, fp32 gradients": needs_deepspeed("0.19.0", "the last micro-batch is left out of the reduction"),
    "stage 2, aligned": needs_deepspeed("0.19.7", "there is no parameter_alignment"),
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", [pytest.param(name, marks=NEEDS.get(name, ())) for name in PLAIN])
def test_a_plain_run_moves_over(tmp_path, name):
    plain = start_plain(**PLAIN[name])
    step(plain, 3)
    plain.save_checkpoint(tmp_path, client_state={"epoch": 3})
    engine = start(FIRST, seed=1, make=TIED, **PLAIN[name])
    with our_warnings() as messages:
        assert engine.load_checkpoint(tmp_path)[1] == {"epoch": 3}
    assert ["by position" in message for message in messages] == [True] * (name == "stage 0")
    assert_identical(host_weights(engine), host_weights(plain))
    assert (engine.global_steps, engine.module.calls, engine.get_lr()) == (3, 3, plain.get_lr())
    for each in (plain, engine):
        step(each)
    # With the moments lost or misplaced, a weight would be off by about the learning rate of 5e-3.
    limit = 1e-6 if engine.module.gain.dtype == torch.float32 else 1e-4
    zero = plain.optimizer
    for key in ("gain", "embed.weight", "layers.1.linear.weight", "layers.1.norm.bias"):
        theirs = plain.module.get_parameter(key)
        master = (
            safe_get_full_fp32_param(theirs)
            if theirs.itemsize < 4 and "stage 0" not in name
            else master_of(zero, theirs)
        )
        assert_close(safe_get_full_fp32_param(engine.module.get_parameter(key)), master, atol=limit, rtol=0)


@pytest.mark.stages(2)
@pytest.mark.ranks(2)
def test_a_plain_run_with_tensors_of_no_elements_moves_over(tmp_path):
    plain = start(None, make=WithEmptyTensors, block=None)
    step(plain)
    plain.save_checkpoint(tmp_path)
    engine = start(None, seed=1, make=WithEmptyTensors)
    engine.load_checkpoint(tmp_path)
    for each in (plain, engine):
        step(each)
    assert_close(host_weights(engine), host_weights(plain), **TIGHT)


def master_of(zero, param):
    """In fp32, or at stage 0."""
    for group, params in enumerate(getattr(zero, "fp16_groups", ())):
        for index in (index for index, other in enumerate(params) if other is param):
            if hasattr(zero, "fp32_groups"):
                return zero.fp32_groups[group][index].detach()
            return zero.fp32_groups_flat[group].detach().split([p.numel() for p in params])[index].view_as(param)
    return param.detach()


@pytest.mark.ranks(2)
def test_plain_stage_0_in_fp16_has_other_gradients_and_the_load_says_so(tmp_path):
    options = {"zero": {"stage": 0}, "optimizer": partial(adamw, cls=FusedAdam), **STEADY_FP16}
    plain, engine = start_plain(**options), start(FIRST, make=TIED, **options)
    step(plain)
    plain.save_checkpoint(tmp_path)
    with our_warnings() as messages:
        engine.load_checkpoint(tmp_path)
    assert ["moments are then too small" in message for message in messages] == [True]
    for each in (plain, engine):
        step(each)
    ratio = float(engine.get_global_grad_norm() / plain.get_global_grad_norm())
    assert ratio == pytest.approx(engine.optimizer.loss_scale, rel=0.01) and ratio > 2


def run_plain(directory):
    engine = start_plain(zero={"stage": 2})
    step(engine)
    engine.save_checkpoint(directory)
    step(engine, 2)
    return {name: tensor.numpy() for name, tensor in host_weights(engine).items()}


def move_over(directory, expected, number):
    engine = start(["layers.2"], seed=1, make=TIED, zero={"stage": number})
    engine.load_checkpoint(directory)
    step(engine, 2)
    assert_close(host_weights(engine), {name: torch.from_numpy(array) for name, array in expected.items()}, **TIGHT)


def test_a_plain_run_goes_on_at_another_stage_and_size(launch, tmp_path):
    expected, *_ = launch(3, run_plain, directory=tmp_path)
    for number, size in [(3, 2), (0, 1)]:
        launch(size, move_over, directory=tmp_path, expected=expected, number=number)


@pytest.mark.ranks(2)
def test_plain_state_that_does_not_fit_is_refused(tmp_path):
    by_position, partitioned = start_plain(zero={"stage": 0}, **BF16), start_plain(zero={"stage": 2})
    for tag in ("early", "late"):
        step(partitioned)
        partitioned.save_checkpoint(tmp_path, tag)
    by_position.save_checkpoint(tmp_path, "stage0")
    name = "zero_pp_rank_1_mp_rank_00_optim_states.pt"
    on_first_rank(lambda: os.replace(tmp_path / "early" / name, tmp_path / "late" / name))

    engine = start(["embed", "layers.2", "gain"], make=TIED, zero={"stage": 2}, **BF16)  # the same shapes
    before = local_state(engine)
    for tag, message in [
        ("stage0", "by position"),
        ("late", "from different saves"),
        ("early", f"cannot read .*{name}"),
    ]:
        with raises_everywhere(dsx.CheckpointError, message):
            engine.load_checkpoint(tmp_path, tag)
    assert_identical(local_state(engine), before)
    engine.load_checkpoint(tmp_path, "stage0", load_optimizer_states=False)
    assert_identical(host_weights(engine), host_weights(by_position))
