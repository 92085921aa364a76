"""The arguments that several subcommands take."""

import argparse
from pathlib import Path
from typing import Any

from deepspeed_ext.config.block import BLOCK_KEY, parse_block
from deepspeed_ext.config.files import read_config
from deepspeed_ext.config.given import given_content, read_block, refuse_other_block

MAX_COUNT = 10_000_000


def count(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= MAX_COUNT:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number between 1 and {MAX_COUNT:,}")
    return int(text)


def config_with_block(path: Path | None, block_file: Path | None) -> dict[str, Any]:
    block = given_content() if block_file is None else read_block(block_file)
    config = {"bf16": {"enabled": "auto"}, "zero_optimization": {"stage": 3}} if path is None else read_config(path)
    zero = config.get("zero_optimization", {})
    if block is None or not isinstance(zero, dict):
        return config
    if BLOCK_KEY in zero:
        refuse_other_block(parse_block(zero[BLOCK_KEY]), parse_block(block))
    return config | {"zero_optimization": zero | {BLOCK_KEY: block}}
