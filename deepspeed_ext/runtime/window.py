"""The accumulation window: the time from the optimizer's first gradient to its ``step()``.

Note [Averaging]
    A step uses the mean of its micro-batches' gradients. ``engine.backward`` divides the loss, which covers every
    gradient. For a plain ``loss.backward()``, DeepSpeed divides at the model's outputs, and so misses a penalty on the
    weights and divides twice behind a second engine. We turn that off, and divide each gradient at its parameter.

Note [zero_grad]
    After a backward, ``zero_grad()`` discards, as in PyTorch. But many loops also call it after every
    ``engine.step()``, or before every backward, and count on DeepSpeed to go on accumulating. Whether DeepSpeed does
    depends on the stage and on whose method is called. A call between two micro-batches therefore does what it does on
    plain DeepSpeed, which the backend knows.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Set
from enum import Enum, auto

import torch
from torch import nn

from ..compat import Engine
from ..distributed.comparing import ToCompare
from ..errors import SwitchError, warn
from .backend import Backend, ZeroGradOf
from .passes import is_in_engine_backward

_REDUCED = (
    "how many reduced gradients they hold. If zero_grad() was called on some ranks only, call it on all and begin the "
    "step again"
)


class _Event(Enum):
    BACKWARD = auto()
    MICRO_STEP = auto()
    """An ``engine.step()`` that left the window open."""
    DISCARD = auto()
    STEP = auto()


class _Loaded(Enum):
    """A window that a load has brought, and to which nothing has been added."""

    PART = auto()
    COMPLETE = auto()
    """The window was saved between its last backward and its step."""


class GradientWindow:
    """Owns what has arrived since the last optimizer step, its scale, and what ``zero_grad()`` does to it.

    The backend holds the gradients and reports their arrival. The rules for flags that change inside a window are in
    ``switching/sources.py``.
    """

    def __init__(self, engine: Engine, backend: Backend) -> None:
        self._engine = engine
        self._backend = backend
        self._loaded: _Loaded | None = None
        self._divides = True
        """Whether the last ``engine.backward`` divided its loss by the number of micro-batches."""
        self._unfinished = 0
        """How many backwards have begun and not ended."""
        self.close()

    @property
    def is_open(self) -> bool:
        return bool(self._reduced) or self._unreduced

    @property
    def received(self) -> Set[nn.Parameter]:
        """The parameters that have got a reduced gradient. They are the same on all ranks."""
        return self._reduced.keys()

    @property
    def unreduced(self) -> bool:
        """Whether the ranks may hold gradients of their own, which ``received`` does not count yet."""
        return self._unreduced

    @property
    def forward_seen(self) -> bool:
        """Whether a forward has run, so that a graph may be waiting for its backward."""
        return self._forward_seen

    @property
    def is_torn(self) -> bool:
        """Whether a backward has been cut short, so that only some tensors have its gradient."""
        return self._unfinished > 0

    @property
    def is_between_micro_batches(self) -> bool:
        return self._last is _Event.MICRO_STEP

    @property
    def has_just_stepped(self) -> bool:
        return self._last is _Event.STEP and not self._forward_seen

    def to_compare(self) -> ToCompare:
        """A rank that has discarded reduced gradients alone would step its shard with another gradient."""
        return {_REDUCED: str(self._reduced.total())}

    def require_closed(self, action: str) -> None:
        if self._loaded:
            self._begin_again()
        elif self._discard_on_demand:
            self.discard()
        if self.is_open:
            raise SwitchError(
                f"cannot {action} in the middle of an accumulation window: gradients are waiting for step(). "
                "Do it after the step, or discard them first with engine.optimizer.zero_grad()"
            )

    # What happens in a step

    def before_gradients(self) -> None:
        """Call it before a pass that may add gradients. A loaded window that only lacked its step is dropped."""
        if self._loaded is _Loaded.COMPLETE:
            self._begin_again()
            warn("the checkpoint was saved just before a step, which this script has not taken. That step begins again")

    def note_forward(self) -> None:
        self._forward_seen = self._awaits_backward = True

    def note_forward_of_any_rank(self, seen: bool) -> None:
        """Below stage 3 a rank may have made a forward alone."""
        self._forward_seen = seen

    def begin_engine_backward(self, divides: bool) -> None:
        """``divides`` is ``scale_wrt_gas``. A fused loss has scaled its gradients by the previous call's value."""
        if divides != self._divides and self._has_fused_gradient and not self._had_backward:
            steps = self._engine.gradient_accumulation_steps()
            self._backend.multiply_gradients(1 / steps if divides else steps)
        self._divides = divides
        self.begin_backward()
        self._note_gradient()

    def begin_backward(self) -> None:
        """The backward may add no gradient, as when it passes through a frozen discriminator."""
        self._unfinished += 1
        self._had_backward = True

    def end_backward(self) -> None:
        self._unfinished, self._awaits_backward = max(self._unfinished - 1, 0), False

    def hold_unreduced(self) -> None:
        self._unreduced = True
        self._note_gradient()

    def receive(self, params: Iterable[nn.Parameter], all_reduced: bool = False) -> None:
        """Every rank reports the same parameters. ``all_reduced`` says that no rank holds another gradient."""
        self._reduced.update(params)
        self._unreduced &= not all_reduced
        self._note_gradient()

    def end_micro_batch(self) -> None:
        if self.is_open:
            self._last = _Event.MICRO_STEP

    def resume(self, unreduced: bool, between_micro_batches: bool, complete: bool, micro_steps: int) -> None:
        """A load has brought the gradients of earlier micro-batches."""
        self._engine.micro_steps += micro_steps
        self._unreduced |= unreduced
        self._forward_seen = self._had_backward = True
        self._last = _Event.MICRO_STEP if between_micro_batches else _Event.BACKWARD
        self._loaded = _Loaded.COMPLETE if complete else _Loaded.PART

    def close(self, event: _Event = _Event.STEP) -> None:
        """By default, a step has used the gradients, or there are none."""
        self._last = event
        self._reduced: Counter[nn.Parameter] = Counter()
        self._unfinished = 0
        self._unreduced = self._forward_seen = self._awaits_backward = self._discard_on_demand = False
        self._had_backward = self._has_fused_gradient = False
        self._loaded = None

    # The scale

    def averaged(self, gradient: torch.Tensor) -> torch.Tensor:
        """Call it inside a backward, on a gradient that is about to be added. See Note [Averaging]."""
        if is_in_engine_backward():
            return gradient
        divisor: float = self._engine.gradient_accumulation_steps()
        # A fused loss may run a backward inside its own forward, where the loss scale has not been applied yet.
        if not torch._C._is_fwd_grad_enabled():
            divisor = (divisor if self._divides else 1) / float(self._engine.optimizer.loss_scale)
            self._has_fused_gradient = True
        return gradient if divisor == 1 else gradient / divisor

    def average_at_parameter(self, gradient: torch.Tensor | None) -> torch.Tensor | None:
        """A hook for a parameter. It also runs for ``torch.autograd.grad``, whose result is left as it is."""
        if gradient is None or is_in_engine_backward() or not accumulates(torch._C._current_autograd_node()):
            return None
        return self.averaged(gradient)

    # Discarding

    def zero_grad(self, of: ZeroGradOf, params: Collection[nn.Parameter] | None = None) -> None:
        """Discard the gradients of these trainable parameters, or of all. See Note [zero_grad]."""
        if self._last is _Event.MICRO_STEP and of not in self._backend.discards_between_micro_batches:
            # The error of ``require_closed`` recommends this very call, so it must work there.
            self._discard_on_demand |= of is ZeroGradOf.OPTIMIZER
        elif params is None:
            self.discard()
        else:
            self._backend.discard_gradients(params)
            for param in params:
                del self._reduced[param]

    def discard(self) -> None:
        self._backend.discard_gradients(None)
        if self.is_open or self.is_torn:
            graph_is_waiting = self._awaits_backward and not self.is_torn
            self.close(_Event.DISCARD)
            if graph_is_waiting:
                self.note_forward()

    def _begin_again(self) -> None:
        self.discard()
        self.close(_Event.DISCARD)
        self._engine.micro_steps -= self._engine.micro_steps % self._engine.gradient_accumulation_steps()

    def _note_gradient(self) -> None:
        self._last, self._discard_on_demand, self._loaded = _Event.BACKWARD, False, None


def accumulates(accumulator: torch.autograd.graph.Node) -> bool:
    """Whether the running backward adds to the ``grad`` of this node's parameter."""
    try:
        return torch._C._will_engine_execute_node(accumulator)
    except RuntimeError:  # torch.autograd.grad has been asked for this very gradient
        return False
