"""Lets some ranks fetch whole parameters, in an order of their own, while the other ranks help."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import nn

from ..compat import full_shape
from ..distributed.comparing import digest
from ..distributed.requests import Requests
from .model_access import ModelAccess, gather

Fetch = Callable[[nn.Parameter], torch.Tensor]
"""Gives a copy of a whole parameter in host memory."""


def with_whole_parameters(
    access: ModelAccess, operation: str, work: Callable[[Fetch], None], every_rank: bool = False
) -> None:
    """Run ``work`` on the first rank, or on every rank. It may fetch parameters, and must not communicate otherwise.

    Each fetch is announced, so the other ranks need not know what the work is, and none waits for one that has failed.
    """
    params = access.params
    layout = [(tuple(full_shape(param)), param.dtype) for param in params]
    with access.vote(operation) as vote:
        vote.must_match = {"the model's shapes": digest(layout), "rank0_only": str(not every_rank)}
    requests = Requests(access.group, lambda number: gather(params[number]))
    numbers = {param: number for number, param in enumerate(params)}

    def fetch(param: nn.Parameter) -> torch.Tensor:
        return (requests.ask(numbers[param]) if param in numbers else param.detach()).to("cpu", copy=True)

    failure = None
    try:
        if every_rank or access.is_first_rank:
            work(fetch)
    except Exception as error:
        failure = error
    if params:
        requests.serve()

    with access.vote(operation):
        if failure:
            raise failure
