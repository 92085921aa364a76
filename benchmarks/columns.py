"""The ``columns`` schedule beside PEFT's LoRA and PaCA at equal state: time, activations, memory and traffic.

Each peer runs on plain DeepSpeed and on our optimizer, and a ratio takes whichever of the two is better.
"""

import argparse
import statistics
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import peft
import torch

import deepspeed_ext as dsx
from benchmarks import harness
from benchmarks.traffic import Traffic
from benchmarks.whole_step import VOCABULARY, WARM_UP, with_torch_linear

LAYERS = 8
SETTINGS = {"stage 2": (2, 0), "stage 3": (3, 0), "stage 3, all kept": (3, "all")}
PEERS = ("LoRA", "PaCA")


def ways(setting: str) -> list[str]:
    """Plain DeepSpeed cannot keep weights gathered."""
    return ["columns", *PEERS, *(() if SETTINGS[setting][1] else (f"{peer}, plain" for peer in PEERS))]


def engine_for(way: str, setting: str, fraction: float) -> Any:
    (stage, keep), model = SETTINGS[setting], harness.llama("135M", layers=LAYERS, vocab_size=VOCABULARY)
    shapes = [param.shape for param in model.model.layers.parameters() if param.dim() == 2]
    budget, block = fraction * model.num_parameters(), dict[str, Any](keep_gathered=keep)
    if way == "columns":
        block["schedule"] = {"type": "columns", "fraction": fraction}
    elif way.startswith("LoRA"):
        rank = int(budget / sum(map(sum, shapes)))
        model = peft.get_peft_model(model, peft.LoraConfig(r=rank, target_modules="all-linear"))
    else:
        rank = int(budget / sum(outputs for outputs, _ in shapes))
        model = peft.get_peft_model(model, peft.PacaConfig(r=rank, target_modules="all-linear", random_seed=0))
    settings = harness.config_without_reuse(None if way.endswith("plain") else block)
    # One bucket holds all gradients, which is quickest for every method.
    settings["zero_optimization"] |= {"stage": stage, "reduce_bucket_size": int(budget)}
    return harness.initialize(model, settings)


def warmed_up(way: str, args: argparse.Namespace) -> tuple[Any, Callable[[], None]]:
    engine = engine_for(way, args.setting, args.fraction)
    step: Callable[[], None] = partial(harness.train_step, engine, args.tokens)
    step = step if SETTINGS[args.setting][0] == 3 else with_torch_linear(step)
    for _ in range(WARM_UP):
        step()
    return engine, step


def saved_bytes(engine: Any, tokens: int) -> int:
    """The size of what a forward keeps for backward, apart from weights. A storage counts once."""
    storages = {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        if tokens in tensor.shape:  # no weight has that size
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loss = harness.loss_of(engine, tokens)
    engine.backward(loss)
    engine.step()
    return sum(storages.values())


def measure_time(args: argparse.Namespace) -> dict[str, Any]:
    started, samples = {way: warmed_up(way, args) for way in ways(args.setting)}, defaultdict(list)
    results: dict[str, dict[str, float]] = defaultdict(dict)
    for way, (engine, step) in started.items():
        with Traffic() as traffic:
            step()
        trained = 4 * dsx.num_parameters(engine.module, only_trainable=True)
        results["trained_mb"][way] = round(trained / 1e6, 2)
        results["reduced_over_trained"][way] = round(sum(traffic.gradient_reductions) / trained, 3)
        results["gathered_over_trained"][way] = round(sum(traffic.gathers) / trained, 3)
        results["activations_mb"][way] = round(saved_bytes(engine, args.tokens) / 1e6, 1)
    for _ in range(args.repeats):
        for way, (_, step) in started.items():
            samples[way].append(harness.timed(step))
    for peer in PEERS:
        paired = (zip(samples["columns"], samples[way], strict=True) for way in started if way.startswith(peer))
        results["step_over"][peer] = round(max(statistics.median(a / b for a, b in pairs) for pairs in paired), 3)
    return {"step_ms": harness.medians(samples), **results}


def measure_memory(args: argparse.Namespace) -> dict[str, Any]:
    """What each way adds to the process at the peak of a step. The first two load the libraries' code."""
    peaks, alive = {}, []
    for way in ["columns", ways(args.setting)[-1], *ways(args.setting)]:
        harness.forget_peak_memory()
        before = harness.peak_megabytes()
        alive.append(warmed_up(way, args))  # so that nothing is freed during a later measurement
        harness.forget_peak_memory()
        alive[-1][1]()
        peaks[way] = round(harness.peak_megabytes() - before)
    return {"peak_mb": peaks}


def measure_scale(args: argparse.Namespace) -> dict[str, Any]:
    """Times a step and a switch to other columns, for bf16 matrices of two sizes."""
    samples = defaultdict(list)
    engines = {}
    for size, (outputs, inputs) in {"small": (512, 512), "more rows": (5120, 512), "more columns": (512, 5120)}.items():
        layers = torch.nn.ModuleList(torch.nn.Sequential(torch.nn.Linear(inputs, outputs)) for _ in range(4))
        engines[size] = harness.initialize(_Parallel(layers), harness.config({"keep_gathered": "all"}, bf16=True))
    for repeat in range(args.repeats):
        for size, engine in engines.items():
            inputs = engine.module.layers[0][0].in_features
            chosen = torch.randperm(inputs, generator=torch.Generator().manual_seed(repeat))[: inputs // 10]
            selection = {"layers.*.weight": (slice(None), chosen)}
            samples[f"switch, {size}"].append(harness.timed(partial(dsx.set_trainable, engine, selection)))
            for _ in range(2):  # the first gathers the copies again
                elapsed = harness.timed(lambda engine=engine: (engine.backward(engine()), engine.step()))
            samples[f"step, {size}"].append(elapsed)
    times = harness.medians(samples)
    ratios = {name: round(ms / times[f"{name.partition(',')[0]}, small"], 1) for name, ms in times.items()}
    return {"ms": times, "over_small": ratios}


class _Parallel(torch.nn.Module):
    def __init__(self, layers: torch.nn.ModuleList) -> None:
        super().__init__()
        self.layers = layers

    def forward(self) -> torch.Tensor:
        inputs = torch.ones(2, self.layers[0][0].in_features, dtype=torch.bfloat16, device=harness.device())
        return torch.stack([layer(inputs).mean() for layer in self.layers]).sum()


MEASURES = {"time": measure_time, "memory": measure_memory, "scale": measure_scale}


def compare(args: argparse.Namespace) -> None:
    runs = [(setting, measure) for setting in SETTINGS for measure in ("time", "memory")] + [("ten times", "scale")]
    options = [f"--{key}={getattr(args, key)}" for key in ("tokens", "repeats", "fraction")]
    results: dict[str, Any] = defaultdict(dict)
    for setting, measure in runs:
        own = [*options, f"--setting={setting}", f"--measure={measure}"]
        results[setting] |= harness.measure_apart("columns", args.ranks, own)
        results["setup"] = results[setting].pop("setup")
    harness.write(args.output, results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--tokens", type=int, default=256, help="on a rank in a step")
    parser.add_argument("--fraction", type=float, default=0.1, help="the share of the model's elements that trains")
    parser.add_argument("--setting", help=argparse.SUPPRESS)
    parser.add_argument("--measure", choices=MEASURES, help=argparse.SUPPRESS)
    args = harness.parse("columns", parser)
    if args.measure:
        harness.join()
        harness.report(args.output, MEASURES[args.measure](args), quiet=True)
    else:
        compare(args)


if __name__ == "__main__":
    main()
