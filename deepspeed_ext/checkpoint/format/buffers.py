"""Saves and loads a model's "other state": its persistent buffers and extra state."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import _IncompatibleKeys

from .object_state import from_plain, holds_objects, to_plain


def other_state(model: nn.Module) -> dict[str, Any]:
    names = dict(model.named_parameters(remove_duplicate=False))
    params = set(map(id, names.values()))
    entries = model.state_dict(keep_vars=True).items()
    return {name: value for name, value in entries if id(value) not in params and name not in names}


def plain_other_state(model: nn.Module) -> dict[str, Any]:
    """Returns the other state, with the objects in the modules' extra state turned into plain data."""
    return {
        name: value if torch.is_tensor(value) else to_plain(value, name, _owner(model, name), model)
        for name, value in other_state(model).items()
    }


def with_objects(model: nn.Module, saved: Mapping[str, Any]) -> dict[str, Any]:
    """Rebuilds the objects that ``plain_other_state`` turned into plain data."""
    names = [name for name, value in saved.items() if holds_objects(value)]
    own = other_state(model) if names else {}
    return {**saved, **{n: from_plain(saved[n], n, own.get(n), _owner(model, n), model) for n in names}}


def _owner(model: nn.Module, name: str) -> nn.Module:
    try:
        return model.get_submodule(name.rpartition(".")[0])
    except AttributeError:  # a hook has renamed the entry
        return model


def load_other_state(model: nn.Module, saved: Mapping[str, Any]) -> _IncompatibleKeys:
    """Runs the modules' own loaders. Returns the keys that did not match, apart from those of parameters."""
    params = {name for name, _ in model.named_parameters(remove_duplicate=False)}
    state = OrderedDict((name, value) for name, value in with_objects(model, saved).items() if name not in params)
    # Without the modules' versions, loaders take the state for an old format and fill in defaults over it.
    vars(state)["_metadata"] = getattr(model.state_dict(), "_metadata", None)
    missing, unexpected = model.load_state_dict(state, strict=False)
    return _IncompatibleKeys([name for name in missing if name not in params], unexpected)


def try_other_state(model: nn.Module, saved: Mapping[str, Any]) -> _IncompatibleKeys:
    """A dry run of ``load_other_state``. Shapes alone cannot tell, since a loader may resize or create a buffer."""
    own, saved = other_state(model), with_objects(model, saved)
    extra = {name for name in own if name.endswith("_extra_state")}
    buffers = {name: value for name, value in saved.items() if name not in extra}
    shapes = [{n: getattr(v, "shape", None) for n, v in state.items() if n not in extra} for state in (own, buffers)]
    missing, unexpected = [name for name in own if name in extra and name not in saved], []
    if shapes[0] != shapes[1]:
        with _trial_buffers(model):
            result = load_other_state(model, buffers)
        missing += [name for name in result.missing_keys if name not in extra]
        unexpected = result.unexpected_keys
    return _IncompatibleKeys(missing, unexpected)


@contextmanager
def _trial_buffers(model: nn.Module) -> Iterator[None]:
    """Inside the block the model has copies of its buffers. Whatever is done to them is dropped afterwards."""
    originals = {module: dict(module._buffers) for module in model.modules()}
    with torch.no_grad():
        copies = {buffer: buffer.clone() for buffer in model.buffers()}
    for module, buffers in originals.items():
        _set_buffers(module, {key: None if buffer is None else copies[buffer] for key, buffer in buffers.items()})
    try:
        yield
    finally:
        for module, buffers in originals.items():
            _set_buffers(module, buffers)


def _set_buffers(module: nn.Module, buffers: Mapping[str, torch.Tensor | None]) -> None:
    # A scripted module's table has no ``update`` or ``clear``.
    for key in set(module._buffers.keys()) - set(buffers):
        del module._buffers[key]
    for key, buffer in buffers.items():
        module._buffers[key] = buffer
