"""How many steps each layer and each tensor has trained."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

from torch import nn

from ..schedules.layers import find_layers
from ..selection import Catalog, TensorInfo, by_name

_LayerCounts = tuple[int, Mapping[TensorInfo, int]]


class TrainingHistory:
    """Counts the steps that were applied. A step counts for a layer, or a tensor, if any part of that trains in it.

    The layers are those of ``blocks: "auto"``. Outside them, a module's own parameters count as one layer.
    """

    def __init__(self, model: nn.Module, catalog: Catalog) -> None:
        self._model, self._catalog, self._steps = model, catalog, 0
        self._regroup([])

    def count_step(self, tensors: Collection[TensorInfo]) -> None:
        self._steps += 1
        self.by_tensor.update(iter(tensors))
        self._by_layer.update({self._layer_of[tensor] for tensor in tensors})

    def follow_model(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._regroup(list(self._layers().values()))

    def record(self) -> dict[str, Any]:
        """Plain data, as a checkpoint's manifest holds it."""
        layers = [{"name": name, "steps": n, "tensors": by_name(own)} for name, (n, own) in self._layers().items()]
        return {"steps": self._steps, "layers": layers}

    def restore(self, record: Mapping[str, Any] | None, tensors: Mapping[str, TensorInfo]) -> None:
        """``tensors`` leads from the record's names to the tensors that the model still has."""
        self._steps, layers = (record["steps"], record["layers"]) if record else (0, [])
        self._regroup(
            [(own["steps"], {tensors[k]: n for k, n in own["tensors"].items() if k in tensors}) for own in layers]
        )

    def _layers(self) -> dict[str, _LayerCounts]:
        tensors: dict[str, dict[TensorInfo, int]] = {layer: {} for layer in self._layer_of.values()}
        for tensor, steps in self.by_tensor.items():
            tensors[self._layer_of[tensor]][tensor] = steps
        return {layer: (self._by_layer[layer], own) for layer, own in tensors.items()}

    def _regroup(self, earlier: list[_LayerCounts]) -> None:
        self._layer_of = {tensor: tensor.name.rpartition(".")[0] or tensor.name for tensor in self._catalog}
        for layer in reversed(find_layers(self._model)):  # a tied tensor belongs to its first layer
            self._layer_of |= dict.fromkeys(self._catalog.match(layer), layer)
        self.by_tensor: Counter[TensorInfo] = Counter()
        self._by_layer: Counter[str] = Counter()
        for steps_of_layer, counts in earlier:
            layers = {tensor: self._layer_of[tensor] for tensor in counts if tensor in self._catalog}
            # A layer that has come apart, as when an adapter wraps it, has only its tensors' counts to go by.
            is_intact = len(set(layers.values())) == 1
            for tensor, layer in layers.items():
                self.by_tensor[tensor] = counts[tensor]
                self._by_layer[layer] = max(self._by_layer[layer], steps_of_layer if is_intact else counts[tensor])
