"""``hf.from_pretrained`` against a plain load of the same files."""

import shutil

import deepspeed
import peft
import pytest
import torch
import torch.distributed as dist
import transformers as tf
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled

import deepspeed_ext as dsx
from tests.hf import zoo
from tests.support.engines import BF16, FP16, device, initialize, make_config, our_warnings, raises_everywhere, weights
from tests.support.versions import NEEDS_ADAPTERS_IN_TRANSFORMERS, NEEDS_FP32_MODULES


def assert_loads_alike(cls, folder, streams=True, **options):
    zoo.seed_by_rank()
    with zoo.zero3(), our_warnings() as warned:
        model, report = dsx.hf.from_pretrained(cls, folder, output_loading_info=True, **options)
        assert is_deepspeed_zero3_enabled()
    zoo.seed_as_rank_0()
    plain, expected = cls.from_pretrained(folder, output_loading_info=True, **options)
    assert report == expected
    assert ["whole on the host" in message for message in warned] == ([] if streams else [True])
    zoo.assert_sharded_copy(model, plain.to(device()))
    return model, plain, report


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("family", zoo.FAMILIES)
def test_equals_a_plain_load(saved, family):
    model, plain, _ = assert_loads_alike(zoo.class_of(family), saved / family)
    zoo.assert_same_logits(initialize(model, make_config()), plain, zoo.batch())

    options = {"vocab_size": 41, "ignore_mismatched_sizes": True}
    *_, report = assert_loads_alike(zoo.class_of(family), saved / family, **options)
    assert report["mismatched_keys"]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("folder, tied", [("own_head", False), ("equal_head", True), ("only_head", True)])
def test_ties_follow_the_checkpoint(saved, folder, tied):
    model, *_ = assert_loads_alike(tf.AutoModelForCausalLM, saved / folder)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied


@pytest.mark.ranks(3)
def test_a_new_head_is_reported_and_checkpointed(saved):
    model, _, report = assert_loads_alike(tf.LlamaForSequenceClassification, saved / "llama", num_labels=3)
    assert (report["missing_keys"], report["unexpected_keys"]) == ({"score.weight"}, {"lm_head.weight"})

    engine = initialize(model, make_config({"trainable": ["model.norm"]}))
    assert {tensor.name for tensor in engine.optimizer._job.index.non_base} == {"model.norm.weight", "score.weight"}


@pytest.mark.ranks(2)
def test_key_mapping_and_a_state_dict(saved):
    mapping = {r"model\.stray": "model.layers.0.mlp.up_proj.weight"}
    *_, report = assert_loads_alike(tf.LlamaForCausalLM, saved / "stray", key_mapping=mapping)
    assert not any(report.values())

    source = zoo.build("llama")
    assert_loads_alike(tf.LlamaForCausalLM, None, config=source.config, state_dict=source.state_dict())


@pytest.mark.ranks(2)
def test_inside_zero_init(saved):
    plain = tf.LlamaForCausalLM.from_pretrained(saved / "llama", dtype=torch.bfloat16)
    with deepspeed.zero.Init(config_dict_or_path=make_config(**BF16)):
        model = dsx.hf.from_pretrained(tf.LlamaForCausalLM, saved / "llama")
        after = torch.nn.Linear(3, 3)
    zoo.assert_sharded_copy(model, plain)
    assert model.model.rotary_emb.inv_freq.dtype == torch.float32
    assert after.weight.ds_numel == 9


@pytest.mark.ranks(2)
@NEEDS_FP32_MODULES
def test_what_is_kept_in_fp32_is_not_rounded(saved):
    with zoo.zero3(make_config(**FP16)), our_warnings() as warned:
        model = dsx.hf.from_pretrained(tf.T5ForConditionalGeneration, saved / "t5", dtype="bfloat16")
    zoo.assert_sharded_copy(model, tf.T5ForConditionalGeneration.from_pretrained(saved / "t5", dtype=torch.float16))
    assert {param.dtype for param in model.parameters()} == {torch.float16, torch.float32}
    assert len(warned) == 1 and "loads in torch.float16" in warned[0]

    with zoo.zero3(make_config(**BF16, data_types={"keep_in_fp32_modules": ["up_proj"]})):
        model = dsx.hf.from_pretrained(tf.LlamaForCausalLM, saved / "llama")
    exact = zoo.build("llama").named_parameters()
    zoo.assert_same_tensors(weights(model), {name: p if "up_proj" in name else p.bfloat16() for name, p in exact})


@pytest.mark.ranks(2)
def test_whole_tensors_do_not_pile_up(saved):
    seen, most = [], 0

    def watch(_module, _name, param):
        nonlocal most
        if type(param) is torch.nn.Parameter and not param.is_meta and param.dim() > 1:
            seen.append(StorageWeakRef(param.untyped_storage()))
            most = max(most, sum(not storage.expired() for storage in seen))

    # In another dtype than the file's, so that each tensor is a copy.
    with zoo.zero3(make_config(**BF16)), register_module_parameter_registration_hook(watch):
        dsx.hf.from_pretrained(tf.MixtralForCausalLM, saved / "moe")
    assert len(seen) >= 9
    assert most <= 2


@pytest.mark.ranks(2)
@pytest.mark.parametrize("dora", [False, True])
@NEEDS_ADAPTERS_IN_TRANSFORMERS
def test_an_adapter_folder(saved, tmp_path, dora):
    if dist.get_rank() == 0:
        config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False, use_dora=dora)
        peft.get_peft_model(tf.LlamaForCausalLM.from_pretrained(saved / "llama"), config).save_pretrained(tmp_path)
    dist.barrier()
    # DoRA starts from the norms of the base weights, which a part cannot give.
    assert_loads_alike(tf.AutoModelForCausalLM, tmp_path, streams=not dora)


@pytest.mark.ranks(2)
def test_errors_reach_every_rank(saved, tmp_path):
    cls, config, rank = tf.LlamaForCausalLM, tf.AutoConfig.from_pretrained(saved / "llama"), dist.get_rank()
    with zoo.zero3():
        with raises_everywhere(RuntimeError, "ignore_mismatched_sizes"):
            dsx.hf.from_pretrained(cls, saved / "llama", vocab_size=41)
        with raises_everywhere(dsx.DeepSpeedExtError, "on rank 1: .*OSError"):
            dsx.hf.from_pretrained(cls, tmp_path if rank else saved / "llama", config=config)
        with raises_everywhere(dsx.ConfigError, "device_map"):
            dsx.hf.from_pretrained(cls, saved / "llama", device_map="auto")

        if rank == 1:
            shutil.copytree(saved / "llama", tmp_path / "stale")
            zoo.rewrite(tmp_path / "stale", lambda tensors: tensors["lm_head.weight"].mul_(1.01))
        with raises_everywhere(dsx.RankMismatchError, r"about lm_head\.weight \("):
            dsx.hf.from_pretrained(cls, tmp_path / "stale" if rank else saved / "llama")
    assert_loads_alike(cls, saved / "llama")


def test_without_zero3_it_is_a_plain_load(saved):
    model = dsx.hf.from_pretrained(tf.AutoModelForCausalLM, saved / "moe")
    zoo.assert_same_tensors(model.state_dict(), zoo.build("moe").state_dict())
