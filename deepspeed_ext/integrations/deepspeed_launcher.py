"""The ``deepspeed`` launcher starts the ranks of every node, its own too, through ssh, with a few chosen variables."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from .. import compat
from ..config.given import BLOCK_VARIABLE
from ..errors import ConfigError


def forward_variables(original: Callable, hostfile: Any) -> Any:
    """``PYTHONPATH`` is among them. Without the block's variable too, no rank would know that one is missing."""
    nodes = original(hostfile)
    if nodes and os.environ.get(BLOCK_VARIABLE, "").lstrip().startswith("{"):
        raise ConfigError(f"the deepspeed launcher cannot pass JSON to other nodes; set {BLOCK_VARIABLE} to a file")
    compat.forward_to_other_nodes("DEEPSPEED_EXT_")
    return nodes
