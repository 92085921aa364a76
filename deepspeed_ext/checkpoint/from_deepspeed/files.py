"""Presents what one rank of plain DeepSpeed saved under our array keys, and reads its files at stage 3."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ...compat import loss_scaler_state
from ...distributed.shard_math import shard_size
from ...errors import CheckpointError
from ...selection import Part
from ..format import schema
from ..format.schema import WEIGHT, array_key
from ..storage.reader import SavedState, Stretch
from .pickles import unpickle

CHUNK = 1 << 22  # elements


class SubGroup(NamedTuple):
    """Tensors that share an optimizer step count."""

    group: int
    shapes: dict[str, torch.Size]
    dtype: torch.dtype
    """The dtype of the masters."""
    state: SavedState


class SavedRank(ABC):
    """One rank's saved state. The files are mapped into memory, so a tensor is read only when its chunks are."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.model = unpickle(path)
        self.weights: dict[str, tuple[torch.Size, torch.dtype]] = {}
        self.frozen_by_flag: set[str] = set()
        """The tensors whose flag was off. One that was frozen after ``initialize`` still has optimizer state."""
        self.lacks_frozen = False
        self.module_state: dict[str, Any] = {}
        self.optimizer: dict[str, Any] = {"state": {}, "param_groups": []}
        """The ``state_dict`` of the inner optimizer."""
        self.sub_groups: list[SubGroup] = []
        self.loss_scaler: dict[str, Any] | None = None
        self.doubts: list[str] = []
        """Warnings about the optimizer's state."""
        with schema.decoding(path):
            if self.model["mp_world_size"] != 1:
                raise CheckpointError(f"{path.parent} is a checkpoint of a run with model parallelism")

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self.optimizer["param_groups"]

    @abstractmethod
    def chunks(self, key: str, stretch: Stretch) -> Iterator[torch.Tensor]: ...


class Stage3Files(SavedRank):
    def __init__(self, folder: Path, rank: int) -> None:
        super().__init__(stage3_model_file(folder, rank))
        self._arrays: dict[str, torch.Tensor] = {}
        model, file = self.model, optimizer_file(folder, rank)
        with schema.decoding(file):
            zero = unpickle(file)["optimizer_state_dict"]
            if zero["zero_stage"] != 3:
                raise CheckpointError(f"{self.path} and {file} are from different saves")
            self.lacks_frozen = model.get("frozen_param_shapes") is None
            for name, shape in (model.get("frozen_param_shapes") or {}).items():
                self.weights[name] = (shape, model["frozen_param_fragments"][name].dtype)
                if shape.numel():
                    self._arrays[array_key(WEIGHT, name, Part.whole(shape))] = model["frozen_param_fragments"][name]
            self.frozen_by_flag = set(self.weights)
            buffers = set(model["buffer_names"])
            self.module_state = {k: v for k, v in model["module"].items() if k in buffers or k.endswith("_extra_state")}
            self.optimizer = zero["optimizer_state_dict"]
            self.loss_scaler = loss_scaler_state(zero["loss_scaler"])
            for group, options in enumerate(self.param_groups):
                for number in options["params"]:
                    state = self.optimizer["state"].get(number, {})
                    self._add_sub_group(group, model["param_shapes"][number], zero["fp32_flat_groups"][number], state)

    def chunks(self, key: str, stretch: Stretch) -> Iterator[torch.Tensor]:
        if key not in self._arrays or self._arrays[key].numel() < stretch.total:
            raise schema.damaged(self.path, f"it lacks {key}, or has it in another size")
        return iter(self._arrays[key].detach().view(-1)[stretch.start : stretch.stop].split(CHUNK))

    def _add_sub_group(
        self, group: int, shapes: dict[str, torch.Size], master: torch.Tensor, state: dict[str, Any]
    ) -> None:
        fields, saved = split_state(master, state, master.shape)
        self.sub_groups.append(SubGroup(group, shapes, master.dtype, saved))
        self.weights |= {name: (shape, master.dtype) for name, shape in shapes.items()}
        sizes = [shard_size(shape.numel(), self.model["dp_world_size"]) for shape in shapes.values()]
        for field, flat in {WEIGHT: master, **fields}.items():  # DeepSpeed stores no weights for what trains
            for (name, shape), values in zip(shapes.items(), flat.detach().split(sizes), strict=True):
                if shape.numel():
                    self._arrays[array_key(field, name, Part.whole(shape))] = values


def split_state(
    master: torch.Tensor, state: Mapping[str, Any], shape: torch.Size
) -> tuple[dict[str, torch.Tensor], SavedState]:
    """Returns the master and the moments by field, and the state's description. A moment has the given shape."""
    moments = {k: v for k, v in state.items() if torch.is_tensor(v) and v.shape == shape and k != "step"}
    other = {key: value for key, value in state.items() if key not in moments}
    return schema.state_fields(master, moments), SavedState(
        {key: moment.dtype for key, moment in moments.items()}, other
    )


def stage3_model_file(folder: Path, rank: int) -> Path:
    return folder / f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt"


def optimizer_file(folder: Path, rank: int) -> Path:
    """Returns a rank's optimizer file. A tag that was saved in two precisions has two, and the later one counts."""
    plain = folder / f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"
    present = [file for file in (plain, plain.with_name(f"bf16_{plain.name}")) if file.exists()]
    return max(present, key=lambda file: file.stat().st_mtime_ns, default=plain)
