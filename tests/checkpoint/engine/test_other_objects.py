"""Schedulers and modules load their state as they do in PyTorch."""

import collections
import dataclasses
import enum
import fractions
import random
import threading

import numpy as np
import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.optim import lr_scheduler as schedulers

import deepspeed_ext as dsx
from tests.support.engines import device, initialize, make_config, our_warnings, raises_everywhere, train_step, weights
from tests.support.layers import layers, train
from tests.support.models import build
from tests.support.runs import Counting, assert_identical

pytestmark = pytest.mark.every_stage


class Phase(enum.Enum):
    WARM = 0
    DECAY = 1


@dataclasses.dataclass
class Progress:
    rises: int = 0


class HoldsObjects(schedulers.LRScheduler):
    def __init__(self, optimizer):
        self.after, self.phase, self.progress = schedulers.StepLR(optimizer, 2, 0.5), Phase.WARM, Progress()
        self.shape = lambda rises: 1e-3 * rises
        super().__init__(optimizer)

    def get_lr(self):
        if self.phase is Phase.DECAY:
            self.after.step()
            return [rate * self.progress.rises / 2 for rate in self.after.get_last_lr()]
        self.progress.rises += 1
        self.phase = Phase.DECAY if self.progress.rises == 3 else Phase.WARM
        return [self.shape(self.progress.rises)]


class Count:
    __slots__ = ("value",)

    def __init__(self):
        self.value = 0

    def __call__(self):
        self.value += 1
        return self.value

    def inverse(self):
        return 1 / self.value


def halved(rate):
    return rate / 2


class HoldsOrdinaryObjects(schedulers.LRScheduler):
    """Its objects refer to each other and to it, and some appear only in mid-run."""

    def __init__(self, optimizer):
        self.count, self.recent, self.lock = Count(), collections.deque(maxlen=2), threading.Lock()
        self.inverse, self.by_phase = self.count.inverse, {Phase.WARM: self.count, Phase.DECAY: self}
        self.dice = [random.Random(0), np.random.default_rng(0), torch.Generator().manual_seed(0)]
        self.shape, self.late, self.after = abs, None, None
        super().__init__(optimizer)

    def get_lr(self):
        if self.by_phase[Phase.DECAY].count() == 2:
            self.shape, self.late, self.after = halved, Count(), schedulers.StepLR(self.optimizer, 2)
        self.recent.append(self.dice[0].random() + self.dice[1].random() + float(torch.rand(1, generator=self.dice[2])))
        late = self.late() + self.after.step_size + len(self.after.optimizer.param_groups) if self.late else 1
        return [self.shape(1e-2 * sum(self.recent) * self.inverse() / self.by_phase[Phase.WARM].value / late)]


def two(optimizer):
    return [schedulers.CyclicLR(optimizer, 1e-3, 1e-2, 2), schedulers.ExponentialLR(optimizer, 0.9)]


SCHEDULERS = {
    "LambdaLR": lambda o: schedulers.LambdaLR(o, lambda step: 1 / (1 + step)),
    "MultiplicativeLR": lambda o: schedulers.MultiplicativeLR(o, lambda _: 0.9),
    "StepLR": lambda o: schedulers.StepLR(o, 2),
    "MultiStepLR": lambda o: schedulers.MultiStepLR(o, [2, 4]),
    "ConstantLR": lambda o: schedulers.ConstantLR(o, total_iters=4),
    "LinearLR": schedulers.LinearLR,
    "ExponentialLR": lambda o: schedulers.ExponentialLR(o, 0.9),
    "PolynomialLR": schedulers.PolynomialLR,
    "CosineAnnealingLR": lambda o: schedulers.CosineAnnealingLR(o, 7),
    "CosineAnnealingWarmRestarts": lambda o: schedulers.CosineAnnealingWarmRestarts(o, 2, 2),
    "CyclicLR": lambda o: schedulers.CyclicLR(o, 1e-3, 1e-2, 2),
    "CyclicLR with a function": lambda o: schedulers.CyclicLR(o, 1e-3, 1e-2, 2, scale_fn=lambda x: 1 / x),
    "OneCycleLR": lambda o: schedulers.OneCycleLR(o, 1e-2, 9),
    "SequentialLR": lambda o: schedulers.SequentialLR(o, two(o), [4]),
    "ChainedScheduler": lambda o: schedulers.ChainedScheduler(two(o)),
    "ReduceLROnPlateau": lambda o: schedulers.ReduceLROnPlateau(o, patience=3),
    "one that holds objects": HoldsObjects,
    "one that holds ordinary objects": HoldsOrdinaryObjects,
}


