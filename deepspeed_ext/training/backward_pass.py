"""``engine.backward`` for a loss that does not depend on what trains, on all ranks or on some."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch

from .. import compat
from ..runtime.coordinator import Vote
from .auto_refresh import BACKWARD
from .job import TrainingJob


def run_backward(job: TrainingJob, loss: Any, backward: Callable[[Any], Any], divides: bool) -> Any:
    """Call it on every rank. ``backward`` is DeepSpeed's, which refuses a loss with no graph.

    ``divides`` is whether it divides the loss by the number of micro-batches.
    """
    if not torch.is_tensor(loss) or loss.numel() != 1:
        return backward(loss)

    job.window.before_gradients()
    job.auto_refresh.before_engine_backward()
    with job.coordinator.vote(BACKWARD) if job.backend.backward_communicates else nullcontext(Vote()) as vote:
        job.condition.require_sound()
        job.offloaded.reload(everything=False)
        vote.must_match |= job.auto_refresh.changed_flags()
        vote.graph = job.backend.describe_backward(loss)
    alike = not vote.graphs_differ
    if loss.grad_fn is None and (not alike or _could_have_had_a_graph(job)):
        if job.state.active:
            phase = job.switcher.source.phase(job.engine.global_steps, job.state.active)
            job.reporter.advisor.on_unused(phase.label, (tensor.name for tensor in job.state.active))
        loss = _with_empty_graph(job.engine, loss)
    elif loss.grad_fn is None:
        return backward(loss)
    job.window.begin_engine_backward(divides)
    job.routing.keep()
    job.passes.begin()
    with job.backend.around_backward(loss, alike):
        result = backward(loss)
    job.window.end_backward()
    job.passes.end()
    return result


def _could_have_had_a_graph(job: TrainingJob) -> bool:
    """A forward under ``no_grad``, or with everything frozen, is a mistake and stays an error."""
    is_probing = job.switcher.source.experts is not None and not job.state.active
    return is_probing or (job.window.forward_seen and any(tensor.param.requires_grad for tensor in job.state.active))


@torch.enable_grad()
def _with_empty_graph(engine: compat.Engine, loss: torch.Tensor) -> torch.Tensor:
    loss = loss.detach() + torch.zeros_like(loss, requires_grad=True)
    # DeepSpeed starts its backward from hooks on the model's outputs, which this graph does not pass through.
    loss.register_hook(lambda _: compat.begin_backward(engine))
    return loss
