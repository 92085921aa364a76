"""Lets some ranks fetch whole parameters, in an order of their own, while the other ranks help."""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator
from torch import nn

from ..compat import full_shape
from ..distributed.agreement import digest
from .model_access import ModelAccess, gather

Fetch = Callable[[nn.Parameter], torch.Tensor]
"""Gives a copy of a whole parameter in host memory."""

_DONE = -1


def with_whole_parameters(
    access: ModelAccess, operation: str, work: Callable[[Fetch], None], every_rank: bool = False
) -> None:
    """Run ``work`` on the first rank, or on every rank. It may fetch parameters, and must not communicate otherwise.

    Each fetch is announced, so the other ranks need not know what the work is, and none waits for one that has failed.
    """
    params = access.params
    layout = [(tuple(full_shape(param)), param.dtype) for param in params]
    access.agree(
        operation, lambda: None, lambda _: {"the model's shapes": digest(layout), "rank0_only": str(not every_rank)}
    )
    requests = _Requests(access, params)
    failure = None
    try:
        if every_rank or access.is_first_rank:
            work(requests.fetch)
    except Exception as error:
        failure = error
    requests.serve()

    def outcome() -> None:
        if failure:
            raise failure

    access.agree(operation, outcome)


class _Requests:
    """In each round every rank names a parameter or none, and all gather the one with the highest index."""

    def __init__(self, access: ModelAccess, params: list[nn.Parameter]) -> None:
        self._access = access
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
        dist.all_reduce(vote, op=dist.ReduceOp.MAX, group=self._access.group)
        return int(vote.item())
