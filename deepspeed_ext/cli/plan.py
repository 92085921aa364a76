"""Say whether a job fits, what to set if it does not, and what it will cost.

No weights are loaded and no GPU is needed."""

import argparse
import contextlib
import dataclasses
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.filesize import decimal

from deepspeed_ext.checkpoint.format.schema import MAX_RANKS
from deepspeed_ext.cli.arguments import MAX_COUNT, config_with_block, count
from deepspeed_ext.cli.plan_details import show_details
from deepspeed_ext.config.block import BLOCK_KEY, parse_size
from deepspeed_ext.config.given import is_given
from deepspeed_ext.errors import DeepSpeedExtError

DOES_NOT_FIT = 3
"""The exit status, which differs from those of an error and of wrong arguments."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a name on the Hugging Face hub, a model's folder, or its config.json")
    parser.add_argument("--config", type=Path, help="the DeepSpeed JSON file (default: stage 3, with --block)")
    parser.add_argument("--block", type=Path, metavar="FILE", help="JSON or YAML: the block, as for the command run")
    parser.add_argument("--world-size", type=int, required=True, help="the number of ranks")
    parser.add_argument("--steps", type=int, help="the length of the run (default: about one pass of the schedule)")
    parser.add_argument(
        "--dtype",
        dest="auto_dtype",
        type=str.lower,
        choices=("fp32", "bf16", "fp16"),
        default="bf16",
        help="what 'auto' will mean (default: bf16)",
    )
    parser.add_argument(
        "--device-memory", type=_size, metavar="SIZE", help="such as 80GB: say whether the job fits, or what would"
    )
    parser.add_argument(
        "--host-memory", type=_size, metavar="SIZE", help="of one machine; offloaded state must fit there"
    )
    parser.add_argument("--ranks-per-node", type=count, default=8, metavar="N", help="at most (default: 8)")
    parser.add_argument("--sequence-length", type=count, metavar="N", help="tokens in a sequence, for the activations")
    parser.add_argument(
        "--micro-batch", type=count, metavar="N", help="sequences on a rank (default: the config's, or 1)"
    )
    parser.add_argument("--gradient-checkpointing", action="store_true", help="the model recomputes its layers")
    parser.add_argument(
        "--activations",
        type=_size,
        metavar="SIZE",
        help="memory to leave for activations (default: by --sequence-length, or a third of the device)",
    )
    parser.add_argument(
        "--details", action="store_true", help="add tables by block, a timeline, traffic and checkpoints"
    )
    parser.add_argument("--json", action="store_true", help="print the plan as JSON")


def _size(text: str) -> int:
    try:
        return parse_size(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of bytes or a size such as 80GB") from None


def run(args: argparse.Namespace) -> int:
    if not 1 <= args.world_size <= MAX_RANKS or (args.steps is not None and not 1 <= args.steps <= MAX_COUNT):
        raise DeepSpeedExtError(f"--world-size is between 1 and {MAX_RANKS:,}, and --steps between 1 and {MAX_COUNT:,}")
    if args.activations is not None and args.device_memory is None:
        raise DeepSpeedExtError("--activations needs --device-memory")
    if args.config is None and args.block is None and not is_given():
        raise DeepSpeedExtError("give the job's DeepSpeed config with --config, or a block with --block")
    config = config_with_block(args.config, args.block)
    # Only this subcommand needs DeepSpeed. DeepSpeed logs to standard output, which would spoil the JSON.
    with contextlib.redirect_stdout(sys.stderr):
        from deepspeed_ext.config.refusals import check_version

        check_version()
        from deepspeed_ext.forecast.needs import Given, Job
        from deepspeed_ext.forecast.report import report_on_model

        given = Given(**{field.name: getattr(args, field.name) for field in dataclasses.fields(Given)})
        plan, blocks = report_on_model(args.model, Job(config, args.world_size, args.gradient_checkpointing), given)
    if args.json:
        print(json.dumps(plan))
    else:
        print("\n".join(_verdict(plan, args)))
        if args.details:
            show_details(Console(), plan, blocks)
    return DOES_NOT_FIT if plan["fits"] is False else 0


def _verdict(plan: dict[str, Any], args: argparse.Namespace) -> Iterator[str]:
    device, host = decimal(plan["device_bytes"]), decimal(plan["host_bytes"])
    device += f" of {decimal(args.device_memory)}" if args.device_memory is not None else ""
    host += f" of {decimal(args.host_memory)}" if args.host_memory is not None else ""
    answer = {True: "The job fits. It needs", False: "The job does not fit. It needs", None: "The job needs"}
    yield f"{answer[plan['fits']]} {device} on each device, and {host} of host memory on each machine."
    if plan["fits"] is False:
        yield (
            "\nIt fits with any of these, the cheapest first:"
            if plan["advice"]
            else "\nNo change that was tried helps."
        )
    for number, advice in enumerate(plan["advice"], start=1):
        on_host = f", {decimal(advice['host_bytes'])} on a host" * bool(advice["host_bytes"])
        yield f"  {number}. {' and '.join(advice['changes'])}: {decimal(advice['device_bytes'])} on a device{on_host}"

    best = plan["advice"][0] if plan["advice"] else plan
    zero = dict(best["config"]["zero_optimization"])
    if plan["fits"] and plan["stage"] == 3 and (budget := plan.get("device", {}).get("budget")):
        # The forecast is not exact, and the allocator needs room too.
        spare = args.device_memory * 9 // 10 - (plan["device_bytes"] - plan["budgets"]["this config"]["kept"])
        if "keep_gathered" not in zero[BLOCK_KEY] and (fitting := _budget_within(spare, budget, plan)):
            zero[BLOCK_KEY] = zero[BLOCK_KEY] | {"keep_gathered": fitting}
    yield "\nFor the first, put this into the config:" if plan["advice"] else "\nFor the config:"
    yield '  "zero_optimization": {'
    yield ",\n".join(f"    {json.dumps(key)}: {json.dumps(value)}" for key, value in zero.items())
    yield "  }\n"
    yield from _figures(plan, args)


def _budget_within(spare: int, budget: int | str, plan: dict[str, Any]) -> str | None:
    if budget == "all" and plan["budgets"]["all"]["kept"] <= spare:
        return "all"
    return f"{spare // 10**8 * 100}MB" if spare >= 10**8 else None


def _figures(plan: dict[str, Any], args: argparse.Namespace) -> Iterator[str]:
    most, total = max(entry["elements"] for entry in plan["timeline"]), plan["total_elements"]
    if args.activations is not None:
        activations = "as given"
    elif args.sequence_length:
        activations = f"for {plan['micro_batch']} x {args.sequence_length:,} tokens"
        activations += f", {'with' if args.gradient_checkpointing else 'without'} gradient checkpointing"
    else:
        activations = f"{'a guess' if args.device_memory else 'not counted'}; give --sequence-length"
    step, saves = plan["budgets"]["this config"], plan["checkpoints"]
    state = ", ".join(f"{kind} {decimal(size)}" for kind, size in plan["peak_bytes"].items() if size)
    rows = {
        "As given": f"{total:,} elements in {plan['dtype']}, at stage {plan['stage']} on {plan['world_size']} ranks",
        "Trains": f"up to {most:,} elements at a time, or {most / total:.2%}",
        "A rank": f"{state}; full fine-tuning takes {decimal(sum(plan['full_fine_tuning_bytes'].values()))}",
        "Activations": f"{decimal(plan['activation_bytes'])}, {activations}",
        "A step": f"gathers {decimal(step['gathered'])} and reduces {decimal(step['reduced'])}",
        "A save": f"writes {decimal(saves['content_bytes'])} at first, and then {decimal(saves['new_bytes'])}",
    }
    yield from (f"{title:<13}{text}" for title, text in rows.items())
