"""Turns arbitrary objects into plain data and back, such as those in a scheduler's state or in ``client_state``.

DeepSpeed pickles them. We take an object apart by pickle's protocol, ``__reduce_ex__``, and save the result as data.

Note [Trust]
    A checkpoint names classes and functions, and a load must not run just any of them. A load trusts those in
    ``data_classes``, those that the user has allowed, and those in the live state, for the use that they have there.
    It returns no other function or class, since whatever receives one may call it.

    A load also fills in instances of some classes that are imported already: enums, dataclasses, named tuples, and
    classes from the package of the state's owner. It refuses a class whose own code would have to run for that.

Note [Live objects]
    Objects that the script builds again are not replaced: functions, the model, optimizers, files, locks and threads.
"""

from __future__ import annotations

import copy
import copyreg
import dataclasses
import inspect
import io
import logging
import threading
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from contextlib import suppress
from enum import Enum, Flag
from functools import cached_property
from types import MemberDescriptorType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from ...compat import is_sharded
from ...errors import CheckpointError
from ...messages import clip
from .data_classes import allowed_by_user, data_classes, how_to_allow, imported, name_of
from .schema import MAX_DEPTH, foreign_errors
from .values import Encoder

_KIND = "deepspeed_ext.object"
_SCALARS = (type(None), bool, int, float, str)
_RESOURCES = (
    *(io.TextIOWrapper, io.BufferedWriter, io.BufferedReader, logging.Logger, ModuleType, weakref.ref),
    *(type(threading.Lock()), type(threading.RLock()), threading.Thread, Executor, torch.distributed.ProcessGroup),
)


def to_plain(value: Any, where: str, owner: object = None, model: nn.Module | None = None) -> Any:
    """``where`` names the value in errors. ``owner`` is the object whose state it is, if a load will have one too."""
    return _Flattener(where, owner, model).write(value, "", 0)


def from_plain(saved: Any, where: str, live: Any = None, owner: object = None, model: nn.Module | None = None) -> Any:
    """``live`` is the owner's present state. The result shares no container with ``saved``, since loaders pop keys."""
    with foreign_errors(f"{where} cannot be restored"):
        return _Rebuilder(where, live, owner, model).read(saved, live, "")


def holds_objects(saved: Any) -> bool:
    """Whether ``from_plain`` would do more than copy this value."""
    if type(saved) is dict:
        return _KIND in saved or any(map(holds_objects, saved.values()))
    return type(saved) in (list, tuple) and any(map(holds_objects, saved))


def as_data(value: Any) -> Any:
    """Protects data that ``to_plain`` did not write, so that ``from_plain`` takes none of its dicts for an object."""
    if not holds_objects(value):
        return value
    if type(value) is dict:
        return (OrderedDict if _KIND in value else dict)((key, as_data(item)) for key, item in value.items())
    return type(value)(map(as_data, value))


class _Reduced(NamedTuple):
    """The result of ``__reduce_ex__``. With ``allocates``, ``maker`` is a class whose constructor is not called."""

    maker: Any = None
    allocates: bool = False
    arguments: Any = ()
    state: Any = None
    items: Any = ()
    pairs: Any = ()

    @classmethod
    def of(cls, value: Any) -> _Reduced:
        """For an object that pickle saves by its name alone, the result has no ``maker``."""
        reducer: Any = copyreg.dispatch_table.get(type(value))
        reduced: Any = reducer(value) if reducer else value.__reduce_ex__(2)
        if isinstance(reduced, str):
            return cls()
        padded: list[Any] = [*reduced, None, None, None]
        maker, arguments, state, items, pairs = padded[:5]
        allocates = getattr(maker, "__name__", "") == "__newobj__"
        maker, arguments = (arguments[0], arguments[1:]) if allocates else (maker, arguments)
        return cls(maker, allocates, arguments, state, list(items or ()), list(pairs or ()))


