"""The saves that wrote fixtures/format-2. Every release must load those files, so they are never written again.

The run is that of ``released_run``, whose records of the state hold for this checkpoint too.
"""

from tests.checkpoint import released_run

FIXTURE = released_run.FIXTURE.with_name("format-2")


def write(directory):
    """On two ranks. The tag ends up with files of several saves, which also hold outdated arrays."""
    engine = released_run.start()
    for step in range(1, released_run.SAVED_AT + 1):
        released_run.train(engine, step)
        engine.save_checkpoint(directory, "last", client_state=released_run.CLIENT_STATE)