def test_no_scheduler_of_torch_is_left_out():
    assert set(schedulers.__all__) - SCHEDULERS.keys() == {"LRScheduler"}


@pytest.mark.ranks(1)
@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_scheduler_resumes(name, tmp_path):
    unbroken, resumed = (initialize(layers(), make_config(), lr_scheduler=SCHEDULERS[name]) for _ in range(2))
    train(unbroken, 3)
    with our_warnings() as messages:
        unbroken.save_checkpoint(tmp_path)
    with torch.serialization.safe_globals([halved]):  # the new scheduler does not hold it yet
        resumed.load_checkpoint(tmp_path)
    for engine in (unbroken, resumed):
        train(engine, 3)
    assert resumed.get_lr() == unbroken.get_lr() and not messages
    assert_identical(weights(resumed.module), weights(unbroken.module))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("holder", ["lr_scheduler", "param_groups", "_extra_state"])
def test_state_that_cannot_be_saved_is_refused_at_start_up(holder):
    rates, model = (1 / count for count in range(1, 9)), build(Counting)

    def scheduler(optimizer):
        made = schedulers.StepLR(optimizer, 2)
        {"lr_scheduler": vars(made), "param_groups": optimizer.param_groups[0], "_extra_state": vars(model)}[
            holder
        ].update(calls=rates)
        return made

    with raises_everywhere(dsx.UnsupportedError, rf"{holder}.*\['calls'\] is a builtins.generator"):
        initialize(model, make_config(), lr_scheduler=scheduler)
    model.calls = 0
    train_step(initialize(model, make_config()))


class CountsInObjects(torch.optim.SGD):
    elementwise_update = True

    def __init__(self, params):
        super().__init__(params, lr=0.1)
        self.count = Count()
        self.param_groups[0]["dice"] = random.Random(0)

    def step(self):
        (group,), calls = self.param_groups, self.count()
        rate = group["lr"] * group["dice"].random() / calls
        for param in group["params"]:
            param.data.sub_(param.grad, alpha=rate / self.state[param].setdefault("count", Count())())

    def state_dict(self):
        return {**super().state_dict(), "count": self.count}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.count = state["count"]


class Fades(nn.Module):
    def __init__(self):
        super().__init__()
        self.count = Count()

    def forward(self, hidden):
        return hidden / self.count()

    def get_extra_state(self):
        return self.count

    def set_extra_state(self, state):
        self.count = state


@pytest.mark.every_stage(1)
@pytest.mark.ranks(2)
def test_objects_in_an_optimizer_and_in_a_module_resume(tmp_path):
    unbroken, resumed = (initialize(layers().append(Fades()), make_config(), CountsInObjects) for _ in range(2))
    train(unbroken, 2)
    unbroken.save_checkpoint(tmp_path)
    resumed.load_checkpoint(tmp_path)
    for engine in (unbroken, resumed):
        train(engine, 2)
    assert_identical(weights(resumed.module), weights(unbroken.module))
    unsharded = dsx.checkpoint.load_state_dict_from_zero_checkpoint(layers().append(Fades()), tmp_path)
    assert unsharded[4].count.value == 2


Best = collections.namedtuple("Best", "step loss")


