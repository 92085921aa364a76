"""A real engine and the unsharded reference, driven through one loop and compared after every step."""

import contextlib
import copy
import os
from functools import partial
from itertools import chain

import deepspeed
import torch
import torch.distributed as dist
from torch.testing import assert_close

import deepspeed_ext as dsx
from tests.support import ranks
from tests.support.engines import (
    adamw,
    assert_same_bits,
    device,
    gather_shards,
    initialize,
    is_partitioned,
    make_config,
    optimizer_class,
    weights,
)
from tests.support.models import Net, build
from tests.support.reference import Reference, pick

TIGHT = {"atol": 5e-6, "rtol": 1e-5}
# A 16-bit gradient depends on the order of its sums, so it is held to this share of the largest entry. The reference
# then steps with the engine's gradient, which keeps the comparison of masters and moments tight.
GRADIENT_ERROR = {torch.bfloat16: 2**-5, torch.float16: 2**-8}


def by_dimension(name, param):
    return 0 if len(dsx.full_shape(param)) > 1 else 1


class Twin:
    def __init__(
        self,
        first,
        make=Net,
        optimizer=adamw,
        reference_optimizer=None,
        block=(),
        zero=(),
        zero_init=False,
        scheduler=None,
        keep=None,
        **top,
    ):
        """Starts as Trainer would: by flags, with only the trainable parameters in a decay and a no-decay group.

        ``keep`` is how much of the model stays gathered: "none", "half" or "all". ``TEST_KEEP`` gives its default.
        Dropped masters are rounded to the nearest, as the reference does.
        """
        self.dtype = torch.bfloat16 if "bf16" in top else torch.float16 if "fp16" in top else torch.float32
        plain = build(make).to(device(), self.dtype)
        budgets = {"none": 0, "half": sum(param.nbytes for param in plain.parameters()) // 2, "all": "all"}
        self.budget = budgets[keep or os.environ.get("TEST_KEEP", "none")]
        config = make_config({"keep_gathered": self.budget, "drop_rounding": "nearest", **dict(block)}, zero, **top)
        self.on_freeze = dict(block).get("on_freeze") or "drop"
        self._given_on_freeze = dict(block).get("on_freeze")
        with (
            deepspeed.zero.Init(config_dict_or_path=config)
            if zero_init and ranks.stage == 3
            else contextlib.nullcontext()
        ):
            self.model = build(make)
        if any("[" in pattern for pattern in first):
            dsx.set_trainable(self.model, first)
        else:
            _flip(self.model, pick(plain, first))
        if is_partitioned(self.model):  # zero.Init draws other numbers; the package has not touched them yet
            plain.load_state_dict(plain.state_dict() | weights(self.model))
        self._start_engine = partial(self._engine_on_model, config, optimizer, scheduler)
        self.start_engine()
        self.params = dict(self.model.named_parameters())

        self._weights = weights(self.model)
        for name, param in plain.named_parameters():
            assert_same_bits(self._weights[name], param.data, f"{name} changed at the start")
        empty = [{"params": []}, {"params": [], "weight_decay": 0.0}]
        self.reference = Reference(
            plain,
            (reference_optimizer or optimizer)(empty),
            lambda name: by_dimension(name, self.params[name]),
            config["gradient_clipping"],
        )
        self.reference.lr_scale = dict(block).get("lr_scale", {})
        self.reference.warmup_steps = dict(block).get("thaw_warmup_steps", 0)
        self.reference.select(first)
        self.scheduler = scheduler and scheduler(self.reference.optimizer)
        self.steps = 0

    @property
    def on_flags(self):
        """By default a flag keeps state, once there is any."""
        return self._given_on_freeze or ("keep" if self.reference.steps_taken else "drop")

    def start_engine(self):
        self.engine = self._start_engine()
        assert isinstance(self.engine.optimizer, optimizer_class(self.engine))

    def _engine_on_model(self, config, optimizer, scheduler):
        groups = [{"params": []}, {"params": [], "weight_decay": 0.0}]
        for name, param in self.model.named_parameters():
            if param.requires_grad:
                groups[by_dimension(name, param)]["params"].append(param)
        inner = optimizer(groups)
        return initialize(self.model, copy.deepcopy(config), inner, lr_scheduler=scheduler and scheduler(inner))

    def select(self, patterns, on_freeze=None):
        change = dsx.set_trainable(self.engine, patterns, on_freeze)
        self.reference.select(patterns, on_freeze or self.on_freeze)
        self.check(moved=False)
        return change

    def flip(self, patterns, refresh=False):
        """Only set the flags, as code that knows nothing of the package does; and perhaps tell the optimizer."""
        _flip(self.model, pick(self.reference.model, patterns))
        self.reference.select(patterns, self.on_freeze if refresh else self.on_flags)
        if refresh:
            self.engine.optimizer.refresh_trainable()

    def reset(self, patterns):
        dsx.reset_optimizer_state(self.engine, patterns)
        self.reference.reset(patterns)
        self.check(moved=False)

    def edit(self, name, change):
        with deepspeed.zero.GatheredParameters(self.params[name], modifier_rank=0):
            change(self.params[name].data)
        self.reference.edit(name, change)
        self._weights = weights(self.model)

    def resync(self):
        """After a change that may move weights, or names: compare with the reference, and go on from there."""
        self._weights = weights(self.model)
        for name, weight in self._weights.items():
            _close(weight, self.reference.params[name].data, name)

    def batch(self, micro=0, rank=None):
        return self.model.batch(self.steps, micro, dist.get_rank() if rank is None else rank)

    def train(self, steps=1):
        for _ in range(steps):
            micros = range(self.engine.gradient_accumulation_steps())
            for micro in micros:
                self.engine.backward(self.engine(self.batch(micro)))
                if micro != micros[-1]:
                    self.engine.step()
            self.finish(self.expected_gradients(micros))

    def expected_gradients(self, micros=(0,)):
        ranks = range(dist.get_world_size())
        losses = [self.reference.model(self.batch(micro, rank)) for micro in micros for rank in ranks]
        return self.reference.gradients(losses, self.engine.optimizer.loss_scale / len(micros))

    def finish(self, expected):
        """Compare the gradients after a window's last backward, step both sides, and compare again."""
        for name, actual in self._read(self.engine.optimizer.get_local_fp32_grad_for_param).items():
            actual = actual / self.engine.optimizer.loss_scale
            if self.dtype == torch.float32:
                _close(actual, expected[name], f"gradient of {name}")
            else:
                limit = GRADIENT_ERROR[self.dtype] * max(float(value.abs().max()) for value in expected.values())
                assert_close(actual, expected[name], atol=limit, rtol=0)
                expected[name] = actual
        self.engine.step()
        assert self.engine.was_step_applied()
        self.norms = {name: float(expected[name].double().norm()) for name, _ in self.reference.active}
        _close(dsx.gradient_norms(self.engine), self.norms, "gradient norms")
        assert dsx.gradient_norms(self.engine).keys() == self.norms.keys()
        _close(self.engine.get_global_grad_norm().float(), self.reference.step(expected), "gradient norm")
        if self.scheduler:
            self.scheduler.step()
        self.steps += 1
        self.check()

    def overflow(self):
        """A step that must be skipped, because the loss is infinite on the last rank alone."""
        skipped = self.engine.skipped_steps
        for micro in range(self.engine.gradient_accumulation_steps()):
            factor = float("inf") if micro == 0 and dist.get_rank() == dist.get_world_size() - 1 else 1.0
            self.engine.backward(self.engine(self.batch(micro)) * factor)
            self.engine.step()
        assert self.engine.skipped_steps == skipped + 1
        self.reference.steps_taken += 1
        self.check(moved=False)

    def check(self, moved=True):
        assert self.budget == "all" or dsx.summary(self.engine).gathered_bytes <= self.budget
        before, self._weights, units = self._weights, weights(self.model), self.reference.units
        masters = self._read(self.engine.optimizer.get_local_fp32_param)
        for name, now in self._weights.items():
            rows = range(len(units(name, now)))
            still = [row for row in rows if not moved or (name, row) not in self.reference.active]
            assert_same_bits(units(name, now)[still], units(name, before[name])[still], f"{name} moved")
            if self.dtype == torch.float32:
                _close(now, self.reference.params[name].data, name)
            else:
                self._follow_rounding(name, now)
            if name in masters:
                _close(masters[name], self.reference.full(name), f"master of {name}")
                assert_same_bits(now, masters[name].to(now.dtype), f"{name} is not its rounded master")
        for key in sorted(_MOMENTS.intersection(chain(*self.reference.optimizer.state.values()))):
            getter = partial(self.engine.optimizer.get_local_fp32_param, optim_state_key=key)
            for name, moment in self._read(getter).items():
                _close(moment, self.reference.full(name, key), f"{key} of {name}")

    def _follow_rounding(self, name, weight):
        """Masters that agree may round apart, so the reference takes our weight once that is within its own bounds.

        A trainable row must be the rounding of a value close to the reference's master, and a frozen row must be equal.
        """
        master = self.reference.full(name)
        slack = TIGHT["atol"] + TIGHT["rtol"] * master.abs()
        units = self.reference.units(name, slack)
        units[[row for row in range(len(units)) if (name, row) not in self.reference.active]] = 0
        low, high = (master - slack).to(self.dtype), (master + slack).to(self.dtype)
        outside = ~((low <= weight) & (weight <= high))
        assert not outside.any(), f"{name} has {weight[outside]} where the reference's master has {master[outside]}"
        self.reference.params[name].data.copy_(weight)

    def _read(self, getter):
        """Whole tensors for what trains. The getters give nothing for what was frozen by flag inside a window."""
        names = sorted({name for name, _ in self.reference.active if self.params[name].requires_grad})
        shards = [(self.params[name], getter(self.params[name])) for name in names]
        return dict(zip(names, gather_shards(shards), strict=True))


_MOMENTS = {"exp_avg", "exp_avg_sq", "momentum_buffer"}


def _close(actual, expected, what):
    assert_close(actual, expected, **TIGHT, msg=lambda message: f"{what}: {message}")


def _flip(model, units):
    names = {name for name, _ in units}
    for name, param in model.named_parameters():
        param.requires_grad_(name in names)
