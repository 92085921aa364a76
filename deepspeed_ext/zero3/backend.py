"""What stock's reduce path and prefetcher still read, derived from our slots in this one place."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.torch_autocast import sort_dtypes
from deepspeed.runtime.zero.stage3 import IPGBucketZ3

from ..state.gradient_slots import GradientSlots
from ..state.shard import Shard

Stock = Any
"""A ``DeepSpeedZeroOptimizer_Stage3``, which has no annotations."""


def quiesce(zero: Stock) -> None:
    """Let every stream finish with the memory that is about to be freed, and forget the prefetch trace.

    The trace includes backward, whose length depends on the trainable set. Stock would never notice a shorter one.
    """
    get_accelerator().synchronize()
    coordinator = zero._get_param_coordinator()
    if not coordinator.is_invalid_trace():
        coordinator._invalidate_trace()
    zero.averaged_gradients = {}  # views of the old slots


def publish(zero: Stock, shards: Iterable[Shard], slots: GradientSlots) -> None:
    """Show stock the trainable tensors as one sub-group. Its other sub-group lists stay empty: only steps read them."""
    params: list[Any] = [shard.param for shard in shards]
    zero.fp16_groups = [params] if params else []
    zero._DeepSpeedZeroOptimizer_Stage3__param_id_to_grad_partition = slots.by_id
    zero.grad_partitions_flat_buffers = slots.buffers
    sizes: dict[torch.dtype, int] = defaultdict(int)
    for param in params:
        sizes[zero.get_param_comm_dtype(param)] += param.ds_numel
    for dtype in zero.ipg_buckets.keys() - sizes.keys():
        del zero.ipg_buckets[dtype]
    for dtype, size in sizes.items():
        bucket = zero.ipg_buckets.setdefault(dtype, IPGBucketZ3())
        # Stock always allocates reduce_bucket_size, 1 GB by default, however little trains.
        size = min(size, zero.reduce_bucket_size)
        if zero.contiguous_gradients and (bucket.buffer is None or bucket.buffer.numel() != size):
            bucket.buffer = None
            bucket.buffer = torch.empty(size, dtype=dtype, device=get_accelerator().current_device_name())


def reduce_buckets(zero: Stock) -> None:
    for dtype in sort_dtypes(zero.ipg_buckets):
        zero._DeepSpeedZeroOptimizer_Stage3__reduce_and_partition_ipg_grads(dtype)


def wait_for_gradients(zero: Stock) -> None:
    if not get_accelerator().resolves_data_dependency():
        zero.reduce_and_partition_stream.synchronize()


def written_slots(zero: Stock) -> set[int]:
    """Ids of the slots written in this window. Stock overwrites any other, and adds to these."""
    return zero._offload_boundary_param_ids
