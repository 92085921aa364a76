"""The files of plain DeepSpeed at stages 0 to 2: one with the whole model, and above stage 0 one for each rank."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ...compat import loss_scaler_state, stage0_loss_scaler_state
from ...distributed.shard_math import shard_size
from ...errors import CheckpointError
from ...model.index import Listed
from ...selection import Part
from ..format import schema
from ..format.buffers import other_state
from ..format.schema import WEIGHT, array_key
from ..storage.matching import WEIGHTS_ONLY
from ..storage.reader import SavedState, Stretch
from .files import CHUNK, SavedRank, SubGroup, optimizer_file, split_state
from .pickles import unpickle


class WholeFiles(SavedRank):
    """Stands for all saving ranks and opens all their files, since DeepSpeed shards a param group as a whole."""

    def __init__(
        self, folder: Path, module: nn.Module, listed: Mapping[str, Listed], with_optimizer: bool, by_element: bool
    ) -> None:
        """``listed`` has the parameters that the script gave its optimizer, which may keep its state ``by_element``."""
        super().__init__(whole_model_file(folder))
        self._module, self._listed, self._by_element = module, listed, by_element
        self._fragments: dict[str, list[torch.Tensor]] = defaultdict(list)
        self._sizes: dict[str, int] = {}
        self._partition_starts: dict[int, int] = defaultdict(int)
        """For each param group, where the next rank's partition begins."""
        self._tensors: dict[str, torch.Tensor] = {}
        """The weights, under each of their names."""
        with schema.decoding(self.path):
            self._read_module()
            if with_optimizer and self.model["param_shapes"] is not None:
                self._read_partitions(folder)
            elif with_optimizer:
                self._read_stage0(self.model["optimizer"])
        trained = {name for sub_group in self.sub_groups for name in sub_group.shapes}
        self.lacks_frozen = self.weights.keys() <= trained
        self.frozen_by_flag = set(self.model.get("frozen_param_shapes") or ())

    def chunks(self, key: str, stretch: Stretch) -> Iterator[torch.Tensor]:
        fragments = self._fragments.get(key)
        if not fragments or sum(map(len, fragments)) != self._sizes[key]:
            raise schema.damaged(self.path, f"its checkpoint lacks {key}, or has it in another size")
        start = stretch.rank * shard_size(self._sizes[key], self.model["dp_world_size"]) + stretch.start
        stop = start + stretch.stop - stretch.start
        for fragment in fragments:
            if start < len(fragment) and stop > 0:
                yield from fragment[max(start, 0) : stop].split(CHUNK)
            start, stop = start - len(fragment), stop - len(fragment)

    def _read_module(self) -> None:
        others = {*self.model["buffer_names"], *other_state(self._module)}
        seen = set()
        for name, value in self.model["module"].items():
            if name in others or name.endswith("_extra_state") or not torch.is_tensor(value):
                self.module_state[name] = value
                continue
            self._tensors[name] = value
            memory = (value.data_ptr(), value.shape) if value.numel() else name
            if memory not in seen:  # a tied weight is there under each of its names
                seen.add(memory)
                self.weights[name] = (value.shape, value.dtype)
                self._add(WEIGHT, name, value)

    def _add(self, field: str, name: str, values: torch.Tensor) -> None:
        if name not in self.weights:
            raise CheckpointError(f"{self.path} has optimizer state for {name}, and not its weights; {WEIGHTS_ONLY}")
        shape = self.weights[name][0]
        if shape.numel():
            key = array_key(field, name, Part.whole(shape))
            self._fragments[key].append(values.detach().reshape(-1))
            self._sizes[key] = shape.numel()

    def _read_partitions(self, folder: Path) -> None:
        for rank in range(self.model["dp_world_size"]):
            file = optimizer_file(folder, rank)
            with schema.decoding(file):
                self._read_partition(file, unpickle(file)["optimizer_state_dict"], first=rank == 0)

    def _read_partition(self, file: Path, zero: dict[str, Any], first: bool) -> None:
        inner = zero["base_optimizer_state"]
        if not isinstance(inner, dict):
            raise CheckpointError(f"{file} is an elastic checkpoint, which has no param groups; {WEIGHTS_ONLY}")
        if first:
            self.optimizer = inner
            self.loss_scaler = loss_scaler_state(zero["loss_scaler"]) if "loss_scaler" in zero else None
        for group, master in enumerate(zero["single_partition_of_fp32_groups"]):
            (number,) = inner["param_groups"][group]["params"]
            state = inner["state"].get(number, {})
            # The moments keep the padding that the master has lost.
            padded = [v.shape for v in state.values() if torch.is_tensor(v) and v.dim() == 1 and len(v) >= len(master)]
            fields, saved = split_state(master, state, max(padded, default=master.shape))
            if first:
                self.sub_groups.append(SubGroup(group, dict(self.model["param_shapes"][group]), master.dtype, saved))
            # The file's own param_slice_mappings are wrong under round_robin_gradients.
            shapes, start = self.sub_groups[group].shapes, -self._partition_starts[group]
            paddings = zero["param_alignment_paddings"][group] if "param_alignment_paddings" in zero else None
            for (name, shape), padding in zip(shapes.items(), paddings or [0] * len(shapes), strict=True):
                stop = start + shape.numel()
                for field, flat in fields.items() if start < len(master) and stop > 0 else ():
                    self._add(field, name, flat[max(start, 0) : stop])
                start = stop + padding
            self._partition_starts[group] += len(master)
            # DeepSpeed overwrites a tag in place, so a kill leaves files of two saves.
            if _steps(saved) != _steps(self.sub_groups[group].state):
                raise CheckpointError(f"{optimizer_file(file.parent, 0)} and {file} are from different saves")

    def _read_stage0(self, saved: dict[str, Any] | None) -> None:
        """Stage 0 saves state by position. As in DeepSpeed, the script's own optimizer supplies the names."""
        if saved is None:
            raise CheckpointError(f"{self.path} was saved by an engine with no optimizer; {WEIGHTS_ONLY}")
        inner = saved.get("optimizer_state_dict", saved)
        has_masters = inner is not saved
        self.optimizer, self.loss_scaler = inner, stage0_loss_scaler_state(saved)
        members: dict[int, list[str]] = defaultdict(list)
        for name, (group, requires_grad) in self._listed.items():
            members[group] += [name] if requires_grad or not has_masters else []
        if len(members) != len(self.param_groups):
            raise self._misfit()
        sub_groups: dict[tuple[Any, ...], SubGroup] = {}
        for group, names in enumerate(members.values()):
            for name, master, state in self._by_position(saved, inner, group, names):
                if not (state or self._listed[name].requires_grad):
                    continue
                fields, described = split_state(master, state, master.shape)
                if (
                    self._by_element
                    and len(fields) == 1
                    and any(torch.is_tensor(v) and v.dim() for v in state.values())
                ):
                    raise self._misfit()
                if has_masters and not torch.equal(master.to(self._tensors[name].dtype), self._tensors[name]):
                    raise self._misfit()
                key = (group, _steps(described), *described.moments) if self._by_element else (name,)
                sub_groups.setdefault(key, SubGroup(group, {}, master.dtype, described)).shapes[name] = master.shape
                for field, values in fields.items():
                    self._add(field, name, values)
        self.sub_groups = list(sub_groups.values())
        if saved.get("cur_scale", 1) != 1:
            self.doubts.append(
                f"{self.path} is from stage 0 in fp16, where plain DeepSpeed divides gradients by a loss scale that "
                "it has not applied. The saved moments are then too small, and the next steps too large; "
                "reset_optimizer_state starts them afresh"
            )
        if not has_masters:
            self.doubts.append(
                f"{self.path} holds optimizer state by position. As in plain DeepSpeed, it is right only if this "
                "script gave its optimizer the same parameters, in the same order, as the one that saved it"
            )

    def _by_position(
        self, saved: dict[str, Any], inner: dict[str, Any], group: int, names: list[str]
    ) -> Iterator[tuple[str, torch.Tensor, dict[str, Any]]]:
        """Yields each tensor's name, master and state, in the tensor's own shape."""
        states = [inner["state"].get(number, {}) for number in inner["param_groups"][group]["params"]]
        weights = [self._tensors.get(name) for name in names]
        if "fp32_groups_flat" in saved:  # with FusedAdam, a group is one flat tensor
            flat, sizes = saved["fp32_groups_flat"][group], [0 if w is None else w.numel() for w in weights]
            if sum(sizes) != len(flat):
                raise self._misfit()
            moments = {k: v.split(sizes) for k, v in states[0].items() if torch.is_tensor(v) and v.shape == flat.shape}
            for index, (name, weight, master) in enumerate(zip(names, weights, flat.split(sizes), strict=True)):
                if weight is None:
                    raise self._misfit()
                own = {key: pieces[index].view_as(weight) for key, pieces in moments.items()}
                yield name, master.view_as(weight), states[0] | own
            return
        if len(states) != len(names):
            raise self._misfit()
        masters: list[Any] = saved["fp32_groups"][group] if "fp32_groups" in saved else weights
        for name, weight, master, state in zip(names, weights, masters, states, strict=True):
            if weight is not None and master.shape == weight.shape:
                yield name, master, state
            elif state or weight is not None:
                raise self._misfit()

    def _misfit(self) -> CheckpointError:
        return CheckpointError(
            f"{self.path} holds optimizer state by position, and it does not fit the parameters that this script gave "
            f"its optimizer. Give it the same ones as the run that saved it, or {WEIGHTS_ONLY}"
        )


def whole_model_file(folder: Path) -> Path:
    return folder / "mp_rank_00_model_states.pt"


def _steps(state: SavedState) -> int:
    return int(state.other.get("step", 0))
