"""However a PEFT model is saved, plain PEFT loads the trained model on top of the original base."""

import copy

import deepspeed
import peft
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, TrainerCallback
from transformers.integrations.deepspeed import HfDeepSpeedConfig

import deepspeed_ext as dsx
from deepspeed_ext.checkpoint import load_state_dict_from_zero_checkpoint
from deepspeed_ext.cli import main
from tests.support.engines import BF16, device, initialize, make_config
from tests.support.models import build
from tests.support.runs import on_first_rank
from tests.support.trainer import BATCH, arguments, auto_config, clean_state, train
from tests.support.transformers import FAMILIES, collate, samples
from tests.support.twin import TIGHT
from tests.support.versions import NEEDS_ADAPTERS_IN_TRANSFORMERS
from tests.trainer.test_peft import lora, named, with_lora

pytestmark = [pytest.mark.every_stage, pytest.mark.ranks(2)]

LLAMA = FAMILIES["llama"]
NORMS = "*layernorm*"


def logits(model):
    with torch.no_grad():
        model.eval()
        return model(**collate(samples("llama", 2), next(model.parameters()).device)).logits.cpu()


def step(engine):
    engine.backward(engine(**collate(samples("llama", 2), device())).loss)
    engine.step()


def export(run, out, *options):
    def run_command():
        assert main(["export", str(run), str(out), *map(str, options)]) == 0

    on_first_rank(run_command)


def assert_loads_as(folder, expected):
    assert_close(logits(peft.PeftModel.from_pretrained(build(LLAMA), folder)), expected, **TIGHT)


def base_keys(folder):
    return sorted(key for key in load_file(folder / "adapter_model.safetensors") if "lora_" not in key)


@pytest.mark.every_stage(2)
def test_every_route_keeps_the_base_weights_that_have_trained(tmp_path):
    class Switches(TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            dsx.set_trainable(model, ["*lora_*", "lm_head.weight[3:9]", "model.layers.1.self_attn.q_proj.weight"])

    model = build(with_lora)
    with clean_state():
        args = arguments(
            tmp_path, auto_config({"trainable": ["*lora_*", NORMS]}), 2, save_strategy="steps", save_steps=2
        )
        trainer = train(model, args, samples("llama", 2 * BATCH), callbacks=[Switches()])
        trainer.save_model(tmp_path / "final")
        dsx.hf.save_pretrained(model, tmp_path / "ours")
        with deepspeed.zero.GatheredParameters(list(model.parameters())):
            model.save_pretrained(tmp_path / "own", is_main_process=dist.get_rank() == 0)
        expected = logits(trainer.model_wrapped)
    export(tmp_path / "checkpoint-2", tmp_path / "exported")
    loaded = load_state_dict_from_zero_checkpoint(build(with_lora), tmp_path / "checkpoint-2")
    on_first_rank(lambda: loaded.save_pretrained(tmp_path / "loaded"))
    for route in ("final", "checkpoint-2", "ours", "own", "exported", "loaded"):
        assert_loads_as(tmp_path / route, expected)
        assert len(base_keys(tmp_path / route)) == 2 * 3 + 2


def test_each_adapter_loads_alone_also_once_the_engine_is_gone(tmp_path):
    """The first adapter's wrappers have renamed the trained weights, and the second adapter has no such wrappers."""
    model = build(lambda: peft.get_peft_model(LLAMA(), lora(modules_to_save=["lm_head"])))
    model.add_adapter("second", lora(target_modules=["v_proj"]))
    engine = initialize(model, make_config({"trainable": ["*.base_layer.*"]}))
    step(engine)
    dsx.set_trainable(engine, ["*.default.*"])
    step(engine)
    engine.save_checkpoint(tmp_path / "run", exclude_frozen_parameters=True)
    expected = {"": logits(engine)}
    model.set_adapter("second")
    expected["second"] = logits(engine)
    engine.destroy()
    dsx.hf.save_pretrained(model, tmp_path / "ours")
    export(tmp_path / "run", tmp_path / "exported")
    for route in ("ours", "exported"):
        for folder, own in expected.items():
            assert_loads_as(tmp_path / route / folder, own)


@NEEDS_ADAPTERS_IN_TRANSFORMERS
def test_an_adapter_that_transformers_added(tmp_path):
    on_first_rank(lambda: build(LLAMA).save_pretrained(tmp_path / "base"))
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    model.add_adapter(lora())
    step(engine := initialize(model, make_config({"trainable": ["*lora_*", NORMS, "*q_proj.base_layer*"]})))
    dsx.hf.save_pretrained(engine, tmp_path / "ours")
    engine.save_checkpoint(tmp_path / "run", exclude_frozen_parameters=True)
    export(tmp_path / "run", tmp_path / "exported")
    export(tmp_path / "run", tmp_path / "whole", "--base", tmp_path / "base")
    for route in ("ours", "exported", "whole"):
        assert_loads_as(tmp_path / route, logits(engine))
        assert_close(logits(AutoModelForCausalLM.from_pretrained(tmp_path / route)), logits(engine), **TIGHT)


def test_trainer_saves_prompts_and_norms(tmp_path):
    prompts = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    model = build(lambda: peft.get_peft_model(LLAMA(), prompts))
    with clean_state():
        args = arguments(tmp_path, auto_config({"trainable": ["prompt_encoder", NORMS]}), 1)
        trainer = train(model, args, samples("llama", BATCH))
        trainer.save_model(tmp_path)
        expected = logits(trainer.model_wrapped)
    dist.barrier()
    assert_loads_as(tmp_path, expected)


def test_running_statistics_are_saved_with_the_adapter(tmp_path):
    base = build(lambda: torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3)))
    model = peft.get_peft_model(copy.deepcopy(base), lora(target_modules=["0"]))
    engine = initialize(model, make_config())
    engine.backward(engine(batch := torch.arange(12.0, device=device()).view(4, 3)).square().mean())
    engine.step()
    dsx.hf.save_pretrained(engine, tmp_path)
    engine.eval()
    assert_close(peft.PeftModel.from_pretrained(base, tmp_path)(batch.cpu()), engine(batch).cpu(), **TIGHT)


