"""Finds the state of an optimizer that we do not know, which need not all be in ``optimizer.state[param]``.

A wrapper such as Lookahead has a second optimizer inside, and a subclass may keep a dict of its own by parameter, or
add a counter to its ``state_dict``. State of a parameter moves with its cohort. The rest is the optimizer's own.
"""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from contextlib import contextmanager
from functools import partial
from itertools import takewhile
from typing import Any

import torch
from torch.optim import Optimizer

from .optimizer_traits import is_known

Method = Callable[..., Any]

_STATE_METHODS = ("state_dict", "load_state_dict")


def nested_optimizers(optimizer: Optimizer) -> dict[str, Optimizer]:
    """The optimizer and those inside it, each by the prefix of attribute names that leads to it."""
    found, waiting = {"": optimizer}, [""]
    while waiting:
        prefix = waiting.pop()
        for name, value in _members(found[prefix]):
            if isinstance(value, Optimizer) and not any(value is other for other in found.values()):
                found[f"{prefix}{name}."] = value
                waiting.append(f"{prefix}{name}.")
    return found


def _members(optimizer: Optimizer) -> Iterator[tuple[str, Any]]:
    """Yields its attributes, and the items of those that are collections of optimizers."""
    for name, value in vars(optimizer).items():
        items = (
            value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list | tuple) else ()
        )
        yield name, value
        yield from (
            (f"{name}[{key}]", item) for key, item in takewhile(lambda pair: isinstance(pair[1], Optimizer), items)
        )


def state_of(optimizer: Optimizer, param: torch.Tensor) -> MutableMapping[str, Any]:
    return optimizer.state[param] if is_known(optimizer) else _ScatteredState(optimizer, param)


def forget_parameter(optimizer: Optimizer, param: torch.Tensor) -> None:
    for table in _tables(optimizer).values():
        table.pop(param, None)


def forget_all_parameters(optimizer: Optimizer) -> None:
    for table in _tables(optimizer).values():
        _take_parameters(table)


def has_own_state(optimizer: Optimizer) -> bool:
    hooked = getattr(optimizer, "_optimizer_state_dict_post_hooks", None)
    return bool(hooked) or not is_known(optimizer) or type(optimizer).state_dict is not Optimizer.state_dict


def own_state(optimizer: Optimizer) -> Any:
    """The ``state_dict`` that the optimizer would give if it had no parameters."""
    with _without_parameters(optimizer):
        return optimizer.state_dict()


def load_own_state(optimizer: Optimizer, saved: Any) -> None:
    """torch's load replaces the groups. The old ones are put back, since nested optimizers must go on sharing them."""
    before = [(part, part.param_groups, list(part.param_groups)) for part in nested_optimizers(optimizer).values()]
    with _without_parameters(optimizer):
        optimizer.load_state_dict(saved)
        for part, listed, groups in before:
            for group, loaded in zip(groups, list(part.param_groups), strict=False):
                group.update(loaded)
            if "param_groups" in vars(part):
                part.param_groups, listed[:] = listed, groups


def blank_copy(optimizer: Optimizer, shared: Iterable[object]) -> Optimizer:
    """A copy with no parameters and no step hooks. It refers to the ``shared`` objects, and to copies of all others."""
    parts = nested_optimizers(optimizer).values()
    # Optimizer.__getstate__ would leave out a subclass's attributes.
    copies: dict[int, Any] = {id(value): value for value in shared} | {id(p): object.__new__(type(p)) for p in parts}
    with _without_parameters(optimizer):
        for part in parts:
            # A scheduler's wrapper of `step` is bound to the original.
            own = {name: value for name, value in vars(part).items() if name not in ("step", *_STATE_METHODS)}
            own = {name: value for name, value in own.items() if not isinstance(value, _HandedOver)}
            own |= {name: type(value)() for name, value in own.items() if name.startswith("_optimizer_step_")}
            vars(copies[id(part)]).update(copy.deepcopy(own, copies))
    return copies[id(optimizer)]


def hand_over_state_methods(optimizer: Optimizer, heir: Any) -> None:
    """Make ``state_dict`` and ``load_state_dict`` those of ``heir``, for as long as ``heir.is_running``.

    torch's own look for each parameter in the param groups, which are empty between steps.
    """
    for part in nested_optimizers(optimizer).values():
        for name in filter(partial(hasattr, part), _STATE_METHODS):
            hand_over(part, name, heir, lambda heir, _, name=name: getattr(heir, name))  # type: ignore[misc]


