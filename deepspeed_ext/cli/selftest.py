"""Train a tiny model on this machine's devices, and compare it with unsharded PyTorch.

It starts a rank on each device. Under a launcher, such as torchrun, it joins that launcher's ranks instead. The exit
status is 1 if a check fails or hangs.
"""

import argparse
import contextlib
import os
import sys
from pathlib import Path

from deepspeed_ext.cli.arguments import config_with_block, count
from deepspeed_ext.config.given import BLOCK_VARIABLE
from deepspeed_ext.errors import DeepSpeedExtError
from deepspeed_ext.integrations.single_process import is_launched


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", type=Path, metavar="FILE", help="the DeepSpeed JSON file (default: stage 3, bf16)")
    parser.add_argument("--block", type=Path, metavar="FILE", help="JSON or YAML: the block, as for the command run")
    parser.add_argument("--folder", type=Path, help="where to try a save; give the one that your job will save in")
    parser.add_argument("--ranks", type=count, metavar="N", help="default: one for each device, or 2 on a CPU")
    parser.add_argument(
        "--timeout", type=count, default=120, metavar="SECONDS", help="when a check counts as hanging (default: 120)"
    )


def run(args: argparse.Namespace) -> int:
    config = config_with_block(args.config, args.block)
    os.environ.pop(BLOCK_VARIABLE, None)  # it is in the config now, of which each check has its own version
    if args.folder and args.folder.exists() and not args.folder.is_dir():
        raise DeepSpeedExtError(f"--folder {args.folder} is not a folder")
    if args.ranks and is_launched():
        raise DeepSpeedExtError("--ranks cannot be used under a launcher, which has started the ranks already")
    with contextlib.redirect_stdout(sys.stderr):  # DeepSpeed logs to whatever is standard output when it is imported
        from deepspeed_ext.config.refusals import check_version

        check_version()
        from deepspeed_ext.selftest import ranks, runner
        from deepspeed_ext.selftest.settings import Settings

    trial = runner.Trial(Settings(config), args.folder, args.timeout)
    if not is_launched():
        return runner.run_in_new_ranks(trial, args.ranks or ranks.default_count())
    runner.run_in_this_rank(trial)
    return 0
