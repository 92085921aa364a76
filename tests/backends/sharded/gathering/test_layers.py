"""A layer is gathered with one collective, and every way of calling a model still equals PyTorch."""

import dataclasses
from functools import partial

import deepspeed
import peft
import pytest
import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator
from deepspeed.utils import set_z3_leaf_modules
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import deepspeed_ext as dsx
from tests.backends.sharded.gathering.support import NO_REUSE, gathers, is_whole, traffic_of, whole_elements
from tests.support.engines import device, initialize, make_config, raises_everywhere, train_step
from tests.support.models import VOCABULARY, WIDTH, Experts, Net, build, own_batch
from tests.support.transformers import FAMILIES, collate, samples
from tests.support.twin import Twin
from tests.support.versions import needs_deepspeed

DEPTH = 6


class Layer(nn.Module):
    def __init__(self, width=WIDTH):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.mlp = nn.Sequential(nn.Linear(width, width), nn.ReLU(inplace=True), nn.Linear(width, width))

    def forward(self, hidden, how=None):
        return how(self, hidden) if how else hidden + self.mlp(self.norm(hidden))


def in_order(model, hidden, step):
    for layer in model.layers:
        hidden = layer(hidden)
    return hidden


def each(call):
    def run(model, hidden, step):
        for layer in model.layers:
            hidden = call(layer, hidden)
        return hidden

    return run


class Stack(nn.Module):
    def __init__(self, run=in_order, width=WIDTH):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, width)
        self.layers = nn.ModuleList(Layer(width) for _ in range(DEPTH))
        self.head = nn.Linear(width, 1)
        self.run = run

    @staticmethod
    def batch(seed, micro, rank):
        tokens = Net.batch(seed, micro, rank)
        tokens[0, 0] = seed % VOCABULARY
        return tokens

    def forward(self, tokens):
        return self.head(self.run(self, self.embed(tokens), int(tokens[0, 0]))).square().mean()


LAYER = sum(param.numel() for param in Layer().parameters())


def skipping(model, hidden, step):
    for index, layer in enumerate(model.layers):
        hidden = hidden if (index + step) % 3 == 0 else layer(hidden)
    return hidden


def features(model, hidden, step):
    """The loss uses what a hook has taken from inside the last layer, and not that layer's output."""
    taken = []
    handle = model.layers[-1].mlp[2].register_forward_hook(lambda _, __, output: taken.append(output))
    in_order(model, hidden, step)
    handle.remove()
    return taken[0]


@dataclasses.dataclass
class Boxed:
    hidden: torch.Tensor


def reads_inside(layer, hidden):
    linear = layer.mlp[0]
    with deepspeed.zero.GatheredParameters(linear.weight):
        scale = linear.weight.detach().abs().mean()
    return hidden + layer.mlp(layer.norm(hidden)) * scale


def reads_the_next(model, hidden, step):
    for layer, following in zip(model.layers, [*model.layers[1:], model.layers[0]], strict=True):
        hidden = layer(hidden)
        with deepspeed.zero.GatheredParameters(list(following.norm.parameters())):  # it is being prefetched
            hidden = hidden * next(following.norm.parameters()).detach().mean()
    return hidden


def borrows_later(model, hidden, step, offset):
    """It reads the last layer's weight just before or after that layer, once the order is known."""
    for index, layer in enumerate(model.layers):
        hidden = layer(hidden)
        if step and index + offset == DEPTH - 1:
            hidden = hidden @ model.layers[-1].mlp[0].weight
    return in_order(model, hidden, step) if step else hidden


def with_gradient(hidden):
    return hidden if hidden.requires_grad else hidden.requires_grad_()


def checkpointed(function, hidden, reentrant):
    return checkpoint(function, with_gradient(hidden) if reentrant else hidden, use_reentrant=reentrant)


def part_of_a_layer(layer, hidden, reentrant):
    return layer(hidden, lambda layer, hidden: hidden + checkpointed(layer.mlp, layer.norm(hidden), reentrant))


