"""``optimizer.state_dict()`` and ``load_state_dict``: one rank's optimizer state, without files or weights."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.autograd.graph import increment_version

from ...distributed.comparing import digest
from ...errors import CheckpointError
from ...selection import Part, by_name, union, unite
from ...state.cohort import lay_out
from ...state.update_rule import RuleState, classify
from ...training import calls
from ..format import schema
from ..format.object_state import as_data
from ..format.schema import array_key
from ..storage.directory import RANKS
from ..storage.reader import SavedState, Source, Stretch
from . import engine_state
from .cohort_records import cohort_records
from .context import CheckpointContext
from .locating import partly_loaded
from .optimizer_load import OptimizerLoad
from .snapshot import whole_parameter

_KEY = "deepspeed_ext"
_OPERATION = "load_state_dict"
_LABEL = Path("the state dict")


def state_dict(context: CheckpointContext) -> dict[str, Any]:
    """The result refers to the live tensors, as torch's does. This function does not communicate."""
    job, index = context.job, context.job.index
    job.condition.require_sound()
    cohorts, engine = job.state.store.cohorts, engine_state.around_optimizer(job)
    configured = context.configured.parts
    return {
        "state": {number: cohort.state.entries for number, cohort in enumerate(cohorts) if cohort.is_held},
        # Empty groups make an optimizer that has no engine yet refuse this state, which initialize would discard.
        "param_groups": [{**group, "params": []} for group in engine.pop("param_groups")],
        _KEY: {
            "rank": context.rank,
            "world_size": context.world_size,
            "optimizer": type(job.state.optimizer).__name__,
            "engine": engine,
            "masters": [cohort.master for cohort in cohorts],
            "cohorts": [record.model_dump() for record in cohort_records(job.state.store)],
            "shapes": {tensor.name: list(tensor.shape) for tensor in index.catalog},
            "flagged": [tensor.name for tensor in index.catalog if tensor.param.requires_grad],
            "restrictions": _plain(by_name(index.flags.restrictions)),
            "groups": by_name(index.groups),
            "schedule_baseline": _plain(by_name(job.switcher.source.baseline)),
            "configured": configured and _plain(configured),
            "configured_patterns": context.configured.patterns,
        },
    }


def _plain(parts: Mapping[str, Part]) -> dict[str, Any]:
    return {name: part.to_plain() for name, part in parts.items()}


def load_state_dict(context: CheckpointContext, state: object, sets_weights: bool) -> None:
    """Call it on every rank. Unless ``sets_weights``, a master counts only where it rounds to its weight."""
    job = context.job
    job.condition.require_running()
    job.switcher.follow_model()

    with context.vote(_OPERATION) as vote:
        job.condition.require_sound()
        job.window.require_closed("load the optimizer's state")
        source = _StateDict(context, state)
        shards = {name: source.shards[name] for name in source.parameters}
        cohorts = digest([cohort.model_dump() for cohort in source.manifest.cohorts])
        loading = OptimizerLoad(job, source, shards, context.rank, same_shards=True)
        selected = context.configured.instead_of(source.manifest.configured, source.configured_patterns, {})
        vote.must_match = {
            "the state's rows and step counts": cohorts,
            "whether the config's selection has changed": str(bool(selected)),
            "load_from_fp32_weights": str(sets_weights),
        }
    with context.vote(_OPERATION):
        loading.try_step()
    job.backend.before_load()
    with job.condition.damaged_until_done("load_state_dict failed halfway"):
        with context.vote(_OPERATION), partly_loaded(_LABEL):
            loading.fit.restore_groups()
        with partly_loaded(_LABEL), torch.no_grad():
            loading.replace_state()
            loading.restore_the_rest()
            if sets_weights:
                for cohort in job.state.store.cohorts:
                    cohort.write_weights()
                job.backend.publish_weights(job.state.by_shard(unite(job.state.active, job.state.store.frozen_parts())))
            # The next step compares the masters with the weights, which the script may yet load.
            increment_version([shard.weights for shard in job.state.by_shard(job.state.active)])
    job.backend.after_load()
    loading.give_warnings()
    if selected:
        calls.select(job, lambda: (selected, None))
    job.reporter.after_load("the optimizer's state", job.switcher.source, job.state.active)


