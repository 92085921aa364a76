"""A block from ``--block`` or ``DEEPSPEED_EXT_BLOCK``, and the ranks that do not get it."""

import json
import os
from datetime import timedelta
from unittest import mock

import deepspeed
import pytest
import torch
import torch.distributed as dist
import yaml

import deepspeed_ext as dsx
from deepspeed_ext import compat
from deepspeed_ext.config.given import BLOCK_VARIABLE, read_block
from deepspeed_ext.distributed import roll_call
from deepspeed_ext.model import plain_optimizers
from tests.fuzz.support import without_hanging
from tests.support.engines import initialize, make_config, optimizer_class, raises_everywhere
from tests.support.layers import layers, moved
from tests.support.ranks import Pool

BLOCK = {"trainable": ["1.bias", "3.weight[2:]"], "on_freeze": "keep"}
MOVED = {"1.bias": [0, 1, 2, 3], "3.weight": [2, 3]}


def giving(block):
    return mock.patch.dict(os.environ, {BLOCK_VARIABLE: json.dumps(block) if isinstance(block, dict) else block})


@pytest.mark.parametrize(
    "content",
    [
        BLOCK,
        {"deepspeed_ext": BLOCK, "base_model": "of axolotl's YAML"},
        {"zero_optimization": {"stage": 3, "deepspeed_ext": BLOCK}},
        {"checkpoint": {"use_node_local_storage": True}, "zero_optimization": {"deepspeed_ext": BLOCK}},
        {"num_processes": 2, "deepspeed_config": {"zero_stage": 3, "deepspeed_ext": BLOCK}},
    ],
    ids=["alone", "named", "DeepSpeed's config", "DeepSpeed's checkpoint key", "Accelerate's config"],
)
def test_a_file_holds_the_block_alone_or_in_its_place(content, tmp_path):
    for name, text in [("block.json", json.dumps(content, indent="\t")), ("block.yml", yaml.safe_dump(content))]:
        for encoding, newline in [("utf-8", "\n"), ("utf-8-sig", "\r\n")]:
            (tmp_path / name).write_text(text, encoding, newline=newline)
            assert read_block(tmp_path / name) == BLOCK


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "{} for the defaults"),
        ("- lm_head", "is an object"),
        ("on_freeze: keep\non_freeze: drop", "'on_freeze' twice"),
        ("schedule:\n\ttype: lisa", r"as YAML.*line 2.*That line is '\\ttype"),
        ("trainable: [*.bias]", "as YAML.*alias"),
        ("schedule: {type: lisa, layers: 0}", "schedule.layers"),
        ("deepspeed_config: {zero_stage: 3}", "has deepspeed_config, but no deepspeed_ext"),
        ("deepspeed_ext: {}\nschedule: {type: badam}", "schedule beside deepspeed_ext"),
        ("zero_optimization: {deepspeed_ext: {}}\ndeepspeed_ext: {}", "deepspeed_ext beside zero_optimization"),
        ("zero_optimization: {deepspeed_ext: {}}\ncheckpoint: {check_base: false}", "checkpoint beside zero_opt"),
        ("auto_refresh: !!bool maybe", "as YAML"),
        ("trainable: &a [*a]", "inside the value that it stands for"),
        ("trainable:\n#  - lm_head", "trainable has no value"),
        ("unfrozen_parameters: absent.yaml", "absent.yaml"),
    ],
)
def test_a_wrong_file_is_named_with_the_cause(text, message, tmp_path):
    (tmp_path / "block.yaml").write_text(text)
    with pytest.raises(dsx.ConfigError, match=message) as caught:
        read_block(tmp_path / "block.yaml")
    assert "block.yaml" in str(caught.value)


HUGE = {
    "aliases": lambda: f"schedule: {{type: badam, blocks: [&a [{'a,' * 30_000}], {'*a,' * 30_000}]}}",
    "an alias of a long text": lambda: f"trainable: [&a {'a' * 500_000}, {'*a,' * 30_000}]",
    "merges": lambda: "k0: &k0 {a: 1}\n" + "".join(f"k{n + 1}: &k{n + 1} {{<<: [*k{n}, *k{n}]}}\n" for n in range(40)),
    "15 MB": lambda: "trainable:\n" + "- a\n" * 3_750_000,
    "nesting": lambda: "trainable: " + "[" * 1_000_000,
}


@pytest.mark.parametrize("kind", HUGE)
def test_a_huge_file_is_refused_within_seconds(kind, tmp_path):
    (tmp_path / "block.yaml").write_text(HUGE[kind]())
    (tmp_path / "named.yaml").write_text(f"unfrozen_parameters: {tmp_path / 'block.yaml'}")
    for name in ("block.yaml", "named.yaml"):
        with without_hanging(), pytest.raises(dsx.ConfigError, match=r"(more|larger) than \d|nesting depth"):
            read_block(tmp_path / name)


