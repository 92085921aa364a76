"""The calls by which a script changes what a running engine trains. Make each on every rank."""

from __future__ import annotations

from collections.abc import Callable, Collection

from ..config.block import OnFreeze, check_on_freeze
from ..errors import SwitchError
from ..model.param_groups import GroupOf
from ..schedules import ScheduleSpec
from ..selection import Selected, TensorInfo, describe, refuse_crossing
from ..switching.from_schedule import FromSchedule
from ..switching.plan import Change, parts_to_compare
from ..switching.sources import ExplicitChoice, Proposal, SelectionSource
from .job import TrainingJob

Choose = Callable[[], tuple[Selected, Collection[TensorInfo] | None]]
"""Returns a selection and its scope. It is called inside the vote, so that its errors are raised on every rank."""


def refresh(job: TrainingJob, on_freeze: OnFreeze | None, group_of: GroupOf | None) -> Change:
    return job.switcher.switch(
        "refresh_trainable", lambda: _ask(job, job.switcher.source, on_freeze, group_of)
    ).change()


def select(
    job: TrainingJob, choose: Choose, on_freeze: OnFreeze | None = None, group_of: GroupOf | None = None
) -> Change:
    def propose() -> Proposal:
        if job.switcher.source.is_schedule:
            raise schedule_in_the_way()
        return _ask(job, ExplicitChoice(job.index, job.config, *choose()), on_freeze, group_of)

    return job.switcher.switch("set_trainable", propose).change()


def set_schedule(job: TrainingJob, parse: Callable[[], ScheduleSpec | None]) -> Change:
    def propose() -> Proposal:
        index, present = job.index, job.switcher.source
        if (spec := parse()) is None:
            return Proposal(source=ExplicitChoice(index, job.config, job.state.active) if present.is_schedule else None)
        baseline = present.baseline or index.catalog.ordered(index.flags.read() | index.unlisted)
        source = FromSchedule(index, job.config, job.state.rule, spec, baseline, job.schedule_state)
        return Proposal(source.wanted(job.engine.global_steps), source, to_compare=source.to_compare())

    change = job.switcher.switch("set_schedule", propose).change()
    job.routing.follow_schedule()
    return change


def reset(job: TrainingJob, choose: Choose) -> None:
    operation, state = "reset_optimizer_state", job.state

    def propose() -> Proposal:
        selected, late = choose()[0], job.engine.global_steps > 0
        job.window.require_closed(f"reset the optimizer state of {describe(selected)}")
        state.rule.check_restart(selected)
        for tensor, part in state.store.in_the_way(selected).items():
            refuse_crossing(tensor, selected[tensor], part, ", and the optimizer state of this one is divided already")
            if part & selected[tensor] and part - selected[tensor]:
                raise state.rule.needs_elementwise(f"resetting only some {selected[tensor].noun} of {tensor.name}")
        job.sequence.prepare(selected)
        return Proposal(
            to_compare=parts_to_compare(selected, "reset"),
            then=lambda: job.sequence.rearrange(operation, lambda: state.store.reset(state.by_shard(selected), late)),
        )

    job.switcher.switch(operation, propose)


def schedule_in_the_way() -> SwitchError:
    return SwitchError("a schedule decides what trains; end it first with set_schedule(target, None)")


def _ask(job: TrainingJob, source: SelectionSource, on_freeze: OnFreeze | None, group_of: GroupOf | None) -> Proposal:
    fate = None if on_freeze is None else check_on_freeze(on_freeze)
    return Proposal(source.wanted(job.engine.global_steps), source, fate, group_of)
