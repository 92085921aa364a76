"""Every function once on a real pretrained model."""

import pytest
import torch
import torch.distributed as dist
import transformers as tf

import deepspeed_ext as dsx
from tests.hf import zoo
from tests.support.engines import initialize, make_config


@pytest.mark.weekly
@pytest.mark.ranks(2)
def test_distilgpt2(tmp_path):
    # Its file has keys without the model's prefix, old mask buffers, and no head.
    config = make_config({"trainable": ["transformer.ln_f"]})
    model, plain = zoo.load_both(tf.AutoModelForCausalLM, "distilbert/distilgpt2", config)
    assert dsx.num_parameters(model) == plain.num_parameters() == 81_912_576

    zoo.seed_by_rank()
    dsx.hf.resize_token_embeddings(model, None, pad_to_multiple_of=64)
    zoo.seed_as_rank_0()
    plain.resize_token_embeddings(None, pad_to_multiple_of=64)
    zoo.assert_same_tensors(dsx.full_state_dict(model), plain.state_dict())
    assert model.config.to_dict() == plain.config.to_dict()

    engine = initialize(model, config)
    state = {name: -tensor for name, tensor in plain.transformer.h[3].state_dict().items()}
    dsx.load_full_state_dict(model.transformer.h[3], state)
    plain.transformer.h[3].load_state_dict(state)
    inputs = zoo.batch(plain.config.vocab_size)
    with torch.no_grad():
        assert torch.equal(engine(**inputs).logits, plain(**inputs).logits)

    dsx.hf.save_pretrained(engine, tmp_path, max_shard_size="100MB")
    if dist.get_rank() == 0:
        zoo.assert_same_tensors(tf.AutoModelForCausalLM.from_pretrained(tmp_path).state_dict(), plain.state_dict())
