"""One fine-tuning run of the learning benchmark: a pretrained model learns a language that it hardly knows."""

import contextlib
import functools
import importlib.metadata
import logging
import random
import time
from dataclasses import dataclass
from pydoc_data.topics import topics
from typing import Any

import polib
import torch
import transformers

import deepspeed_ext as dsx
from benchmarks import harness, learning_methods

LENGTH, BATCH = 64, 2
SPLITS = {"tuning": 40, "held_out": 80}  # sequences that choose a learning rate, and others that give the reported loss
ENGLISH = 40  # sequences


@dataclass(frozen=True)
class Job:
    """What is learnt. ``fraction`` is the share of the model's elements that may have optimizer state."""

    model: str
    languages: tuple[str, ...]
    steps: int
    fraction: float
    bf16: bool
    cuts_vocabulary: bool = False
    """Keeps only the tokens of the texts, for a model that would otherwise be mostly vocabulary."""


JOBS = {
    "smollm": Job("HuggingFaceTB/SmolLM2-135M", ("hu",), 200, 0.1, bf16=True),
    # This model's loss nearly doubles in bf16.
    "pythia": Job("EleutherAI/pythia-70m", ("hu", "pl"), 500, 0.02, bf16=False, cuts_vocabulary=True),
    "blocks": Job("HuggingFaceTB/SmolLM2-135M", ("hu",), 200, 0.079, bf16=False),  # room for 3 of the 30 layers
}


@dataclass(frozen=True)
class Run:
    """The settings of a run, which name its result's file."""

    job: str
    method: str
    rate: float
    seed: int
    steps: int


def translations(languages: tuple[str, ...]) -> list[str]:
    """The messages of Django and Wagtail, as their volunteers have translated them. Neither package is imported."""
    files = [file for package in ("django", "wagtail") for file in importlib.metadata.files(package) or ()]
    found = [file for file in files if any(file.match(f"locale/{language}/*/*.po") for language in languages)]
    messages = sorted({entry.msgstr for file in found for entry in polib.pofile(str(file.locate()))} - {""})
    random.Random(0).shuffle(messages)
    return messages


@functools.cache
def splits(job: Job) -> dict[str, torch.Tensor]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(job.model)

    def sequences(texts: list[str]) -> torch.Tensor:
        tokens = torch.tensor(tokenizer("\n".join(texts), verbose=False)["input_ids"], dtype=torch.long)
        return tokens[: len(tokens) // LENGTH * LENGTH].view(-1, LENGTH)

    foreign, english = sequences(translations(job.languages)), sequences([topics[key] for key in sorted(topics)])
    sizes = {**SPLITS, "training": len(foreign) - sum(SPLITS.values())}
    if sizes["training"] < job.steps * BATCH:
        raise ValueError(f"the text lasts for {sizes['training'] // BATCH} steps, and not {job.steps}")
    own = dict(zip(sizes, foreign.split(list(sizes.values())), strict=True))
    return own | {"english": english[:: len(english) // ENGLISH][:ENGLISH]}


def train(run: Run) -> dict[str, Any]:
    """Every method sees the same tokens once, in the same order for the same seed."""
    began, job = time.process_time(), JOBS[run.job]
    model, text = _load(job, run.seed)
    order = torch.randperm(run.steps * BATCH, generator=torch.Generator().manual_seed(run.seed))
    batches = text["training"][order].view(run.steps, BATCH, LENGTH)
    model, block = learning_methods.set_up(run.method, model, job.fraction, batches, run.seed)
    engine, losses, state_bytes = _start(model, block, run), [], 0
    is_slow = job.bf16 and not torch.cpu._is_avx512_bf16_supported()
    with harness.fast_bf16() if is_slow else contextlib.nullcontext():
        for step, batch in enumerate(batches):
            loss = _loss(engine, batch)
            engine.backward(loss)
            engine.step()
            losses.append(round(loss.item(), 4))
            if step % learning_methods.EVERY == 0:
                state_bytes = max(state_bytes, dsx.summary(engine).state_bytes)
        result = {f"{name}_loss": _mean_loss(engine, text[name]) for name in (*SPLITS, "english")}
    engine.destroy()
    return result | {"state_bytes": state_bytes, "seconds": round(time.process_time() - began), "losses": losses}


def _load(job: Job, seed: int) -> tuple[Any, dict[str, torch.Tensor]]:
    transformers.logging.disable_progress_bar()
    logging.getLogger("deepspeed_ext").setLevel(logging.WARNING)
    torch.manual_seed(seed)
    model, text = transformers.AutoModelForCausalLM.from_pretrained(job.model, dtype=torch.float32), splits(job)
    if not job.cuts_vocabulary:
        return model, text
    tokens = torch.cat(list(text.values())).unique()
    for table in (model.get_input_embeddings(), model.get_output_embeddings()):
        table.weight = torch.nn.Parameter(table.weight.detach()[tokens])
    model.config.vocab_size = len(tokens)
    return model, {name: torch.searchsorted(tokens, own.contiguous()) for name, own in text.items()}


def _start(model: Any, block: dict[str, Any], run: Run) -> Any:
    config = {
        "train_micro_batch_size_per_gpu": BATCH,
        "gradient_clipping": 1.0,
        "bf16": {"enabled": JOBS[run.job].bf16},
        "zero_optimization": {"stage": 2, "reduce_bucket_size": 10**6, "deepspeed_ext": block},
    }
    trainable = [param for param in model.parameters() if param.requires_grad]
    optimizer = torch.optim.AdamW(trainable, lr=run.rate, weight_decay=0.0, fused=True)
    scheduler = transformers.get_linear_schedule_with_warmup(optimizer, run.steps // 20, run.steps)
    return harness.initialize(model, config, optimizer, scheduler)


def _loss(engine: Any, sequences: torch.Tensor) -> torch.Tensor:
    tokens = sequences.to(harness.device())
    return engine(input_ids=tokens, labels=tokens, use_cache=False).loss


@torch.no_grad()
def _mean_loss(engine: Any, sequences: torch.Tensor) -> float:
    return round(sum(_loss(engine, part).item() * len(part) for part in sequences.split(8)) / len(sequences), 4)