class _Flattener:
    """Turns one value into plain data, and records the names that it writes. Those of a live value are trusted."""

    def __init__(self, root: str, owner: object, model: nn.Module | None) -> None:
        self._root, self._owner, self._model = root, owner, model
        self._seen: dict[int, tuple[str, Any]] = {}  # holds each value, so that no other gets its id
        self.makers: dict[str, Any] = {}
        """The callables that build objects."""
        self.classes: dict[str, Any] = {}
        """The classes of the objects that are built without a call of their class."""
        self.held: dict[str, Any] = {}
        """The functions, classes, methods and live objects that are values themselves."""

    def write(self, value: Any, path: str, depth: int) -> Any:
        kind = type(value)
        if kind in _SCALARS:
            return value
        if depth > MAX_DEPTH:
            raise self._refuse(path[:200], "cannot be saved: it contains itself, or is nested too deeply")
        if id(value) in self._seen:
            return _marked("same", self._seen[id(value)][0])
        if kind is dict and _KIND in value:
            return self.write(as_data(value), path, depth)
        if kind in (list, tuple):
            plain = kind(self.write(item, f"{path}[{index}]", depth + 1) for index, item in enumerate(value))
        elif kind is dict and _is_plain(list(value)):
            plain = {key: self.write(item, f"{path}[{key!r}]", depth + 1) for key, item in value.items()}
        else:
            plain = value if _is_plain(value) else self._object(value, path, depth + 2)
        if kind in (list, dict):
            self._seen[id(value)] = path, value
        return plain

    def stays_live(self, value: Any) -> bool:
        """See Note [Live objects]. A bare ``object`` is a sentinel, which a copy could not stand for."""
        if isinstance(value, nn.Module):
            return not self._parameters.isdisjoint(value.parameters())
        if torch.is_tensor(value):
            return is_sharded(value)
        return type(value) is object or isinstance(value, _RESOURCES) or hasattr(value, "param_groups")

    @cached_property
    def _parameters(self) -> set[nn.Parameter]:
        return set(self._model.parameters()) if self._model is not None else set()

    def _object(self, value: Any, path: str, depth: int) -> Any:
        if value is self._owner:
            return _marked("owner", None)
        if isinstance(value, Enum):
            member = value.value if isinstance(value, Flag) else value.name
            return _marked("member", [_record(type(value), self.classes), member])
        target = getattr(value, "__self__", None) if inspect.isroutine(value) else None
        if not isinstance(target, ModuleType | None):
            self.held[f"{name_of(type(target))}.{value.__name__}"] = value
            return _marked("method", [self.write(target, f"{path}.__self__", depth), value.__name__])
        if inspect.isroutine(value) or isinstance(value, type):
            if self._owner is None and "<" in name_of(value):
                raise self._refuse(path, f"is {name_of(value)}, which a load could not find by its name")
            return _marked("name", _record(value, self.held))
        if isinstance(value, nn.Module) and self._model is not None:
            for name, module in self._model.named_modules():
                if module is value:
                    return _marked("module", name)
        if self._owner is not None and self.stays_live(value):
            self.held[f"a {name_of(type(value))}"] = value
            return _marked("live", f"a {name_of(type(value))}")
        if torch.is_tensor(value):
            Encoder("trial").encode(value, self._root + path)  # raises an error that gives the reason
        self._seen[id(value)] = path, value
        if self._owner is not None and _saves_itself(value):
            return _marked("state_dict", self.write(value.state_dict(), f"{path}.state_dict()", depth))
        return self._taken_apart(value, path, depth)

    def _taken_apart(self, value: Any, path: str, depth: int) -> Any:
        problem = f"is a {name_of(type(value))}, which cannot be saved"
        if self.stays_live(value) or isinstance(value, torch.UntypedStorage | torch.TypedStorage):
            raise self._refuse(path, problem)
        try:
            reduced = _Reduced.of(value)
        except Exception as error:
            raise self._refuse(path, f"{problem}: {clip(str(error))}") from error
        if reduced.maker is None:
            return _marked("name", _record(value, self.held))
        maker = _record(reduced.maker, self.classes if reduced.allocates else self.makers)
        content = {"maker": maker, "allocates": reduced.allocates}
        for field, suffix in _FIELDS.items():
            content[field] = self.write(getattr(reduced, field), path + suffix, depth)
        return _marked("parts", content)

    def _refuse(self, path: str, problem: str) -> CheckpointError:
        return CheckpointError(f"{self._root}{path} {problem}")


