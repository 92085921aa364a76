"""Show what a config will train, when, and with how much memory. No weights are loaded and no GPU is needed."""

from __future__ import annotations

import argparse
import contextlib
import json
import sys
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from deepspeed_ext.checkpoint.schema import MAX_RANKS
from deepspeed_ext.cli.config_file import read_config
from deepspeed_ext.errors import DeepSpeedExtError, name_some
from deepspeed_ext.selection import RowsByName, resolve
from deepspeed_ext.selection.axolotl import axolotl_matches
from deepspeed_ext.selection.patterns import pattern_list

if TYPE_CHECKING:
    from deepspeed_ext.cli.forecast import Forecast

_BAR_WIDTH = 50
_MAX_STEPS = 10_000_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a name on the Hugging Face hub, a model's folder, or its config.json")
    parser.add_argument("--config", type=Path, required=True, help="the DeepSpeed JSON file")
    parser.add_argument("--world-size", type=int, required=True, help="the number of ranks")
    parser.add_argument("--steps", type=int, help="the length of the run (default: about one pass of the schedule)")
    parser.add_argument(
        "--dtype", choices=("fp32", "bf16", "fp16"), default="bf16", help="what 'auto' will mean (default: bf16)"
    )
    parser.add_argument("--json", action="store_true", help="print the plan as JSON")


def run(args: argparse.Namespace) -> int:
    if not 1 <= args.world_size <= MAX_RANKS or (args.steps is not None and not 1 <= args.steps <= _MAX_STEPS):
        raise DeepSpeedExtError(
            f"--world-size is between 1 and {MAX_RANKS:,}, and --steps between 1 and {_MAX_STEPS:,}"
        )
    config = read_config(args.config)
    # Only this subcommand needs DeepSpeed. With no GPU its import logs a line, which would spoil the JSON.
    with contextlib.redirect_stdout(sys.stderr):
        from deepspeed_ext.refusals import check_version

        check_version()
        from deepspeed_ext.cli.forecast import Forecast
    try:
        from deepspeed_ext.hf.meta import build_on_meta
    except ImportError as error:
        raise DeepSpeedExtError(f"plan needs transformers; install the 'hf' extra ({error})") from None
    with contextlib.redirect_stdout(sys.stderr):
        forecast = Forecast(build_on_meta(args.model), config, args.world_size, args.dtype)
    steps = args.steps or (forecast.schedule.typical_steps() if forecast.schedule else 1)
    plan = {
        "model": args.model,
        "world_size": args.world_size,
        "dtype": forecast.dtype,
        "steps": steps,
        "total_elements": forecast.elements(forecast.everything),
        "selections": [
            {"name": name, "parameters": forecast.catalog.labels(selected), "elements": forecast.elements(selected)}
            for name, selected in _selections(forecast)
        ],
        "timeline": [
            {"start": span.start, "stop": span.stop, "label": phase.label, "blocks": list(phase.indices)}
            | {"elements": forecast.elements(phase.selected)}
            for span, phase in forecast.timeline(steps)
        ],
        "peak_bytes": asdict(forecast.peak(steps)),
        "full_fine_tuning_bytes": asdict(forecast.cost(forecast.everything, {})),
    }
    if args.json:
        print(json.dumps(plan))
    else:
        _show(plan, [part.label for part in forecast.schedule.parts() if part.indices] if forecast.schedule else [])
    return 0


def _selections(forecast: Forecast) -> Iterator[tuple[str, RowsByName]]:
    block, catalog = forecast.block, forecast.catalog
    if forecast.schedule:
        yield from ((part.label, part.selected) for part in forecast.schedule.parts())
    elif block.unfrozen_parameters is not None:
        yield from axolotl_matches(block.unfrozen_parameters, catalog)
    elif block.trainable is not None:
        for pattern in pattern_list(block.trainable):
            rows = block.trainable[pattern] if isinstance(block.trainable, dict) else None
            yield pattern, resolve({pattern.strip().removeprefix("!"): rows}, catalog)
    else:
        yield "everything", forecast.everything


def _show(plan: dict[str, Any], blocks: list[str]) -> None:
    console = Console()
    title = f"{plan['model']}: {plan['total_elements']:,} elements in {plan['dtype']} on {plan['world_size']} ranks"
    selections = _table(title, "Pattern or block", "Elements", "Parameters")
    for entry in plan["selections"]:
        selections.add_row(Text(entry["name"]), f"{entry['elements']:,}", Text(name_some(entry["parameters"], limit=1)))
    console.print(selections)

    if blocks:
        steps = plan["steps"]
        width = min(_BAR_WIDTH, steps)
        bars, totals = [["·"] * width for _ in blocks], [0] * len(blocks)
        for entry in plan["timeline"]:
            first, last = entry["start"] * width // steps, (entry["stop"] - 1) * width // steps
            for index in entry["blocks"]:
                bars[index][first : last + 1] = "█" * (last + 1 - first)
                totals[index] += entry["stop"] - entry["start"]
        timeline = _table("Timeline", "Block", "Steps", f"0 to {steps:,}")
        for block, bar, total in zip(blocks, bars, totals, strict=True):
            timeline.add_row(Text(block), f"{total:,}", "".join(bar))
        console.print(timeline)

    memory = _table("Peak bytes on a rank", "", "This config", "Full fine-tuning")
    ours, full = plan["peak_bytes"], plan["full_fine_tuning_bytes"]
    for kind in filter(ours.get, ours):
        memory.add_row(kind, decimal(ours[kind]), decimal(full[kind]) if full[kind] else "")
    memory.add_row("total", decimal(sum(ours.values())), decimal(sum(full.values())))
    memory.caption = "Activations and communication buffers are not included."
    console.print(memory)


def _table(title: str, *columns: str) -> Table:
    table = Table(*columns, title=Text(title), box=box.SIMPLE_HEAD, min_width=60)
    table.columns[1].justify = "right"
    table.columns[0].overflow = table.columns[2].overflow = "fold"
    return table
