"""What the examples share: starting their own ranks, and real text that needs no download."""

import os
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch

MODEL = "HuggingFaceTB/SmolLM2-135M"


def launched() -> bool:
    return "RANK" in os.environ


def run_on_ranks(ranks: int, *command: str) -> int:
    """Run a Python script on this machine under torchrun, and return its exit status."""
    launcher = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"  # DeepSpeed looks for ninja there
    threads = str(max((os.cpu_count() or 1) // ranks, 1))
    environment = {"OMP_NUM_THREADS": threads, **os.environ, "PATH": path}
    return subprocess.call([sys.executable, "-m", *launcher, *command], env=environment)


def default_ranks() -> int:
    return min(torch.cuda.device_count(), 2) or 2


def python_reference() -> str:
    """Python's language reference, from the standard library, without the paragraphs that its topics repeat."""
    return "\n\n".join(dict.fromkeys(paragraph for text in topics.values() for paragraph in text.split("\n\n")))


def split_text(tokenizer, text: str, length: int, held_out: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Shuffled sequences of tokens to train on, and ``held_out`` others."""
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"], dtype=torch.long)
    count = len(tokens) // length
    if count < 2 * held_out:
        sys.exit(f"The text has {len(tokens):,} tokens, and at least {2 * held_out * length:,} are needed.")
    sequences = tokens[: count * length].view(count, length)
    sequences = sequences[torch.randperm(count, generator=torch.Generator().manual_seed(0))]
    return sequences[held_out:], sequences[:held_out]
