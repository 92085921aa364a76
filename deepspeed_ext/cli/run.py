"""Run a command, a script or a module, and load deepspeed_ext into every Python process that it starts.

deepspeed-ext run --block block.yaml llamafactory-cli train job.yaml
"""

import argparse
import importlib.util
import json
import os
import runpy
import shutil
import signal
import sys
from pathlib import Path
from typing import NoReturn

from deepspeed_ext.config.given import BLOCK_VARIABLE, given_block, read_block
from deepspeed_ext.errors import DeepSpeedExtError
from deepspeed_ext.model.plain_optimizers import refuse_unused_block

_BOOTSTRAP = str(Path(__file__).with_name("bootstrap"))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--block", type=Path, metavar="FILE", help="JSON or YAML: the block for every training engine that has none"
    )
    parser.add_argument("-m", "--module", action="store_true", help="the target is a module, as in python -m")
    parser.add_argument("target", nargs=argparse.REMAINDER, metavar="COMMAND [ARGUMENT ...]")


def run(args: argparse.Namespace) -> int:
    words = args.target[1:] if args.target[:1] == ["--"] else args.target
    if not words:
        raise DeepSpeedExtError("name a script or a command to run, or a module after -m")
    if args.block is not None:
        block = read_block(args.block)
        # A pipe, as from <(...), can be read only once.
        os.environ[BLOCK_VARIABLE] = str(args.block.resolve()) if args.block.is_file() else json.dumps(block)
    if given_block() is not None and "deepspeed.launcher.runner" in words:
        raise DeepSpeedExtError("as a module, DeepSpeed's launcher keeps the block from other nodes; use 'deepspeed'")
    inherited = [folder for folder in os.environ.get("PYTHONPATH", "").split(os.pathsep) if folder != _BOOTSTRAP]
    os.environ["PYTHONPATH"] = os.pathsep.join([_BOOTSTRAP, *(inherited if inherited != [""] else [])])

    if given_block() is not None:
        refuse_unused_block()  # for a script that runs in this process

    target, *arguments = words
    # The deepspeed launcher puts --local_rank first, so our parser has taken it from the script's arguments.
    passed_on = [] if args.local_rank is None else [f"--local_rank={args.local_rank}"]
    sys.argv = [target, *passed_on, *arguments]
    if args.module:
        sys.path.insert(0, os.getcwd())
        if importlib.util.find_spec(target.partition(".")[0]) is None:
            raise DeepSpeedExtError(f"there is no module named {target!r}")
        runpy.run_module(target, run_name="__main__", alter_sys=True)
    elif _is_python_script(Path(target)):
        sys.path.insert(0, os.path.dirname(os.path.realpath(target)))
        runpy.run_path(target, run_name="__main__")
    else:
        _become(sys.argv)
    return 0


def _is_python_script(path: Path) -> bool:
    """A folder needs a ``__main__.py``. Otherwise a clone of axolotl would hide the command ``axolotl``."""
    if path.is_dir():
        return (path / "__main__.py").exists()
    if not path.exists():
        return False
    if path.suffix in (".py", ".sh") or not os.access(path, os.X_OK):
        return path.suffix != ".sh"
    with path.open("rb") as file:
        first_line = file.readline(256)
    return b"python" in first_line if first_line.startswith(b"#!") else not first_line.startswith(b"\x7fELF")


def _become(command: list[str]) -> NoReturn:
    """Replaces this process by the command, which then receives the signals and gives the exit status."""
    program = shutil.which(command[0]) or shutil.which(os.path.join(os.curdir, command[0]))
    if program is None:
        problem = "is not executable" if os.path.isfile(command[0]) else "is neither a file nor on the PATH"
        raise DeepSpeedExtError(f"there is no script or command to run: {command[0]} {problem}")
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # the command must not inherit Python's SIG_IGN
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execv(program, command)
    except OSError as error:
        raise DeepSpeedExtError(f"cannot run {program}: {error.strerror}") from None
