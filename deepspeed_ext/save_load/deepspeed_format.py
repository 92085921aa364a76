"""A checkpoint of plain DeepSpeed's ZeRO-3, presented as one of ours. Its files are pickles, which can run code."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from ..checkpoint import schema
from ..checkpoint.reader import SavedState, Source, Stretch
from ..checkpoint.schema import MASTER, WEIGHT, array_key, moment_field
from ..compat import CHECKPOINT_KEYS, loss_scaler_state
from ..errors import CheckpointError
from ..selection import Rows, TensorInfo
from ..state.optimizer_traits import is_elementwise
from . import engine_state
from .context import CheckpointContext

_CHUNK = 1 << 22  # elements


class _RankFiles:
    """One rank's two files, mapped into memory, with their tensors under our keys."""

    def __init__(self, folder: Path, rank: int) -> None:
        self.path = _model_file(folder, rank)
        self.model = _unpickle(self.path)
        optimizer_file = folder / f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"
        in_bf16 = optimizer_file.with_name(f"bf16_{optimizer_file.name}")
        # A tag that was saved in both precisions has both files, and the model file belongs to the later one.
        present = [file for file in (optimizer_file, in_bf16) if file.exists()]
        optimizer_file = max(present, key=lambda file: file.stat().st_mtime_ns, default=optimizer_file)
        self.arrays: dict[str, torch.Tensor] = {}
        self.states: list[SavedState] = []
        with schema.decoding(optimizer_file):
            self.zero = _unpickle(optimizer_file)["optimizer_state_dict"]
            if self.zero["zero_stage"] != 3 or self.model["mp_world_size"] != 1:
                raise CheckpointError(f"{folder} is not a checkpoint of ZeRO stage 3 without model parallelism")
            for name, shape in (self.model.get("frozen_param_shapes") or {}).items():
                if shape.numel():
                    self.arrays[array_key(WEIGHT, name, _all_rows(shape))] = self.model["frozen_param_fragments"][name]
            sub_groups = zip(self.model["param_shapes"], self.zero["fp32_flat_groups"], strict=True)
            for number, (shapes, master) in enumerate(sub_groups):
                self._add_sub_group(shapes, master, self.zero["optimizer_state_dict"]["state"].get(number, {}))

    def _add_sub_group(self, shapes: dict[str, torch.Size], master: torch.Tensor, state: dict[str, Any]) -> None:
        moments = {key: value for key, value in state.items() if torch.is_tensor(value) and value.shape == master.shape}
        other = {key: value for key, value in state.items() if key not in moments}
        self.states.append(SavedState({key: moment.dtype for key, moment in moments.items()}, other))
        sizes = [-(-shape.numel() // self.model["dp_world_size"]) for shape in shapes.values()]
        # DeepSpeed stores no weights for what trains.
        for field, flat in {WEIGHT: master, MASTER: master, **{moment_field(k): v for k, v in moments.items()}}.items():
            for (name, shape), part in zip(shapes.items(), flat.detach().split(sizes), strict=True):
                self.arrays[array_key(field, name, _all_rows(shape))] = part


class DeepSpeedCheckpoint(Source):
    """Opens the ranks' files as they are needed, and describes them by a manifest that it makes up."""

    def __init__(self, path: Path, context: CheckpointContext) -> None:
        self.path = path
        self._job = context.job
        self._configured = context.configured
        self._ranks: dict[int, _RankFiles] = {}
        # Every rank's files describe the whole, and with node-local storage a rank has only its own.
        first = self._files(context.rank if _model_file(path, context.rank).exists() else 0)
        self.lacks_frozen = first.model.get("frozen_param_shapes") is None
        self._sub_groups: list[int] = []  # of each cohort
        with schema.decoding(first.path):
            self._groups = self._map_groups(first)
            super().__init__(path, self._describe(first))

    def value(self, rank: int, name: str) -> dict[Any, Any]:
        files = self._files(rank)
        with schema.decoding(files.path):
            if name == "client":
                return {key: value for key, value in files.model.items() if key not in CHECKPOINT_KEYS}
            if name == "module":
                entries, buffers = files.model["module"].items(), set(files.model["buffer_names"])
                return {key: value for key, value in entries if key in buffers or key.endswith("_extra_state")}
            groups = [engine_state.group_options(g) for g in files.zero["optimizer_state_dict"]["param_groups"]]
            return {
                "param_groups": self._spread(groups, [{} for _ in self._job.state.optimizer.param_groups]),
                "loss_scaler": loss_scaler_state(files.zero["loss_scaler"]),
                "lr_scheduler": self._scheduler_state(files.model.get("lr_scheduler")),
                **{key: files.model.get(key) for key in ("random_ltd", "data_sampler")},
            }

    def cohort_state(self, rank: int, cohort: int) -> SavedState:
        return self._files(rank).states[self._sub_groups[cohort]]

    def entry_point(self, rank: int) -> Path:
        return _model_file(self.path, rank)

    def _chunks(self, key: str, stretch: Stretch) -> Iterator[torch.Tensor]:
        files = self._files(stretch.rank)
        if key not in files.arrays or files.arrays[key].numel() < stretch.total:
            raise schema.damaged(files.path, f"it lacks {key}, or has it in another size")
        return iter(files.arrays[key].detach().view(-1)[stretch.start : stretch.stop].split(_CHUNK))

    def _files(self, rank: int) -> _RankFiles:
        if rank not in self._ranks:
            files = _RankFiles(self.path, rank)
            # DeepSpeed overwrites a tag in place, so a kill, or a save by fewer ranks, leaves files of two saves.
            for other in list(self._ranks.values())[:1]:
                if _identity(other) != _identity(files):
                    raise CheckpointError(f"{other.path} and {files.path} are from different saves")
            self._ranks[rank] = files
        return self._ranks[rank]

    def _describe(self, files: _RankFiles) -> schema.Manifest:
        model, job = files.model, self._job
        frozen = model.get("frozen_param_shapes") or {}
        parameters = {
            name: _parameter(name, shape, model["frozen_param_fragments"][name].dtype) for name, shape in frozen.items()
        }
        cohorts = []
        for group, number, shapes in _sub_groups(files):
            group = group if self._groups is None else self._groups[group]
            dtype = files.zero["fp32_flat_groups"][number].dtype
            for name, shape in shapes.items():
                parameters[name] = _parameter(name, shape, dtype, group)
                parameters[name].requires_grad = name not in frozen  # frozen by flag after initialize, it is in both
            steps = int(files.states[number].other.get("step", model["global_steps"] - model["skipped_steps"]))
            rows = {name: _all_rows(shape) for name, shape in shapes.items()}
            for members in [rows] if is_elementwise(job.state.optimizer) else [{name: rows[name]} for name in rows]:
                cohorts.append(schema.Cohort(status="active", group=group, steps=steps, dtype=dtype, rows=members))
                self._sub_groups.append(number)
        found = {name: rows for cohort in cohorts for name, rows in cohort.rows.items()}
        trainable = {name: found[name] for name in job.state.shards if name in found} | found  # in the model's order
        window = job.engine.gradient_accumulation_steps()
        return schema.Manifest(
            data=f"data-{0:016x}",
            world_size=model["dp_world_size"],
            indexes=[f"{0:032x}"] * model["dp_world_size"],
            counters=schema.Counters(
                **{key: model[key] for key in ("global_steps", "global_samples", "skipped_steps")},
                micro_steps=model["global_steps"] * window,
                gradient_accumulation_steps=window,
            ),
            optimizer=None,
            parameters=list(parameters.values()),
            trainable=trainable,
            configured=None if self._configured is None else trainable,
            cohorts=cohorts,
        )

    def _map_groups(self, files: _RankFiles) -> dict[int, int] | None:
        """DeepSpeed deletes empty param groups. If it did, each saved group's members show which of ours it is."""
        count = len(files.zero["optimizer_state_dict"]["param_groups"])
        if count >= len(self._job.state.optimizer.param_groups):
            return None
        known = self._job.switcher.groups
        pairs = {(group, known[name]) for group, _, shapes in _sub_groups(files) for name in shapes if name in known}
        mapping = dict(pairs)
        return mapping if len(pairs) == len(mapping) == len(set(mapping.values())) == count else None

    def _spread(self, saved: list[Any], own: list[Any]) -> list[Any]:
        """A list with an item for each of DeepSpeed's groups, filled up from ours."""
        if self._groups is None:
            return saved
        moved = {self._groups[number]: item for number, item in enumerate(saved)}
        return [moved.get(number, item) for number, item in enumerate(own)]

    def _scheduler_state(self, saved: Any) -> Any:
        scheduler = self._job.engine.lr_scheduler
        if self._groups is None or scheduler is None or not isinstance(saved, dict):
            return saved
        lengths = (len(self._groups), len(self._job.state.optimizer.param_groups))

        def spread(theirs: Any, ours: Any) -> Any:
            if isinstance(theirs, dict) and isinstance(ours, dict):
                return {key: spread(value, ours.get(key)) for key, value in theirs.items()}
            if not isinstance(theirs, list) or not isinstance(ours, list):
                return theirs
            if len(theirs) == len(ours):  # such as the schedulers inside a SequentialLR
                return list(map(spread, theirs, ours))
            return self._spread(theirs, ours) if (len(theirs), len(ours)) == lengths else theirs

        return spread(saved, scheduler.state_dict())


def _model_file(folder: Path, rank: int) -> Path:
    return folder / f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt"


def _unpickle(path: Path) -> Any:
    try:
        return torch.load(path, map_location="cpu", mmap=True, weights_only=False)
    except Exception as error:  # a pickle can raise anything
        raise CheckpointError(f"cannot read {path}: {error}") from error


def _identity(files: _RankFiles) -> tuple[Any, ...]:
    return tuple(files.model.get(key) for key in ("dp_world_size", "global_steps", "param_shapes"))


def _sub_groups(files: _RankFiles) -> Iterator[tuple[int, int, dict[str, torch.Size]]]:
    """The param group, the number and the members of each."""
    for group, options in enumerate(files.zero["optimizer_state_dict"]["param_groups"]):
        for number in options["params"]:
            yield group, number, files.model["param_shapes"][number]


def _all_rows(shape: torch.Size) -> Rows:
    return TensorInfo(("",), tuple(shape)).all_rows


def _parameter(name: str, shape: torch.Size, dtype: torch.dtype, group: int | None = None) -> schema.Parameter:
    """``group`` is None for a frozen one, which may be the base model's for all that the files tell."""
    rows, trains = _all_rows(shape), group is not None
    return schema.Parameter(
        names=[name],
        shape=list(shape),
        dtype=dtype,
        parts=[schema.Part(rows=rows, dtype=dtype)] if rows else [],
        base=not trains,
        reached=trains,
        group=group,
    )
