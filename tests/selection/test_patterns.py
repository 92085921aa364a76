import numpy as np
import pytest
import torch
from torch import nn

import deepspeed_ext as dsx
from deepspeed_ext.selection import Catalog, labels, resolve


def language_model():
    model = nn.Module()
    model.embed = nn.Embedding(50, 4)
    model.layers = nn.ModuleList(nn.ModuleDict({"mlp": nn.Linear(4, 4, bias=False)}) for _ in range(12))
    model.lm_head = nn.Linear(4, 50)
    model.lm_head.weight = model.embed.weight
    model.scale = nn.Parameter(torch.ones(()))
    model.codes = nn.Parameter(torch.ones(3, dtype=torch.int8), requires_grad=False)
    return model


CATALOG = Catalog.of(language_model())


def select(selection):
    return labels(resolve(selection, CATALOG))


@pytest.mark.parametrize(
    ("selection", "expected"),
    [
        (["layers.1"], ["layers.1.mlp.weight"]),
        ("layers.1", ["layers.1.mlp.weight"]),
        (["layers.1*"], ["layers.1.mlp.weight", "layers.10.mlp.weight", "layers.11.mlp.weight"]),
        (["layers.*.mlp", "!layers.*1", "!layers.*0", "!*s.2*", "!layers"], []),
        (["*", "!layers"], ["scale", "embed.weight", "lm_head.bias"]),
        (["*_he*"], ["embed.weight", "lm_head.bias"]),
        (
            ["layers.*[-1]", "!layers.*0", "!layers.*1", *(f"!layers.{i}" for i in range(3, 10))],
            ["layers.2.mlp.weight[3]"],
        ),
        (["lm_head.weight[-1]"], ["embed.weight[49]"]),
        (["lm_head[40:]"], ["embed.weight[40:50]", "lm_head.bias[40:50]"]),
        (["embed.weight[3, 17,40:48]"], ["embed.weight[3,17,40:48]"]),
        (["embed.weight[:4,2:6,9]", "lm_head.bias[:4,2:6]"], ["embed.weight[0:6,9]", "lm_head.bias[0:6]"]),
        ({"embed": [slice(2), slice(4, 6)]}, ["embed.weight[0:2,4:6]"]),
        (["embed.weight[-10:-4:3]"], ["embed.weight[40,43]"]),
        (["embed.weight[2::-1]"], ["embed.weight[0:3]"]),
        (["embed.weight[:25]", "lm_head.weight[25:]"], ["embed.weight"]),
        (["embed", "!lm_head.weight[:32]"], ["embed.weight[32:50]"]),
        (["!embed", "embed[:]"], ["embed.weight"]),
        ({"embed": slice(-2, None), "scale": None}, ["scale", "embed.weight[48:50]"]),
        ({"embed": range(1, 6, 2)}, ["embed.weight[1,3,5]"]),
        ({"embed": range(-1, -6, -2)}, ["embed.weight[45,47,49]"]),
        ({"embed": range(-2, 2)}, ["embed.weight[0:2,48:50]"]),
        ({"embed": [5, -1, 5], "!lm_head": 5}, ["embed.weight[49]"]),
        ({"embed": torch.tensor([7, 2])}, ["embed.weight[2,7]"]),
        ({"embed": np.array([7, 2])}, ["embed.weight[2,7]"]),
        ({"embed": torch.arange(50) >= 45}, ["embed.weight[45:50]"]),
        ({"embed": "45:"}, ["embed.weight[45:50]"]),
    ],
)
def test_selects(selection, expected):
    assert select(selection) == expected


@pytest.mark.parametrize(
    ("selection", "message"),
    [
        (["layers.12"], "matches no parameter; did you mean 'layers."),
        (["mlp"], "did you mean 'layers.0.mlp'"),
        (["embed", "!lm_hed"], "'!lm_hed'.*did you mean 'lm_head'"),
        ([""], "names nothing"),
        (["codes"], "cannot train"),
        (["scale[0]"], "scalar"),
        (["embed[50]"], "row 50 lies outside its 50 rows"),
        (["embed[-51:]"], "bound -51 lies outside"),
        (["embed[:51]"], "bound 51 lies outside"),
        (["embed[50:]"], "picks none"),
        (["embed[::0]"], "step cannot be 0"),
        (["embed[]"], "neither a row number nor a slice"),
        (["embed[1.5]"], "neither a row number nor a slice"),
        (["layers[3].mlp"], "'layers.3.mlp'"),
        (["layers[-2:]"], "not members of a list. Write 'layers.3'"),
        ({"*yers": [3]}, "not members of a list"),
        ({"embed[1]": [2]}, "given twice"),
        ({"embed": []}, "picks none"),
        ({"embed": False}, "mask needs one entry for each of the 50 rows"),
        ({"embed": torch.ones(49, dtype=torch.bool)}, "this one has 49"),
        ({"embed": torch.ones(2)}, "not 1.0"),
        ({"embed": torch.ones(2, 2, dtype=torch.long)}, "one-dimensional"),
        ({"embed": range(10**15)}, "lies outside"),
        ([nn.Linear(1, 1)], "not Linear"),
        (None, "not NoneType"),
        (["a" * 1001], "longer than 1,000"),
        (["embed"] * 100_001, "at most 100,000"),
    ],
)
def test_refuses(selection, message):
    with pytest.raises(dsx.SelectionError, match=message):
        select(selection)


