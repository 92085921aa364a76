"""A backward in which the ranks' losses depend on different trainable parameters, or on none.

ZeRO-3 gathers weights and reduces gradients in the order in which backward gets to them, so such ranks would make
different collectives. Here a rank asks the others for each weight that it needs, and all reduce in one order at the
end. That is slower, and holds the whole gradient of what trains, so it is used only when the graphs do differ.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import compress

import torch

from ... import compat
from ...distributed.collectives import highest
from ...distributed.comparing import digest
from ...distributed.requests import Requests
from ...unsharded.model_access import gather
from .gathering.gatherer import Gatherer
from .gathering.hooks import Call, call_of
from .gradient_hooks import GradientHooks


def describe_graph(loss: torch.Tensor) -> str:
    """A digest that is equal on ranks whose backward will make the same collectives. It skips leaf modules."""
    seen, waiting = set(), [loss.grad_fn]
    params: list[int] = []
    gathering: dict[Call | int, tuple[int, int | str]] = {}
    while waiting:
        node = waiting.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        waiting += [following for following, _ in node.next_functions]
        if call := call_of(node):
            gathering[call] = max(gathering.get(call, (0, 0)), (node._sequence_nr(), call.unit.number))
        if "Checkpoint" in type(node).__name__:  # a reentrant one hides its part of the graph
            gathering[id(node)] = (node._sequence_nr(), type(node).__name__)
        elif (param := getattr(node, "variable", None)) is not None and compat.is_sharded(param):
            params += [] if compat.leaf_module_of(param) else [compat.id_of(param)]
    # Autograd runs nodes in the order of their numbers, which themselves differ between ranks.
    in_order = sorted(gathering.values(), key=lambda entry: entry[0])
    return digest((bool(seen), sorted(params), [what for _, what in in_order]))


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
