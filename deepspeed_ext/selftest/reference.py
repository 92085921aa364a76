"""What the package promises, in plain PyTorch: every element has its own optimizer state and step count."""

from __future__ import annotations

import copy
from collections.abc import Mapping

import torch

from ..config.block import ExtConfig
from .settings import ADAM

Tensors = Mapping[str, torch.Tensor]


class _Elements:
    """Those of one tensor that have joined together. PyTorch steps the whole tensor, and only they count."""

    def __init__(self, mask: torch.Tensor, weight: torch.Tensor, warmup_steps: int) -> None:
        self.mask, self.master = mask, weight.to(torch.float32, copy=True).requires_grad_()
        self._optimizer = torch.optim.AdamW([self.master], **ADAM)
        self._warmup_steps, self._steps = warmup_steps, 0

    def only(self, mask: torch.Tensor) -> _Elements:
        part = copy.deepcopy(self)
        part.mask = self.mask & mask
        return part

    def step(self, gradient: torch.Tensor) -> None:
        self._steps += 1
        self._optimizer.param_groups[0]["lr"] = ADAM["lr"] * min(1, self._steps / max(self._warmup_steps, 1))
        self.master.grad = gradient
        self._optimizer.step()


class ReferenceOptimizer:
    """Owns whole masters and moments, on the host."""

    def __init__(self, block: ExtConfig, clipping: float) -> None:
        self._keeps, self._warmup_steps = block.on_switch != "drop", block.thaw_warmup_steps
        self._clipping, self._has_stepped = clipping, False
        self._active: dict[str, list[_Elements]] = {}
        self._kept: dict[str, list[_Elements]] = {}

    def train(self, masks: Tensors, weights: Tensors) -> None:
        """From now on exactly the masked elements train. Those without state start from the weights."""
        for name, mask in masks.items():
            with_state = [*self._active.get(name, ()), *self._kept.get(name, ())]
            self._active[name] = [one.only(mask) for one in with_state if (one.mask & mask).any()]
            self._kept[name] = [one.only(~mask) for one in with_state if self._keeps and (one.mask & ~mask).any()]
            fresh = mask.clone()
            for one in with_state:
                fresh &= ~one.mask
            if fresh.any():
                self._active[name].append(_Elements(fresh, weights[name], self._warmup_steps * self._has_stepped))

    def step(self, gradients: Tensors) -> dict[str, torch.Tensor]:
        """The gradients are zero outside the masks. Returns the masters, which are zero there too."""
        norm = torch.stack([gradient.double().norm() for gradient in gradients.values()]).norm()
        factor = min(1.0, self._clipping / (float(norm) + 1e-6)) if self._clipping else 1.0
        masters = {name: torch.zeros_like(gradient) for name, gradient in gradients.items()}
        for name, gradient in gradients.items():
            for one in self._active[name]:
                one.step(gradient * factor)
                masters[name] = torch.where(one.mask, one.master.detach(), masters[name])
        self._has_stepped = True
        return masters