_FIELDS = {"arguments": ".args", "state": ".__dict__", "items": ".values()", "pairs": ".items()"}


class _Rebuilder:
    """Rebuilds a saved value, walking the live value alongside. See Note [Trust]."""

    def __init__(self, root: str, live: Any, owner: object, model: nn.Module | None) -> None:
        self._root, self._live, self._owner, self._model = root, live, owner, model
        self._restored: dict[str, Any] = {}
        self._copies: dict[int, Any] = {}

    def read(self, saved: Any, live: Any, path: str) -> Any:
        kind = type(saved)
        if kind in _SCALARS:
            return saved
        if kind is dict and _KIND in saved:
            value = self._object(saved[_KIND], saved["content"], live, path)
        elif kind is dict:
            own = live if isinstance(live, Mapping) else {}
            value = {key: self.read(item, own.get(key), f"{path}[{key!r}]") for key, item in saved.items()}
        elif kind in (list, tuple):
            own = dict(enumerate(live)) if isinstance(live, list | tuple) else {}
            value = kind(self.read(item, own.get(index), f"{path}[{index}]") for index, item in enumerate(saved))
        else:
            value = copy.deepcopy(saved, self._copies)
        self._restored[path] = value
        return value

    @cached_property
    def _present(self) -> _Flattener:
        flattener = _Flattener(self._root, self._owner, self._model)
        with suppress(CheckpointError):
            flattener.write([self._live, getattr(self._owner, "optimizer", None)], "", 0)
        return flattener

    @cached_property
    def _data_classes(self) -> dict[str, Any]:
        return data_classes()

    @cached_property
    def _allowed(self) -> dict[str, Any]:
        return allowed_by_user()

    def _object(self, kind: str, content: Any, live: Any, path: str) -> Any:
        match kind:
            case "same":
                return self._restored[content]
            case "owner":
                return self._owner
            case "module" if self._model is not None:
                return dict(self._model.named_modules(remove_duplicate=False))[content]
            case "member":
                name, member = content
                hooks = [] if isinstance(member, str) else ["_missing_"]
                members = self._find(name, type(live), self._present.classes, path, hooks)
                if issubclass(members, Enum):
                    return members(member) if hooks else members[member]
            case "name":
                return self._find(content, live, self._present.held, path)
            case "method":
                target = self.read(content[0], getattr(live, "__self__", None), f"{path}.__self__")
                name, function = f"{name_of(type(target))}.{content[1]}", getattr(type(target), content[1], None)
                if name not in self._present.held and function not in self._allowed.values():
                    raise self._untrusted(name, path)
                return getattr(target, content[1])
            case "parts":
                return self._put_together(content, live, path)
            case "live" if content is None or self._present.stays_live(live):
                return live
            case "live" if content in self._present.held:
                return self._present.held[content]
            case "state_dict" if _saves_itself(live):
                restored = self._restored[path] = copy.copy(live)
                restored.load_state_dict(self.read(content, live.state_dict(), f"{path}.state_dict()"))
                return restored
            # Formats 1 and 2 have these two, which record no class.
            case "enum" if isinstance(live, Enum):
                return type(live)[content]
            case "fields":
                restored = copy.copy(live)
                vars(restored).update(dict.items(self.read(content, vars(live), path)))
                return restored
        raise CheckpointError(f"{self._root}{path} was saved from an object that this run has not built")

    def _put_together(self, content: dict[str, Any], live: Any, path: str) -> Any:
        """Methods are looked up on the type, because the checkpoint chooses the attributes of each instance."""
        own = _Reduced()
        with suppress(Exception):
            own = _Reduced.of(live)

        def restored(field: str) -> Any:
            return self.read(content[field], getattr(own, field), path + _FIELDS[field])

        name, allocates = content["maker"], content["allocates"]
        same = own.maker if own.allocates == allocates else None
        if allocates:
            hooks = ["__new__", "_missing_", "__setstate__", "__getattribute__", "__del__"]
            hooks += [hook for field, hook in (("items", "append"), ("pairs", "__setitem__")) if content[field]]
            maker = self._find(name, same, self._present.classes, path, hooks)
        else:
            maker = self._find(name, same, self._present.makers, path)
        arguments = _sequence(restored("arguments"))
        # A defaultdict only stores its factory, and so does a named tuple its fields.
        if not hasattr(maker, "_fields"):
            self._check_inputs(maker, arguments[1:] if maker is defaultdict else arguments, path)
        value = self._restored[path] = maker.__new__(maker, *arguments) if allocates else maker(*arguments)
        kind = type(value)
        if (state := restored("state")) is not None:
            self._check_inputs(maker, [state], path)
            getattr(kind, "__setstate__", _set_attributes)(value, state)
        for item in _sequence(restored("items")):
            kind.append(value, item)
        for key, item in map(_sequence, _sequence(restored("pairs"))):
            kind.__setitem__(value, key, item)
        return value

    def _check_inputs(self, maker: Any, inputs: Sequence[Any], path: str) -> None:
        """Refuses inputs other than data. Given an object, ``dict`` would call its ``keys``, which may be any code."""
        data, allowed = self._data_classes.values(), self._allowed.values()
        if maker not in data and maker in (*self._present.makers.values(), *self._present.classes.values(), *allowed):
            return
        for item in inputs:
            is_data = (
                item is None or isinstance(item, np.dtype) or (type(item) in data and not hasattr(item, "__dict__"))
            )
            if not (is_data or isinstance(item, type) or type(item) in allowed):
                raise self._untrusted(name_of(type(item)), path)

    def _find(self, name: str, live: Any, present: Mapping[str, Any], path: str, hooks: list[str] | None = None) -> Any:
        """Returns the trusted object with this name. ``live``, its live counterpart, may now be in another module.

        ``hooks`` is given for a class that is only to be filled in, and names the methods which that would run.
        """
        if callable(live) and name_of(live).rpartition(".")[2] == name.rpartition(".")[2]:
            return live
        for trusted in (present, self._data_classes, self._allowed):
            if name in trusted:
                return trusted[name]
        if hooks is not None and self._can_fill_in(found := imported(name), hooks):
            return found
        raise self._untrusted(name, path)

    def _can_fill_in(self, found: Any, hooks: list[str]) -> bool:
        if not isinstance(found, type) or issubclass(found, type):
            return False
        authors = {getattr(getattr(found, hook, None), "__module__", None) or "builtins" for hook in hooks}
        if any(not author.startswith("namedtuple_") for author in authors - {"builtins", "dataclasses", "enum"}):
            return False
        homes = {_package(cls) for cls in type(self._owner).__mro__} - {"builtins", "abc", "typing"}
        return issubclass(found, Enum | tuple) or dataclasses.is_dataclass(found) or _package(found) in homes

    def _untrusted(self, name: str, path: str) -> CheckpointError:
        return CheckpointError(
            f"{self._root}{path} needs {clip(name)}, and a load runs no code that the checkpoint chooses. "
            + how_to_allow([name])
        )


