"""A checkpoint of plain DeepSpeed, presented as one of ours."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from ...compat import CHECKPOINT_KEYS, Engine
from ...errors import CheckpointError, name_some
from ...selection import Part, by_name
from ...state.inner_optimizer import group_options, has_own_state
from ...training.job import job_of
from ..format import schema
from ..format.object_state import as_data
from ..storage.directory import RANKS
from ..storage.matching import WEIGHTS_ONLY
from ..storage.reader import SavedState, Source, Stretch
from .files import SavedRank, Stage3Files, stage3_model_file
from .whole_files import WholeFiles, whole_model_file


class DeepSpeedCheckpoint(Source):
    """Opens the ranks' files as they are needed, and describes them by a manifest that it makes up."""

    def __init__(self, path: Path, engine: Engine, with_optimizer: bool) -> None:
        self.path, job = path, job_of(engine.optimizer)  # an engine with no optimizer has no job
        self._engine, self._job, self._with_optimizer = engine, job, with_optimizer
        self._own_groups = job.state.optimizer.param_groups if job else []
        self._ranks: dict[int, SavedRank] = {}
        listed, rank = job.index.listed if job else {}, dist.get_rank(engine.seq_data_parallel_group)
        self._whole = None
        if _holds_whole_weights(path):
            self._whole = WholeFiles(path, engine.module, listed, with_optimizer, not job or job.state.rule.can_split)
        # Every rank's files describe the whole, and with node-local storage a rank has only its own.
        first = self._files(rank if stage3_model_file(path, rank).exists() else 0)
        self.lacks_frozen, self.doubts = first.lacks_frozen, first.doubts
        self._sub_groups: list[int] = []  # the number of each cohort's sub-group
        with schema.decoding(first.path):
            self._groups = self._map_groups(first)
            super().__init__(path, self._describe(first))

    def value(self, rank: int, name: str) -> dict[Any, Any]:
        files = self._files(rank)
        with schema.decoding(files.path):
            return as_data(self._value(files, name))

    def cohort_state(self, rank: int, cohort: int) -> SavedState:
        state = self._files(rank).sub_groups[self._sub_groups[cohort]].state
        return SavedState(state.moments, as_data(state.other))

    def has_rank(self, rank: int) -> bool:
        return self._whole is not None or stage3_model_file(self.path, rank).exists()

    def entry_point(self, rank: int) -> Path:
        return self._whole.path if self._whole else stage3_model_file(self.path, rank)

    def _chunks(self, key: str, stretch: Stretch) -> Iterator[torch.Tensor]:
        return self._files(stretch.rank).chunks(key, stretch)

    def _value(self, files: SavedRank, name: str) -> dict[Any, Any]:
        if name == "client":
            return {key: value for key, value in files.model.items() if key not in CHECKPOINT_KEYS}
        if name == "module":
            return dict(files.module_state)
        groups, own = (list(map(group_options, g)) for g in (files.param_groups, self._own_groups))
        return {
            "param_groups": self._spread(groups, [{} for _ in own]),
            "optimizer": self._own_state(files, self._spread(groups, own)),
            "loss_scaler": files.loss_scaler,
            "lr_scheduler": self._scheduler_state(files.model.get("lr_scheduler")),
            **{key: files.model.get(key) for key in ("random_ltd", "data_sampler")},
        }

    def _files(self, rank: int) -> SavedRank:
        if self._whole:
            return self._whole
        if rank not in self._ranks:
            files = Stage3Files(self.path, rank)
            # DeepSpeed overwrites a tag in place, so a kill, or a save by fewer ranks, leaves files of two saves.
            for other in list(self._ranks.values())[:1]:
                if _identity(other) != _identity(files):
                    raise CheckpointError(f"{other.path} and {files.path} are from different saves")
            self._ranks[rank] = files
        return self._ranks[rank]

    def _own_state(self, files: SavedRank, groups: list[dict[str, Any]]) -> dict[str, Any] | None:
        """Returns the optimizer's ``state_dict`` without the state of its parameters."""
        if not (self._job and self._with_optimizer and has_own_state(self._job.state.optimizer)):
            return None
        extra = {key: value for key, value in files.optimizer.items() if key not in ("state", "param_groups")}
        if unplaced := [str(key) for key, value in extra.items() if _has_arrays(value)]:
            raise CheckpointError(
                f"in {self.path}, the optimizer keeps tensors under {name_some(unplaced)}, and nothing tells which "
                f"parameters they belong to; {WEIGHTS_ONLY}"
            )
        state = {key: value for key, value in files.optimizer["state"].items() if not isinstance(key, int)}
        return {**extra, "state": state, "param_groups": [{**group, "params": []} for group in groups]}

    def _describe(self, files: SavedRank) -> schema.Manifest:
        model = files.model
        cohorts = []
        # A tensor with no optimizer state may be the base model's, for all that the files tell.
        flags: dict[str, dict[str, Any]] = {name: {"base": True} for name in files.weights}
        for number, (group, shapes, dtype, state) in enumerate(files.sub_groups):
            group = group if self._groups is None else self._groups[group]
            for name in shapes:
                flags[name] = {"reached": True, "group": group, "requires_grad": name not in files.frozen_by_flag}
            steps = int(state.other.get("step", model["global_steps"] - model["skipped_steps"]))
            whole = {name: Part.whole(shape) for name, shape in shapes.items() if shape.numel()}
            if whole:
                cohorts.append(schema.CohortRecord(status="active", group=group, steps=steps, dtype=dtype, rows=whole))
                self._sub_groups.append(number)
        found = {name: part for cohort in cohorts for name, part in cohort.rows.items()}
        in_order = (name for name, _ in self._engine.module.named_parameters())
        trainable = {name: found[name] for name in in_order if name in found} | found
        window = self._engine.gradient_accumulation_steps()
        return schema.Manifest(
            data=RANKS,
            world_size=model["dp_world_size"],
            indexes=[f"{0:032x}"] * model["dp_world_size"],
            counters=schema.Counters(
                **{key: model[key] for key in ("global_steps", "global_samples", "skipped_steps")},
                micro_steps=model["global_steps"] * window,
                gradient_accumulation_steps=window,
            ),
            optimizer=None,
            parameters=[schema.parameter_record((name,), *files.weights[name], **own) for name, own in flags.items()],
            trainable=trainable,
            cohorts=cohorts,
        )

    def _map_groups(self, files: SavedRank) -> dict[int, int] | None:
        """Maps the saved param groups to ours by their members, if DeepSpeed has deleted empty ones."""
        count = len(files.param_groups)
        if self._job is None or count >= len(self._own_groups):
            return None
        known = by_name(self._job.index.groups)
        pairs = {(group, known[name]) for group, shapes, *_ in files.sub_groups for name in shapes if name in known}
        mapping = dict(pairs)
        return mapping if len(pairs) == len(mapping) == len(set(mapping.values())) == count else None

    def _spread(self, saved: list[Any], own: list[Any]) -> list[Any]:
        """Moves the items for DeepSpeed's groups to the places of our groups, and fills the gaps from ``own``."""
        if self._groups is None:
            return saved
        moved = {self._groups[number]: item for number, item in enumerate(saved)}
        return [moved.get(number, item) for number, item in enumerate(own)]

    def _scheduler_state(self, saved: Any) -> Any:
        scheduler = self._engine.lr_scheduler
        if self._groups is None or scheduler is None or not isinstance(saved, dict):
            return saved
        lengths = (len(self._groups), len(self._own_groups))

        def spread(theirs: Any, ours: Any) -> Any:
            if isinstance(theirs, dict) and isinstance(ours, dict):
                return {key: spread(value, ours.get(key)) for key, value in theirs.items()}
            if not isinstance(theirs, list) or not isinstance(ours, list):
                return theirs
            if len(theirs) == len(ours):  # such as the schedulers inside a SequentialLR
                return list(map(spread, theirs, ours))
            return self._spread(theirs, ours) if (len(theirs), len(ours)) == lengths else theirs

        return spread(saved, scheduler.state_dict())


def _has_arrays(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return any(map(_has_arrays, value.values() if isinstance(value, dict) else value))
    return torch.is_tensor(value) and value.dim() > 0


def _holds_whole_weights(folder: Path) -> bool:
    """Whether the tag is from a stage below 3. If it was saved at two stages, the later files count."""
    files = list(folder.glob("*mp_rank_00_model_states.pt"))
    return max(files, key=lambda file: file.stat().st_mtime_ns, default=None) == whole_model_file(folder)


def _identity(files: SavedRank) -> tuple[Any, ...]:
    return tuple(files.model.get(key) for key in ("dp_world_size", "global_steps", "param_shapes"))
