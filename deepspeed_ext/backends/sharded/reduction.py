"""Sends each finished gradient on its way to its slot."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping

import torch
from torch import nn

from ... import compat
from ...state.gradient_slots import GradientSlots
from .collective_log import CollectiveLog
from .gathering.units import Unit
from .packed_reduction import PackedReduction, Store


class ShardedReduction:
    """Hands whole gradients to DeepSpeed's buckets, and packed ones to ``PackedReduction``.

    A bucket is never closed in the middle of a layer, so a layer takes one reduce-scatter however small the bucket is.
    What does not fit stays in ``param.grad`` until the layer is complete.
    """

    def __init__(self, zero: compat.Stage3Optimizer, log: CollectiveLog, store: Store) -> None:
        self.packed = PackedReduction(zero, log, store)
        self._zero = zero
        self._log = log
        self._layer_of: dict[nn.Parameter, Unit] = {}
        self._gradients_in: Counter[Unit] = Counter()
        self._layer: Unit | None = None
        """The layer of the last gradient, and how many more it will bring."""
        self._to_come = 0

    def follow(self, slots: GradientSlots, layers: Mapping[nn.Parameter, Unit]) -> None:
        by_param = {shard.param: slot for shard, slot in slots.by_shard.items()}
        whole = dict.fromkeys(shard.param for shard in slots.by_shard if shard not in slots.packed)
        compat.set_gradient_partitions(self._zero, by_param)
        sent = ((self._zero.get_param_comm_dtype(param), compat.full_shape(param).numel()) for param in whole)
        compat.set_reduce_buckets(self._zero, bucket_sizes(sent, compat.reduce_bucket_size(self._zero)))
        self.packed.follow(slots)
        self._layer_of = {param: layers[param] for param in whole if param in layers}
        self._gradients_in = Counter(self._layer_of.values())

    def drop_slots(self) -> None:
        compat.set_gradient_partitions(self._zero, {})
        self.packed.follow(None)

    def has_gradient(self, param: nn.Parameter) -> bool:
        """Whether a gradient of the parameter is waiting to be queued."""
        return param.grad is not None or param in self.packed.computed

    def make_up_gradient(self, param: nn.Parameter) -> None:
        """Gives the parameter a gradient of zeros, unless it has one. Other ranks may have used it."""
        if self.has_gradient(param):
            return
        if entry := self.packed.entries.get(param):
            self.packed.add_computed(param, param.new_zeros(entry.numel, device=compat.current_device()))
        else:  # a partitioned parameter accepts only an empty gradient, which can then be pointed anywhere
            param.grad = torch.empty_like(param)
            param.grad.data = param.new_zeros(compat.full_shape(param))

    def queue(self, param: nn.Parameter) -> None:
        if not self.has_gradient(param) or not compat.is_gradient_complete(param):
            return
        self._log.add("reduce", [param])
        if param in self.packed.entries:
            self.packed.queue(param)
            return
        layer = self._layer_of.get(param)
        continues = layer is not None and layer is self._layer and self._to_come > 0
        compat.add_to_bucket(self._zero, param, may_overfill=continues)
        if layer is not None:
            self._to_come = (self._to_come if continues else self._gradients_in[layer]) - 1
            if not self._to_come and compat.is_bucket_overfull(self._zero, param):
                compat.reduce_buckets(self._zero)
        self._layer = layer

    def finish(self) -> None:
        """Reduce all that is waiting."""
        for param in list(self.packed.computed):
            compat.queue_for_reduction(self._zero, param)
        self.packed.reduce()
        compat.reduce_buckets(self._zero)
        self._layer = None

    def discard(self) -> None:
        self.packed.discard()
        self._layer = None


def bucket_sizes(gradients: Iterable[tuple[torch.dtype, int]], limit: int) -> dict[torch.dtype, int]:
    """One bucket for each dtype. DeepSpeed would allocate ``limit``, 1 GB by default, however little trains."""
    sizes: Counter[torch.dtype] = Counter()
    for dtype, numel in gradients:
        sizes[dtype] += numel
    return {dtype: min(size, limit) for dtype, size in sizes.items()}
