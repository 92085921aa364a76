"""What the loads with and without an optimizer share: their arguments, finding the tag, and reporting a failure."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch.distributed as dist
from deepspeed.utils import logger

from ...compat import Engine
from ...distributed.collectives import broadcast_object
from ...distributed.comparing import ToCompare
from ...errors import CheckpointError
from ...runtime.coordinator import Coordinator
from ..storage.directory import LATEST, StrPath, find_tag, latest_tag, read_manifest

OPERATION = "load_checkpoint"

LoadResult = tuple[str, dict[Any, Any]] | tuple[None, None]


class LoadOptions:
    """Takes the arguments of DeepSpeed's ``load_checkpoint``, and says which state they ask for."""

    def __init__(
        self,
        load_dir: StrPath,
        tag: object = None,
        load_module_strict: bool = True,
        load_optimizer_states: bool = True,
        load_lr_scheduler_states: bool = True,
        load_module_only: bool = False,
        custom_load_fn: Callable[..., object] | None = None,
    ) -> None:
        self.directory, self.tag, self.custom_load_fn = load_dir, tag, custom_load_fn
        self.strict = bool(load_module_strict)
        self.optimizer = bool(load_optimizer_states) and not load_module_only
        """The trainable set, the param groups and the loss scaler are loaded along with the optimizer's state."""
        self.scheduler = bool(load_lr_scheduler_states) and not load_module_only
        self.progress = not load_module_only
        """Whether to load the counters and the position in the data."""


def locate(engine: Engine, options: LoadOptions, to_compare: ToCompare) -> tuple[Path, bytes | None] | None:
    """Returns the tag's folder and its manifest, which is None for plain DeepSpeed. Call it on every rank."""
    group, directory = engine.seq_data_parallel_group, options.directory
    coordinator, found = Coordinator(group), None
    with coordinator.vote(OPERATION) as vote:
        if not isinstance(directory, str | os.PathLike):
            raise CheckpointError(f"load_dir is the path of a folder, not {directory!r}")
        vote.must_match = {"the tag": str(options.tag), **to_compare}
        # Rank 0 alone chooses the checkpoint: after a kill, nodes with disks of their own may have different ones.
        if dist.get_rank(group) == 0:
            chosen = find_tag(directory, options.tag)
            found = None if chosen is None else (chosen, read_manifest(Path(directory) / chosen))
    found = broadcast_object(group, found)
    if found is None:
        if engine.use_node_local_storage():
            with coordinator.vote(OPERATION):
                _refuse_checkpoint_on_other_node(Path(directory))
        logger.warning(f"Nothing was loaded: there is no {Path(directory) / LATEST}, and no tag was given")
        return None
    return Path(directory).absolute() / found[0], found[1]


def _refuse_checkpoint_on_other_node(directory: Path) -> None:
    """If rank 0's node has been replaced, the job must not take the run for a new one and start again."""
    if (tag := latest_tag(directory)) is not None:
        raise CheckpointError(
            f"this node has the checkpoint {directory / tag}, and rank 0's node has none. Resume with the same ranks "
            "on the same nodes, or copy the nodes' folders into one that all can see"
        )


@contextmanager
def partly_loaded(path: Path) -> Iterator[None]:
    """Put it around the steps of a load that change the engine. An error then says that the engine is unusable."""
    try:
        yield
    except Exception as error:
        problem = str(error) if isinstance(error, CheckpointError) else repr(error)
        raise CheckpointError(
            f"{path} was verified, but loading it then failed: {problem}. The engine is partly loaded; do not train "
            "on with it unless another load succeeds"
        ) from error
