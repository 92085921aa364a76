"""Write a checkpoint as a folder for from_pretrained.

The weights come from the fp32 masters where they exist, and are streamed into sharded safetensors.
"""

import argparse
from pathlib import Path

from deepspeed_ext.checkpoint.export.base_model import BaseWeights
from deepspeed_ext.checkpoint.export.folder import Export
from deepspeed_ext.checkpoint.export.output_files import size_limit
from deepspeed_ext.checkpoint.export.weights import Weights
from deepspeed_ext.checkpoint.format.dtypes import FLOAT_NAMES, requested_dtype
from deepspeed_ext.checkpoint.storage.reader import Reader
from deepspeed_ext.cli.progress import progress_bar


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directory", help="a save directory, or the folder of one tag")
    parser.add_argument("output", type=Path, help="the folder to write; weights that are already there are replaced")
    parser.add_argument("--tag", help="which checkpoint (default: the latest)")
    parser.add_argument(
        "--dtype", type=str.lower, choices=FLOAT_NAMES, help="the dtype of the output (default: the model's)"
    )
    parser.add_argument(
        "--base", help="the base model, if the save excluded it: a folder, a file, or the name of a cached hub model"
    )
    parser.add_argument("--merge-adapter", action="store_true", help="fold the active LoRA adapters into the weights")
    parser.add_argument(
        "--max-shard-size",
        default="5GB",
        help="the size limit of one file, which also bounds memory use (default: 5GB)",
    )


def run(args: argparse.Namespace) -> int:
    max_shard_size = size_limit(args.max_shard_size)
    reader = Reader.open(args.directory, args.tag)
    weights = Weights(reader, None if args.base is None else BaseWeights(args.base))
    export = Export(weights, requested_dtype(args.dtype), args.merge_adapter)
    with progress_bar("exporting", export.nbytes) as advance:
        tokenizer = export.write(args.output, max_shard_size, advance)
    missing = "and found no tokenizer of the model's vocabulary; save the run's tokenizer there"
    print(f"wrote {args.output},", f"with the tokenizer of {tokenizer}" if tokenizer else missing)
    return 0
