"""Measure whole training steps with one layer of eight trainable, at three budgets and beside the alternatives."""

import argparse
import statistics
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import torch

import deepspeed_ext as dsx  # noqa: F401
from benchmarks import harness
from benchmarks.traffic import Traffic

LAYERS, TRAINED, VOCABULARY = 8, 4, 8192
WARM_UP = 3  # plain ZeRO-3 prefetches from its third step

TORCH_LINEAR = torch.nn.functional.linear

Step = Callable[[], None]


def model() -> Any:
    return harness.only_layer(harness.llama("135M", layers=LAYERS, vocab_size=VOCABULARY), TRAINED)


def engine_for(block: dict[str, Any] | None, micro_batches: int = 1, stage: int = 3) -> Any:
    """A budget of "half" is half of the model's bytes."""
    built = model()
    if block and block["keep_gathered"] == "half":
        block = {"keep_gathered": sum(param.nbytes for param in built.parameters()) // 2}
    settings = harness.config_without_reuse(block) | {"gradient_accumulation_steps": micro_batches}
    settings["zero_optimization"]["stage"] = stage
    return harness.initialize(built, settings)


def window_of(engine: Any, tokens: int) -> None:
    for _ in range(engine.gradient_accumulation_steps()):
        harness.train_step(engine, tokens)


def deepspeed_step(block: dict[str, Any] | None, micro_batches: int, tokens: int, stage: int = 3) -> Step:
    step = partial(window_of, engine_for(block, micro_batches, stage), tokens)
    return step if stage == 3 else with_torch_linear(step)


def with_torch_linear(step: Step) -> Step:
    """ZeRO-3 puts a slower function in its place for the whole process, which the other ways must not pay for."""
    return mock.patch.object(torch.nn.functional, "linear", TORCH_LINEAR)(step)


def torch_step(wrap: Callable[[Any], Any], micro_batches: int, tokens: int) -> Step:
    wrapped = wrap(model())
    optimizer = harness.adamw(wrapped)

    def step() -> None:
        for _ in range(micro_batches):
            harness.loss_of(wrapped, tokens).backward()
        optimizer.step()
        optimizer.zero_grad()

    return with_torch_linear(step)


WAYS: dict[str, Callable[[int, int], Step]] = {
    "ours": partial(deepspeed_step, {}),
    "ours, half kept": partial(deepspeed_step, {"keep_gathered": "half"}),
    "ours, all kept": partial(deepspeed_step, {"keep_gathered": "all"}),
    "ZeRO-3": partial(deepspeed_step, None),
    "FSDP2": partial(torch_step, harness.fsdp2),
    "ZeRO-2": partial(deepspeed_step, None, stage=2),
    "floor": partial(torch_step, lambda plain: plain.to(harness.device())),
}
RATIOS = [("ours", "FSDP2"), *(("ours, all kept", peer) for peer in ("ZeRO-2", "ZeRO-3", "FSDP2"))]


def warmed_up(way: str, args: argparse.Namespace) -> Step:
    step = WAYS[way](args.micro_batches, args.tokens)
    for _ in range(WARM_UP):
        step()
    return step


def measure_time(args: argparse.Namespace) -> dict[str, Any]:
    steps, samples, results = {way: warmed_up(way, args) for way in WAYS}, defaultdict(list), defaultdict(dict)
    for way, step in steps.items():
        with Traffic() as traffic:
            step()
        results["collectives"][way] = len(traffic.collectives)
        results["gathered_mb"][way] = round(sum(traffic.gathers) / 1e6, 1)
    check = stale_check(steps["ours, all kept"])
    for _ in range(args.repeats):
        for way, step in steps.items():
            samples[way].append(harness.timed(step))
            if way == "ours, all kept":
                samples["stale check"].append(harness.timed(check) * args.micro_batches)
    for ours, peer in [*RATIOS, ("stale check", "ours, all kept")]:
        ratios = (one / other for one, other in zip(samples[ours], samples[peer], strict=True))
        results["ratios"][f"{ours} / {peer}"] = round(statistics.median(ratios), 3)
    return {"step_ms": harness.medians(samples), **results}


def stale_check(step: Any) -> Callable[[], bool]:
    """The part of each forward that makes sure that no kept weight is stale."""
    return step.args[0].optimizer._backend.has_stale_weights


def measure_memory(args: argparse.Namespace) -> dict[str, Any]:
    """What each way adds to the process at the peak of a step. The first round loads the libraries' code."""
    peaks, alive = {}, []
    for way in [*WAYS, *WAYS]:
        harness.forget_peak_memory()
        before = harness.peak_megabytes()
        alive.append(warmed_up(way, args))  # so that nothing is freed during a later measurement
        harness.forget_peak_memory()
        alive[-1]()
        peaks[way] = round(harness.peak_megabytes() - before)
    return {"peak_mb": peaks}


def compare(args: argparse.Namespace) -> None:
    runs = {
        "fast link": (["--measure=time"], None),
        "memory": (["--measure=memory"], None),
        "slow link": (["--measure=time", "--repeats=7"], args.link),
        "slow link, 4 micro-batches": (["--measure=time", "--repeats=3", "--micro-batches=4"], args.link),
    }
    results = {}
    for name, (options, link) in runs.items():
        if link != "none":
            options = [f"--tokens={args.tokens}", f"--repeats={args.repeats}", *options]
            results[name] = harness.measure_apart("whole_step", args.ranks, options, link)
            results["setup"] = results[name].pop("setup")
    harness.write(args.output, results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=21)
    parser.add_argument("--tokens", type=int, default=64, help="on a rank in a micro-batch")
    parser.add_argument("--link", default="1gbit", help="the slow link's rate, for tc; it needs root. Or 'none'")
    parser.add_argument("--micro-batches", type=int, default=1, help=argparse.SUPPRESS)
    parser.add_argument("--measure", choices=("time", "memory"), help=argparse.SUPPRESS)
    args = harness.parse("whole_step", parser)
    if args.measure:
        harness.join()
        harness.report(args.output, (measure_time if args.measure == "time" else measure_memory)(args), quiet=True)
    else:
        compare(args)


if __name__ == "__main__":
    main()
