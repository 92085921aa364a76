"""Reads the pickles of plain DeepSpeed without running code that they choose."""

from __future__ import annotations

import importlib
import pickle
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ...errors import CheckpointError, name_some
from ...messages import clip
from ..format.data_classes import allowed_by_user, data_classes, how_to_allow, imported


def unpickle(path: Path) -> Any:
    """Loads a file, with its tensors mapped into memory."""
    stand_ins = _StandIns()
    with _allowing(data_classes() | _deepspeed_classes() | allowed_by_user() | stand_ins.makers()):
        try:
            return stand_ins.replace_in(torch.load(path, map_location="cpu", mmap=True, weights_only=True))
        except Exception as error:  # a pickle can raise anything
            raise CheckpointError(f"cannot read {path}: {_explain(path, error)}") from error


@contextmanager
def _allowing(by_name: dict[str, Any]) -> Iterator[None]:
    """Allows only these names in the block. torch's ``safe_globals`` would withdraw the user's names at its end."""
    before = torch.serialization.get_safe_globals()
    # NumPy's dtypes have classes of their own, which a pickle builds and does not name.
    dtypes: list[Any] = [type(np.dtype(code)) for code in np.typecodes["All"]]
    try:
        torch.serialization.clear_safe_globals()
        torch.serialization.add_safe_globals([*dtypes, *((value, name) for name, value in by_name.items())])
        yield
    finally:
        torch.serialization.clear_safe_globals()
        torch.serialization.add_safe_globals(before)


class _StandIns:
    """torch's safe loader fills only plain dicts and lists, so those stand in for a ``defaultdict`` or a ``deque``."""

    def __init__(self) -> None:
        self._real: dict[int, tuple[Any, Any]] = {}  # holds each stand-in, so that no other value gets its id
        self._visited: set[int] = set()

    def makers(self) -> dict[str, Callable[..., Any]]:
        return {
            "collections.defaultdict": lambda *arguments: self._note({}, defaultdict(*arguments)),
            "collections.deque": lambda *arguments: self._note([], deque(*arguments)),
        }

    def replace_in(self, value: Any) -> Any:
        if not self._real or torch.is_tensor(value) or callable(value):
            return value
        if type(value) is tuple:
            return tuple(map(self.replace_in, value))
        _, real = self._real.get(id(value), (None, value))
        if id(value) not in self._visited:
            self._visited.add(id(value))
            if isinstance(value, list):
                items = list(map(self.replace_in, value))
                real.clear()
                real.extend(items)
            else:
                entries = value if isinstance(value, dict) else getattr(value, "__dict__", {})
                for key, item in list(entries.items()):
                    (entries if real is value else real)[key] = self.replace_in(item)
        return real

    def _note(self, stand_in: Any, real: Any) -> Any:
        self._real[id(stand_in)] = stand_in, real
        return stand_in


def _explain(path: Path, error: Exception) -> str:
    if not isinstance(error, pickle.UnpicklingError):
        return str(error)
    with suppress(Exception):
        if names := sorted(torch.serialization.get_unsafe_globals_in_checkpoint(path)):
            return f"it holds {clip(name_some(names), 1000)}, and loading that could run code. {how_to_allow(names)}"
    return f"torch cannot load it with weights_only=True: {clip(str(error.__context__ or error))}"


def _deepspeed_classes() -> dict[str, Any]:
    """Returns the classes that DeepSpeed itself puts into a checkpoint. Each release has only some of them."""
    found: dict[str, Any] = {}
    for module, names in {
        "deepspeed.runtime.fp16.loss_scaler": "DynamicLossScaler LossScaleConfig LossScaleProfile LossScaler",
        "deepspeed.runtime.zero.config": "ZeroStageEnum",
        "deepspeed.utils.tensor_fragment": "fragment_address",
    }.items():
        importlib.import_module(module)
        found |= {f"{module}.{name}": imported(f"{module}.{name}") for name in names.split()}
    return {name: value for name, value in found.items() if value is not None}
