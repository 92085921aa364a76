"""Collectives on whole tensors and small values. Call each on every rank of the group."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import timedelta
from typing import Any, TypeVar

import deepspeed.comm
import torch
import torch.distributed as dist

from ..compat import current_device
from .shard_math import shard_size

T = TypeVar("T")

Group = dist.ProcessGroup | None


def is_alone(group: Group) -> bool:
    return not dist.is_initialized() or dist.get_world_size(group) == 1


def follow_job_timeout(group: Group) -> None:
    """Lengthens a group's time-out to the one that the job was started with, unless it was made with its own.

    DeepSpeed makes its groups with the backend's default, which for NCCL is ten minutes. Our votes wait there for the
    slowest rank's save or load.
    """
    if group is None or is_alone(group):
        return
    own, of_job = _timeout_of(group), _timeout_of(dist.distributed_c10d._get_default_group())
    defaults = dist.constants.default_pg_timeout, dist.constants.default_pg_nccl_timeout
    if own and of_job and own in defaults and of_job > own:
        dist.distributed_c10d._set_pg_timeout(of_job, group)


def _timeout_of(group: dist.ProcessGroup) -> timedelta | None:
    """None for a backend that does not tell, such as MPI."""
    device = current_device() if current_device().type in {own.type for own in group._device_types} else "cpu"
    options = getattr(group._get_backend(torch.device(device)), "options", None)
    return getattr(options, "_timeout", None)


def gather_objects(group: Group, value: T) -> list[T]:
    if is_alone(group):
        return [value]
    values = [value] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group=group)
    return values


def broadcast_object(group: Group, value: T) -> T:
    """The value of the group's first rank."""
    box = [value]
    dist.broadcast_object_list(box, group=group, group_src=0)
    return box[0]


def sum_unsigned(group: Group, numbers: list[int]) -> list[int]:
    """The sums over the ranks of unsigned 64-bit numbers. They travel in halves, which cannot overflow."""
    if not numbers:
        return []
    halves = [divmod(number, 1 << 32) for number in numbers]
    sums = torch.tensor(halves, dtype=torch.int64, device=current_device())
    dist.all_reduce(sums, group=group)
    return [(high << 32) + low for high, low in sums.tolist()]


def highest(group: Group, numbers: Sequence[Any], dtype: torch.dtype = torch.int32) -> list[Any]:
    """The maximum over the ranks of each integer in a list, or in a list of lists."""
    if is_alone(group) or not (values := torch.tensor(numbers, dtype=dtype, device="cpu")).numel():
        return list(numbers)
    values = values.to(current_device(), non_blocking=True)
    dist.all_reduce(values, op=dist.ReduceOp.MAX, group=group)
    return values.tolist()


def differ_by_rank(group: Group, numbers: list[int]) -> list[bool]:
    """For each of these signed 64-bit numbers, whether any two ranks have different ones."""
    both = highest(group, [numbers, [-number for number in numbers]], torch.int64)
    return [high != -low for high, low in zip(*both, strict=True)]


def all_gather_shards(shard: torch.Tensor, shape: torch.Size, group: Group) -> torch.Tensor:
    """The whole tensor, in new memory on the accelerator."""
    shard = shard.detach().to(current_device())
    whole = shard.new_empty(shard.numel() * dist.get_world_size(group))
    if whole.numel():
        deepspeed.comm.allgather_fn(_bytes(whole), _bytes(shard), group=group)
    return whole[: shape.numel()].view(shape)


def broadcast(tensor: torch.Tensor, group: Group, source: int = 0) -> torch.Tensor:
    """A copy of the source rank's tensor, on the accelerator. On the other ranks only its shape and dtype are read."""
    copy = tensor.detach().new_empty(tensor.shape, device=current_device())
    if dist.get_rank(group) == source:
        copy.copy_(tensor.detach())
    if copy.numel():
        dist.broadcast(_bytes(copy), group=group, group_src=source)
    return copy


def resize_shards(shard: torch.Tensor, numel: int, new_numel: int, group: Group) -> torch.Tensor:
    """This rank's shard once the flat tensor is cut short, or padded with zeros. Each element is sent once."""
    rank, ranks = dist.get_rank(group), range(dist.get_world_size(group))
    size, new_size, kept = shard.numel(), shard_size(new_numel, len(ranks)), min(numel, new_numel)

    def shared(old_owner: int, new_owner: int) -> int:
        stop = min((old_owner + 1) * size, (new_owner + 1) * new_size, kept)
        return max(stop - max(old_owner * size, new_owner * new_size), 0)

    sent, received = [shared(rank, other) for other in ranks], [shared(other, rank) for other in ranks]
    resized = shard.new_zeros(new_size)
    dist.all_to_all_single(resized[: sum(received)], shard[: sum(sent)], received, sent, group=group)
    return resized


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    # gloo and NCCL each know only some dtypes.
    return tensor.view(-1).view(torch.uint8)
