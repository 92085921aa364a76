"""An export has the files that the model's own library writes, whatever the model and the PEFT method."""

import json
from functools import partial
from importlib.util import find_spec

import huggingface_hub.constants
import peft
import pytest
import torch
import transformers as tf
from safetensors.torch import load_file
from torch.testing import assert_close

import deepspeed_ext as dsx
from deepspeed_ext.checkpoint import load_state_dict_from_zero_checkpoint
from deepspeed_ext.checkpoint.format import schema
from deepspeed_ext.checkpoint.storage.reader import Reader
from tests.checkpoint.test_export import export, llama, logits, train
from tests.hf import zoo
from tests.support.engines import device, initialize, make_config, raises_everywhere
from tests.support.runs import on_first_rank
from tests.support.twin import TIGHT


def tensors_in(folder):
    return {name: tensor for file in folder.glob("model*.safetensors") for name, tensor in load_file(file).items()}


def as_an_earlier_release_wrote_it(run):
    reader = Reader.open(run)
    reader.manifest.hugging_face.conversions = None
    (run / (run / "latest").read_text() / "manifest.json").write_bytes(schema.seal(reader.manifest))


def llava():
    tower = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision = tf.CLIPVisionConfig(image_size=4, patch_size=2, **tower)
    return tf.LlavaForConditionalGeneration(tf.LlavaConfig(vision_config=vision, text_config=llama(False).config))


@pytest.mark.parametrize(
    ("make", "selection"),
    [(partial(zoo.build, "moe"), "*.experts.down_proj[1]"), (llava, "lm_head")],
    ids=["moe", "vlm"],
)
def test_converted_keys_are_written_and_read_as_transformers_does(launch, tmp_path, make, selection):
    base, run = tmp_path / "base", tmp_path / "run"
    (model := make()).save_pretrained(base, max_shard_size=2000)
    assert tensors_in(base).keys() != model.state_dict().keys()
    load = partial(type(model).from_pretrained, base)
    launch(2, train, directory=run, make=load, selection=[selection], exclude=True)
    load_state_dict_from_zero_checkpoint(load(), run).save_pretrained(tmp_path / "expected")
    for name in ("recorded", "earlier"):
        assert export(run, tmp_path / name, "--base", base, "--max-shard-size", "2KB") == 0
        zoo.assert_same_tensors(tensors_in(tmp_path / name), tensors_in(tmp_path / "expected"))
        as_an_earlier_release_wrote_it(run)


def with_own_conversions():
    from transformers.core_model_loading import Chunk, WeightConverter, WeightRenaming

    model = llama()
    model._weight_conversions = [
        WeightRenaming("feed_forward", "mlp"),
        WeightConverter("qkv", ["q_proj", "k_proj", "v_proj"], [Chunk(dim=0)]),
    ]
    return model


def test_the_conversions_are_those_that_the_model_was_loaded_with(launch, tmp_path):
    launch(2, train, directory=tmp_path / "run", make=with_own_conversions)
    load_state_dict_from_zero_checkpoint(with_own_conversions(), tmp_path / "run").save_pretrained(
        tmp_path / "expected"
    )
    assert export(tmp_path / "run", tmp_path / "out") == 0
    zoo.assert_same_tensors(tensors_in(tmp_path / "out"), tensors_in(tmp_path / "expected"))


def moe_with_lora(base):
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    return peft.get_peft_model(tf.MixtralForCausalLM.from_pretrained(base), config)


def test_experts_under_an_adapter(launch, tmp_path):
    base, run = tmp_path / "base", tmp_path / "run"
    zoo.build("moe").save_pretrained(base)
    selection = ["*lora_*", "*.experts.down_proj", "*.gate.weight"]
    expected, _ = launch(2, train, directory=run, make=partial(moe_with_lora, base), selection=selection, exclude=True)
    assert export(run, tmp_path / "merged", "--base", base, "--merge-adapter") == export(run, tmp_path / "adapter") == 0
    assert tensors_in(tmp_path / "merged").keys() == tensors_in(base).keys()
    load = tf.MixtralForCausalLM.from_pretrained
    for model in (load(tmp_path / "merged"), peft.PeftModel.from_pretrained(load(base), tmp_path / "adapter")):
        assert_close(logits(model), torch.tensor(expected), **TIGHT)


