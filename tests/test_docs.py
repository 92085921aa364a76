"""The manual's examples run, and its links lead somewhere."""

import json
import re
from pathlib import Path

import deepspeed
import pytest
import safetensors.torch
import torch
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

import deepspeed_ext as dsx
from deepspeed_ext.config import ExtConfig
from deepspeed_ext.given_block import read_block
from tests.support.engines import device, initialize, make_config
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
    for snippet in snippets("docs/checkpoints.md", "python"):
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
    engine = initialize(build(FAMILIES["llama"]), make_config() | json.loads(config))
    dsx.set_trainable(engine, ["model.layers.2"])
    assert_trains(engine)
    exec(code, names := {"engine": engine})
    assert names["norms"][names["largest"][-1]] == max(dsx.gradient_norms(engine).values()) > 0


def test_kernel_snippet():
    (snippet,), names = snippets("docs/kernels.md", "python"), {}
    exec(snippet, names)
    assert names["buffer"].tolist() == json.loads(re.findall(r"# buffer is (.*)", snippet)[0])


@pytest.mark.ranks(2)
@pytest.mark.parametrize("page", ["README.md", "docs/configuration.md", "docs/schedules.md", "docs/moving.md"])
def test_config_snippets(page):
    assert snippets(page, "json")
    for snippet in snippets(page, "json"):
        if snippet.startswith("{"):
            config = make_config() | json.loads(snippet)
        else:
            config = make_config(None, json.loads(f"{{{snippet}}}"))
        assert_trains(initialize(build(FAMILIES["llama"]), config))


@pytest.mark.parametrize("page", ["launching", "frameworks/llama-factory", "frameworks/trl", "frameworks/accelerate"])
def test_block_files(page, tmp_path):
    (snippet,) = snippets(f"docs/{page}.md", "yaml")
    (tmp_path / "block.yaml").write_text(snippet)
    assert read_block(tmp_path / "block.yaml")["schedule"]["every"]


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