WAYS = {
    "in order": in_order,
    "by keyword": each(lambda layer, hidden: layer(hidden=hidden)),
    "in a dataclass": each(
        lambda layer, hidden: layer(hidden, lambda layer, x: Boxed(layer.mlp(layer.norm(x)))).hidden
    ),
    "parts, directly": each(lambda layer, hidden: hidden + layer.mlp(layer.norm(hidden))),
    "forward, directly": each(lambda layer, hidden: layer.forward(hidden)),
    "each twice": each(lambda layer, hidden: layer(layer(hidden))),
    "skipping": skipping,
    "features": features,
    "borrowing": lambda model, hidden, step: in_order(model, hidden, step) @ model.layers[4].mlp[0].weight,
    "borrowing later, what is prefetched": partial(borrows_later, offset=1),
    "borrowing later, what is idle": partial(borrows_later, offset=0),
    "returning a parameter": each(lambda layer, x: sum(layer(x, lambda layer, x: (layer.mlp(x), layer.norm.bias)))),
    "GatheredParameters inside": each(lambda layer, hidden: layer(hidden, reads_inside)),
    "GatheredParameters between": reads_the_next,
}
for kind in (True, False):
    WAYS[f"checkpoints, {kind}"] = each(partial(checkpointed, reentrant=kind))
    WAYS[f"checkpoints inside, {kind}"] = each(partial(part_of_a_layer, reentrant=kind))
    WAYS[f"one checkpoint, {kind}"] = lambda model, hidden, step, kind=kind: checkpointed(
        partial(in_order, model, step=step), hidden, kind
    )


@pytest.mark.ranks(2)
@pytest.mark.parametrize("way", WAYS)
def test_it_equals_pytorch_however_the_layers_are_called(way):
    for keep in ("none", "half"):
        twin = Twin(["layers.2", "layers.5.norm"], partial(Stack, WAYS[way]), zero=NO_REUSE, keep=keep)
        twin.train(2)
        twin.select(["embed", "layers.4"])
        twin.train(2)
        assert not whole_elements(twin.model)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("way", ["in order", "by keyword", "checkpoints, True", "checkpoints, False"])
def test_each_layer_takes_one_collective_and_two_are_whole_at_a_time(way):
    engine = initialize(build(partial(Stack, WAYS[way])), make_config({"trainable": ["layers.4"]}, NO_REUSE))
    train_step(engine)
    dsx.set_trainable(engine, ["layers.1"])
    with gathers(engine.module) as found:
        engine.backward(sum(engine(own_batch(engine.module, micro=micro)) for micro in range(2)))
    layers = [names for names, _ in found if any("layers" in name for name in names)]
    assert all(len(names) == 6 and len({name.split(".")[1] for name in names}) == 1 for names in layers)
    assert len(layers) < 4 * DEPTH
    assert max(whole for _, whole in found) <= 2 * LAYER + WIDTH + 1  # with the head, where backward begins


@pytest.mark.ranks(2)
def test_the_next_layer_is_prefetched_straight_after_a_switch():
    engine = initialize(build(Stack), make_config({"trainable": ["layers.4"]}, NO_REUSE))
    train_step(engine)
    dsx.set_trainable(engine, ["layers.1"])
    layers, forward, backward = engine.module.layers, [], []

    def whole_layers():
        return [index for index, layer in enumerate(layers) if all(map(is_whole, layer.parameters()))]

    def watch(_, __, output):
        forward.append(whole_layers())
        if output.requires_grad:
            output.register_hook(lambda _: backward.append(whole_layers()))

    for layer in layers:
        layer.norm.register_forward_hook(watch)
    train_step(engine)
    assert forward == [[0, 1], [1, 2], [2, 3], [3, 4], [4, 5], [5]]
    assert backward == [[4, 5], [3, 4], [2, 3], [1, 2], [1]]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("limit", [LAYER - 1, 2 * LAYER, 3 * LAYER])
def test_it_keeps_to_the_limit_on_live_parameters(limit):
    zero = {"stage3_max_live_parameters": limit, "stage3_max_reuse_distance": 10**9}
    twin = Twin(["layers.0"], Stack, zero=zero, keep="none")
    with gathers(twin.model) as found:
        twin.train(3)
    assert max(whole for _, whole in found) <= limit
    assert any(len(names) == 6 for names, _ in found) == (limit >= 2 * LAYER)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("reuse", "times"), [(0, 2), (10**9, 1)])
