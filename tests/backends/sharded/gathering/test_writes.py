"""What a module writes to its own weights in ``forward`` lasts, as in PyTorch."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import deepspeed_ext as dsx
from tests.support.engines import OFFLOAD_PARAM, adamw, device, initialize, make_config, raises_everywhere
from tests.support.layers import assert_equals_unsharded, inputs, layers, train

pytestmark = pytest.mark.ranks(3)


def through_data(weight):
    weight.data.mul_(0.9)


def new_data(weight):
    weight.data = weight.data * 0.9


def in_place(weight):
    with torch.no_grad():
        weight.mul_(0.9)


class Writing(nn.Linear):
    def __init__(self, write, first_call=1):
        super().__init__(4, 4)
        self.write, self.calls = write, -first_call

    def forward(self, hidden):
        self.calls += 1
        if self.calls >= 0:
            self.write(self.weight)
        return super().forward(hidden)


def model_with(make):
    model = layers()
    model[1], model[2] = make(), make()
    model[1].requires_grad_(False)
    return model.to(device())


MODES = {
    "released": ({}, {"stage3_max_reuse_distance": 0}),
    "kept": ({"keep_gathered": "all"}, {}),
    "persistent": ({}, {"stage3_param_persistence_threshold": 100}),
    "offload": ({}, OFFLOAD_PARAM),
}


@pytest.mark.parametrize("mode", MODES)
def test_it_lasts_in_the_run_and_in_a_save(mode, tmp_path):
    for write, first_call in [(through_data, 1), (new_data, 1), (in_place, 3)]:
        make = partial(Writing, write, first_call)
        engine, plain = initialize(model_with(make), make_config(*MODES[mode])), model_with(make)
        optimizer = adamw(param for param in plain.parameters() if param.requires_grad)
        for step in range(6):
            train(engine)
            optimizer.zero_grad()
            plain(torch.cat([inputs(step, rank) for rank in range(3)])).square().mean().backward()
            optimizer.step()
        assert_equals_unsharded(engine, plain)
        engine.save_checkpoint(tmp_path)
        assert_close(dsx.checkpoint.read_state_dict(tmp_path), plain.cpu().state_dict())


def test_writes_that_differ_by_rank_are_named_in_the_first_step():
    make = partial(Writing, lambda weight: weight.data.add_(dist.get_rank()))
    engine = initialize(model_with(make), make_config())
    with raises_everywhere(dsx.RankMismatchError, "what a forward has written to 1.weight"):
        train(engine)


class Occasional(nn.Linear):
    calls = 0

    def decay(self):
        self.weight.data.mul_(0.5)

    def forward(self, hidden):
        self.calls += 1
        if self.calls % 3 == 0:
            self.decay()
        return super().forward(hidden)


def test_an_occasional_write_lasts_too():
    make = partial(Occasional, 4, 4)
    engine, plain = initialize(model_with(make), make_config()), model_with(make)
    with torch.no_grad():
        for step in range(7):
            assert_close(engine(inputs(step)), plain(inputs(step)))
    assert_equals_unsharded(engine, plain)
