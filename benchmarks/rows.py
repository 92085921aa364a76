"""Train the last 256 rows of the 135M shape's embedding.

A selection of rows is compared with plain DeepSpeed and a hook that zeroes the gradient of the other rows.
"""

import argparse
from collections import defaultdict
from functools import partial
from typing import Any

import torch

import deepspeed_ext as dsx
from benchmarks import harness
from benchmarks.traffic import Traffic

ROWS = 256


def zero_old_rows(gradient: torch.Tensor) -> torch.Tensor:
    gradient = gradient.clone()
    gradient[:-ROWS] = 0
    return gradient


def master_and_moment_bytes(engine: Any) -> float:
    """Reads the size from the inner optimizer, in the same way for both engines, and sums it over ranks."""
    state = engine.basic_optimizer.state
    tensors = [*state, *(value for values in state.values() for value in values.values() if value.dim())]
    return harness.across_ranks(sum(tensor.nbytes for tensor in tensors))


def reduced_bytes(engine: Any) -> int:
    with Traffic() as traffic:
        harness.train_step(engine)
    return sum(traffic.reductions)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=7)
    args = harness.start("rows", parser)
    ours, plain = harness.llama("135M"), harness.llama("135M")
    dsx.set_trainable(ours, [f"model.embed_tokens.weight[-{ROWS}:]"])
    plain.requires_grad_(False).model.embed_tokens.weight.requires_grad_(True).register_hook(zero_old_rows)
    engines = {
        "rows": harness.initialize(ours, harness.config({})),
        "gradient hook": harness.initialize(plain, harness.config(None)),
    }
    samples, backward = defaultdict(list), defaultdict(list)
    floor = harness.bare_update(dsx.summary(ours).trainable_elements)
    for _ in range(args.repeats + 1):
        samples["floor"].append(harness.timed(floor))
        for name, engine in engines.items():
            backward[name].append(harness.timed(partial(engine.backward, harness.loss_of(engine))))
            samples[name].append(harness.timed(engine.step))
    times = harness.medians({name: values[1:] for name, values in samples.items()})
    sizes = {name: master_and_moment_bytes(engine) for name, engine in engines.items()}
    results = {
        "master_and_moment_bytes": sizes,
        "share_of_the_hook_method": round(sizes["rows"] / sizes["gradient hook"], 5),
        "reduced_bytes": {name: reduced_bytes(engine) for name, engine in engines.items()},
        "backward_ms": harness.medians({name: values[1:] for name, values in backward.items()}),
        "step_ms": times,
        "times_faster": round(times["gradient hook"] / times["rows"], 1),
    }
    harness.report(args.output, results)


if __name__ == "__main__":
    main()
