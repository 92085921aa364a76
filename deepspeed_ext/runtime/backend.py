"""What switching, the update and checkpoints need from a ZeRO stage."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager
from enum import Enum, auto
from typing import Any, NamedTuple, Protocol

import torch
from torch import nn

from ..compat import ZeroOptimizer
from ..distributed.collectives import Group
from ..distributed.comparing import ToCompare
from ..distributed.flags import Flag
from ..model.changes import ModelChanges
from ..selection import TensorInfo
from ..state.cohort import PartsByShard
from ..state.gradient_slots import GradientSlots
from ..state.memory import StateOptions
from ..state.shard import Shard


class ZeroGradOf(Enum):
    """Whose ``zero_grad()`` the script has called."""

    MODEL = auto()
    """The engine's, or a module's."""
    OPTIMIZER = auto()
    INNER_OPTIMIZER = auto()


class Sent(NamedTuple):
    """How far a rank has come with the collectives of its forwards and backwards."""

    collectives: int
    last: Any
    """If the rank did not wait for the last of them, what another rank needs to make it too, as plain data."""


class HeldGradients(NamedTuple):
    """An open window's gradient is the sum of two parts."""

    reduced: Collection[nn.Parameter]
    """The parameters whose slots hold a part. They are the same on all ranks."""
    local: Mapping[nn.Parameter, torch.Tensor]
    """This rank's own gradients, of the trainable part only, flat. The ranks' sum has yet to be divided."""


class Backend(Protocol):
    """Owns where the weights live and how gradients get into the slots.

    Masters and moments are sharded in the same way at every stage. The weights differ. At stage 3 a rank stores only
    its shard, and gathered copies come and go. Below stage 3 every rank stores whole weights, and a shard is a view of
    them. The docstrings say what each method means in both cases.

    Unless a method says that it is local, it is called on every rank and in the same order, so it may communicate.
    """

    group: Group
    """The data-parallel ranks."""
    zero: ZeroOptimizer
    """The engine's optimizer, which holds the inner optimizer, the loss scale and the timers."""
    state_options: StateOptions
    forward_communicates: bool
    """If false, ranks may make different numbers of forwards, and a forward communicates only to switch."""
    discards_between_micro_batches: Collection[ZeroGradOf]
    """The calls that discard on plain DeepSpeed, straight after an ``engine.step()`` inside a window."""

    @property
    def kept_weights(self) -> Mapping[nn.Parameter, int]:
        """The bytes of each parameter that stays whole beside its shard, under ``keep_gathered``. It is local."""

    @property
    def backward_communicates(self) -> bool:
        """Whether a backward that begins now makes collectives. It is local."""

    def shard(self, info: TensorInfo) -> Shard:
        """This rank's part of a parameter of the model. It is local."""

    # Switches

    def suspend(self) -> None:
        """Let the device finish its work, and give up every reference to the slots, which are about to be freed."""

    def reduce_into(self, slots: GradientSlots) -> None:
        """From now on, reduce the gradients of exactly the tensors that have a slot."""

    def follow_model(self, changes: ModelChanges) -> None:
        """Give new parameters the first rank's values and the engine's dtype and device, and forget removed ones."""

    def give_up_memory(self, weights: bool, gradients: bool, buckets: bool) -> None:
        """Free gathered copies, and if asked the kept ones. Views of slots and buckets go until ``reduce_into``."""

    # Gradients

    def describe_passes(self) -> ToCompare:
        """What must be equal on all ranks after the forwards and backwards so far. It is local."""

    def describe_backward(self, loss: torch.Tensor) -> str:
        """A description that is equal on ranks whose backward can run as usual. It is local."""

    def around_backward(self, loss: torch.Tensor, alike: bool) -> AbstractContextManager[None]:
        """Goes around ``engine.backward``. ``alike`` is whether the descriptions are equal."""

    def discard_gradients(self, params: Collection[nn.Parameter] | None) -> None:
        """Forget the gradients of these trainable parameters, or of all. Only ``GradientWindow`` calls it."""

    def multiply_gradients(self, factor: float) -> None:
        """Scales the gradients that a fused loss has added in the window's first forward."""

    def wait_for_gradients(self) -> None:
        """Make each slot hold the reduced gradient so far, or zeros if there is none. It is local."""

    @property
    def local_divisor(self) -> float | None:
        """What the ranks' sum of local gradients is divided by, or None if the backend reduces every one at once."""

    def held_gradients(self) -> HeldGradients | None:
        """The window's gradients for a save, or None if they are out of reach. No result of the run changes."""

    def restore_gradient(self, shard: Shard, reduced: torch.Tensor | None, local: torch.Tensor | None) -> None:
        """Puts back a loaded gradient. ``reduced`` is laid out like the shard, and is None on all ranks or on none."""

    # The step, in this order

    def end_backwards(self) -> bool:
        """Finishes any backward that the engine did not see. Returns whether this rank has unreduced gradients."""

    def reduce_local_gradients(self) -> None:
        """Some rank has unreduced gradients."""

    def begin_step(self) -> Flag:
        """Leaves the window's gradient only in the slots. Returns whether a frozen copy is stale. It is local."""

    def drop_copies(self, stale: bool, trainable: bool) -> None:
        """Frees the gathered copies that are stale on any rank, and those of the weights that are about to change."""

    def prepare_publishing(self) -> Callable[[], None]:
        """Allocates, and returns the collective that gives the next forward the updated weights. It is local."""

    # Interrupted passes

    @property
    def sent(self) -> Sent:
        """This rank's count of collectives. It is local."""

    def catch_up(self, furthest: Sent) -> None:
        """All ranks were interrupted. Make the one collective that this rank may lack, and finish what is in flight."""

    # Weights

    def has_stale_weights(self) -> Flag:
        """Whether a kept copy may no longer match its shards. It is local."""

    def trust_weights(self) -> None:
        """Skips the staleness check in the next forward: the ranks have just agreed that no kept weight is stale."""

    def publish_weights(self, parts: PartsByShard) -> None:
        """The ranks have written to their shards of these parts; make the next forward use the new values.

        Sharded weights drop their gathered copies. Whole weights all-gather the parts.
        """

    def first_ranks_weights(self) -> AbstractContextManager[None]:
        """Inside the block the shards make up weights that some rank has, even if the ranks' weights differ."""

    def before_load(self) -> None:
        """New values are about to be written to the shards. Nothing may be using them, and no copy may be left."""

    def after_load(self) -> None:
        """The load is complete, and its weights have been published."""
