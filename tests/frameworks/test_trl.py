"""TRL is imported inside the tests, so that only the ranks pay for it."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import Whitespace
from transformers import PreTrainedTokenizerFast

import deepspeed_ext as dsx
from tests.frameworks.support import assert_same_weights, moved
from tests.support.engines import device, initialize, make_config, optimizer_class, our_warnings, weights
from tests.support.models import build, seeded
from tests.support.trainer import ON_CPU, SETTINGS, assert_same_training, auto_config, clean_state, start_weights
from tests.support.transformers import FAMILIES, VOCABULARY, collate, samples

pytestmark = pytest.mark.every_stage


def tokenizer():
    words = Tokenizer(WordLevel({f"w{number}": number for number in range(VOCABULARY)}, "w0"))
    words.pre_tokenizer = Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="w2")


def preferences():
    from datasets import Dataset

    texts = torch.randint(3, VOCABULARY, (3, 16, 3), generator=seeded(0)).tolist()
    columns = [["".join(f" w{number}" for number in text) for text in column] for column in texts]
    return Dataset.from_dict(dict(zip(["prompt", "chosen", "rejected"], columns, strict=True)))


def with_lora():
    config = LoraConfig(r=2, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    return get_peft_model(FAMILIES["llama"](), config)


def dpo(directory, block, resume=None):
    """The weights before and after."""
    from trl import DPOConfig, DPOTrainer

    class Offline(DPOTrainer):
        def _send_telemetry(self):
            """A test reports to nobody."""

    model = build(with_lora)
    with clean_state():
        args = DPOConfig(
            output_dir=str(directory),
            use_cpu=ON_CPU,
            bf16=False,
            deepspeed=auto_config(block),
            max_steps=3,
            save_steps=2,
            per_device_train_batch_size=1,
            gradient_accumulation_steps=2,
            optim="adamw_torch",
            learning_rate=SETTINGS["lr"],
            adam_epsilon=SETTINGS["eps"],
            weight_decay=SETTINGS["weight_decay"],
            report_to=[],
            disable_tqdm=True,
        )
        trainer = Offline(model, args=args, train_dataset=preferences(), processing_class=tokenizer())
        assert set(model.peft_config) == {"default", "ref"}
        start = start_weights(model)
        trainer.train(resume_from_checkpoint=resume)
        assert isinstance(trainer.model_wrapped.optimizer, optimizer_class(trainer.model_wrapped))
        return start, weights(model)


@pytest.mark.every_stage(2)
@pytest.mark.ranks(2)
def test_dpo_with_a_reference_adapter_trains_only_the_selected_layer(tmp_path):
    block = {"trainable": ["*.layers.1.*.lora_*.default.*"]}
    with our_warnings() as warnings:
        start, end = dpo(tmp_path / "unbroken", block)
        _, resumed = dpo(tmp_path / "resumed", block, tmp_path / "unbroken" / "checkpoint-2")
    selected = {name for name in start if ".layers.1." in name and ".default." in name}
    assert len(selected) == 4
    assert moved(end, start) == selected
    assert_same_weights(resumed, end)
    assert warnings == [], warnings


@pytest.mark.ranks(2)
def test_generation_between_steps_removes_and_adds_deepspeeds_hooks():
    from accelerate import Accelerator, DeepSpeedPlugin
    from trl.models.utils import unwrap_model_for_generation

    prompt = collate(samples("llama", 2), device())["input_ids"]

    def run(block):
        model, config, generated = build(FAMILIES["llama"]), make_config(block), []
        model.model.layers[0].requires_grad_(False)
        start = start_weights(model)
        with clean_state():
            accelerator = Accelerator(deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=config, zero3_init_flag=False))
            engine = initialize(model, config)
            for _ in range(3):
                with unwrap_model_for_generation(engine, accelerator) as whole:
                    tokens = whole.generate(prompt, min_new_tokens=2, max_new_tokens=2, do_sample=False)
                generated.append(tokens.tolist())
                engine.backward(engine(input_ids=tokens, labels=tokens).loss)
                engine.step()
            before = weights(model)
            if block is not None:
                dsx.set_trainable(engine, ["model.layers.0"])
                with unwrap_model_for_generation(engine, accelerator):
                    pass
                engine.backward(engine(input_ids=prompt, labels=prompt).loss)
                engine.step()
                assert moved(weights(model), before) == {name for name in start if ".layers.0." in name}
        return start, before, generated

    start, ours, our_tokens = run({})
    _, plain, plain_tokens = run(None)
    assert our_tokens == plain_tokens
    assert_same_training(ours, plain, start)
