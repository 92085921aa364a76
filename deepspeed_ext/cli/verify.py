"""Check every byte of a checkpoint against its checksums.

The exit status is 1 if anything is missing or damaged, and each such file is named.
"""

import argparse
import sys

from deepspeed_ext.checkpoint.export.base_model import BaseWeights
from deepspeed_ext.checkpoint.export.weights import Weights
from deepspeed_ext.checkpoint.storage.audit import find_damage, stored_bytes
from deepspeed_ext.checkpoint.storage.reader import Reader
from deepspeed_ext.cli.progress import progress_bar


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directory", help="a save directory, or the folder of one tag")
    parser.add_argument("--tag", help="which checkpoint (default: the latest)")
    parser.add_argument("--base", help="also check that this safetensors file or folder has the excluded weights")


def run(args: argparse.Namespace) -> int:
    reader = Reader.open(args.directory, args.tag)
    with progress_bar("verifying", stored_bytes(reader)) as advance:
        reader.report_progress_to(advance)
        problems = find_damage(reader)
    if problems:
        print("\n".join(problems), file=sys.stderr)
        return 1

    omitted = [parameter for parameter in reader.manifest.parameters if parameter.omitted]
    if args.base is not None:
        weights = Weights(reader, BaseWeights(args.base))
        with progress_bar("checking the base", sum(p.numel * p.dtype.itemsize for p in omitted)) as advance:
            for parameter in omitted:
                advance(weights.tensor(parameter, None).nbytes)
    unchecked = (
        f"; it leaves {len(omitted)} tensors to the base model, whole or in part"
        if omitted and args.base is None
        else ""
    )
    print(f"{reader.path} is whole{unchecked}")
    return 0
