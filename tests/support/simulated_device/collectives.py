"""Gloo's collectives, under NCCL's rules.

A blocking collective is queued on the present stream. An asynchronous one is queued on its group's own stream, behind
what the present one has queued. Its handle keeps the tensors' memory until ``wait``, which orders the stream that is
present then, and not the host.
"""

import functools
import inspect

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.support.simulated_device.observer import observer
from tests.support.simulated_device.torch_backend import DEVICE_TYPE

# The place of the argument that each writes to.
_COLLECTIVES = {
    "all_gather": 0,
    "all_gather_into_tensor": 0,
    "all_gather_single": 0,
    "all_reduce": 0,
    "all_to_all": 0,
    "all_to_all_single": 0,
    "broadcast": 0,
    "gather": 1,
    "recv": 0,
    "reduce": 0,
    "reduce_scatter": 0,
    "reduce_scatter_single": 0,
    "reduce_scatter_tensor": 0,
    "scatter": 0,
    "send": None,
}

_MAKE_HOST_WAIT = ["all_gather_object", "barrier", "broadcast_object_list", "gather_object"]

_streams = {}


def register():
    # Some of the names are newer than the oldest torch that we support.
    for name in filter(functools.partial(hasattr, dist), _COLLECTIVES):
        setattr(dist, name, _like_nccl(getattr(dist, name), _COLLECTIVES[name]))
    for name in _MAKE_HOST_WAIT:
        setattr(dist, name, _making_host_wait(getattr(dist, name)))


class _Handle:
    def __init__(self, work, event, tensors):
        self._work, self._event, self._unstash = work, event, observer.stash(event, tensors)

    def wait(self):
        if self._work is not None:
            self._work.wait()
        observer.wait(observer.stream, self._event)
        self._work = None
        self._unstash()
        return True


def _like_nccl(collective, written_place):
    signature = inspect.signature(collective)
    written_name = None if written_place is None else list(signature.parameters)[written_place]

    @functools.wraps(collective)
    def checked(*args, **kwargs):
        given = signature.bind(*args, **kwargs).arguments
        tensors, written = _tensors_in(list(given.values())), _tensors_in(given.get(written_name))
        args, kwargs = tree_map_only(torch.Tensor, _host_view, (args, kwargs))
        stream = observer.stream
        if given.get("async_op"):
            stream = _streams.setdefault(given.get("group") or dist.group.WORLD, -1 - len(_streams))
            observer.wait(stream, observer.event(observer.stream))
        with observer.on_stream(stream):
            torch.ops.sim.touch(collective.__name__, tensors, written)
        result = collective(*args, **kwargs)
        return _Handle(result, observer.event(stream), tensors) if given.get("async_op") and result else result

    return checked


def _making_host_wait(collective):
    @functools.wraps(collective)
    def waiting(*args, **kwargs):
        observer.host_wait(collective.__name__, observer.event(observer.stream))
        return collective(*args, **kwargs)

    return waiting


def _tensors_in(value):
    return [leaf.detach() for leaf in tree_leaves(value) if torch.is_tensor(leaf)]


def _host_view(tensor):
    """Refuses the tensors that NCCL would."""
    if tensor.device.type != DEVICE_TYPE:
        raise RuntimeError(f"No backend type associated with device type {tensor.device.type}")
    if not tensor.is_contiguous():
        raise ValueError("Tensors must be contiguous")
    return torch.ops.sim.host_view(tensor.detach())
