"""The examples run as a user would run them, on a tiny local model."""

import json
import os
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import Whitespace
from transformers import PreTrainedTokenizerFast

from deepspeed_ext.checkpoint import read_state_dict
from tests.support.engines import assert_same_bits
from tests.support.models import build
from tests.support.ranks import launchable_ranks
from tests.support.transformers import FAMILIES, VOCABULARY

EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.fixture(autouse=True)
def _site(tmp_path, monkeypatch):
    """The frameworks' sitecustomize spares the ranks a build of DeepSpeed's shared-memory all-reduce."""
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent / "commands" / "site"), prepend=os.pathsep)
    monkeypatch.setenv("TEST_JOB", str(tmp_path))


def save_tiny_model(folder):
    words = ["<unk>", "<s>", "</s>", "the", "a", "is", "of", "to", "in", "and"]
    words += map(str, range(VOCABULARY - len(words)))
    tokenizer = Tokenizer(WordLevel({word: index for index, word in enumerate(words)}, unk_token="<unk>"))
    tokenizer.pre_tokenizer = Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, unk_token="<unk>", eos_token="</s>").save_pretrained(folder)
    build(FAMILIES["llama"]).save_pretrained(folder)


def run_example(monkeypatch, name, *arguments):
    script = str(EXAMPLES / name)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(sys, "argv", [script, *arguments])
    # This process has already imported torch and transformers. The script starts its ranks as it always does.
    runpy.run_path(script, run_name="__main__")


@pytest.mark.skipif(launchable_ranks() < 2, reason="needs 2 GPUs")
def test_the_demo_lowers_the_loss_and_loads_its_adapter(tmp_path, monkeypatch, capfd):
    save_tiny_model(tmp_path / "base")
    options = ["--steps=4", "--every=2", "--length=16", "--fraction=0.2", f"--output={tmp_path}"]
    with pytest.raises(SystemExit, match=r"^0$"):
        run_example(monkeypatch, "demo.py", f"--model={tmp_path}/base", *options)
    output = capfd.readouterr().out
    before, after = map(float, re.search(r"Held-out loss +(\S+) before, (\S+) after", output).groups())
    assert after < before and f"{after:.3f} with {tmp_path}/adapter loaded by plain PEFT" in output
    assert re.findall(r"step (\d+): training", output) == ["0", "2"]


@pytest.mark.skipif(launchable_ranks() < 2, reason="needs 2 GPUs")
def test_new_tokens_trains_only_the_new_rows(tmp_path, monkeypatch, capfd):
    base, output = tmp_path / "base", tmp_path / "output"
    save_tiny_model(base)
    run_example(monkeypatch, "new_tokens.py", f"--model={base}", f"--output={output}", "--steps=2")

    reports = re.findall(r"step +(\d+) on (\d) rank\(s\): evaluation loss (\S+)", capfd.readouterr().out)
    assert [(int(step), int(ranks)) for step, ranks, _ in reports] == [(0, 2), (2, 2), (2, 1), (4, 1)]
    first, saved, resumed, last = (float(loss) for *_, loss in reports)
    assert first > saved == resumed > last

    before, after = load_file(base / "model.safetensors"), load_file(output / "model" / "model.safetensors")
    assert after.keys() == before.keys()
    for name, weight in before.items():
        assert_same_bits(after[name][: len(weight)], weight, name)
    tables = ["lm_head.weight", "model.embed_tokens.weight"]
    grown = {name: len(after[name]) - len(weight) for name, weight in before.items() if len(after[name]) != len(weight)}
    assert grown == dict.fromkeys(tables, 3)
    assert json.loads((output / "model" / "config.json").read_text())["vocab_size"] == VOCABULARY + 3

    halfway = read_state_dict(output / "checkpoints", tag="global_step2")
    for name in tables:
        assert torch.ne(after[name], halfway[name])[VOCABULARY:].any(dim=1).all(), name
