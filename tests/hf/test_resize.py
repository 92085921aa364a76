"""``hf.resize_token_embeddings`` before ``initialize``, against the same call on a plain model."""

import deepspeed
import peft
import pytest
import torch
import torch.distributed as dist
import transformers as tf

import deepspeed_ext as dsx
from tests.hf import zoo
from tests.support.engines import BF16, initialize, make_config, raises_everywhere, trainable_names, weights


def resize_both(model, plain, *arguments, **options):
    zoo.seed_by_rank()
    with zoo.zero3():
        embeddings = dsx.hf.resize_token_embeddings(model, *arguments, **options)
    zoo.seed_as_rank_0()
    plain.resize_token_embeddings(*arguments, **options)
    assert embeddings is model.get_input_embeddings()
    zoo.assert_sharded_copy(model, plain)


def grow_shrink_and_pad(model, plain):
    resize_both(model, plain, 41)
    resize_both(model, plain, 29)
    resize_both(model, plain, 29)
    resize_both(model, plain, 33, mean_resizing=False)
    resize_both(model, plain, None, pad_to_multiple_of=12)
    assert model.config.vocab_size == 36
    zoo.assert_same_logits(initialize(model, make_config()), plain, zoo.batch(36))


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("family", zoo.FAMILIES)
def test_equals_a_plain_resize(saved, family):
    grow_shrink_and_pad(*zoo.load_both(zoo.class_of(family), saved / family))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("family", ["phi", "bart"])
def test_biases_and_buffers_follow(saved, family):
    grow_shrink_and_pad(*zoo.load_both(zoo.class_of(family), saved / family))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("family", ["marian", "mobilebert"])
def test_a_model_with_a_resize_of_its_own(saved, family):
    resize_both(*zoo.load_both(zoo.class_of(family), saved / family), 41)


@pytest.mark.ranks(2)
def test_a_padding_row_that_is_cut_off_and_zero_init(saved):
    model, plain = zoo.load_both(tf.LlamaForCausalLM, saved / "tied", make_config(**BF16), pad_token_id=36)
    with deepspeed.zero.Init(config_dict_or_path=make_config(**BF16)):
        dsx.hf.resize_token_embeddings(model, 30)
    plain = tf.LlamaForCausalLM.from_pretrained(saved / "tied", dtype=torch.bfloat16, pad_token_id=36)
    plain.resize_token_embeddings(30)
    zoo.assert_sharded_copy(model, plain)
    assert model.get_input_embeddings().padding_idx is None


@pytest.mark.ranks(2)
def test_under_peft(saved):
    model, plain = zoo.load_both(tf.LlamaForCausalLM, saved / "llama")
    model, plain = (peft.get_peft_model(m, peft.LoraConfig(r=2, target_modules=["q_proj"])) for m in (model, plain))
    engine = initialize(model, make_config())
    dsx.load_full_state_dict(engine, plain.state_dict())
    resize_both(model, plain, 41)
    zoo.assert_same_logits(engine, plain, zoo.batch(41))
    assert not model.get_input_embeddings().weight.requires_grad

    model, _ = zoo.load_both(tf.LlamaForCausalLM, saved / "tied")
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["embed_tokens"]))
    with raises_everywhere(dsx.UnsupportedError, "resize before adding the adapter"):
        dsx.hf.resize_token_embeddings(model, 41)


@pytest.mark.ranks(2)
def test_a_checkpoints_own_head_survives(saved):
    model, plain = zoo.load_both(tf.LlamaForCausalLM, saved / "own_head")
    dsx.hf.resize_token_embeddings(model, 41)
    head = weights(model)["lm_head.weight"]
    assert torch.equal(head[: zoo.VOCABULARY], plain.lm_head.weight)
    torch.testing.assert_close(head[zoo.VOCABULARY :], plain.lm_head.weight.mean(0).expand(4, -1), atol=1e-3, rtol=0)


