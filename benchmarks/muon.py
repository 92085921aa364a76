"""A step with DeepSpeed's Muon, on our optimizer and on plain DeepSpeed, at stages 2 and 3. Everything trains."""

import argparse
import statistics
from collections import defaultdict
from functools import partial
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

import deepspeed_ext as dsx
from benchmarks import harness
from benchmarks.traffic import Traffic

LAYERS, VOCABULARY = 4, 8192


class Orthogonalizations(TorchDispatchMode):
    """Counts the matrices that enter the Newton-Schulz iteration, which begins by taking each one's norm."""

    count = 0

    def __torch_dispatch__(self, operator: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator is torch.ops.aten.linalg_vector_norm.default and args[2:3] == ([-2, -1],):
            self.count += args[0].shape[:-2].numel()
        return operator(*args, **kwargs or {})


def engine_for(way: str, stage: int) -> Any:
    model = harness.llama("135M", layers=LAYERS, vocab_size=VOCABULARY)
    settings = harness.config({} if way == "ours" else None)
    settings["optimizer"] = {"type": "Muon", "params": {"lr": 1e-5, "torch_adam": True}}
    # Large buckets are quickest for both. Plain DeepSpeed refuses a reduce-scatter with Muon at stage 3.
    scatters = way == "ours" or stage < 3
    settings["zero_optimization"] |= {"stage": stage, "reduce_bucket_size": 10**7, "reduce_scatter": scatters}
    return deepspeed.initialize(model=model, model_parameters=model.parameters(), config=settings)[0]


def measure(stage: int, args: argparse.Namespace) -> dict[str, Any]:
    engines = {way: engine_for(way, stage) for way in ("ours", "plain")}
    steps = {way: partial(harness.train_step, engine, args.tokens) for way, engine in engines.items()}
    results: dict[str, Any] = defaultdict(dict)
    for way, step in steps.items():
        step()
        with Traffic() as traffic, Orthogonalizations() as seen:
            step()
        results["collectives"][way] = len(traffic.collectives)
        results["orthogonalized_for_each_matrix"][way] = round(harness.across_ranks(seen.count) / (7 * LAYERS), 2)
    samples = defaultdict(list)
    for _ in range(args.repeats):
        for way, step in steps.items():
            samples[way].append(harness.timed(step))
    state = dsx.summary(engines["ours"]).moment_bytes
    fullest = harness.across_ranks(state, dist.ReduceOp.MAX) * dist.get_world_size() / harness.across_ranks(state)
    ratio = statistics.median(ours / plain for ours, plain in zip(*samples.values(), strict=True))
    return {
        "step_ms": harness.medians(samples),
        "ratio": round(ratio, 2),
        "fullest_over_mean": round(fullest, 3),
        **results,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--tokens", type=int, default=64, help="on a rank in a step")
    args = harness.start("muon", parser)
    # Both sides call the same function, which DeepSpeed would otherwise compile for each shape.
    with torch.compiler.set_stance("force_eager"):
        harness.report(args.output, {f"stage {stage}": measure(stage, args) for stage in (2, 3)})


if __name__ == "__main__":
    main()
