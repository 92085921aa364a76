"""Other people's gradient hooks on trainable tensors. They are often meant to freeze rows, which they cannot do."""

from __future__ import annotations

from collections.abc import Callable

from torch import nn

from ..config.block import BLOCK_PATH
from ..errors import UnsupportedError, name_some
from ..selection import Selected


def foreign_hooks(param: nn.Parameter) -> list[Callable]:
    hooks = [*(param._backward_hooks or {}).values(), *(param._post_accumulate_grad_hooks or {}).values()]
    return [hook for hook in hooks if _package(hook) not in ("deepspeed", "deepspeed_ext")]


def refuse_axolotl_masks(selected: Selected) -> None:
    """axolotl works out its mask from shapes that ZeRO hides, and weight decay moves masked rows anyway."""
    unrestricted = (tensor for tensor, part in selected.items() if part.is_whole)
    if masked := [tensor.name for tensor in unrestricted if any(map(_is_axolotls_mask, foreign_hooks(tensor.param)))]:
        raise UnsupportedError(
            f"axolotl masks rows of {name_some(masked)} with a gradient hook, which does not keep them frozen under "
            "ZeRO. Add deepspeed_ext.axolotl.DeepSpeedExtPlugin under plugins in axolotl's YAML, or move "
            f"unfrozen_parameters from there to {BLOCK_PATH}.unfrozen_parameters"
        )


def _is_axolotls_mask(hook: Callable) -> bool:
    return getattr(hook, "__name__", None) == "freeze_parameters_hook"


def _package(hook: Callable) -> str:
    return (getattr(getattr(hook, "func", hook), "__module__", None) or "").partition(".")[0]
