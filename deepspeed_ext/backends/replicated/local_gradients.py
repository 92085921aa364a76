"""This rank's gradients, from backward until they are reduced."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from ... import compat
from ...runtime.window import GradientWindow
from ..buckets import Entry
from ..parameter_hooks import hook_parameter


class LocalGradients:
    """Owns the hooks of the trainable parameters, and the sums that ``param.grad`` cannot hold.

    Such sums are those of packed parts, and of a window that adds up in a wider dtype than the weights'.
    """

    def __init__(
        self,
        window: GradientWindow,
        dtype_of: Callable[[nn.Parameter], torch.dtype],
        on_gradient: Callable[[nn.Parameter], None],
    ) -> None:
        self.entries: dict[nn.Parameter, Entry] = {}
        self._window = window
        self._dtype_of = dtype_of
        self._on_gradient = on_gradient
        self._sums: dict[nn.Parameter, torch.Tensor] = {}
        self._handles: dict[nn.Parameter, list[RemovableHandle]] = {}

    def watch(self, entries: Iterable[Entry]) -> None:
        """Hooks exactly these parameters. One that was hooked before keeps its gradient."""
        self.entries = {entry.param: entry for entry in entries}
        for param in self._handles.keys() - self.entries.keys():
            for handle in self._handles.pop(param):
                handle.remove()
            self._sums.pop(param, None)
            param.grad = None
        for param in self.entries.keys() - self._handles.keys():
            self._handles[param] = hook_parameter(param, self._window, self._before_gradient, self._after_gradient)

    def has(self, param: nn.Parameter) -> bool:
        return param.grad is not None or param in self._sums

    def add_computed(self, param: nn.Parameter, packed: torch.Tensor) -> None:
        self._add(param, packed.detach().to(param.dtype).reshape(-1))

    def set_aside(self, param: nn.Parameter) -> None:
        """Move ``param.grad`` into a sum, if that is smaller or more exact."""
        if self.entries[param].packed or self._dtype_of(param) != param.dtype:
            self._add(param, self._take_grad(param))

    def take(self, param: nn.Parameter) -> torch.Tensor | None:
        """All that has been added up, flat and laid out as it is sent. The caller may overwrite it."""
        if param not in self._sums:
            return self._take_grad(param)
        self._add(param, self._take_grad(param))
        return self._sums.pop(param)

    def multiply(self, factor: float) -> None:
        for gradient in (*self._sums.values(), *(param.grad for param in self.entries)):
            if gradient is not None:
                gradient.mul_(factor)

    def peek(self, param: nn.Parameter) -> torch.Tensor:
        """All that has been added up for the trainable part, flat. The gradient stays where it is."""
        entry, parts = self.entries[param], []
        if param.grad is not None:
            parts.append(entry.trainable_part(param.grad.detach().to_dense().reshape(-1)))
        if param in self._sums:
            parts.append(self._sums[param] if entry.packed else entry.trainable_part(self._sums[param]))
        return sum(parts[1:], parts[0])

    def put(self, param: nn.Parameter, packed: torch.Tensor, in_grad: bool) -> None:
        """Add what ``peek`` gave, in the place where a backward would have left it, or else to ``param.grad``."""
        entry, packed = self.entries[param], packed.to(param.device, copy=True)
        if not in_grad and (entry.packed or self._dtype_of(param) != param.dtype):
            self._add(param, packed if entry.packed else entry.padded(packed))
        else:
            whole = entry.padded(packed).to(param.dtype).view_as(param)
            param.grad = whole if param.grad is None else param.grad + whole

    def discard(self, params: Iterable[nn.Parameter] | None = None) -> None:
        for param in self.entries if params is None else params:
            self._sums.pop(param, None)
            param.grad = None

    def _take_grad(self, param: nn.Parameter) -> torch.Tensor | None:
        if param.grad is None:
            return None
        entry, flat = self.entries[param], param.grad.detach().to_dense().contiguous().view(-1)
        if entry.packed:
            flat = entry.trainable_part(flat)
        param.grad = None
        return flat

    def _add(self, param: nn.Parameter, flat: torch.Tensor | None) -> None:
        if flat is not None:
            self._sums[param] = self._sums[param].add_(flat) if param in self._sums else flat.to(self._dtype_of(param))

    def _before_gradient(self, param: nn.Parameter, gradient: torch.Tensor | None) -> None:
        if gradient is None:  # backward has worked out only the packed part, and torch may not call the other hook
            self._after_gradient(param)

    def _after_gradient(self, param: nn.Parameter) -> None:
        if self.has(param) and compat.is_gradient_complete(param):
            self._on_gradient(param)
