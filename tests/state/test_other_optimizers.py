"""An optimizer that we do not know gets one ``step()`` a step, and its own state is saved and freed."""

import gc
import weakref
from functools import partial

import pytest
import torch
from deepspeed.ops.adam import FusedAdam
from schedulefree import AdamWScheduleFree
from torch.optim.optimizer import register_optimizer_step_pre_hook

import deepspeed_ext as dsx
from tests.support.engines import adamw, device, initialize, make_config, raises_everywhere, weights
from tests.support.layers import assert_equals_unsharded, layers, train, train_unsharded
from tests.support.runs import assert_identical
from tests.support.twin import Twin

pytestmark = pytest.mark.every_stage


class WarmsUp(torch.optim.AdamW):
    calls = 0

    def step(self):
        self.calls += 1
        for group in self.param_groups:
            group["lr"] = 1e-2 * min(self.calls / 5, 1)
        super().step()

    def state_dict(self):
        return {**super().state_dict(), "calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]
        super().load_state_dict(state)


class LooksAhead(torch.optim.Optimizer):
    """A wrapper, whose moments are in the optimizer inside it and whose slow weights are in a dict of its own."""

    def __init__(self, params):
        self.inner, self.slow, self.state = adamw(params), {}, {}
        self.param_groups, self.defaults = self.inner.param_groups, self.inner.defaults

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for param in group["params"]:
                self.slow.setdefault(param, param.clone())
        self.inner.step()
        for group in self.param_groups:
            group["fast_steps"] = group.get("fast_steps", 0) + 1
            for param in group["params"] if group["fast_steps"] % 2 == 0 else ():
                param.copy_(self.slow[param].lerp_(param, 0.5))

    def zero_grad(self):
        self.inner.zero_grad()

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)
        self.param_groups = self.inner.param_groups


class CountsInItsState(torch.optim.SGD):
    """Keeps its counter in ``state`` under a key that is no parameter."""

    def __init__(self, params):
        super().__init__(params, lr=0.1)
        self.state["calls"] = 2

    def step(self):
        self.state["calls"] += 1
        for group in self.param_groups:
            group["lr"] = 1 / self.state["calls"]
        super().step()


def schedule_free(params):
    optimizer = AdamWScheduleFree(params, lr=1e-2, eps=1e-3, warmup_steps=3)
    optimizer.train()
    return optimizer


OPTIMIZERS = {
    "warm-up": partial(adamw, cls=WarmsUp),
    "lookahead": LooksAhead,
    "counter in state": CountsInItsState,
    "schedule-free": schedule_free,
}


def groups_of(model):
    return [{"params": list(model[:2].parameters())}, {"params": list(model[2:].parameters()), "weight_decay": 0.0}]


def start(name, seed=0):
    return initialize(model := layers(seed), make_config(), OPTIMIZERS[name](groups_of(model)))


@pytest.mark.stages(3, 1)
@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_it_equals_pytorch_and_resumes_exactly(name, tmp_path):
    train(engine := start(name), 3)
    engine.save_checkpoint(tmp_path)
    train(engine, 3)
    plain = layers().to(device())
    train_unsharded(plain, OPTIMIZERS[name](groups_of(plain)), range(6))
    assert_equals_unsharded(engine, plain)
    resumed = start(name, seed=1)
    resumed.load_checkpoint(tmp_path)
    train(resumed, 3)
    assert_identical(weights(resumed.module), weights(engine.module))


@pytest.mark.stages(3, 1)
@pytest.mark.ranks(2)
def test_state_in_a_wrapper_is_freed_kept_and_counted():
    engine = start("lookahead")
    train(engine, 2)
    optimizer = engine.basic_optimizer
    slow = [weakref.ref(value) for value in optimizer.slow.values()]
    dsx.set_trainable(engine, ["0", "1.weight"], "keep")
    dsx.set_trainable(engine, ["0"])
    gc.collect()
    assert len(optimizer.inner.state) == len(optimizer.slow) == sum(ref() is not None for ref in slow) == 7
    summary = dsx.summary(engine)
    assert summary.moment_bytes == 3 * 4 * summary.trainable_elements  # whole on every rank


@pytest.mark.every_stage(0, cls=torch.optim.AdamW, watcher="post hook")
@pytest.mark.ranks(2)
@pytest.mark.parametrize("cls", [torch.optim.AdamW, FusedAdam], ids=lambda cls: cls.__name__)
@pytest.mark.parametrize("watcher", ["post hook", "global hook", "replaced step"])
def test_whoever_watches_step_sees_one_call_with_all_gradients(cls, watcher):
    twin = Twin(["layers.0"], optimizer=partial(adamw, cls=cls), reference_optimizer=adamw)
    optimizer, seen = twin.engine.basic_optimizer, []

    def count(stepping, *_):
        if stepping is optimizer:
            seen.append(sum(param.grad.nbytes for group in stepping.param_groups for param in group["params"]))

    step = optimizer.step
    if watcher == "replaced step":
        optimizer.step = lambda: (count(optimizer), step())
    with (
        optimizer.register_step_post_hook(count if watcher == "post hook" else lambda *_: None),
        register_optimizer_step_pre_hook(count if watcher == "global hook" else lambda *_: None),
    ):
        twin.train()
        twin.select(["layers.0", "layers.1", "embed.weight[3:9]"])  # each group now has two step counts
        twin.train(2)
    assert seen[1:] == [dsx.summary(twin.engine).master_bytes] * 2 and len(seen) == 3
    assert len(optimizer.param_groups) == 2


@pytest.mark.ranks(2)
def test_a_state_dict_that_cannot_work_is_refused_at_start_up():
    class NeedsAParameter(torch.optim.SGD):
        def state_dict(self):
            return {"first": self.param_groups[0]["params"][0]}

    with raises_everywhere(dsx.UnsupportedError, "could not save the state of NeedsAParameter.*IndexError"):
        initialize(layers(), make_config(), NeedsAParameter)
