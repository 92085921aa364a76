import pytest

import deepspeed_ext as dsx
from deepspeed_ext.selection import labels, resolve_axolotl
from tests.selection.test_patterns import CATALOG
from tests.support.engines import initialize, make_config, trainable_names
from tests.support.models import build


def select(source):
    return labels(resolve_axolotl(source, CATALOG))


@pytest.mark.parametrize(
    ("patterns", "expected"),
    [
        (["layers.1"], ["layers.1.mlp.weight", "layers.10.mlp.weight", "layers.11.mlp.weight"]),
        (["layers.1."], ["layers.1.mlp.weight"]),
        ("^lm_head.bias$", ["lm_head.bias"]),
        (["lm_head.*"], ["embed.weight", "lm_head.bias"]),
        (["layers.[2-3].mlp"], ["layers.2.mlp.weight", "layers.3.mlp.weight"]),
        (["layers.[2-3]"], ["layers.2.mlp.weight", "layers.3.mlp.weight"]),
        ([".+11.+"], ["layers.11.mlp.weight"]),
        (["^embed.weight$[32:]"], ["embed.weight[32:50]"]),
        (["embed.weight[:5]", "embed.weight[3:8]", "embed.weight[20]"], ["embed.weight[0:8,20]"]),
        (["embed", "embed.weight[:5]", "embed.weight[:]"], ["embed.weight[0:5]"]),
        (["embed.weight[]"], ["embed.weight"]),
        (["lm_head[48:]"], ["embed.weight[48:50]", "lm_head.bias[48:50]"]),
    ],
)
def test_selects_what_axolotl_would(patterns, expected):
    assert select(patterns) == expected


@pytest.mark.parametrize(
    ("patterns", "message"),
    [
        (["embed.weight[-3:]"], "character class"),
        (["embed.weight[-1]"], "character class"),
        (["embed.weight[1:9:2]"], "character class"),
        (["embed.weight[..., :2]"], "character class"),
        (["embed.weight[32:]$"], "character class"),
        (["embed.weight[5:5]"], "picks none"),
        (["embed.weight[:51]"], "outside"),
        (["embed.weight[50]"], "outside"),
        (["layers.(1"], "not a valid regular expression"),
        (["mlp", "embed_weight", ".*mlp"], "selects no parameter.*'mlp'"),
        ([], "selects no parameter"),
    ],
)
def test_refuses(patterns, message):
    with pytest.raises(dsx.SelectionError, match=message):
        select(patterns)


def test_a_lone_string_in_a_file_is_a_list_of_one(tmp_path):
    (tmp_path / "snr.yaml").write_text("unfrozen_parameters: layers.3.mlp")
    assert select(str(tmp_path / "snr.yaml")) == ["layers.3.mlp.weight"]


def test_a_pattern_that_matches_nothing_only_warns():
    with pytest.warns(dsx.DeepSpeedExtWarning, match="'layers.40'"):
        assert select(["layers.40", "scale"]) == ["scale"]


SPECTRUM = """\
unfrozen_parameters:
- ^lm_head.bias$
- ^embed.weight$[40:]
# mlp layers, ranked by signal ÷ noise
- layers.3.mlp  # the best
"""


@pytest.mark.parametrize(
    "content",
    [
        SPECTRUM.encode(),
        SPECTRUM.encode("utf-8-sig"),
        SPECTRUM.encode("utf-16"),
        SPECTRUM.replace("\n", "\r\n").encode(),
        f"---\nbase_model: a/b\ndtype: !!python/name:torch.half\nwandb_project:\n{SPECTRUM}lr: 2e-5".encode(),
        b"unfrozen_parameters: ['^lm_head.bias$', '^embed.weight$[40:]', layers.3.mlp]",
    ],
    ids=["plain", "BOM", "UTF-16", "CRLF", "whole config", "flow list"],
)
def test_files_as_people_save_them(content, tmp_path):
    (tmp_path / "snr.yaml").write_bytes(content)
    assert select(str(tmp_path / "snr.yaml")) == ["embed.weight[40:50]", "layers.3.mlp.weight", "lm_head.bias"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot read.*No such file"),
        ("", "no list under"),
        ("unfrozen_parameters:\n# - scale\n", "no list under"),
        ("- scale", "no list under"),
        ("# signal ÷ noise\nunfrozen_parameters: scale", "not text in UTF-8.*save it as UTF-8"),
        ("unfrozen_parameters:\n\t- scale", "cannot read"),
        ("unfrozen_parameters:\n- scale: 1", "a pattern is a string"),
        ("unfrozen_parameters:\n  scale: 1", "no list under"),
        ("unfrozen_parameters:\n- scale\nunfrozen_parameters:\n- embed", "twice"),
    ],
)
def test_bad_files(content, message, tmp_path):
    if content is not None:
        (tmp_path / "snr.yml").write_text(content, encoding="cp1252")
    with pytest.raises(dsx.SelectionError, match=message):
        select(str(tmp_path / "snr.yml"))


@pytest.mark.ranks(2)
def test_ranges_are_right_on_a_sharded_model():
    import deepspeed

    config = make_config({"unfrozen_parameters": ["^embed.weight$[:9]", "head.weight[10:]"]})
    with deepspeed.zero.Init(config_dict_or_path=config):
        model = build()
    engine = initialize(model, config)
    assert trainable_names(engine) == ["embed.weight", "head.weight"]
    assert [tensor.rows for tensor in dsx.summary(engine).trainable] == [((0, 9),), ((10, 13),)]
