import pytest
import torch
from peft import LoraConfig, PeftModel, PromptTuningConfig, get_peft_model
from transformers import TrainerCallback

import deepspeed_ext as dsx
from tests.support import trainer as support
from tests.support.engines import device, initialize, make_config, weights
from tests.support.models import build
from tests.support.trainer import BATCH, arguments, assert_same_training, auto_config, clean_state, train, unsharded
from tests.support.transformers import FAMILIES, collate, samples
from tests.support.versions import checkpointing

pytestmark = pytest.mark.every_stage

LLAMA = FAMILIES["llama"]


def lora(**options):
    return LoraConfig(**{"r": 2, "target_modules": ["q_proj", "up_proj"], "init_lora_weights": False, **options})


def with_lora():
    return get_peft_model(LLAMA(), lora())


def named(model, *parts):
    return [name for name, _ in model.named_parameters() if all(part in name for part in parts)]


def loss_with_a_reference_pass(model, batch):
    """As in DPO: the pass without adapters comes between forward and backward, and leaves every adapter thawed."""
    logits = model(**batch).logits
    with torch.no_grad(), getattr(model, "module", model).disable_adapter():
        reference = model(**batch).logits
    return (logits - reference - 1).square().mean()


class WithReferencePass(support.InOrderTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, **_):
        loss = loss_with_a_reference_pass(model, inputs)
        return (loss, {}) if return_outputs else loss


@pytest.mark.ranks(2)
def test_badam_with_a_reference_pass_and_the_best_model_at_the_end(tmp_path):
    model, data = build(with_lora), samples("llama", 6 * BATCH)
    start = support.start_weights(model)
    config = auto_config({"schedule": {"type": "badam", "every": 2, "order": "ascending"}})
    # The worst loss counts as the best, so that the end goes back to before the last layer had trained.
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    every = {"save_strategy": "steps", "save_steps": 3, "eval_strategy": "steps", "eval_steps": 3}
    with clean_state():
        args = arguments(tmp_path, config, 6, label_names=["labels"], **{checkpointing(): True}, **best, **every)
        trainer = train(model, args, data, WithReferencePass, eval_dataset=data[:4])
        trainer.save_model(tmp_path / "final")
    assert trainer.state.best_global_step == 3
    selections = [named(model, f"layers.{step // 2}.", "lora_") for step in range(6)]
    torch.distributed.barrier()
    for folder, steps in [("final", 3), ("checkpoint-6", 6)]:
        expected = unsharded(with_lora, start, data, selections[:steps], total=6, loss=loss_with_a_reference_pass)
        saved = PeftModel.from_pretrained(build(LLAMA), tmp_path / folder)
        assert_same_training(dict(saved.named_parameters()), expected, start)


@pytest.mark.ranks(2)
def test_set_adapter_in_mid_run_and_both_adapters_are_saved(tmp_path):
    def two_adapters():
        model = with_lora()
        model.add_adapter("second", lora())
        return model

    class Switches(TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            if state.global_step == 2:
                model.set_adapter("second")

    adapters = iter(["default"] * 2 + ["second"] * 2)

    def loss(model, batch):
        model.set_adapter(next(adapters))
        return model(**batch).loss

    model, data = build(two_adapters), samples("llama", 4 * BATCH)
    start = support.start_weights(model)
    with clean_state():
        train(model, arguments(tmp_path, auto_config({}), 4), data, callbacks=[Switches()]).save_model(tmp_path)
    torch.distributed.barrier()
    selections = [named(model, ".default.")] * 2 + [named(model, ".second.")] * 2
    expected = unsharded(two_adapters, start, data, selections, loss=loss)
    saved = PeftModel.from_pretrained(build(LLAMA), tmp_path)
    saved.load_adapter(tmp_path / "second", "second")
    assert_same_training(dict(saved.named_parameters()), expected, start)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("reentrant", [True, False])
def test_prompt_tuning_under_checkpointing(reentrant, tmp_path):
    def with_prompt():
        return get_peft_model(LLAMA(), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))

    model, data = build(with_prompt), samples("llama", 2 * BATCH)
    start = support.start_weights(model)
    recompute = {checkpointing(): True, f"{checkpointing()}_kwargs": {"use_reentrant": reentrant}}
    with clean_state():
        train(model, arguments(tmp_path, auto_config({}), 2, **recompute), data)
    assert_same_training(weights(model), unsharded(with_prompt, start, data, [["prompt_encoder"]] * 2), start)


@pytest.mark.every_stage(2)
@pytest.mark.ranks(2)
def test_an_adapter_added_in_mid_run():
    """On new modules too, which renames the weights that they wrap."""
    added = lora(target_modules=["q_proj", "v_proj"])
    model, plain = build(with_lora), build(with_lora).to(device())
    engine = initialize(model, make_config(), lambda params: torch.optim.SGD(params, lr=0.1))
    batch = collate(samples("llama", 4), device())
    for step in range(4):
        if step == 2:
            for candidate, seed in [(model, torch.distributed.get_rank()), (plain, 0)]:
                torch.manual_seed(seed)
                candidate.add_adapter("second", added)
                candidate.set_adapter("second")
        engine.backward(engine(**batch).loss)
        engine.step()
        plain(**batch).loss.backward()
        torch.optim.SGD(plain.parameters(), lr=0.1).step()
        plain.zero_grad()
        torch.testing.assert_close(weights(model), dict(plain.named_parameters()), atol=1e-6, rtol=0)
    assert [tensor.name for tensor in dsx.summary(engine).trainable] == named(model, ".second.")


@pytest.mark.ranks(2)
def test_a_reference_pass_leaves_a_selection_alone():
    model = build(with_lora)
    dsx.set_trainable(model, ["*layers.2.*lora_B*"])
    with model.disable_adapter():
        pass
    engine = initialize(model, make_config())
    for _ in range(2):
        engine.backward(loss_with_a_reference_pass(engine, collate(samples("llama", 2), device())))
        engine.step()
        assert [tensor.name for tensor in dsx.summary(engine).trainable] == named(model, "layers.2.", "lora_B")

    not_ours = build(with_lora).requires_grad_(False)
    with not_ours.disable_adapter():
        pass
    assert all(not_ours.get_parameter(name).requires_grad for name in named(not_ours, "lora_"))
