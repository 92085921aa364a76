"""The manual's examples run, and its links lead somewhere."""

import json
import os
import re
from pathlib import Path
from unittest import mock

import deepspeed
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import transformers
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, PreTrainedTokenizerFast

import deepspeed_ext as dsx
from deepspeed_ext.config.block import ExtConfig
from deepspeed_ext.config.given import BLOCK_VARIABLE
from tests.support import trainer
from tests.support.engines import device, initialize, make_config, optimizer_class, trainable_names, weights
from tests.support.models import build
from tests.support.runs import on_first_rank
from tests.support.transformers import FAMILIES, VOCABULARY, collate, samples

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def snippets(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def assert_trains(engine):
    assert isinstance(engine.optimizer, dsx.DynamicStage3Optimizer)
    engine.backward(engine(**collate(samples("llama", 2), device())).loss)
    engine.step()
    summary = dsx.summary(engine)
    assert 0 < summary.trainable_elements < summary.total_elements


@pytest.mark.ranks(2)
@pytest.mark.parametrize("page", ["README.md", "docs/selections.md", "docs/switching.md", "docs/schedules.md"])
def test_python_snippets(page):
    engine = initialize(build(FAMILIES["llama"]), make_config())
    names = {"engine": engine, "model": engine.module}
    for snippet in snippets(page, "python"):
        exec(snippet, names)
        assert_trains(engine)
    assert "dsx" in names


@pytest.mark.ranks(2)
def test_checkpoint_snippets(tmp_path):
    engine = initialize(build(FAMILIES["llama"]), make_config({"trainable": ["lm_head"]}))
    assert_trains(engine)
    names = {"engine": engine, "model": build(FAMILIES["llama"], seed=1), "dsx": dsx, "torch": torch}
    for snippet in snippets("docs/checkpoints.md", "python") + snippets("docs/export.md", "python"):
        exec(snippet.replace('"run"', repr(str(tmp_path))), names)
    assert names["client_state"]["epoch"] == 3
    for loaded in (names["state"], names["model"].state_dict()):
        assert_close(dict(loaded), dict(dsx.full_state_dict(engine)), atol=0, rtol=0)


@pytest.mark.ranks(2)
def test_model_snippets(tmp_path):
    add_tokens, load_projector = snippets("docs/models.md", "python")
    projector = torch.nn.Linear(3, 2, bias=False).state_dict()
    projector["weight"].fill_(0.5)
    on_first_rank(lambda: build(FAMILIES["gpt2"]).save_pretrained(tmp_path))
    on_first_rank(lambda: safetensors.torch.save_file(projector, tmp_path / "projector.safetensors"))
    words = WordLevel({str(index): index for index in range(VOCABULARY)})
    names = {
        "tokenizer": PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words)),
        "config": make_config(optimizer={"type": "AdamW", "params": {"torch_adam": True}}),
        "AutoModelForCausalLM": AutoModelForCausalLM,
        "deepspeed": deepspeed,
        "dsx": dsx,
        "safetensors": safetensors,
    }
    exec(add_tokens.replace("distilbert/distilgpt2", str(tmp_path)), names)
    assert_trains(names["engine"])
    assert dsx.summary(names["engine"]).trainable[0].rows == ((VOCABULARY, VOCABULARY + 3),)

    names["model"].projector = torch.nn.Linear(3, 2, bias=False)
    exec(load_projector.replace("stage1", str(tmp_path)), names)
    assert_close(dsx.full_state_dict(names["model"].projector), projector)
    names["engine"].destroy()


@pytest.mark.ranks(2)
def test_learning_rate_snippets():
    (config,), (code,) = (snippets("docs/learning-rates.md", language) for language in ("json", "python"))
    engine = initialize(build(FAMILIES["llama"]), json.loads(config))
    dsx.set_trainable(engine, ["model.layers.2"])
    assert_trains(engine)
    exec(code, names := {"engine": engine})
    assert names["norms"][names["largest"][-1]] == max(dsx.gradient_norms(engine).values()) > 0


