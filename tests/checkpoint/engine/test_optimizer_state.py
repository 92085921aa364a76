"""The optimizer's own ``state_dict``, and saved state that the optimizer could not step with."""

import copy
import io
from functools import partial
from operator import attrgetter

import pytest
import torch
import torch.distributed as dist

import deepspeed_ext as dsx
from tests.state.test_other_optimizers import LooksAhead
from tests.support.engines import BF16, FP16, adamw, initialize, make_config, raises_everywhere, weights
from tests.support.layers import layers, train
from tests.support.runs import SWITCHES, advance, assert_identical, host_weights, local_state, start, step

pytestmark = pytest.mark.every_stage


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=True)


def optimizer_state(engine):
    return {key: local_state(engine)[key] for key in ("shards", "flags", "trainable", "cohorts", "groups", "scaler")}


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("optimizer_of", "options", "weights_first"),
    [(attrgetter("optimizer"), FP16, True), (attrgetter("basic_optimizer"), BF16, False)],
    ids=["the engine's", "the script's"],
)
def test_a_run_goes_on_from_state_dicts(optimizer_of, options, weights_first):
    unbroken, resumed = start(SWITCHES[0][0], scheduler=None, **options), start(seed=1, scheduler=None, **options)
    advance(unbroken, 3)
    model, state = dsx.full_state_dict(unbroken), through_a_file(optimizer_of(unbroken).state_dict())
    loads = [partial(optimizer_of(resumed).load_state_dict, state), partial(dsx.load_full_state_dict, resumed, model)]
    for load in reversed(loads) if weights_first else loads:
        load()
    resumed.global_steps = unbroken.global_steps
    for engine in (unbroken, resumed):
        advance(engine, 5)
    assert_identical(optimizer_state(resumed), optimizer_state(unbroken))


@pytest.mark.every_stage(0, optimizer=adamw)
@pytest.mark.ranks(2)
@pytest.mark.parametrize("optimizer", [adamw, LooksAhead], ids=["AdamW", "a wrapper"])
def test_the_state_dict_is_no_copy_and_can_be_loaded_as_it_is(optimizer):
    def elementwise(params):
        made = optimizer(params)
        made.elementwise_update = True
        return made

    engine, unbroken = (initialize(layers(), make_config(zero={"sub_group_size": 10}), elementwise) for _ in range(2))
    train(engine, 3)
    state = engine.basic_optimizer.state_dict()
    held = {
        value.data_ptr()
        for cohort in engine.optimizer._job.state.store.cohorts
        for value in cohort.state.entries.values()
    }
    assert {value.data_ptr() for entry in state["state"].values() for value in entry.values()} == held != set()
    assert state["param_groups"][0]["lr"] == 1e-2
    engine.basic_optimizer.load_state_dict(state)
    train(engine, 2)
    train(unbroken, 5)
    assert_identical(weights(engine.module), weights(unbroken.module))
    engine.destroy()
    assert "deepspeed_ext" not in engine.basic_optimizer.state_dict()


@pytest.mark.every_stage(2)
@pytest.mark.ranks(2)
def test_the_weights_follow_the_masters_only_where_deepspeed_makes_them(stage):
    saved, engine = start(**BF16), start(**BF16)
    step(saved)
    states, before = [None, None], host_weights(engine)
    dist.all_gather_object(states, through_a_file(saved.optimizer.state_dict()))
    engine.optimizer.load_state_dict(states[dist.get_rank()])
    for group in engine.optimizer.param_groups:
        group["lr"] = 0.0
    step(engine)
    assert_identical(host_weights(engine), before)
    engine.optimizer.load_state_dict(states, load_from_fp32_weights=stage < 3)
    assert_identical(host_weights(engine), host_weights(saved))
    assert_identical(head_master(engine), head_master(saved))


def head_master(engine):
    return engine.optimizer.get_full_hp_param(engine.module.head.weight).cpu()


