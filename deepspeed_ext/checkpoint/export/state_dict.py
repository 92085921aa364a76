"""Reads a checkpoint as an ordinary state dict."""

from __future__ import annotations

from typing import TypeVar

import torch
from torch import nn

from ...compat import is_sharded
from ...errors import CheckpointError
from ...model.provenance import mark_created, mark_trained, note_block
from ...selection import Catalog
from ..format.buffers import load_other_state
from ..format.dtypes import requested_dtype
from ..format.fingerprint import fingerprint_of
from ..storage.directory import StrPath
from ..storage.matching import Match, misfit, wrong_base
from ..storage.reader import Reader
from .adapter_files import trained_parameters
from .base_model import BaseWeights
from .output_files import read_all
from .weights import Weights

Model = TypeVar("Model", bound=nn.Module)


def read_state_dict(
    directory: StrPath, tag: str | None = None, dtype: torch.dtype | str | None = None, *, base: StrPath | None = None
) -> dict[str, torch.Tensor]:
    """Returns the full weights and buffers of a checkpoint, in host memory. Tied names share one tensor.

    ``directory`` is what ``save_checkpoint`` was given, and ``tag`` defaults to the latest. Floating-point tensors
    come in ``dtype``, from the fp32 masters where they exist, or by default in the dtype that they had in the model.
    Tensors that a 16-bit model keeps in fp32 stay in fp32.
    Weights that the save excluded are absent, unless ``base`` names the base model's safetensors file or folder. A
    tensor of which it excluded some rows or columns is completed from ``base``, or else from the model that the run
    loaded. If neither is at hand, the call raises.

    Raises ``CheckpointError`` for a damaged checkpoint, a wrong base, or a value that overflows ``dtype``.
    """
    resolved = requested_dtype(dtype)
    weights = Weights(Reader.open(directory, tag), None if base is None else BaseWeights(base))
    return read_all(weights.items(weights.available(), resolved))


def load_state_dict_from_zero_checkpoint(
    model: Model, checkpoint_dir: StrPath, tag: str | None = None, *, strict: bool = True
) -> Model:
    """Load a checkpoint's weights and buffers into a model that is not sharded, and return the model.

    The model keeps its devices and dtypes; fp32 parameters get the masters where they exist. Weights that the save
    excluded must be in the model already, and are checked. The names must match too, unless ``strict`` is false.

    If it raises ``CheckpointError``, the model is unchanged.
    """
    if any(is_sharded(param) or param.is_meta for param in model.parameters()):
        raise CheckpointError(
            "this model is partitioned or on the meta device, so its parameters hold no data to overwrite. Use "
            "engine.load_checkpoint(..., load_module_only=True), or read_state_dict"
        )
    reader = Reader.open(checkpoint_dir, tag)
    match = Match(reader, Catalog.of(model))
    saved = reader.value(0, "module")
    match.add_other_state(saved, model)
    if strict and (match.missing or match.unexpected):
        raise misfit(reader, match.describe())

    found = {name: tensor.param for name, tensor in match.tensors.items()}
    omitted = [parameter for parameter in reader.manifest.parameters if parameter.omitted]
    prints = {p.name: fingerprint_of(found[p.name], p.dtype, p.stored) for p in omitted if p.name in found}
    if wrong := [parameter for parameter in omitted if prints.get(parameter.name) != parameter.fingerprint]:
        raise wrong_base(reader, wrong)
    weights = Weights(reader)
    stored = [(p, found[p.name]) for p in weights.available() if p.name in found]
    # Read twice, so that damage is found before the first write while only one tensor is in memory.
    for parameter, param in stored:
        weights.tensor(parameter, param.dtype, base=param)
    with torch.no_grad():
        for parameter, param in stored:
            param.copy_(weights.tensor(parameter, param.dtype, base=param))
    mark_created(model, [match.tensors[parameter.name].name for parameter, _ in stored if not parameter.base])
    trained = trained_parameters(reader.manifest)
    mark_trained(model, [match.tensors[parameter.name].name for parameter, _ in stored if parameter.name in trained])
    note_block(model, True)
    load_other_state(model, saved)
    return model
