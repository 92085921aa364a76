"""Measure steps, state and switches at stage 2, beside a plain ZeRO-2 engine that was started with the same set."""

import argparse
import statistics
from collections import defaultdict
from functools import partial
from typing import Any

import torch

import deepspeed_ext as dsx
from benchmarks import harness
from benchmarks.memory import live_tensor_bytes
from benchmarks.whole_step import LAYERS, TRAINED, VOCABULARY

TOKENS = 64


def start(model: Any, ours: bool) -> Any:
    config = harness.config({} if ours else None, bf16=model.dtype == torch.bfloat16)
    config["zero_optimization"]["stage"] = 2
    return harness.initialize(model, config)


def paired(samples: dict[str, list[float]], top: str, bottom: str) -> dict[str, float]:
    ratio = statistics.median(one / other for one, other in zip(samples[top], samples[bottom], strict=True))
    return {**harness.medians(samples), f"{top} / {bottom}": round(ratio, 3)}


def steps(one_layer: bool, repeats: int) -> dict[str, float]:
    engines, samples = {}, defaultdict(list)
    for name in ("ours", "plain"):
        model = harness.llama("135M", layers=LAYERS, vocab_size=VOCABULARY)
        engines[name] = start(harness.only_layer(model, TRAINED) if one_layer else model, name == "ours")
        for _ in range(2):
            harness.train_step(engines[name], TOKENS)
    for _ in range(repeats):
        for name, engine in engines.items():
            samples[name].append(harness.timed(partial(harness.train_step, engine, TOKENS)))
    for engine in engines.values():
        engine.destroy()
    return paired(samples, "ours", "plain")


def state_bytes(ours: bool) -> tuple[Any, dict[str, float]]:
    """Every live tensor but the weights, over all ranks. The engine is returned so that it is not freed meanwhile."""
    before = live_tensor_bytes()
    model = harness.only_layer(harness.llama("135M", torch.bfloat16), TRAINED)
    engine, weights, sizes = start(model, ours), sum(param.nbytes for param in model.parameters()), {}
    with harness.fast_bf16():
        harness.train_step(engine, tokens=4)
        engine.backward(harness.loss_of(engine, tokens=4))
    sizes["after backward"] = harness.across_ranks(live_tensor_bytes() - before - weights)
    engine.step()
    sizes["after step"] = harness.across_ranks(live_tensor_bytes() - before - weights)
    return engine, sizes


def switches(ours: Any, plain: Any, repeats: int) -> dict[str, float]:
    samples = defaultdict(list)

    def initialize_again(layer: int) -> None:
        nonlocal plain
        plain.destroy()
        plain = start(harness.only_layer(plain.module, layer), ours=False)

    for layer in range(10, 10 + repeats):
        samples["ours"].append(harness.timed(partial(dsx.set_trainable, ours, [f"model.layers.{layer}"])))
        samples["initialize again"].append(harness.timed(partial(initialize_again, layer)))
        with harness.fast_bf16():  # so that the next switch has moments to free
            harness.train_step(ours, tokens=4)
            harness.train_step(plain, tokens=4)
    return paired(samples, "initialize again", "ours")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=31)
    args = harness.start("stage2", parser)
    (ours, our_bytes), (plain, plain_bytes) = state_bytes(ours=True), state_bytes(ours=False)
    results = {
        f"state_bytes {when}": {"ours": size, "plain": plain_bytes[when], "ours / plain": size / plain_bytes[when]}
        for when, size in our_bytes.items()
    }
    results["switch_ms"] = switches(ours, plain, repeats=7)
    results["step_ms one layer"] = steps(one_layer=True, repeats=args.repeats)
    results["step_ms everything"] = steps(one_layer=False, repeats=args.repeats)
    harness.report(args.output, results)


if __name__ == "__main__":
    main()
