"""The rules of switching, on a backend with whole weights and with no process group."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import deepspeed_ext as dsx
from deepspeed_ext.selection import resolve
from deepspeed_ext.state.cohort_store import Status
from deepspeed_ext.state.trainable_state import NewCohort
from deepspeed_ext.switching.new_state import NewState
from deepspeed_ext.switching.switcher import Choice
from tests.support.engines import adamw
from tests.support.models import build, seeded
from tests.support.reference import Reference
from tests.support.whole_weights import backward, start_job, step

pytestmark = pytest.mark.every_stage


@pytest.fixture(autouse=True)
def _no_process_group():
    assert not dist.is_initialized()


def layers():
    return nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)))


def loss_of(model, seed=0):
    return model(torch.randn(5, 4, generator=seeded(seed))).square().mean()


def select(job, patterns, on_freeze=None):
    return job.switcher.select(lambda: Choice(resolve(patterns, job.switcher.catalog)), on_freeze, None)


def train(job):
    backward(job, loss_of(job.engine.module, job.engine.global_steps))
    step(job)


@pytest.mark.parametrize("on_freeze", ["drop", "keep", "offload"])
def test_switches_equal_pytorch(on_freeze):
    job = start_job(model := build(layers), adamw, on_freeze=on_freeze)
    reference = Reference(build(layers), adamw([{"params": []}]), lambda _: 0)
    for number, patterns in enumerate([["0"], ["0", "2.weight[1:3]"], ["1", "2.weight[2:]"], ["*"], ["0.bias"]]):
        select(job, patterns)
        reference.select(patterns, on_freeze)
        train(job)
        reference.step(reference.gradients([loss_of(reference.model, number)]))
        assert_close(model.state_dict(), reference.model.state_dict())


def test_a_change_tells_joining_from_resuming():
    job = start_job(build(layers), adamw, trainable=["0.weight[:2]"], on_freeze="keep")
    train(job)
    assert select(job, ["1.bias"]) == dsx.Change(joined=("1.bias",), left=("0.weight[0:2]",))
    assert select(job, ["0.weight"]) == dsx.Change(("0.weight[2:4]",), ("0.weight[0:2]",), ("1.bias",))
    assert not select(job, ["0.weight"])


def test_a_refused_switch_changes_nothing():
    job = start_job(model := build(layers), adamw, trainable=["0"])
    backward(job, loss_of(model))
    with pytest.raises(dsx.SwitchError, match="middle of an accumulation window"):
        select(job, ["1"])
    step(job)
    with pytest.raises(dsx.SwitchError, match="would be empty"):
        select(job, ["0", "!0"])
    assert [name for name, param in model.named_parameters() if param.requires_grad] == list(job.state.active)
    assert list(job.state.active) == ["0.weight", "0.bias"]


def test_a_freeze_inside_a_window_waits_and_a_thaw_is_refused():
    job = start_job(model := build(layers), adamw, trainable=["0", "1"])
    backward(job, loss_of(model))
    model[0].requires_grad_(False)
    backward(job, loss_of(model))
    model[2].requires_grad_(True)
    with pytest.raises(dsx.SwitchError, match=r"turned on for 2\.weight"):
        loss_of(model)
    model[2].requires_grad_(False)
    before = model[0].weight.clone()
    step(job)
    assert not torch.equal(model[0].weight, before)
    loss_of(model)
    assert list(job.state.active) == ["1.weight", "1.bias"]


def test_a_schedule_owns_the_flags():
    schedule = {"type": "badam", "every": 1, "blocks": [["0"], ["2"]], "order": "ascending"}
    job = start_job(model := build(layers), adamw, schedule=schedule)
    trained = []
    for _ in range(3):
        model.requires_grad_(True)
        train(job)
        trained.append(next(iter(job.state.active)))
    assert trained == ["0.weight", "2.weight", "0.weight"]
    with pytest.raises(dsx.SwitchError, match="a schedule decides"):
        select(job, ["1"])


def test_stochastic_rounding_publishes_the_weights_that_it_wrote():
    job = start_job(build(layers).bfloat16(), adamw, trainable=["0", "1.bias"], drop_rounding="stochastic")
    job.engine.global_steps = 1  # before the first step there is nothing to round
    select(job, ["0"])
    assert job.backend.published == ["1.bias"]


def test_new_state_replaces_the_old_and_what_it_leaves_out_starts_fresh():
    job = start_job(build(layers), adamw, trainable=["0"])
    train(job)
    catalog = job.switcher.catalog
    given = NewCohort(resolve(["0.weight[:1]"], catalog), 0, Status.ACTIVE, 7, lambda cohort: cohort.master.fill_(2))
    job.switcher.replace_state(
        NewState(discarded=catalog.tensors, cohorts=[given], trainable=resolve(["0.weight"], catalog))
    )
    first, rest = job.state.store.active
    assert (first.steps, first.master.tolist()) == (7, [2.0] * 4)
    assert (rest.steps, rest.master.tolist()) == (0, job.engine.module[0].weight[1:].flatten().tolist())
    assert [shard.name for shard in job.state.slots.by_shard] == ["0.weight"]