@pytest.mark.ranks(2)
def test_a_state_dict_that_does_not_fit_is_refused():
    engine = start()
    early, states = copy.deepcopy(engine.optimizer.state_dict()), [None, None]
    step(engine)
    dist.all_gather_object(states, through_a_file(engine.optimizer.state_dict()))
    before = local_state(engine)
    for message, state in [
        ("on rank 1: the state dict is that of rank 0 of 2", states[0]),
        ("disagree .* step counts", states[1] if dist.get_rank() else early),
        ("takes what state_dict", adamw(layers().parameters()).state_dict()),
        ("state for 0.weight", initialize(layers(), make_config()).optimizer.state_dict()),
    ]:
        with raises_everywhere(dsx.DeepSpeedExtError, message):
            engine.optimizer.load_state_dict(state)
    assert_identical(local_state(engine), before)
    step(engine)


class AdamW(torch.optim.Optimizer):
    """Another library's class of that name. It keeps its moments under the given keys, and in the given dtype."""

    elementwise_update = True

    def __init__(self, params, keys=("state1", "state2"), dtype=torch.float32, late=None):
        super().__init__(params, {"lr": 1e-2, "betas": (0.9, 0.999), "eps": 1e-3, "weight_decay": 0.0})
        self.keys, self.dtype, self.late = keys, dtype, late

    def step(self):
        for group in self.param_groups:
            for param in group["params"]:
                if not (state := self.state[param]):
                    state.update({key: torch.zeros_like(param, dtype=self.dtype) for key in self.keys}, step=0)
                if self.late and group.get("warm"):
                    state.setdefault(self.late, torch.zeros_like(param))
                state["step"] += 1
                param.data -= group["lr"] * (param.grad + sum(state[key].add_(1) for key in self.keys))
            group["warm"] = True


TORCH_KEYS = ("exp_avg", "exp_avg_sq")
MISFITS = {
    "into torch's": (AdamW, adamw, "needs exp_avg, exp_avg_sq"),
    "from torch's": (adamw, AdamW, "needs state1, state2"),
    "another option": (AdamW, partial(AdamW, keys=("state1", "state2", "state3")), "needs state3"),
    "8 bits": (partial(AdamW, keys=TORCH_KEYS, dtype=torch.uint8), adamw, "an integer for each element as exp_avg"),
    "amsgrad": (
        partial(adamw, cls=torch.optim.Adam),
        partial(adamw, cls=partial(torch.optim.AdamW, amsgrad=True)),
        "needs max_exp_avg_sq",
    ),
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", MISFITS)
def test_state_that_the_optimizer_cannot_step_with_is_refused_at_the_load(name, tmp_path):
    saved, engine = (start(optimizer=optimizer) for optimizer in MISFITS[name][:2])
    step(saved)
    saved.save_checkpoint(tmp_path)
    before = local_state(engine)
    for load in (
        lambda: engine.load_checkpoint(tmp_path),
        lambda: engine.optimizer.load_state_dict(saved.optimizer.state_dict()),
    ):
        with raises_everywhere(dsx.CheckpointError, MISFITS[name][2]):
            load()
    assert_identical(local_state(engine), before)
    step(engine)


@pytest.mark.ranks(2)
def test_state_that_a_later_step_adds_need_not_be_saved(tmp_path):
    unbroken, resumed = (start(optimizer=partial(AdamW, late="slow")) for _ in range(2))
    step(unbroken)
    unbroken.save_checkpoint(tmp_path)
    resumed.load_checkpoint(tmp_path)
    for engine in (unbroken, resumed):
        step(engine)
    assert_identical(local_state(resumed), local_state(unbroken))


@pytest.mark.every_stage(2)
@pytest.mark.ranks(2)
def test_masters_reach_every_rank_for_a_tensor_that_has_both_trainable_and_kept_rows():
    saved, engine = start(**BF16), start(**BF16)
    for rows in ("[:2]", "[-2:]"):
        dsx.set_trainable(saved, [f"head.weight{rows}"], on_freeze="keep")
        step(saved)
    engine.optimizer.load_state_dict(through_a_file(saved.optimizer.state_dict()), load_from_fp32_weights=True)
    assert_identical(host_weights(engine)["head.weight"], host_weights(saved)["head.weight"])
