"""Measure time, new bytes and extra memory to save and load a bf16 model with one layer trainable.

The baseline is plain DeepSpeed. Each save goes to a new folder, as under Trainer. Our saves are durable when they
return, while DeepSpeed's are in the page cache. The floor writes the new bytes of a repeat save to one file per rank,
and waits for the disk.
"""

import argparse
import ctypes
import os
import re
import shutil
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator
from transformers import AutoModelForCausalLM

import deepspeed_ext as dsx
from benchmarks import harness

TOKENS = 4  # bf16 products are slow on most CPUs, and the steps are here to change the state


def build(name: str, block: dict[str, Any] | None, layers: int | None = None) -> Any:
    if name in harness.SHAPES:
        model = harness.llama(name, torch.bfloat16, layers)
    else:
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    return harness.initialize(harness.only_layer(model, 1), harness.config(block, bf16=True))


def megabytes(folder: Path, new_only: bool = False) -> float:
    sizes = [path.stat() for path in folder.rglob("*") if path.is_file()]
    return sum(status.st_size for status in sizes if not new_only or status.st_nlink == 1) / 1e6


def resident(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0]) * 1024


def extra_megabytes(action: Callable[[], object]) -> float:
    """Returns the peak of host and device memory above the earlier level, on the rank where that is highest."""
    ctypes.CDLL(None).malloc_trim(0)  # otherwise the action could hide in memory that was freed earlier
    Path("/proc/self/clear_refs").write_text("5")
    on_device = harness.device().type != "cpu"
    if on_device:
        get_accelerator().reset_peak_memory_stats()
    before = resident("VmRSS") + (get_accelerator().memory_allocated() if on_device else 0)
    action()
    peak = resident("VmHWM") + (get_accelerator().max_memory_allocated() if on_device else 0)
    return round(harness.across_ranks((peak - before) / 1e6, dist.ReduceOp.MAX), 1)


def write_durably(path: Path, content: bytes) -> None:
    with open(path, "wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def remove(folder: Path) -> None:
    dist.barrier()
    if dist.get_rank() == 0:
        shutil.rmtree(folder, ignore_errors=True)
    dist.barrier()


def measure(name: str, root: Path, repeats: int) -> dict[str, Any]:
    engines = {"ours": build(name, {}), "plain": build(name, None)}
    save, load, new = defaultdict(list), defaultdict(list), defaultdict(list)
    newest: dict[str, Path] = {}

    def timed_save(way: str, case: str) -> None:
        folder = root / f"{case}-{len(save[case])}"
        harness.train_step(engines[way], TOKENS)
        os.sync()  # so that no save waits for the one before
        save[case].append(harness.timed(partial(engines[way].save_checkpoint, folder)))
        new[case].append(megabytes(folder, new_only=True))
        if way in newest:
            remove(newest[way])
        newest[way] = folder

    timed_save("ours", "ours, first")
    for repeat in range(repeats):
        for way, engine in engines.items():
            timed_save(way, way)
            load[way].append(harness.timed(partial(engine.load_checkpoint, newest[way])))
        share = os.urandom(int(1e6 * new["ours"][-1]) // dist.get_world_size())
        os.sync()
        save["floor"].append(harness.timed(partial(write_durably, root / f"floor-{repeat}-{dist.get_rank()}", share)))
        harness.train_step(engines["ours"], TOKENS)
        dsx.set_trainable(engines["ours"], [f"model.layers.{2 + repeat}"])
        timed_save("ours", "ours, after a switch")

    # Leave nothing to link to, so that all of the model is written.
    remove(root)
    memory = {way: extra_megabytes(partial(engine.save_checkpoint, root / way)) for way, engine in engines.items()}
    size = {way: round(megabytes(root / way), 1) for way in engines}
    remove(root)
    for engine in engines.values():
        engine.destroy()
    saves, loads = harness.medians(save), harness.medians(load)
    return {
        "checkpoint_mb": size,
        "most_new_mb": {case: round(max(values), 1) for case, values in new.items()},
        "save_ms": saves,
        "save_times_faster": round(saves["plain"] / saves["ours"], 2),
        "load_ms": loads,
        "load_times_plain": round(loads["ours"] / loads["plain"], 2),
        "extra_memory_mb": memory,
    }


def measure_depth(name: str, root: Path, repeats: int) -> dict[str, Any]:
    """A repeat save with ten times the frozen layers. Beside it, the time just to read the weights once."""
    layers = harness.SHAPES[name]["num_hidden_layers"]
    engines = {"shallow": build(name, {}), "deep": build(name, {}, 1 + 10 * (layers - 1))}  # type: ignore[operator]
    save, read = defaultdict(list), defaultdict(list)
    for repeat in range(repeats + 1):
        for depth, engine in engines.items():
            harness.train_step(engine, TOKENS)
            os.sync()
            save[depth].append(harness.timed(partial(engine.save_checkpoint, root / f"{depth}-{repeat}")))
            read[depth].append(harness.timed(partial(read_weights, engine)))
    remove(root)
    for engine in engines.values():
        engine.destroy()
    saves = harness.medians({depth: times[1:] for depth, times in save.items()})
    return {
        "save_ms": saves,
        "times_slower": round(saves["deep"] / saves["shallow"], 2),
        "read_ms": harness.medians(read),
    }


def read_weights(engine: Any) -> None:
    for param in engine.module.parameters():
        param.ds_tensor.view(torch.int32).max()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=["135M"], help="135M, 1.1B or pretrained Llama models")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--scratch", type=Path, default=Path("output"), help="a folder on the disk to measure")
    args = harness.start("checkpoint", parser)
    root = args.scratch / "checkpoint-benchmark"
    remove(root)
    results = {name: measure(name, root, args.repeats) for name in args.models}
    for name in results.keys() & {"135M"}:
        results[name]["ten_times_the_frozen_layers"] = measure_depth(name, root, args.repeats)
    harness.report(args.output, results)


if __name__ == "__main__":
    main()