def test_merging_for_generation_is_not_training(tmp_path):
    def start():
        return initialize(build(with_lora), make_config(**BF16))

    step(engine := start())
    before = dsx.full_state_dict(engine)
    with deepspeed.zero.GatheredParameters(list(engine.module.parameters()), modifier_rank=0):
        engine.module.merge_adapter()
        engine.module.unmerge_adapter()
    assert any(not torch.equal(value, before[name]) for name, value in dsx.full_state_dict(engine).items())
    engine.save_checkpoint(tmp_path / "run", exclude_frozen_parameters=True)
    export(tmp_path / "run", tmp_path / "exported")
    (resumed := start()).load_checkpoint(tmp_path / "run")
    dsx.hf.save_pretrained(resumed, tmp_path / "ours")
    expected = {name.replace(".default", ""): value for name, value in before.items() if "lora_" in name}
    for route in ("exported", "ours"):
        assert_close(load_file(tmp_path / route / "adapter_model.safetensors"), expected, atol=0, rtol=0)


def assert_every_save_loads_as_the_engine(engine, folder):
    engine.save_checkpoint(folder / "run", exclude_frozen_parameters=True)
    export(folder / "run", folder / "exported")
    dsx.hf.save_pretrained(engine, folder / "ours")
    dist.barrier()
    for route in ("exported", "ours"):
        assert_loads_as(folder / route, logits(engine))
    assert base_keys(folder / "exported") == base_keys(folder / "ours")
    return base_keys(folder / "ours")


@pytest.mark.parametrize("loader", ["peft", pytest.param("transformers", marks=NEEDS_ADAPTERS_IN_TRANSFORMERS)])
@pytest.mark.parametrize("zero_init", [False, True], ids=["whole", "zero_init"])
def test_a_continued_adapter_keeps_the_base_weights_of_its_file(tmp_path, loader, zero_init):
    step(engine := initialize(build(with_lora), make_config({"trainable": ["*lora_*", NORMS]})))
    dsx.hf.save_pretrained(engine, first := tmp_path / "first")
    on_first_rank(lambda: build(LLAMA).save_pretrained(tmp_path / "base"))
    with clean_state():
        alive = HfDeepSpeedConfig(make_config()) if zero_init else None  # noqa: F841
        model = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
        if loader == "transformers":
            model.load_adapter(str(first), is_trainable=True)
        else:
            model = peft.PeftModel.from_pretrained(model, first, is_trainable=True)
    step(engine := initialize(model, make_config()))
    assert assert_every_save_loads_as_the_engine(engine, tmp_path) == base_keys(first)


@pytest.mark.parametrize("merging_rank", [None, 1], ids=["every_rank", "one_rank"])
def test_a_relora_restart_trains_the_base_weights(tmp_path, merging_rank):
    def merge_and_unmerge(restart):
        with deepspeed.zero.GatheredParameters(list(model.parameters()), modifier_rank=merging_rank or 0):
            if merging_rank in (None, dist.get_rank()):
                model.merge_adapter()
                for name in restart:
                    model.get_parameter(name).data.zero_()
                model.unmerge_adapter()

    step(engine := initialize(model := build(with_lora), make_config()))
    merge_and_unmerge(restart=named(model, "q_proj.lora_B"))
    step(engine)
    restarted = assert_every_save_loads_as_the_engine(engine, tmp_path)
    assert set(restarted) == set(named(model, "q_proj.base_layer"))

    (engine := initialize(model := build(with_lora), make_config())).load_checkpoint(tmp_path / "run")
    merge_and_unmerge(restart=[])
    assert assert_every_save_loads_as_the_engine(engine, tmp_path / "resumed") == restarted


def test_what_peft_makes_again_is_left_out(tmp_path):
    pissa = lora(init_lora_weights="pissa", modules_to_save=["norm"], target_modules=["q_proj"])
    engine = initialize(build(lambda: peft.get_peft_model(LLAMA(), pissa)), make_config())
    step(engine)
    dsx.hf.save_pretrained(engine, tmp_path)
    assert all(key.endswith("norm.weight") and "original" not in key for key in base_keys(tmp_path))


def test_a_job_without_the_block_saves_as_peft_does(tmp_path):
    model = build(with_lora)
    model.get_base_model().lm_head.requires_grad_()
    step(engine := initialize(model, make_config(None)))
    dsx.hf.save_pretrained(engine, tmp_path)
    dist.barrier()
    assert base_keys(tmp_path) == []
