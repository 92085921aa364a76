"""How much of what BAdam learns at a low rate survives in bf16, with each ``drop_rounding``."""

import argparse
import logging
from typing import Any

import torch
import torch.distributed as dist
import transformers

import deepspeed_ext  # noqa: F401
from benchmarks import harness
from examples.common import python_reference, split_text

LENGTH = 64
UNSEEN, HELD_OUT = 40, 24  # sequences that are not trained on, and those of them that give the loss


def fall_in_loss(args: argparse.Namespace, bf16: bool, rounding: str) -> float:
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    training, unseen = split_text(tokenizer, python_reference(), LENGTH, UNSEEN)
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    block = {"schedule": {"type": "badam", "every": args.every}, "drop_rounding": rounding, "keep_gathered": "all"}
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.rate, fused=True)
    # Without dropout, the runs differ by their rounding alone.
    engine = harness.initialize(model.eval(), harness.config(block, bf16) | {"gradient_clipping": 1.0}, optimizer)
    before = mean_loss(engine, unseen[-HELD_OUT:])
    for batch in training[: args.steps * dist.get_world_size()].chunk(args.steps):
        engine.backward(own_loss(engine, batch))
        engine.step()
    after = mean_loss(engine, unseen[-HELD_OUT:])
    engine.destroy()
    return round(before - after, 4)


def own_loss(engine: Any, sequences: torch.Tensor) -> torch.Tensor:
    tokens = sequences[dist.get_rank() :: dist.get_world_size()].to(harness.device())
    return engine(input_ids=tokens, labels=tokens, use_cache=False).loss


@torch.no_grad()
def mean_loss(engine: Any, sequences: torch.Tensor) -> float:
    share = len(sequences[dist.get_rank() :: dist.get_world_size()]) / len(sequences)
    return harness.across_ranks(own_loss(engine, sequences).item() * share)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=48)
    parser.add_argument("--every", type=int, default=8, help="steps between two switches")
    parser.add_argument("--rate", type=float, default=1e-5)
    args = harness.start("rounding", parser)
    transformers.logging.disable_progress_bar()
    logging.getLogger("deepspeed_ext").setLevel(logging.WARNING)
    falls = {"fp32": fall_in_loss(args, False, "nearest")}
    with harness.fast_bf16():
        falls |= {f"bf16, {way}": fall_in_loss(args, True, way) for way in ("stochastic", "nearest")}
    harness.report(args.output, {"model": args.model, "fall_in_held_out_loss": falls})


if __name__ == "__main__":
    main()
