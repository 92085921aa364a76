"""Each test shows what transformers and DeepSpeed do on their own, beside our result.

When ``still`` fails, upstream has fixed that fault. Once all that name one of our functions have, it can go.
"""

import contextlib

import pytest
import torch
import torch.distributed as dist
import transformers as tf
from safetensors.torch import load_file

import deepspeed_ext as dsx
from tests.hf import zoo
from tests.support.engines import initialize, make_config, weights

pytestmark = pytest.mark.ranks(2)

LLAMA = tf.LlamaForCausalLM


def still(faulty, workaround):
    assert faulty, f"upstream has fixed this fault; see whether {workaround} still needs to work around it"


def plain_and_ours(folder, **options):
    with zoo.zero3():
        return LLAMA.from_pretrained(folder, **options), dsx.hf.from_pretrained(LLAMA, folder, **options)


@contextlib.contextmanager
def failures():
    """Yields a list that holds, once the block has ended, what it raised on each rank."""
    raised, own = [], None
    try:
        yield raised
    except Exception as error:
        own = str(error)
    raised += [None] * dist.get_world_size()
    dist.all_gather_object(raised, own)


def test_mismatched_sizes_raise_on_rank_0_alone(saved):
    options = {"vocab_size": 41, "ignore_mismatched_sizes": True}
    with zoo.zero3():
        with failures() as raised:
            LLAMA.from_pretrained(saved / "llama", **options)
        model = dsx.hf.from_pretrained(LLAMA, saved / "llama", **options)
    still("size mismatch" in str(raised[0]) and raised[1] is None, "hf.from_pretrained")
    assert dsx.full_shape(model.lm_head.weight) == (41, 8)


def test_unexpected_keys_are_not_reported(saved):
    (_, plain), (_, ours) = plain_and_ours(saved / "stray", output_loading_info=True)
    still(not plain["unexpected_keys"], "hf.from_pretrained")
    assert ours["unexpected_keys"] == {"model.stray"}


def test_a_checkpoints_own_head_is_lost(saved):
    plain, ours = plain_and_ours(saved / "own_head")
    still(plain.lm_head.weight is plain.model.embed_tokens.weight, "hf.from_pretrained")
    head = load_file(saved / "own_head" / "model.safetensors")["lm_head.weight"]
    assert torch.equal(weights(ours)["lm_head.weight"].cpu(), head)


def test_padding_alone_leaves_no_rows(saved):
    plain, ours = plain_and_ours(saved / "llama")
    with zoo.zero3():
        plain.resize_token_embeddings(None, pad_to_multiple_of=48)
        dsx.hf.resize_token_embeddings(ours, None, pad_to_multiple_of=48)
    still(plain.config.vocab_size == 0, "hf.resize_token_embeddings")
    assert ours.config.vocab_size == dsx.full_shape(ours.lm_head.weight)[0] == 48


def test_a_resize_thaws_a_frozen_embedding(saved):
    plain, ours = (model.requires_grad_(False) for model in plain_and_ours(saved / "llama"))
    with zoo.zero3():
        plain.resize_token_embeddings(41)
        dsx.hf.resize_token_embeddings(ours, 41)
    still(plain.get_input_embeddings().weight.requires_grad, "hf.resize_token_embeddings")
    assert not any(zoo.flags(ours).values())


def test_a_resize_after_initialize_breaks_the_engine(saved):
    plain, ours = plain_and_ours(saved / "llama")

    def step(engine):
        engine.backward(engine(**zoo.batch(41)).loss)
        engine.step()

    engine = initialize(ours, make_config())
    dsx.hf.resize_token_embeddings(engine, 41)
    before = weights(ours)["lm_head.weight"]
    step(engine)
    assert (weights(ours)["lm_head.weight"] != before).all()

    engine = initialize(plain, make_config(block=None))
    with zoo.zero3(), failures() as raised:
        plain.resize_token_embeddings(41)
        step(engine)
    still(all(raised), "hf.resize_token_embeddings")


def test_a_sharded_model_reads_and_saves_as_empty(saved, tmp_path):
    plain, ours = plain_and_ours(saved / "llama")
    unsharded = zoo.build("llama")
    still(not any(tensor.numel() for tensor in plain.state_dict().values()), "full_state_dict")
    zoo.assert_same_tensors(dsx.full_state_dict(ours), unsharded.state_dict())

    still(plain.num_parameters() == 0, "num_parameters")
    assert dsx.num_parameters(ours) == unsharded.num_parameters()

    plain.save_pretrained(tmp_path / "plain")
    dsx.hf.save_pretrained(ours, tmp_path / "ours")
    still(
        not any(t.numel() for t in load_file(tmp_path / "plain" / "model.safetensors").values()), "hf.save_pretrained"
    )
    zoo.assert_same_tensors(load_file(tmp_path / "ours" / "model.safetensors"), unsharded.state_dict())
