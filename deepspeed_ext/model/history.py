"""How many steps each layer and each tensor has trained."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from ..schedules.layers import find_layers
from ..selection import Catalog


class TrainingHistory:
    """Counts the steps that were applied. A step counts for a layer, or a tensor, if any part of that trains in it.

    The layers are those of ``blocks: "auto"``. Outside them, a module's own parameters count as one layer.
    """

    def __init__(self, model: nn.Module, catalog: Catalog) -> None:
        self._model = model
        self.restore(None, {}, catalog)

    def count_step(self, names: Iterable[str]) -> None:
        self._steps += 1
        self._by_tensor.update(listed := list(names))
        self._by_layer.update({self._layer_of[name] for name in listed})

    def record(self) -> dict[str, Any]:
        """Plain data, as a checkpoint's manifest holds it."""
        tensors: dict[str, dict[str, int]] = {layer: {} for layer in self._layer_of.values()}
        for name, steps in self._by_tensor.items():
            tensors[self._layer_of[name]][name] = steps
        layers = [{"name": name, "steps": self._by_layer[name], "tensors": own} for name, own in tensors.items()]
        return {"steps": self._steps, "layers": layers}

    def restore(self, saved: dict[str, Any] | None, names: Mapping[str, str], catalog: Catalog) -> None:
        """Go on from a record. ``names`` gives the present name of each of its tensors that the model still has."""
        self._layer_of = {name: name.rpartition(".")[0] or name for name in catalog.tensors}
        for layer in reversed(find_layers(self._model)):  # a tied tensor belongs to its first layer
            self._layer_of |= {tensor.name: layer for tensor in catalog.match(layer)}
        self._steps = saved["steps"] if saved else 0
        self._by_tensor: Counter[str] = Counter()
        self._by_layer: Counter[str] = Counter()
        for record in saved["layers"] if saved else ():
            tensors = {names[name]: steps for name, steps in record["tensors"].items() if name in names}
            self._by_tensor.update(tensors)
            layers = Counter(map(self._layer_of.__getitem__, tensors))
            for name, steps in tensors.items():
                # A layer that has come apart, as when an adapter wraps it, has only its tensors' counts to go by.
                layer = self._layer_of[name]
                self._by_layer[layer] = max(self._by_layer[layer], record["steps"] if len(layers) == 1 else steps)
