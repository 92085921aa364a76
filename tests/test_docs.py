"""The manual's examples run, and its links lead somewhere."""

import contextlib
import json
import os
import re
import runpy
import shlex
import sys
from pathlib import Path
from unittest import mock

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import transformers
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import Whitespace
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

import deepspeed_ext as dsx
from deepspeed_ext import cli
from deepspeed_ext.config.block import ExtConfig
from deepspeed_ext.config.given import BLOCK_VARIABLE
from tests.support import trainer
from tests.support.engines import device, initialize, make_config, optimizer_class, trainable_names, weights
from tests.support.models import build
from tests.support.runs import on_first_rank
from tests.support.transformers import FAMILIES, VOCABULARY, collate, samples

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
GUIDES = sorted(ROOT.glob("docs/guides/*.md"))
MODEL = "HuggingFaceTB/SmolLM2-135M"
NAMED_FILE = re.compile(r"^Save .* as `(.+)`:\n\n```\w+\n((?s:.*?))```", re.MULTILINE)


def snippets(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.fixture
def follow(tmp_path, monkeypatch, launch):
    """``follow(guide)`` saves the guide's files and runs its commands. It returns a report from each training run."""
    monkeypatch.chdir(tmp_path)
    save_stand_in(MODEL)  # transformers prefers a folder to the hub's model of that name, so nothing is downloaded

    def follow(guide):
        page = ROOT / f"docs/guides/{guide}.md"
        files = dict(NAMED_FILE.findall(page.read_text()))
        for name, content in files.items():
            Path(name).write_text(content)
        fragments = [code for code in snippets(page, "python") if code not in files.values()]
        reports = []
        for line in "".join(snippets(page, "sh")).splitlines():
            match shlex.split(line, comments=True):
                case ["torchrun", "--nproc-per-node", ranks, *argv]:
                    # Ranks that are up already save the many seconds that torchrun's would spend on imports.
                    reports.append(launch(int(ranks), run_script, folder=tmp_path, argv=argv, fragments=fragments)[0])
                case ["deepspeed-ext", *argv]:
                    assert cli.main(argv) == 0, line
                case ["python", script]:
                    reports.append(runpy.run_path(script, run_name="__main__"))
                case _:
                    pytest.fail(f"cannot run {line}")
        return reports

    return follow


def save_stand_in(folder):
    """A tiny model with the names, the depth and the tied head of the one in the guides."""
    words = ["<unk>", "Your", "text", "goes", "here", "."]
    tokenizer = Tokenizer(WordLevel({word: index for index, word in enumerate(words)}, unk_token="<unk>"))
    tokenizer.pre_tokenizer = Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, unk_token="<unk>").save_pretrained(folder)
    shape = {"hidden_size": 12, "intermediate_size": 12, "num_attention_heads": 2, "num_hidden_layers": 30}
    config = transformers.LlamaConfig(vocab_size=len(words), tie_word_embeddings=True, **shape)
    build(lambda: transformers.LlamaForCausalLM(config)).save_pretrained(folder)


def run_script(folder, argv, fragments):
    """Runs a guide's script on this rank, and then the guide's other snippets, each followed by a step."""
    with contextlib.ExitStack() as stack:
        stack.callback(os.chdir, os.getcwd())
        os.chdir(folder)
        stack.enter_context(trainer.clean_state())
        stack.enter_context(mock.patch.object(sys, "argv", argv))
        stack.enter_context(mock.patch.object(dist, "destroy_process_group"))  # the next test needs the group
        names = runpy.run_path(argv[0], run_name="__main__")
        engine = names["trainer"].model_wrapped if "trainer" in names else names["engine"]
        stack.callback(engine.destroy)
        summaries = [dsx.summary(engine)]
        for fragment in fragments:
            exec(fragment, names)
            engine.backward(engine(input_ids=names["tokens"], labels=names["tokens"]).loss)
            engine.step()
            summaries.append(dsx.summary(engine))
        return summaries


def part_of(name):
    """The layer, or the module beside the layers, that has this parameter."""
    return re.match(r"model\.(layers\.\d+|\w+)", name)[1]


def steps_by_part(summary):
    return {part_of(tensor.name): tensor.steps for tensor in summary.trainable}


def changed_parts(state):
    base = AutoModelForCausalLM.from_pretrained(MODEL).named_parameters()
    changed = (name for name, weight in base if not torch.equal(state[name], weight))
    return {part_of(name) for name in changed}


