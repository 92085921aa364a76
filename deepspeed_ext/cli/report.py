"""Say whether the installed libraries are supported, and which kernels are in use.

As a job would, the command builds any missing kernels, loads them and checks them against the reference.
"""

import argparse
import importlib.metadata
import json
import platform
import shlex
import warnings
from typing import Any

import torch
from packaging.requirements import Requirement
from rich.console import Console
from rich.table import Column, Table

from deepspeed_ext.compat import SUPPORTED_DEEPSPEED, SUPPORTED_TRANSFORMERS, is_in_range
from deepspeed_ext.errors import DeepSpeedExtWarning
from deepspeed_ext.ops import cache, prepare, toolchain

# These ranges repeat those of pyproject.toml, because a checkout on PYTHONPATH has no metadata.
SUPPORTED = {
    "torch>=2.10,<3": "the package",
    f"deepspeed{SUPPORTED_DEEPSPEED}": "the package",
    f"transformers{SUPPORTED_TRANSFORMERS}": "deepspeed_ext.hf",
    "accelerate>=1.11": "a job under Accelerate",
    "peft>=0.18.1": "a job with PEFT",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one line of JSON")


def run(args: argparse.Namespace) -> int:
    environment = _environment()
    support = _support()
    kernels = {device_type: _kernels(device_type) for device_type in toolchain.DEVICE_TYPES}
    if args.json:
        print(json.dumps({"environment": environment, "support": support, "kernels": kernels}))
        return 0

    table = Table(Column(style="bold", no_wrap=True), Column(overflow="fold"), box=None, show_header=False)
    for name, value in environment.items():
        if name not in support:
            table.add_row(name, value or "not found")
    for name, state in support.items():
        verdict = "supported" if state["supported"] else f"NOT supported: {state['needed_by']} needs {state['range']}"
        table.add_row(name, f"{state['version']}, {verdict}" if state["version"] else "not found")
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


def _support() -> dict[str, dict[str, Any]]:
    support = {}
    for text, needed_by in SUPPORTED.items():
        wanted = Requirement(text)
        version = _version(wanted.name)
        supported = version and is_in_range(version, str(wanted.specifier))
        support[wanted.name] = {
            "version": version,
            "range": str(wanted.specifier),
            "supported": supported,
            "needed_by": needed_by,
        }
    return support


def _kernels(device_type: str) -> dict[str, Any]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeepSpeedExtWarning)  # the warning would repeat the reason in the report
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
