import pytest
from deepspeed.runtime.config import DeepSpeedConfig

import deepspeed_ext as dsx
from tests.support.engines import make_config


def parse(block):
    config = make_config()
    config["zero_optimization"]["deepspeed_ext"] = block
    return DeepSpeedConfig(config).zero_config.deepspeed_ext


def test_an_empty_block_gives_the_defaults():
    block = parse({})
    assert (block.on_freeze, block.auto_refresh, block.trainable) == ("drop", True, None)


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
