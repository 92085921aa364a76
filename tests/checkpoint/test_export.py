"""An export loads with a plain ``from_pretrained``, to the logits of the model that was trained."""

import json
import re
import weakref
from functools import partial

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.testing import assert_close

import deepspeed_ext as dsx
from deepspeed_ext.checkpoint import load_state_dict_from_zero_checkpoint, read_state_dict
from deepspeed_ext.checkpoint.export.weights import Weights
from deepspeed_ext.checkpoint.storage.reader import Reader
from deepspeed_ext.cli import main
from tests.support.engines import BF16, adamw, device, initialize, make_config
from tests.support.runs import assert_identical
from tests.support.twin import TIGHT
from tests.support.versions import NEEDS_ADAPTERS_IN_TRANSFORMERS

TOKENS = torch.arange(12).view(2, 6) + 3


def llama(tied=True):
    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 2, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=19, tie_word_embeddings=tied, **sizes))


def llama_tied_by_hand():
    model = llama(tied=False)
    model.lm_head.weight = model.model.embed_tokens.weight
    return model


def t5():
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 12, "num_layers": 1, "num_heads": 2, "dropout_rate": 0.0}
    return transformers.T5ForConditionalGeneration(
        transformers.T5Config(vocab_size=19, decoder_start_token_id=0, **sizes)
    )


def lora(**options):
    return peft.LoraConfig(r=2, target_modules=["q", "v"], init_lora_weights=False, **options)


def t5_with_lora(base):
    model = peft.get_peft_model(
        transformers.T5ForConditionalGeneration.from_pretrained(base), lora(modules_to_save=["wo"])
    )
    model.add_adapter("spare", lora())
    model.set_adapter("default")
    return model


def logits(model):
    with torch.no_grad():
        tokens = TOKENS.to(next(model.parameters()).device)
        model.eval()
        return model(input_ids=tokens, labels=tokens).logits.cpu()


def train(directory, make, selection=None, exclude=False, options=()):
    torch.manual_seed(1)
    model = make()
    engine = initialize(model, make_config({"trainable": selection}, **dict(options)), adamw)
    engine.backward(engine(input_ids=TOKENS.to(device()), labels=TOKENS.to(device())).loss)
    engine.step()
    engine.save_checkpoint(directory, exclude_frozen_parameters=exclude)
    return logits(engine).float().tolist()


def export(*arguments):
    return main(["export", *map(str, arguments)])


def load_exported(path, kind=transformers.AutoModelForCausalLM):
    model, report = kind.from_pretrained(path, output_loading_info=True)
    assert not any(report.values()), report
    return model


ROWS_AND_A_LAYER = ["model.layers.1", "lm_head.weight[3,15:]"]


@pytest.mark.parametrize("make", [llama, llama_tied_by_hand])
def test_export_in_shards_with_ties(launch, tmp_path, make, monkeypatch):
    expected, _ = launch(2, train, directory=tmp_path / "run", make=make, selection=ROWS_AND_A_LAYER)
    assert export(tmp_path / "run", tmp_path / "out") == 0
    assert ("lm_head.weight" in load_file(tmp_path / "out" / "model.safetensors")) == (make is llama_tied_by_hand)
    assert len({path.stat().st_mode for path in (tmp_path / "out").iterdir()}) == 1

    alive, peaks, read = [], [], Weights.tensor

    def watching(*arguments):
        tensor = read(*arguments)
        alive.append(weakref.ref(tensor))
        peaks.append(sum(ref().nbytes for ref in alive if ref() is not None))
        return tensor

    monkeypatch.setattr(Weights, "tensor", watching)
    assert export(tmp_path / "run", tmp_path / "out", "--max-shard-size", "1KB") == 0
    assert max(peaks) <= 1000 and not (tmp_path / "out" / "model.safetensors").exists()
    assert len(list((tmp_path / "out").glob("model-*.safetensors"))) > 4
    assert_close(logits(load_exported(tmp_path / "out")), torch.tensor(expected), **TIGHT)


