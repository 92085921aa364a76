"""Python runs this at start-up in every process below ``deepspeed-ext run``.

It imports the package when the process imports DeepSpeed. Until then it needs nothing outside the standard library, so
a process that trains nothing, even one of another Python, runs as before.
"""

import importlib
import importlib.machinery
import os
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
                    f"this process was started by deepspeed-ext run, but {sys.executable} cannot import deepspeed_ext "
                    f"({error}). Install it in that environment"
                ) from error


def _run_the_hidden_sitecustomize() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != here]
    if importlib.machinery.PathFinder.find_spec("sitecustomize"):
        del sys.modules["sitecustomize"]
        importlib.import_module("sitecustomize")


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _ImportWithDeepSpeed())
    _run_the_hidden_sitecustomize()