def test_names_without_the_parts_that_wrappers_add():
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(language_model(), LoraConfig(target_modules=["layers.1.mlp"], r=2))
    inner = "base_model.model.layers.1.mlp."
    for wrapped, prefix in [(model, inner), (torch.compile(model), f"_orig_mod.{inner}")]:
        catalog = Catalog.of(wrapped)
        assert labels(resolve(["layers.1.mlp.weight"], catalog)) == [f"{prefix}base_layer.weight"]
        adapters = resolve(["layers.1.*lora_*"], catalog)
        assert labels(adapters) == [f"{prefix}lora_A.default.weight", f"{prefix}lora_B.default.weight"]
        assert [name for name, tensor in catalog.tensors.items() if not tensor.peft_base] == labels(adapters)


def test_packed_quantized_weights_are_passed_over():
    model = nn.Linear(4, 4)
    model.weight.quant_state = object()  # as bitsandbytes marks them
    assert labels(resolve("*", Catalog.of(model))) == ["bias"]


@pytest.mark.parametrize(
    ("selection", "expected"),
    [
        ("embed.weight[:, :2]", "[:, 0:2]"),
        ("embed.weight[:,3,0]", "[:, 0,3]"),
        ("embed.weight[..., -1]", "[:, 3]"),
        ("embed.weight[:, :]", ""),
        (["embed.weight", "!embed.weight[:, :2]"], "[:, 2:4]"),
        (["embed.weight[3]", "embed.weight", "!embed.weight[:, 0]"], "[:, 1:4]"),
        ({"embed.weight": ":, :2"}, "[:, 0:2]"),
        ({"embed.weight": np.s_[:, :2]}, "[:, 0:2]"),
        ({"embed.weight": np.s_[:, [0, 2]]}, "[:, 0,2]"),
        ({"embed.weight": np.s_[:, np.arange(4) > 2]}, "[:, 3]"),
        ({"embed.weight": np.s_[..., torch.tensor([1])]}, "[:, 1]"),
        ({"embed.weight": np.s_[2:4, :]}, "[2:4]"),
        ({"embed.weight": np.s_[7, ...]}, "[7]"),
    ],
    ids=str,
)
def test_columns(selection, expected):
    assert select(selection) == [f"embed.weight{expected}"]
    assert select(f"embed.weight{expected}") == [f"embed.weight{expected}"]


@pytest.mark.parametrize(
    ("selection", "message"),
    [
        *(
            (f"embed.weight[{indices}]", "along one dimension")
            for indices in ("3, :", "0:, 1", "::, 1:3", "0:50, :2", "::-1, :2", ":4, :2", "1, :2", "1, ...", ":, 1, :")
        ),
        ({"embed.weight": np.s_[:50, :2]}, "along one dimension"),
        ({"embed.weight": np.s_[7, :2]}, "along one dimension"),
        ({"embed.weight": np.s_[:, 1, 2]}, "along one dimension"),
        (["embed.weight[3]", "lm_head.weight[:, 1]"], "embed.weight cannot be divided by .3. and by .:, 1. at once"),
        (["embed.weight[:, 1]", "!embed.weight[3]"], "at once"),
        ("embed.weight[:, 4]", "column 4 lies outside its 4 columns"),
        ("embed.weight[:, :, 1]", "no dimension 2"),
        ("lm_head[:, 1]", r"lm_head.bias, it has the shape \[50\]"),
    ],
    ids=str,
)
def test_rows_and_columns_at_once_and_other_mistakes(selection, message):
    with pytest.raises(dsx.SelectionError, match=message):
        select(selection)
