"""``hf.save_pretrained`` against the files that the plain model writes."""

import json
from functools import partial
from unittest import mock

import deepspeed
import peft
import pytest
import torch
import torch.distributed as dist
import transformers as tf
from safetensors.torch import load_file
from torch.multiprocessing.reductions import StorageWeakRef

import deepspeed_ext as dsx
from deepspeed_ext.checkpoint.export import output_files as shards
from deepspeed_ext.unsharded import model_access
from tests.hf import zoo
from tests.support.engines import initialize, make_config, raises_everywhere
from tests.support.versions import NEEDS_ADAPTERS_IN_TRANSFORMERS


def read(folder):
    """All tensors, and every other file but the index, since the cuts between shards may differ."""
    tensors, others = {}, {}
    for file in folder.rglob("*.*"):
        if file.suffix == ".safetensors":
            tensors |= {(file.parent.relative_to(folder), name): tensor for name, tensor in load_file(file).items()}
        elif file.name.endswith("index.json"):
            index = json.loads(file.read_text())
            others[file.name] = index["metadata"], sorted(index["weight_map"])
        else:
            others[file.relative_to(folder)] = file.read_text()
    return tensors, others


def assert_saves_alike(target, plain, folder, **options):
    with zoo.zero3():
        dsx.hf.save_pretrained(target, folder / "ours", **options)
    if dist.get_rank() == 0:
        plain.save_pretrained(folder / "plain", **options)
    dist.barrier()
    (tensors, others), (expected_tensors, expected_others) = read(folder / "ours"), read(folder / "plain")
    assert expected_tensors
    zoo.assert_same_tensors(tensors, expected_tensors)
    assert others == expected_others


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("family", zoo.FAMILIES)
def test_equals_a_plain_save(saved, tmp_path, family):
    model, plain = zoo.load_both(zoo.class_of(family), saved / family)
    assert_saves_alike(model, plain, tmp_path / "one")
    assert_saves_alike(initialize(model, make_config()), plain, tmp_path / "many", max_shard_size=1000)
    loaded = zoo.class_of(family).from_pretrained(tmp_path / "many" / "ours")
    zoo.assert_same_tensors(loaded.state_dict(), plain.state_dict())


@pytest.mark.ranks(2)
def test_own_head_ignored_keys_and_the_models_own_format(saved, tmp_path):
    assert_saves_alike(*zoo.load_both(tf.LlamaForCausalLM, saved / "own_head"), tmp_path / "head")
    assert_saves_alike(*zoo.load_both(tf.MarianMTModel, saved / "marian"), tmp_path / "marian")
    moe = zoo.load_both(tf.MixtralForCausalLM, saved / "moe")
    assert_saves_alike(*moe, tmp_path / "fused", save_original_format=False)


@pytest.mark.ranks(2)
def test_tensors_that_the_file_fuses(saved, tmp_path):
    from transformers.core_model_loading import Chunk, WeightConverter

    model, plain = zoo.load_both(tf.LlamaForCausalLM, saved / "llama")
    for each in (model, plain):
        each._weight_conversions = [WeightConverter("qkv", ["q_proj", "k_proj", "v_proj"], [Chunk(dim=0)])]
    assert_saves_alike(model, plain, tmp_path, max_shard_size=1)
    assert any("qkv" in name for _, name in read(tmp_path / "ours")[0])


ADAPTERS = {
    "lora": lambda: peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["norm"], init_lora_weights=False),
    "prefix": lambda: peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3, prefix_projection=True),
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", ADAPTERS)
def test_a_peft_model_saves_its_adapters(saved, tmp_path, kind):
    model, plain = (
        peft.get_peft_model(tf.LlamaForCausalLM.from_pretrained(saved / "llama"), ADAPTERS[kind]()) for _ in range(2)
    )
    for each in (model, plain):
        each.add_adapter("second", ADAPTERS[kind]())
    engine = initialize(model, make_config())
    dsx.load_full_state_dict(plain, dsx.full_state_dict(engine))
    with mock.patch.object(model_access, "gather", wraps=model_access.gather) as gather:
        assert_saves_alike(engine, plain, tmp_path / "adapters")
    assert not {model.get_input_embeddings().weight}.intersection(call.args[0] for call in gather.call_args_list)

    if kind == "lora":
        dsx.hf.resize_token_embeddings(engine, 30)
        plain.resize_token_embeddings(30)
        assert_saves_alike(engine, plain, tmp_path / "resized", selected_adapters=["default"])
        assert any("embed_tokens" in name for _, name in read(tmp_path / "resized" / "ours")[0])


@pytest.mark.ranks(2)
@NEEDS_ADAPTERS_IN_TRANSFORMERS
def test_an_adapter_that_transformers_added(saved, tmp_path):
    model, plain = zoo.load_both(tf.LlamaForCausalLM, saved / "llama")
    for each in (model, plain):
        torch.manual_seed(0)
        each.add_adapter(peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False))
    assert_saves_alike(initialize(model, make_config()), plain, tmp_path)


