"""How often the host waits for the device, and how much it launches, beside plain DeepSpeed."""

import re

import pytest
import torch
from torch import nn

from tests.support import simulated_device
from tests.support.engines import BF16, FP16, OFFLOAD_OPTIMIZER, adamw, device, initialize, make_config, train_step

MICRO_BATCHES = 2
# A module's weights are compared around its calls number 1, 2, 4, 8 and so on, with one wait. These make ten calls.
WARM_UP = 5

COLUMNS = {"schedule": {"type": "columns", "fraction": 0.25}}
MUON = {"optimizer": {"type": "Muon", "params": {"lr": 1e-3}}}


class Stack(nn.Module):
    def __init__(self, depth=4):
        super().__init__()
        layer = lambda: nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 16), nn.Linear(16, 8))  # noqa: E731
        self.layers = nn.ModuleList(layer() for _ in range(depth))

    def forward(self, hidden):
        for layer in self.layers:
            hidden = layer(hidden)
        return hidden.float().square().mean()

    def batch(self, *_):
        return torch.ones(4, 8, device=device(), dtype=self.layers[0][0].bias.dtype)


def warm_engine(block, zero=(), depth=4, **top):
    model = Stack(depth)
    if "schedule" not in (block or {}):
        model.layers[0].requires_grad_(False)
    zero = {"overlap_comm": True, "stage3_param_persistence_threshold": 8, **dict(zero)}
    config = make_config(block, zero, gradient_accumulation_steps=MICRO_BATCHES, gradient_clipping=1.0, **top)
    engine = initialize(model, config, None if "optimizer" in top else adamw)
    for step in range(WARM_UP):
        train_step(engine, step)
    return engine


def waits_of(engine):
    """The waits in each micro-batch of a window, and those in its step."""
    waits = []
    for _ in range(MICRO_BATCHES):
        with simulated_device.recording() as record:
            engine.backward(engine(engine.module.batch()))
        waits.append(record.waits)
        with simulated_device.recording() as record:
            engine.step()
    return waits, record.waits


def ours(waits):
    return [str(wait) for wait in waits if wait.site.startswith("deepspeed_ext")]


MODES = {
    "bf16": ({}, BF16),
    "fp16": ({}, FP16),
    "kept": ({"keep_gathered": "all"}, BF16),
    "columns": (COLUMNS, BF16),
    "kept columns": ({"keep_gathered": "all", **COLUMNS}, BF16),
    "offload": ({}, {"zero": OFFLOAD_OPTIMIZER, "optimizer": {"type": "AdamW", "params": {}}, **BF16}),
}


@pytest.mark.ranks(2, simulated=True)
@pytest.mark.stages(2, 3)
@pytest.mark.parametrize("mode", MODES)
def test_our_code_waits_twice_in_a_micro_batch_and_three_times_in_a_step(mode):
    block, options = MODES[mode]
    in_micro_batches, in_step = waits_of(warm_engine(block, **options))
    assert all(1 <= len(ours(waits)) <= 2 for waits in in_micro_batches), in_micro_batches
    assert 1 <= len(ours(in_step)) <= 3, in_step


@pytest.mark.ranks(2, simulated=True)
@pytest.mark.stages(0, 1, 2, 3)
@pytest.mark.parametrize("mode", ["kept", "Muon"])
@torch.compiler.set_stance("force_eager")  # DeepSpeed's Muon would compile for each shape
def test_there_are_no_more_than_that_beyond_plain_deepspeeds(mode):
    """This also counts the waits that we cause inside DeepSpeed."""
    block, options = MODES.get(mode, ({}, {"zero": {"reduce_scatter": False}, **MUON, **BF16}))
    (in_micro_batches, in_step), plain = (waits_of(warm_engine(own, **options)) for own in (block, None))
    for waits, plain_waits in zip(in_micro_batches, plain[0], strict=True):
        assert len(waits) <= len(plain_waits) + 2, (waits, plain_waits)
    assert len(in_step) <= len(plain[1]) + 3, (in_step, plain[1])


@pytest.mark.ranks(2, simulated=True)
@pytest.mark.parametrize("with_gradients", [True, False])
def test_a_forward_with_kept_weights_launches_no_more_for_more_tensors(with_gradients):
    def launches_and_waits(depth):
        engine = warm_engine({"keep_gathered": "all"}, depth=depth, **BF16)
        with torch.no_grad():
            engine(engine.module.batch())  # it gathers what the last step has changed
        with simulated_device.recording() as record, torch.set_grad_enabled(with_gradients):
            engine(engine.module.batch())
        # The rest are the model's own, which ZeRO-3's linear function makes in part.
        launches = [
            work for work in record.launches if not work.site.startswith((__name__, "deepspeed.runtime.zero.li"))
        ]
        return len(launches), len(record.waits)

    few, many = launches_and_waits(2), launches_and_waits(8)
    assert few == many and few[0] > 0


@pytest.mark.ranks(2, simulated=True)
def test_the_next_layer_is_on_its_way_before_this_one_is_waited_for():
    engine = warm_engine({}, {"stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0})
    with simulated_device.recording() as record, torch.no_grad():
        engine(engine.module.batch())
    # DeepSpeed cuts a gathered buffer up once it has waited for it.
    marks = ("G" if "all_gather" in work.op else "w" * work.site.endswith(".wait") for work in record.launches)
    assert re.sub("w+", "w", "".join(marks)) == "GGwGwGw"
