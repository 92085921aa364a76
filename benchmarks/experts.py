"""Training 4 of each layer's 64 experts, beside full fine-tuning and PEFT's LoRA on the fused experts."""

import argparse
import statistics
from collections import defaultdict
from functools import partial
from typing import Any

import peft
import torch
import transformers

import deepspeed_ext as dsx
from benchmarks import harness

EXPERTS, CHOSEN = 64, (3, 22, 41, 60)
WAYS = ("4 experts", "full", "LoRA", "LoRA, plain")


def engine_for(way: str, stage: int) -> Any:
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "moe_intermediate_size": 128, "num_hidden_layers": 4, "vocab_size": 2048}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
    config = transformers.Qwen3MoeConfig(**sizes, **heads, num_experts=EXPERTS, num_experts_per_tok=6, use_cache=False)
    model: Any = transformers.Qwen3MoeForCausalLM(config)
    block: dict[str, Any] = {"trainable": {"*.experts": list(CHOSEN)}} if way == "4 experts" else {}
    if way.startswith("LoRA"):
        # PEFT adapts all experts of a fused tensor. This rank gives it about as many elements as the 4 experts have.
        targets = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
        model = peft.get_peft_model(model, peft.LoraConfig(r=7, target_modules=[], target_parameters=targets))
    settings = harness.config(None if way.endswith("plain") else block)
    settings["zero_optimization"] |= {"stage": stage, "reduce_bucket_size": 10**7}
    return harness.initialize(model, settings)


def measure(stage: int, args: argparse.Namespace) -> dict[str, Any]:
    # Plain ZeRO-3 raises in the backward of PEFT's LoRA on fused experts.
    ways = WAYS[:-1] if stage == 3 else WAYS
    engines = {way: engine_for(way, stage) for way in ways}
    samples = defaultdict(list)
    for _ in range(2 + args.repeats):
        for way, engine in engines.items():
            samples[way].append(harness.timed(partial(harness.train_step, engine, args.tokens)))
    times = {way: own[2:] for way, own in samples.items()}
    paired = {
        way: statistics.median(a / b for a, b in zip(times[WAYS[0]], times[way], strict=True)) for way in ways[1:]
    }
    summaries = {way: dsx.summary(engines[way]) for way in WAYS[:3]}
    state = {way: harness.across_ranks(summary.state_bytes) for way, summary in summaries.items()}
    share = summaries["4 experts"].trainable_elements / summaries["full"].trainable_elements
    return {
        "step_ms": harness.medians(times),
        "step_over": {way: round(ratio, 2) for way, ratio in paired.items()},
        "state_mb": {way: round(size / 1e6, 1) for way, size in state.items()},
        "state_over_share_of_full": round(state["4 experts"] / state["full"] / share, 3),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--tokens", type=int, default=256, help="on a rank in a step")
    args = harness.start("experts", parser)
    harness.report(args.output, {f"stage {stage}": measure(stage, args) for stage in (2, 3)})


if __name__ == "__main__":
    main()
