"""The public methods of DeepSpeed's optimizer that need its flat sub-groups, which ours does not have.

Left alone, they would do nothing, give a wrong answer or fail with an error that explains nothing. DeepSpeed's own code
calls them only from the step and the checkpoints that we replace.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

from ...errors import UnsupportedError

_STATE = "read state with deepspeed.utils.safe_get_full_optimizer_state, and weights with safe_get_full_fp32_param"
_GRADIENTS = "read gradients with deepspeed.utils.safe_get_full_grad, and their norm with engine.get_global_grad_norm"
_CHECKPOINTS = "use engine.load_checkpoint, which loads at any world size"


def _refused(name: str, instead: str) -> Callable[..., NoReturn]:
    def method(self: object, *args: Any, **kwargs: Any) -> NoReturn:
        raise UnsupportedError(
            f"{name} works on DeepSpeed's flat sub-groups, which an optimizer whose trainable set can change does not "
            f"have; {instead}"
        )

    method.__name__ = name
    return method


class RefusedMethods:
    """Goes before DeepSpeed's class among the bases."""

    initialize_optimizer_states = _refused(
        "initialize_optimizer_states",
        "state is made when a tensor first trains, and deepspeed_ext.reset_optimizer_state starts it afresh",
    )
    unscale_and_clip_grads = _refused(
        "unscale_and_clip_grads", "set gradient_clipping in the config, and step() unscales and clips"
    )
    get_lean_optimizer_state = _refused("get_lean_optimizer_state", _STATE)
    get_groups_without_padding = _refused("get_groups_without_padding", _STATE)
    dump_pre_step_gradients = _refused("dump_pre_step_gradients", _GRADIENTS)
    dump_post_step_gradients = _refused("dump_post_step_gradients", _GRADIENTS)
    complete_grad_norm_calculation_for_cpu_offload = _refused(
        "complete_grad_norm_calculation_for_cpu_offload", _GRADIENTS
    )
    set_norm_for_param_grad_in_gpu = _refused("set_norm_for_param_grad_in_gpu", _GRADIENTS)
    has_overflow_partitioned_grads_serial = _refused("has_overflow_partitioned_grads_serial", "use has_overflow")
    reset_swap_buffers = _refused("reset_swap_buffers", "leave the call out, since nothing is swapped to NVMe")
    load_module_only_nvme_checkpoint = _refused("load_module_only_nvme_checkpoint", _CHECKPOINTS)
    load_hp_checkpoint_state_from_checkpoint_dir = _refused(
        "load_hp_checkpoint_state_from_checkpoint_dir", _CHECKPOINTS
    )
    load_hp_checkpoint_state_from_checkpoint_dir_stage3 = _refused(
        "load_hp_checkpoint_state_from_checkpoint_dir_stage3", _CHECKPOINTS
    )
    load_module_checkpoint_state_from_checkpoint_dir_stage3 = _refused(
        "load_module_checkpoint_state_from_checkpoint_dir_stage3", _CHECKPOINTS
    )