@pytest.mark.ranks(2)
def test_client_state_holds_objects_and_a_load_asks_before_it_builds_unknown_ones(tmp_path):
    engine, count = initialize(layers(), make_config()), Count()
    count()
    data = {
        "declared": [Progress(3), Phase.DECAY, Best(1, fractions.Fraction(1, 3))],
        "history": collections.defaultdict(list, loss=collections.deque([1.0], maxlen=3)),
        "layer": engine.module[1],
    }
    engine.save_checkpoint(tmp_path, "data", client_state=data)
    engine.save_checkpoint(tmp_path, "other", client_state={"count": count, "names": np.array(["a", "bc"])})
    assert_identical(engine.load_checkpoint(tmp_path, "data")[1], data)
    with raises_everywhere(dsx.CheckpointError, r"client_state\['count'\] needs .*add_safe_globals\(\[tests.*Count\]"):
        engine.load_checkpoint(tmp_path, "other")
    with torch.serialization.safe_globals([Count]):
        _, loaded = engine.load_checkpoint(tmp_path, "other")
    assert (loaded["count"](), loaded["names"].tolist()) == (2, ["a", "bc"])


class Grows(nn.Module):
    """Its buffer does not exist until the first forward."""

    def __init__(self):
        super().__init__()
        self.register_buffer("first", None)

    def forward(self, hidden):
        self.first = hidden.detach()[0].clone() if self.first is None else self.first
        return hidden + self.first

    def _load_from_state_dict(self, state, prefix, *arguments):
        if f"{prefix}first" in state:
            self.first = torch.empty_like(state[f"{prefix}first"], device=device())
        super()._load_from_state_dict(state, prefix, *arguments)


def per_channel():
    observer = quantization.MovingAveragePerChannelMinMaxObserver
    return quantization.FakeQuantize(observer, 0, 255, qscheme=torch.per_channel_affine, ch_axis=1)


def versioned():
    """Its loader resets ``eps`` unless the state dict tells the module's version."""
    return quantization.MinMaxObserver(eps=0.25)


@pytest.mark.ranks(1)
@pytest.mark.parametrize("make", [per_channel, Grows, versioned])
def test_a_module_judges_its_own_buffers(make, tmp_path):
    def buffers(model):
        return {name: buffer.cpu() for name, buffer in model.named_buffers()}

    engine = initialize(layers().append(make()), make_config())
    train(engine, 2)
    engine.save_checkpoint(tmp_path)
    resumed = initialize(layers().append(make()), make_config())
    resumed.load_checkpoint(tmp_path)
    unsharded = dsx.checkpoint.load_state_dict_from_zero_checkpoint(layers().append(make()), tmp_path)
    for model in (resumed.module, unsharded):
        assert_identical(buffers(model), buffers(engine.module))


@pytest.mark.stages(2)
@pytest.mark.ranks(1)
def test_a_scripted_module_keeps_its_buffers_while_another_is_resized(tmp_path):
    def model():
        return layers().append(torch.jit.script(nn.BatchNorm1d(4, affine=False))).append(per_channel())

    train(engine := initialize(model(), make_config()), 2)
    engine.save_checkpoint(tmp_path)
    resumed = initialize(model(), make_config())
    resumed.load_checkpoint(tmp_path)
    assert resumed.module[4].num_batches_tracked == 2
    assert_identical(dict(resumed.module.named_buffers()), dict(engine.module.named_buffers()))


@pytest.mark.ranks(2)
def test_a_refused_load_leaves_resizable_buffers_as_they_were(tmp_path):
    def model(size):
        built = layers().append(per_channel())
        built.register_buffer("fixed", torch.zeros(size))
        return built

    train(engine := initialize(model(2), make_config()))
    engine.save_checkpoint(tmp_path)
    other = initialize(model(3), make_config())
    with raises_everywhere(dsx.CheckpointError, r"does not fit this model: fixed has the shape \[2\]"):
        other.load_checkpoint(tmp_path)
    with pytest.raises(RuntimeError, match="size mismatch for fixed"):
        dsx.load_full_state_dict(other, dsx.full_state_dict(engine))
    assert other.module[4].scale.tolist() == [1.0]
