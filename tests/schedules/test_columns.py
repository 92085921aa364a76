"""The ``columns`` schedule, as a pure function and in an engine."""

import pytest
import torch
import transformers as tf

import deepspeed_ext as dsx
from deepspeed_ext.selection import by_name, elements, labels
from tests.schedules.test_schedules import bound
from tests.support.engines import raises_everywhere
from tests.support.models import Net
from tests.support.transformers import FAMILIES
from tests.support.twin import Twin

SIZES = {"vocab_size": 31, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8}


def columns(fraction=0.3, model=None, **keys):
    return bound({"type": "columns", "fraction": fraction, **keys}, model)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_matrix_of_the_layers_gets_the_same_share_within_the_budget(family):
    model = FAMILIES[family]()
    schedule = columns(0.4, model)
    drawn = schedule.parts()[0].selected
    in_layers = {name for name, param in model.named_parameters() if param.dim() > 1 and any(map(str.isdigit, name))}
    assert by_name(drawn).keys() == {name for name in in_layers if "relative_attention_bias" not in name}
    spent, budget = elements(schedule.at(0).selected), 0.4 * model.num_parameters()
    share = (budget - elements(schedule.always)) // 1 / sum(tensor.numel for tensor in drawn)
    assert spent <= budget and all(len(part.indices) == int(share * part.length) for part in drawn.values())


def gpt_oss():
    return tf.GptOssForCausalLM(tf.GptOssConfig(**SIZES, **HEADS, num_local_experts=2, num_experts_per_tok=1))


def llama4():
    return tf.Llama4ForCausalLM(tf.Llama4TextConfig(**SIZES, **HEADS, num_local_experts=2, intermediate_size_mlp=8))


@pytest.mark.parametrize(
    ("make", "name", "dim"),
    [
        (FAMILIES["llama"], "down_proj.weight", 1),
        (FAMILIES["gpt2"], "c_fc.weight", 0),
        (FAMILIES["moe"], "experts.gate_up_proj", 2),
        (FAMILIES["moe"], "experts.down_proj", 2),
        (gpt_oss, "experts.down_proj", 1),
        (llama4, "experts.gate_up_proj", 1),
    ],
)
def test_the_input_features_are_drawn(make, name, dim):
    selected = by_name(columns(0.2, make()).at(0).selected)
    assert {part.dim for key, part in selected.items() if key.endswith(name)} == {dim}
    assert not any("bias" in key or "norm" in key for key in selected)


def test_the_draw_depends_on_the_seed_alone_and_is_the_same_in_every_release():
    def drawn(**keys):
        torch.seed()
        return labels(columns(0.15, always=[], **keys).at(10**6).selected)

    assert drawn() == [f"layers.{n}.linear.weight[:, {own}]" for n, own in enumerate(["5:7", "2,4", "0:2"])]
    assert drawn(seed=-1) == drawn(seed=-1) != drawn(seed=1)


def test_with_every_it_goes_through_all_columns_before_it_repeats_one():
    schedule = columns(0.15, every=5, always=[])
    parts = [by_name(schedule.at(step).selected)["layers.0.linear.weight"] for step in range(0, 20, 5)]
    assert schedule.at(4).selected == schedule.at(0).selected and schedule.typical_steps() == 20
    assert [len(part.indices) for part in parts] == [2] * 4
    assert len((parts[0] | parts[1] | parts[2]).indices) == 6 and (parts[0] | parts[1] | parts[2] | parts[3]).is_whole


def test_a_fraction_that_is_too_small_names_one_that_works():
    with pytest.raises(dsx.ConfigError, match="too few to give each matrix a column") as caught:
        columns(0.01, always=["head.bias"])
    needed = float(str(caught.value).partition("at least ")[2].partition(",")[0])
    assert [len(part.indices) for part in columns(needed, always=["head.bias"]).parts()[0].selected.values()] == [1] * 3
    with pytest.raises(dsx.ConfigError):
        columns(needed - 1e-5, always=["head.bias"])


def test_blocks_and_always_narrow_the_draw():
    blocks, always = ["layers.0.linear.weight[:, :4]", "layers.1", "head"], ["layers.1.linear", "head.weight[:, 0]"]
    drawn = by_name(columns(1.0, blocks=blocks, always=always).parts()[0].selected)
    assert {name: str(part) for name, part in drawn.items()} == {
        "layers.0.linear.weight": "[:, 0:4]",
        "head.weight": "[:, 1:7]",
    }
    with pytest.raises(dsx.SelectionError, match="by its input features"):
        columns(always=["layers.0.linear.weight[2]"])
    with pytest.raises(dsx.ConfigError, match="no matrix"):
        columns(blocks=["embed", "layers.0.norm"])


@pytest.mark.every_stage(0, 2, world_size=3)
@pytest.mark.ranks(1, 3)
def test_it_equals_pytorch_while_the_columns_move_on():
    settings = {"type": "columns", "fraction": 0.2, "every": 2, "always": ["gain", "embed.weight[-2:]"]}
    twin, expected = Twin(["*"], block={"schedule": settings}, keep="all"), bound(settings, Net())
    for step in range(7):
        twin.reference.select(labels(expected.at(step).selected))
        twin.train()
    trainable = {tensor.name: tensor for tensor in dsx.summary(twin.engine).trainable}
    assert (trainable["layers.0.linear.weight"].dim, trainable["embed.weight"].dim) == (1, 0)
    assert "[:, " in repr(dsx.summary(twin.engine))


@pytest.mark.ranks(2)
def test_a_rate_for_rows_of_a_matrix_is_refused_at_the_start():
    block = {"schedule": {"type": "columns", "fraction": 0.3}, "lr_scale": {"layers.0.linear.weight[1]": 2.0}}
    with raises_everywhere(dsx.SelectionError, "lr_scale has divided this one"):
        Twin(["*"], block=block)
