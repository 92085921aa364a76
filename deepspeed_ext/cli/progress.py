"""Draws the progress bar of the subcommands that read a whole checkpoint."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from rich.console import Console
from rich.progress import DownloadColumn, Progress, TransferSpeedColumn

from ..checkpoint.storage.reader import Advance


@contextmanager
def progress_bar(description: str, total_bytes: int) -> Iterator[Advance]:
    columns = (*Progress.get_default_columns(), DownloadColumn(), TransferSpeedColumn())
    with Progress(*columns, console=Console(stderr=True)) as progress:
        yield partial(progress.advance, progress.add_task(description, total=total_bytes))
