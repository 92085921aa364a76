"""Only the trainable rows' gradients are worked out, reduced and stored. The parity tests compare their values too."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from deepspeed.utils import safe_get_full_grad
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import deepspeed_ext as dsx
from tests.support.engines import device, initialize, make_config
from tests.support.models import VOCABULARY, WIDTH, Net, build, own_batch
from tests.support.twin import Twin
from tests.support.versions import NEEDS_COALESCING

pytestmark = pytest.mark.every_stage

ROWS = ["embed.weight[1,2,9:12]", "head.weight[0,5:8]", "head.bias[3]"]


class NewTensors(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.shapes = set()

    def __torch_dispatch__(self, operator, _types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if operator.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.embedding_dense_backward):
            self.shapes.add(tuple(result.shape))
        return result


@pytest.mark.stages(3, 2, 1)
@pytest.mark.ranks(2)
def test_the_whole_gradient_is_worked_out_only_if_nearly_all_rows_train_or_a_hook_wants_it():
    def makes_whole_gradient():
        loss = engine(own_batch(engine.module))
        with NewTensors() as made:
            engine.backward(loss)
        engine.step()
        return (VOCABULARY, WIDTH) in made.shapes

    engine, seen = initialize(build(), make_config({"trainable": ROWS})), []
    assert not makes_whole_gradient()
    dsx.set_trainable(engine, ["head.weight[1:]"])
    assert makes_whole_gradient()
    dsx.set_trainable(engine, ROWS)
    engine.module.embed.weight.register_hook(lambda gradient: seen.append(gradient.shape))
    assert makes_whole_gradient() and seen == [(VOCABULARY, WIDTH)]


class Variant(Net):
    def __init__(self, change, tied=False):
        super().__init__(tied)
        change(self)


def padding(model):
    model.embed.padding_idx, model.embed.scale_grad_by_freq = 2, True


def also_used_directly(model):
    model.head.register_forward_hook(lambda head, inputs, output: output + inputs[0].square() @ head.weight.T)


def changed_first(model):
    model.head.register_forward_hook(lambda _, __, output: output.mul_(2))
    model.embed.forward = partial(lambda embed, tokens: nn.Embedding.forward(embed, tokens) * 3, model.embed)


class Recomputed(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.linear, self.reentrant = nn.Linear(WIDTH, WIDTH), reentrant

    def forward(self, hidden):
        for _ in range(2):
            hidden = checkpoint(lambda x: self.linear(x).tanh(), hidden, use_reentrant=self.reentrant)
        return hidden


VARIANTS = {
    "padding and frequencies": partial(Variant, padding),
    "tied and used directly": partial(Variant, also_used_directly, tied=True),
    "hooks and another forward": partial(Variant, changed_first),
    "checkpoints": partial(Variant, lambda model: model.layers.extend([Recomputed(True), Recomputed(False)])),
}


@pytest.mark.ranks(3)
@pytest.mark.parametrize("variant", VARIANTS)
def test_it_equals_pytorch(variant):
    inner = [f"layers.{index}.linear.weight[2:4]" for index in ((3, 4) if variant == "checkpoints" else (0,))]
    rows = ROWS[:1] if "tied" in variant else ROWS + inner
    Twin(rows, VARIANTS[variant], gradient_accumulation_steps=2).train(3)


@pytest.mark.every_stage(2)
@pytest.mark.ranks(2)
def test_ranks_with_and_without_a_hook_on_the_weight():
    twin = Twin(ROWS[:1], VARIANTS["tied and used directly"])
    if dist.get_rank() == 0:
        twin.model.embed.weight.register_hook(lambda _: None)
    twin.train(2)


@pytest.mark.every_stage(0)
@pytest.mark.ranks(2)
def test_autograd_grad_gets_the_whole_gradient_and_accumulates_nothing():
    twin = Twin([*ROWS, "layers.0"])
    plain = twin.reference.model
    for name in ("head.weight", "layers.0.linear.bias"):
        plain.get_parameter(name).requires_grad_(True)
        (actual,) = torch.autograd.grad(twin.model(twin.batch()), twin.params[name])
        assert_close(actual, torch.autograd.grad(plain(twin.batch()), plain.get_parameter(name))[0])
    twin.train()


@pytest.mark.every_stage(1)
@pytest.mark.ranks(2)
def test_rows_that_change_between_forward_and_backward():
    twin = Twin(ROWS)
    for rows in (["head.weight[9:]", "embed.weight[:3]"], ["head.weight", "embed.weight[2:]"]):
        loss = twin.engine(twin.batch())
        twin.select(rows)
        twin.engine.backward(loss)
        twin.finish(twin.expected_gradients())


@pytest.mark.stages(3, 2, 1)
@pytest.mark.ranks(2)
@NEEDS_COALESCING
def test_under_autocast_and_coalesced_reduction_rows_get_what_the_whole_tensor_does():
    if device().type not in ("cpu", "cuda"):
        pytest.skip("the simulated device has no autocast")

    def gradients(patterns):
        config = make_config({"trainable": patterns}, torch_autocast={"enabled": True, "dtype": "bfloat16"})
        engine = initialize(build(), config)
        with engine.coalesce_grad_reduction():
            for micro in range(2):
                engine.backward(engine(own_batch(engine.module, micro=micro)))
        return safe_get_full_grad(engine.module.head.weight)[5:8], safe_get_full_grad(engine.module.embed.weight)[9:12]

    rows = gradients(ROWS)
    assert rows[0].device == device() and all(part.any() for part in rows)
    assert_close(rows, gradients(["head", "embed"]), rtol=2**-7, atol=1e-6)
