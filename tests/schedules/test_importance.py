"""The draws, with gradients that the test makes up; and then the schedule in an engine."""

import json
from collections import Counter

import peft
import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import deepspeed_ext as dsx
from deepspeed_ext.config.block import parse_schedule
from deepspeed_ext.schedules import ScheduleState, bind
from deepspeed_ext.selection import Catalog, by_name, labels, resolve, whole
from tests.support import runs
from tests.support.engines import FP16, initialize, make_config, our_warnings, raises_everywhere, trainable_names
from tests.support.importance import ImportanceRules, schedule_state
from tests.support.models import Block, Net, build
from tests.support.runs import assert_identical, local_state
from tests.support.twin import Twin

LINEARS = [f"layers.{index}.linear.weight" for index in range(3)]
ONE_MATRIX = {"type": "importance", "every": 2, "fraction": 0.15}


def stack(*sizes):
    return nn.Sequential(*(nn.Linear(size, 1, bias=False) for size in sizes))


def bound(model, state=None, catalog=None, **keys):
    catalog = catalog or Catalog.of(model)
    return bind(parse_schedule({"type": "importance", "every": 1, **keys}), model, catalog, whole(catalog), state)


def draws(schedule, steps, norms):
    for step in range(steps):
        selected = schedule.at(step).selected
        yield list(by_name(selected))
        of_parts = {(tensor, part): norms[tensor.name] for tensor, part in schedule.watched(step)}
        schedule.observe(step, {tensor: norms[tensor.name] for tensor in selected} | of_parts)


@pytest.mark.parametrize(("temperature", "odds"), [(1, [1, 2, 5]), (0.5, [1, 4, 25]), (1e9, [1, 1, 1])])
def test_odds_follow_the_gradient_of_an_element(temperature, odds):
    # Only one block fits. The norms are the root mean squares 1, 2 and 5, times the root of the block's size.
    schedule = bound(stack(25, 36, 25), fraction=0.5, temperature=temperature)
    counts = Counter(name for (name,) in draws(schedule, 4000, {"0.weight": 5, "1.weight": 12, "2.weight": 25}))
    assert [counts[f"{i}.weight"] / 4000 for i in range(3)] == pytest.approx([n / sum(odds) for n in odds], abs=0.025)


@pytest.mark.parametrize("other", [0.0, 1.0])
def test_a_block_with_no_gradient_is_still_drawn(other):
    names = list(draws(bound(stack(4, 4), fraction=0.5), 2000, {"0.weight": 0.0, "1.weight": other}))
    assert ["0.weight"] in names[2:]


@settings(derandomize=True, max_examples=50, deadline=None)
@given(sizes=st.lists(st.integers(1, 40), min_size=3, max_size=9), spare=st.integers(0, 60), seed=st.integers(0, 99))
def test_a_draw_fills_the_budget_and_tries_new_blocks_first(sizes, spare, seed):
    budget = min(sizes[0] + max(sizes[1:]) + spare, sum(sizes))
    schedule = bound(stack(*sizes), fraction=budget / sum(sizes), always=["0"], seed=seed)
    size_of, seen = {f"{index}.weight": size for index, size in enumerate(sizes)}, set()
    for names in draws(schedule, len(sizes) + 3, {name: 1e3**-index for index, name in enumerate(size_of)}):
        room = budget - sum(map(size_of.get, names))
        assert "0.weight" in names and room >= 0 and all(size_of[name] > room for name in size_of.keys() - names)
        taken_by_old = sum(size_of[name] for name in names if name in seen - {"0.weight"})
        assert all(size_of[name] > room + taken_by_old for name in size_of.keys() - names - seen)
        seen.update(names)
    assert seen == size_of.keys()


def test_rows_that_blocks_share_count_once():
    schedule = bound(nn.Embedding(10, 2), fraction=0.6, blocks=["weight[:4]", "weight[2:6]", "weight[7:]"])
    phases = {labels(schedule.at(step).selected)[0] for step, _ in enumerate(draws(schedule, 40, {"weight": 1.0}))}
    assert phases == {"weight[0:6]", "weight[7:10]"}


def test_a_restored_draw_stands_as_far_as_the_budget_allows():
    def drawn(fraction):
        catalog, state = Catalog.of(model := stack(*[4] * 8)), ScheduleState()
        state.restore({"averages": {}, "drawn": ["1.weight", "3.weight"], "drawn_at": 10}, catalog.tensors)
        return set(labels(bound(model, state, catalog, every=10, fraction=fraction).at(15).selected))

    assert drawn(2 / 8) == {"1.weight", "3.weight"}
    assert drawn(1 / 8) < drawn(2 / 8) < drawn(3 / 8) and len(drawn(1 / 8)) == 1


