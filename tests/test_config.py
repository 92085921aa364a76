import json

import pytest
from deepspeed.runtime.config import DeepSpeedConfig

import deepspeed_ext as dsx
from tests.support.engines import initialize, make_config
from tests.support.layers import layers, train


def parse(block):
    config = make_config()
    config["zero_optimization"]["deepspeed_ext"] = block
    return DeepSpeedConfig(config).zero_config.deepspeed_ext


def test_an_empty_block_gives_the_defaults():
    block = parse({})
    assert (block.on_freeze, block.on_switch, block.auto_refresh, block.trainable) == (None, "drop", True, None)
    assert block.drop_rounding == "stochastic"


@pytest.mark.parametrize(
    "block",
    [
        {"schedule": {"type": "BAdam", "order": "Ascending", "blocks": "AUTO", "always": "Auto"}},
        {"schedule": {"type": "LISA"}, "on_freeze": "Offload", "drop_rounding": "NEAREST"},
        {"schedule": {"type": "Importance"}, "checkpoint": {"frozen_dtype": "BF16"}},
    ],
)
def test_the_case_of_a_keyword_does_not_matter(block):
    assert parse(block) == parse(json.loads(json.dumps(block).lower()))


def test_the_case_of_a_pattern_matters():
    assert parse({"schedule": {"type": "badam", "always": "Head"}}).schedule.always == "Head"


@pytest.mark.ranks(1)
def test_the_case_of_an_argument_does_not_matter():
    dsx.set_trainable(model := layers(), ["0"], on_freeze="Keep")
    train(engine := initialize(model, make_config()))
    dsx.set_trainable(engine, ["1"], on_freeze="KEEP")
    assert dsx.set_trainable(engine, ["0"], on_freeze="Drop").resumed
    assert dsx.set_trainable(engine, ["1"]).joined


@pytest.mark.parametrize("key", ["blocks", "stages"])
def test_the_limit_on_patterns_counts_the_whole_block(key):
    patterns = ["a"] * 1_000
    parts = {"blocks": [patterns] * 101, "stages": [{"step": step, "trainable": patterns} for step in range(101)]}
    with pytest.raises(dsx.ConfigError, match="at most 100,000 patterns in all"):
        parse({"schedule": {"type": "badam" if key == "blocks" else key, key: parts[key]}})


@pytest.mark.parametrize(
    ("block", "message"),
    [
        ({"on_frezee": "keep"}, r"deepspeed_ext\.on_frezee is not a known key \(did you mean 'on_freeze'"),
        ({"on_freeze": "park"}, "on_freeze: .*'drop', 'keep' or 'offload', not 'park'"),
        ({"auto_refresh": "often"}, "auto_refresh: .*boolean"),
        ({"trainable": 3}, "trainable: a selection is a list"),
        ({"trainable": ["a", None]}, "trainable: a pattern is a string"),
        ({"trainable": ["a"], "unfrozen_parameters": ["a"]}, "trainable and unfrozen_parameters"),
        ({"checkpoint": {"frozen_dtype": "int8"}}, r"checkpoint\.frozen_dtype"),
        (True, "is an object"),
        (None, "is an object"),
    ],
)
def test_mistakes_are_named(block, message):
    with pytest.raises(dsx.ConfigError, match=message):
        parse(block)


@pytest.mark.parametrize(
    ("budget", "size"),
    [("8GB", 8 * 10**9), (" 1.5 gib ", 3 * 2**29), (8e9, 8 * 10**9), ("8e9", 8 * 10**9), (0, 0), ("ALL", "all")],
)
def test_budgets_as_people_write_them(budget, size):
    assert parse({"keep_gathered": budget}).keep_gathered == size


@pytest.mark.parametrize("budget", ["8,5GB", "8G", "8GB each", "50%", "auto", "", 0.5, -1, True, None, [], "nan", 1e30])
def test_a_budget_that_could_be_misread_is_refused(budget):
    with pytest.raises(dsx.ConfigError, match="keep_gathered: it is a number of bytes, a size such as '8GB', or 'all'"):
        parse({"keep_gathered": budget})


def test_a_block_at_the_top_level_is_not_ignored():
    with pytest.raises(dsx.ConfigError, match="belongs inside zero_optimization"):
        DeepSpeedConfig(make_config(block=None, deepspeed_ext={}))


@pytest.mark.forked
def test_without_the_import_deepspeed_rejects_the_block():
    from deepspeed.runtime import config

    config.get_zero_config = config.get_zero_config.__wrapped__
    with pytest.raises(ValueError, match="deepspeed_ext"):
        DeepSpeedConfig(make_config())
