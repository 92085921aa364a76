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
from .advice import advise
from .checkpoints import checkpoint_cost
from .memory import Forecast
from .needs import Given, Job, Needs


def report_on_model(name: str, job: Job, given: Given) -> tuple[dict[str, Any], list[str]]:
    """Returns the plan as JSON data, and the labels of the blocks that its timeline refers to by index."""
    needs = Needs(build_on_meta(name), job, given)
    forecast, traffic, steps = needs.forecast, needs.traffic, needs.steps
    schedule, stage = forecast.schedule, int(forecast.zero.stage)
    budgets: dict[str, float] = {"this config": forecast.block.budget}
    budgets |= {"none": 0, "half": traffic.keepable // 2, "all": math.inf} if stage == 3 else {}
    device: dict[str, Any] | None = None
    if given.device_memory is not None:
        device = {"memory": given.device_memory, "activations": needs.activations, "needed": needs.state_and_buffers}
        device["budget"] = needs.largest_budget
        budgets |= {"fits the device": needs.room} if needs.room >= 0 and stage == 3 else {}
    costs = {budget: asdict(traffic.cost(budget)) for budget in set(budgets.values())}
    plan = {
        "model": name,
        "stage": stage,
        "dtype": next(word for word, dtype in FLOAT_NAMES.items() if dtype == forecast.precision.weights),
        "steps": steps,
        **_verdict(needs),
        "fits": needs.fits if (given.device_memory, given.host_memory) != (None, None) else None,
        "advice": [] if needs.fits else [{"changes": own.changes, **_verdict(own.needs)} for own in advise(needs)],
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
        "peak_bytes": asdict(needs.peak),
        "full_fine_tuning_bytes": asdict(forecast.cost(forecast.everything, {})),
        "micro_batches": forecast.micro_batches,
        "checkpoints": asdict(checkpoint_cost(forecast, steps)),
        "budgets": {label: costs[budget] for label, budget in budgets.items()},
        **({"device": device} if device else {}),
    }
    return plan, [part.label for part in schedule.parts() if part.indices] if schedule else []


def _verdict(needs: Needs) -> dict[str, Any]:
    return {
        "config": needs.job.settings,
        "world_size": needs.job.world_size,
        "gradient_checkpointing": needs.job.checkpointing,
        "micro_batch": needs.micro_batch,
        "sequence_length": needs.given.sequence_length,
        "activation_bytes": needs.activations,
        "device_bytes": needs.device,
        "host_bytes": needs.host,
    }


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
