"""A restriction, a group and a schedule belong to the Parameter or the model, and to one live engine."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import deepspeed_ext as dsx
from tests.support.engines import BF16, adamw, initialize, make_config, our_warnings, raises_everywhere, trainable_names
from tests.support.layers import inputs, layers, moved, train
from tests.support.versions import needs_deepspeed

pytestmark = pytest.mark.every_stage

BADAM = {"type": "badam", "every": 1, "blocks": [["0"], ["2"]], "order": "ascending"}
EVERY_ROW = [0, 1, 2, 3]


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight


class Reuses(nn.Module):
    def __init__(self, linear):
        super().__init__()
        self.matrix = linear.weight

    def forward(self, hidden):
        return hidden @ self.matrix.T


def parametrized(model):
    parametrize.register_parametrization(model[3], "weight", Doubled(), unsafe=True)
    return "3.parametrizations.weight.original"


def reused(model):
    model[3] = Reuses(model[3])
    return "3.matrix"


def wrapped(model):
    model[3] = nn.Sequential(Reuses(model[3]))
    return "3.0.matrix"


@pytest.mark.every_stage(0, when="mid-run", change=wrapped)
@pytest.mark.ranks(2)
@pytest.mark.parametrize("when", ["before", "before a copy", "mid-run"])
@pytest.mark.parametrize("change", [parametrized, reused, wrapped])
def test_a_restriction_follows_its_parameter(change, when):
    model = layers()
    dsx.set_trainable(model, ["3.weight[-1]"])
    if when == "mid-run":
        train(engine := initialize(model, make_config()))
    name = change(model)
    if when != "mid-run":
        engine = initialize(copy.deepcopy(model) if when == "before a copy" else model, make_config())
    assert moved(engine) == {name: [3]}


def restricted_rows(model):
    return {tensor.name: tensor.rows for tensor in dsx.summary(model).trainable}


def test_a_restriction_survives_pruning_a_new_parameter_and_pickling(tmp_path):
    model = layers()
    dsx.set_trainable(model, ["2.weight[1]", "3.weight[-1]"])
    prune.identity(model[3], "weight")
    model[2].load_state_dict(model[2].state_dict(), assign=True)
    expected = {"2.weight": ((1, 2),), "3.weight_orig": ((3, 4),)}
    assert restricted_rows(model) == expected
    torch.save(nn.Sequential(Reuses(model[2])), tmp_path / "model.pt")
    assert restricted_rows(torch.load(tmp_path / "model.pt", weights_only=False)) == {"0.matrix": ((1, 2),)}


def test_lifting_a_restriction_through_one_owner_lifts_it_for_all():
    model = layers()
    model[1].weight = model[0].weight
    dsx.set_trainable(model, ["0.weight[1]"])
    dsx.set_trainable(model[1], ["weight"])
    assert restricted_rows(model) == restricted_rows(copy.deepcopy(model)) == {"0.weight": None}


@pytest.mark.parametrize("how", ["assigned", "put into the dict", "selected through the part"])
def test_weights_that_are_untied_have_a_restriction_each(how):
    model = layers()
    model[3].weight = model[0].weight
    dsx.set_trainable(model, ["0.weight[-1]"])
    untied = nn.Parameter(model[0].weight.detach().clone())
    if how == "put into the dict":
        model[3]._parameters["weight"] = untied
    else:
        model[3].weight = untied
    if how == "selected through the part":
        dsx.set_trainable(model[3], ["weight[2]"])
        dsx.set_trainable(model[0], ["weight[0]"])
    else:
        dsx.set_trainable(model, ["0.weight[0]", "3.weight[2]"])
    assert restricted_rows(model) == {"0.weight": ((0, 1),), "3.weight": ((2, 3),)}


@pytest.mark.ranks(2)
def test_rows_of_a_weight_that_was_replaced_by_others_are_refused():
    model = layers()
    dsx.set_trainable(model, ["3.weight[-1]"])
    parametrizations.weight_norm(model[3]).requires_grad_(True)
    with raises_everywhere(dsx.SelectionError, r"rows or columns of 3\.weight .* weight_norm"):
        initialize(model, make_config())
    dsx.set_trainable(model, ["3.bias"])
    assert moved(initialize(model, make_config())) == {"3.bias": EVERY_ROW}


@pytest.mark.every_stage(2)
@pytest.mark.ranks(2)
@pytest.mark.parametrize("first", [{"schedule": BADAM}, None], ids=["ours", "plain"])
def test_a_second_engine_retires_the_first(first, tmp_path):
    model = layers()
    train(old := initialize(model, make_config(first)))
    new = initialize(model, make_config({"schedule": BADAM}))
    assert [list(moved(new, 1)) for _ in range(2)] == [["0.weight", "0.bias"], ["2.weight", "2.bias"]]
    for call in (lambda: old(inputs(0)), old.step, lambda: old.save_checkpoint(tmp_path)):
        with raises_everywhere(dsx.DeepSpeedExtError, "retired"):
            call()
    with pytest.raises(dsx.DeepSpeedExtError):
        dsx.set_trainable(old, ["1"])
    old.destroy()
    assert list(moved(new, 1)) == ["0.weight", "0.bias"]


@pytest.mark.ranks(2)
def test_a_plain_engine_on_a_wrapper_retires_ours_and_trains_what_the_schedule_hid():
    train(initialize(model := layers(), make_config({"schedule": BADAM})))
    wrapper = nn.Sequential(model)
    assert len(moved(initialize(wrapper, make_config(None), adamw(wrapper.parameters())))) == 8


@pytest.mark.ranks(2)
def test_flags_that_were_set_for_the_second_engine_outlast_the_schedule_of_the_first():
    train(initialize(model := layers(), make_config({"schedule": BADAM})))
    model.requires_grad_(False)[3].requires_grad_(True)
    assert list(moved(initialize(model, make_config()))) == ["3.weight", "3.bias"]


@pytest.mark.ranks(2)
def test_a_mistake_in_the_second_config_does_not_cost_the_first_engine():
    engine = initialize(model := layers(), make_config({"trainable": ["0.weight[1]"]}))
    for block in ({"trainable": ["nope"]}, {"schedule": {**BADAM, "blocks": ["nope"]}}, None):
        with raises_everywhere(dsx.DeepSpeedExtError, "nope|only parts of"):
            initialize(model, make_config(block))
        assert moved(engine, 1) == {"0.weight": [1]}
    with raises_everywhere(dsx.UnsupportedError, "Muon.*earlier engine had already been retired"):
        initialize(model, make_config({"trainable": ["0"]}), lambda _: torch.optim.Muon([{"params": []}]))


@pytest.mark.ranks(2)
def test_a_second_engine_finds_the_groups_in_the_same_optimizer():
    model = layers()
    optimizer = adamw([{"params": model[:2].parameters()}, {"params": model[2:].parameters(), "lr": 0.0}])
    train(initialize(model, make_config(), optimizer))
    assert list(moved(initialize(model, make_config(), optimizer))) == ["0.weight", "0.bias", "1.weight", "1.bias"]


@pytest.mark.ranks(2)
def test_engines_that_share_only_frozen_layers_both_live():
    trunk = nn.Linear(4, 4).requires_grad_(False)
    engines = [initialize(nn.Sequential(trunk, nn.Linear(4, 4)), make_config()) for _ in range(2)]
    assert [list(moved(engine, 1)) for engine in engines] == [["1.weight", "1.bias"]] * 2


@pytest.mark.ranks(2)
@pytest.mark.stages(0, 1, 2)
def test_a_plain_engine_of_any_stage_refuses_a_selection(stage):
    model = layers()
    engine = initialize(model, make_config(None, {"stage": stage}))
    for call in (
        lambda: dsx.set_trainable(model, ["3.weight[0]"]),
        lambda: dsx.set_trainable(model[3], ["weight"]),
        lambda: dsx.set_schedule(model, BADAM),
    ):
        with raises_everywhere(dsx.ConfigError, "trainable set is fixed"):
            call()
    engine.destroy()
    assert dsx.set_trainable(model, ["3.weight[0]"])


@pytest.mark.ranks(2)
def test_requests_on_several_parts_all_count():
    model = layers()
    dsx.set_trainable(model, ["0.weight", "3.weight"], group_of=lambda name, _: 3)
    dsx.set_trainable(model[1], ["weight"], group_of=lambda *_: 1)
    dsx.set_trainable(model[2], ["weight"], group_of=lambda *_: 2)
    dsx.set_trainable(model[3], ["weight"])
    dsx.set_schedule(model, lambda _: ["*.weight"])
    engine = initialize(model, make_config(), adamw([{"params": []} for _ in range(4)]))
    assert [tensor.group for tensor in dsx.summary(engine).trainable] == [3, 1, 2, 3]


@pytest.mark.ranks(2)
def test_a_schedule_is_found_inside_a_wrapper_and_missed_aloud_outside_one():
    wrapper = nn.Sequential(model := layers())
    dsx.set_trainable(wrapper, ["*"])
    dsx.set_schedule(model, lambda _: ["*1.bias"])
    assert trainable_names(initialize(wrapper, make_config())) == ["0.1.bias"]

    dsx.set_schedule(nn.Sequential(model := layers()), lambda _: ["*1.bias"])
    for block in ({}, None):
        with raises_everywhere(dsx.ConfigError, "module around this model"):
            initialize(model, make_config(block))


class WithCodes(nn.Linear):
    def __init__(self, dtype):
        super().__init__(4, 4)
        self.codes = nn.Parameter(torch.ones(4, 4).to(dtype))

    def forward(self, hidden):
        return super().forward(hidden) @ self.codes.to(hidden.dtype)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_float8_is_passed_over(dtype):
    model = WithCodes(dtype)
    dsx.set_trainable(model, ["*"])
    assert trainable_names(model) == ["weight", "bias"] and not model.codes.requires_grad


@pytest.mark.ranks(1)
@needs_deepspeed("0.19.8", "initialize casts float8 like any other float")
def test_float8_is_passed_over_in_an_engine():
    model = WithCodes(torch.float8_e4m3fn)
    with our_warnings():
        train(engine := initialize(model, make_config(**BF16)), 2)
    assert trainable_names(engine) == ["weight", "bias"] and model.codes.grad is None
