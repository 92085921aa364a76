"""Pairs a checkpoint's tensors with a model's, by name."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from ...errors import CheckpointError, name_some
from ...messages import clip
from ...selection import TensorInfo
from ..format.buffers import other_state, try_other_state
from ..format.schema import Parameter
from .reader import Source

WEIGHTS_ONLY = "pass load_optimizer_states=False to load the weights without it"


class Match:
    """Pairs the names. The constructor raises for different shapes or ties, or if no name is in common."""

    def __init__(self, source: Source, tensors: Iterable[TensorInfo]) -> None:
        self._source = source
        self.tensors: dict[str, TensorInfo] = {}
        """The model's tensors, by their names in the checkpoint."""
        self.missing: list[str] = []
        """The names that only the model has."""
        saved = {name: parameter for parameter in source.manifest.parameters for name in parameter.names}
        reshaped = []
        for tensor in tensors:
            found = {saved[name].name: saved[name] for name in tensor.names if name in saved}
            if not found:
                self.missing.append(tensor.name)
                continue
            if len(found) > 1:
                raise misfit(source, f"{name_some(found)} are tied in the model and not in the checkpoint")
            (parameter,) = found.values()
            if parameter.name in self.tensors:
                raise misfit(source, f"{name_some(parameter.names)} are tied in the checkpoint and not in the model")
            if tuple(parameter.shape) != tensor.shape:
                reshaped.append(_shapes(tensor.name, parameter.shape, tensor.shape))
            self.tensors[parameter.name] = tensor
        self.unexpected = [name for name in source.parameters if name not in self.tensors]
        """The names that only the checkpoint has."""
        if reshaped or not self.tensors:
            raise misfit(source, name_some(reshaped, limit=4) or self.describe())

    def add_other_state(self, saved: Mapping[str, Any], model: nn.Module) -> None:
        """Notes the buffers and extra state that one side lacks. Raises if a module's loader refuses one."""
        try:
            missing, unexpected = try_other_state(model, saved)
        except Exception as error:
            own = {name: v.shape for name, v in other_state(model).items() if torch.is_tensor(v) and name in saved}
            shapes = {name: getattr(saved[name], "shape", ()) for name in own}
            reshaped = [_shapes(name, shapes[name], own[name]) for name in own if shapes[name] != own[name]]
            problem = name_some(reshaped, limit=4) or f"its loader raises {clip(repr(error))}"
            raise misfit(self._source, problem) from error
        self.missing += missing
        self.unexpected += unexpected

    def describe(self) -> str:
        """Says which names each side lacks. The text is empty if all names match."""
        sides = (("the checkpoint", self.missing), ("the model", self.unexpected))
        return "; ".join(f"{side} lacks {name_some(names)}" for side, names in sides if names)


def misfit(source: Source, problem: str) -> CheckpointError:
    return CheckpointError(f"{source.path} does not fit this model: {problem}")


def wrong_base(source: Source, parameters: list[Parameter], advice: str = "") -> CheckpointError:
    dtypes = ", ".join(sorted({str(parameter.dtype) for parameter in parameters}))
    return CheckpointError(
        f"{source.path} was trained from another base model: it leaves out "
        f"{name_some(parameter.name for parameter in parameters)}, and the weights given are not the ones that it "
        f"left out. Load the base model that the run started from, in {dtypes} or wider, and with the same seed if "
        f"any of these was filled at random{advice}"
    )


def _shapes(name: str, saved: Iterable[int], own: Iterable[int]) -> str:
    return f"{name} has the shape {list(saved)} in the checkpoint and {list(own)} in the model"
