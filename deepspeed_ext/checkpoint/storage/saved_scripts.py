"""Puts ``zero_to_fp32.py`` and ``zero_to_torch.py`` into a save directory. Their code is in ``checkpoint.scripts``."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from . import files

_SCRIPT = '''#!/usr/bin/env python
"""Convert this checkpoint to ordinary weights; see --help. It needs the package deepspeed-ext."""

from deepspeed_ext.checkpoint import load_state_dict_from_zero_checkpoint
from deepspeed_ext.checkpoint.scripts import (
    convert_zero_checkpoint_to_fp32_state_dict,
    convert_zero_checkpoint_to_state_dict,
    get_fp32_state_dict_from_zero_checkpoint,
    main,
)

__all__ = [
    "convert_zero_checkpoint_to_fp32_state_dict",
    "convert_zero_checkpoint_to_state_dict",
    "get_fp32_state_dict_from_zero_checkpoint",
    "load_state_dict_from_zero_checkpoint",
]

if __name__ == "__main__":
    raise SystemExit(main(asks_dtype={asks_dtype}))
'''


def missing_scripts(directory: Path, token: str) -> Iterator[files.Replacement]:
    for name, asks_dtype in (("zero_to_fp32.py", False), ("zero_to_torch.py", True)):
        path, text = directory / name, _SCRIPT.format(asks_dtype=asks_dtype).encode()
        with files.io_errors("write", path):
            if not path.is_file() or path.read_bytes() != text:
                yield files.Replacement(path, text, token, mode=0o777)
