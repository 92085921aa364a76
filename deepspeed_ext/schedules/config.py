"""The ``schedule`` key. Selections in it are checked when the schedule meets a model."""

from __future__ import annotations

from itertools import pairwise
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator


def _blocks(value: Any) -> Any:
    if value != "auto" and (not isinstance(value, list | tuple) or not value):
        raise ValueError("it is 'auto' or a list with a selection for each block")
    return value


Count = Annotated[int, Field(ge=1)]
Blocks = Annotated[Any, BeforeValidator(_blocks)]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class BAdamConfig(_Strict):
    type: Literal["badam"]
    every: Count = 50
    order: Literal["ascending", "descending", "random"] = "random"
    blocks: Blocks = "auto"
    always: Any = []
    seed: int = 0


class LisaConfig(_Strict):
    type: Literal["lisa"]
    every: Count = 20
    layers: Count = 2
    weights: list[Annotated[float, Field(ge=0, allow_inf_nan=False)]] | None = None
    blocks: Blocks = "auto"
    always: Any = "auto"
    seed: int = 0


class Stage(_Strict):
    step: int
    trainable: Any


class StagesConfig(_Strict):
    type: Literal["stages"]
    stages: list[Stage]

    @field_validator("stages")
    @classmethod
    def _in_order(cls, stages: list[Stage]) -> list[Stage]:
        steps = [stage.step for stage in stages]
        if steps[:1] != [0] or any(later <= earlier for earlier, later in pairwise(steps)):
            raise ValueError(f"the steps must start at 0 and rise, and they are {steps}")
        return stages


ScheduleConfig = Annotated[BAdamConfig | LisaConfig | StagesConfig, Field(discriminator="type")]
