"""Makes an allocation fail on one rank, on any device."""

import contextlib
from functools import partial
from unittest import mock

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

import deepspeed_ext as dsx
from tests.support.reference import pick

_ALLOCATING = ("empty", "new_empty", "zeros", "new_zeros", "clone", "_to_copy", "where", "stack", "cat", "arange")


class FailingAllocation(TorchDispatchMode):
    """The nth op that allocates raises ``torch.OutOfMemoryError``. If ``lasting``, so do all after it."""

    def __init__(self, nth, lasting=False):
        super().__init__()
        self.left, self.lasting, self.fired = nth, lasting, False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        # Objects travel between ranks as bytes and counts, which a rank must be left the room for.
        if op.overloadpacket.__name__.removesuffix("_like") in _ALLOCATING and result.is_floating_point():
            self.left -= result.numel() > 0
            if result.numel() and (self.left == 0 or (self.lasting and self.left < 0)):
                self.fired = True
                raise torch.OutOfMemoryError("the device is out of memory")
        return result


def attempt(action, nth, rank=-1, lasting=False):
    """Runs it with an allocation failing on one rank. Returns the error, which must be the same on all, or None."""
    mode, error = FailingAllocation(nth, lasting), None
    with mode if dist.get_rank() == rank % dist.get_world_size() else contextlib.nullcontext():
        try:
            action()
        except dsx.DeepSpeedExtError as caught:
            error = caught
    outcomes = [None] * dist.get_world_size()
    dist.all_gather_object(outcomes, (type(error), str(error)))
    assert len(set(outcomes)) == 1, outcomes
    assert error is None or isinstance(error, torch.OutOfMemoryError), error
    return error


def attempt_switch(twin, patterns, on_freeze, nth, rank=-1):
    """A switch of both sides. Returns None if it has worked, and else the (name, row) pairs that have lost their state.

    The reference says what a failure may cost: only the state that the switch was to drop. How much of that is gone
    depends on where it failed, so it is read from the engine, whose message, masters and moments must then agree.
    """
    reference, state = twin.reference, twin.engine.optimizer._job.state
    drops = (on_freeze or twin.on_freeze) == "drop"
    at_risk = reference.active - pick(reference.model, patterns) if drops else set()
    before = dsx.summary(twin.engine).trainable
    with mock.patch.object(state, "thaw", wraps=state.thaw) as thaw:
        error = attempt(lambda: dsx.set_trainable(twin.engine, patterns, on_freeze), nth, rank)
    if error is None:
        reference.select(patterns, on_freeze or twin.on_freeze)
        return None
    assert [(t.name, t.rows) for t in dsx.summary(twin.engine).trainable] == [(t.name, t.rows) for t in before]
    _, fresh, *_ = thaw.call_args.args if "as it was before" in str(error) else ({}, {})
    lost = {(tensor.name, row) for tensor, part in fresh.items() for row in part.listed().tolist()}
    assert lost <= at_risk, f"a failed switch has cost state that it was not to drop: {sorted(lost - at_risk)}"
    assert ("had already been dropped" in str(error)) == bool(lost)
    assert not lost or any(f"state of {name}" in str(error) for name, _ in lost), error
    reference.restart(lost)
    twin.check(moved=False)
    return lost


def attempt_step(engine, nth, rank=-1):
    """The all-gather that ends a step, like every collective, cannot survive the loss of a rank. It is put off."""
    backend, put_off = engine.optimizer._job.backend, []
    prepare = backend.prepare_publishing
    with mock.patch.object(backend, "prepare_publishing", lambda: partial(put_off.append, prepare())):
        error = attempt(engine.step, nth, rank)
    for publish in put_off:
        publish()
    return error
