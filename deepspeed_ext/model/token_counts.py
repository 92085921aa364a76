"""Counts the tokens that reach each expert on this rank, without padding. The host never waits for the device."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from ..compat import current_device
from ..errors import ConfigError
from ..selection.experts import ExpertLayer

_MASK = "attention_mask"


class TokenCounts:
    """Owns the hooks and the counts. Counts are pending until ``keep``."""

    @torch.inference_mode(False)
    def __init__(self, model: nn.Module, layers: Sequence[ExpertLayer], before: TokenCounts | None) -> None:
        """It takes over the counts of ``before``, if that had as many experts."""
        self._experts = [layer.count for layer in layers]
        self._pending = torch.zeros(sum(self._experts), dtype=torch.int64, device=current_device())
        self._kept: torch.Tensor = (
            before._kept if before and before._experts == self._experts else self._pending.clone()
        )
        self.is_paused = False
        self._masks: dict[nn.Module, Any] = {}
        self._handles: list[RemovableHandle] = []
        for layer, counts in zip(layers, self._pending.split(self._experts), strict=True):
            if (holder := _mask_holder(model, layer.path)) not in self._masks:
                self._masks[holder] = None
                self._hook(holder, self._note_mask)
            real_tokens = partial(self._real_tokens, holder)
            if layer.members:
                listed = _ListedExperts(layer, counts, real_tokens)
                self._hook(model.get_submodule(layer.path.rpartition(".")[0]), listed.before_router)
                for index, (path, _) in layer.members.items():
                    self._hook(model.get_submodule(path), partial(listed.before_expert, index))
            else:
                self._hook(model.get_submodule(layer.path), partial(_count_fused, counts, real_tokens))

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    def keep(self) -> None:
        self._kept += self._pending
        self.forget_pending()

    def forget_pending(self) -> None:
        self._pending.zero_()

    def take(self) -> list[list[int]]:
        """Returns the counts that were kept, by layer, and begins again."""
        counts = [own.tolist() for own in self._kept.cpu().split(self._experts)]
        self._kept.zero_()
        return counts

    def _hook(self, module: nn.Module, count: Callable[[nn.Module, tuple[Any, ...], dict[str, Any]], None]) -> None:
        @torch.compiler.disable
        def hook(called: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            # A reentrant checkpoint runs its forward without gradients too, but also turns forward-mode ones off.
            trains = torch.is_grad_enabled() or not (
                torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled()
            )
            is_recomputed = torch._C._current_graph_task_id() != -1
            if called is module and trains and not is_recomputed and not self.is_paused:
                with torch.no_grad():
                    count(called, args, kwargs)

        self._handles.append(module.register_forward_pre_hook(hook, with_kwargs=True))

    def _note_mask(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._masks[module] = (
            dict(zip(inspect.signature(module.forward).parameters, args, strict=False)) | kwargs
        ).get(_MASK)

    def _real_tokens(self, holder: nn.Module, count: int) -> torch.Tensor:
        """1 for each of ``count`` tokens, and 0 for padding."""
        mask = self._masks[holder]
        if torch.is_tensor(mask) and mask.dim() == 2 and mask.numel() == count:
            return (mask.reshape(-1) != 0).to(self._pending)
        return self._pending.new_ones(count)


def _mask_holder(model: nn.Module, path: str) -> nn.Module:
    """The innermost transformers model around the experts, or else the model. Layers get another mask."""
    names = path.split(".")
    around = (model.get_submodule(".".join(names[:depth])) for depth in range(len(names) - 1, 0, -1))
    return next((own for own in around if any(cls.__name__ == "PreTrainedModel" for cls in type(own).__mro__)), model)


def _tensors(args: tuple[Any, ...], kwargs: dict[str, Any], floating: bool) -> list[torch.Tensor]:
    return [own for own in (*args, *kwargs.values()) if torch.is_tensor(own) and own.is_floating_point() == floating]


def _count_fused(
    counts: torch.Tensor, real_tokens: Callable[[int], torch.Tensor], _: nn.Module, args: Any, kwargs: Any
) -> None:
    """Fused experts are called with the indices of each token's experts."""
    for indices in _tensors(args, kwargs, floating=False)[:1]:
        indices = indices.reshape(-1, indices.shape[-1] if indices.dim() > 1 else 1).long()
        weights = real_tokens(len(indices))[:, None] * ((indices >= 0) & (indices < len(counts)))
        counts.index_add_(0, indices.clamp(0, len(counts) - 1).flatten(), weights.flatten())


class _ListedExperts:
    """An expert of a list gets copies of its tokens' hidden states, so padding is recognised by those values."""

    def __init__(self, layer: ExpertLayer, counts: torch.Tensor, real_tokens: Callable[[int], torch.Tensor]) -> None:
        self._layer, self._counts, self._real_tokens = layer, counts, real_tokens
        self._tokens = self._with_all_tokens = 0
        self._known: tuple[torch.Tensor, torch.Tensor] | None = None
        """The tokens' hashes in ascending order, and the running count of the real tokens among them."""

    def before_router(self, _: nn.Module, args: Any, kwargs: Any) -> None:
        self._known, self._tokens, self._with_all_tokens = None, 0, 0
        for hidden in _tensors(args, kwargs, floating=True)[:1]:
            hashes, order = _hashes(hidden).sort()
            real = self._real_tokens(len(hashes))[order].cumsum(0)
            self._known, self._tokens = (hashes, torch.cat([real.new_zeros(1), real])), len(hashes)

    def before_expert(self, index: int, _: nn.Module, args: Any, kwargs: Any) -> None:
        for hidden in _tensors(args, kwargs, floating=True)[:1]:
            hashes = _hashes(hidden)
            self._with_all_tokens += len(hashes) == self._tokens > 0
            if self._with_all_tokens == self._layer.count:
                raise ConfigError(f"every expert of {self._layer.path} gets every token, so none can be preferred")
            if self._known is None:
                self._counts[index] += len(hashes)
                return
            # Tokens with equal states go to the same experts, so each counts as the share of them that is real.
            low, high = (torch.searchsorted(self._known[0], hashes, side=side) for side in ("left", "right"))
            shares = torch.where(high > low, (self._known[1][high] - self._known[1][low]).double() / (high - low), 1.0)
            self._counts[index] += shares.sum().round().long()


def _hashes(hidden: torch.Tensor) -> torch.Tensor:
    """One number for each token. Integer sums do not depend on their order, or on the other tokens."""
    bits = hidden.detach().flatten(0, -2) if hidden.dim() > 1 else hidden.detach()[None]
    bits = bits[:, :256].float().contiguous().view(torch.int32).long()
    return (bits * torch.arange(1, 2 * bits.shape[1], 2, device=bits.device).pow(3)).sum(1)