def _record(value: Any, names: dict[str, Any]) -> str:
    names[name_of(value)] = value
    return name_of(value)


def _sequence(value: Any) -> Sequence[Any]:
    if type(value) not in (list, tuple):
        raise TypeError(f"a {type(value).__name__} is where a list belongs")
    return list(value)


def _package(value: Any) -> str:
    module = getattr(value, "__module__", None) or ""
    return module.rpartition(".")[0] or module


def _set_attributes(value: Any, state: Any) -> None:
    """Sets an object's state without running a property or ``__setattr__``."""
    attributes, slots = state if type(state) is tuple else (state, {})
    if attributes is not None:
        vars(value).update(dict.items(attributes))
    for name, item in dict.items(slots):
        MemberDescriptorType.__set__(getattr(type(value), name), value, item)


def _saves_itself(value: Any) -> bool:
    """Whether to save the object's ``state_dict``. Not for a scheduler, since one may create another in mid-run."""
    has_methods = hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
    return has_methods and not isinstance(value, torch.optim.lr_scheduler.LRScheduler)


def _marked(kind: str, content: Any) -> dict[str, Any]:
    return {_KIND: kind, "content": content}


def _is_plain(value: Any) -> bool:
    try:
        Encoder("trial").encode(value, "")
    except CheckpointError:
        return False
    return True
