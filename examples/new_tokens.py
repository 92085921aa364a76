"""Teach a pretrained model three new tokens, and leave everything that it knew bit for bit as it was.

    python examples/new_tokens.py

It loads the model sharded, adds the tokens, and trains only their rows, under weight decay, on two ranks. It then
resumes from a checkpoint on one rank, exports, and checks the result with plain transformers. It uses GPUs if there
are any, and then needs two.
"""

import argparse
import random
import subprocess
import sys
import warnings
from pathlib import Path
from pydoc_data.topics import topics

import torch
from common import run_on_ranks
from transformers import AutoModelForCausalLM, AutoTokenizer, logging

NEW_TOKENS = ["<|topic|>", "<|text|>", "<|end|>"]
BATCH_SIZE, LENGTH = 4, 32  # over all ranks

CONFIG = {
    "train_batch_size": BATCH_SIZE,
    "gradient_clipping": 1.0,
    "optimizer": {"type": "AdamW", "params": {"lr": 0.004, "weight_decay": 0.1, "torch_adam": True}},
    "zero_optimization": {"stage": 3, "deepspeed_ext": {}},
}


def make_batch(tokenizer, seed, device, rank=0, world_size=1):
    """This rank's share of some lines of Python's manual, marked up with the new tokens."""
    generator, texts = random.Random(seed), []
    for name in generator.sample(sorted(topics), BATCH_SIZE)[rank::world_size]:
        texts.append(f"<|topic|>{name}<|text|>{' '.join(topics[name].split()[4:12])}<|end|>")
    batch = tokenizer(texts, padding="max_length", truncation=True, max_length=LENGTH, return_tensors="pt").to(device)
    return {**batch, "labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}


def train(args):
    """Runs one phase of training. Every rank calls it."""
    import deepspeed

    import deepspeed_ext as dsx

    deepspeed.init_distributed(verbose=False)
    rank, world_size = torch.distributed.get_rank(), torch.distributed.get_world_size()

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    tokenizer.add_tokens(NEW_TOKENS, special_tokens=True)
    with deepspeed.zero.Init(config_dict_or_path=CONFIG):
        model = dsx.hf.from_pretrained(AutoModelForCausalLM, args.model)
    # Some models have spare rows, which the new tokens then take.
    dsx.hf.resize_token_embeddings(model, max(len(tokenizer), model.config.vocab_size))

    new_rows = tokenizer.convert_tokens_to_ids(NEW_TOKENS)
    tables = (model.get_input_embeddings(), model.get_output_embeddings())
    dsx.set_trainable(model, {name: new_rows for name, module in model.named_modules() if module in tables})

    engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=CONFIG)
    engine.eval()  # no dropout: with so few steps, its noise would hide the progress
    if args.phase == "resume":
        engine.load_checkpoint(args.output / "checkpoints")

    def say(message):
        if rank == 0:
            print(message, flush=True)

    def evaluate():
        with torch.no_grad():
            output = engine(**make_batch(tokenizer, "evaluation", engine.device))
        say(f"step {engine.global_steps:3d} on {world_size} rank(s): evaluation loss {output.loss:.4f}")
        return output

    say(f"training {dsx.num_parameters(model, only_trainable=True):,} of {dsx.num_parameters(model):,} parameters")
    output = evaluate()
    for step in range(1, args.steps + 1):
        engine.backward(engine(**make_batch(tokenizer, engine.global_steps, engine.device, rank, world_size)).loss)
        engine.step()
        if step % 4 == 0 or step == args.steps:
            output = evaluate()

    engine.save_checkpoint(args.output / "checkpoints")
    if rank == 0:
        tokenizer.save_pretrained(args.output / "model")
        torch.save(output.logits, args.output / "logits.pt")
    torch.distributed.barrier()  # otherwise gloo may abort a process that exits straight after a collective
    torch.distributed.destroy_process_group()


def check(args):
    """Checks the exported model with nothing but transformers."""
    original = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).state_dict()
    model = AutoModelForCausalLM.from_pretrained(args.output / "model")
    tokenizer = AutoTokenizer.from_pretrained(args.output / "model")

    new_rows = tokenizer.convert_tokens_to_ids(NEW_TOKENS)
    tables = (model.get_input_embeddings(), model.get_output_embeddings())
    for name, weight in model.named_parameters():
        old = original[name]
        is_table = model.get_submodule(name.rpartition(".")[0]) in tables
        rows = [row for row in range(len(old)) if not (is_table and row in new_rows)]
        if not torch.equal(weight[rows].view(torch.int32), old[rows].view(torch.int32)):
            sys.exit(f"{name} has changed")
        if is_table:
            print(f"{name}: all {len(rows):,} old rows are bit-identical")
    print("every other tensor is bit-identical")

    expected = torch.load(args.output / "logits.pt")
    with torch.no_grad():
        logits = model.to(expected.device)(**make_batch(tokenizer, "evaluation", expected.device)).logits
    torch.testing.assert_close(logits, expected)
    print(f"the exported model gives the engine's logits; largest difference {(logits - expected).abs().max():.1g}")


def launch(world_size, phase):
    if status := run_on_ranks(world_size, *sys.argv, f"--phase={phase}"):
        sys.exit(status)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a causal language model")
    parser.add_argument("--steps", type=int, default=8, help="steps before the checkpoint, and again after it")
    parser.add_argument("--output", type=Path, default=Path("output/new_tokens"))
    parser.add_argument("--phase", choices=["start", "resume"], help=argparse.SUPPRESS)
    args = parser.parse_args()
    logging.disable_progress_bar()
    warnings.filterwarnings("ignore", r"`torch\.distributed\..* is deprecated", FutureWarning)  # DeepSpeed's calls
    if args.phase:
        train(args)
        return
    launch(2, "start")
    launch(1, "resume")
    export = [sys.executable, "-m", "deepspeed_ext.cli", "export", args.output / "checkpoints", args.output / "model"]
    subprocess.run(export, check=True)
    check(args)


if __name__ == "__main__":
    main()
