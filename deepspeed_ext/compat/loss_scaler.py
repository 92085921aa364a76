"""``LossScaler`` and ``DynamicLossScaler``."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Protocol

_SCALER_FIELDS = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


class LossScaler(Protocol):
    dynamic: bool


def loss_scaler_state(scaler: LossScaler) -> dict[str, Any] | None:
    """A static scale is a setting, so it has no state."""
    return {field: getattr(scaler, field) for field in _SCALER_FIELDS} if scaler.dynamic else None


def stage0_loss_scaler_state(saved: Mapping[str, Any]) -> dict[str, Any] | None:
    """From the ``state_dict`` of plain DeepSpeed's optimizer. In older releases it has no hysteresis."""
    if not saved.get("dynamic_loss_scale"):
        return None
    return {field: ({"cur_hysteresis": 1} | dict(saved))[field] for field in _SCALER_FIELDS}


def restore_loss_scaler(scaler: LossScaler, saved: Mapping[str, Any] | None) -> None:
    if saved is not None and scaler.dynamic:
        for field in _SCALER_FIELDS:
            setattr(scaler, field, saved[field])
