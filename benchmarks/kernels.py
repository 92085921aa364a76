"""Speed of mask, gather and scatter, as ratios to torch's own operations in the same run.

    python benchmarks/kernels.py [--device cuda] [--output kernels.json] [--check]

Each kernel is compared with two operations. The *ceiling* is ``zero_`` or a converting ``copy_`` of as many
contiguous elements as the kernel must write. Columns share cache lines with their neighbours, so their ceiling streams
through as many contiguous lines as they touch. The *rival* is the torch operation that one would use without the
kernel. The targets are 70% of the ceiling's bandwidth, and less time than the rival.
"""

import argparse
import json
import platform
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import torch
from rich.console import Console
from rich.table import Table

from deepspeed_ext import ops
from deepspeed_ext.ops import Period, RunTable, StridedTable, library

CEILING_TARGET = 0.7
LINE_BYTES = 64
DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}

Call = Callable[[], object]
Case = tuple[str, str, int, str, list[Call]]
"""The kernel, its dtypes, its bytes, its rival's name, and the calls of the kernel, the ceiling and the rival."""


@dataclass(frozen=True)
class Layout:
    """A matrix shape and the rows that are selected in it."""

    name: str
    shape: tuple[int, int]
    rows: np.ndarray
    offset: int = 0  # where the buffer starts in its allocation


@dataclass(frozen=True)
class Result:
    """The measurements of one kernel on one layout."""

    layout: str
    runs: int
    kernel: str
    dtypes: str
    milliseconds: float
    gigabytes_per_second: float
    of_ceiling: float
    rival: str
    speedup: float

    @property
    def meets_targets(self) -> bool:
        return self.of_ceiling >= CEILING_TARGET and self.speedup > 1


