"""A block that a batch does not use is a step with zero gradients, also on some ranks or in some micro-batches only."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import deepspeed_ext as dsx
from tests.support.engines import (
    FP16,
    OFFLOAD_OPTIMIZER,
    initialize,
    make_config,
    our_warnings,
    raises_everywhere,
    train_step,
)
from tests.support.models import Block, Net, build, own_batch
from tests.support.twin import Twin

pytestmark = pytest.mark.every_stage


class Towers(Net):
    """The tower always runs, as ZeRO-3 needs, but only a batch that begins with an even token uses its output."""

    def __init__(self, uses, reentrant=None):
        super().__init__()
        self.tower = nn.Sequential(Block(), Block())
        self.uses, self.recompute = uses, reentrant

    def batch(self, seed, micro, rank):
        tokens = super().batch(seed, micro, rank)
        tokens[0, 0] = not self.uses(seed, micro, rank)
        return tokens

    def forward(self, tokens):
        hidden = self.embed(tokens[:, :-1])
        if self.recompute is None:
            seen = self.tower(hidden)
        else:
            seen = checkpoint(self.tower, hidden.detach().requires_grad_(), use_reentrant=self.recompute)
        hidden = hidden if tokens[0, 0] else hidden + seen
        logits = self.head(self.layers[0](hidden))
        return nn.functional.cross_entropy(logits.float().flatten(0, 1), tokens[:, 1:].flatten())


USES = {
    "never": lambda step, micro, rank: False,
    "some micro-batches": lambda step, micro, rank: (step + micro) % 3 == 0,
    "some ranks": lambda step, micro, rank: (step + micro + rank) % 3 == 0 or step == 2,
}
OPTIONS = {
    "fp32": {"wall_clock_breakdown": True},
    "fp16, persistent": {**FP16, "zero": {"stage3_param_persistence_threshold": 20}},
    "offload": {"zero": OFFLOAD_OPTIMIZER, "zero_force_ds_cpu_optimizer": False},
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("uses", "options"), [*((uses, "fp32") for uses in USES), *(("some ranks", name) for name in list(OPTIONS)[1:])]
)
def test_it_equals_pytorch_with_zero_gradients(uses, options):
    twin = Twin(
        ["tower.0", "tower.1.linear.weight[2:5]"],
        partial(Towers, USES[uses]),
        gradient_accumulation_steps=2,
        **OPTIONS[options],
    )
    with our_warnings() as messages:
        twin.train(4)
    assert len(messages) == 1 and "does not depend on tower.0" in messages[0]


@pytest.mark.every_stage(0, 2, reentrant=None)
@pytest.mark.ranks(3)
@pytest.mark.parametrize("reentrant", [None, True, False])
def test_ranks_whose_losses_use_different_parts_of_what_trains(reentrant):
    Twin(["tower", "head.bias"], partial(Towers, USES["some ranks"], reentrant)).train(4)


@pytest.mark.every_stage(1, 2)
@pytest.mark.ranks(2)
def test_ranks_that_use_different_numbers_of_their_forwards():
    twin = Twin(["layers.1", "head.bias"])
    for _ in range(3):
        losses = [twin.engine(twin.batch(micro)) for micro in range(2)]
        twin.engine.backward(sum(losses[: 1 + dist.get_rank()]))
        model = twin.reference.model
        expected = [sum(model(twin.batch(micro, rank)) for micro in range(1 + rank)) for rank in range(2)]
        twin.finish(twin.reference.gradients(expected))


@pytest.mark.ranks(2)
def test_each_unused_block_of_a_schedule_is_named_once():
    schedule = {"type": "badam", "every": 2, "blocks": ["tower.0", "head", "layers.2"], "order": "ascending"}
    engine = initialize(build(partial(Towers, USES["never"])), make_config({"schedule": schedule}))
    with our_warnings() as messages:
        for step in range(8):
            train_step(engine, step)
    assert [message.split()[9] for message in messages] == ["tower.0,", "layers.2,"]


@pytest.mark.every_stage(0)
@pytest.mark.ranks(2)
def test_a_loss_from_a_forward_without_gradients_is_still_an_error():
    engine = initialize(build(), make_config())
    with torch.no_grad():
        loss = engine(own_batch(engine.module))
    with raises_everywhere(AssertionError, "loss must be a scalar tensor"):
        engine.backward(loss)
    train_step(engine)
    assert dsx.summary(engine).trainable[0].steps == (1,)
