"""Compare a job of 300 tensors, 10 cohorts and 10,000 runs with one of ten times each. No cost should grow faster.

The tensors are tiny, so that the time is that of the bookkeeping.
"""

import argparse
import tempfile
import tracemalloc
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

import deepspeed_ext as dsx
from benchmarks import harness

WIDTH, TENSORS_IN_A_BLOCK = 16, 30


class Block(nn.Module):
    """A residual layer with many tiny parameters."""

    def __init__(self) -> None:
        super().__init__()
        for index in range(TENSORS_IN_A_BLOCK):
            self.register_parameter(f"weight{index}", nn.Parameter(torch.randn(WIDTH, WIDTH) / 100))

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return hidden + torch.tanh(hidden @ sum(self.parameters()))


class Job:
    """Owns an engine in which every block is a cohort, and every second row of the embedding is a run."""

    def __init__(self, size: int) -> None:
        self.blocks, self.rows = 10 * size, torch.arange(0, 20_000 * size, 2)
        model = nn.Sequential(nn.Embedding(2 * len(self.rows), WIDTH), *(Block() for _ in range(self.blocks)))
        dsx.set_trainable(model, self._selection(0))
        config = harness.config({"on_freeze": "keep"})
        config["zero_optimization"]["stage3_param_persistence_threshold"] = 0
        self.engine = harness.initialize(model, config)
        for count in range(self.blocks):
            self.select(count + 1)
        self.backward()
        self.engine.step()

    def select(self, blocks: int, first_row: int = 0) -> None:
        dsx.set_trainable(self.engine, self._selection(blocks, first_row))

    def backward(self) -> None:
        self.engine.backward(self.engine(self.rows[::1000].to(harness.device())).square().mean())

    def _selection(self, blocks: int, first_row: int = 0) -> dict[str, Any]:
        return {"0.weight": self.rows[first_row:], **{str(index + 1): slice(None) for index in range(blocks)}}


def measure(job: Job, folder: Path, repeat: int) -> dict[str, float]:
    actions = {
        "switch of a block, ms": partial(job.select, job.blocks - 1, 100 * repeat),
        "switch of rows, ms": partial(job.select, job.blocks, 100 * (repeat + 1)),
        "forward and backward, ms": job.backward,
        "step(), ms": job.engine.step,
        "save, ms": partial(job.engine.save_checkpoint, folder),
        "load, ms": partial(job.engine.load_checkpoint, folder),
    }
    return {name: harness.timed(action) for name, action in actions.items()}


def memory(job: Job, folder: Path, repeat: int) -> dict[str, float]:
    tracemalloc.start()
    measure(job, folder, repeat)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    newest = folder / (folder / "latest").read_text()
    return {
        "peak of Python and NumPy in those calls, MB": harness.across_ranks(peak / 1e6, dist.ReduceOp.MAX),
        "optimizer state, MB": harness.across_ranks(dsx.summary(job.engine).state_bytes / 1e6),
        "checkpoint, MB": sum(path.stat().st_size for path in newest.rglob("*") if path.is_file()) / 1e6,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    args = harness.start("scale", parser, ranks=min(torch.cuda.device_count(), 4) or 4)
    with tempfile.TemporaryDirectory() as own:
        folders = [own]
        dist.broadcast_object_list(folders)
        jobs = {"usual": Job(1), "ten times": Job(10)}
        samples: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        for repeat, read in enumerate([measure] * args.repeats + [memory]):
            for name, job in jobs.items():
                for cost, value in read(job, Path(folders[0], name), repeat).items():
                    samples[cost][name].append(value)
        dist.barrier()
    results = {cost: harness.medians(values) for cost, values in samples.items()}
    for values in results.values():
        values["ratio"] = round(values["ten times"] / values["usual"], 1)
    harness.report(args.output, results)


if __name__ == "__main__":
    main()
