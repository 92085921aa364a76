"""Schedules as pure functions, with no engine."""

import random
from collections import Counter

import pytest
import torch
import transformers as tf
from peft import LoraConfig, get_peft_model
from torch import nn

import deepspeed_ext as dsx
from deepspeed_ext.config.block import parse_schedule
from deepspeed_ext.schedules import bind
from deepspeed_ext.schedules.layers import find_layers
from deepspeed_ext.selection import Catalog, labels, resolve
from tests.support.models import Net
from tests.support.transformers import FAMILIES


def bound(settings, model=None):
    model = model or Net()
    catalog = Catalog.of(model)
    baseline = resolve([name for name, param in model.named_parameters() if param.requires_grad], catalog)
    return bind(parse_schedule(settings), model, catalog, baseline)


def draws(schedule, steps):
    return [schedule.at(step).indices for step in range(steps)]


def test_badam_in_order():
    ascending = bound({"type": "badam", "every": 2, "order": "ascending"})
    assert [block for (block,) in draws(ascending, 8)] == [0, 0, 1, 1, 2, 2, 0, 0]
    descending = bound({"type": "badam", "every": 1, "order": "descending", "always": ["head.bias"]})
    assert draws(descending, 4) == [(2,), (1,), (0,), (2,)]
    assert {name.rpartition(".")[0] for name in labels(descending.at(0).selected)} == {
        *("layers.2.norm", "layers.2.linear", "head")
    }


def test_badam_draws_a_fresh_permutation_for_each_pass():
    blocks = draws(bound({"type": "badam", "every": 1}), 300)
    passes = [tuple(blocks[start : start + 3]) for start in range(0, 300, 3)]
    assert len(set(passes)) == 6
    assert all(sorted(order) == [(0,), (1,), (2,)] for order in passes)


def test_draws_never_change():
    """A run resumed under a later release must go on with the same blocks."""
    assert draws(bound({"type": "badam", "every": 1, "seed": 7}), 9) == [
        (1,),
        (0,),
        (2,),
        (2,),
        (1,),
        (0,),
        (2,),
        (0,),
        (1,),
    ]
    assert draws(bound({"type": "lisa", "every": 1, "seed": 7, "weights": [1, 2, 3]}), 6) == [
        (0, 1),
        (1, 2),
        (0, 2),
        (1, 2),
        (1, 2),
        (1, 2),
    ]


def test_draws_depend_on_the_seed_and_touch_no_global_state():
    model = Net()
    states = random.getstate(), torch.get_rng_state()
    first, second = (bound({"type": "lisa", "every": 1, "seed": seed}, model) for seed in (0, 1))
    assert draws(first, 20) != draws(second, 20)
    assert draws(first, 20) == [first.at(step).indices for step in reversed(range(20))][::-1]
    assert random.getstate() == states[0] and torch.equal(torch.get_rng_state(), states[1])


def test_lisa_draws_by_weight_and_keeps_the_rest():
    model = Net()
    model.gain.requires_grad_(False)
    schedule = bound({"type": "lisa", "every": 1, "layers": 1, "weights": [3, 0, 1]}, model)
    counts = Counter(draws(schedule, 2000))
    assert counts.keys() == {(0,), (2,)}
    assert counts[0,] / 2000 == pytest.approx(0.75, abs=0.03)
    outside = [name for name in labels(schedule.at(0).selected) if not name.startswith("layers")]
    assert outside == ["embed.weight", "head.weight", "head.bias"]
    assert set(draws(bound({"type": "lisa", "every": 1}), 50)) == {(0, 1), (0, 2), (1, 2)}


def test_stages():
    stages = [{"step": 0, "trainable": "gain"}, {"step": 2, "trainable": ["head.bias[3:]"]}]
    schedule = bound({"type": "stages", "stages": stages})
    assert [labels(schedule.at(step).selected) for step in (0, 1, 2, 10**9)] == [["gain"]] * 2 + [
        ["head.bias[3:13]"]
    ] * 2


def numbered(path, count):
    return [f"{path}.{index}" for index in range(count)]


def llava():
    vision = tf.CLIPVisionConfig(num_hidden_layers=2)
    return tf.LlavaForConditionalGeneration(
        tf.LlavaConfig(vision_config=vision, text_config=tf.LlamaConfig(num_hidden_layers=3))
    )


