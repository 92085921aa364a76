"""Indexes a model's tensors under every name that a user may give them."""

from __future__ import annotations

import difflib
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

from torch import nn

from ..compat import full_shape
from ..errors import name_some
from .part import Part

V = TypeVar("V")

# The path components that torch.compile and checkpoint wrappers add to a name. The second set adds PEFT's.
TORCH_WRAPPERS = frozenset({"_orig_mod", "_checkpoint_wrapped_module"})
_WRAPPER_COMPONENTS = TORCH_WRAPPERS | {"base_layer"}
_PARAMETRIZED = re.compile(r"\bparametrizations\.(\w+)\.original$")


def unwrapped(name: str) -> str:
    """A name without the parts that torch's wrappers add."""
    return ".".join(part for part in name.split(".") if part not in TORCH_WRAPPERS)


def has_parameters(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


@dataclass(eq=False, repr=False)
class TensorInfo:
    """The names and the unsharded shape of one parameter.

    It compares by identity and is the key of all state. In an engine it outlasts a change of name or shape, which only
    ``ModelIndex`` writes to it. Two catalogs of one model have different ones.
    """

    param: nn.Parameter
    names: tuple[str, ...]
    """Its names in the model; several if it is tied."""
    shape: tuple[int, ...]
    aliases: tuple[str, ...] = ()
    """Its names without the parts that wrappers add."""
    can_train: bool = True
    """False for integer, quantized and empty tensors."""
    peft_base: bool = False
    """True for a weight of the base model inside a PEFT model."""

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def whole(self) -> Part:
        return Part.whole(self.shape)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def __repr__(self) -> str:
        return f"TensorInfo({self.name!r}, {self.shape})"


Selected = dict[TensorInfo, Part]
"""A resolved selection. It holds no empty part."""


def whole(tensors: Iterable[TensorInfo]) -> Selected:
    return {tensor: part for tensor in tensors if (part := tensor.whole)}


def by_name(selected: Mapping[TensorInfo, V]) -> dict[str, V]:
    return {tensor.name: value for tensor, value in selected.items()}


def elements(selected: Selected) -> int:
    return sum(part.numel for part in selected.values())


def labels(selected: Selected) -> list[str]:
    return [tensor.name if part.is_whole else f"{tensor.name}{part}" for tensor, part in selected.items()]


def describe(selected: Selected, limit: int = 8) -> str:
    return name_some(labels(selected), limit)


class Catalog:
    """Owns the ``TensorInfo`` of each tensor of a model, in ``named_parameters()`` order, and an index by path."""

    def __init__(self, tensors: Iterable[TensorInfo]) -> None:
        self.tensors = {tensor.name: tensor for tensor in tensors}
        self.of_param = {tensor.param: tensor for tensor in self}
        self._position = {tensor: index for index, tensor in enumerate(self)}
        self._below: dict[str, dict[str, TensorInfo]] = defaultdict(dict)
        for spelling, tensor in self.spellings():
            path = spelling
            while path:
                self._below[path][tensor.name] = tensor
                path = path.rpartition(".")[0]

        self._lists = {parent for parent, _, last in (path.rpartition(".") for path in self._below) if last.isdigit()}

    @classmethod
    def of(cls, model: nn.Module) -> Catalog:
        names: dict[nn.Parameter, list[str]] = defaultdict(list)
        for name, param in model.named_parameters(remove_duplicate=False):
            names[param].append(name)
        peft = _PeftNames(model)
        return cls(
            TensorInfo(
                param=param,
                names=tuple(known),
                shape=tuple(full_shape(param)),
                aliases=tuple(dict.fromkeys(a for name in known for a in peft.plain_names(name) if a not in known)),
                can_train=param.is_floating_point() and full_shape(param).numel() > 0 and not _is_quantized(param),
                peft_base=peft.is_base(known[0]),
            )
            for param, known in names.items()
        )

    def __iter__(self) -> Iterator[TensorInfo]:
        return iter(self.tensors.values())

    def __contains__(self, tensor: TensorInfo) -> bool:
        return tensor in self._position

    def spellings(self) -> Iterator[tuple[str, TensorInfo]]:
        return ((name, tensor) for tensor in self for name in tensor.names + tensor.aliases)

    def match(self, pattern: str) -> list[TensorInfo]:
        """Returns the tensors that the pattern names, and those inside the modules that it names."""
        if "*" not in pattern:
            return list(self._below.get(pattern, {}).values())
        found: dict[str, TensorInfo] = {}
        for path in _glob(pattern, self._below):
            found |= self._below[path]
        return list(found.values())

    def names_a_list(self, pattern: str) -> bool:
        """Tells whether the pattern names a module whose children are numbered."""
        if "*" not in pattern:
            return pattern in self._lists
        return not pattern.endswith("*") and bool(_glob(pattern, self._lists))

    def near(self, pattern: str) -> list[str]:
        """Returns names to suggest for a pattern that matched nothing."""
        longer = [path for path in self._below if path.endswith(f".{pattern}")]
        return longer[:3] or difflib.get_close_matches(pattern, self._below, n=3, cutoff=0.5)

    def ordered(self, selected: Selected) -> Selected:
        return {tensor: selected[tensor] for tensor in sorted(selected, key=self._position.__getitem__)}

    def carried_over(self, selected: Selected) -> Selected:
        """Applies the changes to the model since ``selected`` was made. A whole tensor stays whole at its new size."""
        resized = ((tensor, part.resized(tensor.shape)) for tensor, part in selected.items() if tensor in self)
        return self.ordered({tensor: part for tensor, part in resized if part})

    @cached_property
    def total_elements(self) -> int:
        return sum(tensor.numel for tensor in self)

    def share(self, selected: Selected) -> float:
        """Returns the part of the model's elements that is selected, from 0 to 1."""
        return elements(selected) / max(self.total_elements, 1)


def _is_quantized(param: nn.Parameter) -> bool:
    """Detects float8 and float4, and the 4-bit codes that bitsandbytes packs into floats; decay would ruin them."""
    packed = type(param).__name__ in ("Params4bit", "Int8Params") or getattr(param, "quant_state", None) is not None
    return packed or param.dtype.itemsize == 1


def _glob(pattern: str, paths: Iterable[str]) -> list[str]:
    """Returns the paths that a pattern with ``*`` matches. Unlike a regex, this cannot backtrack."""
    head, *middle, tail = pattern.split("*")
    middle = list(filter(None, middle))
    longest = max(head, *middle, tail, key=len)  # rules out most paths at a fraction of the cost
    return [path for path in paths if longest in path and _has_parts(path, head, middle, tail)]


def _has_parts(text: str, head: str, middle: list[str], tail: str) -> bool:
    if not text.startswith(head):
        return False
    position = len(head)
    for part in middle:
        position = text.find(part, position)
        if position < 0:
            return False
        position += len(part)
    return text.endswith(tail, position)


class _PeftNames:
    """Holds the prefixes that PEFT added to a model's names and the parts that PEFT saves. PEFT is not imported."""

    def __init__(self, model: nn.Module) -> None:
        self._prefixes: list[tuple[str, str]] = []  # a PEFT model's path, and that of the model inside it
        self._saved: set[str] = {"prompt_encoder"}  # path components of what PEFT saves
        paths = {module: f"{path}." if path else "" for path, module in model.named_modules()}
        for module, path in paths.items():
            # Looked up on the class, since wrappers forward unknown attributes to what they wrap.
            get_base_model = getattr(type(module), "get_base_model", None)
            adapters = getattr(module, "peft_config", None) if get_base_model else None
            if get_base_model and adapters:
                self._prefixes.append((path, paths[get_base_model(module)]))
                self._saved.update(adapters)
                if any(getattr(config, "bias", "none") != "none" for config in adapters.values()):
                    self._saved.add("bias")

    def plain_names(self, name: str) -> list[str]:
        for outer, inner in self._prefixes:
            if name.startswith(inner):
                name = outer + name[len(inner) :]
                break
        plain = ".".join(part for part in name.split(".") if part not in _WRAPPER_COMPONENTS)
        return [name, plain, _PARAMETRIZED.sub(r"\1", plain)]

    def is_base(self, name: str) -> bool:
        inside = any(name.startswith(inner) for _, inner in self._prefixes)
        return inside and self._saved.isdisjoint(name.split("."))
