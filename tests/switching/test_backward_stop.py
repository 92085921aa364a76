"""Backward goes no lower than it must, and loses no gradient."""

from collections import Counter
from functools import partial

import pytest
import torch
from deepspeed.utils import safe_get_full_grad
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointImpl, checkpoint_wrapper
from torch.utils.checkpoint import checkpoint

import deepspeed_ext as dsx
from tests.support.engines import device, initialize, make_config
from tests.support.models import Net, build, own_batch
from tests.support.transformers import FAMILIES, collate, samples
from tests.support.twin import Twin
from tests.support.versions import checkpointing

pytestmark = pytest.mark.every_stage


@pytest.mark.stages(3)
@pytest.mark.ranks(2)
@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("when", ["before", "after"])
def test_lower_layers_are_neither_recomputed_nor_gathered(when, reentrant):
    model, plain = build(FAMILIES["llama"]).train(), build(FAMILIES["llama"]).to(device())
    if when == "before":
        getattr(model, f"{checkpointing()}_enable")({"use_reentrant": reentrant})
    engine = initialize(model, make_config({"trainable": ["model.layers.2"]}, {"stage3_max_reuse_distance": 0}))
    if when == "after":
        getattr(model, f"{checkpointing()}_enable")({"use_reentrant": reentrant})
    runs, gathered = Counter(), set()
    for index, layer in enumerate(model.model.layers):
        layer.input_layernorm.register_forward_pre_hook(lambda *_, index=index: runs.update([index]))
    for param in model.parameters():

        def gather(params, original=param.all_gather_coalesced, **options):
            gathered.update(engine.param_names[param] for param in params)
            return original(params, **options)

        param.all_gather_coalesced = gather

    batch = collate(samples("llama", 4), device())
    for lowest, patterns in [(2, ["model.layers.2"]), (1, ["model.layers.1.mlp"]), (0, ["model.embed_tokens[3:]"])]:
        dsx.set_trainable(engine, patterns)
        for _ in range(3):
            loss = engine(**batch).loss
            runs.clear()
            gathered.clear()
            engine.backward(loss)
            gradients = {t.name: safe_get_full_grad(model.get_parameter(t.name)) for t in dsx.summary(engine).trainable}
            assert runs == dict.fromkeys(range(lowest, 3), 1)
            layers = {int(name.split(".")[2]) for name in gathered if "layers" in name}
            assert layers | {2} == set(range(lowest, 3))  # the top one may have stayed since the forward
            engine.optimizer.zero_grad()
        plain.zero_grad()
        plain(**batch).loss.backward()
        for name, gradient in gradients.items():
            torch.testing.assert_close(gradient, plain.get_parameter(name).grad)


@pytest.mark.ranks(1)
def test_the_hook_stays_on_a_model_that_checkpoints_in_its_own_way():
    class OwnWay(Net):
        def get_input_embeddings(self):
            return self.embed

        def forward(self, tokens):
            return self.head(checkpoint(self.layers[0], self.embed(tokens), use_reentrant=True)).square().mean()

    def make_inputs_require_grads(module, inputs, output):
        output.requires_grad_(True)

    model = build(OwnWay)
    model.embed.register_forward_hook(make_inputs_require_grads)
    engine = initialize(model, make_config({"trainable": ["layers.0", "head"]}))
    engine.backward(engine(own_batch(model)))
    assert safe_get_full_grad(model.layers[0].linear.weight).abs().sum() > 0


@pytest.mark.ranks(1)
def test_the_hook_is_back_when_checkpointing_comes_from_a_wrapper():
    model = build(FAMILIES["llama"]).train()
    getattr(model, f"{checkpointing()}_enable")()
    wrap = partial(checkpoint_wrapper, checkpoint_impl=CheckpointImpl.REENTRANT)
    engine = initialize(model, make_config({"trainable": ["model.layers.1", "lm_head"]}))
    batch = collate(samples("llama", 4), device())
    engine(**batch)
    for index, layer in enumerate(model.model.layers):
        layer.gradient_checkpointing = False
        model.model.layers[index] = wrap(layer)
    engine.backward(engine(**batch).loss)
    assert safe_get_full_grad(model.model.layers[1].mlp.up_proj.weight).abs().sum() > 0


class FusedHead(torch.autograd.Function):
    """As Liger's loss, it works out the head's gradient only if the hidden states require one."""

    @staticmethod
    def forward(ctx, hidden, weight):
        logits = hidden @ weight.T
        ctx.gradients = (2 * logits @ weight, 2 * logits.T @ hidden) if hidden.requires_grad else (None, None)
        return logits.square().sum()

    @staticmethod
    def backward(ctx, gradient):
        return tuple(None if part is None else part * gradient for part in ctx.gradients)


class Head(torch.nn.Linear):
    def forward(self, hidden):
        return FusedHead.apply(hidden.flatten(0, 1), self.weight)


@pytest.mark.every_stage(2, reentrant=True)
@pytest.mark.ranks(2)
@pytest.mark.parametrize("reentrant", [True, False])
def test_a_fused_loss_trains_the_head_alone(reentrant):
    model, plain = build(FAMILIES["llama"]).train(), build(FAMILIES["llama"]).to(device())
    for each in (model, plain):
        torch.manual_seed(0)
        each.lm_head = Head(each.config.hidden_size, 5, bias=False).to(device())
    getattr(model, f"{checkpointing()}_enable")({"use_reentrant": reentrant})
    engine = initialize(model, make_config({"trainable": ["lm_head"]}))
    runs = []
    model.model.layers[-1].input_layernorm.register_forward_pre_hook(lambda *_: runs.append(True))
    tokens = collate(samples("llama", 4), device())["input_ids"]
    engine.backward(engine(input_ids=tokens).logits)
    plain(input_ids=tokens).logits.backward()
    torch.testing.assert_close(safe_get_full_grad(model.lm_head.weight), plain.lm_head.weight.grad)
    assert len(runs) == 1


class OwnCheckpoints(Net):
    def forward(self, tokens):
        hidden = self.embed(tokens)
        for layer in self.layers:
            hidden = checkpoint(lambda inputs, layer=layer: layer(inputs), hidden, use_reentrant=True)
        return self.head(hidden).square().mean()


@pytest.mark.every_stage(0)
@pytest.mark.ranks(2)
def test_a_block_trains_inside_a_models_own_reentrant_checkpoint():
    twin, runs = Twin(["layers.1"], OwnCheckpoints), []
    twin.model.layers[0].register_forward_pre_hook(lambda *_: runs.append(True))
    twin.train(2)
    assert len(runs) == 2
    twin.select(["layers.0.linear[:2]", "head"])
    twin.train()


@pytest.mark.stages(2)
@pytest.mark.ranks(2)
def test_a_reentrant_checkpoint_of_a_method():
    class Direct(Net):
        def forward(self, tokens):
            return checkpoint(self.head.forward, self.embed(tokens), use_reentrant=True).square().mean()

    Twin(["head"], Direct).train()