def hand_over(optimizer: Optimizer, name: str, heir: Any, replace: Callable[[Any, Method], Method]) -> None:
    """For as long as ``heir.is_running``, a call of this method goes to ``replace(heir, the original method)``."""
    method = getattr(optimizer, name)
    vars(optimizer)[name] = _HandedOver(getattr(method, "original_method", method), heir, replace)


class _HandedOver:
    def __init__(self, original: Method, heir: Any, replace: Callable[[Any, Method], Method]) -> None:
        self.original_method, self._replace = original, replace
        self._heir = weakref.ref(heir)  # the script's optimizer must not keep a destroyed engine alive

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        heir = self._heir()
        runs = heir is not None and heir.is_running
        return (self._replace(heir, self.original_method) if runs else self.original_method)(*args, **kwargs)


class _ScatteredState(MutableMapping[str, Any]):
    """One parameter's entries in all of an optimizer's dicts. Outside ``state``, a key ends in ``@`` and the dict."""

    def __init__(self, optimizer: Optimizer, param: torch.Tensor) -> None:
        self._tables = _tables(optimizer)
        self._param = param

    def __iter__(self) -> Iterator[str]:
        for path, table in self._tables.items():
            if self._param in table:
                keys = table[self._param] if isinstance(table[self._param], dict) else [""]
                yield from (key if path == "state" else f"{key}@{path}" for key in list(keys))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, name: str) -> Any:
        holder, key = self._locate(name)
        if key not in holder:
            raise KeyError(name)
        return holder[key]

    def __setitem__(self, name: str, value: Any) -> None:
        holder, key = self._locate(name)
        holder[key] = value

    def __delitem__(self, name: str) -> None:
        holder, key = self._locate(name)
        del holder[key]

    def _locate(self, name: str) -> tuple[dict[Any, Any], Any]:
        key, _, path = name.rpartition("@") if "@" in name else (name, "", "state")
        table = self._tables[path]
        return (table.setdefault(self._param, {}), key) if key else (table, self._param)


def _tables(optimizer: Optimizer) -> dict[str, dict[Any, Any]]:
    """Every dict that might have parameters for keys, once, by its path."""
    found: dict[int, tuple[str, dict[Any, Any]]] = {id(optimizer.state): ("state", optimizer.state)}
    for prefix, part in nested_optimizers(optimizer).items():
        for name, value in vars(part).items():
            if isinstance(value, dict):
                found.setdefault(id(value), (prefix + name, value))
    return dict(found.values())


def _take_parameters(table: dict[Any, Any]) -> dict[Any, Any]:
    return {key: table.pop(key) for key in list(table) if torch.is_tensor(key)}


@contextmanager
def _without_parameters(optimizer: Optimizer) -> Iterator[None]:
    hidden = {path: _take_parameters(table) for path, table in _tables(optimizer).items()}
    members = [group["params"] for group in optimizer.param_groups]
    for group in optimizer.param_groups:
        group["params"] = []
    handed_over = [
        (part, name, method)
        for part in nested_optimizers(optimizer).values()
        for name, method in vars(part).items()
        if isinstance(method, _HandedOver)
    ]
    for part, name, method in handed_over:
        vars(part)[name] = method.original_method
    try:
        yield
    finally:
        for part, name, method in handed_over:
            vars(part)[name] = method
        # A load replaces the dicts and the groups, so they are looked up again.
        for path, table in _tables(optimizer).items():
            table.update(hidden.get(path, {}))
        for group, params in zip(optimizer.param_groups, members, strict=True):
            group["params"] = params


def group_options(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def lists_by_position(optimizer: Optimizer, group: dict[str, Any], count: int) -> bool:
    """Whether the optimizer has a list with an item for each of a group's ``count`` parameters, as LoRA-FA has."""
    options = (value for key, value in group_options(group).items() if key not in ("betas", "eps"))
    attributes = (value for name, value in vars(optimizer).items() if "groups" not in name)
    lists = (value for value in (*options, *attributes) if isinstance(value, list | tuple) and len(value) == count > 0)
    return any(not isinstance(items[0], Optimizer) for items in lists)


def state_by_other_keys(optimizer: Optimizer) -> dict[Any, Any]:
    """The state that belongs to no cohort, because its key is no parameter. LoRA-FA's keys are names."""
    return {key: value for key, value in optimizer.state.items() if not torch.is_tensor(key)}


@contextmanager
def only_state_of(optimizer: Optimizer, params: Iterable[torch.Tensor]) -> Iterator[None]:
    """Inside the block, the optimizer's ``state`` lacks the other parameters."""
    shown = set(params)
    hidden = {
        key: optimizer.state.pop(key) for key in list(optimizer.state) if torch.is_tensor(key) and key not in shown
    }
    try:
        yield
    finally:
        optimizer.state.update(hidden)
