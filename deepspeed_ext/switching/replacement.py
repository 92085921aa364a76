"""Replaces optimizer state for a load, a resize or a change to the model. Unlike a switch, that has no way back."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from ..model.changes import ModelChanges
from ..model.param_groups import GroupChanges
from ..runtime.context import Runtime
from ..selection import Selected, TensorInfo
from ..state.cohort_store import NewCohort
from .sequence import SwitchSequence
from .sources import SelectionSource
from .startup import Startup


@dataclass(frozen=True, kw_only=True)
class NewState:
    """The fields take effect in this order."""

    discarded: Collection[TensorInfo]
    """The tensors whose masters and moments are freed, kept and parked ones too."""
    change_model: Callable[[], None] | None = None
    """Changes parameters' shapes, or the modules, at a moment when the engine has no hook on a parameter."""
    added: Collection[str] = ()
    """The names of the tensors that ``change_model`` brings."""
    cohorts: Sequence[NewCohort] = ()
    trainable: Selected | None = None
    """By default, what trained before and was not discarded. Whatever no cohort covers starts fresh."""
    groups: Mapping[TensorInfo, int] = field(default_factory=dict)
    """The param groups for that fresh state, where they are not those of the index."""


class StateReplacement:
    """Call its methods on every rank, once the ranks have agreed and the window is closed."""

    def __init__(self, runtime: Runtime, sequence: SwitchSequence, startup: Startup) -> None:
        self._backend, self._state, self._sequence = runtime.backend, runtime.state, sequence
        self._index, self._schedule_state = startup.index, startup.schedule_state

    def replace(self, new: NewState, source: SelectionSource, late: bool) -> None:
        """``late`` says that step 0 is over, so that fresh state warms up."""
        state, index = self._state, self._index

        def change() -> Selected:
            self._backend.reduce_into(state.slots)  # there are none now, so every hook comes off
            state.discard(new.discarded)
            if new.change_model:
                new.change_model()
                index.reread()
                state.store.rates.factors.follow(index.catalog)
                state.follow_model(index.catalog, self._backend.shard)
                added = {index.catalog.tensors[name] for name in new.added}
                index.mark_non_base({tensor: tensor.whole for tensor in added})
                self._schedule_state.follow_model(index.catalog)
                source.follow_model(added)
            for cohort in new.cohorts:
                state.store.restore(cohort, state.by_shard(cohort.parts))
            state.store.split_by_rate()
            if new.trainable is None:
                return state.active
            state.cover(new.trainable, {**index.groups, **new.groups}, late)
            return new.trainable

        self._sequence.replace(change)

    def follow(self, changes: ModelChanges | GroupChanges, source: SelectionSource, late: bool) -> None:
        state, index = self._state, self._index
        if isinstance(changes, ModelChanges):
            removed = [index.catalog.of_param[param] for param in changes.removed.values()]
            follow = partial(self._backend.follow_model, changes)
            self.replace(NewState(discarded=removed, change_model=follow, added=changes.added), source, late=False)
            return
        if moved := {state.shards[t]: to for t, to in changes.members.items() if index.groups.get(t, to) != to}:
            self._sequence.rearrange("add_param_group", lambda: state.store.regroup(moved, late))
        index.accept_groups(changes)
