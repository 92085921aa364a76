"""The methods of the learning benchmark, each within a budget of trainable elements."""

from collections.abc import Callable
from typing import Any

import peft
import torch
from torch import nn

EVERY, WARMUP = 10, 5  # steps, for the schedules over blocks

SCORING = ("q_proj", "k_proj", "query_key_value")  # the matrices that make attention scores

# Each changes one thing in the method that its name begins with. They are tried in the first job, with one seed.
VARIATIONS = ["columns, norms", "columns, token rows", "LoRA, token rows", "columns, unequal", "columns, with rows"]


def set_up(method: str, model: Any, fraction: float, tokens: torch.Tensor, seed: int) -> tuple[Any, dict[str, Any]]:
    """Returns the model to train, and the ``deepspeed_ext`` block."""
    name, _, variation = method.partition(", ")
    budget, stack = int(fraction * model.num_parameters()), f"{model.base_model_prefix}.layers"
    layers = [f"{stack}.{index}" for index in range(model.config.num_hidden_layers)]
    matrices = {key: p for key, p in model.get_submodule(stack).named_parameters(stack) if p.dim() == 2}
    always: dict[str, Any] = {}
    if variation == "norms":
        always = {f"{stack}.*norm": None}
    elif variation == "token rows":
        always, spent = _frequent_rows(model, tokens, budget // 10)
        budget -= spent
    elif variation == "no QK":
        matrices = {key: matrix for key, matrix in matrices.items() if key.split(".")[-2] not in SCORING}
    if name == "full":
        return model, {}
    if name == "LoRA":
        rank = budget // sum(sum(matrix.shape) for matrix in matrices.values())
        targets = [key.removesuffix(".weight") for key in matrices]
        model = peft.get_peft_model(model, peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=targets))
        return model, {"trainable": {"*.lora_*": None, **always}}
    if variation == "unequal":  # twice the share for the last matrix of each MLP
        return model, _drawn(matrices, budget, lambda _, inputs: (1, 2 if inputs > model.config.hidden_size else 1))
    if variation == "with rows":  # rows where the output is wider than the input
        return model, _drawn(matrices, budget, lambda rows, columns: (int(rows <= columns), 1))
    if name == "columns":
        keys = {"fraction": fraction, "blocks": [list(matrices)], "always": always or None, "seed": seed}
        return model, {"schedule": {"type": "columns", **keys}}
    count = max(budget // sum(param.numel() for param in model.get_submodule(layers[0]).parameters()), 1)
    schedule = {
        "BAdam": {"type": "badam", "blocks": [layers[first : first + count] for first in range(0, len(layers), count)]},
        "LISA": {"type": "lisa", "layers": count, "always": []},
        "importance": {"type": "importance", "fraction": fraction},
    }[name]
    return model, {"schedule": {**schedule, "every": EVERY, "seed": seed}, "thaw_warmup_steps": WARMUP}


def _frequent_rows(model: Any, tokens: torch.Tensor, most: int) -> tuple[dict[str, Any], int]:
    """The embedding rows of the text's most frequent tokens, and their size."""
    table, (distinct, counts) = model.get_input_embeddings().weight, tokens.unique(return_counts=True)
    rows = distinct[counts.argsort(descending=True, stable=True)[: most // table.shape[1]]]
    name = next(key for key, param in model.named_parameters() if param is table)
    return {name: rows.tolist()}, len(rows) * table.shape[1]


def _drawn(
    matrices: dict[str, nn.Parameter], budget: int, plan: Callable[[int, int], tuple[int, int]]
) -> dict[str, Any]:
    """``plan`` gives a matrix's dimension and its relative share, from its shape."""
    plans = {name: plan(*matrix.shape) for name, matrix in matrices.items()}
    unit = budget / sum(plans[name][1] * matrix.numel() for name, matrix in matrices.items())
    trainable = []
    for name, (dim, share) in plans.items():
        size = matrices[name].shape[dim]
        chosen = torch.randperm(size)[: int(unit * share * size)].tolist()
        trainable.append(f"{name}[{':, ' * dim}{','.join(map(str, chosen))}]")
    return {"trainable": trainable}