def test_a_score_goes_with_what_a_block_holds():
    catalog, state = Catalog.of(model := nn.Embedding(10, 1)), ScheduleState()
    list(draws(bound(model, state, catalog, fraction=0.5, blocks=["weight[:4]", "weight[4:8]"]), 2, {"weight": 2.0}))
    for seed in range(8):
        other = bound(model, state, catalog, fraction=0.5, blocks=["weight[6:]", "weight[:4]"], seed=seed)
        assert other.at(2).label == "weight[6:]"


def test_a_saved_score_follows_its_tensors_to_their_present_names():
    c, d = Catalog.of(nn.ParameterDict({"c": torch.ones(2), "d": torch.ones(2)}))
    state, digest = ScheduleState(), "#0123456789abcdef"
    averages = {f"a.weight my b.weight{digest}": 1.0, "a.weight gone": 2.0}
    state.restore({"averages": averages, "drawn": ["a.weight"], "drawn_at": 4}, {"a.weight": c, "my b.weight": d})
    assert state.record() == {"averages": {f"c d{digest}": 1.0, "a.weight gone": 2.0}, "drawn": ["c"], "drawn_at": 4}


def test_the_matrices_of_an_adapter_are_one_block():
    model = peft.inject_adapter_in_model(peft.LoraConfig(r=2, target_modules=["linear"]), build())
    catalog = Catalog.of(model)
    adapters = resolve("*lora_*", catalog)
    schedule = bind(parse_schedule({"type": "importance", "fraction": 0.1}), model, catalog, adapters)
    assert [list(block.selected) for block in schedule.parts()] == [list(adapters)[i : i + 2] for i in (0, 2, 4)]


def test_a_block_that_can_never_be_drawn_is_named():
    with our_warnings() as messages:
        schedule = bound(stack(4, 4, 12), fraction=0.5)
    assert len(messages) == 1 and "so 2.weight will never train. With a fraction of 0.6," in messages[0]
    assert {tensor.name for tensor in schedule.may_train()} == {"0.weight", "1.weight"}


def test_a_matrix_that_is_larger_than_the_budget_trains_by_its_rows():
    model = nn.Sequential(nn.Linear(4, 1, bias=False), nn.Linear(4, 9, bias=False))
    with our_warnings() as messages:
        schedule = bound(model, fraction=0.4)
    assert not messages
    assert [part.label for part in schedule.parts()] == ["0.weight", *(f"1.weight[{n}:{n + 3}]" for n in (0, 3, 6))]
    trained = {schedule.at(step).label for step, _ in enumerate(draws(schedule, 3, {"0.weight": 1, "1.weight": 1}))}
    assert trained == {f"0.weight, 1.weight[{n}:{n + 3}]" for n in (0, 3, 6)}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (
            {"fraction": 0.1},
            "allows 2 of the model's 20 elements, and the smallest block has 4. With a fraction of 0.6",
        ),
        ({"fraction": 0.7, "always": ["2"]}, "of which schedule.always takes 12, and the smallest block has 4"),
        ({"fraction": 1, "always": ["*"]}, "nothing to draw"),
        ({"fraction": 3}, "schedule.fraction"),
        ({"fraction": 0}, "schedule.fraction"),
        ({"temperature": 0}, "schedule.temperature"),
        ({"temprature": 1}, "did you mean 'temperature'"),
    ],
)
def test_mistakes(keys, message):
    with pytest.raises(dsx.ConfigError, match=message):
        bound(stack(4, 4, 12), **keys)


@pytest.mark.every_stage(0, precision=FP16)
@pytest.mark.ranks(3)
@pytest.mark.parametrize("precision", [{}, FP16], ids=["fp32", "fp16"])
def test_every_step_equals_pytorch_and_skipped_ones_teach_nothing(precision):
    schedule = {**ONE_MATRIX, "fraction": 0.3, "always": ["gain"]}
    block = {"schedule": schedule, "thaw_warmup_steps": 2, "lr_scale": {"layers.1": 0.5}, "drop_rounding": "nearest"}
    twin = Twin(["*"], block=block, gradient_accumulation_steps=2, gradient_clipping=0.1, **precision)
    twin.reference.select(["gain"])
    rules = ImportanceRules()
    drawn = [rules.train(twin, 0.3, LINEARS, ["gain"]) for _ in range(3)]
    assert drawn[0] == drawn[1] and set(drawn[1] + drawn[2]) == set(LINEARS)
    twin.overflow()
    rules.check(twin)
    for _ in range(4):
        rules.train(twin, 0.3, LINEARS, ["gain"])
    everyones = [None] * dist.get_world_size()
    dist.all_gather_object(everyones, schedule_state(twin.engine))
    assert all(state == everyones[0] for state in everyones)


@pytest.mark.ranks(2)
def test_a_budget_that_is_too_small_is_refused_at_the_start():
    with raises_everywhere(dsx.ConfigError, "the smallest block has 49"):
        initialize(build(), make_config({"schedule": {"type": "importance"}}))
    twin = Twin(["*"])
    with raises_everywhere(dsx.ConfigError, "the smallest block has 49"):
        dsx.set_schedule(twin.engine, {"type": "importance"})
    twin.train()


