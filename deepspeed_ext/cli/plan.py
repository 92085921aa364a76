"""Show what a config will train, when, and at what cost. No weights are loaded and no GPU is needed."""

import argparse
import contextlib
import json
import sys
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from deepspeed_ext.checkpoint.format.schema import MAX_RANKS
from deepspeed_ext.config.block import parse_size
from deepspeed_ext.config.files import read_config
from deepspeed_ext.errors import DeepSpeedExtError, name_some

_BAR_WIDTH = 50
_MAX_STEPS = 10_000_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a name on the Hugging Face hub, a model's folder, or its config.json")
    parser.add_argument("--config", type=Path, required=True, help="the DeepSpeed JSON file")
    parser.add_argument("--world-size", type=int, required=True, help="the number of ranks")
    parser.add_argument("--steps", type=int, help="the length of the run (default: about one pass of the schedule)")
    parser.add_argument(
        "--dtype",
        type=str.lower,
        choices=("fp32", "bf16", "fp16"),
        default="bf16",
        help="what 'auto' will mean (default: bf16)",
    )
    parser.add_argument(
        "--device-memory", type=_size, metavar="SIZE", help="such as 80GB: name the keep_gathered budget that fits"
    )
    parser.add_argument(
        "--activations",
        type=_size,
        metavar="SIZE",
        help="memory to leave for activations (default: a third of the device)",
    )
    parser.add_argument("--json", action="store_true", help="print the plan as JSON")


def _size(text: str) -> int:
    try:
        return parse_size(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of bytes or a size such as 80GB") from None


def run(args: argparse.Namespace) -> int:
    if not 1 <= args.world_size <= MAX_RANKS or (args.steps is not None and not 1 <= args.steps <= _MAX_STEPS):
        raise DeepSpeedExtError(
            f"--world-size is between 1 and {MAX_RANKS:,}, and --steps between 1 and {_MAX_STEPS:,}"
        )
    if args.activations is not None and args.device_memory is None:
        raise DeepSpeedExtError("--activations needs --device-memory")
    config = read_config(args.config)
    # Only this subcommand needs DeepSpeed. DeepSpeed logs to standard output, which would spoil the JSON.
    with contextlib.redirect_stdout(sys.stderr):
        from deepspeed_ext.config.refusals import check_version

        check_version()
        from deepspeed_ext.forecast.report import report_on_model

        plan, blocks = report_on_model(
            args.model, config, args.world_size, args.dtype, args.steps, args.device_memory, args.activations
        )
    if args.json:
        print(json.dumps(plan))
    else:
        _show(plan, blocks)
    return 0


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
        title = "An example: the real draws depend on the gradients" if plan["depends_on_gradients"] else "Timeline"
        timeline = _table(title, "Block", "Steps", f"0 to {steps:,}")
        for block, bar, total in zip(blocks, bars, totals, strict=True):
            timeline.add_row(Text(block), f"{total:,}", "".join(bar))
        console.print(timeline)

    title = "Peak bytes on a rank" + ", in the worst case" * plan["depends_on_gradients"]
    memory = _table(title, "", "This config", "Full fine-tuning")
    ours, full = plan["peak_bytes"], plan["full_fine_tuning_bytes"]
    for kind in filter(ours.get, ours):
        memory.add_row(kind, decimal(ours[kind]), decimal(full[kind]) if full[kind] else "")
    if kept := plan["budgets"]["this config"]["kept"]:
        memory.add_row("kept gathered", decimal(kept), "")
    memory.add_row("total", decimal(sum(ours.values()) + kept), decimal(sum(full.values())))
    memory.caption = "Activations and communication buffers are not included."
    console.print(memory)
    _show_budgets(console, plan)
    _show_checkpoints(console, plan["checkpoints"])


def _show_checkpoints(console: Console, cost: dict[str, int]) -> None:
    table = _table(f"Checkpoints over {cost['saves']:,} saves, all ranks together", "", "", "")
    table.show_header = False
    table.add_row("files in a tag, at most", f"{cost['most_files']:,}", f"{cost['most_files_of_a_rank']} of a rank")
    table.add_row("first save", decimal(cost["content_bytes"]), "and every save, without hard links")
    table.add_row("repeat save, on average", decimal(cost["new_bytes"]), f"{decimal(cost['changed_bytes'])} changed")
    table.add_row("a tag, at most", decimal(cost["most_bytes_of_a_tag"]), "mostly shared with other tags")
    console.print(table)


def _show_budgets(console: Console, plan: dict[str, Any]) -> None:
    title = f"Traffic in a step of {plan['micro_batches']} micro-batch(es)"
    table = _table(title, "keep_gathered", "Kept on a rank", "All-gathered", "Reduced")
    for name, cost in plan["budgets"].items():
        table.add_row(name, *map(decimal, cost.values()))
    console.print(table)
    if device := plan.get("device"):
        needs = (
            f"{decimal(device['needed'])} for state and buffers, and {decimal(device['activations'])} for activations"
        )
        if device["budget"] is None:
            console.print(f"The job does not fit in {decimal(device['memory'])}: it needs {needs}.")
        elif plan["stage"] < 3:
            console.print(f"The job fits in {decimal(device['memory'])}: it needs {needs}.")
        else:
            setting = f'"keep_gathered": {json.dumps(device["budget"])}'
            console.print(f"{setting} fits in {decimal(device['memory'])}, beside {needs}.", highlight=False)


def _table(title: str, *columns: str) -> Table:
    table = Table(*columns, title=Text(title), box=box.SIMPLE_HEAD, min_width=60)
    table.columns[1].justify = "right"
    table.columns[0].overflow = table.columns[2].overflow = "fold"
    return table