METHODS = {
    "ia3": partial(peft.IA3Config, target_modules=["v_proj", "down_proj"], feedforward_modules=["down_proj"]),
    "vera": partial(peft.VeraConfig, r=2, target_modules=["q_proj"]),
    "tokens": partial(peft.LoraConfig, r=2, target_modules=["q_proj"], trainable_token_indices=[3, 4]),
    "prefix": partial(peft.PrefixTuningConfig, task_type="CAUSAL_LM", num_virtual_tokens=2, prefix_projection=True),
}


def with_method(base, method):
    model = peft.get_peft_model(tf.LlamaForCausalLM.from_pretrained(base), METHODS[method]())
    model.get_base_model().model.norm.requires_grad_()
    return model


@pytest.mark.parametrize("method", METHODS)
def test_other_methods_of_peft(launch, tmp_path, method):
    base, run, whole = tmp_path / "base", tmp_path / "run", tmp_path / "whole"
    llama().save_pretrained(base)
    expected, _ = launch(2, train, directory=run, make=partial(with_method, base, method), exclude=True)
    assert export(run, tmp_path / "adapter") == export(run, whole, "--base", base) == 0
    model = peft.PeftModel.from_pretrained(tf.LlamaForCausalLM.from_pretrained(base), tmp_path / "adapter")
    assert_close(logits(model), torch.tensor(expected), **TIGHT)
    assert tensors_in(whole / "base_model" if method == "prefix" else whole).keys() == tensors_in(base).keys()
    assert export(run, tmp_path / "merged", "--base", base, "--merge-adapter") == 1


def test_a_cached_base_and_the_files_of_the_tool_that_trained(launch, tmp_path, monkeypatch):
    cached, run = tmp_path / "hub" / "models--some--llama", tmp_path / "output" / "checkpoint-1"
    (model := llama()).config.save_pretrained(base := cached / "snapshots" / ("0" * 40))
    torch.save(model.state_dict(), base / "pytorch_model.bin")
    (base / "preprocessor_config.json").write_text("{}")
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text(base.name)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(cached.parent))
    make = partial(tf.LlamaForCausalLM.from_pretrained, base)
    expected, _ = launch(2, train, directory=run, make=make, selection=["model.norm"], exclude=True)
    (run.parent / "args.json").write_text(json.dumps({"template": "llama3"}))

    assert export(run, tmp_path / "out", "--base", "some/llama") == 0
    assert_close(logits(tf.LlamaForCausalLM.from_pretrained(tmp_path / "out")), torch.tensor(expected), **TIGHT)
    assert json.loads((tmp_path / "out" / "args.json").read_text()) == {"template": "llama3"}
    assert (tmp_path / "out" / "preprocessor_config.json").exists()
    assert export(run, tmp_path / "out", "--base", "some/other") == 1


@pytest.mark.ranks(2)
@pytest.mark.skipif(not find_spec("diffusers"), reason="needs diffusers")
@pytest.mark.parametrize("with_lora", [False, True])
def test_a_diffusers_model(tmp_path, with_lora):
    import diffusers

    kind, base = diffusers.UNet2DConditionModel, tmp_path / "base"
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [4]}
    sizes = {"layers_per_block": 1, "norm_num_groups": 2, "attention_head_dim": 2, "cross_attention_dim": 4}
    on_first_rank(lambda: kind(**blocks, **sizes).save_pretrained(base))
    model = kind.from_pretrained(base)
    if with_lora:
        model.add_adapter(peft.LoraConfig(r=2, lora_alpha=5, target_modules=["to_q"], init_lora_weights=False))

    def output(model):
        values = torch.linspace(-1, 1, 64, device=next(model.parameters()).device)
        return model(values.view(1, 4, 4, 4), 1, values.view(1, 16, 4)).sample

    engine = initialize(model, make_config({"trainable": ["conv_out", *["*lora_*"] * with_lora]}))
    engine.backward(output(engine).square().mean())
    engine.step()
    with raises_everywhere(dsx.CheckpointError, r"dsx\.hf\.save_pretrained"):
        (model.save_lora_adapter if with_lora else model.save_pretrained)(tmp_path / "own")
    dsx.hf.save_pretrained(engine, tmp_path / "ours")
    engine.save_checkpoint(tmp_path / "run", exclude_frozen_parameters=True)
    on_first_rank(lambda: export(tmp_path / "run", tmp_path / "out", "--base", base, "--max-shard-size", "4KB"))
    for route in ("ours", "out"):
        loaded = kind.from_pretrained(base if with_lora else tmp_path / route)
        if with_lora:
            loaded.load_lora_adapter(tmp_path / route, prefix=None, weight_name="pytorch_lora_weights.safetensors")
        with torch.no_grad():
            assert_close(output(loaded.to(device())), output(engine), **TIGHT)