@pytest.mark.parametrize(
    ("make", "endings"),
    [
        (FAMILIES["llama"], numbered("model.layers", 3)),
        (FAMILIES["moe"], numbered("model.layers", 3)),
        (FAMILIES["gpt2"], numbered("transformer.h", 3)),
        (FAMILIES["t5"], numbered("encoder.block", 2) + numbered("decoder.block", 2)),
        (FAMILIES["two towers"], numbered("text_model.encoder.layers", 2) + numbered("vision_model.encoder.layers", 2)),
        (lambda: tf.BertModel(tf.BertConfig(num_hidden_layers=2)), numbered("encoder.layer", 2)),
        (lambda: tf.ViTModel(tf.ViTConfig(num_hidden_layers=2)), numbered("", 2)),
        (
            lambda: tf.SwinModel(tf.SwinConfig(depths=[1, 2], num_heads=[3, 6])),
            ["0.blocks.0", *numbered("1.blocks", 2)],
        ),
        (llava, numbered("encoder.layers", 2) + numbered("language_model.layers", 3)),
        (lambda: nn.Sequential(nn.Linear(1, 1), nn.ReLU(), nn.Linear(1, 1)), ["0", "2"]),
        (lambda: nn.ModuleDict({"net": Net(), "projector": nn.Sequential(*Net().layers[0].children())}), list("012")),
    ],
)
def test_finds_the_layers(make, endings):
    with torch.device("meta"):
        found = find_layers(make())
    assert len(found) == len(endings) and all(map(str.endswith, found, endings)), found


def test_auto_rotates_a_peft_model_s_adapters():
    model = get_peft_model(FAMILIES["llama"](), LoraConfig(target_modules=["q_proj"], layers_to_transform=[0, 2]))
    schedule = bound({"type": "lisa", "every": 1, "layers": 1}, model)
    assert [part.label for part in schedule.parts()] == [f"base_model.model.model.layers.{i}" for i in (0, 2)]
    assert len(schedule.may_train()) == 4 and all("lora_" in tensor.name for tensor in schedule.may_train())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"type": "badam", "evry": 5}, r"schedule\.evry is not a known key \(did you mean 'every'"),
        ({"type": "badam", "every": 0}, r"schedule\.every"),
        ({"type": "badam", "layers": 2}, r"schedule\.layers is not a known key"),
        ({"type": "badam", "blocks": "layers"}, "'auto' or a list"),
        ({"type": "badam", "blocks": ["layers.0", "layers.3"]}, r"blocks\[1\]: pattern 'layers.3'"),
        ({"type": "badam", "blocks": [["head", "!head"]]}, r"blocks\[0\] selects nothing"),
        ({"type": "badam", "always": ["heads"]}, "always: pattern 'heads'"),
        ({"type": "blockwise"}, "'columns', 'experts', 'badam', 'lisa'"),
        ({"every": 3}, "type"),
        ({"type": "lisa", "layers": 4}, "only 3 blocks"),
        ({"type": "lisa", "weights": [1, 0, 0]}, "only 1 blocks"),
        ({"type": "lisa", "weights": [1, 1]}, "2 entries for 3 blocks"),
        ({"type": "lisa", "weights": [1, -1, 1]}, r"weights\.1"),
        ({"type": "stages", "stages": [{"step": 5, "trainable": "*"}]}, "start at 0"),
        ({"type": "stages", "stages": [{"step": 0, "trainable": "*"}] * 2}, "rise"),
        (
            {"type": "stages", "stages": [{"step": 0, "trainable": "*"}, {"step": 5000, "trainable": "head[13]"}]},
            r"stages\[1\].*row 13",
        ),
    ],
)
def test_mistakes_are_found_at_the_start(settings, message):
    with pytest.raises(dsx.DeepSpeedExtError, match=message):
        dsx.set_schedule(Net(), settings)


def test_auto_needs_layers_that_train():
    with pytest.raises(dsx.ConfigError, match="no repeated layers"):
        dsx.set_schedule(nn.Linear(1, 1), {"type": "badam"})
    with pytest.raises(dsx.ConfigError, match="only what requires a gradient"):
        dsx.set_schedule(Net().requires_grad_(False), {"type": "badam"})