@pytest.mark.ranks(2)
def test_only_one_file_is_in_memory(tmp_path):
    model = zoo.build("moe", num_hidden_layers=4)
    initialize(model, make_config())
    fetched, peaks = [], []

    def tracking(fetch, param):
        tensor = fetch(param)
        fetched.append((StorageWeakRef(tensor.untyped_storage()), tensor.nbytes))
        peaks.append(sum(size for storage, size in fetched if not storage.expired()))
        return tensor

    def with_tracking(access, operation, work):
        model_access.with_whole_parameters(access, operation, lambda fetch: work(partial(tracking, fetch)))

    with mock.patch("deepspeed_ext.hf.save.with_whole_parameters", with_tracking):
        dsx.hf.save_pretrained(model, tmp_path, max_shard_size=2000)
    if dist.get_rank() == 0:
        largest = 4 * max(param.ds_numel for param in model.parameters())
        assert len(fetched) == len(list(model.parameters()))
        assert max(peaks) <= 2000 + largest < dsx.num_parameters(model)


@pytest.mark.ranks(2)
def test_a_failed_save_reaches_every_rank_and_keeps_the_old_files(saved, tmp_path):
    model, plain = zoo.load_both(tf.LlamaForCausalLM, saved / "llama")
    assert_saves_alike(model, plain, tmp_path)
    files = sorted((tmp_path / "ours").iterdir())
    full_disk = mock.patch.object(shards, "lay_out", side_effect=[(b"", {}), OSError(28, "No space left on device")])
    with full_disk, raises_everywhere(dsx.CheckpointError, "on rank 0: .*No space left"):
        dsx.hf.save_pretrained(model, tmp_path / "ours", max_shard_size=1000)
    with raises_everywhere(dsx.CheckpointError, "is a file"):
        dsx.hf.save_pretrained(model, files[0])
    with raises_everywhere(dsx.ConfigError, "takes no 'push_to_hub'"):
        dsx.hf.save_pretrained(model, tmp_path / "ours", push_to_hub=True)
    assert sorted((tmp_path / "ours").iterdir()) == files

    dsx.hf.save_pretrained(model, tmp_path / "ours", max_shard_size=1000)
    assert not (tmp_path / "ours" / "model.safetensors").exists()


def test_a_model_that_is_not_sharded(saved, tmp_path):
    dsx.hf.save_pretrained(zoo.build("moe"), tmp_path)
    zoo.assert_same_tensors(read(tmp_path)[0], read(saved / "moe")[0])


def llama_of_kind(kind, folder):
    model = tf.LlamaForCausalLM.from_pretrained(folder)
    torch.manual_seed(0)
    if kind == "injected":
        model.add_adapter(ADAPTERS["lora"]())
    return peft.get_peft_model(model, ADAPTERS["lora"]()) if kind == "peft" else model


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", ["plain", "peft", pytest.param("injected", marks=NEEDS_ADAPTERS_IN_TRANSFORMERS)])
def test_a_models_own_save_never_writes_empty_tensors(saved, tmp_path, kind):
    model, plain = (llama_of_kind(kind, saved / "llama") for _ in range(2))
    engine = initialize(model, make_config())
    for options in ({}, {"state_dict": model.state_dict()}):
        with raises_everywhere(dsx.CheckpointError, r"dsx\.hf\.save_pretrained"):
            model.save_pretrained(tmp_path / "empty", **options)
    assert not list(tmp_path.rglob("*.safetensors"))
    dist.barrier()

    folder = tmp_path / str(dist.get_rank())
    plain.save_pretrained(folder / "plain")
    model.save_pretrained(folder / "given", state_dict=dsx.full_state_dict(engine))
    on_rank_0 = dsx.full_state_dict(engine, rank0_only=True) or None  # as Accelerate's get_state_dict gives it
    model.save_pretrained(folder / "accelerate", state_dict=on_rank_0, is_main_process=dist.get_rank() == 0)
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        model.save_pretrained(folder / "gathered")
    for route in ("given", "accelerate", "gathered") if dist.get_rank() == 0 else ():
        zoo.assert_same_tensors(read(folder / route)[0], read(folder / "plain")[0])
    engine.destroy()
    with raises_everywhere(dsx.CheckpointError, "would write empty tensors"):
        model.save_pretrained(tmp_path / "empty")


@pytest.mark.ranks(2)
def test_only_a_job_with_the_block_is_stopped_before_it_has_an_engine(saved, tmp_path):
    with zoo.zero3(), raises_everywhere(dsx.CheckpointError, "would write empty tensors"):
        tf.LlamaForCausalLM.from_pretrained(saved / "llama").save_pretrained(tmp_path)
    model = zoo.build("llama")
    initialize(model, make_config(None))
    model.save_pretrained(tmp_path)
    dist.barrier()
    assert not any(tensor.numel() for tensor in load_file(tmp_path / "model.safetensors").values())
