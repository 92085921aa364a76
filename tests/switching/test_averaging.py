"""Every gradient is divided by the number of micro-batches once, by whatever way it comes."""

from functools import partial

import pytest
import torch
from deepspeed.runtime.sequence_parallel.ulysses_sp import TiledFusedLogitsLoss
from deepspeed.utils import safe_get_full_grad
from torch import nn
from torch.testing import assert_close

from tests.support.engines import FP16, device, initialize, make_config
from tests.support.models import WIDTH, Net, TwoLayers, build, own_batch
from tests.support.twin import Twin

pytestmark = [pytest.mark.stages(1, 2, 3), pytest.mark.ranks(2)]


class Penalized(nn.Linear):
    def forward(self, inputs):
        self.penalty = self.weight.square().sum()
        return super().forward(inputs)


def net_with_penalty():
    model = Net()
    model.layers[1].linear = Penalized(WIDTH, WIDTH)
    return model


def test_a_plain_backward_with_a_penalty_on_the_weights():
    def loss(model, run, batch):
        return run(batch) + model.layers[1].linear.penalty

    twin = Twin(["layers.1", "head.weight[:2]"], net_with_penalty, keep="all", gradient_accumulation_steps=2)
    for micro in range(2):
        loss(twin.model, twin.engine, twin.batch(micro)).backward()
        if not micro:
            twin.engine.step()
    plain = twin.reference.model
    twin.finish(twin.reference.gradients([loss(plain, plain, twin.batch(m, r)) for m in range(2) for r in range(2)]))


class BackwardInForward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, loss_of, hidden):
        hidden = hidden.detach().requires_grad_()
        with torch.enable_grad():
            loss = loss_of(hidden)
        loss.backward()
        ctx.gradient = hidden.grad
        return loss.detach()

    @staticmethod
    def backward(ctx, gradient):
        return None, ctx.gradient * gradient


class Fused(Net):
    """The head's gradient is worked out in the forward, except in the reference."""

    def __init__(self, kind):
        super().__init__()
        self.kind = kind

    def loss(self, hidden, targets):
        return nn.functional.cross_entropy(self.head(hidden).float().flatten(0, -2), targets.flatten())

    def forward(self, tokens):
        hidden, targets = self.layers[1](self.embed(tokens[:, :-1])), tokens[:, 1:]
        if self.kind == "tiled":
            return TiledFusedLogitsLoss.apply(
                Fused.loss, self, hidden, targets, None, 2, list(self.head.parameters()), "mean"
            )
        if self.kind == "own":
            return BackwardInForward.apply(partial(self.loss, targets=targets), hidden)
        return self.loss(hidden, targets)


@pytest.mark.stages(0, 1, 2, 3)
@pytest.mark.parametrize("options", [{}, FP16], ids=["fp32", "fp16"])
@pytest.mark.parametrize("kind", ["tiled", "own"])
def test_a_loss_that_runs_a_backward_in_its_forward(kind, options):
    twin = Twin(
        ["layers.1", "head.weight[:5]", "head.bias"], partial(Fused, kind), gradient_accumulation_steps=2, **options
    )
    twin.reference.model.kind = None
    twin.train(2)


@pytest.mark.stages(2, 3)
def test_a_plain_backward_through_two_engines():
    def models():
        return build(lambda: nn.Linear(WIDTH, WIDTH)).to(device()), build(TwoLayers).to(device())

    first, second = (initialize(model, make_config(gradient_accumulation_steps=2)) for model in models())
    inputs, plain = TwoLayers.batch(0, 0, 0), models()
    second(first(inputs)).backward()
    (plain[1](plain[0](inputs)) / 2).backward()
    for engine, model in zip((first, second), plain, strict=True):
        for param, expected in zip(engine.module.parameters(), model.parameters(), strict=True):
            assert_close(safe_get_full_grad(param), expected.grad)


@pytest.mark.stages(1, 2)
def test_autograd_grad_is_not_divided():
    engine, plain = initialize(build(TwoLayers), make_config(gradient_accumulation_steps=2)), build(TwoLayers)
    inputs = own_batch(plain).requires_grad_()
    assert_close(
        torch.autograd.grad(engine(inputs), [inputs, engine.module.first.weight]),
        torch.autograd.grad(plain.to(device())(inputs), [inputs, plain.first.weight]),
    )


@pytest.mark.stages(0, 1, 2, 3)
@pytest.mark.parametrize("kind", ["tiled", "own"])
def test_a_script_that_does_not_let_the_engine_divide(kind):
    twin = Twin(["layers.1", "head.weight[:5]", "head.bias"], partial(Fused, kind), gradient_accumulation_steps=2)
    twin.reference.model.kind = None
    for _ in range(2):
        for micro in range(2):
            twin.engine.backward(twin.engine(twin.batch(micro)), scale_wrt_gas=False)
            if not micro:
                twin.engine.step()
        twin.finish({name: 2 * gradient for name, gradient in twin.expected_gradients([0, 1]).items()})