@pytest.mark.ranks(2)
def test_selected_rows_stay_the_same_rows(saved):
    model, _ = zoo.load_both(tf.PhiForCausalLM, saved / "phi")
    dsx.set_trainable(model, ["model.embed_tokens.weight[20:35]", "lm_head.weight[3,31]", "lm_head.bias[33:]"])
    model.lm_head.weight.requires_grad_(False)
    dsx.hf.resize_token_embeddings(model, 32)
    dsx.hf.resize_token_embeddings(model, 41)
    assert (dsx.num_parameters(model, only_trainable=True), model.lm_head.bias.requires_grad) == (12 * 8, False)

    engine = initialize(model, make_config())
    assert trainable_names(engine) == ["model.embed_tokens.weight"]
    assert {tensor.name for tensor in engine.optimizer._job.index.non_base} == {
        "model.embed_tokens.weight",
        "lm_head.weight",
        "lm_head.bias",
    }
    model.lm_head.weight.requires_grad_(True)
    assert engine.optimizer.refresh_trainable().joined == ("lm_head.weight[3,31]",)


@pytest.mark.ranks(2)
def test_a_refused_resize_changes_nothing(saved):
    model, plain = zoo.load_both(tf.LlamaForCausalLM, saved / "llama")
    for arguments in [(0,), (-3,), (40.0,), (True,), (40, 0)]:
        with raises_everywhere(dsx.ConfigError, "positive integers"):
            dsx.hf.resize_token_embeddings(model, *arguments)
    with raises_everywhere(dsx.RankMismatchError, r"resize to \[40, 8\].*resize to \[41, 8\]"):
        dsx.hf.resize_token_embeddings(model, 40 + dist.get_rank())
    with raises_everywhere(dsx.DeepSpeedExtError, "expected a transformers or PEFT model"):
        dsx.hf.resize_token_embeddings(model.lm_head, 40)
    gathered = deepspeed.zero.GatheredParameters(model.lm_head.weight, modifier_rank=0)
    with gathered, raises_everywhere(dsx.DeepSpeedExtError, "inside GatheredParameters"):
        dsx.hf.resize_token_embeddings(model, 40)

    def fail_with_real_values(module):
        if dist.get_rank() == 1 and not module.weight.is_meta:
            raise torch.OutOfMemoryError("no room")

    model._init_weights = fail_with_real_values
    with raises_everywhere(dsx.DeepSpeedExtError, "on rank 1: .*no room"):
        dsx.hf.resize_token_embeddings(model, 40, mean_resizing=False)
    zoo.assert_sharded_copy(model, plain)

    engine = initialize(model, make_config(block=None))
    with raises_everywhere(dsx.UnsupportedError, "plain DeepSpeed's optimizer cannot follow"):
        dsx.hf.resize_token_embeddings(engine, 40)
    zoo.assert_same_logits(engine, plain, zoo.batch())


@pytest.mark.ranks(2)
def test_in_an_engine_with_no_optimizer(saved):
    model, plain = zoo.load_both(tf.LlamaForCausalLM, saved / "tied")
    engine = initialize(model, make_config(), optimizer=None)
    for _ in range(3):  # until it prefetches
        zoo.assert_same_logits(engine, plain, zoo.batch())
    dsx.hf.resize_token_embeddings(engine, 30)
    plain.resize_token_embeddings(30)
    zoo.assert_same_logits(engine, plain, zoo.batch(30))


@pytest.mark.parametrize("family", zoo.ALL)
def test_a_model_that_is_not_sharded(family):
    model, plain = zoo.build(family), zoo.build(family)
    for resize, target in [(dsx.hf.resize_token_embeddings, model), (type(plain).resize_token_embeddings, plain)]:
        torch.manual_seed(1)
        resize(target, 41)
    zoo.assert_same_tensors(model.state_dict(), plain.state_dict())
    assert (zoo.sizes(model), model.config.to_dict()) == (zoo.sizes(plain), plain.config.to_dict())
