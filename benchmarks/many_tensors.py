"""Time the start-up and a step of a model with very many tiny tensors, beside plain DeepSpeed."""

import argparse
import statistics
from collections import defaultdict
from functools import partial
from typing import Any

import torch
from torch import nn

import deepspeed_ext as dsx  # noqa: F401
from benchmarks import harness

WIDTH, LINEARS_IN_A_LAYER = 8, 50
WARM_UP = 4  # plain ZeRO-3 prefetches from its third step, and ours compares the weights around its fourth


class Many(nn.Module):
    def __init__(self, tensors: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(LINEARS_IN_A_LAYER)))
            for _ in range(tensors // (2 * LINEARS_IN_A_LAYER))
        )

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        for layer in self.layers:
            hidden = hidden + layer(hidden)
        return hidden.square().mean()


def step(engine: Any) -> None:
    engine.backward(engine(torch.ones(2, WIDTH, device=harness.device())))
    engine.step()


def measure(stage: int, tensors: int, repeats: int) -> dict[str, Any]:
    engines, start, steps = {}, {}, defaultdict(list)
    for name, block in {"plain": None, "ours": {}}.items():
        # With a reuse distance, plain ZeRO-3's second step would take time with the square of the number of tensors.
        settings = harness.config_without_reuse(block)
        settings["zero_optimization"]["stage"] = stage
        step(harness.initialize(Many(100), settings))  # the first engine of a kind also imports and compiles
        model = Many(tensors)
        start[name] = harness.timed(lambda: engines.update({name: harness.initialize(model, settings)}))  # noqa: B023
    for _ in range(WARM_UP + repeats):
        for name, engine in engines.items():
            steps[name].append(harness.timed(partial(step, engine)))
    steady = {name: times[WARM_UP:] for name, times in steps.items()}
    paired = (ours / plain for ours, plain in zip(steady["ours"], steady["plain"], strict=True))
    return {
        "start_ms": {name: round(time) for name, time in start.items()},
        "step_ms": harness.medians(steady),
        "ratios": {"start": round(start["ours"] / start["plain"], 2), "step": round(statistics.median(paired), 2)},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tensors", type=int, default=20_000)
    parser.add_argument("--stage", type=int, default=3)
    parser.add_argument("--repeats", type=int, default=3)
    args = harness.start("many_tensors", parser)
    harness.report(args.output, measure(args.stage, args.tensors, args.repeats))


if __name__ == "__main__":
    main()
