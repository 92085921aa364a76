from functools import partial

import pytest
import torch
from deepspeed.utils import safe_set_full_fp32_param
from torch import nn

import deepspeed_ext as dsx
from deepspeed_ext.ops.reference import round_stochastically, uniform_noise
from tests.support.engines import (
    BF16,
    assert_same_bits,
    device,
    initialize,
    make_config,
    our_warnings,
    train_step,
    weights,
)
from tests.support.models import build, seeded

pytestmark = pytest.mark.every_stage

NEAREST = {"drop_rounding": "nearest"}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("value", [0.1234567, -3.00001, 0.99999, 1.00001, 1e-8, -1e-8, 0.5, 0.0])
def test_rounding_is_unbiased_and_picks_a_neighbour(dtype, value):
    count = 1 << 18
    values = torch.full((count,), value)
    rounded = round_stochastically(values, dtype, uniform_noise(5, torch.arange(count)))
    low, high = rounded.min(), rounded.max()
    assert low.double() <= values[0] <= high.double()
    assert high == low or high == torch.nextafter(low, high)
    deviation = float(high.double() - low.double()) / 2 / count**0.5  # the most that the mean's can be
    assert abs(float(rounded.double().mean() - values[0])) <= 4 * deviation


def test_rounding_makes_nothing_infinite():
    values = torch.tensor([65505.0, float("inf"), float("nan")])
    rounded = round_stochastically(values, torch.float16, torch.zeros(3))
    assert rounded[:2].tolist() == [65504.0, float("inf")] and rounded[2].isnan()


class Table(nn.Module):
    """Larger than one chunk of the rounding."""

    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(601, 333))
        self.other = nn.Parameter(torch.ones(1))

    def batch(self, *_):
        return torch.ones((), device=device())

    def forward(self, one):
        self.seen = self.table.detach().clone()
        return (self.table.float().mean() + self.other.float().sum()) * one


def drop_rows(persistent):
    threshold = {"stage3_param_persistence_threshold": 10**6 * persistent}
    config = make_config({"trainable": ["table[:400]", "other"]}, threshold, **BF16)
    engine = initialize(build(Table), config, lambda params: torch.optim.SGD(params, lr=0.0))
    dsx.set_trainable(engine, ["table[:600]", "other"])
    before = weights(engine.module)["table"]
    master = before.float() * (1 + 2**-11 * torch.rand(before.shape, generator=seeded(0)).to(device()))
    safe_set_full_fp32_param(engine.module.table, master)
    train_step(engine)
    assert_same_bits(weights(engine.module)["table"], before)  # to the nearest, all of the update is lost

    dsx.set_trainable(engine, ["table[:600:7]", "other"])
    after = weights(engine.module)["table"]
    assert_same_bits(after[:600:7], before[:600:7])
    assert_same_bits(after[600], before[600])
    dropped = torch.tensor([row for row in range(600) if row % 7], device=device())
    kept, update = ((values.double().abs() - before.double().abs())[dropped].sum() for values in (after, master))
    assert float(kept / update) == pytest.approx(1, abs=0.05)
    with torch.no_grad():
        engine(engine.module.batch())
    assert_same_bits(engine.module.seen, after)
    return after.view(torch.int16).cpu().numpy().tobytes()


@pytest.mark.every_stage(2)
def test_a_dropped_update_survives_on_average_and_alike_on_any_world_size(launch):
    results = [launch(size, drop_rows, persistent=size == 2)[0] for size in (1, 2, 3)]
    assert results[0] == results[1] == results[2]


@pytest.mark.ranks(1)
@pytest.mark.parametrize(
    ("lr", "block", "precision", "count"),
    [
        (1e-5, NEAREST, BF16, 1),
        (1e-3, NEAREST, BF16, 0),
        (1e-5, NEAREST, {}, 0),
        (1e-5, {**NEAREST, "on_freeze": "keep"}, BF16, 0),
        (1e-5, {}, BF16, 0),
    ],
)
def test_warns_once_when_rounding_to_nearest_would_undo_the_training(lr, block, precision, count):
    config = make_config({"schedule": {"type": "badam", "every": 2}, **block}, **precision)
    engine = initialize(build(), config, lambda params: torch.optim.AdamW(params, lr=lr))
    with our_warnings() as messages:
        for _ in range(7):
            train_step(engine)
    assert len(messages) == count
    assert all("'stochastic'" in message and "on_freeze" in message for message in messages)


@pytest.mark.every_stage(0)
@pytest.mark.ranks(2)
def test_by_default_a_turn_at_a_small_rate_is_not_rounded_away():
    schedule = {"type": "badam", "every": 20, "order": "ascending", "blocks": [["table"], ["other"]]}
    engine = initialize(build(Table), make_config({"schedule": schedule}, **BF16), partial(torch.optim.Adam, lr=5e-6))
    before = weights(engine.module)["table"]
    for _ in range(21):
        train_step(engine)
    assert float((before - weights(engine.module)["table"]).double().mean()) == pytest.approx(20 * 5e-6, rel=0.05)