def test_export_takes_masters_and_the_excluded_weights_of_the_base(launch, tmp_path, capsys):
    for name in ("base", "other"):
        llama().save_pretrained(tmp_path / name)
    make = partial(transformers.LlamaForCausalLM.from_pretrained, tmp_path / "base")
    launch(2, train, directory=tmp_path / "run", make=make, selection=ROWS_AND_A_LAYER, exclude=True, options=BF16)
    run, out = tmp_path / "run", tmp_path / "out"
    assert export(run, out, "--base", tmp_path / "base") == 0
    for arguments, message in [
        ((out,), "leaves out .*model.layers.0.*give the base model's folder with --base"),
        ((out, "--base", tmp_path / "other"), "another base model"),
        ((out, "--base", tmp_path / "nowhere"), "is not a safetensors file"),
        ((out, "--max-shard-size", "large"), "a shard size is"),
        ((tmp_path / "base", "--base", tmp_path / "base"), "would overwrite the base model"),
    ]:
        assert export(run, *arguments) == 1
        assert re.search(message, capsys.readouterr().err)
    assert load_exported(out).dtype == torch.bfloat16  # no failure has harmed it

    assert export(run, out, "--base", tmp_path / "base", "--dtype", "fp32") == 0
    base, trained = make().state_dict(), read_state_dict(run, dtype="fp32")
    expected = {name: trained.get(name, tensor.bfloat16().float()) for name, tensor in base.items()}
    assert_identical(dict(load_exported(out).state_dict()), expected)
    weight = trained["model.layers.1.mlp.up_proj.weight"]
    assert not torch.equal(weight, weight.bfloat16().float())


@NEEDS_ADAPTERS_IN_TRANSFORMERS
def test_t5_with_lora(launch, tmp_path):
    base, run = tmp_path / "base", tmp_path / "run"
    t5().save_pretrained(base)
    expected, _ = launch(2, train, directory=run, make=partial(t5_with_lora, base), exclude=True)
    expected = torch.tensor(expected)
    stored = [parameter.name for parameter in Reader.open(run).manifest.parameters if not parameter.omitted]
    not_the_base = {"default", "spare", "original_module"}  # the last may have been filled at random
    assert stored == [name for name, _ in t5_with_lora(base).named_parameters() if not_the_base & set(name.split("."))]

    model = t5_with_lora(base)
    assert not torch.allclose(logits(model), expected, atol=1e-2)
    assert load_state_dict_from_zero_checkpoint(model, run) is model
    assert_close(logits(model), expected, **TIGHT)

    assert export(run, tmp_path / "adapter") == 0
    assert export(run, tmp_path / "whole", "--base", base) == 0
    assert json.loads((tmp_path / "adapter" / "adapter_config.json").read_text())["base_model_name_or_path"] == str(
        base
    )
    plain = transformers.T5ForConditionalGeneration.from_pretrained
    assert_close(logits(peft.PeftModel.from_pretrained(plain(base), tmp_path / "adapter")), expected, **TIGHT)
    model.set_adapter("spare")
    spare = peft.PeftModel.from_pretrained(plain(base), tmp_path / "adapter" / "spare")
    assert_close(logits(spare), logits(model), **TIGHT)
    base.rename(tmp_path / "moved")
    assert_close(logits(plain(tmp_path / "whole")), expected, **TIGHT)
    with pytest.raises(dsx.CheckpointError, match=r"the checkpoint lacks shared\.weight"):
        load_state_dict_from_zero_checkpoint(t5(), run)


def llama_with_odd_config():
    model = llama()
    model.config.callback = print
    return model


def test_a_config_that_is_not_json_costs_only_the_exported_config(launch, tmp_path):
    launch(2, train, directory=tmp_path / "run", make=llama_with_odd_config)
    assert export(tmp_path / "run", tmp_path / "out") == 0
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["model.safetensors"]
    llama().load_state_dict(load_file(tmp_path / "out" / "model.safetensors"))
