"""Backward and traffic pay only for the columns that train, and every other use of the weight stays exact."""

import copy
import io
from functools import partial

import pytest
import torch
import torch.distributed as dist
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_grad, safe_set_full_fp32_param
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from transformers.pytorch_utils import Conv1D

import deepspeed_ext as dsx
from benchmarks.traffic import Traffic
from tests.backends.sharded.test_row_gradients import NewTensors
from tests.support.engines import device, initialize, make_config, our_warnings, raises_everywhere, stored_weights
from tests.support.models import build, own_batch, seeded
from tests.support.twin import Twin

pytestmark = pytest.mark.every_stage

TOKENS, INPUTS, HIDDEN, OUTPUTS = 6, 20, 30, 11
CHOSEN = ["first.weight[:, 2,3,17]", "second.weight[5,9]"]  # the input features of both


class Pair(nn.Module):
    """Nothing but the two layers would keep their inputs."""

    def __init__(self, reentrant=None, twist=None):
        super().__init__()
        self.first, self.second = nn.Linear(INPUTS, HIDDEN), Conv1D(OUTPUTS, HIDDEN)
        self.reentrant, self.twist = reentrant, twist
        nn.init.normal_(self.second.weight, std=0.3)

    @staticmethod
    def batch(seed, micro, rank):
        return torch.randn(2, TOKENS // 2, INPUTS, generator=seeded(seed, micro, rank)).to(device()).requires_grad_()

    def layers(self, inputs):
        return self.second(self.first(inputs * 2).mul_(3)).sin()

    def forward(self, inputs):
        if self.reentrant is not None:
            return checkpoint(self.layers, inputs, use_reentrant=self.reentrant).mean()
        loss = self.layers(inputs).mean()
        return loss if self.twist is None else self.twist(self, inputs, loss)


@pytest.mark.every_stage(0, 1, 2)
@pytest.mark.ranks(2)
@pytest.mark.parametrize("autocast", [False, True])
def test_the_forward_keeps_only_the_chosen_features(autocast):
    if autocast and device().type not in ("cpu", "cuda"):
        pytest.skip("the simulated device has no autocast")

    def run(patterns):
        config = make_config({"trainable": patterns}, torch_autocast={"enabled": autocast, "dtype": "bfloat16"})
        engine, saved = initialize(build(Pair), config), []

        def note(tensor):
            saved.extend([tensor] * (tensor.numel() % TOKENS == 0 and tensor.dim() > 1 and len(tensor) in (2, TOKENS)))
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            loss = engine(own_batch(engine.module))
        engine.backward(loss)
        first, second = (safe_get_full_grad(layer.weight) for layer in (engine.module.first, engine.module.second))
        return [tensor.shape[-1] for tensor in saved], {t.dtype for t in saved}, first[:, [2, 3, 17]], second[[5, 9]]

    (widths, dtypes, *gradients), (whole_widths, _, *expected) = run(CHOSEN), run(["first.weight", "second.weight"])
    assert (widths, whole_widths) == ([3, 2, OUTPUTS], [INPUTS, HIDDEN, OUTPUTS])
    assert dtypes == {torch.bfloat16 if autocast else torch.float32} and all(part.any() for part in gradients)
    assert_close(gradients, expected, rtol=2**-7 if autocast else 1e-5, atol=1e-6)


@pytest.mark.every_stage(0, 2, reentrant=False)
@pytest.mark.ranks(3)
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_backward_computes_only_their_gradient(reentrant):
    twin = Twin([*CHOSEN, "first.bias"], partial(Pair, reentrant))
    twin.train()
    loss = twin.engine(twin.batch())
    with NewTensors() as made:
        twin.engine.backward(loss)
    assert {(HIDDEN, 3), (2, OUTPUTS)} <= made.shapes
    assert made.shapes.isdisjoint({(HIDDEN, INPUTS), (INPUTS, HIDDEN), (HIDDEN, OUTPUTS), (OUTPUTS, HIDDEN)})
    twin.finish(twin.expected_gradients())


def called_again(model, inputs, loss):
    return loss + model.first(input=inputs.square()).mean() + model.first(inputs[0, 0]).square().mean()


def used_directly(model, inputs, loss):
    return loss + (inputs @ model.first.weight.T).square().mean()


def gradient_penalty(model, inputs, loss):
    return loss + 100 * torch.autograd.grad(loss, inputs, create_graph=True)[0].square().sum()


@pytest.mark.stages(0, 2)
@pytest.mark.ranks(2)
@pytest.mark.parametrize("twist", [called_again, used_directly, gradient_penalty])
def test_other_uses_of_the_weight(twist):
    Twin(CHOSEN, partial(Pair, twist=twist), gradient_accumulation_steps=2).train(2)


@pytest.mark.ranks(2)
def test_output_features_a_hook_on_one_rank_and_autograd_grad():
    twin, seen = Twin(["first.weight[:, 2,3,17]", "second.weight[:, 1,4]"], Pair), []
    twin.train()
    (actual,) = torch.autograd.grad(twin.model(twin.batch()), twin.model.first.weight)
    (expected,) = torch.autograd.grad(twin.reference.model(twin.batch()), twin.reference.model.first.weight)
    assert_close(actual, expected * torch.isin(torch.arange(INPUTS), torch.tensor([2, 3, 17])).to(device()))
    if dist.get_rank() == 0:
        twin.model.first.weight.register_hook(lambda gradient: seen.append(bool(gradient.all())))
    twin.train()
    assert seen == [True] * (dist.get_rank() == 0)


@pytest.mark.every_stage(1)
@pytest.mark.ranks(2)
def test_a_column_that_joins_after_the_forward_gets_no_gradient_from_it():
    twin = Twin(CHOSEN, Pair)
    loss = twin.engine(twin.batch())
    twin.select(["first.weight[:, 3,4,17]", CHOSEN[1]])
    twin.engine.backward(loss)
    expected = twin.expected_gradients()
    expected["first.weight"][:, 4] = 0
    twin.finish(expected)


@pytest.mark.stages(2)
@pytest.mark.ranks(1)
def test_copies_of_a_module_and_a_destroyed_engine_leave_plain_layers():
    twin = Twin(CHOSEN, Pair)
    torch.save(twin.model.first, file := io.BytesIO())
    file.seek(0)
    copies = [copy.deepcopy(twin.model.first), torch.load(file, weights_only=False)]
    twin.engine.destroy()
    for layer in (*copies, twin.model.first):
        layer(twin.batch()).sum().backward()
        assert layer.weight.grad.all()
    assert "forward" not in vars(twin.model.first)


@pytest.mark.stages(1, 2, 3)
@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("rows", [False, True], ids=["columns", "rows"])
def test_a_step_scatters_and_gathers_only_what_trains(rows):
    patterns = ["first.weight[1::5]", "second.weight[2::5]"] if rows else [CHOSEN[0], "second.weight[:, 1]"]
    twin = Twin(patterns, Pair, keep="all", zero={"reduce_bucket_size": 10**6})
    twin.train()
    with Traffic() as traffic:
        twin.engine.backward(twin.engine(twin.batch()))
        twin.engine.step()
    sent = [each for each in traffic.collectives if not each.is_bookkeeping]
    trained = 4 * dsx.summary(twin.engine).trainable_elements
    assert ["reduce_scatter" in each.name for each in sent] == [True, False] and "allgather" in sent[1].name
    assert all(trained <= each.bytes <= 1.2 * trained for each in sent)


@pytest.mark.stages(3)
@pytest.mark.ranks(2)
@pytest.mark.parametrize("persistent", [False, True])
def test_a_write_to_frozen_columns_before_the_step_reaches_the_copies(persistent):
    twin = Twin(CHOSEN, Pair, keep="all", zero={"stage3_param_persistence_threshold": 1000 * persistent})
    twin.train()
    expected = twin.expected_gradients()
    twin.engine.backward(twin.engine(twin.batch()))
    if dist.get_rank() == 0:
        stored_weights(twin.model.first.weight)[0] += 1
    twin.reference.edit("first.weight", lambda weight: weight[0, 0].add_(1))
    twin.resync()
    twin.finish(expected)
    twin.train()


@pytest.mark.every_stage(1)
@pytest.mark.ranks(3)
def test_resets_and_the_safe_functions():
    twin = Twin(CHOSEN, Pair)
    twin.train()
    twin.reset(["first.weight[:, 3:10]"])
    twin.train()
    with raises_everywhere(dsx.SelectionError, "state of this one is divided already"):
        dsx.reset_optimizer_state(twin.engine, ["first.weight[0]"])
    values = safe_get_full_fp32_param(twin.model.first.weight)
    assert_close(values, twin.reference.full("first.weight"))
    values[:, 17] = 0.5
    safe_set_full_fp32_param(twin.model.first.weight, values)
    assert torch.equal(safe_get_full_fp32_param(twin.model.first.weight), values)


@pytest.mark.ranks(2)
def test_going_from_rows_to_columns_starts_afresh_and_says_so_if_state_was_to_be_kept():
    twin = Twin(["first.weight"], Pair)
    twin.train()
    with our_warnings() as messages:
        assert not twin.select(CHOSEN[:1], "keep").joined  # a whole tensor divides along any dimension
        twin.train()
    with our_warnings() as later:
        change = twin.select(["first.weight[:2]"], "keep")
    assert (change.joined, change.left) == (("first.weight[0:2]",), ("first.weight[:, 2:4,17]",))
    assert not messages and "fresh optimizer state" in later[0] and not dsx.summary(twin.engine).kept_bytes
    twin.train()


class CompiledPair(Pair):
    def compiled(self, backend):
        self.layers = torch.compile(self.layers, backend=backend, fullgraph=not hasattr(self.first.weight, "ds_id"))


@pytest.mark.stages(0, 2, 3)
@pytest.mark.ranks(2)
def test_a_compiled_graph_has_the_packed_backward_and_serves_any_draw():
    from functorch.compile import make_boxed_func
    from torch._dynamo.backends.common import aot_autograd

    if device().type not in ("cpu", "cuda"):
        pytest.skip("the simulated device cannot be compiled for")
    torch._dynamo.reset()
    graphs = []

    def compiler(graph, _):
        graphs.append(graph)
        return make_boxed_func(graph.forward)

    twin = Twin(CHOSEN, CompiledPair, gradient_accumulation_steps=2)
    twin.model.compiled(aot_autograd(fw_compiler=compiler))
    twin.train(2)
    products = [node for graph in graphs for node in graph.graph.nodes if node.target is torch.ops.aten.mm.default]
    shapes, count = {tuple(node.meta["val"].shape) for node in products}, len(graphs)
    assert {(HIDDEN, 3), (2, OUTPUTS)} <= shapes and shapes.isdisjoint({(HIDDEN, INPUTS), (HIDDEN, OUTPUTS)})
    twin.select(["first.weight[:, 0,3,9]", "second.weight[1,2]"])
    twin.train()
    assert len(graphs) == count
    twin.select(["first.weight", "second.weight[1,2]"])
    twin.train()
    seen = []
    if dist.get_rank() == 0:
        twin.model.second.weight.register_hook(lambda gradient: seen.append(bool(gradient.all())))
    twin.train()
    assert seen == [True, True] * (dist.get_rank() == 0)


class Doubled(CompiledPair):
    def layers(self, inputs):
        return self.first(inputs) + self.first(inputs)


@pytest.mark.stages(2)
@pytest.mark.ranks(1)
def test_a_compiler_does_not_merge_equal_gradients():
    if device().type not in ("cpu", "cuda"):
        pytest.skip("the simulated device cannot be compiled for")
    twin = Twin(CHOSEN[:1], Doubled)
    twin.model.compiled("aot_eager")
    twin.train()


@pytest.mark.ranks(2)
def test_rows_may_change_before_a_checkpoint_is_recomputed():
    twin = Twin(["first.weight[2,3]"], partial(Pair, False))
    loss = twin.engine(twin.batch())
    twin.select(["first.weight[2,3,4]"])
    twin.engine.backward(loss)
    twin.finish(twin.expected_gradients())
