"""The errors and the warning category of the package."""

import warnings
from collections.abc import Iterable

import torch


class DeepSpeedExtError(Exception):
    """Base of every error that the package raises on purpose."""


class ConfigError(DeepSpeedExtError):
    """The ``deepspeed_ext`` block, or an argument that mirrors one of its keys, is wrong."""


class UnsupportedError(DeepSpeedExtError):
    """A DeepSpeed feature, version or optimizer that would give wrong results here."""


class SelectionError(DeepSpeedExtError):
    """A selection is malformed or does not fit the model."""


class SwitchError(DeepSpeedExtError):
    """The trainable set or its state cannot be changed as asked."""


class RankMismatchError(DeepSpeedExtError):
    """The ranks made different requests in a collective call."""


class CheckpointError(DeepSpeedExtError):
    """A checkpoint cannot be written, or is damaged, or does not fit the model."""


class OutOfMemoryError(DeepSpeedExtError, torch.OutOfMemoryError):
    """Some rank ran out of memory. Code that catches torch's error catches this one, on every rank."""


class SwitchOutOfMemoryError(SwitchError, OutOfMemoryError):
    """Some rank ran out of memory in a switch."""


class DeepSpeedExtWarning(UserWarning):
    """Training goes on, but probably not as its author meant."""


def warn(message: str) -> None:
    warnings.warn(message, DeepSpeedExtWarning, stacklevel=2)


def name_some(names: Iterable[str], limit: int = 8) -> str:
    """Join names for a message, which must stay readable when there are thousands."""
    listed = list(names)
    shown = ", ".join(listed[:limit])
    return shown if len(listed) <= limit else f"{shown} and {len(listed) - limit} more"
