"""``optimizer.state_dict()`` and ``load_state_dict``: one rank's optimizer state, without files or weights."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.autograd.graph import increment_version

from ...distributed.comparing import digest
from ...errors import CheckpointError
from ...selection import Rows, RowsByName
from ...state.cohort import lay_out
from ...switching.switcher import Choice
from ..format import schema
from ..format.object_state import as_data
from ..format.schema import MASTER, array_key, moment_field
from ..storage.reader import SavedState, Source, Stretch
from . import engine_state
from .context import CheckpointContext
from .locating import partly_loaded
from .optimizer_load import OptimizerLoad
from .snapshot import cohort_records, whole_parameter

_KEY = "deepspeed_ext"
_OPERATION = "load_state_dict"
_LABEL = Path("the state dict")


def state_dict(context: CheckpointContext) -> dict[str, Any]:
    """It refers to the live tensors, as torch's does, and does not communicate."""
    job, switcher = context.job, context.job.switcher
    job.condition.require_sound()
    cohorts, engine = job.state.store.cohorts, engine_state.around_optimizer(job, context.first_groups)
    configured = context.configured.rows
    return {
        "state": {number: dict(cohort.state) for number, cohort in enumerate(cohorts)},
        # With no members, an optimizer that has no engine yet refuses the state, which initialize would discard.
        "param_groups": [{**group, "params": []} for group in engine.pop("param_groups")],
        _KEY: {
            "rank": context.rank,
            "world_size": context.world_size,
            "optimizer": type(job.state.optimizer).__name__,
            "engine": engine,
            "masters": [cohort.master for cohort in cohorts],
            "cohorts": [record.model_dump() for record in cohort_records(job.state.store)],
            "shapes": {name: list(shard.info.shape) for name, shard in job.state.shards.items()},
            "flagged": [name for name, shard in job.state.shards.items() if shard.param.requires_grad],
            "restrictions": {name: list(rows.edges) for name, rows in switcher.restrictions.items()},
            "groups": dict(switcher.groups),
            "schedule_baseline": {name: list(rows.edges) for name, rows in switcher.schedule_baseline.items()},
            "configured": configured and {name: list(rows.edges) for name, rows in configured.items()},
            "configured_patterns": context.configured.patterns,
        },
    }


def load_state_dict(context: CheckpointContext, state: object, sets_weights: bool) -> None:
    """Call it on every rank. Unless ``sets_weights``, a master counts only where it rounds to its weight."""
    job = context.job
    job.condition.require_running()
    job.switcher.follow_model()

    with context.vote(_OPERATION) as vote:
        job.condition.require_sound()
        job.window.require_closed("load the optimizer's state")
        source = _StateDict(context, state)
        shards = {name: job.state.shards[name] for name in source.parameters}
        cohorts = digest([cohort.model_dump() for cohort in source.manifest.cohorts])
        loading = OptimizerLoad(context, source, shards, context.rank, same_shards=True)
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
                job.backend.publish_weights(job.state.by_shard(job.state.active | job.state.store.frozen_rows()))
            # The next step compares the masters with the weights, which the script may yet load.
            increment_version([job.state.shards[name].weights for name in job.state.active])
    job.backend.after_load()
    if selected:
        job.switcher.select(lambda: Choice(selected), None, None)
    job.switcher.report_load("the optimizer's state")


class _StateDict(Source):
    """Presents a state dict as a checkpoint of which only this rank's optimizer state can be read."""

    def __init__(self, context: CheckpointContext, state: object) -> None:
        if not isinstance(state, Mapping) or not isinstance(state.get(_KEY), Mapping):
            raise CheckpointError(
                "load_state_dict takes what state_dict() returned on an engine with the deepspeed_ext block. To resume "
                "from a checkpoint, also one of plain DeepSpeed, use engine.load_checkpoint"
            )
        self._job, own = context.job, state[_KEY]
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
                self._add_cohort(cohort, own["masters"][number], state["state"][number])
                for number, cohort in enumerate(self.manifest.cohorts)
            ]

    def value(self, rank: int, name: str) -> dict[Any, Any]:
        return self._engine_state

    def cohort_state(self, rank: int, cohort: int) -> SavedState:
        return self._states[cohort]

    def entry_point(self, rank: int) -> Path:
        return self.path

    def _chunks(self, key: str, stretch: Stretch) -> Iterator[torch.Tensor]:
        yield self._arrays[key][stretch.start : stretch.stop]

    def _describe(self, own: Mapping[str, Any]) -> schema.Manifest:
        shards, flagged = self._job.state.shards, set(own["flagged"])
        cohorts = [schema.Cohort.model_validate(record) for record in own["cohorts"]]
        for name in (name for cohort in cohorts for name in cohort.rows):
            if name not in shards or list(shards[name].info.shape) != own["shapes"][name]:
                raise CheckpointError(
                    f"the state dict has state for {name} {own['shapes'][name]}, which the model lacks"
                )
        trainable: RowsByName = {}
        for cohort in cohorts:
            for name, rows in cohort.rows.items() if cohort.status == "active" else ():
                trainable[name] = trainable.get(name, rows) | rows
        restrictions = {name: Rows(tuple(edges)) for name, edges in own["restrictions"].items()}
        parameters = [
            whole_parameter(
                shard, requires_grad=name in flagged, restriction=restrictions.get(name), group=own["groups"].get(name)
            )
            for name, shard in shards.items()
            if own["shapes"].get(name) == list(shard.info.shape)
        ]
        return schema.Manifest(
            data="ranks",
            world_size=own["world_size"],
            indexes=[f"{0:032x}"] * own["world_size"],
            counters=engine_state.counters_of(self._job.engine),
            optimizer=own["optimizer"],
            parameters=parameters,
            trainable=self._job.switcher.catalog.ordered(trainable),
            configured=own["configured"],
            cohorts=cohorts,
            schedule_baseline=own["schedule_baseline"],
        )

    def _add_cohort(self, cohort: schema.Cohort, master: torch.Tensor, state: Mapping[str, Any]) -> SavedState:
        pieces, size = lay_out(self._job.state.by_shard(cohort.rows))
        if master.shape != (size,):
            raise ValueError(f"a master has the shape {list(master.shape)}, and should have {size} elements")
        # The load hands the memory of the present masters to new cohorts, perhaps before it has read this one.
        if any(master.data_ptr() == live.master.data_ptr() for live in self._job.state.store.cohorts):
            master = master.clone()
        moments = {key: value for key, value in state.items() if torch.is_tensor(value) and value.shape == master.shape}
        for field, flat in {MASTER: master, **{moment_field(key): value for key, value in moments.items()}}.items():
            for shard, piece in pieces.items():
                self._arrays[array_key(field, shard.name, piece.rows)] = piece.of(flat)
        other = {key: value for key, value in state.items() if key not in moments}
        return SavedState({key: value.dtype for key, value in moments.items()}, as_data(other))
