"""Validates the ``schedule`` key. The names and rows in it are checked later, when it is bound to a model."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import pairwise
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator

from ..errors import SelectionError, name_some
from ..messages import quote
from ..selection.patterns import checked_selection


def selection(value: Any) -> Any:
    try:
        return checked_selection(value)
    except SelectionError as error:
        raise ValueError(error) from None


def keyword(value: Any) -> Any:
    """The letter case of a keyword does not matter: the papers write BAdam and LISA."""
    return value.strip().lower() if isinstance(value, str) else value


def _is_auto(value: Any) -> bool:
    return isinstance(value, str) and keyword(value) == "auto"


def _always(value: Any) -> Any:
    return "auto" if _is_auto(value) else None if value is None else selection(value)


def _blocks(value: Any) -> Any:
    if _is_auto(value):
        return "auto"
    if not isinstance(value, list | tuple) or not value:
        raise ValueError(f"it is 'auto' or a list with a selection for each block, not {quote(value)}")
    return list(map(selection, value))


def _number(value: Any) -> Any:
    if isinstance(value, bool):  # pydantic would accept it as 0 or 1
        raise ValueError(f"it is a number, not {value}")
    return value


def _has_type(value: Any) -> Any:
    if not isinstance(value, Mapping):
        return value
    if not isinstance(value.get("type"), str):
        raise ValueError("it needs a 'type': 'columns', 'experts', 'badam', 'lisa', 'stages' or 'importance'")
    return {**value, "type": keyword(value["type"])}


Step = Annotated[int, Field(ge=0, lt=2**63), BeforeValidator(_number)]
Count = Annotated[int, Field(ge=1, lt=2**63), BeforeValidator(_number)]
Seed = Annotated[int, Field(gt=-(2**256), lt=2**256), BeforeValidator(_number)]
Weight = Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(_number)]
Blocks = Annotated[Any, BeforeValidator(_blocks)]
Always = Annotated[Any, BeforeValidator(_always)]
"""A selection, "auto", or None for the parts that cannot be taken as pretrained."""


class _Strict(BaseModel):
    """The base of the schedule configs. They are immutable and reject unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True)


class BAdamConfig(_Strict):
    """The keys of a ``badam`` schedule, which trains one block at a time."""

    type: Literal["badam"]
    every: Count = 50
    order: Annotated[Literal["ascending", "descending", "random"], BeforeValidator(keyword)] = "random"
    blocks: Blocks = "auto"
    always: Always = None
    seed: Seed = 0


class LisaConfig(_Strict):
    """The keys of a ``lisa`` schedule, which draws a few blocks at random for each interval."""

    type: Literal["lisa"]
    every: Count = 20
    layers: Count = 2
    weights: list[Weight] | None = None
    blocks: Blocks = "auto"
    always: Always = "auto"
    seed: Seed = 0


class ImportanceConfig(_Strict):
    """The keys of an ``importance`` schedule, which fills a budget with blocks that it draws by their gradients."""

    type: Literal["importance"]
    every: Count = 50
    fraction: Annotated[Weight, Field(gt=0, le=1)] = 0.03
    blocks: Blocks = "auto"
    always: Always = None
    temperature: Annotated[Weight, Field(ge=1e-6)] = 1.0
    seed: Seed = 0


class ColumnsConfig(_Strict):
    """The keys of a ``columns`` schedule, which trains a random share of the input features of every matrix."""

    type: Literal["columns"]
    every: Count | None = None
    fraction: Annotated[Weight, Field(gt=0, le=1)] = 0.05
    blocks: Blocks = "auto"
    always: Always = None
    seed: Seed = 0


class ExpertsConfig(_Strict):
    """The keys of an ``experts`` schedule, which trains the experts that receive the most tokens."""

    type: Literal["experts"]
    share: Annotated[Weight, Field(gt=0, le=1)] = 0.2
    probe_steps: Count = 10
    every: Count | None = None
    always: Always = None
    blocks: ClassVar[str] = "auto"


class Stage(_Strict):
    """One stage: the step at which it begins, and what it trains."""

    step: Step
    trainable: Annotated[Any, BeforeValidator(selection)]


class StagesConfig(_Strict):
    """The keys of a ``stages`` schedule, which changes the selection at listed steps."""

    type: Literal["stages"]
    stages: list[Stage]

    @field_validator("stages")
    @classmethod
    def _in_order(cls, stages: list[Stage]) -> list[Stage]:
        steps = [stage.step for stage in stages]
        if steps[:1] != [0] or any(later <= earlier for earlier, later in pairwise(steps)):
            raise ValueError(
                f"the steps must start at 0 and rise, and they are {name_some(map(str, steps), limit=50) or 'none'}"
            )
        return stages


BlocksConfig = ColumnsConfig | ExpertsConfig | BAdamConfig | LisaConfig | ImportanceConfig
ScheduleConfig = Annotated[BlocksConfig | StagesConfig, Field(discriminator="type"), BeforeValidator(_has_type)]
