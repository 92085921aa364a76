"""An optimizer that users have written themselves is exact, or is refused before it can go wrong."""

from contextlib import contextmanager
from functools import partial

import pytest
import torch
import torch.distributed as dist
from deepspeed.ops.adam import FusedAdam
from deepspeed.runtime.zero.muon import original_muon
from torch import nn
from torch.optim import Optimizer

import deepspeed_ext as dsx
from tests.support import optimizers
from tests.support.engines import adamw, device, initialize, make_config, raises_everywhere, weights
from tests.support.layers import assert_equals_unsharded, inputs, layers, moved, train, train_unsharded
from tests.support.whole_tensors import MATRICES, WholeTwin

pytestmark = pytest.mark.every_stage


def unsharded(make, steps):
    plain = layers().to(device())
    train_unsharded(plain, make(list(plain.parameters())), range(steps))
    return plain


class Hybrid(Optimizer):
    """Has one optimizer for the matrices and another for the rest, in a list."""

    def __init__(self, params, adam=torch.optim.AdamW):
        matrices, vectors = ([param for param in params if param.dim() == dim] for dim in (2, 1))
        self.parts = [torch.optim.Adafactor(matrices), adamw(vectors, adam)]
        super().__init__([group for part in self.parts for group in part.param_groups], {})

    def step(self):
        for part in self.parts:
            part.step()


class SavesItsParts(Hybrid):
    def state_dict(self):
        return [part.state_dict() for part in self.parts]

    def load_state_dict(self, saved):
        for part, own in zip(self.parts, saved, strict=True):
            part.load_state_dict(own)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "make", [Hybrid, SavesItsParts, partial(Hybrid, adam=FusedAdam)], ids=["plain", "saves", "fused"]
)
def test_an_optimizer_with_others_inside_trains_and_resumes(make, tmp_path):
    train(engine := initialize(layers(), make_config(), make), 2)
    engine.save_checkpoint(tmp_path)
    resumed = initialize(layers(1), make_config(), make)
    resumed.load_checkpoint(tmp_path)
    train(resumed, 2)
    assert_equals_unsharded(resumed, unsharded(Hybrid, 4))


@pytest.mark.ranks(2)
def test_an_optimizer_that_would_reach_the_models_own_parameters_is_refused():
    def with_own_groups(params):
        Optimizer.__init__(optimizer := Hybrid(params), params, {})
        return optimizer

    def holding(name, collect, params):
        vars(optimizer := Hybrid(params))[name] = collect(params[:2])
        return optimizer

    for make, message in [
        (with_own_groups, r"Hybrid.parts\[.\].param_groups has groups"),
        (partial(holding, "fast", set), "by identity, in fast"),
        (partial(holding, "rates", lambda params: {id(param): 2 for param in params}), "by identity, in rates"),
    ]:
        with raises_everywhere(dsx.UnsupportedError, message):
            initialize(layers(), make_config(), make)


class ByPosition(Optimizer):
    def __init__(self, params):
        super().__init__(params, {})
        self.rates = [0.01 * number for number in range(1, 9)]

    @torch.no_grad()
    def step(self):
        for param, rate in zip(self.param_groups[0]["params"], self.rates, strict=True):
            if param.grad is not None:
                param.sub_(param.grad, alpha=rate)


@pytest.mark.ranks(2)
def test_positions_hold_when_a_tensor_is_frozen_or_renamed():
    model, plain = layers(), layers().to(device())
    engine = initialize(model, make_config(), ByPosition)
    reference = ByPosition(plain.parameters())
    for own in (model, plain):
        own[0].weight.requires_grad_(False)
        own[1] = nn.Sequential(own[1])
    train(engine, 2)
    train_unsharded(plain, reference, range(2))
    assert_equals_unsharded(engine, plain)


@pytest.mark.every_stage(1)
@pytest.mark.ranks(2)
@pytest.mark.parametrize("is_pasted", [False, True])
def test_the_muon_that_shares_out_its_work_keeps_its_momentum(is_pasted, tmp_path):
    def distributed(model):
        groups = optimizers.muon_with_adam(model).param_groups
        optimizer = original_muon.MuonWithAuxAdam([dict(group) for group in groups])
        optimizer.per_tensor_update = False if is_pasted else None
        return optimizer

    def start():
        twin = WholeTwin(optimizers.muon_with_adam, dict.fromkeys(MATRICES), distributed)
        twin.reference.by_index = set()
        return twin

    twin = start()
    for selection in (MATRICES, MATRICES[:2], ["gain"], MATRICES[1:]):
        twin.select(dict.fromkeys(selection), "keep")
        twin.train()
    twin.save(tmp_path)
    (twin := start()).load(tmp_path)
    twin.train()


@pytest.mark.ranks(2)
def test_state_on_only_some_ranks_raises_at_the_first_step():
    class Shares(torch.optim.SGD):
        def step(self):
            for param in self.param_groups[0]["params"][dist.get_rank() :: 2]:
                self.state[param]["momentum"] = param.grad.clone()

    with raises_everywhere(dsx.RankMismatchError, "does not share out its work"):
        train(initialize(layers(), make_config(), Shares))


