"""``save_checkpoint``. Each rank works alone, and the ranks agree between the steps of Note [Commit]."""

from __future__ import annotations

import gc
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

from ... import compat
from ...distributed.collectives import broadcast_object, gather_objects
from ...distributed.comparing import ToCompare
from ...errors import CheckpointError, DeepSpeedExtError, warn
from ...training.interruption import in_step_with_other_ranks
from ..format import schema
from ..storage import files
from ..storage.commit import Commit
from ..storage.writer import RankWriter
from . import open_window
from .context import CheckpointContext, SaveContext
from .snapshot import SaveOptions, Snapshot

_OPERATION = "save_checkpoint"
_saving_threads: set[int] = set()


class _NestedSaveError(CheckpointError):
    """A signal handler can raise it at any point of the outer save, and so on one rank alone."""


class Content(Protocol):
    """What one rank saves. A save calls the methods in this order, and only ``settle_base`` may communicate."""

    directory: Path

    def to_compare(self) -> ToCompare: ...
    def write_what_trains(self, writer: RankWriter) -> None: ...
    def examine_the_rest(self) -> None: ...
    def settle_base(self) -> None: ...
    def write_the_rest(self, writer: RankWriter) -> str: ...
    def manifest(self, token: str, indexes: list[str], hosts: list[str] | None) -> schema.Manifest: ...


def save(context: CheckpointContext, options: SaveOptions) -> None:
    job = context.job
    with not_nested(), in_step_with_other_ranks(job, _OPERATION):
        job.auto_refresh.before_save()
        window = open_window.capture(job, _OPERATION)
        with job.backend.first_ranks_weights():
            write(job.engine, context, options, lambda: Snapshot(context, options, window))
    if window.is_lost:
        warn(
            "save_checkpoint was called before the gradient of a micro-batch was complete, so the gradients since the "
            "last step are not saved. A resume begins that step again"
        )


def write(engine: compat.Engine, context: SaveContext, options: SaveOptions, content: Callable[[], Content]) -> None:
    with _without_garbage_collection(), files.Syncs() as syncs:
        with context.vote(_OPERATION) as vote:
            snapshot = content()
            vote.must_match |= snapshot.to_compare()
        _Save(context, options, snapshot, syncs, bool(engine.use_node_local_storage())).run()


@contextmanager
def not_nested() -> Iterator[None]:
    thread = threading.get_ident()
    if thread in _saving_threads:
        raise _NestedSaveError(
            "save_checkpoint was called inside another save, as by a signal handler. Let the handler set a flag, and "
            "save from the training loop"
        )
    try:
        _saving_threads.add(thread)
        yield
    finally:
        _saving_threads.discard(thread)


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """A save's records of each tensor would set off a full collection, which takes longer than the save."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class _Save:
    def __init__(
        self, context: SaveContext, options: SaveOptions, snapshot: Content, syncs: files.Syncs, node_local: bool
    ) -> None:
        self._context, self._options, self._snapshot = context, options, snapshot
        self._syncs, self._node_local = syncs, node_local
        self._commit = Commit(snapshot.directory, options.tag, context.rank, context.world_size, syncs)

    def run(self) -> None:
        commit, vote, is_first = self._commit, self._context.vote, self._context.rank == 0
        try:
            writer, index = self._write()
            gathered = gather_objects(self._context.group, (index, socket.gethostname()))
            with vote(_OPERATION):
                leads, written = self._stage(gathered), writer.wait()
        except DeepSpeedExtError as error:
            # After an error that only this rank may know of, such as an interrupt, rank 0 may still commit.
            if not isinstance(error, _NestedSaveError):
                self._syncs.close()
                commit.abandon()
            raise
        for my_turn in [is_first, leads and not is_first] if self._node_local else [is_first]:
            with vote(_OPERATION):
                if my_turn:
                    commit.commit()
        self._context.history.add(written)
        # No rank returns before the folder has stopped changing. Each has a few files to delete, so none waits long.
        with vote(_OPERATION):
            commit.tidy(written.index.files)

    def _write(self) -> tuple[RankWriter, str]:
        context, commit, snapshot = self._context, self._commit, self._snapshot
        with context.vote(_OPERATION):
            survey: Any = commit.begin() if context.rank == 0 else None
        survey = broadcast_object(context.group, survey)

        with context.vote(_OPERATION):
            commit.join(survey, self._node_local)
            present = commit.index_in(survey.own)
            earlier = context.history.candidates(present, commit.index_in(survey.latest))
            writer = RankWriter(commit.folder, commit.token, earlier, present, self._syncs)
            with files.io_errors("write", commit.folder):
                snapshot.write_what_trains(writer)
            snapshot.examine_the_rest()  # while the disk is busy
        snapshot.settle_base()
        with context.vote(_OPERATION), files.io_errors("write", commit.folder):
            return writer, snapshot.write_the_rest(writer)

    def _stage(self, gathered: list[tuple[str, str]]) -> bool:
        """Returns whether this rank commits the save on its file system."""
        leads = self._context.rank == 0 or (self._node_local and self._commit.leads_its_disk())
        if leads:
            indexes, hosts = map(list, zip(*gathered, strict=True))
            manifest = self._snapshot.manifest(self._commit.token, indexes, hosts if self._node_local else None)
            self._commit.stage(schema.seal(manifest), self._options.latest)
        return leads
