"""``export --as-adapter`` gives the trained model's logits in plain PEFT."""

import json
import warnings
from functools import partial

import peft
import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file
from torch import nn
from torch.testing import assert_close

import deepspeed_ext as dsx
from deepspeed_ext.checkpoint import read_state_dict
from deepspeed_ext.cli import main
from tests.checkpoint.test_export import TOKENS, logits, t5
from tests.support.engines import BF16, device, initialize, make_config
from tests.support.models import build
from tests.support.runs import edit
from tests.support.transformers import FAMILIES

COLUMNS = {"schedule": {"type": "columns", "fraction": 0.1}}
SIZES = {"vocab_size": 40, "num_hidden_layers": 2, "num_attention_heads": 4}


def llama(tied=True):
    widths = {"hidden_size": 32, "intermediate_size": 88, "num_key_value_heads": 2}
    return tf.LlamaForCausalLM(tf.LlamaConfig(**SIZES, **widths, tie_word_embeddings=tied))


def gpt2():
    dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    return tf.GPT2LMHeadModel(
        tf.GPT2Config(**SIZES, n_embd=32, n_positions=8, bos_token_id=1, eos_token_id=2, **dropout)
    )


def load_base(folder, tokens=None, dtype=torch.float32):
    model = getattr(tf, tf.AutoConfig.from_pretrained(folder).architectures[0]).from_pretrained(folder, dtype=dtype)
    if tokens:
        model.resize_token_embeddings(tokens, mean_resizing=False)
    return model


def train(folder, block, exclude=False, tokens=None, lora=None, top=(), change=None):
    model = load_base(folder / "base", tokens)
    if change:
        change(model)
    model = peft.get_peft_model(model, peft.LoraConfig(**lora)) if lora else model
    engine = initialize(model, make_config(block, **dict(top)))
    for _ in range(2):
        engine.backward(engine(input_ids=TOKENS.to(device()), labels=TOKENS.to(device())).loss)
        engine.step()
    engine.save_checkpoint(folder / "run", exclude_frozen_parameters=exclude)
    return logits(engine).float().tolist()


def export(folder, *options):
    return main(["export", str(folder / "run"), str(folder / "out"), "--as-adapter", *map(str, options)])


def exported(launch, folder, make, block, **options):
    """Returns the adapter's config and tensors, once it has given the trained logits without a warning."""
    build(make).save_pretrained(folder / "base")
    expected = torch.tensor(launch(2, train, folder=folder, block=block, **options)[0])
    assert export(folder, "--base", folder / "base") == 0
    base = load_base(folder / "base", options.get("tokens"))
    assert (logits(base) - expected).abs().max() > 1e-3
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        loaded = peft.PeftModel.from_pretrained(base, folder / "out")
    assert_close(logits(loaded), expected, atol=1e-5, rtol=1e-5)
    return json.loads((folder / "out/adapter_config.json").read_text()), load_file(
        folder / "out/adapter_model.safetensors"
    )


@pytest.mark.parametrize(
    ("make", "always", "exclude"),
    [(llama, {"model.embed_tokens": [3, 4, 30]}, True), (llama, [], False), (gpt2, [], True)],
    ids=["llama with rows of its tied embedding", "llama", "gpt2"],
)
def test_columns_become_an_ordinary_lora(launch, tmp_path, capsys, make, always, exclude):
    block = {"schedule": {**COLUMNS["schedule"], "always": always}}
    config, tensors = exported(launch, tmp_path, make, block, exclude=exclude)
    trained, base = read_state_dict(tmp_path / "run", base=tmp_path / "base"), load_base(tmp_path / "base")
    changed = sum(4 * int((trained[name] != param).sum()) for name, param in base.named_parameters())
    size = sum(tensor.nbytes for tensor in tensors.values())
    assert changed <= size <= 3 * changed
    assert f"the adapter takes {size / 1000:.1f} kB" in (said := capsys.readouterr().out) and "smaller" not in said
    assert sum("lora_" not in key for key in tensors) == bool(always) and not config["modules_to_save"]
    assert config["r"] == config["lora_alpha"] and config["rank_pattern"] == config["alpha_pattern"]
    if not always:  # transformers loads it with no word about PEFT
        assert_close(logits(tf.AutoModelForCausalLM.from_pretrained(tmp_path / "out")), logits(_with(base, trained)))


def _with(model, state):
    model.load_state_dict(state)
    return model


def falcon():
    return tf.FalconForCausalLM(tf.FalconConfig(**SIZES, hidden_size=32))


def edit_an_old_token(model):
    model.model.embed_tokens.weight.data[5] += 1


OTHER_RUNS = {
    "a subclass of Linear": (falcon, COLUMNS, {}),
    "a token edited before the start": (llama, COLUMNS, {"tokens": 43, "exclude": True, "change": edit_an_old_token}),
    "that edit in a whole checkpoint": (llama, COLUMNS, {"change": edit_an_old_token}),
    "rows, norms and a whole layer": (llama, {"trainable": ["*.0.*_proj.weight[1,5]", "*norm", "*.1.mlp.up_proj"]}, {}),
    "a bias beside columns": (gpt2, {"trainable": ["*.c_fc.weight[:3]", "*.c_fc.bias", "*.c_attn.weight[:, 2]"]}, {}),
    "norms alone": (llama, {"trainable": ["*norm"]}, {"exclude": True}),
    "columns of a tied embedding": (llama, {"trainable": ["lm_head[:, :2]"]}, {"exclude": True}),
    "new tokens": (partial(llama, tied=False), COLUMNS, {"tokens": 43, "exclude": True}),
    "narrowed frozen weights": (llama, {**COLUMNS, "checkpoint": {"frozen_dtype": "bf16"}}, {}),
    "fused experts": (FAMILIES["moe"], {"schedule": {"type": "columns", "fraction": 0.3}}, {"exclude": True}),
    "encoder and decoder": (t5, {"trainable": ["*.wi.weight[:, 1]", "shared[4:6]"]}, {}),
    "a LoRA of its own": (llama, {"trainable": ["*.lora_*", "*.up_proj[:, 1]"]}, {"lora": {"r": 2}, "exclude": True}),
}


