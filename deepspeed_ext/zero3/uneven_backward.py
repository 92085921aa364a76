"""A backward in which the ranks' losses depend on different trainable parameters, or on none.

ZeRO-3 gathers weights and reduces gradients in the order in which backward gets to them, so such ranks would make
different collectives. Here a rank asks the others for each weight that it needs, and all reduce in one order at the
end. That is slower, and holds the whole gradient of what trains, so it is used only when the graphs do differ.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator
from torch import nn

from .. import compat
from ..distributed.agreement import digest
from ..distributed.requests import Requests
from ..unsharded.model_access import gather
from .gradient_hooks import GradientHooks


def describe_graph(loss: torch.Tensor) -> str:
    """It is the same on ranks whose backward will make the same collectives. It does not look into leaf modules."""
    seen, waiting = set(), [loss.grad_fn]
    params: list[int] = []
    gathering: list[tuple[int, int | None, str]] = []
    while waiting:
        node = waiting.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        waiting += [following for following, _ in node.next_functions]
        if isinstance(node, torch.autograd.function.BackwardCFunction):
            module, kind = compat.module_id_of(node), type(node).__name__
            if module is not None or "Checkpoint" in kind:  # a reentrant one hides its part of the graph
                gathering.append((node._sequence_nr(), module, kind))
        elif (param := getattr(node, "variable", None)) is not None and compat.is_sharded(param):
            params += [] if compat.leaf_module_of(param) else [compat.id_of(param)]
    # Autograd runs nodes in the order of their numbers, which themselves differ between ranks.
    gathering.sort(key=lambda entry: entry[0])
    return digest((bool(seen), sorted(params), [entry[1:] for entry in gathering]))


@contextmanager
def uneven_backward(zero: compat.Stage3Optimizer, hooks: GradientHooks, loss: torch.Tensor) -> Iterator[None]:
    """Goes around ``loss.backward()``, on every rank."""
    params = list(zero.module.parameters())
    numbers = {param: number for number, param in enumerate(params)}
    requests = Requests(zero.dp_process_group, lambda number: gather(params[number]))

    def fetch(needed: list[nn.Parameter]) -> None:
        for param in needed:
            if compat.is_released(param):
                compat.set_gathered(param, requests.ask(numbers[param]))

    def finish() -> None:
        requests.serve()
        used = [param.grad is not None for param in hooks.params]
        anywhere = torch.tensor(used, dtype=torch.int32, device=get_accelerator().current_device_name())
        dist.all_reduce(anywhere, group=zero.dp_process_group)
        hooks.reduce_in_order([param for param, count in zip(hooks.params, anywhere.tolist(), strict=True) if count])

    compat.forget_trace(zero)
    # It must finish before the engine's own end of backward, which reduces what is left in the buckets.
    handle = loss.register_hook(lambda _: torch.autograd.Variable._execution_engine.queue_callback(finish))
    try:
        with hooks.paused(), compat.before_each_fetch(zero, fetch):
            yield
    finally:
        handle.remove()
    # The ranks now have different copies, and the next coalesced all-gather needs them to have the same.
    get_accelerator().synchronize()
    compat.release_all(zero)
    for param in params:
        compat.drop_copies(param)
