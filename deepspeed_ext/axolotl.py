"""The plugin for axolotl. In its YAML, list ``deepspeed_ext.axolotl.DeepSpeedExtPlugin`` under ``plugins``."""

from __future__ import annotations

import json
import os
from typing import Any

from axolotl.integrations.base import BasePlugin
from pydantic import BaseModel
from torch import nn

from .api.trainable import set_schedule
from .config.block import BLOCK_KEY, ExtConfig, parse_block
from .config.given import BLOCK_VARIABLE, differing_keys, given_block
from .errors import ConfigError, name_some
from .model.restrictions import RecordedSelection, restricted_names
from .schedules import bind
from .schedules.layers import find_layers
from .selection import describe, resolve_axolotl, subtract, union, whole
from .training.adapter_flags import note_selection

__all__ = ["DeepSpeedExtPlugin"]


class _Arguments(BaseModel):
    """axolotl drops the keys of its YAML that no plugin declares."""

    deepspeed_ext: dict[str, Any] | None = None


class DeepSpeedExtPlugin(BasePlugin):
    """Takes ``unfrozen_parameters`` and the ``lisa_*`` keys away from axolotl, and gives the engine a block.

    The block is the YAML's ``deepspeed_ext`` key, that of the DeepSpeed config or of ``--block``, or else empty.
    """

    def __init__(self) -> None:
        super().__init__()
        self._has_patterns = False
        self._lisa: tuple[int, int] | None = None

    def get_input_args(self) -> str:
        return f"{__name__}._Arguments"

    def register(self, cfg: Any) -> None:
        _take_block_back()  # an earlier job of this process may have failed
        if BLOCK_KEY in cfg:
            parse_block(_plain(cfg[BLOCK_KEY]))

    def post_model_load(self, cfg: Any, model: nn.Module) -> None:
        """axolotl applies its keys after this, and a plugin such as Spectrum has set them before it."""
        if cfg.unfrozen_parameters:
            # As flags and rows alone, so that freeze_mm_modules and a schedule narrow the selection further.
            recorded = RecordedSelection(model)
            recorded.write(resolve_axolotl(list(cfg.unfrozen_parameters), recorded.catalog))
            note_selection(model.modules())
            self._has_patterns, cfg.unfrozen_parameters = True, None
        if cfg.lisa_n_layers or cfg.lisa_step_interval:
            if not (cfg.lisa_n_layers and cfg.lisa_step_interval):
                raise ConfigError("LISA needs both lisa_n_layers and lisa_step_interval; with one, all would train")
            self._lisa = cfg.lisa_n_layers, cfg.lisa_step_interval
            cfg.lisa_n_layers = cfg.lisa_step_interval = None

    def post_trainer_create(self, cfg: Any, trainer: Any) -> None:
        if not trainer.is_deepspeed_enabled:
            raise ConfigError(
                f"{type(self).__name__} needs DeepSpeed, and this job runs without it. Name a config under "
                "'deepspeed' in axolotl's YAML, or remove the plugin"
            )
        config = trainer.accelerator.state.deepspeed_plugin.deepspeed_config
        block = _give_block(cfg.get(BLOCK_KEY), config.get("zero_optimization", {}).get(BLOCK_KEY))
        self._check_selections(block, trainer.model)
        if self._lisa:
            layers, every = self._lisa
            blocks = _lisa_blocks(trainer.model, cfg.lisa_layers_attribute or "model.layers")
            schedule = {"type": "lisa", "layers": layers, "every": every, "blocks": blocks, "seed": trainer.args.seed}
            set_schedule(trainer.model, schedule)
        self._has_patterns, self._lisa = False, None

    def post_train(self, cfg: Any, model: nn.Module) -> None:
        _take_block_back()

    def _check_selections(self, block: ExtConfig, model: nn.Module) -> None:
        """Only a schedule whose blocks are "auto" keeps within what ``unfrozen_parameters`` has left."""
        narrows = getattr(block.schedule, "blocks", None) == "auto"
        if block.selection_keys and (self._lisa or (self._has_patterns and not narrows)):
            theirs = "lisa_n_layers" if self._lisa else "unfrozen_parameters"
            raise ConfigError(
                f"axolotl's {theirs} and the block's {block.selection_keys[0]} each say what trains; keep one"
            )
        if self._has_patterns and narrows:
            _check_always(block.schedule, model)


def _check_always(schedule: Any, model: nn.Module) -> None:
    if schedule.always and schedule.always != "auto":
        raise ConfigError(
            "the schedule's always would override axolotl's unfrozen_parameters, and its ranges too. List those "
            "tensors in unfrozen_parameters, and set always to auto"
        )
    if schedule.always == "auto":
        return
    recorded = RecordedSelection(model)
    bound = bind(schedule, model, recorded.catalog, recorded.read(), restrictions=recorded.restrictions)
    covered = union((part.selected for part in bound.parts()), widen=True)
    if schedule.type == "columns":  # it is meant to leave most of each matrix frozen
        covered |= whole(bound.parts()[0].selected)
    if outside := subtract(recorded.read(), covered):
        raise ConfigError(
            f"unfrozen_parameters selects {describe(outside)}, which the schedule would never train. Set its "
            "always to auto"
        )


_given: dict[str, str | None] = {}
"""What the variable held before the plugin set it."""


def _take_block_back() -> None:
    """The process may go on to another job, as in a notebook."""
    if _given:
        os.environ.pop(BLOCK_VARIABLE, None)
        if before := _given.pop(BLOCK_VARIABLE):
            os.environ[BLOCK_VARIABLE] = before


def _give_block(in_yaml: Any, in_config: Any) -> ExtConfig:
    """Returns the block that the engine will have."""
    _take_block_back()
    others = [block for block in (given_block(), None if in_config is None else parse_block(in_config)) if block]
    if in_yaml is None and others:
        return others[0]
    own = _plain(in_yaml or {})
    block = parse_block(own)
    if keys := [key for other in others for key in differing_keys(block, other)]:
        raise ConfigError(f"axolotl's YAML has a {BLOCK_KEY} block, and the job has another with a different {keys[0]}")
    _given[BLOCK_VARIABLE] = os.environ.get(BLOCK_VARIABLE)
    os.environ[BLOCK_VARIABLE] = json.dumps(own)
    return block


def _lisa_blocks(model: nn.Module, attribute: str) -> str | list[list[str]]:
    """Each layer's trainable part. That is what "auto" means, unless the model has other layers too, as in a tower."""
    layers = find_layers(model)
    try:
        stack = model.get_submodule(attribute)
    except AttributeError:
        stacks = ", ".join(dict.fromkeys(path.rpartition(".")[0] for path in layers))
        raise ConfigError(f"the model has no lisa_layers_attribute {attribute!r}; its layers are in {stacks}") from None
    if list(stack.children()) == list(map(model.get_submodule, layers)):
        return "auto"
    names = {param: name for name, param in model.named_parameters() if param.requires_grad}
    if restricted := set(restricted_names(stack)):
        raise ConfigError(f"LISA over {attribute} cannot keep the range of rows in {name_some(sorted(restricted))}")
    blocks = [[names[param] for param in layer.parameters() if param in names] for layer in stack.children()]
    return [block for block in blocks if block]


def _plain(value: Any) -> Any:
    """axolotl's own dicts answer None for a missing key."""
    return json.loads(json.dumps(value))
