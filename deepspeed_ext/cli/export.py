"""Write a checkpoint as a folder for from_pretrained, or what the run has changed as an adapter.

The weights come from the fp32 masters where they exist, and are streamed into sharded safetensors.
"""

import argparse
from pathlib import Path

import torch
from rich.filesize import decimal

from deepspeed_ext.checkpoint.export.as_adapter import AdapterExport
from deepspeed_ext.checkpoint.export.base_model import BaseWeights
from deepspeed_ext.checkpoint.export.difference import Difference
from deepspeed_ext.checkpoint.export.folder import Export
from deepspeed_ext.checkpoint.export.output_files import size_limit
from deepspeed_ext.checkpoint.export.weights import Weights
from deepspeed_ext.checkpoint.format.dtypes import FLOAT_NAMES, requested_dtype
from deepspeed_ext.checkpoint.storage.reader import Reader
from deepspeed_ext.cli.progress import progress_bar
from deepspeed_ext.errors import CheckpointError, name_some


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directory", help="a save directory, or the folder of one tag")
    parser.add_argument("output", type=Path, help="the folder to write; weights that are already there are replaced")
    parser.add_argument("--tag", help="which checkpoint (default: the latest)")
    parser.add_argument(
        "--dtype", type=str.lower, choices=FLOAT_NAMES, help="the dtype of the output (default: the model's)"
    )
    parser.add_argument(
        "--base",
        help="the base model, for --as-adapter or if the save excluded it: a folder, a file, or a cached hub model",
    )
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--merge-adapter", action="store_true", help="fold the active LoRA adapters into the weights")
    form.add_argument(
        "--as-adapter", action="store_true", help="write only what differs from the base, as a LoRA adapter for PEFT"
    )
    parser.add_argument(
        "--max-shard-size",
        default="5GB",
        help="the size limit of one file, which also bounds memory use (default: 5GB)",
    )


def run(args: argparse.Namespace) -> int:
    max_shard_size, dtype = size_limit(args.max_shard_size), requested_dtype(args.dtype)
    weights = Weights(Reader.open(args.directory, args.tag), None if args.base is None else BaseWeights(args.base))
    export = _as_adapter(weights, dtype) if args.as_adapter else Export(weights, dtype, args.merge_adapter)
    with progress_bar("exporting", export.nbytes) as advance:
        if isinstance(export, Export):
            tokenizer = export.write(args.output, max_shard_size, advance)
        else:
            tokenizer = export.write(args.output, advance)
    missing = "and found no tokenizer of the model's vocabulary; save the run's tokenizer there"
    print(f"wrote {args.output},", f"with the tokenizer of {tokenizer}" if tokenizer else missing)
    if args.as_adapter:
        whole = sum(item.nbytes for item in weights.items(weights.reader.manifest.parameters, dtype))
        advice = "; a full export, without --as-adapter, would be smaller" if export.nbytes > whole else ""
        print(f"the adapter takes {decimal(export.nbytes)}, and the whole model {decimal(whole)}{advice}")
    if isinstance(export, AdapterExport) and export.resized:
        print(f"resize the base model as the run did before you load the adapter, for {name_some(export.resized)}")
    return 0


def _as_adapter(weights: Weights, dtype: torch.dtype | None) -> AdapterExport | Export:
    manifest, base = weights.reader.manifest, weights.known_base
    if base is None:
        raise CheckpointError("--as-adapter compares the checkpoint with its base model; name that with --base")
    with progress_bar("comparing", sum(p.numel * p.dtype.itemsize for p in manifest.parameters)) as advance:
        if not (manifest.hugging_face and manifest.hugging_face.adapters):
            return AdapterExport(weights, base, dtype, advance)
        # The run has an adapter already. A quantized model's weights are not those of any file.
        if not manifest.hugging_face.config.get("quantization_config"):
            Difference(weights, base, dtype).changed(advance)
    return Export(weights, dtype, whole=False)
