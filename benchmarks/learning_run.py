"""One fine-tuning run of the learning benchmark: a pretrained model learns a language that it hardly knows."""

import functools
import importlib.metadata
import logging
import random
import time
from dataclasses import dataclass
from typing import Any

import peft
import polib
import torch
import transformers

import deepspeed_ext as dsx
from benchmarks import harness

LENGTH = 64
SPLITS = {"tuning": 40, "held_out": 80}  # sequences that choose a learning rate, and others that give the reported loss
LAYERS = 3  # at a time; LoRA and importance get as much optimizer state as these need


@dataclass(frozen=True)
class Run:
    """The settings of a run, which name its result's file."""

    model: str
    language: str
    steps: int
    batch: int
    every: int
    method: str
    warmup: int
    rate: float
    seed: int


def translations(language: str) -> list[str]:
    """The messages of Django and Wagtail, as their volunteers have translated them. Neither package is imported."""
    files = [file for package in ("django", "wagtail") for file in importlib.metadata.files(package) or ()]
    catalogs = [polib.pofile(str(file.locate())) for file in files if file.match(f"locale/{language}/*/*.po")]
    messages = sorted({entry.msgstr for catalog in catalogs for entry in catalog} - {""})
    random.Random(0).shuffle(messages)
    return messages


@functools.cache
def splits(model: str, language: str) -> dict[str, torch.Tensor]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokens = torch.tensor(tokenizer("\n".join(translations(language)), verbose=False)["input_ids"], dtype=torch.long)
    sequences = tokens[: len(tokens) // LENGTH * LENGTH].view(-1, LENGTH)
    sizes = {**SPLITS, "training": len(sequences) - sum(SPLITS.values())}
    if sizes["training"] <= 0:
        raise ValueError(f"there are only {len(tokens):,} tokens in the language {language!r}")
    return dict(zip(sizes, sequences.split(list(sizes.values())), strict=True))


def train(run: Run) -> dict[str, Any]:
    """Every method sees the same tokens once, in the same order for the same seed."""
    began, text = time.process_time(), splits(run.model, run.language)
    if run.steps * run.batch > len(text["training"]):
        raise ValueError(f"the text lasts for {len(text['training']) // run.batch} steps, and not {run.steps}")
    order = torch.randperm(run.steps * run.batch, generator=torch.Generator().manual_seed(run.seed))
    engine, losses, state_bytes = _start(run, text["training"][order].unique()), [], 0
    for step, batch in enumerate(text["training"][order].view(run.steps, run.batch, LENGTH)):
        loss = _loss(engine, batch)
        engine.backward(loss)
        engine.step()
        losses.append(round(loss.item(), 4))
        if step % run.every == 0:
            state_bytes = max(state_bytes, dsx.summary(engine).state_bytes)
    result = {f"{name}_loss": _mean_loss(engine, text[name]) for name in SPLITS}
    engine.destroy()
    return result | {"state_bytes": state_bytes, "seconds": round(time.process_time() - began), "losses": losses}


def _start(run: Run, tokens_seen: torch.Tensor) -> Any:
    transformers.logging.disable_progress_bar()
    logging.getLogger("deepspeed_ext").setLevel(logging.WARNING)
    torch.manual_seed(run.seed)
    model = transformers.AutoModelForCausalLM.from_pretrained(run.model, dtype=torch.float32)
    layers = [f"model.layers.{index}" for index in range(model.config.num_hidden_layers)]
    budget = _elements(model, layers[:LAYERS])
    blocks = [layers[first : first + LAYERS] for first in range(0, len(layers), LAYERS)]
    importance = {"type": "importance", "fraction": budget / model.num_parameters()}
    schedules = {
        "BAdam": {"type": "badam", "blocks": blocks},
        "LISA": {"type": "lisa", "layers": LAYERS, "always": []},
        "importance": importance,
        "importance, even odds": importance | {"temperature": 1e9},
        "importance, temperature 0.25": importance | {"temperature": 0.25},
        "importance, norms always": importance | {"always": ["*norm"]},
        "importance, rows always": importance | {"always": {"model.embed_tokens.weight": tokens_seen.tolist()}},
        "LISA, embeddings always": {"type": "lisa", "layers": LAYERS},
    }
    block: dict[str, Any] = {"thaw_warmup_steps": run.warmup}
    if run.method in schedules:
        block["schedule"] = schedules[run.method] | {"every": run.every, "seed": run.seed}
    elif run.method == "LoRA":
        matrices = [param for param in model.model.layers.parameters() if param.dim() == 2]
        rank = budget // sum(sum(matrix.shape) for matrix in matrices)
        model = peft.get_peft_model(model, peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear"))
    config = {
        "train_micro_batch_size_per_gpu": run.batch,
        "gradient_clipping": 1.0,
        "zero_optimization": {"stage": 2, "reduce_bucket_size": 10**6, "deepspeed_ext": block},
    }
    trainable = [param for param in model.parameters() if param.requires_grad]
    optimizer = torch.optim.AdamW(trainable, lr=run.rate, weight_decay=0.0, fused=True)
    scheduler = transformers.get_linear_schedule_with_warmup(optimizer, run.steps // 20, run.steps)
    return harness.initialize(model, config, optimizer, scheduler)


def _elements(model: torch.nn.Module, modules: list[str]) -> int:
    return sum(param.numel() for name in modules for param in model.get_submodule(name).parameters())


def _loss(engine: Any, sequences: torch.Tensor) -> torch.Tensor:
    tokens = sequences.to(harness.device())
    return engine(input_ids=tokens, labels=tokens, use_cache=False).loss


@torch.no_grad()
def _mean_loss(engine: Any, sequences: torch.Tensor) -> float:
    return round(sum(_loss(engine, part).item() * len(part) for part in sequences.split(8)) / len(sequences), 4)
