"""Schedulers and modules load their state as they do in PyTorch."""

import dataclasses
import enum
import random

import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.optim import lr_scheduler as schedulers

import deepspeed_ext as dsx
from tests.support.engines import device, initialize, make_config, our_warnings, raises_everywhere, weights
from tests.support.layers import layers, train
from tests.support.runs import assert_identical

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
    resumed.load_checkpoint(tmp_path)
    for engine in (unbroken, resumed):
        train(engine, 3)
    assert resumed.get_lr() == unbroken.get_lr() and not messages
    assert_identical(weights(resumed.module), weights(unbroken.module))


@pytest.mark.ranks(2)
def test_what_has_no_data_to_save_is_named_and_costs_no_checkpoint(tmp_path):
    engine = initialize(layers(), make_config(), lr_scheduler=SCHEDULERS["StepLR"])
    engine.lr_scheduler.dice = engine.optimizer.param_groups[0]["dice"] = dice = random.Random()
    with our_warnings() as messages:
        engine.save_checkpoint(tmp_path)
    assert [message.partition(" ")[0] for message in messages] == ["param_groups[0]['dice']", "lr_scheduler['dice']"]
    engine.load_checkpoint(tmp_path)
    assert engine.lr_scheduler.dice is engine.optimizer.param_groups[0]["dice"] is dice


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