@pytest.mark.ranks(2)
def test_a_fresh_start_copies_the_weights_of_its_own_time():
    class Anchored(Optimizer):
        def __init__(self, params):
            super().__init__(params, {"lr": 0.1})
            for param in self.param_groups[0]["params"]:
                self.state[param] = {"anchor": param.detach().clone(), "scale": torch.full_like(param, 0.5)}

        @torch.no_grad()
        def step(self):
            for param in self.param_groups[0]["params"]:
                param.lerp_(self.state[param]["anchor"], self.state[param]["scale"])
                param.sub_(param.grad, alpha=self.param_groups[0]["lr"])

    train(engine := initialize(layers(), make_config(), Anchored), 3)
    assert_equals_unsharded(engine, unsharded(Anchored, 3))
    dsx.set_trainable(engine, "0.bias")
    dsx.reset_optimizer_state(engine, "0.bias")
    dsx.set_trainable(engine, ["0.bias", "3.weight[1:3]"])
    engine.optimizer.param_groups[0]["lr"] = 0.0
    assert moved(engine) == {}


@pytest.mark.ranks(2)
def test_momentum_from_before_initialize_is_not_taken_for_the_constructors():
    model = layers().to(device())
    optimizer = torch.optim.Muon([layer.weight for layer in model], weight_decay=0.0)
    train_unsharded(model, optimizer, range(1))
    before = weights(model)
    engine = initialize(model, make_config(), optimizer)
    engine.backward(engine(inputs(0)).sum() * 0)
    engine.step()
    torch.testing.assert_close(weights(model), before, atol=0, rtol=0)


@pytest.mark.ranks(2)
def test_all_ranks_step_with_the_first_ranks_random_numbers():
    class Noisy(torch.optim.SGD):
        @torch.no_grad()
        def step(self):
            for param in self.param_groups[0]["params"]:
                param.sub_(param.grad * torch.rand(param.shape).to(param))

    engine, plain = initialize(layers(), make_config(), Noisy), layers().to(device())
    torch.manual_seed(dist.get_rank())
    train(engine, 2)
    torch.manual_seed(0)
    train_unsharded(plain, Noisy(plain.parameters()), range(2))
    assert_equals_unsharded(engine, plain)


class WithMethods(torch.optim.AdamW):
    @contextmanager
    def normalized(self):
        saved = {param: param.detach().clone() for param in self.param_groups[0]["params"]}
        for param in saved:
            param.data.div_(param.data.norm())
        yield
        for param, values in saved.items():
            param.data.copy_(values)

    def halve(self):
        for param in self.state:
            param.data.mul_(0.5)

    def look_at_gradients(self):
        return [param.grad for param in self.param_groups[0]["params"]]


@pytest.mark.every_stage(2)
@pytest.mark.ranks(2)
def test_methods_of_other_forms():
    train(engine := initialize(layers(), make_config(), WithMethods))
    dsx.set_trainable(engine, ["1", "2"], "keep")
    before = weights(engine.module)

    def expect(change):
        expected = {name: change(own) if name[0] in "12" else own for name, own in before.items()}
        torch.testing.assert_close(weights(engine.module), expected)

    with engine.optimizer.normalized():
        expect(lambda weight: weight / weight.norm())
    expect(lambda weight: weight)
    engine.optimizer.halve()
    expect(lambda weight: weight / 2)
    engine.backward(engine(inputs(0)).sum())
    with raises_everywhere(dsx.UnsupportedError, r"look_at_gradients\(\) reads gradients"):
        engine.optimizer.look_at_gradients()
    engine.step()


@pytest.mark.ranks(2)
def test_apollo_takes_a_matrix_that_it_was_not_given():
    from apollo_torch import APOLLOAdamW

    model = layers()
    options = {
        "rank": 2,
        "update_proj_gap": 2,
        "scale": 1.0,
        "proj_type": "std",
        "proj": "random",
        "scale_type": "tensor",
    }
    engine = initialize(model, make_config(), APOLLOAdamW([{"params": [model[0].weight], **options}]))
    dsx.set_trainable(engine, ["0.weight", "1.weight"])
    assert list(moved(engine)) == ["0.weight", "1.weight"]


@pytest.mark.ranks(2)
def test_the_configs_muon_keeps_deepspeeds_groups_and_may_change_its_adam(tmp_path):
    def start(torch_adam):
        model = layers()
        groups = [{"params": [layer.weight for layer in model]}, {"params": [layer.bias for layer in model]}]
        muon = {"type": "Muon", "params": {**optimizers.MUON_CONFIG["params"], "torch_adam": torch_adam}}
        return initialize(model, make_config(optimizer=muon), None, model_parameters=groups)

    with torch.compiler.set_stance("force_eager"):
        train(fused := start(False), 2)
        assert [group["use_muon"] for group in fused.optimizer.param_groups] == [True, False]
        fused.save_checkpoint(tmp_path)
        (resumed := start(True)).load_checkpoint(tmp_path)
        for engine in (fused, resumed):
            train(engine)
    torch.testing.assert_close(weights(resumed.module), weights(fused.module))
