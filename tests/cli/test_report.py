"""``deepspeed-ext report`` says whether what is installed is supported."""

import importlib.metadata
import json
import re

import pytest
from packaging.requirements import Requirement

from deepspeed_ext.cli import main, report


def test_its_ranges_are_those_of_the_package():
    declared = {r.name: r.specifier for r in map(Requirement, importlib.metadata.requires("deepspeed-ext"))}
    assert {r.name: r.specifier for r in map(Requirement, report.SUPPORTED)}.items() <= declared.items()


@pytest.mark.parametrize(
    ("version", "supported"),
    [("0.18.8", False), ("0.18.9", True), ("0.19.6+1a2b3c", True), ("0.20.4.dev0", True), ("0.21.0rc1", False)],
)
def test_a_release_of_deepspeed_is_judged(version, supported, monkeypatch, capsys):
    monkeypatch.setattr(report, "_version", {"deepspeed": version, "transformers": "4.57.6"}.get)
    monkeypatch.setenv("DEEPSPEED_EXT_KERNELS", "reference")
    monkeypatch.setattr("deepspeed_ext.ops.backend._backends", {})  # or the choice would hold for all later tests
    monkeypatch.setenv("COLUMNS", "200")
    assert main(["report", "--json"]) == main(["report"]) == 0
    as_json, table = capsys.readouterr().out.split("\n", 1)
    assert json.loads(as_json)["support"]["deepspeed"]["supported"] is supported
    verdict = "supported" if supported else "NOT supported: the package needs"
    assert re.search(rf"deepspeed +{re.escape(version)}, {verdict}", table)
    assert re.search(r"transformers +4\.57\.6, NOT supported: deepspeed_ext\.hf needs", table)
    assert re.search("peft +not found", table)
