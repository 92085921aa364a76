"""``zero_grad()`` discards as in PyTorch, and between micro-batches it does what it does on plain DeepSpeed."""

import copy
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from accelerate.utils.deepspeed import DeepSpeedOptimizerWrapper
from deepspeed.utils import safe_get_full_grad
from torch.testing import assert_close

import deepspeed_ext as dsx
from tests.support.engines import OFFLOAD_OPTIMIZER, adamw, initialize, make_config, raises_everywhere, weights
from tests.support.models import TwoLayers, build, own_batch
from tests.support.twin import TIGHT, Twin

pytestmark = [pytest.mark.stages(0, 1, 2, 3), pytest.mark.ranks(2)]

SELECTION = ["layers.1", "head.weight[:2]", "embed.weight[1:]"]


def owners(engine):
    return [engine, engine.module, engine.optimizer, engine.basic_optimizer]


def test_it_discards_after_a_backward(stage):
    zero = OFFLOAD_OPTIMIZER if stage >= 2 else {}
    twin = Twin(SELECTION, zero=zero, zero_force_ds_cpu_optimizer=False, gradient_accumulation_steps=2)
    for owner in owners(twin.engine):
        twin.engine.backward(twin.engine(twin.batch(7)))
        owner.zero_grad()
        twin.train()
    for owner in owners(twin.engine):  # in the window's last micro-batch, it takes the earlier one too
        twin.engine.backward(twin.engine(twin.batch(7)))
        twin.engine.step()
        twin.engine.backward(twin.engine(twin.batch(8)))
        loss = twin.engine(twin.batch())
        owner.zero_grad()
        twin.engine.backward(loss)
        twin.finish({name: gradient / 2 for name, gradient in twin.expected_gradients().items()})


def test_a_switch_can_follow_it():
    twin = Twin(SELECTION)
    for index, owner in enumerate(owners(twin.engine)):
        twin.engine.backward(twin.engine(twin.batch(7)))
        owner.zero_grad()
        twin.select([f"layers.{index % 3}", "gain"])
        twin.train()


def test_a_submodule_discards_its_own_and_a_copy_of_the_model_none():
    twin = Twin(SELECTION)
    twin.engine.backward(twin.engine(twin.batch(1)))
    for module in (twin.model.layers[1].linear, twin.model.head, copy.deepcopy(twin.reference.model)):
        module.zero_grad()
    twin.engine.backward(twin.engine(twin.batch()))
    first, second = twin.expected_gradients([1]), twin.expected_gradients()
    kept = [name for name in first if not name.startswith(("layers.1.linear", "head"))]
    twin.finish(second | {name: first[name] + second[name] for name in kept})


@pytest.mark.parametrize("owner", range(4), ids=["engine", "model", "optimizer", "inner"])
def test_between_micro_batches_it_is_as_on_plain_deepspeed(owner):
    results = []
    for block in ({}, None):
        engine = initialize(build(TwoLayers), make_config(block, gradient_accumulation_steps=2))
        for seed in range(4):
            engine.backward(engine(own_batch(engine.module, seed)))
            engine.step()
            owners(engine)[owner].zero_grad()
        results.append(weights(engine.module))
    assert_close(*results, **TIGHT)


@pytest.mark.stages(1, 2, 3)
def test_reduced_gradients_that_one_rank_discards_alone_are_not_stepped():
    twin = Twin(SELECTION)
    twin.engine.backward(twin.engine(twin.batch(7)))
    if dist.get_rank():
        twin.engine.zero_grad()
    with raises_everywhere(dsx.RankMismatchError, r"zero_grad\(\) was called on some ranks only"):
        twin.engine.backward(twin.engine(twin.batch()))
        twin.engine.step()
    twin.engine.zero_grad()
    twin.train()


def test_an_optimizer_may_clear_gradients_inside_its_own_step():
    class Tidy(torch.optim.AdamW):
        elementwise_update = True

        def step(self):
            super().step()
            self.zero_grad()

    Twin(SELECTION, optimizer=lambda params: adamw(params, Tidy), gradient_accumulation_steps=2).train(2)


@pytest.mark.stages(2, 3)
def test_what_the_window_has_not_used_reads_as_zeros():
    engine = initialize(build(TwoLayers), make_config(gradient_accumulation_steps=2))
    model, inputs = engine.module, own_batch(engine.module)
    for factor in (1, float("inf")):
        for _ in range(2):
            engine.backward(engine(inputs) * factor)
            engine.step()
        engine.backward(model.first(inputs).sum())
        assert safe_get_full_grad(model.first.weight).any()
        assert not safe_get_full_grad(model.second.weight).any()
        assert not engine.optimizer.has_overflow()
        engine.zero_grad()
        assert not safe_get_full_grad(model.first.weight).any()


@pytest.mark.stages(2, 3)
def test_a_backward_that_only_passes_through_leaves_it_a_habit():
    twin = Twin(["*"], TwoLayers, gradient_accumulation_steps=2)
    twin.engine.backward(twin.engine(twin.batch(0)))
    twin.engine.step()
    twin.model.requires_grad_(False)
    twin.engine(twin.batch(7).requires_grad_()).backward()
    twin.model.requires_grad_(True)
    twin.engine.zero_grad()
    twin.engine.backward(twin.engine(twin.batch(1)))
    twin.finish(twin.expected_gradients([0, 1]))


@pytest.mark.stages(2, 3)
def test_accelerates_optimizer_step_ends_a_micro_batch():
    twin = Twin(SELECTION, gradient_accumulation_steps=2)
    for micro in range(2):
        twin.engine.set_gradient_accumulation_boundary(micro == 1)
        twin.engine.backward(twin.engine(twin.batch(micro)))
        if not micro:
            DeepSpeedOptimizerWrapper.step(SimpleNamespace(optimizer=twin.engine.optimizer))
            twin.engine.zero_grad()
    twin.finish(twin.expected_gradients([0, 1]))
