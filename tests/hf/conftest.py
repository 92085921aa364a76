import pytest
import torch

from tests.hf import zoo


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """A folder of plain checkpoints: one for each family, and some that do not match their config."""
    root = tmp_path_factory.mktemp("pretrained")
    for family in zoo.ALL:
        zoo.build(family).save_pretrained(root / family)
    zoo.build("llama", tie_word_embeddings=True).save_pretrained(root / "tied")

    for name, change in {
        "own_head": lambda tensors: tensors.update({"lm_head.weight": torch.randn(zoo.VOCABULARY, 8)}),
        "equal_head": lambda tensors: tensors.update({"lm_head.weight": tensors["model.embed_tokens.weight"]}),
        "only_head": lambda tensors: tensors.update({"lm_head.weight": tensors.pop("model.embed_tokens.weight")}),
        "stray": lambda tensors: tensors.update({"model.stray": tensors.pop("model.layers.0.mlp.up_proj.weight")}),
    }.items():
        zoo.build("llama", tie_word_embeddings=True).save_pretrained(root / name)
        zoo.rewrite(root / name, change)
    return root
