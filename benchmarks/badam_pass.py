"""Measure the time and peak memory of a whole BAdam pass over layers of the 135M shape, with gradient checkpointing.

Each method runs in new processes, so that none inherits another's memory.
"""

import argparse
import importlib.util
import json
import tempfile
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import deepspeed_ext as dsx  # noqa: F401
from benchmarks import harness
from benchmarks.switch import badam_engine

Step = Callable[[int], None]


def ours(model: Any, every: int, config: Callable[..., Any] = harness.config_without_reuse, budget: int = 0) -> Step:
    schedule = {"type": "badam", "every": every, "order": "ascending"}
    engine = harness.initialize(model, config({"schedule": schedule, "keep_gathered": budget}))
    return lambda _: harness.train_step(engine)


def ours_with_embedding_kept(model: Any, every: int) -> Step:
    """FSDP2 holds the tied embedding from a step's start to its end, although it is larger than ZeRO's limit here."""
    return ours(model, every, budget=model.get_input_embeddings().weight.nbytes)


def flags_on_plain_deepspeed(model: Any, every: int) -> Step:
    """Flips ``requires_grad``. This is common practice, but wrong, since frozen layers keep changing."""
    engine = harness.initialize(model, harness.config_without_reuse(None))

    def step(index: int) -> None:
        harness.only_layer(model, index // every)
        harness.train_step(engine)

    return step


def badam(model: Any, every: int) -> Step:
    engine, _ = badam_engine(model, harness.config_without_reuse(None), every)
    return lambda _: harness.train_step(engine)


def fsdp2(model: Any, every: int) -> Step:
    return plain_torch(harness.fsdp2(model), every)


def plain_torch(model: Any, every: int) -> Step:
    """On an unsharded model this is the floor of the time, since the ranks exchange nothing."""
    model.to(harness.device()).disable_input_require_grads()  # so that its backward stops early too
    optimizers = []

    def step(index: int) -> None:
        if index % every == 0:
            optimizers[:] = [harness.adamw(harness.only_layer(model, index // every))]
        harness.loss_of(model).backward()
        optimizers[0].step()
        optimizers[0].zero_grad()

    return step


WAYS: dict[str, Callable[[Any, int], Step]] = {
    "ours": ours,
    "ours, default limits": partial(ours, config=harness.config),
    "ours, embedding kept": ours_with_embedding_kept,
    "flags on plain": flags_on_plain_deepspeed,
    "badam": badam,
    "FSDP2": fsdp2,
    "floor": plain_torch,
}


def run_one(args: argparse.Namespace) -> None:
    model = harness.llama("135M", layers=args.layers).train()
    model.activation_checkpointing_enable()
    step = WAYS[args.way](model, args.every)
    harness.forget_peak_memory()  # building the unsharded model is not what is compared
    seconds = harness.timed(lambda: [step(index) for index in range(args.layers * args.every)]) / 1e3
    harness.report(args.output, {"seconds": seconds, "peak_mb": harness.peak_megabytes()}, quiet=True)


def compare(args: argparse.Namespace) -> None:
    samples: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    ways = [way for way in WAYS if way != "badam" or importlib.util.find_spec("badam")]
    with tempfile.TemporaryDirectory() as folder:
        for way in ways * args.repeats:
            options = [f"--way={way}", f"--every={args.every}", f"--layers={args.layers}", f"--output={folder}/one"]
            # glibc then returns large blocks at once, so that the resident size follows what is alive.
            if status := harness.launch("badam_pass", args.ranks, options, MALLOC_MMAP_THRESHOLD_="1048576"):
                raise SystemExit(status)
            result = json.loads(Path(folder, "one").read_text())
            print(f"{way}: {result['seconds']:.1f} s, {result['peak_mb']:.0f} MB", flush=True)
            for key in ("seconds", "peak_mb"):
                samples[key][way].append(result[key])
    results = {key: harness.medians(values) for key, values in samples.items()}
    harness.write(args.output, {"setup": result["setup"], "steps": args.layers * args.every, **results})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--every", type=int, default=2, help="steps on each layer")
    parser.add_argument("--layers", type=int, default=8, help="the shape has 30")
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--way", choices=WAYS, help=argparse.SUPPRESS)
    args = harness.parse("badam_pass", parser)
    if args.way:
        harness.join()
        run_one(args)
    else:
        compare(args)


if __name__ == "__main__":
    main()
