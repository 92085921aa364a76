"""Serves the inner optimizer's own methods that use its parameters between steps, such as a schedule-free ``eval``.

The param groups are empty between steps, so such a method would do nothing. While one runs, the groups fill as soon as
it looks into them, and what it has changed then reaches the weights. A method that does not look costs nothing and does
not communicate, which matters because Trainer calls ``train`` before every micro-batch.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

from ..errors import DeepSpeedExtError
from ..runtime.context import Runtime
from ..state.inner_optimizer import Method, hand_over, nested_optimizers


class OptimizerMethods:
    """Takes over every public method that the optimizer's class adds to torch's. Call those on every rank."""

    def __init__(self, runtime: Runtime) -> None:
        self._backend, self._state, self._offloaded, _, self._coordinator, self._condition = runtime
        self._is_inside = False
        self.names = _added_methods(self._state.optimizer)
        """The methods of the outermost optimizer."""
        for part in nested_optimizers(self._state.optimizer).values():
            for name in _added_methods(part):
                hand_over(part, name, self, partial(_through, f"the optimizer's {name}()"))

    @property
    def is_running(self) -> bool:
        return not self._condition.stopped

    @contextmanager
    def inside_a_call(self) -> Iterator[None]:
        """The optimizer may call its own methods, and those calls are left alone."""
        self._is_inside = True
        try:
            yield
        finally:
            self._is_inside = False

    def call(self, operation: str, method: Method, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_inside:
            return method(*args, **kwargs)
        groups, is_filled = list(self._state.optimizer.param_groups), False
        waiting = [group["params"] for group in groups]  # what the script has added, and no vote has seen yet

        tracks = torch.is_grad_enabled()

        def fill() -> None:
            nonlocal is_filled
            if not is_filled:
                is_filled = True
                stack.enter_context(self._editing(operation))

        try:
            # Evaluation may run in inference mode, whose tensors must not become state.
            with (
                self.inside_a_call(),
                torch.inference_mode(False),
                torch.set_grad_enabled(tracks),
                ExitStack() as stack,
            ):
                for group in groups:
                    group["params"] = _Unfilled(group, fill)
                return method(*args, **kwargs)
        finally:
            for group, params in zip(groups, waiting, strict=True):
                if is_filled or isinstance(group["params"], _Unfilled):
                    group["params"] = params

    @contextmanager
    def _editing(self, operation: str) -> Iterator[None]:
        coordinator, state = self._coordinator, self._state
        with coordinator.vote(operation):
            self._condition.require_sound()
            self._offloaded.reload()
        try:
            with self._condition.damaged_until_done(f"{operation} failed"), coordinator.together(operation):
                with state.updater.editing():
                    yield
                coordinator.confirm()
        except DeepSpeedExtError as error:
            raise type(error)(f"{error}. Load a checkpoint before you train on") from error
        self._backend.publish_weights(state.by_shard(state.active))


class _Unfilled(Sequence[torch.Tensor]):
    """Stands in a group for its parameters until they are used."""

    def __init__(self, group: dict[str, Any], fill: Callable[[], None]) -> None:
        self._group, self._fill = group, fill

    def __len__(self) -> int:
        self._fill()
        return len(self._group["params"])

    def __getitem__(self, index: Any) -> Any:
        self._fill()
        return self._group["params"][index]


def _through(operation: str, methods: OptimizerMethods, original: Method) -> Method:
    return partial(methods.call, operation, original)


def _added_methods(optimizer: Optimizer) -> list[str]:
    names = (name for name in dir(type(optimizer)) if not name.startswith("_") and not hasattr(Optimizer, name))
    return [name for name in names if inspect.isfunction(inspect.getattr_static(type(optimizer), name))]