def layouts(elements: int) -> Iterator[Layout]:
    random = np.random.default_rng(0)
    # The width of SmolLM2-135M's embedding; wider rows favour the kernels.
    height = elements // 576
    yield Layout("one long run", (height, 576), np.arange(height // 4, 3 * height // 4))
    scattered = np.sort(random.choice(height, height // 4, replace=False))
    yield Layout("scattered rows", (height, 576), scattered)
    yield Layout("unaligned rows", (height, 576), scattered, offset=3)
    height = elements // 64
    yield Layout("short rows", (height, 64), np.sort(random.choice(height, height // 8, replace=False)))


def time_in_turns(calls: list[Call], evict: Call, device: torch.device, repeats: int) -> list[float]:
    """Median seconds of each call. They take turns, so that a noisy neighbour slows all alike."""
    samples: list[list[float]] = [[] for _ in calls]
    for _ in range(repeats + 1):
        for call, seconds in zip(calls, samples, strict=True):
            evict()
            seconds.append(time_once(call, device))
    return [statistics.median(seconds[1:]) for seconds in samples]


def time_once(call: Call, device: torch.device) -> float:
    if device.type == "cuda":
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        call()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3
    begin = time.perf_counter()
    call()
    return time.perf_counter() - begin


def measure(layout: Layout, dtype: str, packed_dtype: str, device: torch.device, repeats: int) -> Iterator[Result]:
    height, width = layout.shape
    table = RunTable(np.stack([layout.rows * width, np.full_like(layout.rows, width)], axis=1))
    buffer = torch.ones(layout.offset + height * width, dtype=DTYPES[dtype], device=device)[layout.offset :]
    packed = torch.ones(table.numel, dtype=DTYPES[packed_dtype], device=device)
    matrix, packed_matrix = buffer.view(height, width), packed.view(-1, width)
    rows = torch.from_numpy(layout.rows).to(device)
    frozen = torch.ones(height, 1, dtype=torch.bool, device=device).index_fill_(0, rows, False)
    kept, masked = buffer[: table.numel], buffer[table.numel :]

    # The public functions would serve one run by a slice, which is the ceiling itself; measure the kernel.
    ours = ops if len(table) > 1 else library
    runs = table if len(table) > 1 else table.totals(device)

    # The rivals cannot convert, so they get their intermediate tensor for free.
    staged = packed_matrix if dtype == packed_dtype else packed_matrix.to(buffer.dtype)

    def index_select() -> None:
        packed_matrix.copy_(torch.index_select(matrix, 0, rows, out=staged))

    def index_copy() -> None:
        matrix.index_copy_(0, rows, staged.copy_(packed_matrix))

    moved = kept.nbytes + packed.nbytes
    cases: list[Case] = [
        ("mask", dtype, masked.nbytes, "masked_fill_",
         [lambda: ours.mask(buffer, runs), masked.zero_, lambda: matrix.masked_fill_(frozen, 0)]),
        ("gather", f"{dtype} to {packed_dtype}", moved, "index_select",
         [lambda: ours.gather(buffer, runs, packed), lambda: packed.copy_(kept), index_select]),
        ("scatter", f"{packed_dtype} to {dtype}", moved, "index_copy_",
         [lambda: ours.scatter(packed, runs, buffer), lambda: kept.copy_(packed), index_copy]),
    ]  # fmt: skip
    return time_cases(cases, layout.name, len(table), device, repeats)


def time_cases(cases: list[Case], layout: str, runs: int, device: torch.device, repeats: int) -> Iterator[Result]:
    # Reading this empties the caches, as a forward and backward pass does between two steps.
    ballast = torch.ones(2**25, dtype=torch.float32, device=device)
    for kernel, dtypes, nbytes, rival, calls in cases:
        seconds, ceiling, other = time_in_turns(calls, ballast.sum, device, repeats)
        speed = nbytes / seconds / 1e9
        yield Result(layout, runs, kernel, dtypes, seconds * 1e3, speed, ceiling / seconds, rival, other / seconds)


def measure_columns(
    elements: int, width: int, share: float, dtype: str, packed_dtype: str, device: torch.device, repeats: int
) -> Iterator[Result]:
    height, chosen = elements // width, np.sort(np.random.default_rng(0).choice(width, int(share * width), False))
    table = StridedTable(Period(chosen, width), 0, 0, height * len(chosen))
    matrix = torch.ones(height, width, dtype=DTYPES[dtype], device=device)
    packed = torch.ones(table.numel, dtype=DTYPES[packed_dtype], device=device)
    buffer, columns = matrix.view(-1), torch.from_numpy(chosen).to(device)
    frozen = torch.ones(width, dtype=torch.bool, device=device).index_fill_(0, columns, False)
    staged = packed.view(height, -1) if dtype == packed_dtype else packed.view(height, -1).to(matrix.dtype)
    lines = height * len(np.unique(chosen * matrix.itemsize // LINE_BYTES))
    # As integers, which torch reads and negates at the speed of memory in every dtype.
    touched, words = buffer.view(torch.int32)[: lines * LINE_BYTES // 4], packed.view(torch.uint8)

    def index_select() -> None:
        packed.copy_(torch.index_select(matrix, 1, columns, out=staged).view(-1))

    moved = touched.nbytes + packed.nbytes
    cases: list[Case] = [
        ("mask", dtype, buffer.nbytes, "masked_fill_",
         [lambda: ops.mask(buffer, table), buffer.view(torch.int32).neg_, lambda: matrix.masked_fill_(frozen, 0)]),
        ("gather", f"{dtype} to {packed_dtype}", moved, "index_select",
         [lambda: ops.gather(buffer, table, packed), lambda: (touched.max(), words.zero_()), index_select]),
        ("scatter", f"{packed_dtype} to {dtype}", moved, "index_copy_",
         [lambda: ops.scatter(packed, table, buffer), lambda: (touched.neg_(), words.max()),
          lambda: matrix.index_copy_(1, columns, staged.copy_(packed.view(height, -1)))]),
    ]  # fmt: skip
    return time_cases(cases, f"{share:.0%} of {width} columns", len(chosen), device, repeats)


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    capability = torch.backends.cpu.get_cpu_capability()
    return f"{platform.machine()}, {capability}, {torch.get_num_threads()} threads"


def show(results: list[Result], title: str) -> None:
    table = Table("layout", "runs", "kernel", "dtypes", "ms", "GB/s", "of ceiling", "vs rival", "targets", title=title)
    for result in results:
        table.add_row(
            result.layout,
            str(result.runs),
            result.kernel,
            result.dtypes,
            f"{result.milliseconds:.2f}",
            f"{result.gigabytes_per_second:.1f}",
            f"{result.of_ceiling:.0%}",
            f"{result.speedup:.2f}x",
            "met" if result.meets_targets else "[red]missed",
        )
    Console(width=120).print(table)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--elements", type=int, default=2**26, help="size of the buffer")
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=list(DTYPES), help="dtypes of the buffer")
    parser.add_argument("--packed-dtype", choices=DTYPES, default="fp32")
    parser.add_argument("--repeats", type=int, default=15)
    parser.add_argument("--output", type=Path, default=Path("output/benchmarks/kernels.json"))
    parser.add_argument("--check", action="store_true", help="exit with 1 if a target is missed")
    args = parser.parse_args()

    if args.device.type == "cuda" and args.device.index is not None:
        torch.cuda.set_device(args.device)
    backend = ops.prepare(args.device)
    if not backend.compiled:
        parser.exit(1, f"The compiled kernels are not in use: {backend.reason}\n")

    results = [
        result
        for layout in layouts(args.elements)
        for dtype in args.dtypes
        for result in measure(layout, dtype, args.packed_dtype, args.device, args.repeats)
    ]
    results += [
        result
        for width, share in ((576, 0.1), (4096, 0.1), (4096, 0.02))
        for dtype in args.dtypes
        for result in measure_columns(args.elements, width, share, dtype, args.packed_dtype, args.device, args.repeats)
    ]
    show(results, hardware(args.device))
    report = {
        "hardware": hardware(args.device),
        "torch": torch.__version__,
        "elements": args.elements,
        "repeats": args.repeats,
        "results": [{**asdict(result), "meets_targets": result.meets_targets} for result in results],
    }
    args.output.parent.mkdir(parents=True, exist_ok=True)
    args.output.write_text(json.dumps(report, indent=2) + "\n")
    return int(args.check and not all(result.meets_targets for result in results))


if __name__ == "__main__":
    sys.exit(main())
