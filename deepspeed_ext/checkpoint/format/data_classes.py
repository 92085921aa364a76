"""The classes that a checkpoint may name, and how a name is looked up without importing anything."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any

import torch

# Building one of these only stores the data that it is given.
_DATA_CLASSES = {
    "argparse": "Namespace",
    "builtins": "bool bytearray bytes complex dict float frozenset int list range set slice str tuple",
    "collections": "Counter OrderedDict defaultdict deque",
    "datetime": "date datetime time timedelta timezone",
    "decimal": "Decimal",
    "fractions": "Fraction",
    "io": "BytesIO",
    "pathlib": "Path PosixPath PurePosixPath",
    "random": "Random",
    "types": "SimpleNamespace",
    "typing": "Any",
    "uuid": "UUID",
    "numpy": "dtype ndarray",
    "numpy._core.multiarray": "_reconstruct scalar",
    "numpy.core.multiarray": "_reconstruct scalar",
    "lightning.fabric.utilities.data": "AttributeDict",
    "lightning_fabric.utilities.data": "AttributeDict",
    "omegaconf.base": "ContainerMetadata Metadata",
    "omegaconf.dictconfig": "DictConfig",
    "omegaconf.listconfig": "ListConfig",
    "omegaconf.nodes": "AnyNode BooleanNode BytesNode FloatNode IntegerNode PathNode StringNode",
    "transformers.trainer_callback": "TrainerControl TrainerState",
}


def name_of(value: Any) -> str:
    """Returns the name under which pickle would save a class or a function."""
    module = getattr(value, "__module__", None) or type(value).__module__
    return f"{module}.{getattr(value, '__qualname__', None) or getattr(value, '__name__', value)}"


def imported(name: str) -> Any:
    """Returns the object with this name, or None if it has not been imported. It triggers no lazy import."""
    parts = name.split(".")
    for length in range(len(parts) - 1, 0, -1):
        found: Any = sys.modules.get(".".join(parts[:length]))
        for part in parts[length:]:
            found = getattr(found, "__dict__", {}).get(part)
        if found is not None:
            return found
    return None


def data_classes() -> dict[str, Any]:
    names = [f"{module}.{name}" for module, listed in _DATA_CLASSES.items() for name in listed.split()]
    found = {name: value for name in names if (value := imported(name)) is not None}
    return found | _by_name(found.values())


def allowed_by_user() -> dict[str, Any]:
    """Returns the classes and functions that the script has passed to ``torch.serialization.add_safe_globals``."""
    return _by_name(torch.serialization.get_safe_globals())


def how_to_allow(names: Iterable[str]) -> str:
    listed = ", ".join(name.removeprefix("__main__.").removeprefix("builtins.") for name in names)
    return f"If you trust the checkpoint, call torch.serialization.add_safe_globals([{listed:.1000}]) before the load"


def _by_name(entries: Iterable[Any]) -> dict[str, Any]:
    return dict(entry[::-1] if isinstance(entry, tuple) else (name_of(entry), entry) for entry in entries)