@pytest.mark.parametrize("run", OTHER_RUNS)
def test_any_other_run(launch, tmp_path, run):
    make, block, options = OTHER_RUNS[run]
    config, _ = exported(launch, tmp_path, make, block, **options)
    if run == "new tokens":
        assert config["trainable_token_indices"] == {"model.embed_tokens": [40, 41, 42], "lm_head": [40, 41, 42]}
        assert main(["verify", str(tmp_path / "run"), "--base", str(tmp_path / "base")]) == 0
        assert sum(file.stat().st_size for file in tmp_path.glob("run/*/ranks/*/other*")) < 4 * 40 * 32


def test_a_full_fine_tune_says_that_a_full_export_is_smaller(launch, tmp_path, capsys):
    exported(launch, tmp_path, llama, {})
    assert "a full export, without --as-adapter, would be smaller" in capsys.readouterr().out


@pytest.mark.parametrize("exclude", [False, True])
def test_a_wrong_base_is_an_error_and_bf16_finds_its_own(launch, tmp_path, capsys, exclude):
    build(llama).save_pretrained(tmp_path / "base")
    launch(2, train, folder=tmp_path, block=COLUMNS, exclude=exclude, top=BF16)
    frozen_column = build(llama)
    frozen_column.model.layers[1].mlp.down_proj.weight.data[0] += 1
    frozen_tensor = build(llama)
    frozen_tensor.model.norm.weight.data[0] += 1
    deeper = build(llama)
    deeper.model.layers.append(build(llama, seed=1).model.layers[0])
    deeper.config.num_hidden_layers += 1
    for wrong in (build(llama, seed=1), frozen_column, frozen_tensor, deeper, build(gpt2)):
        wrong.save_pretrained(tmp_path / "wrong")
        assert export(tmp_path, "--base", tmp_path / "wrong") == 1
        assert "another base model" in capsys.readouterr().err and not (tmp_path / "out").exists()
    assert export(tmp_path) == 0
    merged = peft.PeftModel.from_pretrained(
        load_base(tmp_path / "base", dtype=torch.bfloat16).float(), tmp_path / "out"
    )
    trained = read_state_dict(tmp_path / "run", base=tmp_path / "base")
    for name, weight in merged.merge_and_unload().named_parameters():
        assert_close(weight, trained[name].float(), atol=2**-8 * 0.03, rtol=0)  # two steps change it by less than 0.03


def resume_in_bf16_and_edit(folder):
    engine = initialize(load_base(folder / "base"), make_config({"trainable": ["*.up_proj[:, 1]"]}, **BF16))
    engine.load_checkpoint(folder / "run")
    edit(engine, "model.layers.0.mlp.up_proj.weight", lambda weight: weight[:, 3].add_(1))
    dsx.set_trainable(engine, ["*.up_proj[:, 1,3]"])
    engine.save_checkpoint(folder / "run", "later")


def test_the_right_base_is_accepted_after_another_dtype_and_an_edit(launch, tmp_path):
    build(llama).save_pretrained(tmp_path / "base")
    launch(2, train, folder=tmp_path, block={"trainable": ["*.up_proj[:, 1]"]})
    launch(2, resume_in_bf16_and_edit, folder=tmp_path)
    assert export(tmp_path) == 0
    assert json.loads((tmp_path / "out/adapter_config.json").read_text())["r"] == 2


class Attending(nn.Module):
    """Its attention reads the weight of ``out_proj`` without calling it, so a LoRA there would do nothing."""

    def __init__(self):
        super().__init__()
        self.attention, self.linear, self.norm = nn.MultiheadAttention(8, 2), nn.Linear(8, 8), nn.BatchNorm1d(8)

    def forward(self, inputs):
        return self.norm(self.linear(self.attention(inputs, inputs, inputs)[0]))


def train_attending(folder):
    engine = initialize(
        build(Attending), make_config({"trainable": ["*.out_proj.weight[:, 1]", "linear.weight[:, 2]"]}, {"stage": 2})
    )
    engine.backward(engine(torch.eye(8, device=device())).pow(3).sum())
    engine.step()
    engine.save_checkpoint(folder / "run")


def test_a_model_that_is_not_from_transformers(launch, tmp_path):
    launch(1, train_attending, folder=tmp_path)
    save_file(build(Attending).state_dict(), tmp_path / "base.safetensors")
    assert export(tmp_path, "--base", tmp_path / "base.safetensors") == 0
    loaded = peft.PeftModel.from_pretrained(build(Attending), tmp_path / "out").eval()
    trained = dsx.checkpoint.load_state_dict_from_zero_checkpoint(build(Attending), tmp_path / "run").eval()
    assert_close(loaded(torch.eye(8)), trained(torch.eye(8)))
    assert loaded.peft_config["default"].target_modules == {"linear"}
