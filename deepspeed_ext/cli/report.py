"""Say which kernels are in use, and why.

It does what a first use would: builds what is missing, loads it and checks it against the reference.
"""

import argparse
import importlib.metadata
import json
import platform
import shlex
import warnings
from typing import Any

import torch
from rich.console import Console
from rich.table import Column, Table

from deepspeed_ext.errors import DeepSpeedExtWarning
from deepspeed_ext.ops import cache, prepare, toolchain


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one line of JSON")


def run(args: argparse.Namespace) -> int:
    environment = _environment()
    kernels = {device_type: _kernels(device_type) for device_type in toolchain.DEVICE_TYPES}
    if args.json:
        print(json.dumps({"environment": environment, "kernels": kernels}))
        return 0

    table = Table(Column(style="bold", no_wrap=True), Column(overflow="fold"), box=None, show_header=False)
    for name, value in environment.items():
        table.add_row(name, value or "not found")
    for device_type, state in kernels.items():
        table.add_row(f"{device_type} kernels", f"{state['backend']}: {state['reason']}")
        if state["library"]:
            table.add_row("", state["library"])
    # Markup is off because compiler output is full of square brackets.
    Console(markup=False).print(table)
    return 0


def _environment() -> dict[str, str | None]:
    tools = {"c++": toolchain.find_cxx(), "nvcc": toolchain.find_nvcc(), "ninja": toolchain.find_ninja()}
    return {
        "deepspeed-ext": _version("deepspeed-ext"),
        "deepspeed": _version("deepspeed"),
        "torch": torch.__version__,
        "python": platform.python_version(),
        **{name: shlex.join(command) if command else None for name, command in tools.items()},
        "sources": str(toolchain.SOURCES),
        "cache": str(cache.directory()),
    }


def _kernels(device_type: str) -> dict[str, Any]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeepSpeedExtWarning)  # it would repeat the reason
        backend = prepare(device_type)
    return {
        "backend": "compiled" if backend.compiled else "reference",
        "reason": backend.reason,
        "library": str(backend.library) if backend.library else None,
    }


def _version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:  # a checkout on PYTHONPATH
        return None