def start(schedule=ONE_MATRIX, **options):
    block = {"schedule": schedule, "thaw_warmup_steps": 3, "lr_scale": {"layers.*.linear[:2]": 2.0}}
    return runs.start(None, make=Net, block=block, **options)


@pytest.mark.every_stage
@pytest.mark.ranks(2)
@pytest.mark.parametrize("stop", [7, 8], ids=["inside an interval", "between two"])
def test_a_resume_goes_on_bit_for_bit(stop, tmp_path):
    engine = start()
    runs.step(engine, stop)
    engine.save_checkpoint(tmp_path)
    runs.step(engine, 9)
    expected = local_state(engine)
    for resumed in (engine, start(seed=1)):
        resumed.load_checkpoint(tmp_path)
        runs.step(resumed, 9)
        assert_identical(local_state(resumed), expected)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "schedule", [ONE_MATRIX, {"type": "badam", "every": 2, "always": "auto"}], ids=["importance", "badam"]
)
def test_a_schedule_that_is_set_after_the_load_covers_what_it_did(schedule, tmp_path):
    engine = start(None)
    dsx.set_schedule(engine, schedule)
    runs.step(engine, 3)
    engine.save_checkpoint(tmp_path)
    runs.step(engine, 7)
    resumed = start(None, seed=1)
    resumed.load_checkpoint(tmp_path)
    dsx.set_schedule(resumed, schedule)
    runs.step(resumed, 7)
    assert_identical(local_state(resumed), local_state(engine))

    other = start(None)
    other.load_checkpoint(tmp_path)
    dsx.set_trainable(other, ["layers.1.linear.weight"])
    with our_warnings() as messages:
        dsx.set_schedule(other, schedule)
    assert trainable_names(other) == ["layers.1.linear.weight"] and "will never switch" in messages[0]


def add_a_layer(engine):
    engine.module.layers.append(build(Block))


def add_a_first_layer(engine):
    engine.module.layers.insert(0, build(Block))


def refresh(engine):
    engine.optimizer.refresh_trainable()


def end_the_schedule(engine):
    dsx.set_schedule(engine, None)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "calls",
    [[add_a_layer], [add_a_layer, refresh], [add_a_first_layer], [end_the_schedule]],
    ids=["a new layer", "a new layer and a refresh", "new names", "the end of no schedule"],
)
def test_what_comes_between_the_load_and_the_schedule_does_not_narrow_it(calls, tmp_path):
    schedule = {"type": "badam", "every": 1, "order": "ascending", "always": "auto"}
    engine = start(schedule)
    runs.step(engine, 2)
    engine.save_checkpoint(tmp_path)
    resumed = start(None)
    resumed.load_checkpoint(tmp_path)
    for call in calls:
        call(resumed)
    dsx.set_schedule(resumed, schedule)
    trained = set()
    for _ in resumed.module.layers:
        runs.step(resumed)
        trained |= set(trainable_names(resumed))
    assert trained == set(dict(resumed.module.named_parameters()))


@pytest.mark.ranks(2)
def test_a_change_to_the_model_straight_after_a_load_comes_before_the_draw(tmp_path):
    def grow_and_step(engine):
        add_a_layer(engine)
        runs.step(engine)
        return trainable_names(engine)

    engine, resumed = start(), start()
    runs.step(engine, 6)
    engine.save_checkpoint(tmp_path)
    resumed.load_checkpoint(tmp_path)
    assert grow_and_step(resumed) == grow_and_step(engine) == ["layers.3.linear.weight"]


def run_elsewhere(folder, stage, load):
    engine = start(zero={"stage": stage})
    if load:
        engine.load_checkpoint(folder)
    else:
        runs.step(engine, 7)
        engine.save_checkpoint(folder)
    averages, sets = dict(schedule_state(engine)["averages"]), []
    for _ in range(9):
        runs.step(engine)
        sets.append(trainable_names(engine))
    return averages, sets, runs.host_weights(engine)


def test_a_resume_at_another_size_and_stage_has_the_same_averages(launch, tmp_path):
    averages, sets, weights = launch(2, run_elsewhere, folder=tmp_path, stage=3, load=False)[0]
    saved = json.loads((tmp_path / "global_step7" / "manifest.json").read_text())["importance"]
    assert saved == {"averages": averages, "drawn": sets[0], "drawn_at": 6} and len(averages) == 3
    for size, stage in [(3, 2), (1, 0)]:
        resumed = launch(size, run_elsewhere, folder=tmp_path, stage=stage, load=True)[0]
        assert resumed[:2] == (averages, sets)
        torch.testing.assert_close(resumed[2], weights, atol=5e-6, rtol=1e-5)