def test_a_head_beyond_the_limit_waits_for_its_backward_as_in_plain_deepspeed(reuse, times):
    def model():
        stack = Stack()
        stack.head = nn.Linear(WIDTH, 3 * LAYER // WIDTH, bias=False)
        stack.head.register_forward_hook(lambda _, __, output: output.mean(-1, keepdim=True))
        return stack

    zero = {"stage3_max_live_parameters": 2 * LAYER, "stage3_max_reuse_distance": reuse}
    twin = Twin(["layers.0"], model, zero=zero, keep="none")
    twin.train(1)
    with gathers(twin.model) as found:
        twin.train(1)
    assert sum("head.weight" in names for names, _ in found) == times
    assert max(whole for _, whole in found) == twin.model.head.weight.ds_numel


@pytest.mark.ranks(2)
def test_within_the_reuse_distance_backward_gathers_nothing():
    engine = initialize(build(Stack), make_config({"trainable": ["embed"]}, {"stage3_max_reuse_distance": 10**9}))
    train_step(engine)
    loss = engine(own_batch(engine.module))
    assert not traffic_of(engine.backward, loss).gathers and not whole_elements(engine.module)


@pytest.mark.ranks(2)
def test_a_layer_is_reduced_in_one_collective_as_soon_as_it_is_complete():
    engine = initialize(build(Stack), make_config({"trainable": ["layers.1", "layers.4"]}, {"reduce_bucket_size": 20}))
    waiting = []

    def watch(_, __, output):
        output.register_hook(lambda _: waiting.extend(p for p in engine.parameters() if p.grad is not None))

    engine.module.layers[3].register_forward_hook(watch)
    reduced = traffic_of(train_step, engine).gradient_reductions
    assert len(reduced) == 2 and not waiting


@pytest.mark.ranks(2)
@pytest.mark.parametrize("keep", ["none", "all"])
def test_submodules_can_be_called_between_and_in_place_of_forwards(keep):
    def loss_of(model, tokens):
        hidden = model.layers[1](model.embed(tokens))
        return model.head(hidden + model.layers[3].mlp(hidden)).square().mean()

    twin = Twin(["layers.1", "layers.3.mlp.0", "head"], Stack, zero=NO_REUSE, keep=keep)
    for _ in range(2):
        twin.train()
        twin.engine.backward(loss_of(twin.model, twin.batch()))
        ranks = range(dist.get_world_size())
        twin.finish(twin.reference.gradients([loss_of(twin.reference.model, twin.batch(0, rank)) for rank in ranks]))


@pytest.mark.ranks(2)
def test_pefts_trainable_tokens_with_a_tied_head_after_a_reference_pass():
    """The head reads the embedding's weight, but only while the adapter is enabled."""

    def losses(block):
        lora = peft.LoraConfig(r=2, target_modules=["c_attn"], trainable_token_indices=[3, 4], fan_in_fan_out=True)
        model = build(lambda: peft.get_peft_model(FAMILIES["gpt2"](), lora))
        engine, batch = initialize(model, make_config(block)), collate(samples("gpt2", 2), device())
        for _ in range(3):
            with torch.no_grad(), model.disable_adapter():
                engine(**batch)
            engine.backward(loss := engine(**batch).loss)
            engine.step()
            yield loss.detach()

    assert_close(list(losses({})), list(losses(None)))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("keep", ["none", "all"])
def test_one_rank_runs_the_model_alone_inside_gathered_parameters(keep):
    twin = Twin(["layers.2"], partial(Stack, skipping), zero=NO_REUSE, keep=keep)
    twin.train(2)
    with deepspeed.zero.GatheredParameters(list(twin.model.parameters())), torch.no_grad():
        if dist.get_rank() == 0:
            batch = own_batch(twin.model)
            assert_close(twin.model(batch), twin.reference.model(batch))
    twin.train(2)


@pytest.mark.ranks(2)
def test_a_retained_graph_and_a_forward_that_raises():
    twin = Twin(["layers.1"], Stack, zero=NO_REUSE)
    twin.train()
    with pytest.raises(RuntimeError):
        twin.model.layers[2](torch.ones(3, device=device()))
    assert not whole_elements(twin.model)
    loss = twin.engine(twin.batch()) / 2
    twin.engine.backward(loss, retain_graph=True)
    twin.engine.backward(loss)
    twin.finish(twin.expected_gradients())


@pytest.mark.ranks(2)
@pytest.mark.parametrize("keep", [0, "all"])
def test_generate(keep):
    model, plain = build(FAMILIES["llama"]), build(FAMILIES["llama"]).to(device())
    initialize(model, make_config({"keep_gathered": keep}))
    prompt = collate(samples("llama", 2), device())["input_ids"]
    generate = partial(type(model).generate, inputs=prompt, max_new_tokens=3, min_new_tokens=3, do_sample=False)
    with torch.inference_mode():
        assert_close(generate(model), generate(plain))
    assert len(traffic_of(generate, model).gathers) == (0 if keep else 3 * 6)
    assert not whole_elements(model)


class TwoHeads(Stack):
    """In the second step, the second rank has no labels for the second head."""

    def __init__(self):
        super().__init__()
        self.second = nn.Linear(WIDTH, 3)

    @staticmethod
    def batch(seed, micro, rank):
        tokens = Net.batch(seed, micro, rank)
        tokens[0, 0] = (seed, rank) == (1, 1)
        return tokens

    def forward(self, tokens):
        hidden = in_order(self, self.embed(tokens), 0)
        first, second = self.head(hidden).square().mean(), self.second(hidden).square().mean()
        return first if tokens[0, 0] else first + second


@pytest.mark.ranks(2)
def test_a_backward_in_which_the_ranks_differ_does_not_change_what_the_next_prefetches():
    Twin(["layers.2", "head", "second"], TwoHeads, zero=NO_REUSE, keep="none").train(4)


class Routed(Stack):
    """Each rank uses another expert."""

    def __init__(self, inside):
        super().__init__(each(lambda layer, hidden: layer(hidden, self.route)) if inside else self.after)
        if inside:
            for layer in self.layers:
                layer.moe = Experts()
        else:
            self.moe = Experts()

    def forward(self, tokens):
        self.choice = int(tokens[0, 1]) % 3
        return super().forward(tokens)

    @staticmethod
    def batch(seed, micro, rank):
        tokens = Net.batch(seed, micro, rank)
        tokens[0, 1] = rank
        return tokens

    def route(self, layer, hidden):
        return layer.moe(hidden, self.choice)

    def after(self, model, hidden, step):
        return self.moe(hidden, self.choice)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("leaves", [True, False])
def test_experts_inside_a_layer(leaves):
    def make():
        model = Routed(inside=True)
        if leaves:
            set_z3_leaf_modules(model, [Experts])
        return model

    Twin(["layers.2.moe", "layers.4.moe.experts.1"], make, zero=NO_REUSE).train(3)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("inside", [True, False], ids=["gradients", "weights"])
def test_ranks_that_have_exchanged_different_tensors_of_one_size_are_stopped(inside):
    model = build(partial(Routed, inside))
    for moe in [layer.moe for layer in model.layers] if inside else [model.moe]:
        # Under the name "experts" they would become a leaf, and be gathered together.
        moe.branches = nn.ModuleDict({str(index): expert for index, expert in enumerate(moe.experts)})
        del moe.experts
        moe.forward = lambda hidden, choice, moe=moe: moe.branches[str(choice)](hidden)
    engine = initialize(model, make_config({"trainable": ["layers.2.moe.branches" if inside else "head"]}))
    engine(own_batch(model)).backward()
    with raises_everywhere(dsx.RankMismatchError, "must run the same modules"):
        engine.step()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("second", [{}, None], ids=["ours", "plain"])
def test_two_engines_share_a_frozen_trunk(second):
    def pair():
        one, other = build(Stack), build(Stack, seed=1)
        other.layers = one.layers.requires_grad_(False)
        return one, other

    models, plain = pair(), [model.to(device()) for model in pair()]
    engines = [
        initialize(model, make_config(block, NO_REUSE)) for model, block in zip(models, [{}, second], strict=True)
    ]
    for _ in range(3):
        for engine, expected in zip(engines, plain, strict=True):
            loss = engine(own_batch(expected))
            assert_close(loss, expected(own_batch(expected)))
            engine.backward(loss)
            engine.optimizer.zero_grad()


@pytest.mark.ranks(2, simulated=True)
@pytest.mark.parametrize("trainable", ["layers.0", "layers"])
@needs_deepspeed("0.19.4", "backward holds on to every gathered weight of a model built outside zero.Init")
def test_the_peak_rises_by_at_most_two_layers(trainable):
    def peak(block):
        model = build(partial(Stack, width=64))
        model.requires_grad_(False).get_submodule(trainable).requires_grad_(True)
        zero = NO_REUSE | {"stage3_max_live_parameters": 2 * layer, "reduce_bucket_size": 64**2}
        engine, accelerator = initialize(model, make_config(block, zero)), get_accelerator()
        for _ in range(3):
            train_step(engine)
        accelerator.reset_peak_memory_stats()
        before = accelerator.memory_allocated()
        engine.backward(engine(own_batch(model)[:1, :2]))
        return accelerator.max_memory_allocated() - before

    layer = sum(param.numel() for param in Layer(64).parameters())
    assert peak({}) <= peak(None) + 2 * 4 * layer
