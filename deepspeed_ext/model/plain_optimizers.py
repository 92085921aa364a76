"""Stops an optimizer that no engine with our block has taken over, before its step ignores what was asked for.

Every loop ends in the ``step`` of a torch optimizer, whether it is Trainer's, Accelerate's, Lightning's or a script's.
Our engines pass, because their inner optimizers hold master weights and never the model's own parameters.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ..config.block import BLOCK_PATH
from ..config.given import BLOCK_VARIABLE, is_given
from ..errors import ConfigError
from ..state.optimizer_traits import guard_every_step

Finder = Callable[[nn.Module, set[int]], str | None]
"""Says what a record on the module asks for any of the parameters with these ids, if anything."""

_watches: weakref.WeakSet[_Watch] = weakref.WeakSet()
_block_was_used = False


@functools.cache
def refuse_marked(mark: str, describe: Callable[[nn.Parameter], str]) -> None:
    """From now on, no optimizer may step a parameter that requires a gradient and has this attribute set."""

    def check(optimizer: torch.optim.Optimizer) -> None:
        for group in optimizer.param_groups:
            for param in group["params"]:
                if vars(param).get(mark) and param.requires_grad:
                    raise _ignored(describe(param), optimizer)

    guard_every_step(check)


def refuse_recorded(module: nn.Module, key: str, find: Finder) -> None:
    """As ``refuse_marked``, for a record on a module. It also covers parameters that a load or an adapter brings.

    It holds for the module and its deep copies, as long as they have the attribute ``key``.
    """
    if not isinstance(vars(module).get(key), _Watch):
        vars(module)[key] = _Watch(module, find)
        _guard_watched_modules()


class _Watch:
    """Lives on a module, so that ``deepcopy`` enlists the module's copy too."""

    def __init__(self, module: nn.Module, find: Finder) -> None:
        self._module, self._find = weakref.ref(module), find
        _watches.add(self)

    def request_for(self, ids: set[int]) -> str | None:
        return None if (module := self._module()) is None else self._find(module, ids)

    def __deepcopy__(self, memo: dict[int, Any]) -> _Watch | None:
        copied = memo.get(id(self._module()))
        return _Watch(copied, self._find) if isinstance(copied, nn.Module) else None

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()  # a pickle keeps the marks on parameters, and must open without this package


@functools.cache
def _guard_watched_modules() -> None:
    passed: weakref.WeakKeyDictionary[torch.optim.Optimizer, set[int]] = weakref.WeakKeyDictionary()

    def check(optimizer: torch.optim.Optimizer) -> None:
        stepped = {id(param) for group in optimizer.param_groups for param in group["params"] if param.requires_grad}
        # The modules are searched only when an optimizer has new parameters. A later request marks those that it has.
        if new := stepped - passed.setdefault(optimizer, set()):
            for watch in list(_watches):
                if request := watch.request_for(new):
                    raise _ignored(request, optimizer)
            passed[optimizer] |= new

    guard_every_step(check)


def _ignored(request: str, optimizer: torch.optim.Optimizer) -> ConfigError:
    return ConfigError(
        f"{request}, which {type(optimizer).__name__} would ignore, because no DeepSpeed engine has taken it over. "
        f"Train with a DeepSpeed config that has a {BLOCK_PATH} block; for Trainer, pass it as "
        "TrainingArguments(deepspeed=...)"
    )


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