class _StateDict(Source):
    """Presents a state dict as a checkpoint of which only this rank's optimizer state can be read."""

    def __init__(self, context: CheckpointContext, state: object) -> None:
        if not isinstance(state, Mapping) or not isinstance(state.get(_KEY), Mapping):
            raise CheckpointError(
                "load_state_dict takes what state_dict() returned on an engine with the deepspeed_ext block. To resume "
                "from a checkpoint, also one of plain DeepSpeed, use engine.load_checkpoint"
            )
        self._job, self._rank, own = context.job, context.rank, state[_KEY]
        self.shards = by_name(self._job.state.shards)
        self._arrays: dict[str, torch.Tensor] = {}
        with schema.decoding(_LABEL):
            if (own["rank"], own["world_size"]) != (context.rank, context.world_size):
                raise CheckpointError(
                    f"the state dict is that of rank {own['rank']} of {own['world_size']}. Give each rank its own, or "
                    "use engine.save_checkpoint and engine.load_checkpoint, which work at any world size"
                )
            super().__init__(_LABEL, self._describe(own))
            self.configured_patterns = own["configured_patterns"]
            self._engine_state: dict[str, Any] = as_data({**own["engine"], "param_groups": state["param_groups"]})
            self._states = [
                self._add_cohort(cohort, own["masters"][number], state["state"].get(number))
                for number, cohort in enumerate(self.manifest.cohorts)
            ]

    def value(self, rank: int, name: str) -> dict[Any, Any]:
        return self._engine_state

    def cohort_state(self, rank: int, cohort: int) -> SavedState:
        if (state := self._states[cohort]) is None:
            raise CheckpointError(
                "the state dict lacks state that another rank had, and this rank now needs. Use "
                "engine.save_checkpoint and engine.load_checkpoint, which can move state between ranks"
            )
        return state

    def has_rank(self, rank: int) -> bool:
        return rank == self._rank

    def has_state(self, rank: int, cohort: int) -> bool:
        return self._states[cohort] is not None

    def entry_point(self, rank: int) -> Path:
        return self.path

    def _chunks(self, key: str, stretch: Stretch) -> Iterator[torch.Tensor]:
        yield self._arrays[key][stretch.start : stretch.stop]

    def _describe(self, own: Mapping[str, Any]) -> schema.Manifest:
        shards, flagged = self.shards, set(own["flagged"])
        cohorts = [schema.CohortRecord.model_validate(record) for record in own["cohorts"]]
        for name in (name for cohort in cohorts for name in cohort.rows):
            if name not in shards or list(shards[name].info.shape) != own["shapes"][name]:
                raise CheckpointError(
                    f"the state dict has state for {name} {own['shapes'][name]}, which the model lacks"
                )
        trainable = union(cohort.rows for cohort in cohorts if cohort.status == "active")
        restrictions = {name: Part.of_plain(plain) for name, plain in own["restrictions"].items()}
        parameters = [
            whole_parameter(
                shard, requires_grad=name in flagged, restriction=restrictions.get(name), group=own["groups"].get(name)
            )
            for name, shard in shards.items()
            if own["shapes"].get(name) == list(shard.info.shape)
        ]
        return schema.Manifest(
            data=RANKS,
            world_size=own["world_size"],
            indexes=[f"{0:032x}"] * own["world_size"],
            counters=engine_state.counters_of(self._job.engine),
            optimizer=own["optimizer"],
            parameters=parameters,
            trainable={name: trainable[name] for name in shards if name in trainable},
            configured=own["configured"],
            cohorts=cohorts,
            schedule_baseline=own["schedule_baseline"],
        )

    def _add_cohort(
        self, cohort: schema.CohortRecord, master: torch.Tensor, state: Mapping[str, Any] | None
    ) -> SavedState | None:
        pieces, size = lay_out({self.shards[name]: part for name, part in cohort.rows.items()})
        if master.shape != (size,):
            raise ValueError(f"a master has the shape {list(master.shape)}, and should have {size} elements")
        # The load hands the memory of the present masters to new cohorts, perhaps before it has read this one.
        if any(master.data_ptr() == live.master.data_ptr() for live in self._job.state.store.cohorts):
            master = master.clone()
        moments, other = classify(state or {}, master) if cohort.owner is None else RuleState({}, dict(state or {}))
        for field, flat in schema.state_fields(master, moments).items():
            for shard, piece in pieces.items():
                self._arrays[array_key(field, shard.name, piece.part)] = piece.of(flat)
        return (
            None if state is None else SavedState({key: value.dtype for key, value in moments.items()}, as_data(other))
        )
