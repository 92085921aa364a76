"""The ``deepspeed-ext`` command.

A subcommand is a module of this package, listed in ``_SUBCOMMANDS``. The module gives the subcommand its name, and
its docstring is the help. Each defines ``add_arguments(parser)``, and ``run(args)``, which returns the exit status.
"""

import argparse
import sys
from collections.abc import Sequence

from deepspeed_ext.cli import build, export, inspect, plan, report, run, selftest, verify
from deepspeed_ext.errors import DeepSpeedExtError

_SUBCOMMANDS = (plan, selftest, run, inspect, verify, export, build, report)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="deepspeed-ext", description="Train parts of a model under DeepSpeed's ZeRO.")
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)  # the deepspeed launcher passes it to `run`
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in _SUBCOMMANDS:
        name, description = module.__name__.rpartition(".")[2], module.__doc__ or ""
        subparser = subparsers.add_parser(name, help=description.partition("\n")[0], description=description)
        module.add_arguments(subparser)
        subparser.set_defaults(subcommand=module)

    args = parser.parse_args(argv)
    try:
        return args.subcommand.run(args)
    except DeepSpeedExtError as error:
        print(f"{parser.prog}: error: {error}", file=sys.stderr)
        return 1
