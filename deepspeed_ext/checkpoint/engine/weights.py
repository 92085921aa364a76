"""Loads the state that needs no optimizer: the weights, buffers, extra state and client state."""

from __future__ import annotations

from collections.abc import Mapping
from types import MappingProxyType

import torch
from deepspeed.accelerator import get_accelerator
from torch import nn

from ...errors import CheckpointError, name_some, warn
from ...selection import Part, TensorInfo
from ...state.shard import Shard
from ..format.buffers import load_other_state, with_objects
from ..format.dtypes import convert
from ..format.fingerprint import fingerprint_text
from ..format.object_state import from_plain
from ..format.schema import WEIGHT
from ..storage.matching import Match, misfit, wrong_base
from ..storage.reader import Source
from .arrays import Packed
from .base_weights import shard_fingerprint
from .locating import LoadOptions

_OTHER_BASE = ". To go on with the weights at hand, set checkpoint.check_base to false"


class WeightLoad:
    """Loads one rank's weights. Names are the checkpoint's, and ``shards`` maps them to the model's shards."""

    def __init__(
        self,
        source: Source,
        saving_rank: int,
        model: nn.Module,
        shards: Mapping[TensorInfo, Shard],
        options: LoadOptions,
        check_base: bool,
    ) -> None:
        """Raises unless the checkpoint fits the model. The buffers come from ``saving_rank``."""
        self._source, self._model, self._custom_load_fn = source, model, options.custom_load_fn
        self.match = match = Match(source, shards)
        self.shards = {name: shards[own] for name, own in match.tensors.items()}
        self._module_state = with_objects(model, source.value(saving_rank, "module"))
        self.client_state = from_plain(source.value(saving_rank, "client"), "client_state", model=model)
        if options.custom_load_fn is None:
            match.add_other_state(self._module_state, model)
        if options.strict and (match.missing or match.unexpected):
            raise misfit(source, f"{match.describe()}. To load the rest, pass load_module_strict=False")
        for name, shard in self.shards.items():
            if source.parameters[name].dtype.is_floating_point != shard.weights.is_floating_point():
                dtypes = f"{source.parameters[name].dtype} in the checkpoint and {shard.weights.dtype} in the model"
                raise misfit(source, f"{name} is {dtypes}")

        self.checked = [parameter for parameter in source.manifest.parameters if parameter.omitted and check_base]
        if absent := [parameter for parameter in self.checked if parameter.name not in self.shards]:
            raise wrong_base(source, absent, _OTHER_BASE)
        get_accelerator().synchronize()
        self.fingerprints = [shard_fingerprint(self.shards[p.name], p.dtype, p.left_out) for p in self.checked]
        """This rank's shares of the fingerprints of the model's weights that the checkpoint omits."""

    def verify(self, fingerprints: list[int], non_base: Mapping[TensorInfo, Part] = MappingProxyType({})) -> None:
        """Reads every array that ``write`` will read. A copy might not fit in memory, so each is read twice."""
        pairs = zip(self.checked, fingerprints, strict=True)
        if wrong := [parameter for parameter, total in pairs if fingerprint_text(total) != parameter.fingerprint]:
            reached = ((p, non_base.get(self.shards[p.name].info)) for p in wrong)
            if trained := [p.name for p, part in reached if part is not None and part - p.stored]:
                raise CheckpointError(
                    f"{self._source.path} leaves out {name_some(trained)}, which this run has since trained or "
                    "changed. Load it into a fresh copy of the base model"
                )
            raise wrong_base(self._source, wrong, _OTHER_BASE)
        for name, shard in self.shards.items():
            for stored in self._source.parameters[name].parts:
                for _, chunk in self._source.read(WEIGHT, name, stored.rows, shard):
                    convert(chunk, shard.weights.dtype, name)

    @torch.no_grad()
    def write(self) -> None:
        for name, shard in self.shards.items():
            for stored in self._source.parameters[name].parts:
                Packed(shard.weights, shard.table(stored.rows)).fill(
                    self._source.read(WEIGHT, name, stored.rows, shard)
                )

    @torch.no_grad()
    def write_other_state(self) -> None:
        if self._custom_load_fn is not None:
            # As in plain ZeRO-3, the function gets sharded parameters as empty tensors. Whole ones are loaded already.
            placeholders = {name: shard.param.detach() for shard in self.shards.values() for name in shard.info.names}
            self._custom_load_fn(src=placeholders | self._module_state, dst=self._model)
        elif self._module_state:
            load_other_state(self._model, self._module_state)

    def warn_if_partial(self) -> None:
        # Frozen weights are expected to be missing from a DeepSpeed checkpoint that was saved without them.
        if self.match.unexpected or (self.match.missing and not self._source.lacks_frozen):
            warn(f"{self._source.path} was loaded in part: {self.match.describe()}")
