"""The manual's examples run, and its links lead somewhere."""

import json
import re
from pathlib import Path

import pytest

import deepspeed_ext as dsx
from deepspeed_ext.config import ExtConfig
from tests.support.engines import device, initialize, make_config
from tests.support.models import build
from tests.support.transformers import FAMILIES, collate, samples

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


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
@pytest.mark.parametrize("page", ["README.md", "docs/configuration.md", "docs/schedules.md"])
def test_config_snippets(page):
    (snippet,) = snippets(page, "json")
    assert_trains(initialize(build(FAMILIES["llama"]), make_config() | json.loads(snippet)))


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
