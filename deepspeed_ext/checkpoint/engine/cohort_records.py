"""Describes the cohorts for a checkpoint, and encodes the optimizer state that is not laid out like their masters."""

from __future__ import annotations

import numpy as np

from ...distributed.exchange import assign_owners
from ...state.cohort import Cohort, WholeCohort
from ...state.cohort_store import CohortStore
from ...training.job import TrainingJob
from ..format import schema
from ..format.array import Array
from ..format.object_state import to_plain
from ..format.values import Encoder


def cohort_records(store: CohortStore) -> list[schema.CohortRecord]:
    """If every rank has a cohort's state, the ranks take turns as its owner, and so share the writing."""
    owners = {cohort: cohort.owner for cohort in store.cohorts if isinstance(cohort, WholeCohort)}
    if common := [cohort for cohort, owner in owners.items() if owner is None]:
        loads = np.zeros(common[0].shard.partition.world_size, dtype=np.int64)
        owners.update(zip(common, assign_owners([cohort.part.numel for cohort in common], loads), strict=True))
    return [
        schema.CohortRecord(
            status=status.name.lower(),  # type: ignore[arg-type]
            group=cohort.group,
            steps=cohort.steps,
            dtype=cohort.master.dtype,
            rows={shard.name: part for shard, part in cohort.parts.items()},
            warming_up=cohort.warming_up,
            rested=cohort.rested,
            owner=owners[cohort] if isinstance(cohort, WholeCohort) else None,
        )
        for cohort, status in store.cohorts.items()
    ]


class SavedCohorts:
    """One rank's record of the cohorts. It refers to the live tensors."""

    def __init__(self, job: TrainingJob) -> None:
        self._job, store = job, job.state.store
        self.records = cohort_records(store)
        self.other_arrays: dict[Cohort, list[Array]] = {cohort: [] for cohort in store.cohorts}
        self.states = [
            self._state(cohort, record) if self._saves(cohort, record) else None
            for cohort, record in zip(store.cohorts, self.records, strict=True)
        ]

    def _saves(self, cohort: Cohort, record: schema.CohortRecord) -> bool:
        if not isinstance(cohort, WholeCohort):
            return bool(cohort.master.numel())
        # With node-local storage a rank can read only its own files.
        is_local = self._job.engine.use_node_local_storage()
        return cohort.is_held if is_local else record.owner == cohort.shard.partition.rank

    def _state(self, cohort: Cohort, record: schema.CohortRecord) -> schema.CohortState:
        job, where, (moments, other) = self._job, "the optimizer's state", cohort.state
        # Keys that depend on no other cohort let a later save find the arrays that have not changed.
        encoder = Encoder(schema.array_key("other", *next(iter(record.rows.items()))))
        encoded = encoder.encode(to_plain(other, where, job.state.optimizer, job.engine.module), where)
        self.other_arrays[cohort] = encoder.arrays
        return schema.CohortState(moments={key: moment.dtype for key, moment in moments.items()}, other=encoded)
