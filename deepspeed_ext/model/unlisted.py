"""Parameters that require a gradient at ``initialize`` and that the optimizer was not given. PyTorch leaves them be."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any
from weakref import WeakSet

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from ..errors import UnsupportedError
from ..state.optimizer_traits import guard_every_step
from .requires_grad import set_flag, with_gradient_output

_of_all_engines: WeakSet[Unlisted] = WeakSet()


class Unlisted:
    """Keeps their flags off, so that no gradient is computed for them and setting a flag is an ordinary thaw.

    Their modules' outputs still require a gradient. A reentrant checkpoint or a fused loss may depend on that.
    """

    def __init__(self, model: nn.Module, params: Iterable[nn.Parameter]) -> None:
        self.params = set(params)
        self._hooks: dict[nn.Module, RemovableHandle] = {}
        for module in model.modules() if self.params else ():
            if self._is_in(module):
                self._hooks[module] = module.register_forward_hook(_keep_graph)
        for param in self.params:
            set_flag(param, False)
        if self.params:
            _of_all_engines.add(self)
            _refuse_other_optimizers()

    def forget(self, params: Iterable[nn.Parameter]) -> None:
        """A selection or a thaw has decided about these parameters, so they are no longer unlisted."""
        if self.params:
            self.params.difference_update(params)
            for module in [module for module in self._hooks if not self._is_in(module)]:
                self._hooks.pop(module).remove()

    def give_back(self, params: Iterable[nn.Parameter]) -> None:
        """Turns the flags of the unlisted ones among these parameters on again."""
        own = self.params.intersection(params)
        for param in own:
            set_flag(param, True)
        self.forget(own)

    def _is_in(self, module: nn.Module) -> bool:
        return not self.params.isdisjoint(module.parameters(recurse=False))


def _keep_graph(_module: nn.Module, _inputs: Any, output: Any) -> Any:
    return with_gradient_output(output)


@functools.cache
def _refuse_other_optimizers() -> None:
    def check(optimizer: torch.optim.Optimizer) -> None:
        params = [param for group in optimizer.param_groups for param in group["params"]]
        if any(not unlisted.params.isdisjoint(params) for unlisted in _of_all_engines):
            raise UnsupportedError(
                f"this {type(optimizer).__name__} has parameters of an engine's model that the engine's optimizer was "
                "not given, and they get no gradient. Give them to that optimizer in a param group of their own, or "
                "keep them outside the model"
            )

    guard_every_step(check)
