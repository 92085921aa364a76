"""Fine-tune a pretrained language model under ZeRO, and export the result as an adapter. It starts its own ranks."""

import argparse
import logging
import sys
import warnings
from pathlib import Path

import deepspeed
import peft
import torch
import torch.distributed as dist
import transformers
from common import MODEL, default_ranks, launched, python_reference, run_on_ranks, split_text
from rich.console import Console
from rich.filesize import decimal
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn

import deepspeed_ext as dsx
from deepspeed_ext import cli

HELD_OUT_BATCHES = 4


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--model", default=MODEL, help="a causal language model: a name on the hub, or a folder")
    parser.add_argument("--text", type=Path, help="a UTF-8 text file, in place of Python's language reference")
    parser.add_argument("--steps", type=int, default=24, help="optimizer steps")
    parser.add_argument("--schedule", choices=("columns", "importance", "badam"), default="columns", help="the method")
    parser.add_argument("--fraction", type=float, default=0.05, help="the share of the model that trains at a time")
    parser.add_argument("--every", type=int, help="steps between two switches; blocks take 4, and columns never switch")
    parser.add_argument("--lr", type=float, default=1e-3, help="learning rate")
    parser.add_argument("--length", type=int, default=128, help="tokens in a sequence")
    parser.add_argument("--batch", type=int, default=1, help="sequences on a rank in a step")
    parser.add_argument("--ranks", type=int, default=default_ranks(), help="processes")
    parser.add_argument("--bf16", action="store_true", help="train in bfloat16, which is slow on most CPUs")
    parser.add_argument("--stage", type=int, choices=range(4), default=3, help="the ZeRO stage")
    parser.add_argument("--keep-gathered", default="all", help="at stage 3, how much stays whole: 0, 200MB, all")
    parser.add_argument("--save", type=Path, help="a folder for the whole fine-tuned model")
    parser.add_argument("--output", type=Path, default=Path("output/demo"), help="for the checkpoint and the adapter")
    args = parser.parse_args()
    if min(args.steps, 1 if args.every is None else args.every, args.batch, args.ranks, args.length - 1) < 1:
        parser.error("--steps, --every, --batch and --ranks are at least 1, and --length at least 2")
    try:
        args.text = args.text.read_text(encoding="utf-8-sig") if args.text else python_reference()
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {args.text}: {error}")
    return args


def make_config(args: argparse.Namespace) -> dict:
    schedule = {"type": args.schedule, "every": args.every or (None if args.schedule == "columns" else 4)}
    schedule |= {} if args.schedule == "badam" else {"fraction": args.fraction}
    return {
        "train_micro_batch_size_per_gpu": args.batch,
        "bf16": {"enabled": args.bf16},
        "zero_optimization": {
            "stage": args.stage,
            "deepspeed_ext": {
                "schedule": schedule,
                "keep_gathered": args.keep_gathered,
            },
        },
    }


def loss_on(engine, sequences: torch.Tensor) -> torch.Tensor:
    """The loss on this rank's share of the sequences."""
    tokens = sequences[dist.get_rank() :: dist.get_world_size()].to(engine.device)
    return engine(input_ids=tokens, labels=tokens, use_cache=False).loss


@torch.no_grad()
def held_out_loss(engine, sequences: torch.Tensor) -> float:
    engine.eval()
    loss = torch.stack([loss_on(engine, batch) for batch in sequences.chunk(HELD_OUT_BATCHES)]).mean()
    dist.all_reduce(loss)
    engine.train()
    return loss.item() / dist.get_world_size()


def main(args: argparse.Namespace) -> None:
    deepspeed.init_distributed(verbose=False)
    console = Console(quiet=dist.get_rank() != 0, highlight=False, markup=False)
    warnings.simplefilter("ignore", FutureWarning)  # torch's, about the collectives that DeepSpeed calls
    transformers.logging.disable_progress_bar()
    logging.getLogger("deepspeed_ext").handlers[0].emit = lambda record: console.print(record.getMessage())

    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    batch = args.batch * dist.get_world_size()
    training, held_out = split_text(tokenizer, args.text, args.length, HELD_OUT_BATCHES * batch)
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=make_config(args))

    before, largest = held_out_loss(engine, held_out), dsx.summary(engine)
    with Progress(*Progress.get_default_columns(), MofNCompleteColumn(), TimeElapsedColumn(), console=console) as bar:
        for step in bar.track(range(args.steps), description="Training"):
            engine.backward(loss_on(engine, training[torch.arange(step * batch, (step + 1) * batch) % len(training)]))
            engine.step()
            largest = max(largest, dsx.summary(engine), key=lambda summary: summary.state_bytes)
    after, final = held_out_loss(engine, held_out), dsx.summary(engine)

    full = round(largest.state_bytes * largest.total_elements / largest.trainable_elements)
    console.print(f"\nHeld-out loss     {before:.3f} before, {after:.3f} after")
    if final.switches:
        console.print(
            f"Time per switch   {1e3 * final.switch_seconds / final.switches:.1f} ms ({final.switches} switches)"
        )
    console.print(
        f"Optimizer memory  {decimal(largest.state_bytes)} a rank; full fine-tuning needs {decimal(full)} "
        "(gradients, masters and moments)",
        soft_wrap=True,
    )
    if args.stage == 3:
        console.print(f"Kept gathered     {decimal(final.gathered_bytes)} a rank")
    if args.save:
        dsx.hf.save_pretrained(model, args.save)
        if dist.get_rank() == 0:
            tokenizer.save_pretrained(args.save)
    engine.save_checkpoint(args.output / "run", tag="final", exclude_frozen_parameters=True)
    dist.barrier()  # otherwise gloo may abort a process that exits straight after a collective
    dist.destroy_process_group()


def export_and_load(args: argparse.Namespace) -> int:
    """Writes the adapter, and measures it as plain PEFT loads it."""
    adapter = args.output / "adapter"
    if status := cli.main(["export", str(args.output / "run"), str(adapter), "--as-adapter", "--base", args.model]):
        return status
    transformers.logging.disable_progress_bar()
    base = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    model, tokenizer = (
        peft.PeftModel.from_pretrained(base, adapter),
        transformers.AutoTokenizer.from_pretrained(args.model),
    )
    _, held_out = split_text(tokenizer, args.text, args.length, HELD_OUT_BATCHES * args.batch * args.ranks)
    with torch.no_grad():
        losses = [model(input_ids=batch, labels=batch).loss for batch in held_out.chunk(HELD_OUT_BATCHES)]
    print(f"Held-out loss     {torch.stack(losses).mean():.3f} with {adapter} loaded by plain PEFT")
    return 0


if __name__ == "__main__":
    arguments = parse_arguments()
    if launched():
        main(arguments)
    else:
        sys.exit(run_on_ranks(arguments.ranks, *sys.argv) or export_and_load(arguments))
