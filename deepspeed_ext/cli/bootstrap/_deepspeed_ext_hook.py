"""Importing this module makes the process import deepspeed_ext as soon as it imports DeepSpeed.

The module needs only the standard library, so a process that trains nothing runs as before, even under another Python.
Two files import the module at start-up. ``sitecustomize.py`` does so in each process that ``deepspeed-ext run`` starts.
The installed ``deepspeed_ext.pth`` does so wherever ``DEEPSPEED_EXT_BLOCK`` is set: launch scripts often overwrite
``PYTHONPATH``, and every rank would then ignore the block and train everything.
"""

from __future__ import annotations

import contextlib
import importlib.machinery
import importlib.util
import os
import sys


class _ImportWithDeepSpeed:
    """Watches imports for a submodule of DeepSpeed, since libraries look ``deepspeed`` itself up without using it."""

    waiting = True
    unguarded = True

    def find_spec(self, name: str, *_: object, **__: object) -> importlib.machinery.ModuleSpec | None:
        has_block = bool(os.environ.get("DEEPSPEED_EXT_BLOCK"))
        if has_block and name == "torch._dynamo" and self.unguarded:
            # The constructor of every torch optimizer imports torch._dynamo, and the job may never start DeepSpeed.
            self.unguarded = False
            with contextlib.suppress(ImportError):  # another Python lacks the package, and may train nothing
                importlib.import_module("deepspeed_ext.model.plain_optimizers").refuse_unused_block()
        # Accelerate may be about to train without DeepSpeed, and the package must then refuse the unused block.
        if not self.waiting or not name.startswith(("deepspeed.", "accelerate.") if has_block else "deepspeed."):
            return None
        self.waiting = False
        try:
            importlib.import_module("deepspeed_ext")
        except ImportError as error:  # callers take an ImportError to mean that there is no DeepSpeed, and go on
            if not has_block:  # DeepSpeed itself refuses a block in its config
                return None
            self.waiting = True
            raise RuntimeError(
                f"--block or DEEPSPEED_EXT_BLOCK gives a block, but {sys.executable} cannot import deepspeed_ext "
                f"({error}). Install it in that environment"
            ) from error
        return importlib.util.find_spec(name)  # search again, with the finder that the package has just added


if __name__ == "_deepspeed_ext_hook":
    sys.meta_path.insert(0, _ImportWithDeepSpeed())
