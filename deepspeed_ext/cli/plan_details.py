"""Prints the tables of ``plan --details``."""

from typing import Any

from rich import box
from rich.console import Console
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from deepspeed_ext.errors import name_some

_BAR_WIDTH = 50


def show_details(console: Console, plan: dict[str, Any], blocks: list[str]) -> None:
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


def _table(title: str, *columns: str) -> Table:
    table = Table(*columns, title=Text(title), box=box.SIMPLE_HEAD, min_width=60)
    table.columns[1].justify = "right"
    table.columns[0].overflow = table.columns[2].overflow = "fold"
    return table
