"""What columns, LoRA, the block schedules and full fine-tuning learn and forget, at equal tokens and optimizer state.

Each run takes one process and leaves a file, so the same command goes on after an interruption. After a change
to the code, delete the folder of those files, which is beside the output.
"""

import argparse
import dataclasses
import json
import math
import multiprocessing
import os
import statistics
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks import harness
from benchmarks.learning_methods import VARIATIONS
from benchmarks.learning_run import JOBS, Run, train

Result = dict[str, Any]

SEEDS = (0, 1, 2)
RATES = [1e-4 * 2**power for power in range(-3, 9)]
# Each job's methods, with the rate at which the search begins.
FIRST_GUESS = {
    "smollm": {"columns": 3.2e-3, "LoRA": 1.6e-3, "columns, no QK": 3.2e-3, "LoRA, no QK": 1.6e-3, "full": 2e-4},
    "pythia": {"columns": 8e-4, "LoRA": 8e-4, "columns, no QK": 1.6e-3, "LoRA, no QK": 8e-4},
    "blocks": {"importance": 1.6e-3, "LISA": 1.6e-3, "BAdam": 8e-4, "LoRA": 1.6e-3, "full": 2e-4},
}
METHODS = sorted({method for guesses in FIRST_GUESS.values() for method in guesses})


class Study:
    """Hands one job's runs to the worker processes, unless an earlier command has left their results."""

    def __init__(self, job: str, folder: Path, workers: Executor) -> None:
        self._job, self._folder, self._workers = job, folder, workers

    def result(self, method: str, rate: float, seed: int = SEEDS[0], steps: int | None = None) -> Result:
        run = Run(self._job, method, rate, seed, JOBS[self._job].steps if steps is None else steps)
        path = self._folder / ("_".join(map(str, dataclasses.astuple(run))) + ".json")
        if not path.exists():
            self._workers.submit(_train, run, path).result()
        return json.loads(path.read_text())

    def search(self, method: str) -> dict[float, float]:
        """The tuning loss by rate. It walks along ``RATES`` until both neighbours of the best are worse."""
        losses: dict[float, float] = {}
        best = FIRST_GUESS[self._job][method]
        while rates := [rate for rate in (best, best * 2, best / 2) if rate in RATES and rate not in losses]:
            loss = self.result(method, rates[0])["tuning_loss"]
            losses[rates[0]] = loss if math.isfinite(loss) else math.inf
            best = min(losses, key=losses.__getitem__)
        if best in (RATES[0], RATES[-1]):
            raise ValueError(f"the best rate for {method}, {best:g}, is at the end of those that are tried")
        return dict(sorted(losses.items()))

    def mean_tuning_loss(self, method: str, rate: float) -> float:
        return statistics.mean(self.result(method, rate, seed)["tuning_loss"] for seed in SEEDS)

    def tuned(self, method: str) -> Result:
        search = self.search(method)
        rate = min(search, key=search.__getitem__)
        # The first seed may have been lucky at a rate that is too high for the others.
        if self.mean_tuning_loss(method, rate) > search[rate / 2]:
            rate = min(rate, rate / 2, key=partial(self.mean_tuning_loss, method))
        results = [self.result(method, rate, seed) for seed in SEEDS]
        losses = [result["held_out_loss"] for result in results]
        return {
            "rate": rate,
            "search": search,
            "state_mb": round(max(result["state_bytes"] for result in results) / 1e6, 1),
            "held_out_loss": round(statistics.mean(losses), 4),
            "deviation": round(statistics.stdev(losses), 4),
            "by_seed": losses,
            "english_loss": round(statistics.mean(result["english_loss"] for result in results), 4),
            "seconds": statistics.median(result["seconds"] for result in results),
        }

    def change_by(self, variation: str) -> float:
        """What a variation adds to the first seed's tuning loss, at the best rate of its method for that seed."""
        rate, loss = min(self.search(variation.partition(",")[0]).items(), key=lambda item: item[1])
        return round(self.result(variation, rate)["tuning_loss"] - loss, 4)

    def summary(self, names: list[str]) -> Result:
        with ThreadPoolExecutor(len(names)) as searches:
            methods = dict(zip(names, searches.map(self.tuned, names), strict=True))
            tried = [name for name in VARIATIONS if self._job == "smollm" and name.partition(",")[0] in methods]
            variations = dict(zip(tried, searches.map(self.change_by, tried), strict=True))
        start = self.result("full", 0.0, steps=0)
        for result in methods.values():
            result["forgotten"] = round(result["english_loss"] - start["english_loss"], 3)
            if full := methods.get("full"):
                falls = [start["held_out_loss"] - own["held_out_loss"] for own in (result, full)]
                result["gain"] = round(falls[0] / falls[1], 3)
                result["share_of_state"] = round(result["state_mb"] / full["state_mb"], 3)
        losses = {"start": start["held_out_loss"], "english_start": start["english_loss"]}
        return {**dataclasses.asdict(JOBS[self._job]), **losses, "methods": methods, "variations": variations}


def _train(run: Run, path: Path) -> None:
    result = train(run)
    harness.write(unfinished := path.with_suffix(".part"), result, quiet=True)
    unfinished.replace(path)
    print(path.stem, {key: value for key, value in result.items() if key != "losses"}, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", default=["smollm", "pythia"], choices=JOBS)
    parser.add_argument("--methods", nargs="+", default=METHODS, choices=METHODS)
    parser.add_argument("--workers", type=int, default=torch.cuda.device_count() or os.cpu_count())
    parser.add_argument("--output", type=Path, default=Path("output/benchmarks/learning.json"))
    args = parser.parse_args()
    context = multiprocessing.get_context("spawn")
    devices = context.Queue()
    for index in range(args.workers):
        devices.put(index)
    results = {}
    with ProcessPoolExecutor(args.workers, context, initializer=harness.join_alone, initargs=(devices,)) as workers:
        for job in args.jobs:
            if names := [name for name in FIRST_GUESS[job] if name in args.methods]:
                results[job] = Study(job, args.output.with_suffix(""), workers).summary(names)
    harness.write(args.output, results, quiet=True)
    for job, result in results.items():
        print(f"{job}: the loss starts at {result['start']}, and the variations change it by {result['variations']}")
        for name, method in result["methods"].items():
            print(name, method)


if __name__ == "__main__":
    main()
