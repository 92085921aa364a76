"""The forecast of a device's peak, activations included, is near what the simulated device counts."""

import gc

import pytest
import torch
import transformers as tf
from deepspeed.accelerator import get_accelerator

from deepspeed_ext.forecast.needs import Given, Job, Needs
from tests.support import ranks
from tests.support.engines import device, initialize

# The simulated device has no fused attention.
SIZES = {"vocab_size": 512, "num_hidden_layers": 4, "num_attention_heads": 2, "attn_implementation": "eager"}
DECODER = {**SIZES, "hidden_size": 128, "num_key_value_heads": 2}
BATCH, LENGTH = 2, 48
# Each model's block, and whether it has gradient checkpointing.
JOBS = {
    "llama": (
        lambda: tf.LlamaForCausalLM(tf.LlamaConfig(**DECODER, intermediate_size=352)),
        {"schedule": {"type": "columns", "fraction": 0.1}},
        False,
    ),
    "gpt2": (
        lambda: tf.GPT2LMHeadModel(tf.GPT2Config(**SIZES, n_embd=128, n_positions=LENGTH)),
        {"schedule": {"type": "badam", "every": 2, "order": "ascending"}},
        True,
    ),
    "mixtral": (
        lambda: tf.MixtralForCausalLM(
            tf.MixtralConfig(**DECODER, intermediate_size=64, experts_implementation="eager")
        ),
        {"trainable": ["*.experts[1,6]", "*.self_attn"]},
        False,
    ),
}


@pytest.mark.stages(1, 2, 3)
@pytest.mark.ranks(2, simulated=True)
@pytest.mark.parametrize("name", JOBS)
def test_it_is_within_a_fifth(name, monkeypatch):
    make, block, checkpointing = JOBS[name]
    limits = {"reduce_bucket_size": 128**2, "stage3_prefetch_bucket_size": 128**2, "stage3_max_reuse_distance": 0}
    zero = {"stage": ranks.stage, **limits, "stage3_param_persistence_threshold": 0, "deepspeed_ext": block}
    config = {"train_micro_batch_size_per_gpu": BATCH, "zero_optimization": zero}
    with torch.device("meta"):
        shapes = make()
    needs = Needs(shapes, Job(config, 2, checkpointing), Given(auto_dtype="fp32", sequence_length=LENGTH))
    forecast = needs.device

    # Off the CPU, transformers counts the experts' tokens in integers, which the device's CPU kernel refuses.
    monkeypatch.setattr(torch, "histc", lambda values, histc=torch.histc, **options: histc(values.float(), **options))
    gc.collect()
    accelerator, model = get_accelerator(), make().train()
    before = accelerator.memory_allocated()
    if checkpointing:
        model.gradient_checkpointing_enable()
    engine = initialize(model, config, torch.optim.AdamW)
    tokens = torch.randint(512, (BATCH, LENGTH)).to(device())
    for _ in range(2):
        accelerator.reset_peak_memory_stats()
        engine.backward(engine(input_ids=tokens, labels=tokens, use_cache=False).loss)
        engine.step()
    counted = accelerator.max_memory_allocated() - before
    print(f"{name}: forecast {forecast:,} with {needs.activations:,} of activations; counted {counted:,}")
    assert forecast == pytest.approx(counted, rel=0.2)
