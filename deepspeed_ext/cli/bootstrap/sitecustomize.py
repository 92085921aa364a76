"""Installs the import hook in each process under ``deepspeed-ext run``, then runs any other ``sitecustomize``."""

import importlib
import importlib.machinery
import os
import sys


def _run_the_hidden_sitecustomize() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != here]
    if importlib.machinery.PathFinder.find_spec("sitecustomize"):
        del sys.modules["sitecustomize"]
        importlib.import_module("sitecustomize")


if __name__ == "sitecustomize":
    importlib.import_module("_deepspeed_ext_hook")
    _run_the_hidden_sitecustomize()
