"""Measure steps and state after a switch to one layer of the 135M shape.

The baseline is a plain DeepSpeed engine that was started with that layer.
"""

import argparse
from collections import defaultdict
from typing import Any

import torch

import deepspeed_ext as dsx
from benchmarks import harness
from benchmarks.memory import live_tensor_bytes

LAYER = 15


def start_engine(ours: bool, bf16: bool) -> tuple[Any, float]:
    """Returns the engine after a step on the layer, and the bytes of its tensors but the weights, over all ranks."""
    before = live_tensor_bytes()
    model = harness.only_layer(harness.llama("135M", torch.bfloat16 if bf16 else torch.float32), 3 if ours else LAYER)
    engine = harness.initialize(model, harness.config({} if ours else None, bf16))
    if ours:
        harness.train_step(engine, tokens=4)
        dsx.set_trainable(engine, [f"model.layers.{LAYER}"])
    harness.train_step(engine, tokens=4)
    weights = sum(param.ds_tensor.nbytes for param in model.parameters())
    return engine, harness.across_ranks(live_tensor_bytes() - before - weights)


def compare(values: dict[str, float]) -> dict[str, float]:
    return {**values, "ours / plain": round(values["ours"] / values["plain"], 3)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=11)
    args = harness.start("step", parser)
    results = {}
    for precision in ("bf16", "fp32"):
        started = {name: start_engine(name == "ours", precision == "bf16") for name in ("ours", "plain")}
        results[f"state_bytes_{precision}"] = compare({name: size for name, (_, size) in started.items()})
    whole, update = defaultdict(list), defaultdict(list)
    floor = harness.bare_update(dsx.summary(started["ours"][0]).trainable_elements)
    for _ in range(args.repeats):
        update["floor"].append(harness.timed(floor))
        for name, (engine, _) in started.items():
            passes = harness.timed(lambda engine=engine: engine.backward(harness.loss_of(engine)))
            update[name].append(harness.timed(engine.step))
            whole[name].append(passes + update[name][-1])
    results["whole_step_ms_fp32"] = compare(harness.medians(whole))
    results["optimizer_step_ms_fp32"] = compare(harness.medians(update))
    harness.report(args.output, results)


if __name__ == "__main__":
    main()
