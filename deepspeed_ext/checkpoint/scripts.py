"""The ``zero_to_fp32.py`` and ``zero_to_torch.py`` of a save directory, with DeepSpeed's arguments and output.

Scripts in released checkpoints import the public names here, so those must stay. The scripts replace DeepSpeed's,
so a tag that plain DeepSpeed wrote is handed on to DeepSpeed's own converter.
"""

from __future__ import annotations

import argparse
import importlib
import math
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

import torch

from ..errors import CheckpointError, DeepSpeedExtError, name_some, warn
from .export.output_files import PICKLE, SAFETENSORS, Item, output_folder, read_all, size_limit, write_shards
from .export.weights import Weights
from .format.dtypes import FLOAT_NAMES, requested_dtype
from .storage.directory import StrPath, find_tag, read_manifest
from .storage.reader import Reader


def get_fp32_state_dict_from_zero_checkpoint(
    checkpoint_dir: StrPath, tag: str | None = None, exclude_frozen_parameters: bool = False, lazy_mode: bool = False
) -> dict[str, torch.Tensor]:
    """Returns the weights in fp32. For our format ``lazy_mode`` is accepted, but the tensors are still read at once."""
    if converter := _deepspeed_converter(checkpoint_dir, tag):
        return converter.get_fp32_state_dict_from_zero_checkpoint(
            checkpoint_dir, tag, exclude_frozen_parameters, lazy_mode
        )
    return read_all(_items(checkpoint_dir, tag, torch.float32, exclude_frozen_parameters))


def convert_zero_checkpoint_to_state_dict(
    checkpoint_dir: StrPath,
    output_dir: StrPath,
    dtype: torch.dtype | str = torch.float32,
    max_shard_size: int | str | None = "5GB",
    safe_serialization: bool = False,
    tag: str | None = None,
    exclude_frozen_parameters: bool = False,
) -> None:
    if converter := _deepspeed_converter(checkpoint_dir, tag):
        options = (max_shard_size, safe_serialization, tag, exclude_frozen_parameters)
        if hasattr(converter, "convert_zero_checkpoint_to_state_dict"):
            converter.convert_zero_checkpoint_to_state_dict(checkpoint_dir, output_dir, dtype, *options)
        elif requested_dtype(dtype) == torch.float32:
            converter.convert_zero_checkpoint_to_fp32_state_dict(checkpoint_dir, output_dir, *options)
        else:
            raise CheckpointError("this DeepSpeed converts its own checkpoints only to fp32; use zero_to_fp32.py")
        return
    limit = math.inf if max_shard_size is None else size_limit(max_shard_size)
    items = _items(checkpoint_dir, tag, requested_dtype(dtype), exclude_frozen_parameters)
    with output_folder(Path(output_dir), adapters=False) as folder:
        write_shards(items, folder / (SAFETENSORS if safe_serialization else PICKLE), limit)


def convert_zero_checkpoint_to_fp32_state_dict(
    checkpoint_dir: StrPath,
    output_dir: StrPath,
    max_shard_size: int | str | None = "5GB",
    safe_serialization: bool = False,
    tag: str | None = None,
    exclude_frozen_parameters: bool = False,
) -> None:
    convert_zero_checkpoint_to_state_dict(
        checkpoint_dir, output_dir, torch.float32, max_shard_size, safe_serialization, tag, exclude_frozen_parameters
    )


def main(asks_dtype: bool, argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description="Convert a checkpoint to an ordinary PyTorch state dict.")
    parser.add_argument("checkpoint_dir", help="the folder that save_checkpoint was given")
    parser.add_argument("output_dir", help="the folder for the weights")
    if asks_dtype:
        parser.add_argument("--dtype", choices=sorted(FLOAT_NAMES), required=True)
    parser.add_argument("--max_shard_size", default="5GB", help="the most that one file holds (default: 5GB)")
    parser.add_argument("--safe_serialization", action="store_true", help="write safetensors and not pickles")
    parser.add_argument("-t", "--tag", help="which checkpoint (default: the latest)")
    parser.add_argument("--exclude_frozen_parameters", action="store_true", help="leave out the base model's weights")
    parser.add_argument("-d", "--debug", action="store_true", help="show a traceback with an error")
    arguments = vars(parser.parse_args(argv))
    debug = arguments.pop("debug")
    try:
        convert_zero_checkpoint_to_state_dict(**arguments)
    except DeepSpeedExtError as error:
        if debug:
            raise
        print(f"{parser.prog}: error: {error}", file=sys.stderr)
        return 1
    return 0


def _deepspeed_converter(directory: StrPath, tag: str | None) -> ModuleType | None:
    """Returns DeepSpeed's converter if plain DeepSpeed wrote this tag. Otherwise DeepSpeed is not imported."""
    found = find_tag(directory, tag)
    if found is None or read_manifest(Path(directory) / found) is not None:
        return None
    return importlib.import_module("deepspeed.utils.zero_to_fp32")


def _items(directory: StrPath, tag: str | None, dtype: torch.dtype | None, exclude_base: bool) -> list[Item]:
    weights = Weights(Reader.open(directory, tag))
    omitted = [
        parameter.name for parameter in weights.reader.manifest.parameters if parameter.omitted and not parameter.parts
    ]
    if omitted and not exclude_base:
        warn(f"the output lacks {name_some(omitted)}, which the save excluded; deepspeed-ext export --base adds them")
    return weights.items([p for p in weights.available() if not (exclude_base and p.base)], dtype)
