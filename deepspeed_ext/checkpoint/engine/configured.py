"""Tells whether the user has changed the config's selection since a checkpoint was saved."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping

from ...distributed.comparing import digest
from ...selection import RowsByName
from ...switching.baseline import carried_over
from ...switching.startup import configured_selection
from ...training.job import TrainingJob

_SCHEDULE = "schedule"


class Configured:
    """What the config selected at start-up."""

    def __init__(self, job: TrainingJob) -> None:
        self._job, self._tensors = job, dict(job.switcher.catalog.tensors)
        # It is resolved now, since it may be in a file that is gone by the first save. Start-up has warned already.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            self.rows = configured_selection(job.config, job.switcher.catalog)
            """None if the config has no selection."""
        self._ids = {name: id(job.state.shards[name].param) for name in self.rows or ()}
        patterns = job.config.trainable or job.config.unfrozen_parameters
        is_text = isinstance(patterns, list | tuple) or (isinstance(patterns, str) and not os.path.isfile(patterns))
        self.patterns = digest((job.config.selection_keys, patterns)) if is_text else None
        """The same patterns select other rows if the script has resized the model before ``initialize`` this time."""
        if job.config.schedule is not None:
            self.patterns = _SCHEDULE

    def instead_of(self, rows: RowsByName | None, patterns: object, names: Mapping[str, str]) -> RowsByName | None:
        """What to train after loading a checkpoint that has these records, or None if its own set is to go on.

        ``names`` gives the model's name for each of the checkpoint's. Call it before the load changes the set.
        """
        switcher = self._job.switcher
        then = None if rows is None else {names.get(name, name): picked for name, picked in rows.items()}
        same_rows = then == self.rows and patterns != _SCHEDULE
        if switcher.has_schedule or same_rows or (self.patterns is not None and patterns == self.patterns):
            return None
        if self.rows is None:
            return dict(self._job.state.active) or None
        shards = self._job.state.shards
        by_id = {id(shard.param): name for name, shard in shards.items()}
        renamed = {old: new for old, key in self._ids.items() if (new := old if old in shards else by_id.get(key))}
        return carried_over(self.rows, self._tensors, renamed, switcher.catalog) or None