def test_the_columns_guide(follow):
    (summary,), names = follow("columns")
    assert {tensor.dim for tensor in summary.trainable} == {1} and len(summary.trainable) == 30 * 7
    trained = dsx.checkpoint.read_state_dict("run", base=MODEL)
    assert_close(dict(names["model"].merge_and_unload().state_dict()), trained)
    assert len(changed_parts(trained)) == 30


def test_the_blockwise_guide(follow):
    ((summary,),) = follow("blockwise")
    assert steps_by_part(summary) == {"layers.27": (2,)}
    assert changed_parts(dsx.checkpoint.read_state_dict("run")) == {"layers.27", "layers.28", "layers.29"}


def test_the_new_tokens_guide(follow):
    ((rows_alone, with_layer),) = follow("new-tokens")
    assert [tensor.rows for tensor in rows_alone.trainable] == [((6, 8),)]
    assert steps_by_part(with_layer) == {"embed_tokens": (5,), "layers.29": (1,)}
    result = AutoModelForCausalLM.from_pretrained("model").state_dict()
    assert len(result["lm_head.weight"]) == len(AutoTokenizer.from_pretrained("model")) == 8
    assert not changed_parts(result | {"model.embed_tokens.weight": result["model.embed_tokens.weight"][:6]})


def test_the_unfreezing_guide(follow):
    ((staged, selected, flagged),) = follow("unfreezing")
    assert steps_by_part(staged) == {"norm": (6,), "layers.29": (4,), "layers.28": (2,)}
    attention = "model.layers.27.self_attn.q_proj.weight"
    assert [attention in (tensor.name for tensor in each.trainable) for each in (selected, flagged)] == [False, True]


def test_the_resuming_guide(follow, capsys):
    (first,), (second,) = follow("resuming")
    assert "starting at step 2" in capsys.readouterr().out
    (one,), (other,) = steps_by_part(first), steps_by_part(second)
    assert steps_by_part(second) == {other: (2,)}
    assert changed_parts(dsx.checkpoint.read_state_dict("run", "global_step2")) == {one}
    assert changed_parts(dsx.checkpoint.read_state_dict("run", "global_step6")) == {one, other} != {one}


def test_the_sharing_guide(follow):
    _, names = follow("sharing")
    assert len(changed_parts(names["merged"].state_dict())) == 30
    assert_close(names["adapted"].merge_and_unload().state_dict(), names["merged"].state_dict())


def test_the_frameworks_guide(follow):
    ((summary,),) = follow("frameworks")
    assert len(steps_by_part(summary)) == 4  # two layers, the embedding and the norm
    changed = changed_parts(AutoModelForCausalLM.from_pretrained("model").state_dict())
    assert steps_by_part(summary).keys() < changed and len(changed) <= 6


def test_every_guide_is_followed():
    assert [page.name for page in GUIDES if f"test_the_{page.stem.replace('-', '_')}_guide" not in globals()] == []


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
    names = {"engine": engine, "model": engine.module, "dsx": dsx}
    assert snippets(page, "python")
    for snippet in snippets(page, "python"):
        exec(snippet, names)
        assert_trains(engine)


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
    (load_projector,) = snippets("docs/models.md", "python")
    projector = {"weight": torch.full((2, 3), 0.5)}
    on_first_rank(lambda: safetensors.torch.save_file(projector, tmp_path / "projector.safetensors"))
    model = build(FAMILIES["llama"])
    model.projector = torch.nn.Linear(3, 2, bias=False)
    initialize(model, make_config())
    exec(load_projector.replace("stage1", str(tmp_path)), {"model": model, "dsx": dsx, "safetensors": safetensors})
    assert_close(dsx.full_state_dict(model.projector), projector)


@pytest.mark.ranks(2)
def test_learning_rate_snippets():
    (config,), (code,) = (snippets("docs/learning-rates.md", language) for language in ("json", "python"))
    engine = initialize(build(FAMILIES["llama"]), json.loads(config))
    dsx.set_trainable(engine, ["model.layers.2"])
    assert_trains(engine)
    exec(code, names := {"engine": engine, "dsx": dsx})
    assert names["norms"][names["largest"][-1]] == max(dsx.gradient_norms(engine).values()) > 0


CONFIGS = [
    pytest.param(language, text, id=f"{page.stem}-{language}-{number}")
    for page in PAGES
    if page not in GUIDES  # their scripts run their configs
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


def test_the_index_leads_to_every_page():
    index, frameworks = ((ROOT / "docs" / name).read_text() for name in ("README.md", "guides/frameworks.md"))
    paths = (str(page.relative_to(ROOT / "docs")) for page in ROOT.glob("docs/**/*.md") if page.name != "README.md")
    assert [path for path in paths if f"({path})" not in index and f"(../{path})" not in frameworks] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings], anchor
