"""ESFT's expert files, and the names that experts have in a model's files."""

import json

import pytest

import deepspeed_ext as dsx
from deepspeed_ext.selection import Catalog, labels, resolve, resolve_axolotl
from tests.support.mixtures import MIXTURES

FILE = {"experts": {"1": [4, 0], "2": []}, "shared_experts": False, "non_expert_modules": False}


@pytest.fixture
def select(tmp_path):
    def run(content, family="deepseek"):
        path = tmp_path / "intent.json"
        path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        return labels(resolve_axolotl(str(path), Catalog.of(MIXTURES[family]())))

    return run


def test_a_file_selects_experts_by_the_number_of_their_layer(select):
    assert select(FILE) == [f"model.layers.1.mlp.experts.{name}[0,4]" for name in ("gate_up_proj", "down_proj")]
    assert {name.rsplit(".", 2)[0] for name in select(FILE, "listed")} == {f"layers.1.mlp.experts.{n}" for n in (0, 4)}


def test_the_flags_add_the_shared_experts_or_all_else(select):
    shared, others = (set(select(FILE | {flag: True})) - set(select(FILE)) for flag in list(FILE)[1:])
    assert len(shared) == 6 and all(".shared_experts." in name for name in shared)
    assert {"lm_head.weight", "model.layers.1.mlp.gate.weight", "model.layers.0.mlp.up_proj.weight"} <= others
    assert not any("experts" in name for name in others)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_windows_saves_it(select, encoding):
    assert select(json.dumps(FILE, indent="\t").replace("\n", "\r\n").encode(encoding)) == select(FILE)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"experts": {"0": [1]}}, "0 layers of experts with the number 0"),
        ({"experts": {"1": [6]}}, "has 6 experts, and no expert 6"),
        ({"experts": {"1": ["3"]}}, "experts.1.0"),
        ({"experts": {"1": [-1]}}, "experts.1.0"),
        (FILE | {"shared_expert": True}, "shared_expert: Extra"),
        (FILE | {"shared_experts": "false"}, "shared_experts"),
        ({"experts": {}}, "selects no parameter"),
        (b'{"experts": {"1": [1], "1": [2]}}', "'1' twice"),
        (b'{"experts": ', "cannot read"),
        ([], "its content"),
    ],
)
def test_a_mistake_in_a_file_is_named(select, content, message):
    with pytest.raises(dsx.SelectionError, match=message):
        select(content)


@pytest.mark.parametrize("resolver", [resolve, resolve_axolotl])
@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("model.layers.1.block_sparse_moe.experts.3.w1.weight", "model.layers.1.mlp.experts[3]"),
        ("model.layers.0.mlp.experts.3", "model.layers.0.mlp.experts[3]"),
        ("experts.3", "*.experts[3]"),
    ],
)
def test_a_name_from_the_models_files_gives_the_pattern_that_works(resolver, name, pattern):
    catalog = Catalog.of(MIXTURES["mixtral"]())
    with pytest.raises(dsx.SelectionError) as caught:
        resolver(["lm_head", name], catalog)
    assert repr(pattern) in str(caught.value)
    assert all(label.endswith("_proj[3]") for label in labels(resolve(pattern, catalog)))
