"""Draw the manual's plots from the benchmarks' JSON files."""

import argparse
import json
from pathlib import Path
from typing import Any

from matplotlib import rcParams
from matplotlib.axes import Axes
from matplotlib.figure import Figure

OURS, PEER, FLOOR = "#0072b2", "#8c8c8c", "#d0d0d0"


def bars(axes: Axes, title: str, values: dict[str, float]) -> None:
    colors = [OURS if name.startswith(("ours", "rows")) else FLOOR if "floor" in name else PEER for name in values]
    axes.bar_label(axes.barh(list(values), list(values.values()), color=colors), fmt="{:,.4g}", padding=3)
    axes.set(title=title, xticks=[], xlim=(0, 1.25 * max(values.values())))
    axes.invert_yaxis()
    axes.spines["bottom"].set_visible(False)


def costs(results: dict[str, Any]) -> Figure:
    panels = {
        "Switch one layer, ms": results["switch"]["135M"]["switch_ms"],
        "step() on one layer, ms": results["step"]["optimizer_step_ms_fp32"],
        "step() on 256 rows, ms": results["rows"]["step_ms"],
        "BAdam pass, s": results["badam_pass"]["seconds"],
        "BAdam pass, peak MB": results["badam_pass"]["peak_mb"],
        "Save, ms": results["checkpoint"]["135M"]["save_ms"],
    }
    figure = Figure(figsize=(10, 4), layout="constrained")
    for axes, (title, values) in zip(figure.subplots(2, 3).flat, panels.items(), strict=True):
        bars(axes, title, {name: value for name, value in values.items() if "/" not in name})  # no ratios
    return figure


def whole_step(results: dict[str, Any]) -> Figure:
    figure, memory = Figure(figsize=(10, 3.4), layout="constrained"), results["memory"]["peak_mb"]
    titles = {"fast link": "Loopback at full speed", "slow link": "1 Gbit/s, as between nodes"}
    links = [link for link in titles if link in results]
    for axes, link in zip(figure.subplots(1, len(links), squeeze=False).flat, links, strict=True):
        points = {way: (size, results[link]["step_ms"][way]) for way, size in memory.items() if way != "floor"}
        ours = {way: point for way, point in points.items() if way.startswith("ours")}
        axes.plot(*zip(*ours.values(), strict=True), color=OURS, marker="o")
        for way, point in ours.items():
            axes.annotate(way, point, (6, 0), textcoords="offset points", color=OURS, va="center")
        for way, marker in zip((way for way in points if way not in ours), "s^D", strict=True):
            axes.scatter(*points[way], color=PEER, marker=marker, label=way)
        axes.legend(loc="upper left", frameon=False)
        floor = results[link]["step_ms"]["floor"]
        axes.axhline(floor, color=FLOOR, linestyle="--")
        axes.annotate("no communication", (0, floor), xytext=(4, 4), textcoords="offset points", color=PEER)
        axes.set(title=titles[link], xlabel="Peak memory of a rank, MB", ylabel="Step, ms")
        axes.set(xlim=(0, 1.35 * max(memory.values())), ylim=(0, 1.15 * max(time for _, time in points.values())))
    return figure


def learning(jobs: dict[str, Any]) -> Figure:
    figure = Figure(figsize=(10, 3.4), layout="constrained")
    for axes, job in zip(figure.subplots(1, len(jobs), squeeze=False)[0], jobs.values(), strict=True):
        for name, run in sorted(job["methods"].items(), key=lambda item: -item[1]["held_out_loss"]):
            label, color = f"{name}, {run['state_mb']:,.0f} MB", OURS if name.startswith("columns") else PEER
            axes.scatter(run["by_seed"], [label] * len(run["by_seed"]), color=color, marker="|", s=120)
        title = f"{job['model'].rpartition('/')[2]}, {job['fraction']:.0%}, {job['steps']} steps"
        axes.set(title=title, xlabel="Held-out loss of each seed")
        axes.margins(y=0.15)
        axes.grid(axis="y", color=FLOOR, linewidth=0.5)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=Path("output/benchmarks"))
    parser.add_argument("--output", type=Path, default=Path("docs/plots"))
    args = parser.parse_args()
    results = {path.stem: json.loads(path.read_text()) for path in args.results.glob("*.json")}
    # Text stays text and ids are fixed, so that the files are small and change only with the figures.
    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "plots", "font.size": 9, "axes.titlesize": 10})
    rcParams.update({"axes.spines.top": False, "axes.spines.right": False})
    args.output.mkdir(parents=True, exist_ok=True)
    figures = (
        {"costs": costs(results)} if results.keys() >= {"switch", "step", "rows", "badam_pass", "checkpoint"} else {}
    )
    figures |= {
        draw.__name__: draw(results[draw.__name__]) for draw in (whole_step, learning) if draw.__name__ in results
    }
    for name, figure in figures.items():
        figure.savefig(args.output / f"{name}.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
