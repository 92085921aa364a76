"""Fitting saved optimizer state to this engine's optimizer, device and world size."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from ...distributed.collectives import Group, broadcast_object
from ...errors import CheckpointError, name_some
from ...state.inner_optimizer import load_own_state, own_state
from ...state.nested import arrays_in, map_arrays
from ...state.optimizer_traits import is_known
from ...state.placement import Placement, placement_of
from ..format.object_state import from_plain
from ..storage.matching import WEIGHTS_ONLY
from ..storage.reader import SavedState, Source

# These classes keep the same state, so a run can move between them, as it must when offload is turned on or off.
_ADAMS = {"Adam", "AdamW", "FusedAdam", "DeepSpeedCPUAdam"}
# Options that say how an optimizer computes, which is a matter of the machine and not of the run.
_IMPLEMENTATION = {"foreach", "fused", "capturable", "differentiable"}
# Options that not all of those Adams have, or understand alike.
_ADAM_VARIANT = {"amsgrad", "maximize", "bias_correction", "decoupled_weight_decay", "step"}


class OptimizerFit:
    """Translates one checkpoint's optimizer state. The constructor checks that this optimizer can carry on from it."""

    def __init__(
        self,
        source: Source,
        engine_state: Mapping[str, Any],
        optimizer: Optimizer,
        first_groups: int,
        model: nn.Module | None = None,
        device: torch.device | None = None,
    ) -> None:
        """``first_groups`` is how many param groups the engine began with. Its masters are on ``device``."""
        saved_groups = engine_state["param_groups"]
        if source.manifest.version < 3:  # in those releases a schedule-free eval() left the weights in training mode
            saved_groups = [group | {"train_mode": True} if "train_mode" in group else group for group in saved_groups]
        self._source, self._model, self._device = source, model, device
        self._on_host = engine_state.get("scalars_on_host", {})
        self._optimizer = optimizer
        own, saved = type(optimizer).__name__, source.manifest.optimizer
        if saved is None:  # plain DeepSpeed records no class, so its options have to tell
            options = {key for group in saved_groups for key in group}
            same = options >= optimizer.defaults.keys() - _IMPLEMENTATION
            adam = options >= {"betas", "eps"} and not options.isdisjoint({"amsgrad", "bias_correction"})
        else:
            same, adam = saved == own, saved in _ADAMS
        if not same and not (adam and own in _ADAMS):
            raise self.refuse(f"is that of {saved or 'another optimizer'}, and the engine has {own}")
        # Groups that were added in mid-run come and go with the checkpoint. Others are the script's, and must match.
        alike = engine_state.get("first_groups", len(saved_groups)) <= first_groups <= len(saved_groups)
        if not alike and len(saved_groups) != len(optimizer.param_groups):
            raise self.refuse(f"has {len(saved_groups)} param groups, and the engine {len(optimizer.param_groups)}")
        numbers = [c.group for c in source.manifest.cohorts] + [p.group or 0 for p in source.manifest.parameters]
        if max(numbers) >= len(saved_groups):
            raise self.refuse("names a param group that it does not have")
        kept = _IMPLEMENTATION if same else _IMPLEMENTATION | _ADAM_VARIANT
        self._groups, self._left_out = saved_groups, {"params", *kept}
        self._own_state = engine_state.get("optimizer") if same else None
        self.lacks_own_state = self._own_state is None and type(optimizer).state_dict is not Optimizer.state_dict
        if self._own_state is not None:
            self._restored(self._own_state, "optimizer", own_state(optimizer), optimizer)
        for group in self._restored(saved_groups, "param_groups", optimizer.param_groups, optimizer):
            for key, default in optimizer.defaults.items():
                if isinstance(default, tuple) and isinstance(group.get(key), tuple) and len(group[key]) != len(default):
                    raise self.refuse(f"has {key}={group[key]}, and this optimizer takes {len(default)} of them")

    def options_of(self, group: int) -> dict[str, Any]:
        """The options that a param group will have after the load. Objects among them are not rebuilt."""
        own = self._optimizer.param_groups
        return (own[group] if group < len(own) else {}) | self._groups[group]

    def share(self, group: Group) -> None:
        """Takes rank 0's options and own state. Call it on every rank."""
        self._groups, self._own_state = broadcast_object(group, (self._groups, self._own_state))

    def drop_own_arrays(self) -> list[str]:
        """Leaves out the arrays that the optimizer kept by other keys than its parameters, and returns those keys."""
        if not isinstance(self._own_state, dict) or not isinstance(by_key := self._own_state.get("state"), dict):
            return []
        kept = {key: value for key, value in by_key.items() if not arrays_in(value)}
        self._own_state = self._own_state | {"state": kept}
        return [str(key) for key in by_key if key not in kept]

    def restore_groups(self, trial: Optimizer | None = None) -> None:
        """Restores the param groups and the optimizer's own ``state_dict``, in ``trial`` if that copy is given."""
        optimizer = self._optimizer if trial is None else trial
        del optimizer.param_groups[len(self._groups) :]
        while len(optimizer.param_groups) < len(self._groups):
            optimizer.add_param_group({"params": []})
        if self._own_state is not None:
            before = [dict(group) for group in optimizer.param_groups]
            saved = self._restored(self._own_state, "optimizer", own_state(optimizer), optimizer)
            if self._device is not None and isinstance(saved, dict) and "state" in saved:
                # torch moves only the state that it finds under a parameter.
                saved["state"] = map_arrays(saved["state"], lambda array: array.to(self._device))
            try:
                load_own_state(optimizer, saved)
            except Exception as error:
                raise self.refuse(f"makes this optimizer's load_state_dict raise {error!r}") from error
            for group, old in zip(optimizer.param_groups, before, strict=True):
                # The load has replaced the options. Put the old tensors back, since a scheduler may hold them.
                group.update(
                    {key: value for key, value in old.items() if key in _IMPLEMENTATION or torch.is_tensor(value)}
                )
        groups = self._restored(self._groups, "param_groups", optimizer.param_groups, optimizer)
        for group, options in zip(optimizer.param_groups, groups, strict=True):
            for key, value in options.items():
                if key in self._left_out:
                    continue
                if torch.is_tensor(group.get(key)):  # a learning rate on the device, which a scheduler may hold too
                    group[key].copy_(torch.as_tensor(value))
                else:
                    group[key] = value

    def with_objects(self, state: SavedState) -> SavedState:
        """Rebuilds the objects that the optimizer kept for a parameter, such as a projector."""
        other = self._restored(state.other, "the optimizer's state", None, self._optimizer)
        return SavedState(state.moments, other)

    def merge(self, states: list[SavedState], names: Iterable[str]) -> SavedState:
        """Returns one state for a shard that was saved by several ranks. Raises if their states cannot be joined."""
        first = states[0]
        scalars = [{key: _scalar(value) for key, value in state.other.items()} for state in states]
        alike = all(state.moments == first.moments for state in states) and (
            placement_of(self._optimizer) is Placement.ELEMENTS or all(other == scalars[0] for other in scalars)
        )
        if not alike or any(value is NotImplemented for value in scalars[0].values()):
            raise self.refuse(
                f"of {name_some(names)} is not laid out by element, so it fits only the "
                f"{self._source.manifest.world_size} shards that were saved"
            )
        return first

    def place(self, other: dict[str, Any], group: int, master: torch.Tensor, device: torch.device) -> dict[str, Any]:
        """Moves state other than moments to where the optimizer expects it. The cohort trains on ``device``."""
        placed = dict(map_arrays(other, lambda array: array.to(master.device, copy=True)))
        stepper = getattr(self._optimizer, "aux_optimizer", None) or self._optimizer  # DeepSpeed's Muon has an Adam
        in_torch = isinstance(stepper, torch.optim.Adam | torch.optim.AdamW)
        if "step" in other and type(stepper).__name__ in _ADAMS and (in_torch or is_known(stepper)):
            placed["step"] = torch.as_tensor(other["step"], dtype=torch.float32) if in_torch else int(other["step"])
        for key, value in placed.items():
            if torch.is_tensor(value) and not value.dim():
                placed[key] = value.to("cpu" if self._belongs_on_host(key, group) else device, copy=True)
        return placed

    def _belongs_on_host(self, key: str, group: int) -> bool:
        """Tells where a scalar belongs. For an unknown optimizer, follow the saving run if it trained on a device."""
        if key in self._on_host and not is_known(self._optimizer):
            return self._on_host[key]
        options = self._optimizer.param_groups[group]
        on_device = options.get("fused") or options.get("capturable") or isinstance(self._optimizer, torch.optim.ASGD)
        return key.partition("@")[0] in ("step", "mu_product") and not on_device

    def _restored(self, saved: Any, where: str, live: Any, optimizer: Optimizer) -> Any:
        return from_plain(saved, where, live, optimizer, self._model)

    def refuse(self, problem: str) -> CheckpointError:
        return CheckpointError(f"in {self._source.path}, the optimizer state {problem}; {WEIGHTS_ONLY}")


def _scalar(value: Any) -> Any:
    if torch.is_tensor(value) and not value.dim():
        return value.item()
    return value if value is None or isinstance(value, int | float | str) else NotImplemented
