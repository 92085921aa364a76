"""Any block, and any file given to ``plan``, is understood or refused with a message."""

import copy
import json
import re
from pathlib import Path
from types import MappingProxyType

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from deepspeed_ext import ConfigError, DeepSpeedExtError
from deepspeed_ext.cli import main
from deepspeed_ext.compat import keeps_parameters_in_fp32
from deepspeed_ext.config.block import BLOCK_PATH, parse_block
from deepspeed_ext.forecast.memory import Forecast
from deepspeed_ext.selection import labels, resolve
from tests.fuzz.support import (
    MAX_MESSAGE,
    either,
    fuzz,
    json_values,
    mutate,
    nested,
    outcome,
    places,
    spliced,
    without_hanging,
)
from tests.selection.test_patterns import CATALOG, language_model

pytestmark = pytest.mark.filterwarnings("ignore::deepspeed_ext.DeepSpeedExtWarning")

needs_fp32_parameters = pytest.mark.skipif(not keeps_parameters_in_fp32(), reason="DeepSpeed is too old")

MODEL = language_model()
BLOCKS = [
    {"trainable": ["layers.1", "embed[-4:]"], "on_freeze": "keep", "auto_refresh": False, "drop_rounding": "nearest"},
    {"trainable": {"embed": [1, 2], "scale": None}, "checkpoint": {"frozen_dtype": "bf16", "check_base": True}},
    {"unfrozen_parameters": ["^embed.weight$[:9]"], "optimizer_class": "a.B"},
    {"schedule": {"type": "badam", "every": 2, "order": "random", "blocks": "auto", "always": ["scale"], "seed": 1}},
    {"schedule": {"type": "lisa", "layers": 1, "weights": [1, 2], "blocks": ["embed", ["layers.0"]], "always": "auto"}},
    {"schedule": {"type": "stages", "stages": [{"step": 0, "trainable": "*"}, {"step": 3, "trainable": ["embed"]}]}},
]
VALUES = json_values(["auto", "*", "embed", "lisa", "badam", "stages", "type", "every", "trainable", "schedule", "2"])


def config_of(block):
    return {"bf16": {"enabled": "auto"}, "zero_optimization": {"stage": 3, "deepspeed_ext": block}}


def use(block):
    try:
        parse_block(block)
    except ConfigError as error:
        assert BLOCK_PATH in str(error)
        raise
    return Forecast(MODEL, config_of(block), 2, "bf16").peak(4)


@fuzz(200, accepts=0.1)
@given(st.sampled_from(BLOCKS), st.integers(1, 2), st.data())
def test_any_block(block, changes, data):
    block = copy.deepcopy(block)
    for _ in range(changes):
        mutate(block, data.draw, VALUES)
    cost = outcome(DeepSpeedExtError, use, block)
    assert cost is None or cost.optimizer > 0
    return cost is not None


@pytest.mark.parametrize(
    "odd",
    [10**5_000, nested(5_000), np.arange(3), np.array("embed"), "x" * 5_000, dict.fromkeys(map(str, range(500)))],
    ids=["huge", "deep", "array", "scalar array", "long", "many keys"],
)
def test_odd_objects_in_every_place(odd):
    outcome(DeepSpeedExtError, use, odd)
    for block in copy.deepcopy(BLOCKS):
        for node, key in list(places(block)):
            node[key], before = odd, node[key]
            outcome(DeepSpeedExtError, use, block)
            node[key] = before
        assert use(block).optimizer > 0


@pytest.mark.parametrize(
    ("block", "message"),
    [
        ({"unfrozen_parameters": {"embed": [1]}}, "unfrozen_parameters: .*not a mapping"),
        ({"schedule": {"type": "badam", "every": True}}, "every: .*not True"),
        ({"schedule": {"type": "lisa", "layers": True}}, "layers: .*not True"),
        ({"schedule": {"type": "lisa", "always": False}}, "always: .*not bool"),
        ({"schedule": {"type": "stages", "stages": [{"step": 0}]}}, r"stages\.0\.trainable is missing"),
    ],
)
def test_what_would_be_misread_is_refused(block, message):
    with pytest.raises(ConfigError, match=message):
        parse_block(block)


def test_any_mapping_keeps_its_rows():
    block = parse_block({"trainable": MappingProxyType({"embed": [3]})})
    assert labels(resolve(block.trainable, CATALOG)) == ["embed.weight[3]"]


def test_a_schedule_can_be_bound_twice_though_it_was_given_iterators():
    schedule = parse_block({"schedule": {"type": "badam", "always": iter(["scale"]), "blocks": [iter(["a"])]}}).schedule
    assert (schedule.always, schedule.blocks) == (["scale"], [["a"]])


