"""One script that loads, resizes, trains and saves serves every stage."""

import pytest
import torch.distributed as dist
import transformers as tf

import deepspeed_ext as dsx
from tests.hf import zoo
from tests.support.engines import initialize, make_config, weights


@pytest.mark.stages(0, 1, 2, 3)
@pytest.mark.ranks(2)
def test_load_resize_train_and_save(saved, tmp_path):
    model, plain = zoo.load_both(tf.AutoModelForCausalLM, saved / "tied")
    zoo.seed_by_rank()
    dsx.hf.resize_token_embeddings(model, zoo.VOCABULARY + 3)
    zoo.seed_as_rank_0()
    plain.resize_token_embeddings(zoo.VOCABULARY + 3)
    engine = initialize(model, make_config({"trainable": ["model.embed_tokens.weight[-3:]"]}))
    zoo.assert_same_tensors(dsx.full_state_dict(engine), plain.state_dict())

    engine.backward(engine(**zoo.batch()).logits.square().mean())
    engine.step()
    dsx.hf.save_pretrained(engine, tmp_path)
    trained = weights(model)
    changed = (trained["model.embed_tokens.weight"] != plain.lm_head.weight).any(dim=1)
    assert changed.tolist() == [False] * zoo.VOCABULARY + [True] * 3
    if dist.get_rank() == 0:
        zoo.assert_same_tensors(dict(tf.AutoModelForCausalLM.from_pretrained(tmp_path).named_parameters()), trained)
