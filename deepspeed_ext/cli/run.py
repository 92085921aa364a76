"""Import deepspeed_ext, then run a script or a module that you cannot edit.

Under a launcher: torchrun --nproc-per-node 8 -m deepspeed_ext.cli run train.py ...
or: deepspeed --module deepspeed_ext.cli run train.py ...
"""

import argparse
import importlib.util
import os
import runpy
import sys

from deepspeed_ext.errors import DeepSpeedExtError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-m", "--module", action="store_true", help="the target is a module, as in python -m")
    parser.add_argument("target", nargs=argparse.REMAINDER, metavar="TARGET [ARGUMENT ...]")


def run(args: argparse.Namespace) -> int:
    if not args.target:
        raise DeepSpeedExtError("name a script to run, or a module after -m")
    target, *arguments = args.target
    # The deepspeed launcher puts this before all other arguments, so our parser gets it instead of the script.
    passed_on = [] if args.local_rank is None else [f"--local_rank={args.local_rank}"]
    sys.argv = [target, *passed_on, *arguments]
    if args.module:
        sys.path.insert(0, os.getcwd())
        if importlib.util.find_spec(target.partition(".")[0]) is None:
            raise DeepSpeedExtError(f"there is no module named {target!r}")
        runpy.run_module(target, run_name="__main__", alter_sys=True)
    else:
        if not os.path.exists(target):
            raise DeepSpeedExtError(f"there is no script {target}")
        sys.path.insert(0, os.path.dirname(os.path.realpath(target)))
        runpy.run_path(target, run_name="__main__")
    return 0
