"""What a fresh base model would not have survives an exclusion, a resume and an export."""

import json
from functools import partial

import peft
import peft.functional
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.testing import assert_close

import deepspeed_ext as dsx
from deepspeed_ext.checkpoint import load_state_dict_from_zero_checkpoint, read_state_dict
from deepspeed_ext.cli import main
from deepspeed_ext.model.provenance import made_by_libraries
from tests.checkpoint.engine.test_exclusion import kept
from tests.support.engines import BF16, device, initialize, make_config, raises_everywhere, train_step
from tests.support.models import Net, build
from tests.support.runs import edit
from tests.support.transformers import FAMILIES, collate, samples
from tests.support.versions import NEEDS_ADAPTERS_IN_TRANSFORMERS, needs_deepspeed

pytestmark = pytest.mark.every_stage

LLAMA = FAMILIES["llama"]
TOKENS = torch.tensor([[3, 4, 5]])


def with_lora(model, **options):
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"], **options))


def step(engine):
    engine.backward(engine(**collate(samples("llama", 2), device())).loss)
    engine.step()


@pytest.mark.ranks(1)
def test_an_earlier_stage_is_not_the_next_one_s_base(tmp_path):
    model = build()
    dsx.load_full_state_dict(model.layers[0].norm, build(seed=1).layers[0].norm.state_dict())
    first = initialize(model, make_config({"trainable": ["head.bias"]}))
    train_step(first)
    first.destroy()
    expected = ["gain", "layers.0.norm.weight", "layers.0.norm.bias", "head.bias"]
    assert kept(initialize(model, make_config({"trainable": ["gain"]})), tmp_path / "second") == expected

    loaded = load_state_dict_from_zero_checkpoint(build(), tmp_path / "second")
    third = initialize(loaded, make_config({"trainable": ["gain"]}))
    assert kept(third, tmp_path / "third") == expected
    dsx.set_trainable(third, ["embed"])
    train_step(third)
    with raises_everywhere(dsx.CheckpointError, "embed.weight, which this run has since trained"):
        third.load_checkpoint(tmp_path / "third")


@pytest.mark.ranks(1)
@pytest.mark.parametrize("recipe", ["new head", "new tokens", "new tokens, from a subfolder"])
def test_what_was_filled_at_random_resumes_under_another_seed(recipe, tmp_path):
    def make():
        if recipe == "new head":
            model = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "base")
            return with_lora(model, task_type="SEQ_CLS")
        folder, subfolder = (tmp_path, "base") if "subfolder" in recipe else (tmp_path / "base", "")
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, subfolder=subfolder)
        model.resize_token_embeddings(40, mean_resizing=False)
        return with_lora(model)

    build(LLAMA).save_pretrained(tmp_path / "base")
    saved, resumed = (initialize(build(make, seed), make_config()) for seed in (0, 1))
    assert not any("mlp" in name for name in kept(saved, tmp_path / "run"))
    resumed.load_checkpoint(tmp_path / "run")
    assert_close(dsx.full_state_dict(resumed), dsx.full_state_dict(saved), atol=0, rtol=0)


@pytest.mark.ranks(2)
def test_a_resume_activates_the_adapter_that_was_training(tmp_path):
    def make():
        model = with_lora(LLAMA())
        model.add_adapter("second", peft.LoraConfig(r=2, target_modules=["v_proj"]))
        return model

    saved, resumed = (initialize(build(make), make_config()) for _ in range(2))
    saved.module.set_adapter("second")
    step(saved)
    saved.save_checkpoint(tmp_path, exclude_frozen_parameters=True)
    resumed.load_checkpoint(tmp_path)
    for engine in (saved, resumed):
        step(engine)
    assert_close(dsx.full_state_dict(resumed), dsx.full_state_dict(saved), atol=0, rtol=0)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("place", ["wrapped", "injected", "wrapped inside"])
def test_a_resume_activates_the_adapter_of_a_plain_torch_model(place, tmp_path):
    def make():
        model, config = Net(), partial(peft.LoraConfig, r=2, target_modules=["linear"], init_lora_weights=False)
        if place == "injected":
            for name in ("second", "default"):
                peft.inject_adapter_in_model(config(), model, name)
            peft.functional.set_adapter(model, "default")
            return model
        wrapper = peft.get_peft_model(model if place == "wrapped" else model.layers[1], config())
        wrapper.add_adapter("second", config())
        if place == "wrapped":
            return wrapper
        model.layers[1] = wrapper
        return model

    saved, resumed = (initialize(build(make), make_config()) for _ in range(2))
    if place == "injected":
        peft.functional.set_adapter(saved.module, "second")
    else:
        (saved.module if place == "wrapped" else saved.module.layers[1]).set_adapter("second")
    train_step(saved)
    saved.save_checkpoint(tmp_path)
    resumed.load_checkpoint(tmp_path)
    for engine in (saved, resumed):
        train_step(engine)
    assert_close(dsx.full_state_dict(resumed), dsx.full_state_dict(saved), atol=0, rtol=0)


@pytest.mark.every_stage(0)
@pytest.mark.ranks(2)
def test_an_edit_under_an_earlier_engine_is_not_the_next_one_s_base(tmp_path):
    first = initialize(model := build(), make_config({"trainable": ["gain"]}))
    edit(first, "head.bias", lambda bias: bias[-1].add_(1))
    first.destroy()
    assert kept(initialize(model, make_config()), tmp_path) == ["gain", "head.bias"]


@pytest.mark.ranks(1)
@NEEDS_ADAPTERS_IN_TRANSFORMERS
def test_export_of_an_adapter_that_rewrote_its_base(tmp_path):
    build(LLAMA).save_pretrained(tmp_path / "base")
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    engine = initialize(with_lora(base, init_lora_weights="pissa"), make_config())
    step(engine)
    engine.save_checkpoint(tmp_path / "run", exclude_frozen_parameters=True)
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "out"), "--base", str(tmp_path / "base")]) == 0
    with torch.no_grad():
        expected = engine(TOKENS.to(device())).logits.cpu()
        assert_close(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")(TOKENS).logits, expected)
    assert json.loads((tmp_path / "out" / "adapter_config.json").read_text())["base_model_name_or_path"] is None


@pytest.mark.ranks(1)
@needs_deepspeed("0.19.2", "initialize casts every buffer")
def test_fp32_buffers_are_neither_narrowed_nor_dropped_in_silence(tmp_path):
    model, bias = build(LLAMA), torch.tensor([5.001, 5.002])
    model.register_buffer("router_bias", bias.clone())
    initialize(with_lora(model), make_config(**BF16)).save_checkpoint(tmp_path / "run", exclude_frozen_parameters=True)
    assert_close(read_state_dict(tmp_path / "run", dtype=torch.bfloat16)["base_model.model.router_bias"], bias)
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "out")]) == 0
    assert_close(load_file(tmp_path / "out" / "adapter_model.safetensors")["base_model.model.router_bias"], bias)


def test_a_model_without_input_embeddings_whose_config_is_gone(tmp_path):
    with torch.device("meta"):
        model = transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(num_hidden_layers=1))
    model.config.name_or_path = str(tmp_path / "gone")
    assert made_by_libraries(model) <= {"lm_head.weight", "lm_head.bias"}
