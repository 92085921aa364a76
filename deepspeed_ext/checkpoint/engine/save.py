"""``save_checkpoint``. Each rank works alone, and the ranks agree between the steps of Note [Commit]."""

from __future__ import annotations

import gc
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

from ... import compat
from ...distributed.collectives import broadcast_object, gather_objects
from ...distributed.comparing import ToCompare
from ...errors import CheckpointError, DeepSpeedExtError, warn
from ...model.adapters import active_adapters
from ...training.interruption import in_step_with_other_ranks
from ..export import hugging_face
from ..format import schema
from ..storage import files
from ..storage.commit import Commit
from ..storage.directory import RANKS
from ..storage.writer import RankWriter
from . import open_window
from .context import CheckpointContext, SaveContext
from .snapshot import SaveOptions, Snapshot

_OPERATION = "save_checkpoint"
_saving_threads: set[int] = set()


class _NestedSaveError(CheckpointError):
    """A save inside a save. A signal handler can cause it at any point, and so on one rank alone."""


class Content(Protocol):
    """The data that one rank saves. A save calls the methods in this order, and only ``settle_base`` communicates."""

    def to_compare(self) -> ToCompare: ...
    def write_what_trains(self, writer: RankWriter) -> None: ...
    def examine_the_rest(self) -> None: ...
    def settle_base(self) -> None: ...
    def write_the_rest(self, writer: RankWriter) -> str: ...
    def manifest_fields(self) -> dict[str, Any]: ...


def save(context: CheckpointContext, options: SaveOptions) -> None:
    job = context.job
    with not_nested(), in_step_with_other_ranks(job, _OPERATION):
        job.auto_refresh.before_save()
        job.routing.add_up()
        window = open_window.capture(job, _OPERATION)
        with job.backend.first_ranks_weights():
            write(job.engine, context, options, lambda: Snapshot(context, options, window))
    if window.is_lost:
        warn(
            "save_checkpoint was called before the gradient of a micro-batch was complete, so the gradients since the "
            "last step are not saved. A resume begins that step again"
        )


def write(engine: compat.Engine, context: SaveContext, options: SaveOptions, content: Callable[[], Content]) -> None:
    """Takes the steps of Note [Commit], with a vote after each. Call it on every rank."""
    is_first, node_local = context.rank == 0, bool(engine.use_node_local_storage())
    with _without_garbage_collection(), files.Syncs() as syncs:
        with context.vote(_OPERATION) as vote:
            directory, snapshot = options.checked_directory(), content()
            vote.must_match = {**options.to_compare(), **snapshot.to_compare()}
        commit = Commit(directory, options.tag, context.rank, context.world_size, syncs)
        try:
            writer, index = _write_own_files(context, commit, snapshot, syncs, node_local)
            indexes, hosts = zip(*gather_objects(context.group, (index, socket.gethostname())), strict=True)
            with context.vote(_OPERATION):
                if leads := is_first or (node_local and commit.leads_its_disk()):
                    manifest = schema.Manifest(
                        data=RANKS,
                        save=commit.token,
                        hosts=list(hosts) if node_local else None,
                        world_size=context.world_size,
                        indexes=list(indexes),
                        **snapshot.manifest_fields(),
                        active_adapters=active_adapters(engine.module),
                        hugging_face=_describe_for_export(engine),
                    )
                    commit.stage(schema.seal(manifest), options.latest)
                written = writer.wait()
        except DeepSpeedExtError as error:
            # Keep the files after an error that only this rank may know of, such as an interrupt: rank 0 may commit.
            if not isinstance(error, _NestedSaveError):
                syncs.close()
                commit.abandon()
            raise
        for my_turn in [is_first, leads and not is_first] if node_local else [is_first]:
            with context.vote(_OPERATION):
                if my_turn:
                    commit.commit()
        context.history.add(written)
        # No rank returns before the folder has stopped changing. Each has a few files to delete, so none waits long.
        with context.vote(_OPERATION):
            commit.tidy(written.index.files)


def _write_own_files(
    context: SaveContext, commit: Commit, snapshot: Content, syncs: files.Syncs, node_local: bool
) -> tuple[RankWriter, str]:
    """Takes steps 1 and 2 of Note [Commit]. Returns the writer, and the checksum of this rank's index."""
    with context.vote(_OPERATION):
        survey: Any = commit.begin() if context.rank == 0 else None
    survey = broadcast_object(context.group, survey)

    with context.vote(_OPERATION):
        commit.join(survey, node_local)
        present = commit.index_in(survey.own)
        earlier = context.history.candidates(present, commit.index_in(survey.latest))
        writer = RankWriter(commit.folder, commit.token, earlier, present, syncs)
        with files.io_errors("write", commit.folder):
            snapshot.write_what_trains(writer)
        snapshot.examine_the_rest()  # while the disk is busy
    snapshot.settle_base()
    with context.vote(_OPERATION), files.io_errors("write", commit.folder):
        return writer, snapshot.write_the_rest(writer)


def _describe_for_export(engine: compat.Engine) -> schema.HuggingFace | None:
    try:
        return hugging_face.describe(engine.module)
    except Exception as error:  # a resume does not need the config, so the save goes on
        warn(f"the model's config cannot be saved ({error!r}), so deepspeed-ext export will write the weights alone")
        return None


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
    """The many small objects of a save would set off a full collection, which takes longer than the save."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
