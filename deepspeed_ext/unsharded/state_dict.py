"""Reading and writing a sharded module as if it were whole. At most one whole tensor is on a device at a time."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.zero.utils import is_zero_param
from torch import nn
from torch.autograd.graph import increment_version
from torch.nn.modules.module import _IncompatibleKeys

from ..checkpoint.provenance import mark_created
from ..distributed.agreement import Facts, digest
from ..errors import UnsupportedError
from ..selection import NO_ROWS, Catalog, full_shape
from ..state.shard import pack
from ..switching.row_restrictions import Marks
from .model_access import ShardedModule, cut, gather
from .stand_in import StandIn, replaced_parameters

Fetch = Callable[[nn.Parameter], torch.Tensor]
"""Gives a copy of a whole parameter in host memory."""

_DONE = -1


def num_parameters(model: Any, only_trainable: bool = False, exclude_embeddings: bool = False) -> int:
    """Count the whole model's parameters, a tied tensor once. It does not communicate.

    With ``only_trainable``, a tensor of which some rows were selected counts with those rows.
    """
    module = ShardedModule(model).module
    catalog, params = Catalog.of(module), dict(module.named_parameters())
    sizes = {name: full_shape(param).numel() for name, param in params.items()}
    if only_trainable:
        wanted = Marks(module, catalog, params).read(check_sizes=False)
        sizes = {name: len(wanted.get(name, NO_ROWS)) * info.row_size for name, info in catalog.tensors.items()}
    embeddings = {f"{path}.weight" for path, child in module.named_modules() if isinstance(child, nn.Embedding)}
    return sum(size for name, size in sizes.items() if not (exclude_embeddings and name in embeddings))


def full_state_dict(module: Any, rank0_only: bool = False) -> dict[str, Any]:
    """The ``state_dict()`` that the module would have unsharded, as copies in host memory. Tied entries are one tensor.

    ``module`` is an engine, a model or a part of one. Call it on every rank. With ``rank0_only`` the other ranks get
    an empty dict, which saves a node from holding the model once for each of its ranks.
    """
    sharded = ShardedModule(module)
    state: dict[str, Any] = {}

    def collect(fetch: Fetch) -> None:
        nonlocal state
        stand_ins = {param: StandIn(param, partial(fetch, param)) for param in sharded.module.parameters()}
        with replaced_parameters(sharded.module, stand_ins):
            state = sharded.module.state_dict()
        copies: dict[torch.Tensor, torch.Tensor] = {}
        for name, value in state.items():
            if isinstance(value, StandIn):
                if value.source not in copies:
                    copies[value.source] = value.read()
                state[name] = copies[value.source]
            elif torch.is_tensor(value):
                state[name] = value.to("cpu", copy=True)

    with_whole_parameters(sharded, "full_state_dict", collect, every_rank=not rank0_only)
    return state


def with_whole_parameters(
    sharded: ShardedModule, operation: str, work: Callable[[Fetch], None], every_rank: bool = False
) -> None:
    """Run ``work`` on the first rank, or on every rank. It may fetch parameters, and must not communicate otherwise.

    Each fetch is announced, so the other ranks need not know what the work is, and none waits for one that has failed.
    """
    params = sharded.params
    layout = [(tuple(param.ds_shape), param.dtype) for param in params]
    sharded.agree(
        operation, lambda: None, lambda _: {"the model's shapes": digest(layout), "rank0_only": str(not every_rank)}
    )
    requests = _Requests(sharded, params)
    failure = None
    try:
        if every_rank or sharded.is_first_rank:
            work(requests.fetch)
    except Exception as error:
        failure = error
    requests.serve()

    def outcome() -> None:
        if failure:
            raise failure

    sharded.agree(operation, outcome)


class _Requests:
    """In each round every rank names a parameter or none, and all gather the one with the highest index."""

    def __init__(self, sharded: ShardedModule, params: list[Any]) -> None:
        self._sharded = sharded
        self._params = params
        self._indices = {param: index for index, param in enumerate(params)}

    def fetch(self, param: nn.Parameter) -> torch.Tensor:
        if param not in self._indices:
            return param.detach().to("cpu", copy=True)
        while (granted := self._vote(self._indices[param])) != self._indices[param]:
            gather(self._params[granted])
        return gather(param).to("cpu", copy=True)

    def serve(self) -> None:
        """Help with the other ranks' fetches until all have finished."""
        while self._params and (granted := self._vote(_DONE)) != _DONE:
            gather(self._params[granted])

    def _vote(self, index: int) -> int:
        vote = torch.tensor([index], device=get_accelerator().current_device_name())
        dist.all_reduce(vote, op=dist.ReduceOp.MAX, group=self._sharded.group)
        return int(vote.item())


