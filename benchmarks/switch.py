"""Time a switch from one bf16 Llama layer to another, against initializing again, the badam package and the floor."""

import argparse
import contextlib
import importlib.util
import io
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import torch
from transformers.integrations import HfDeepSpeedConfig

import deepspeed_ext as dsx
from benchmarks import harness

TOKENS = 4  # the steps are here for their fetches
STEPS_AFTER = 2  # in plain DeepSpeed the first records a new prefetch trace, and the second runs with it


class Ours:
    """Owns an engine that switches with ``set_trainable``."""

    def __init__(self, shape: str, **block: str) -> None:
        self.engine = harness.initialize(harness.only_layer(harness.llama(shape, torch.bfloat16), 0), _config(block))

    def switch(self, layer: int) -> None:
        dsx.set_trainable(self.engine, [f"model.layers.{layer}"])


class Reinitialize:
    """Owns a plain DeepSpeed engine, which it destroys and initializes again to switch."""

    def __init__(self, shape: str) -> None:
        self.engine = harness.initialize(harness.only_layer(harness.llama(shape, torch.bfloat16), 0), _config(None))

    def switch(self, layer: int) -> None:
        self.engine.destroy()
        self.engine = harness.initialize(harness.only_layer(self.engine.module, layer), _config(None))


class BAdam:
    """Owns a plain DeepSpeed engine that switches with the badam package's ``BlockOptimizer``."""

    def __init__(self, shape: str) -> None:
        self.engine, self.optimizer = badam_engine(harness.llama(shape, torch.bfloat16), _config(None), every=10**9)

    def switch(self, layer: int) -> None:
        self.optimizer.current_block_idx = layer
        self.optimizer.switch_trainable_params(verbose=0)


def badam_engine(model: Any, config: dict[str, Any], every: int) -> tuple[Any, Any]:
    _seen_by_badam = HfDeepSpeedConfig(config)  # it asks transformers whether ZeRO-3 is on, also when imported
    from badam import BlockOptimizer

    blocks = [[f"model.layers.{index}."] for index in range(len(model.model.layers))]
    with contextlib.redirect_stdout(io.StringIO()):
        optimizer = BlockOptimizer(
            harness.adamw(model), list(model.named_parameters()), blocks, every, switch_mode="ascending", verbose=0
        )
    engine = harness.initialize(model, config, optimizer)
    optimizer.ds_optimizer = engine.optimizer
    return engine, optimizer


def _config(block: dict[str, Any] | None) -> dict[str, Any]:
    return harness.config(block, bf16=True)


def floor(shards: list[torch.Tensor], kept: list[torch.Tensor], leaving: torch.Tensor | None = None) -> None:
    """Allocate and fill a master and a gradient for the shards. ``kept`` delays freeing them past the timing.

    The masters that are ``leaving`` are first converted into the shards, which is the least that rounding can do.
    """
    sizes = [shard.numel() for shard in shards]
    for part, shard in zip(leaving.split(sizes), shards, strict=True) if leaving is not None else ():
        shard.copy_(part)
    master = torch.empty(sum(sizes), device=harness.device())
    for part, shard in zip(master.split(sizes), shards, strict=True):
        part.copy_(shard)
    kept += [master, torch.zeros(sum(sizes), dtype=torch.bfloat16, device=harness.device())]


def _floor_of(layer: torch.nn.Module, with_pass: bool) -> Callable[[], float]:
    shards = [cast(Any, param).ds_tensor.clone() for param in layer.parameters()]
    leaving = torch.cat(shards).float() if with_pass else None
    return partial(harness.timed, partial(floor, shards, [], leaving))


FLOORS = {"ours": "floor with one pass", "ours, nearest": "floor"}


def measure(shape: str, repeats: int, with_steps: bool) -> dict[str, Any]:
    ways: dict[str, Any] = {"ours": Ours(shape), "ours, nearest": Ours(shape, drop_rounding="nearest")}
    ways["initialize again"] = Reinitialize(shape)
    if importlib.util.find_spec("badam"):
        ways["badam"] = BAdam(shape)
    switch, through, steady = defaultdict(list), defaultdict(list), defaultdict(list)

    def step(way: Any) -> None:
        with harness.fast_bf16():
            harness.train_step(way.engine, TOKENS)

    def steps(way: Any) -> float:
        return sum(harness.timed(partial(step, way)) for _ in range(STEPS_AFTER))

    for way in ways.values():
        step(way)
    for layer in range(1, repeats + 1):
        for name, way in ways.items():
            switch[name].append(harness.timed(partial(way.switch, layer)))
            # The floor follows a step as a switch does, and so finds none of its input in the caches.
            time_floor = _floor_of(way.engine.module.model.layers[layer], name == "ours") if name in FLOORS else None
            if with_steps:
                through[name].append(switch[name][-1] + steps(way))
                steady[name].append(steps(way))
            else:
                step(way)  # so that the next switch has moments to free
            if time_floor:
                switch[FLOORS[name]].append(time_floor())
    for way in ways.values():
        way.engine.destroy()
    times = harness.medians(switch)
    return {
        "switch_ms": times,
        "times_faster_than_initialize": round(times["initialize again"] / times["ours"], 1),
        "times_the_floor": {ours: round(times[ours] / times[name], 2) for ours, name in FLOORS.items()},
        f"switch_and_{STEPS_AFTER}_steps_ms": harness.medians(through),
        f"{STEPS_AFTER}_later_steps_ms": harness.medians(steady),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=harness.SHAPES, default=list(harness.SHAPES))
    parser.add_argument("--repeats", type=int, default=5)
    args = harness.start("switch", parser)
    harness.report(args.output, {shape: measure(shape, args.repeats, shape == "135M") for shape in args.shapes})


if __name__ == "__main__":
    main()
