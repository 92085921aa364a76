"""Collects the forecasts for a model of transformers into the data that ``deepspeed-ext plan`` prints."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import torch

from ..checkpoint.format.dtypes import FLOAT_NAMES
from ..errors import DeepSpeedExtError
from ..schedules import Importance
from ..selection import Selected, elements, labels, resolve
from ..selection.axolotl import axolotl_matches
from ..selection.patterns import pattern_list
from .checkpoints import checkpoint_cost
from .memory import Forecast
from .traffic import ReplicatedTraffic, ShardedTraffic


def report_on_model(
    name: str,
    settings: dict[str, Any],
    world_size: int,
    auto_dtype: str,
    steps: int | None,
    device_memory: int | None,
    activations: int | None,
) -> tuple[dict[str, Any], list[str]]:
    """Returns the plan as JSON data, and the labels of the blocks that its timeline refers to by index."""
    forecast = Forecast(build_on_meta(name), settings, world_size, auto_dtype)
    schedule, stage = forecast.schedule, int(forecast.zero.stage)
    steps = steps or (schedule.typical_steps() if schedule else 1)
    traffic = (ShardedTraffic if stage == 3 else ReplicatedTraffic)(forecast, steps)
    budgets: dict[str, float] = {"this config": forecast.block.budget}
    budgets |= {"none": 0, "half": traffic.keepable // 2, "all": math.inf} if stage == 3 else {}
    device = None
    if device_memory is not None:
        activations = device_memory // 3 if activations is None else activations
        needed = traffic.needed_on_device()
        room = device_memory - activations - needed
        fitting = None if room < 0 else "all" if room >= traffic.keepable else room
        device = {"memory": device_memory, "activations": activations, "needed": needed, "budget": fitting}
        budgets |= {"fits the device": room} if room >= 0 and stage == 3 else {}
    costs = {budget: asdict(traffic.cost(budget)) for budget in set(budgets.values())}
    plan = {
        "model": name,
        "world_size": world_size,
        "stage": stage,
        "dtype": next(word for word, dtype in FLOAT_NAMES.items() if dtype == forecast.precision.weights),
        "steps": steps,
        "total_elements": elements(forecast.everything),
        "selections": [
            {"name": label, "parameters": labels(selected), "elements": elements(selected)}
            for label, selected in _selections(forecast)
        ],
        "timeline": [
            {"start": span.start, "stop": span.stop, "label": phase.label, "blocks": list(phase.indices)}
            | {"elements": elements(phase.selected)}
            for span, phase in forecast.timeline(steps)
        ],
        "depends_on_gradients": isinstance(schedule, Importance),
        "peak_bytes": asdict(forecast.peak(steps)),
        "full_fine_tuning_bytes": asdict(forecast.cost(forecast.everything, {})),
        "micro_batches": forecast.micro_batches,
        "checkpoints": asdict(checkpoint_cost(forecast, steps)),
        "budgets": {label: costs[budget] for label, budget in budgets.items()},
        **({"device": device} if device else {}),
    }
    return plan, [part.label for part in schedule.parts() if part.indices] if schedule else []


def build_on_meta(name: str) -> torch.nn.Module:
    """Builds the model that a hub name, a folder or a config.json describes. It reads no weights or remote code."""
    try:
        import transformers

        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except ImportError as error:
        raise DeepSpeedExtError(f"plan needs transformers; install the 'hf' extra ({error})") from None
    except (OSError, ValueError) as error:
        raise DeepSpeedExtError(f"cannot read the config of {name}: {error}") from None
    names = config.architectures or []
    if not names or not hasattr(transformers, names[0]):
        raise DeepSpeedExtError(
            f"the config of {name} must name a class of transformers under 'architectures', and it has {names}"
        )
    with torch.device("meta"):
        return getattr(transformers, names[0])(config)


def _selections(forecast: Forecast) -> Iterator[tuple[str, Selected]]:
    """Yields each block of the schedule, or else each pattern of the config, with the parts that it matches."""
    block, catalog = forecast.block, forecast.catalog
    if forecast.schedule:
        yield from ((part.label, part.selected) for part in forecast.schedule.parts())
    elif block.unfrozen_parameters is not None:
        yield from axolotl_matches(block.unfrozen_parameters, catalog)
    elif block.trainable is not None:
        for pattern in pattern_list(block.trainable):
            rows = block.trainable[pattern] if isinstance(block.trainable, dict) else None
            yield pattern, resolve({pattern.strip().removeprefix("!"): rows}, catalog)
    else:
        yield "everything", forecast.everything
