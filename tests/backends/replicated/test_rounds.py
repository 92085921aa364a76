"""Ranks reduce the same buckets whatever their batches use, and in whatever order their gradients come."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import deepspeed_ext as dsx
from benchmarks.traffic import Traffic
from tests.support.costs import assert_little_bookkeeping
from tests.support.engines import BF16, initialize, make_config, raises_everywhere, train_step, weights
from tests.support.models import Block, Net, build, own_batch
from tests.support.twin import Twin

pytestmark = pytest.mark.stages(0, 1, 2)


class Routed(Net):
    """The batch chooses which layers run at all, in which order and how often, and whether an expert does."""

    def __init__(self, reentrant=None):
        super().__init__(reentrant=reentrant, experts=True)

    def forward(self, tokens):
        choice, hidden = int(tokens[0, 0]), self.embed(tokens[:, :-1])
        for index in [(0, 1, 2), (2, 0), (1, 1), ()][choice % 4]:
            layer = self.layers[index]
            if self.reentrant is None:
                hidden = layer(hidden)
            else:
                start = hidden if hidden.requires_grad else hidden.requires_grad_()
                hidden = checkpoint(layer, start, use_reentrant=self.reentrant)
        hidden = self.moe(hidden, choice % 3) if choice % 2 else hidden
        return nn.functional.cross_entropy(self.head(hidden).float().flatten(0, 1), tokens[:, 1:].flatten())


class Deep(Net):
    """With ``tower_last``, the tower runs first and is defined last, as in some vision-language models."""

    def __init__(self, tower_last=False):
        super().__init__()
        self.layers = nn.ModuleList(Block() for _ in range(12))
        if tower_last:
            self.tower = Block()
            self.embed.register_forward_hook(lambda _, __, hidden: self.tower(hidden))


def data_reductions(engine, seed=0):
    with Traffic() as traffic:
        train_step(engine, seed)
    return traffic.gradient_reductions


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    ("reentrant", "zero"),
    [(None, {"overlap_comm": True}), (True, {"overlap_comm": True}), (False, {"reduce_scatter": False})],
)
def test_ranks_that_run_different_modules(reentrant, zero):
    twin = Twin(
        ["*"], partial(Routed, reentrant), zero=zero | {"reduce_bucket_size": 30}, gradient_accumulation_steps=2
    )
    twin.train(4)
    twin.select(["layers.1", "moe.experts.2", "moe.fused[1]", "layers.2.linear.weight[1:3]"])
    twin.train(4)


@pytest.mark.ranks(2)
def test_a_rank_makes_forwards_and_takes_gradients_of_its_own():
    twin = Twin(["layers.1", "head.weight[:2]"], gradient_accumulation_steps=2)
    engine, step = twin.engine, twin.engine.step

    def step_and_look():
        step()
        for _ in range(dist.get_rank()):
            torch.autograd.grad(engine(twin.batch()), twin.params["layers.1.linear.weight"])

    engine.step = step_and_look
    twin.train(2)


@pytest.mark.ranks(2)
def test_a_flag_that_one_rank_flips_raises_on_all():
    engine = initialize(build(), make_config({"trainable": ["head"]}))
    engine.module.gain.requires_grad_(dist.get_rank() == 0)
    with raises_everywhere(dsx.RankMismatchError, "rank 0: a forward pass after a change to the flags"):
        train_step(engine)
    engine.module.gain.requires_grad_(False)
    train_step(engine)
    assert dsx.summary(engine).trainable[0].steps == (1,)


@pytest.mark.ranks(2)
def test_how_often_a_window_reduces_and_what_a_step_gathers(stage):
    config = make_config({"trainable": ["layers.1.linear.weight"]}, gradient_accumulation_steps=3)
    engine = initialize(build(), config)
    train_step(engine)
    with Traffic() as traffic:
        engine.backward(engine(own_batch(engine.module)))
        engine.step()
    assert bool(traffic.collectives) == (stage == 2)
    with Traffic() as rest:
        for _ in range(2):
            engine.backward(engine(own_batch(engine.module)))
            engine.step()
    size = 4 * (50 if stage else 49)  # a reduce-scatter pads
    assert traffic.gradient_reductions + rest.gradient_reductions == [size] * (3 if stage == 2 else 1)
    assert rest.gathers == [4 * 50]


@pytest.mark.ranks(2)
def test_rows_cost_their_own_bytes_and_a_switch_sends_and_moves_no_weights():
    block = {"trainable": ["layers"], "drop_rounding": "nearest"}  # weights that are rounded anew must be sent
    engine = initialize(build(partial(Net, tied=True)), make_config(block, **BF16))
    train_step(engine)
    places = [(param.data_ptr(), param.shape) for param in engine.parameters()]
    with Traffic() as switch:
        dsx.set_trainable(engine, ["embed.weight[3,11:]"])
    assert not switch.payloads
    assert_little_bookkeeping(switch, at_most=4)
    with Traffic() as step:
        train_step(engine)
    assert step.payloads == [
        2 * (4 if engine.zero_optimization_stage() else 3) * 7,
        2 * 4 * 7,
    ]  # padded to 2 rows a rank
    assert_little_bookkeeping(step, at_most=8)
    dsx.set_trainable(engine, ["embed.weight[10:]"])  # all on the last rank, where padding would double them
    with Traffic() as step:
        train_step(engine)
    assert step.payloads == [2 * 3 * 7] * 2
    assert places == [(param.data_ptr(), param.shape) for param in engine.parameters()]


@pytest.mark.stages(2)
@pytest.mark.ranks(2)
@pytest.mark.parametrize("tower_last", [False, True])
def test_backward_holds_little_and_a_wrong_order_costs_traffic_once(tower_last):
    engine = initialize(build(partial(Deep, tower_last)), make_config(zero={"reduce_bucket_size": 70}))
    params, held = list(engine.parameters()), []
    for param in params:
        param.register_post_accumulate_grad_hook(
            lambda _: held.append(sum(p.grad.numel() for p in params if p.grad is not None))
        )
    first, second, third = (sum(data_reductions(engine, seed)) for seed in range(3))
    assert max(held) < 0.3 * sum(param.numel() for param in params)
    assert second == third and (first > second or not tower_last)


@pytest.mark.ranks(2)
def test_one_backward_through_the_models_of_two_engines():
    class Through(Routed):
        def forward(self, tokens, factor=1):
            return super().forward(tokens) * factor

    first, second = (Twin(["*"], Through, zero={"reduce_bucket_size": 30}) for _ in range(2))
    for _ in range(3):
        first.engine.backward(second.engine(second.batch(1), first.engine(first.batch())))
        for twin, other, micro in [(first, second, 0), (second, first, 1)]:
            factors = [other.reference.model(twin.batch(1 - micro, rank)).detach() for rank in range(2)]
            twin.expected = twin.reference.gradients(
                [twin.reference.model(twin.batch(micro, rank), factor) for rank, factor in enumerate(factors)]
            )
        second.engine.optimizer.reduce_gradients()
        for twin in (first, second):
            twin.finish(twin.expected)


@pytest.mark.ranks(2)
def test_ranks_in_the_backwards_of_different_engines_raise():
    engines = [initialize(build(seed=seed), make_config()) for seed in range(2)]
    engine = engines[dist.get_rank()]
    with raises_everywhere(dsx.RankMismatchError, "engine"):
        engine.backward(engine(own_batch(engine.module)))


@pytest.mark.ranks(2)
def test_a_forward_on_one_rank_and_then_a_freeze_on_all():
    engine = initialize(build(), make_config({"trainable": ["head", "gain"]}))
    if dist.get_rank() == 0:
        engine(own_batch(engine.module))
    engine.module.head.requires_grad_(False)
    before = weights(engine.module)
    train_step(engine)
    after = weights(engine.module)
    assert [name for name in before if not torch.equal(before[name], after[name])] == ["gain"]


@pytest.mark.ranks(2)
def test_a_rank_with_no_batch_makes_no_forward_under_a_schedule():
    engine = initialize(build(), make_config({"schedule": {"type": "badam", "every": 50}}))
    for step in range(3):
        idle = step == 1 and dist.get_rank() == 1
        engine.backward(
            sum(0 * p.sum() for p in engine.parameters() if p.requires_grad)
            if idle
            else engine(own_batch(engine.module))
        )
        engine.step()
    assert {tensor.steps for tensor in dsx.summary(engine).trainable} == {(3,)}


@pytest.mark.stages(0, 1)
@pytest.mark.ranks(2)
def test_a_backward_with_a_collective_of_its_own_and_one_that_a_rank_tries_again():
    twin = Twin(["*"], Routed, zero={"reduce_bucket_size": 30})
    twin.params["embed.weight"].register_hook(lambda gradient: dist.all_reduce(gradient.clone()))
    twin.train(3)
    if dist.get_rank():
        handle = twin.params["head.weight"].register_hook(lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            twin.engine.backward(twin.engine(twin.batch()))
        handle.remove()
        twin.engine.zero_grad()
    twin.train()


@pytest.mark.ranks(2)
def test_a_backward_that_raises_on_all_ranks_can_be_discarded():
    twin = Twin(["*"], zero={"reduce_bucket_size": 30, "overlap_comm": True})
    handle = twin.params["layers.0.linear.weight"].register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        twin.engine.backward(twin.engine(twin.batch()))
    handle.remove()
    twin.engine.optimizer.zero_grad()
    twin.train(2)


@pytest.mark.stages(0, 1)
@pytest.mark.ranks(2)
def test_no_sync_with_unequal_numbers_of_micro_batches_and_a_discarded_one():
    twin = Twin(["layers.1", "head.weight[:2]"])
    before = weights(twin.model)
    with twin.engine.no_sync():
        twin.engine.backward(twin.engine(twin.batch(5)))
        twin.engine.zero_grad()
        for micro in range(1, 1 + dist.get_rank()):
            twin.engine.backward(twin.engine(twin.batch(micro)))
    with raises_everywhere(dsx.SwitchError, "accumulation window"):
        dsx.set_trainable(twin.engine, ["head"])
    twin.engine.backward(twin.engine(twin.batch()))
    model = twin.reference.model
    twin.finish(twin.reference.gradients([sum(model(twin.batch(m, r)) for m in range(1 + r)) for r in range(2)]))
    assert not torch.equal(before["head.weight"], twin.params["head.weight"])
