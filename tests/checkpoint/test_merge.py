"""``export --merge-adapter`` equals PEFT's own merge, and an export generates as it is."""

import json
from functools import partial

import peft
import pytest
import torch
import transformers
from tokenizers import Tokenizer, models
from torch.testing import assert_close

from deepspeed_ext.checkpoint import load_state_dict_from_zero_checkpoint
from deepspeed_ext.cli import main
from tests.checkpoint.test_export import llama, logits, train
from tests.support.engines import BF16
from tests.support.transformers import FAMILIES
from tests.support.twin import TIGHT

UNTIED = partial(llama, tied=False)
CASES = {
    "plain": (llama, {"target_modules": "all-linear", "lora_alpha": 5}),
    "patterns": (llama, {"use_rslora": True, "rank_pattern": {"q_proj": 4}, "alpha_pattern": {r"1\..*v_proj": 3}}),
    "dora": (UNTIED, {"use_dora": True, "target_modules": ["up_proj", "q_proj", "embed_tokens"]}),
    "new head": (llama, {"modules_to_save": ["lm_head", "norm"]}),
    "conv1d": (
        FAMILIES["gpt2"],
        {"target_modules": ["c_attn", "c_proj"], "lora_bias": True, "bias": "all", "spare": False},
    ),
    "two active": (llama, {}),
}


def with_lora(base, second=False, spare=True, **options):
    torch.manual_seed(0)
    config = {"r": 2, "init_lora_weights": False, **options}
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base), peft.LoraConfig(**config))
    if spare:
        model.add_adapter("spare", peft.LoraConfig(**config))
    model.base_model.set_adapter(["default", "spare"] if second else "default")
    return model


def export(folder, *options):
    return main(["export", str(folder / "run"), str(folder / "out"), *map(str, options)])


def trained(launch, folder, make, options=(), **lora):
    make().save_pretrained(folder / "base")
    make_peft = partial(with_lora, folder / "base", **lora)
    expected, _ = launch(2, train, directory=folder / "run", make=make_peft, exclude=True, options=options)
    return make_peft, torch.tensor(expected)


def exported(folder):
    model, found = transformers.AutoModelForCausalLM.from_pretrained(folder / "out", output_loading_info=True)
    assert not any(found.values()) and not list(folder.glob("out/adapter*"))
    return model


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("case", CASES)
def test_it_equals_merge_and_unload(launch, tmp_path, case):
    make, options = CASES[case]
    make_peft, expected = trained(launch, tmp_path, make, second=case == "two active", **options)
    assert export(tmp_path, "--merge-adapter", "--base", tmp_path / "base") == 0
    theirs = load_state_dict_from_zero_checkpoint(make_peft(), tmp_path / "run").merge_and_unload()
    model = exported(tmp_path)
    assert_close(model.state_dict(), theirs.state_dict(), rtol=0, atol=1e-6 if case == "dora" else 0)
    assert_close(logits(model), expected, atol=1e-4, rtol=0)