CONFIGS = [
    pytest.param(language, text, id=f"{page.stem}-{language}-{number}")
    for page in PAGES
    for language in ("json", "yaml")
    for number, text in enumerate(snippets(page, language))
]


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("language", "text"), CONFIGS)
def test_every_config_runs_as_it_stands(language, text, tmp_path):
    (path := tmp_path / f"{dist.get_rank()}.{language}").write_text(text)
    model, variables = build(FAMILIES["llama"]), {}
    if language == "json" and "zero_optimization" in text:
        config = str(path)
    elif "deepspeed_ext.axolotl" in text:  # the plugin hands this list on, and the commands' tests run axolotl itself
        model.resize_token_embeddings(32_004, mean_resizing=False)
        config = make_config({"unfrozen_parameters": str(path)})
    else:
        config, variables = make_config(None), {BLOCK_VARIABLE: str(path)}
    with mock.patch.dict(os.environ, variables):
        engine = initialize(model, config, torch.optim.AdamW(model.parameters()))
    assert isinstance(engine.optimizer, optimizer_class(engine))
    before = weights(model)
    engine.backward(engine(**collate(samples("llama", 2), device())).loss)
    engine.step()
    moved = [name for name, weight in weights(model).items() if not torch.equal(weight, before[name])]
    assert moved == trainable_names(engine) != []


@pytest.mark.ranks(2)
def test_a_batch_size_is_needed_where_deepspeed_makes_the_batches():
    with pytest.raises(dsx.ConfigError, match="needs train_micro_batch_size_per_gpu"):
        initialize(build(), json.loads(snippets("README.md", "json")[0]), training_data=torch.zeros(8, 2))


@pytest.mark.ranks(2)
def test_the_readme_trains_a_new_head_through_trainer_and_the_result_loads(tmp_path):
    shape = {"vocab_size": VOCABULARY, "dim": 8, "n_heads": 2, "hidden_dim": 16, "max_position_embeddings": 128}
    base = build(lambda: transformers.DistilBertModel(transformers.DistilBertConfig(n_layers=2, **shape)))
    on_first_rank(lambda: base.save_pretrained(tmp_path / "base"))
    on_first_rank(lambda: (tmp_path / "ds.json").write_text(snippets("README.md", "json")[0]))
    data = [{**sample, "labels": sample["input_ids"][0] % 2} for sample in samples("llama", 24)]
    with trainer.clean_state():
        arguments = trainer.arguments(tmp_path, str(tmp_path / "ds.json"), 2, bf16=True, save_strategy="steps")
        model = AutoModelForSequenceClassification.from_pretrained(tmp_path / "base")
        start = weights(model)
        run = trainer.train(model, arguments, data)
        run.save_model(tmp_path / "model")
        engine, trained = run.model_wrapped, weights(model)
        settings = engine.bfloat16_enabled(), engine.gradient_accumulation_steps(), engine.gradient_clipping()
        engine.destroy()
    dist.barrier()
    assert settings == (True, 2, trainer.CLIP) and {weight.dtype for weight in trained.values()} == {torch.bfloat16}
    loaded = AutoModelForSequenceClassification.from_pretrained(tmp_path / "model").to(device())
    assert_close(dict(loaded.named_parameters()), trained, atol=0, rtol=0)
    moved = {name for name, weight in trained.items() if not torch.equal(weight, start[name].to(weight.dtype))}
    assert {"pre_classifier.weight", "classifier.weight", "classifier.bias"} < moved
    assert any(".layer." in name for name in moved) and not any("embeddings" in name for name in moved)
    assert (tmp_path / "checkpoint-2" / "latest").exists() and not list(tmp_path.glob("checkpoint-2/model*"))


def test_every_key_is_documented():
    page = (ROOT / "docs/configuration.md").read_text()
    assert [key for key in ExtConfig.model_fields if f"| `{key}" not in page] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings], anchor