def test_rows_in_yaml_are_no_number_in_base_60(tmp_path):
    (tmp_path / "block.yaml").write_text("trainable:\n  a: &rows 40:48\n  b: 10:20:2\n  c: *rows")
    assert read_block(tmp_path / "block.yaml") == {"trainable": {"a": "40:48", "b": "10:20:2", "c": "40:48"}}


@pytest.mark.parametrize("text", ["", "\n", "// to do"])
def test_an_empty_json_file_is_not_an_empty_block(text, tmp_path):
    (tmp_path / "block.json").write_text(text)
    with pytest.raises(dsx.ConfigError, match="does not hold a JSON object"):
        read_block(tmp_path / "block.json")


@pytest.mark.stages(3, 2, 0)
@pytest.mark.ranks(2, fresh=True)
def test_every_training_engine_gets_it(tmp_path):
    (path := tmp_path / f"{dist.get_rank()}.yaml").write_text(yaml.safe_dump(BLOCK))
    with giving(str(path)), mock.patch.dict(os.environ, ACCELERATE_CONFIG_DS_FIELDS="zero_stage,deepspeed_ext"):
        for config in (make_config(None), make_config(BLOCK | {"auto_refresh": True})):
            engine = initialize(layers(), config)
            assert isinstance(engine.optimizer, optimizer_class(engine)) and moved(engine) == MOVED
        with raises_everywhere(dsx.ConfigError, "gives one with a different on_freeze; keep one"):
            initialize(layers(), make_config({"trainable": BLOCK["trainable"]}))
        # A reference or a reward model has other parameters, and must not be held to the selection.
        reference = initialize(torch.nn.Linear(4, 1), make_config(None, {"stage": 3}), optimizer=None)
        assert all(param.requires_grad for param in reference.module.parameters())
    assert len(moved(initialize(layers(), make_config(None)))) == 8


@pytest.mark.ranks(1, fresh=True)
def test_further_optimizers_may_step_once_an_engine_has_the_block():
    plain_optimizers.refuse_unused_block()
    other = torch.optim.SGD(layers().parameters())
    with giving(BLOCK):
        with pytest.raises(dsx.ConfigError, match="about to train without DeepSpeed"):
            other.step()
        assert moved(initialize(layers(), make_config(None))) == MOVED
        other.step()


@pytest.mark.ranks(2, fresh=True)
def test_a_config_without_zero_gets_it():
    config = make_config(None)
    del config["zero_optimization"]
    with giving(BLOCK):
        assert moved(initialize(layers(), config)) == MOVED


@pytest.mark.weekly(stage=3, lacking=2)
@pytest.mark.weekly(stage=1, lacking=0)
@pytest.mark.stages(3, 1)
@pytest.mark.ranks(3, fresh=True)
@pytest.mark.parametrize("lacking", [0, 2])
def test_a_rank_without_the_block_stops_every_rank(lacking):
    block = "" if dist.get_rank() == lacking else BLOCK
    with giving(block), raises_everywhere(dsx.RankMismatchError, f"rank {lacking} got no block"):
        initialize(layers(), make_config(None))


@pytest.mark.ranks(2, fresh=True)
def test_a_rank_whose_file_is_missing_says_so():
    with giving("absent.yaml"), raises_everywhere(dsx.ConfigError, "DEEPSPEED_EXT_BLOCK: cannot read absent.yaml"):
        initialize(layers(), make_config(None))


def start_with_a_rank_that_lacks_the_package(zero_init):
    """The second rank's wrappers step aside, as for another DeepSpeed. It then waits in a collective of its own."""
    lacks = dist.get_rank() == 1
    with (
        giving(BLOCK),
        mock.patch.object(roll_call, "GRACE", timedelta(seconds=0.5)),
        mock.patch.object(compat, "is_supported", lambda: not lacks),
        mock.patch("deepspeed_ext.integrations.deepspeed_config.is_given", lambda: not lacks),
    ):
        config = make_config(None)
        with deepspeed.zero.Init(config_dict_or_path=config, enabled=zero_init):
            model = layers()
        initialize(model, config)


@pytest.mark.stages(3)
@pytest.mark.parametrize("zero_init", [False, True], ids=["whole", "zero.Init"])
def test_a_rank_without_the_package_is_named(zero_init):
    with Pool(2) as pool, pytest.raises(pytest.fail.Exception, match=r"on rank 0(?s:.*)rank 1 did not answer within"):
        pool.run(start_with_a_rank_that_lacks_the_package, {"zero_init": zero_init})


@pytest.mark.ranks(1, fresh=True)
def test_accelerate_may_not_train_without_deepspeed():
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True), layers()
    accelerator.prepare(torch.optim.AdamW(model.parameters()))
    with giving(BLOCK), pytest.raises(dsx.ConfigError, match="about to train without DeepSpeed"):
        accelerator.prepare(torch.optim.AdamW(model.parameters()))
