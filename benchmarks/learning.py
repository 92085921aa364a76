"""Held-out loss of full fine-tuning, LoRA, BAdam, LISA and importance, at equal tokens and equal optimizer state.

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
from pathlib import Path
from typing import Any

import torch

from benchmarks import harness
from benchmarks.learning_run import Run, train

Result = dict[str, Any]

SEEDS = (0, 1, 2)
RATES = [1e-4 * 2**power for power in range(-3, 9)]
FIRST_GUESS = {"full": 4e-4, "LoRA": 1.6e-3, "BAdam": 1.6e-3, "LISA": 1.6e-3, "importance": 1.6e-3}
SCHEDULES = ("BAdam", "LISA", "importance")
WARM = " with warm-up"
METHODS = [*FIRST_GUESS, *(method + WARM for method in SCHEDULES)]
# Each changes one thing in a method with warm-up, and borrows that method's rate.
VARIATIONS: dict[str, tuple[str, dict[str, Any]]] = {
    "importance, even odds": ("importance", {"method": "importance, even odds"}),
    "importance, temperature 0.25": ("importance", {"method": "importance, temperature 0.25"}),
    "importance, norms always": ("importance", {"method": "importance, norms always"}),
    "importance, rows always": ("importance", {"method": "importance, rows always"}),
    "importance, every 5": ("importance", {"every": 5, "warmup": 3}),
    "importance, every 25": ("importance", {"every": 25}),
    "LISA, embeddings always": ("LISA", {"method": "LISA, embeddings always"}),
}


class Study:
    """Hands runs to the worker processes, unless an earlier command has left their results."""

    def __init__(self, args: argparse.Namespace, workers: Executor) -> None:
        self._args, self._workers = args, workers

    def run_of(self, name: str, rate: float = 0.0) -> Run:
        args, method = self._args, name.removesuffix(WARM)
        warmup = args.warmup if name != method else 0
        return Run(args.model, args.language, args.steps, args.batch, args.every, method, warmup, rate, SEEDS[0])

    def results(self, runs: list[Run]) -> list[Result]:
        folder = self._args.output.with_suffix("")
        paths = [folder / ("_".join(map(str, dataclasses.astuple(run))).replace("/", "-") + ".json") for run in runs]
        waiting = [self._workers.submit(_train, *job) for job in zip(runs, paths, strict=True) if not job[1].exists()]
        for future in waiting:
            future.result()
        return [json.loads(path.read_text()) for path in paths]

    def search(self, name: str) -> dict[float, float]:
        """The tuning loss by rate. It walks along ``RATES`` until both neighbours of the best are worse."""
        losses: dict[float, float] = {}
        best = FIRST_GUESS[name.removesuffix(WARM)]
        while rates := [rate for rate in (best, best * 2, best / 2) if rate in RATES and rate not in losses]:
            loss = self.results([self.run_of(name, rates[0])])[0]["tuning_loss"]
            losses[rates[0]] = loss if math.isfinite(loss) else math.inf
            best = min(losses, key=losses.__getitem__)
        if best in (RATES[0], RATES[-1]):
            raise ValueError(f"the best rate for {name}, {best:g}, is at the end of those that are tried")
        return dict(sorted(losses.items()))

    def tuned(self, name: str) -> Result:
        losses = self.search(name)
        return self.over_seeds(self.run_of(name, min(losses, key=losses.__getitem__))) | {"search": losses}

    def over_seeds(self, run: Run) -> Result:
        results = self.results([dataclasses.replace(run, seed=seed) for seed in SEEDS])
        losses = [result["held_out_loss"] for result in results]
        by_step = zip(*(result["losses"] for result in results), strict=True)
        return {
            "rate": run.rate,
            "state_mb": round(max(result["state_bytes"] for result in results) / 1e6, 1),
            "held_out_loss": round(statistics.mean(losses), 4),
            "deviation": round(statistics.stdev(losses), 4),
            "by_seed": losses,
            "tuning_loss": round(statistics.mean(result["tuning_loss"] for result in results), 4),
            "seconds": statistics.median(result["seconds"] for result in results),
            "training_loss": [round(statistics.mean(step), 4) for step in by_step],
        }


def _train(run: Run, path: Path) -> None:
    result = train(run)
    harness.write(unfinished := path.with_suffix(".part"), result, quiet=True)
    unfinished.replace(path)
    print(path.stem, {key: value for key, value in result.items() if key != "losses"}, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="one that is laid out like Llama")
    parser.add_argument("--language", default="hu")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--batch", type=int, default=2, help="sequences in a step")
    parser.add_argument("--every", type=int, default=10, help="steps between two switches")
    parser.add_argument("--warmup", type=int, default=5, help="thaw_warmup_steps, for the methods that have it")
    parser.add_argument("--methods", nargs="+", default=METHODS, choices=METHODS)
    parser.add_argument("--workers", type=int, default=torch.cuda.device_count() or os.cpu_count())
    parser.add_argument("--output", type=Path, default=Path("output/benchmarks/learning.json"))
    args = parser.parse_args()
    context = multiprocessing.get_context("spawn")
    devices = context.Queue()
    for index in range(args.workers):
        devices.put(index)
    workers = ProcessPoolExecutor(args.workers, context, initializer=harness.join_alone, initargs=(devices,))
    with workers, ThreadPoolExecutor(len(args.methods)) as searches:
        study = Study(args, workers)
        methods = dict(zip(args.methods, searches.map(study.tuned, args.methods), strict=True))
        runs = {
            name: dataclasses.replace(study.run_of(base + WARM, methods[base + WARM]["rate"]), **changes)
            for name, (base, changes) in VARIATIONS.items()
            if base + WARM in methods
        }
        variations = dict(zip(runs, searches.map(study.over_seeds, runs.values()), strict=True))
        (start,) = study.results([dataclasses.replace(study.run_of("full"), steps=0)])
    if "full" in methods:
        distance = start["held_out_loss"] - methods["full"]["held_out_loss"]
        for result in (methods | variations).values():
            result["distance_closed"] = round((start["held_out_loss"] - result["held_out_loss"]) / distance, 3)
            result["share_of_state"] = round(result["state_mb"] / methods["full"]["state_mb"], 3)
    settings = {key: getattr(args, key) for key in ("model", "language", "steps", "batch", "every", "warmup")}
    results = {"settings": settings, "start": start["held_out_loss"], "methods": methods, "variations": variations}
    harness.write(args.output, results, quiet=True)
    print(f"The loss starts at {start['held_out_loss']}. The results are in {args.output}.")
    for name, result in (methods | variations).items():
        print(name, {key: value for key, value in result.items() if key != "training_loss"})


if __name__ == "__main__":
    main()
