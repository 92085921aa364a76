"""Stops an optimizer that no engine with our block has taken over, before its step ignores what was asked for.

Every loop ends in the ``step`` of a torch optimizer, whether it is Trainer's, Accelerate's, Lightning's or a script's.
Our engines pass, because their inner optimizers hold master weights and never the model's own parameters.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import nn

from ..config import BLOCK_PATH
from ..errors import ConfigError
from ..given_block import BLOCK_VARIABLE, is_given
from ..state.optimizer_traits import guard_every_step

_block_was_used = False


@functools.cache
def refuse_marked(mark: str, describe: Callable[[nn.Parameter], str]) -> None:
    """From now on, no optimizer may step a parameter that requires a gradient and has this attribute set."""

    def check(optimizer: torch.optim.Optimizer) -> None:
        for group in optimizer.param_groups:
            for param in group["params"]:
                if vars(param).get(mark) and param.requires_grad:
                    raise ConfigError(
                        f"{describe(param)}, which {type(optimizer).__name__} would ignore, because no DeepSpeed "
                        f"engine has taken it over. Train with a DeepSpeed config that has a {BLOCK_PATH} block; for "
                        "Trainer, pass it as TrainingArguments(deepspeed=...)"
                    )

    guard_every_step(check)


@functools.cache
def refuse_unused_block() -> None:
    """From now on, no optimizer may step while a block is given that no engine of this process has used."""

    def check(optimizer: torch.optim.Optimizer) -> None:
        if not _block_was_used and is_given():
            raise ConfigError(
                f"--block or {BLOCK_VARIABLE} gives a block, but {type(optimizer).__name__} is about to train without "
                "DeepSpeed, so everything would train. Give the job a DeepSpeed config"
            )

    guard_every_step(check)


def note_that_block_was_used() -> None:
    """The process may have further models, with plain optimizers of their own."""
    global _block_was_used
    _block_was_used = True
