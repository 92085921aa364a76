"""Importing this module makes the process import the package when it imports DeepSpeed.

Until then it needs nothing outside the standard library, so a process that trains nothing, even one of another Python,
runs as before. Two things import it at start-up. ``sitecustomize.py`` does so below ``deepspeed-ext run``. The
installed ``deepspeed_ext.pth`` does so wherever ``DEEPSPEED_EXT_BLOCK`` is set: launch scripts often overwrite
``PYTHONPATH``, and every rank would then ignore the block and train everything.
"""

import importlib
import sys


class _ImportWithDeepSpeed:
    """A finder that finds nothing. It waits for a submodule, since libraries look ``deepspeed`` up without using it."""

    waiting = True

    def find_spec(self, name: str, *_: object, **__: object) -> None:
        if self.waiting and name.startswith("deepspeed."):
            self.waiting = False
            try:
                importlib.import_module("deepspeed_ext")
            except ImportError as error:  # callers take an ImportError to mean that there is no DeepSpeed, and go on
                self.waiting = True
                raise RuntimeError(
                    f"this process is below deepspeed-ext run, or DEEPSPEED_EXT_BLOCK is set, but {sys.executable} "
                    f"cannot import deepspeed_ext ({error}). Install it in that environment"
                ) from error


if __name__ == "_deepspeed_ext_hook":
    sys.meta_path.insert(0, _ImportWithDeepSpeed())
