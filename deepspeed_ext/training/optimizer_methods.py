"""Serves the inner optimizer's own methods that use its parameters between steps, such as a schedule-free ``eval``.

The param groups are empty between steps, so such a method would do nothing. While one runs, the groups fill as soon as
it looks into them, and what it has changed then reaches the weights. A method that does not look costs nothing and does
not communicate, which matters because Trainer calls ``train`` before every micro-batch.
"""

from __future__ import annotations

import inspect
from collections import UserDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ContextDecorator, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from ..errors import DeepSpeedExtError, UnsupportedError
from ..runtime.context import Runtime
from ..state.inner_optimizer import Method, hand_over, nested_optimizers
from ..state.placement import added_methods, words_in


class OptimizerMethods:
    """Takes over every public method that the optimizer's class adds to torch's. Call those on every rank."""

    def __init__(self, runtime: Runtime) -> None:
        self._backend, self._state, self._offloaded, self._window, self._coordinator, self._condition = runtime
        self._is_inside = False
        self.names = list(added_methods(self._state.optimizer))
        """The methods of the outermost optimizer."""
        for part in nested_optimizers(self._state.optimizer).values():
            for name in added_methods(part):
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
        result, _ = self._run(operation, method, partial(method, *args, **kwargs))
        return self._around(operation, method, result) if isinstance(result, ContextDecorator) else result

    @contextmanager
    def _around(self, operation: str, method: Method, manager: Any) -> Iterator[Any]:
        """A method under ``contextmanager`` does its work later, in two halves."""
        value, has_filled = self._run(operation, method, manager.__enter__)
        with ExitStack() as stack:
            stack.push(lambda *error: self._run(operation, method, partial(manager.__exit__, *error), has_filled)[0])
            yield value

    def _run(self, operation: str, method: Method, work: Callable[[], Any], fills: bool = False) -> tuple[Any, bool]:
        """Returns the result, and whether the groups were filled. With ``fills`` they are from the start."""
        optimizer, is_filled, tracks = self._state.optimizer, False, torch.is_grad_enabled()
        waiting = [(group, group["params"]) for group in optimizer.param_groups]  # which the script may have added
        state = vars(optimizer).get("state")

        def fill() -> None:
            nonlocal is_filled
            if not is_filled:
                is_filled = True
                stop_watching()
                stack.enter_context(self._editing(operation, method))

        def stop_watching() -> None:
            if isinstance(vars(optimizer).get("state"), _WatchedState):
                vars(optimizer)["state"] = state

        try:
            # Evaluation may run in inference mode, whose tensors must not become state.
            with (
                self.inside_a_call(),
                torch.inference_mode(False),
                torch.set_grad_enabled(tracks),
                ExitStack() as stack,
            ):
                for group, _ in waiting:
                    group["params"] = _Unfilled(group, fill)
                if state is not None:
                    vars(optimizer)["state"] = _WatchedState(state, fill)
                if fills:
                    fill()
                return work(), is_filled
        finally:
            stop_watching()
            for group, params in waiting:
                if is_filled or isinstance(group["params"], _Unfilled):
                    group["params"] = params

    @contextmanager
    def _editing(self, operation: str, method: Method) -> Iterator[None]:
        coordinator, state = self._coordinator, self._state
        with coordinator.vote(operation):
            self._condition.require_sound()
            if self._window.is_open and "grad" in words_in(inspect.unwrap(method).__code__):
                raise UnsupportedError(
                    f"{operation} reads gradients, which under ZeRO only the optimizer's step gets. Do that work "
                    "inside step, or use safe_get_full_grad"
                )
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


class _WatchedState(UserDict[Any, Any]):
    """Stands for the optimizer's ``state``, whose keys are another way to the parameters."""

    def __init__(self, state: dict[Any, Any], fill: Callable[[], None]) -> None:
        self.data, self._fill = state, fill

    def __getitem__(self, key: Any) -> Any:
        return self.data[key]

    def __iter__(self) -> Iterator[Any]:
        self._fill()
        return iter(list(self.data))


def _through(operation: str, methods: OptimizerMethods, original: Method) -> Method:
    return partial(methods.call, operation, original)
