"""The ``zero_optimization.deepspeed_ext`` block."""

from __future__ import annotations

import difflib
import math
import os
import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, cast, get_args

from pydantic import (
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from ..errors import ConfigError, SelectionError
from ..messages import clip, quote
from ..schedules import ScheduleConfig, ScheduleSpec
from ..schedules.config import (
    BAdamConfig,
    ExpertsConfig,
    ImportanceConfig,
    LisaConfig,
    Stage,
    Step,
    Weight,
    keyword,
    selection,
)
from ..selection.patterns import MAX_PATTERN_LENGTH, MAX_PATTERNS, parse_pattern, pattern_list

BLOCK_KEY = "deepspeed_ext"
SELECTION_KEYS = ("trainable", "unfrozen_parameters", "schedule")
BLOCK_PATH = f"zero_optimization.{BLOCK_KEY}"

OnFreeze = Literal["drop", "keep", "offload"]

_MAX_PROBLEMS = 10


class CheckpointConfig(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    frozen_dtype: Annotated[Literal["fp16", "bf16"] | None, BeforeValidator(keyword)] = None
    check_base: bool = True


class ExtConfig(BaseModel):
    """The keys are explained in docs/configuration.md."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    optimizer_class: str = "deepspeed_ext.DynamicStage3Optimizer"
    trainable: Any = None
    unfrozen_parameters: Any = None
    schedule: ScheduleConfig | None = None
    lr_scale: dict[str, Weight] = {}
    thaw_warmup_steps: Step = 0
    on_freeze: Annotated[OnFreeze | None, BeforeValidator(keyword)] = None
    drop_rounding: Annotated[Literal["nearest", "stochastic"], BeforeValidator(keyword)] = "stochastic"
    auto_refresh: bool = True
    keep_gathered: int | Literal["all"] = 0
    checkpoint: CheckpointConfig = CheckpointConfig()

    @field_validator("keep_gathered", mode="before")
    @classmethod
    def _is_a_budget(cls, value: Any) -> Any:
        if isinstance(value, str) and keyword(value) == "all":
            return "all"
        try:
            return parse_size(value)
        except ValueError:
            raise ValueError(f"it is a number of bytes, a size such as '8GB', or 'all', not {quote(value)}") from None

    @field_validator("trainable", "unfrozen_parameters")
    @classmethod
    def _holds_patterns(cls, value: Any, info: ValidationInfo) -> Any:
        if info.field_name == "unfrozen_parameters" and isinstance(value, Mapping):
            raise ValueError("it is a list of patterns or a file's path, not a mapping; 'trainable' takes one")
        return None if value is None else selection(os.fspath(value) if isinstance(value, os.PathLike) else value)

    @field_validator("lr_scale", mode="before")
    @classmethod
    def _maps_patterns(cls, value: Any) -> Any:
        if value is None:  # YAML reads a key whose items are commented out as null
            return {}
        if not isinstance(value, Mapping):
            raise ValueError(f"it maps patterns to factors, as in {{'model.layers.0': 0.5}}, and is not {quote(value)}")
        try:
            removals = [pattern for pattern in pattern_list(value) if parse_pattern(pattern)[0]]
        except SelectionError as error:
            raise ValueError(error) from None
        if removals:
            raise ValueError(f"{quote(removals[0])} cannot take rows away here; give those rows the factor 1")
        return value

    @model_validator(mode="after")
    def _selects_once(self) -> ExtConfig:
        if len(self.selection_keys) > 1:
            raise ValueError(f"{' and '.join(self.selection_keys)} each say what trains; keep one")
        return self

    @property
    def budget(self) -> float:
        """``keep_gathered`` in bytes."""
        return math.inf if self.keep_gathered == "all" else self.keep_gathered

    @property
    def on_switch(self) -> OnFreeze:
        """``on_freeze`` for a switch that a call or a schedule makes. Flags have a default of their own."""
        return self.on_freeze or "drop"

    @property
    def selection_keys(self) -> list[str]:
        return [key for key in SELECTION_KEYS if getattr(self, key) is not None]


def parse_block(block: object) -> ExtConfig:
    """Validate the block. Raises ``ConfigError`` naming the wrong keys."""
    if not isinstance(block, dict):
        raise ConfigError(f"{BLOCK_PATH} is an object, {{}} for the defaults, and not {quote(block)}")
    _check_size(block)
    try:
        return ExtConfig.model_validate(block)
    except ValidationError as error:
        shown = [_explain(dict(problem)) for problem in error.errors()[:_MAX_PROBLEMS]]
        hidden = error.error_count() - len(shown)
        raise ConfigError("; ".join(shown) + (f"; and {hidden} more" if hidden else "")) from None


def parse_size(value: object) -> int:
    """Bytes, from a number or from a size such as "8GB" or "7.5 GiB". Raises ``ValueError`` for anything else."""
    # Pydantic alone would read "8,5GB" as 8 bytes, and 0.5, which is meant as a share, as none.
    if isinstance(value, str) and re.fullmatch(r"\s*\d{1,19}(\.\d+)?\s*[kmgt]i?b\s*", value, re.IGNORECASE | re.ASCII):
        return int(TypeAdapter(ByteSize).validate_python(value))
    number = float(value) if isinstance(value, str) else value  # YAML reads 8e9 as text
    if isinstance(number, bool) or not isinstance(number, int | float) or not 0 <= number < 2**63 or number % 1:
        raise ValueError(f"{quote(value)} is not a size")
    return int(number)


def parse_schedule(schedule: Any) -> ScheduleSpec | None:
    return schedule if callable(schedule) else parse_block({"schedule": schedule}).schedule


def check_on_freeze(value: object) -> OnFreeze:
    """Returns the keyword in lower case."""
    word = keyword(value)
    if not isinstance(word, str) or word not in get_args(OnFreeze):
        raise ConfigError(f"on_freeze is 'drop', 'keep' or 'offload', not {quote(value)}")
    return cast(OnFreeze, word)


def _check_size(block: dict[str, Any]) -> None:
    """The limits on a selection hold for all selections together. Many of them may be one long list, repeated."""
    count = characters = 0
    for found in _selections(block):
        patterns = found if isinstance(found, list | tuple | set | frozenset | Mapping) else [found]
        count += len(patterns) or 1
        characters += sum(len(pattern) for pattern in patterns if isinstance(pattern, str))
        if count > MAX_PATTERNS or characters > MAX_PATTERN_LENGTH:
            raise ConfigError(
                f"{BLOCK_PATH} holds at most {MAX_PATTERNS:,} patterns in all, of {MAX_PATTERN_LENGTH:,} characters"
            )


def _selections(block: dict[str, Any]) -> Iterator[object]:
    """Finds them before the block is validated, so it passes over whatever has the wrong form."""
    yield from (block[key] for key in ("trainable", "unfrozen_parameters", "lr_scale") if key in block)
    if isinstance(schedule := block.get("schedule"), Mapping):
        if "always" in schedule:
            yield schedule["always"]
        if isinstance(blocks := schedule.get("blocks"), list | tuple):
            yield from blocks
        if isinstance(stages := schedule.get("stages"), list | tuple):
            yield from (stage.get("trainable") if isinstance(stage, Mapping) else stage for stage in stages)


def _explain(problem: dict[str, Any]) -> str:
    location = problem["loc"]
    if location[:1] == ("schedule",):
        location = location[:1] + location[2:]  # pydantic puts the schedule's type in between
    path = ".".join([BLOCK_PATH, *(clip(str(key), 80) for key in location)])
    if problem["type"] == "extra_forbidden":
        models = (ExtConfig, CheckpointConfig, BAdamConfig, LisaConfig, ImportanceConfig, ExpertsConfig, Stage)
        keys = {key for model in models for key in model.model_fields}
        near = [key for key in difflib.get_close_matches(str(problem["loc"][-1]), keys) if key != problem["loc"][-1]]
        return f"{path} is not a known key" + (f" (did you mean {near[0]!r}?)" if near else "")
    if problem["type"] == "missing":
        return f"{path} is missing"
    if problem["type"] == "value_error":
        return f"{path}: {problem['ctx']['error']}"
    return f"{path}: {clip(problem['msg'])}, not {quote(problem['input'])}"