@pytest.fixture
def plan(tmp_path, capsys, monkeypatch):
    """Gives a function that runs ``plan`` on a file's content, and returns the plan or the error message."""
    # Importing transformers would take longer than all of these tests.
    monkeypatch.setattr("deepspeed_ext.forecast.report.build_on_meta", lambda name: MODEL)

    def run(content, *options):
        (tmp_path / "ds.json").write_bytes(content)
        with without_hanging():
            status = main(["plan", "m", "--config", str(tmp_path / "ds.json"), "--world-size", "2", "--json", *options])
        printed = capsys.readouterr()
        assert len(printed.err) < MAX_MESSAGE
        return printed.err if status else json.loads(printed.out)

    return run


def test_any_file(plan):
    clean = (Path(__file__).parents[2] / "examples/configs/lisa.json").read_bytes()
    pieces = [b"'''", b"/*", b"//", b"#", b"e999", b"9" * 12, b"\\u", b"\xff\xfe", b"\n", b"{", b"}", b"[", b",", b'"']

    digits = [match.start() for match in re.finditer(rb"[0-9]", clean)]
    other_numbers = st.tuples(st.sampled_from(digits), st.integers(0, 20)).map(
        lambda change: b"%s%d%s" % (clean[: change[0]], change[1], clean[change[0] + 1 :])
    )

    @fuzz(120, accepts=0.1)
    @given(either(spliced(clean, pieces), other_numbers))
    @example(b'{"a": 1e999}')
    @example(b"{a: '''")
    @example(b"[" * 5_000)
    @example(clean.replace(b'"every": 3', b'"every": 1e300'))
    def check(content):
        result = plan(content)
        assert result.startswith("deepspeed-ext: error: ") if isinstance(result, str) else result["timeline"]
        return not isinstance(result, str)

    check()


def test_any_settings_around_the_block(plan):
    @fuzz(50, accepts=0.15)
    @given(st.data())
    def check(data):
        config = config_of({"trainable": "embed"}) | {
            "optimizer": {"type": "SGD", "params": {"momentum": 0.9}},
            "data_types": {"grad_accum_dtype": "fp32", "keep_in_fp32_modules": ["scale"]},
        }
        config["zero_optimization"] |= {"offload_optimizer": {"device": "cpu"}, "sub_group_size": 100}
        mutate(config, data.draw, VALUES | st.just("("))
        result = plan(json.dumps(config).encode())
        assert isinstance(result, str) or min(result["peak_bytes"].values()) >= 0
        return not isinstance(result, str)

    check()


def with_zero(**keys):
    return {"zero_optimization": config_of({})["zero_optimization"] | keys}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (with_zero(stage=4), "stage"),
        (with_zero(stage="auto"), "stage; give a number"),
        (with_zero(sub_group_size=-1_000), "sub_group_size"),
        ({"bf16": {"enabled": "perhaps"}}, "enabled"),
        ({"fp16": {"enabled": True}}, "simultaneously"),
        ({"optimizer": "AdamW"}, "OPTIMIZER"),
        ({"optimizer": {"type": 5}}, "optimizer_name"),
        ({"optimizer": {"type": "x" * 5_000}}, "optimizer.type .* has no known size"),
        ({"data_types": {"grad_accum_dtype": "fp31"}}, "fp31"),
        ({"gradient_accumulation_steps": 10**400}, "number of micro-batches"),
        ({"train_batch_size": 3, "train_micro_batch_size_per_gpu": 1}, "train_batch_size is not equal"),
        *(
            pytest.param({"data_types": {"keep_in_fp32_modules": names}}, message, marks=needs_fp32_parameters)
            for names, message in [("scale", "keep_in_fp32"), ([None], "keep_in_fp32"), (["("], "patterns")]
        ),
    ],
)
def test_plan_names_a_wrong_setting(settings, message, plan):
    assert re.search(message, plan(json.dumps(config_of({}) | settings).encode()))


def test_plan_reads_a_number_or_boolean_in_quotes_as_deepspeed_does(plan):
    planned = plan(json.dumps(with_zero(stage="2") | {"bf16": {"enabled": "false"}}).encode())
    assert (planned["stage"], planned["dtype"]) == (2, "fp32")


def test_a_file_in_utf_16_is_refused_as_deepspeed_would_refuse_it(plan):
    assert "save it as UTF-8" in plan(json.dumps(config_of({})).encode("utf-16"))


def test_plan_refuses_sizes_that_would_exhaust_memory(plan):
    assert "larger than 2 MiB" in plan(b" " * (2 << 20) + b"{}")
    assert "--world-size is between" in plan(json.dumps(config_of({})).encode(), "--world-size", str(10**12))
