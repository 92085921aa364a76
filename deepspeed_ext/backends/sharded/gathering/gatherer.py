"""Puts the parts of gathering together for one engine. See Note [Gathering]."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import nn

from .... import compat
from ....distributed.flags import Flag
from ...buckets import Entry
from ...weight_gather import Masters
from ..collective_log import CollectiveLog
from .borrowing import watch_reads
from .budget import DryRun
from .copies import Copies
from .hooks import GatherHooks
from .policy import Policy
from .units import Params, Unit, find_units
from .writes import ForwardWrites


class Gatherer:
    """Takes the place of DeepSpeed's module hooks and trace. Call its methods on every rank, unless they are local."""

    def __init__(self, engine: compat.Engine, zero: compat.Stage3Optimizer, budget: float, log: CollectiveLog) -> None:
        self._engine = engine
        self._zero = zero
        self._budget = budget
        self.keeps_everything = budget == math.inf
        self._limits = compat.gather_limits(compat.config_of(engine))
        self._copies = Copies(zero, log)
        self._policy = Policy(self._copies, self._limits)
        self.writes = ForwardWrites(self._copies.follow_write)
        self._hooks = GatherHooks(zero.module, self._policy, self.writes, self._check_before_use)
        self._checked: set[nn.Parameter] = set()
        self._trusted = False
        self._dropped_alone = False
        """Whether copies have been dropped since the last check in a way that the other ranks may not have followed."""
        self._sizes: dict[nn.Parameter, int] = {}
        self._persistent: dict[nn.Parameter, None] = {}
        self._chosen_for: object = None
        self._trainable: list[nn.Parameter] = []
        self.units: dict[nn.Module, Unit] = {}
        self.layer_of: dict[nn.Parameter, Unit] = {}
        compat.take_over_module_hooks(zero, self.follow_model)
        self.follow_model()

    @property
    def kept(self) -> dict[nn.Parameter, int]:
        """The bytes of each parameter that the budget has room for."""
        return {param: size for param, size in self._sizes.items() if param in self._copies.to_keep}

    def follow_model(self) -> None:
        """Hook the model as it is now. It is local."""
        self._hooks.forget_calls()
        model = self._zero.module
        sizes = {param: _whole_bytes(param) for param in model.parameters() if compat.is_sharded(param)}
        for param in self._sizes.keys() - sizes.keys():
            self._copies.forget(param)
        self._persistent = dict.fromkeys(filter(compat.is_persistent, sizes))
        units = find_units(model, self._limits, sizes.keys(), self._persistent.keys())
        # Trainers put the hooks back after each generation, and the order of an unchanged model must not be lost.
        if _layout(units) != _layout(self.units):
            self.units = units
            self.layer_of = {param: unit for unit in units.values() if unit.is_layer for param in unit.own}
            self._policy.predictor.forget_model()
        self._sizes = sizes
        watch_reads(model)
        compat.set_module_hooks(self._zero, self._hooks.install(self.units))

    def follow_trainable(self, params: Iterable[nn.Parameter], packed: Iterable[Entry]) -> None:
        """``packed`` describes the parameters that train only in part. It is local."""
        self._trainable = list(params)
        self._policy.predictor.follow_trainable(trainable := frozenset(self._trainable))
        self._choose_kept(trainable)
        self._copies.update_in_place(entry for entry in packed if self._copies.stays(entry.param))

    def _choose_kept(self, trainable: frozenset[nn.Parameter]) -> None:
        """What is chosen again keeps its copy."""
        if not self._budget or not trainable:
            return
        self._sizes = {param: _whole_bytes(param) for param in self._sizes}  # there may have been a resize
        if (trainable, self._sizes) != self._chosen_for:
            self._chosen_for = (trainable, self._sizes)
            micro_batches = self._engine.gradient_accumulation_steps()
            dry_run = DryRun(self.units, self._limits, self._persistent.keys(), self._sizes, micro_batches)
            before = self._copies.to_keep
            self._copies.keep(dry_run.choose(self._budget, trainable))
            if not before <= self._copies.to_keep:  # the switch may yet fail on a rank that has not got this far
                self._dropped_alone, self._trusted = True, False

    def release_all(self) -> None:
        """Release what is held or idle. Kept and persistent copies stay. It is local."""
        self._hooks.forget_calls()

    def forget(self, params: Iterable[nn.Parameter] | None = None) -> None:
        """Drops every copy of these parameters, or of all, since their shards change. It is local."""
        if params is None:
            self.release_all()
            self._dropped_alone = True
        params = list(self._sizes if params is None else params)
        self._policy.release(params)
        for param in params:
            self._copies.forget(param)
            in_use = self._policy.is_held(param) or compat.is_inside_gathered_parameters(param)
            if not in_use and not compat.is_released(param):  # someone else has gathered it
                compat.free(param)
        self._fetch_held(params)

    def just_prefetched(self) -> list[int]:
        return list(map(compat.id_of, self._copies.just_prefetched()))

    def join_prefetch(self, ids: Container[int]) -> None:
        """Other ranks have started the all-gather of these parameters, and none of the ranks will use it."""
        self.release_all()
        params = [param for param in self._sizes if compat.id_of(param) in ids]
        self._copies.prefetch(params)
        for param in params:
            self._copies.release(param)

    def finish_prefetch(self) -> None:
        self._copies.finish_prefetch()

    def stop(self) -> None:
        self.release_all()
        self._copies.keep(())

    # A step

    def has_stale_copies(self) -> Flag:
        """A local check. The answer travels in the forward's vote, and so needs no all-reduce or wait of its own."""
        self._trusted = False
        return bool(self._budget) and (self._dropped_alone or self._copies.any_stale(shards=self._sizes, copies=()))

    def trust_copies(self) -> None:
        self._trusted = True

    def before_step(self) -> Flag:
        """Returns whether a copy that will outlast the step is stale on this rank."""
        self.release_all()
        lasting = [*self._frozen(), *self._copies.in_place]
        # With a budget each forward checks the shards, but a step renews the checksums of what it updates in place.
        return self._copies.any_stale(shards=self._copies.in_place if self._budget else lasting, copies=lasting)

    def drop_stale(self) -> None:
        self.forget(self._copies.unusable_anywhere([*self._frozen(), *self._copies.in_place], copies=True))

    def before_update(self) -> None:
        """Drops the copies of what trains, except those that the step updates in place. It is local."""
        self.forget(param for param in self._trainable if param not in self._copies.in_place)

    def prepare_updating_copies(self, masters: Masters) -> Callable[[], None]:
        return self._copies.prepare_update(masters)

    def gather_persistent(self) -> None:
        """Makes the persistent parameters readable between steps, as plain DeepSpeed does, with one collective."""
        self._copies.fetch(list(self._persistent))

    # Other ways to gather

    def on_read(self, param: nn.Parameter) -> None:
        """Someone has looked the parameter up on its module."""
        if not self._policy.is_idle(param) or compat.is_inside_gathered_parameters(param):
            return
        if compat.is_in_flight(param) or not compat.is_persistent(param):
            self._hooks.borrow(param)

    @contextmanager
    def asking(self, ask: Callable[[nn.Parameter], torch.Tensor]) -> Iterator[None]:
        """Goes around a backward in which the ranks need different weights. Each gets them through ``ask``."""
        try:
            with self._hooks.unpredictable(), self._copies.asking(ask):
                yield
        finally:
            self.release_all()
            self._policy.predictor.forget_passes()

    def before_gathered_parameters(self, params: Sequence[nn.Parameter]) -> None:
        """The block gets fresh copies from the shards, so that what it writes cannot reach a kept one."""
        self._policy.release(params)
        for param in params:
            if self._policy.is_held(param) or compat.is_persistent(param):
                self._copies.forget(param)

    def after_gathered_parameters(self, params: Sequence[nn.Parameter], modified: bool) -> None:
        for param in params if modified else ():
            self._copies.forget(param)
        self._fetch_held(params)

    def _fetch_held(self, params: Iterable[nn.Parameter]) -> None:
        """A layer that is running needs its parameters whole again."""
        self._copies.fetch(list(filter(self._policy.is_held, params)))

    def _frozen(self) -> list[nn.Parameter]:
        trainable = self._policy.predictor.trainable
        return [param for param in self._sizes if param not in trainable and self._copies.may_last(param)]

    def _check_before_use(self, unit: Unit, params: Params, outermost: bool) -> None:
        """One all-reduce serves a whole pass, unless it calls a module from outside its own."""
        if not self._budget or (not outermost and len(self._checked) == len(self._sizes)):
            return
        if outermost:
            is_model, trusted, self._trusted = unit.module is self._zero.module, self._trusted, False
            self._checked = set(self._sizes) if is_model and trusted else set()
            params = (*(self._sizes if is_model else unit.module.parameters()), *params)
        unchecked = [p for p in dict.fromkeys(params) if p not in self._checked and p in self._sizes]
        # Inside GatheredParameters a copy is fresh, and one rank may be using it alone.
        unchecked = [param for param in unchecked if not compat.is_inside_gathered_parameters(param)]
        self._checked.update(unchecked)
        self._dropped_alone &= len(self._checked) < len(self._sizes)
        if lasting := list(filter(self._copies.may_last, unchecked)):
            self.forget(self._copies.unusable_anywhere(lasting, copies=False))


def _whole_bytes(param: nn.Parameter) -> int:
    return compat.full_shape(param).numel() * param.element_size()


def _layout(units: dict[nn.Module, Unit]) -> list[tuple[int, ...]]:
    return [(unit.is_layer, *map(id, (module, *unit.own, *unit.borrowed))) for module, unit in units.items()]
