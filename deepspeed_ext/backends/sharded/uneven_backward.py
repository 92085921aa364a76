"""A backward in which the ranks' losses depend on different trainable parameters, or on none.

ZeRO-3 gathers weights and reduces gradients in the order in which backward gets to them, so such ranks would make
different collectives. Here a rank asks the others for each weight that it needs, and all reduce in one order at the
end. That is slower, and holds the whole gradient of what trains, so it is used only when the graphs do differ.
"""

from __future__ import annotations

import gc
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import compress
from typing import Any

import torch

from ... import compat
from ...distributed.collectives import highest
from ...distributed.comparing import digest
from ...distributed.requests import Requests
from ...unsharded.model_access import gather
from .gathering.gatherer import Gatherer
from .gathering.hooks import Call, calls_of
from .gradient_hooks import GradientHooks


def describe_graph(loss: torch.Tensor) -> str:
    """A digest that is equal on ranks whose backward will make the same collectives. It skips leaf modules."""
    # The walk makes an object for each node, all of which it frees again. So many would set off a full collection.
    collects = gc.isenabled()
    gc.disable()
    try:
        return digest((loss.grad_fn is not None, *_collectives_of(_nodes_by_kind(loss))))
    finally:
        if collects:
            gc.enable()


def _nodes_by_kind(loss: torch.Tensor) -> dict[type, list[Any]]:
    nodes, seen, by_kind = [loss.grad_fn] if loss.grad_fn else [], {None}, defaultdict(list)
    for node in nodes:
        by_kind[type(node)].append(node)
        for following, _ in node.next_functions:
            if following not in seen:
                seen.add(following)  # type: ignore[arg-type]
                nodes.append(following)  # type: ignore[arg-type]
    return by_kind


def _collectives_of(by_kind: dict[type, list[Any]]) -> tuple[list[int], list[int | str]]:
    """The parameters that are reduced, and the units that are gathered, in their order."""
    params: list[int] = []
    gathering: dict[Call | int, tuple[int, int | str]] = {}
    for kind, nodes in by_kind.items():
        for node, call in calls_of(kind, nodes):
            gathering[call] = max(gathering.get(call, (0, 0)), (node._sequence_nr(), call.unit.number))
        if "Checkpoint" in kind.__name__:  # a reentrant one hides its part of the graph
            gathering |= {id(node): (node._sequence_nr(), kind.__name__) for node in nodes}
        elif hasattr(kind, "variable"):
            sharded = filter(compat.is_sharded, (node.variable for node in nodes))
            params += (compat.id_of(param) for param in sharded if not compat.leaf_module_of(param))
    # Autograd runs nodes in the order of their numbers, which themselves differ between ranks.
    return sorted(params), [what for _, what in sorted(gathering.values(), key=lambda entry: entry[0])]


@contextmanager
def uneven_backward(
    zero: compat.Stage3Optimizer, gatherer: Gatherer, hooks: GradientHooks, loss: torch.Tensor
) -> Iterator[None]:
    """Goes around ``loss.backward()``, on every rank."""
    params = list(zero.module.parameters())
    numbers = {param: number for number, param in enumerate(params)}
    requests = Requests(zero.dp_process_group, lambda number: gather(params[number]))

    def finish() -> None:
        requests.serve()
        hooks.reduce_in_order(list(compress(hooks.params, highest(zero.dp_process_group, hooks.unreduced()))))

    # ``finish`` must run before the engine's own end of backward, which reduces what is left in the buckets.
    handle = loss.register_hook(lambda _: torch.autograd.Variable._execution_engine.queue_callback(finish))
    try:
        with hooks.paused(), gatherer.asking(lambda param: requests.ask(numbers[param])):
            yield
    finally:
        handle.remove()
