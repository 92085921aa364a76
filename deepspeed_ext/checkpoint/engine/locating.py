"""How every load begins, and how one that fails halfway ends."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch.distributed as dist
from deepspeed.utils import logger

from ...distributed.collectives import Group, broadcast_object
from ...distributed.comparing import ToCompare
from ...errors import CheckpointError
from ...runtime.coordinator import Coordinator
from ..storage.directory import LATEST, StrPath, check_tag, latest_tag, read_manifest

OPERATION = "load_checkpoint"


def locate(
    group: Group, directory: StrPath, tag: str | None, to_compare: ToCompare, node_local: bool
) -> tuple[Path, bytes | None] | None:
    """The checkpoint's folder, and its manifest unless plain DeepSpeed wrote it. Call it on every rank."""

    coordinator, found = Coordinator(group), None
    with coordinator.vote(OPERATION) as vote:
        if not isinstance(directory, str | os.PathLike):
            raise CheckpointError(f"load_dir is the path of a folder, not {directory!r}")
        vote.must_match = {"the tag": str(tag), **to_compare}
        # Rank 0 alone says which checkpoint it is: after a kill, nodes with disks of their own may differ.
        if dist.get_rank(group) == 0:
            chosen = latest_tag(Path(directory)) if tag is None else check_tag(tag)
            found = None if chosen is None else (chosen, read_manifest(Path(directory) / chosen))
    found = broadcast_object(group, found)
    if found is None:
        if node_local:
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
    """Goes around the part of a load that changes the engine."""
    try:
        yield
    except Exception as error:
        problem = str(error) if isinstance(error, CheckpointError) else repr(error)
        raise CheckpointError(
            f"{path} was verified, but loading it then failed: {problem}. The engine is partly loaded; do not train "
            "on with it unless another load succeeds"
        ) from error