def load_full_state_dict(module: Any, state_dict: Mapping[str, Any], strict: bool = True) -> _IncompatibleKeys:
    """``module.load_state_dict(state_dict, strict)`` for a sharded module, with the same result and the same errors.

    ``module`` is an engine, a model or a part of one, before or after ``deepspeed.initialize``. Call it on every rank,
    between optimizer steps, with the same keys and shapes; rank 0's values are loaded. Master weights take the new
    values at their full precision, and moments stay. If it raises, no parameter or buffer has changed.
    """
    sharded = ShardedModule(module)
    sharded.take_in()
    names = {param: name for name, param in sharded.module.named_parameters()}
    old_buffers = [(buffer, buffer.clone()) for buffer in sharded.module.buffers()]
    values: dict[nn.Parameter, torch.Tensor] = {}

    def record(param: nn.Parameter, value: torch.Tensor) -> None:
        # A copy of one element meets the errors that the whole would, as from a meta tensor.
        corner = value[(slice(0, 1),) * value.dim()]
        param.new_empty(corner.shape).copy_(corner)
        values[param] = value.expand(full_shape(param))

    def unreadable(param: nn.Parameter) -> torch.Tensor:
        raise UnsupportedError(f"the model reads or computes {names[param]} while it loads a state dict")

    def rehearse() -> _IncompatibleKeys:
        sharded.check_writable("load a state dict")
        _check_stock_masters(sharded)
        stand_ins = {param: StandIn(param, partial(unreadable, param), partial(record, param)) for param in names}
        with replaced_parameters(sharded.module, stand_ins):
            return sharded.module.load_state_dict(state_dict, strict)

    def facts(_: object) -> Facts:
        loaded = {names[param]: f"load {value.dtype}" for param, value in values.items()}
        return loaded | {name: f"a buffer of shape {list(b.shape)}" for name, b in _loaded_buffers(sharded, state_dict)}

    with torch.no_grad():
        try:
            incompatible = sharded.agree("load_full_state_dict", rehearse, facts)
        except Exception:
            for buffer, old in old_buffers:
                buffer.copy_(old)
            raise
        sharded.release()
        for param in filter(values.__contains__, names):
            _write(sharded, param, sharded.first_ranks(values[param]))
        mark_created(sharded.module, [names[param] for param in values])
        for _, buffer in _loaded_buffers(sharded, state_dict):
            buffer.copy_(sharded.first_ranks(buffer))
    get_accelerator().synchronize()  # the all-gather stream does not wait for this one
    return incompatible


def _loaded_buffers(sharded: ShardedModule, state_dict: Mapping[str, Any]) -> list[tuple[str, torch.Tensor]]:
    return [(name, buffer) for name, buffer in sharded.module.named_buffers() if name in state_dict]


def _check_stock_masters(sharded: ShardedModule) -> None:
    zero = sharded.optimizer
    if sharded.has_stock_optimizer and (zero.swap_optimizer or zero.offloaded_states):
        raise UnsupportedError(
            "cannot load a state dict while the optimizer's state is on NVMe or offload_states holds"
        )


def _write(sharded: ShardedModule, param: Any, whole: torch.Tensor) -> None:
    if not is_zero_param(param):
        param.copy_(whole)
        return
    part = cut(whole, param.ds_zero_partition_rank, param.ds_zero_partition_world_size)
    param.ds_tensor.copy_(part)
    param.ds_secondary_tensor = None
    increment_version(param)  # as in PyTorch, a backward that needs the old values must fail
    zero, switcher = sharded.optimizer, sharded.switcher
    if switcher:
        shard, store = switcher.state.shards[zero.param_names[param]], switcher.state.store
        for cohort, piece in store.pieces_of(shard):
            pack(part.to(store.master_dtype), piece.table, piece.of(cohort.master))
        switcher.reach([shard.name])
    # Not by requires_grad, as stock's setters go: what was frozen after initialize still has a master.
    elif sharded.has_stock_optimizer and zero.get_param_id(param) in zero.grad_position:
        master, _ = zero._get_fp32_opt_state_partition(param, release_swap_buffers=False)
        master.copy_(part)
