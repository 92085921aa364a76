"""Tells whether the user has changed the config's selection since a checkpoint was saved."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping
from weakref import WeakValueDictionary

from ...distributed.comparing import digest
from ...selection import Part, Selected, TensorInfo, by_name
from ...switching.startup import configured_selection
from ...training.job import TrainingJob

_SCHEDULE = "schedule"


class Configured:
    """Owns the selection that the config gave at start-up."""

    def __init__(self, job: TrainingJob) -> None:
        self._job = job
        # Resolve it now, since its file may be gone by the first save. Start-up has given the warnings already.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            selected = configured_selection(job.config, job.index.catalog)
        self.parts = None if selected is None else by_name(selected)
        """The parts, by the tensors' names at start-up. None if the config has no selection."""
        self._tensors = WeakValueDictionary({tensor.name: tensor for tensor in selected or ()})
        patterns = job.config.trainable or job.config.unfrozen_parameters
        is_text = isinstance(patterns, list | tuple) or (isinstance(patterns, str) and not os.path.isfile(patterns))
        self.patterns = digest((job.config.selection_keys, patterns)) if is_text else None
        """A hash of the patterns. Unlike the parts, it does not change if the script resizes the model first."""
        if job.config.schedule is not None:
            self.patterns = _SCHEDULE

    def instead_of(
        self, saved: Mapping[str, Part] | None, patterns: object, tensors: Mapping[str, TensorInfo]
    ) -> Selected | None:
        """Returns the config's selection if it differs from the saved one, or None to go on with the saved set.

        ``tensors`` maps the checkpoint's names to the model's tensors. Call it before the load changes the set.
        """
        then = {tensors[key].name if key in tensors else key: part.to_plain() for key, part in (saved or {}).items()}
        same_parts = then == {name: part.to_plain() for name, part in (self.parts or {}).items()}
        same_patterns = self.patterns is not None and patterns == self.patterns
        if self._job.switcher.source.is_schedule or same_patterns or (same_parts and patterns != _SCHEDULE):
            return None
        if self.parts is None:
            return dict(self._job.state.active) or None
        catalog = self._job.index.catalog
        found = ((catalog.tensors.get(name) or self._tensors.get(name), part) for name, part in self.parts.items())
        return catalog.carried_over({tensor: part for tensor, part in found if tensor}) or None
