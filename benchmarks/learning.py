"""Held-out loss of full fine-tuning, BAdam, LISA and LoRA on a real model, and of both roundings in bf16."""

import argparse
import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import peft
import torch
import torch.distributed as dist
import transformers

import deepspeed_ext as dsx
from benchmarks import harness
from examples.common import python_reference, split_text

LENGTH = 64
TUNING, HELD_OUT = 16, 24  # sequences that choose a learning rate, and others that give the reported loss
POINTS = 4
RATES = [1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2]
FIRST_GUESS = {"full": 1e-4, "BAdam": 1e-4, "LISA": 1e-4, "LoRA": 3e-3}
LOW_RATE = 1e-5

Result = dict[str, Any]


class Experiment:
    """Owns the tokenized text and its splits, and trains a fresh model on it for each method and rate."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
        self.training, unseen = split_text(tokenizer, python_reference(), LENGTH, TUNING + HELD_OUT)
        self.tuning, self.held_out = unseen.split([TUNING, HELD_OUT])

    def run(self, method: str, rate: float, bf16: bool = False, rounding: str = "nearest") -> Result:
        engine, steps = self._start(method, rate, bf16, rounding), self.args.steps
        batches = self.training[: steps * dist.get_world_size()].chunk(steps)
        curve, state_bytes = {0: mean_loss(engine, self.held_out)}, 0
        for step, batch in enumerate(batches, 1):
            engine.backward(own_loss(engine, batch))
            engine.step()
            state_bytes = max(state_bytes, dsx.summary(engine).state_bytes)
            if step % (steps // POINTS) == 0:
                curve[step] = mean_loss(engine, self.held_out)
        result = {
            "rate": rate,
            "state_mb": round(harness.across_ranks(state_bytes) / 1e6, 1),
            "tuning_loss": mean_loss(engine, self.tuning),
            "held_out_loss": curve,
        }
        engine.destroy()
        if dist.get_rank() == 0:
            print(method, f"bf16, {rounding}" if bf16 else "fp32", result, flush=True)
        return result

    def _start(self, method: str, rate: float, bf16: bool, rounding: str) -> Any:
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_pretrained(self.args.model, dtype=torch.float32)
        block: dict[str, Any] = {"drop_rounding": rounding}
        if method == "LoRA":
            model = peft.get_peft_model(model, peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
        elif method == "BAdam":
            block["schedule"] = {"type": "badam", "every": self.args.every}
        elif method == "LISA":
            block["schedule"] = {"type": "lisa", "every": self.args.every, "layers": 2}
        config = harness.config(block, bf16) | {"gradient_clipping": 1.0}
        config["zero_optimization"]["stage3_param_persistence_threshold"] = 10**9  # the same maths, with less traffic
        optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=rate, fused=True)
        # Without dropout, runs differ by their method alone.
        return harness.initialize(model.eval(), config, optimizer)


def own_loss(engine: Any, sequences: torch.Tensor) -> torch.Tensor:
    tokens = sequences[dist.get_rank() :: dist.get_world_size()].to(harness.device())
    return engine(input_ids=tokens, labels=tokens, use_cache=False).loss


@torch.no_grad()
def mean_loss(engine: Any, sequences: torch.Tensor) -> float:
    share = len(sequences[dist.get_rank() :: dist.get_world_size()]) / len(sequences)
    return round(harness.across_ranks(own_loss(engine, sequences).item() * share), 4)


def at_best_rate(run: Callable[[float], Result], guess: float) -> Result:
    """Walk along ``RATES`` until both neighbours of the best are worse."""
    tried: dict[int, Result] = {}
    best = RATES.index(guess)
    while waiting := [index for index in (best, best + 1, best - 1) if index not in tried and 0 <= index < len(RATES)]:
        tried[waiting[0]] = run(RATES[waiting[0]])
        best = min(tried, key=lambda index: tried[index]["tuning_loss"])
    return {**tried[best], "tuning_loss": {RATES[index]: tried[index]["tuning_loss"] for index in sorted(tried)}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=48)
    parser.add_argument("--every", type=int, default=8, help="steps between two switches")
    args = harness.start("learning", parser)
    transformers.logging.disable_progress_bar()
    logging.getLogger("deepspeed_ext").setLevel(logging.WARNING)
    run = Experiment(args).run
    roundings = {"fp32": run("BAdam", LOW_RATE)}
    with harness.fast_bf16():
        roundings |= {f"bf16, {way}": run("BAdam", LOW_RATE, True, way) for way in ("nearest", "stochastic")}
    methods = {method: at_best_rate(partial(run, method), guess) for method, guess in FIRST_GUESS.items()}
    harness.report(args.output, {"model": args.model, "methods": methods, "roundings": roundings})


if __name__ == "__main__":
    main()
