"""DeepSpeed's ``safe_get_*`` and ``safe_set_*`` functions, and gradients of frozen rows."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from deepspeed import utils
from deepspeed.ops.adam import DeepSpeedCPUAdam
from torch.testing import assert_close

import deepspeed_ext as dsx
from tests.support.engines import BF16, FP16, OFFLOAD_OPTIMIZER, adamw, device, raises_everywhere, weights
from tests.support.models import VOCABULARY, WIDTH, seeded
from tests.support.runs import edit
from tests.support.twin import TIGHT, Twin

pytestmark = pytest.mark.every_stage

OFFLOAD = {"optimizer": partial(adamw, cls=DeepSpeedCPUAdam), "reference_optimizer": adamw, "zero": OFFLOAD_OPTIMIZER}
MODES = {"device": {"zero": {"stage3_param_persistence_threshold": 100}}, "offload": OFFLOAD}
NAME, ROWS = "embed.weight", [1, 2, 4]


def two_cohorts(**options):
    """Rows of one tensor with different step counts, none of them on the last of three ranks."""
    twin = Twin([f"{NAME}[1:3]", "head"], gradient_clipping=0.3, **options)
    twin.train()
    twin.select([f"{NAME}[1:3,4]", "head"])
    twin.train()
    return twin, twin.params[NAME]


def random_values(seed):
    return torch.rand(VOCABULARY, WIDTH, generator=seeded(seed)).to(device())


def only_rows(values):
    kept = torch.zeros_like(values)
    kept[ROWS] = values[ROWS]
    return kept


def local_part(param, values):
    size = param.ds_tensor.numel()
    return torch.cat([values.flatten(), values.new_zeros(size)])[dist.get_rank() * size :][:size]


@pytest.mark.every_stage(0, mode="device")
@pytest.mark.ranks(3)
@pytest.mark.parametrize("mode", MODES)
def test_getters_keep_full_shapes(mode):
    twin, param = two_cohorts(**MODES[mode])
    twin.engine.backward(twin.engine(twin.batch()))
    assert_close(utils.safe_get_full_grad(param), twin.expected_gradients()[NAME], **TIGHT)
    assert_close(utils.safe_get_full_fp32_param(param), twin.reference.full(NAME), **TIGHT)
    assert_close(utils.safe_get_full_optimizer_state(param, "exp_avg"), twin.reference.full(NAME, "exp_avg"), **TIGHT)
    frozen = twin.params["gain"]
    assert utils.safe_get_full_grad(frozen) is None
    assert utils.safe_get_full_fp32_param(frozen) is None
    with raises_everywhere(dsx.DeepSpeedExtError, f"no 'exp_agv' .* {NAME}"):
        utils.safe_get_full_optimizer_state(param, "exp_agv")


@pytest.mark.every_stage(1, 2, how="full", mode="device")
@pytest.mark.ranks(3)
@pytest.mark.parametrize("how", ["full", "local"])
@pytest.mark.parametrize("mode", MODES)
def test_setters_reach_every_weight_and_the_state_of_trainable_rows(mode, how, stage):
    how = how if stage == 3 else "full"  # DeepSpeed has the local functions for stage 3 only
    twin, param = two_cohorts(**MODES[mode], **BF16)
    fit = partial(local_part, param) if how == "local" else lambda values: values
    master, moment, gradient = random_values(0), random_values(1), random_values(2).bfloat16().float()
    if how == "local":  # no other rank learns of a local write, so gathered copies are the caller's to drop
        twin.engine.empty_partition_cache()
    getattr(utils, f"safe_set_{how}_fp32_param")(param, fit(master))
    getattr(utils, f"safe_set_{how}_optimizer_state")(param, fit(moment), "exp_avg")
    twin.reference.params[NAME].data.copy_(master)
    for row in ROWS:
        unit = twin.reference.masters[NAME, row]
        unit.data.copy_(master[row])
        twin.reference.optimizer.state[unit]["exp_avg"].copy_(moment[row])
    twin.resync()
    twin.check()

    twin.engine.backward(twin.engine(twin.batch()))
    getattr(utils, f"safe_set_{how}_grad")(param, fit(gradient))
    utils.safe_update_full_grad_vectorized([param, twin.params["gain"]], lambda values, _: values * 2)
    twin.finish(twin.expected_gradients() | {NAME: only_rows(gradient * 2)})


@pytest.mark.ranks(2)
def test_setters_refuse_what_would_be_lost():
    twin = Twin(["head"])
    with raises_everywhere(dsx.DeepSpeedExtError, "before its first optimizer step"):
        utils.safe_set_full_optimizer_state(twin.params["head.weight"], random_values(0), "exp_avg")
    with raises_everywhere(dsx.DeepSpeedExtError, "7 elements and needs 91"):
        utils.safe_set_full_fp32_param(twin.params["head.weight"], random_values(0)[0])
    twin.flip(["head", NAME])
    with raises_everywhere(dsx.DeepSpeedExtError, "refresh_trainable"):
        utils.safe_set_full_grad(twin.params[NAME], random_values(0))
    twin.train()


@pytest.mark.every_stage(0)
@pytest.mark.ranks(3)
def test_setting_a_weight_reaches_frozen_rows_and_their_kept_masters():
    twin = Twin([NAME, "head"], keep="all", **BF16)
    twin.train()
    for seed, selection in enumerate(([f"{NAME}[:2]", "head"], ["head"])):
        twin.select(selection, "keep")
        utils.safe_set_full_fp32_param(twin.params[NAME], values := random_values(seed))
        twin.reference.params[NAME].data.copy_(values)
        for row in range(VOCABULARY):
            twin.reference.masters[NAME, row].data.copy_(values[row])
        twin.resync()
        twin.train()
    twin.select([NAME])
    twin.train()


@pytest.mark.ranks(2)
def test_reading_a_master_while_other_weights_are_swapped_in_changes_nothing():
    twin = Twin(["head", "gain"], **BF16)
    twin.train()
    param, live = twin.params["head.weight"], weights(twin.model)["head.weight"]
    for values in (live + 1, live):
        edit(twin.engine, "head.weight", lambda data, values=values: data.copy_(values))
        assert_close(utils.safe_get_full_fp32_param(param).bfloat16(), values, atol=0, rtol=0)
    twin.train()


@pytest.mark.every_stage(0, 2, options=FP16, world_size=3)
@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("options", [{}, FP16, OFFLOAD], ids=["fp32", "fp16", "offload"])
def test_inf_and_nan_in_frozen_rows_reach_nothing(options):
    def poison(gradient):
        gradient = gradient.clone()
        gradient[0], gradient[3], gradient[5:] = float("inf"), float("nan"), float("-inf")
        return gradient

    twin, param = two_cohorts(**options, gradient_accumulation_steps=2)
    fired = []
    param.register_hook(lambda gradient: fired.append(True) or poison(gradient))
    twin.train(2)
    assert len(fired) == 4
    twin.engine.backward(twin.engine(twin.batch()))
    assert not twin.engine.optimizer.has_overflow()
    twin.engine.backward(twin.engine(twin.batch()) * float("inf"))
    assert twin.engine.optimizer.has_overflow()
    assert twin.engine.skipped_steps == 0