def test_in_bf16_the_sum_is_rounded_once(launch, tmp_path):
    make_peft, _ = trained(launch, tmp_path, lambda: llama().bfloat16(), BF16)
    assert export(tmp_path, "--merge-adapter", "--base", tmp_path / "base") == 0
    theirs = load_state_dict_from_zero_checkpoint(make_peft(), tmp_path / "run")  # PEFT keeps adapters in fp32
    assert_close(exported(tmp_path).state_dict(), theirs.merge_and_unload().state_dict(), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_on_a_tied_head_leaves_the_embedding_alone(launch, tmp_path):
    """PEFT's merge changes both, and so gives another model than the one that was trained."""
    _, expected = trained(launch, tmp_path, llama, target_modules=["lm_head"])
    assert export(tmp_path, "--merge-adapter", "--base", tmp_path / "base") == 0
    assert_close(logits(exported(tmp_path)), expected, **TIGHT)


def reader_and_writer():
    """An encoder of linear layers, and a decoder that stores its weights transposed."""
    torch.manual_seed(0)
    sizes = {"vocab_size": 19, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    parts = transformers.BertConfig(intermediate_size=12, **sizes), transformers.GPT2Config(**sizes)
    config = transformers.EncoderDecoderConfig.from_encoder_decoder_configs(*parts)
    config.decoder_start_token_id = config.pad_token_id = 0
    lora = peft.LoraConfig(r=2, target_modules=["query", "c_proj"], init_lora_weights=False)
    return peft.get_peft_model(transformers.EncoderDecoderModel(config), lora)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_each_square_weight_is_merged_in_its_own_layout(launch, tmp_path):
    expected, _ = launch(2, train, directory=tmp_path / "run", make=reader_and_writer)
    assert export(tmp_path, "--merge-adapter") == 0
    model = transformers.EncoderDecoderModel.from_pretrained(tmp_path / "out")
    assert_close(logits(model), torch.tensor(expected), **TIGHT)


def merged_already(base):
    (model := with_lora(base)).merge_adapter()
    return model.requires_grad_()


def with_own_code(base):
    model = transformers.LlamaForCausalLM.from_pretrained(base)
    model.config.auto_map = {"AutoModelForCausalLM": "modeling_own.Own"}
    return model


def test_a_models_own_code_is_copied(launch, tmp_path):
    llama().save_pretrained(tmp_path / "base")
    for name in ("modeling_own.py", "helpers.py"):
        (tmp_path / "base" / name).touch()
    launch(2, train, directory=tmp_path / "run", make=partial(with_own_code, tmp_path / "base"))
    assert export(tmp_path) == 0
    assert sorted(path.name for path in tmp_path.glob("out/*.py")) == ["helpers.py", "modeling_own.py"]


def test_what_cannot_be_merged_is_refused(launch, tmp_path, capsys):
    trained(launch, tmp_path, llama)
    assert export(tmp_path, "--merge-adapter") == 1
    assert "--base" in capsys.readouterr().err
    trained(launch, tmp_path, llama, target_modules=[], target_parameters=["up_proj.weight"], spare=False)
    assert export(tmp_path, "--merge-adapter", "--base", tmp_path / "base") == 1
    assert "has target_parameters" in capsys.readouterr().err
    launch(2, train, directory=tmp_path / "run", make=partial(merged_already, tmp_path / "base"))
    assert export(tmp_path, "--merge-adapter") == 1
    assert "between merge_adapter and" in capsys.readouterr().err
    launch(2, train, directory=tmp_path / "run", make=llama)
    assert export(tmp_path, "--merge-adapter") == 1
    assert "no adapter to merge" in capsys.readouterr().err and not (tmp_path / "out").exists()


def save_tokenizer(folder, words, count=19):
    table = models.WordLevel({f"{words}{number}": number for number in range(count)})
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=Tokenizer(table), chat_template="{{ 1 }}")
    tokenizer.save_pretrained(folder)


def test_an_export_generates_with_the_tokenizer_of_the_run_or_else_of_the_base(launch, tmp_path, storage):
    model = llama()
    model.generation_config.max_new_tokens = 3
    model.save_pretrained(base := tmp_path / "base")
    save_tokenizer(base, "base")
    run = tmp_path / "output" / "checkpoint-1"
    launch(2, train, directory=run, make=partial(transformers.LlamaForCausalLM.from_pretrained, base))

    def generated(name):
        assert main(["export", str(run), str(storage / name)]) == 0
        tokenizer = transformers.AutoTokenizer.from_pretrained(storage / name)
        assert tokenizer.chat_template == "{{ 1 }}"
        tokens = transformers.AutoModelForCausalLM.from_pretrained(storage / name).generate(
            torch.tensor([[5]]), eos_token_id=None
        )
        assert tokens.shape == (1, 4)
        return tokenizer.convert_ids_to_tokens(5)

    assert generated("first") == "base5"
    (base / "config.json").write_text(json.dumps({"vocab_size": 17}))
    assert main(["export", str(run), str(storage / "resized")]) == 0
    assert not list(storage.glob("resized/tokenizer*"))  # it would not know the tokens that the run has added
    save_tokenizer(run.parent, "run")
    assert generated("second") == "run5" and generated("first") == "base5"  # one that is there already stays


@pytest.mark.parametrize(("rows", "is_copied"), [("[14:16]", True), ("[16:18]", False)])
def test_the_base_tokenizer_is_left_out_if_new_tokens_trained_in_spare_rows(launch, tmp_path, rows, is_copied):
    llama().save_pretrained(base := tmp_path / "base")
    save_tokenizer(base, "base", count=16)
    make = partial(transformers.LlamaForCausalLM.from_pretrained, base)
    launch(2, train, directory=tmp_path / "run", make=make, selection=[f"lm_head.weight{rows}"])
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "out")]) == 0
    assert (tmp_path / "out" / "tokenizer.json").exists() == is_copied
