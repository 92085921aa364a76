"""Show what a checkpoint holds.

Only the manifest is read, so the command is quick at any size.
"""

import argparse
import json
from typing import Any

from rich.console import Console
from rich.filesize import decimal
from rich.table import Column, Table

from deepspeed_ext.checkpoint.storage.audit import summarize
from deepspeed_ext.checkpoint.storage.reader import Reader

_BAR_WIDTH = 30


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directory", help="a save directory, or the folder of one tag")
    parser.add_argument("--tag", help="which checkpoint (default: the latest)")
    parser.add_argument("--json", action="store_true", help="print one line of JSON, which lists every parameter")


def run(args: argparse.Namespace) -> int:
    summary = summarize(Reader.open(args.directory, args.tag))
    if args.json:
        print(json.dumps(summary))
        return 0

    overview = Table(Column(style="bold", no_wrap=True), Column(overflow="fold"), box=None, show_header=False)
    overview.add_row("checkpoint", summary["path"])
    overview.add_row("format", f"{summary['format_version']}, written by {summary['world_size']} ranks")
    overview.add_row("steps", f"{summary['global_steps']:,}, of which {summary['skipped_steps']:,} skipped")
    overview.add_row("optimizer", summary["optimizer"])
    overview.add_row("parameters", f"{summary['elements']:,} in {len(summary['parameters']):,} tensors")
    overview.add_row("trainable", f"{summary['trainable_elements']:,}")
    overview.add_row("left to the base", f"{summary['omitted_elements']:,}")
    overview.add_row(
        "size", f"{decimal(summary['bytes'])}, of which {decimal(summary['shared_bytes'])} shared by links"
    )

    numbers = (Column(title, justify="right") for title in ("group", "steps"))
    state = Table(Column("optimizer state of", overflow="fold"), "status", *numbers, box=None)
    for entry in summary["state"]:
        state.add_row(entry["name"] + (entry["rows"] or ""), entry["status"], str(entry["group"]), str(entry["steps"]))
    # Markup is off because parts are written in square brackets.
    Console(markup=False).print(overview, "", state, "", _chart(summary["history"]))
    if summary["experts"]:
        Console(markup=False).print("", _experts(summary["experts"]))
    return 0


def _experts(layers: list[dict[str, Any]]) -> Table:
    table = Table(
        Column("layer", overflow="fold"), "experts that trained", Column("their tokens", justify="right"), box=None
    )
    for layer in layers:
        trained = [index for index, steps in enumerate(layer["trained"]) if steps]
        share = sum(layer["counted"][index] for index in trained) / max(sum(layer["counted"]), 1)
        table.add_row(layer["name"], ", ".join(map(str, trained)) or "none yet", f"{share:.0%}" if trained else "")
    return table


def _chart(history: dict[str, Any] | None) -> Table | str:
    if not history or not history["steps"]:
        return "The checkpoint has no record of any step that a layer has trained."
    total = history["steps"]
    columns = (
        Column("layer", overflow="fold"),
        Column("steps trained", justify="right"),
        Column(f"of {total:,}", no_wrap=True),
    )
    chart = Table(*columns, box=None)
    for layer in history["layers"]:
        filled = min(-(-layer["steps"] * _BAR_WIDTH // total), _BAR_WIDTH)  # rounded up, so that one step shows
        chart.add_row(layer["name"], f"{layer['steps']:,}", "█" * filled + "·" * (_BAR_WIDTH - filled))
    return chart
