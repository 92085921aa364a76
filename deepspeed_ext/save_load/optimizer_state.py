"""Fitting saved optimizer state to this engine's optimizer, device and world size."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from ..checkpoint.reader import SavedState, Source
from ..errors import CheckpointError, name_some
from ..state.optimizer_traits import is_elementwise

WEIGHTS_ONLY = "pass load_optimizer_states=False to load the weights without it"

# They keep the same state, so a run can move between them, as it must when offload is turned on or off.
_ADAMS = {"Adam", "AdamW", "FusedAdam", "DeepSpeedCPUAdam"}
# Options that say how an optimizer computes, which is a matter of the machine and not of the run.
_IMPLEMENTATION = {"foreach", "fused", "capturable", "differentiable"}
# Options that not all of those Adams have, or understand alike.
_ADAM_VARIANT = {"amsgrad", "maximize", "bias_correction", "decoupled_weight_decay", "step"}


class OptimizerFit:
    """Translates one checkpoint's optimizer state. The constructor checks that this optimizer can carry on from it."""

    def __init__(self, source: Source, saved_groups: list[dict[str, Any]], optimizer: torch.optim.Optimizer) -> None:
        self._source = source
        self._optimizer = optimizer
        own, saved = type(optimizer).__name__, source.manifest.optimizer
        if saved is None:  # plain DeepSpeed records no class, so its options have to tell
            options = {key for group in saved_groups for key in group}
            same = options >= optimizer.defaults.keys() - _IMPLEMENTATION
            adam = options >= {"betas", "eps"} and not options.isdisjoint({"amsgrad", "bias_correction"})
        else:
            same, adam = saved == own, saved in _ADAMS
        if not same and not (adam and own in _ADAMS):
            raise self._refuse(f"is that of {saved or 'another optimizer'}, and the engine has {own}")
        if len(saved_groups) != len(optimizer.param_groups):
            raise self._refuse(f"has {len(saved_groups)} param groups, and the engine {len(optimizer.param_groups)}")
        numbers = [c.group for c in source.manifest.cohorts] + [p.group or 0 for p in source.manifest.parameters]
        if max(numbers) >= len(saved_groups):
            raise self._refuse("names a param group that it does not have")
        kept = _IMPLEMENTATION if same else _IMPLEMENTATION | _ADAM_VARIANT
        self._groups = [{k: v for k, v in group.items() if k not in {"params", *kept}} for group in saved_groups]

    def restore_groups(self) -> None:
        for group, saved in zip(self._optimizer.param_groups, self._groups, strict=True):
            for key, value in saved.items():
                if torch.is_tensor(group.get(key)):  # a learning rate on the device, which a scheduler may hold too
                    group[key].copy_(torch.as_tensor(value))
                else:
                    group[key] = value

    def merge(self, states: list[SavedState], names: Iterable[str]) -> SavedState:
        """The state for a rank whose elements were cut otherwise, from that of the ranks which had them."""
        first = states[0]
        scalars = [{key: _scalar(value) for key, value in state.other.items()} for state in states]
        alike = all(state.moments == first.moments for state in states) and (
            is_elementwise(self._optimizer) or all(other == scalars[0] for other in scalars)
        )
        if not alike or any(value is NotImplemented for value in scalars[0].values()):
            raise self._refuse(
                f"of {name_some(names)} is not laid out by element, so it fits only the "
                f"{self._source.manifest.world_size} shards that were saved"
            )
        return first

    def place(self, other: dict[str, Any], group: int, master: torch.Tensor, device: torch.device) -> dict[str, Any]:
        """State other than moments, where the optimizer expects it. ``device`` is where the cohort trains."""
        placed = {
            key: value.to(master.device if value.dim() else device, copy=True) if torch.is_tensor(value) else value
            for key, value in other.items()
        }
        step, options = other.get("step"), self._optimizer.param_groups[group]
        if step is not None and type(self._optimizer).__name__ in _ADAMS:
            in_torch = isinstance(self._optimizer, torch.optim.Adam | torch.optim.AdamW)
            placed["step"] = step = torch.as_tensor(step, dtype=torch.float32) if in_torch else int(step)
        if torch.is_tensor(step):
            placed["step"] = step.to(device if options.get("fused") or options.get("capturable") else "cpu", copy=True)
        return placed

    def _refuse(self, problem: str) -> CheckpointError:
        return CheckpointError(f"in {self._source.path}, the optimizer state {problem}; {WEIGHTS_ONLY}")


def _scalar(value: Any) -> Any:
    if torch.is_tensor(value) and not value.dim():
        return value.item()
    return value if value is None or isinstance(value, int | float | str) else NotImplemented
