"""``DeepSpeedZeRoOffload`` and its coordinator, which hook ZeRO-3's modules and gather their weights."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from .config import Config
from .parameter import as_zero_parameter, full_shape, set_gathered
from .releases import is_before
from .stage3_optimizer import Stage3Optimizer, internals_of

_COORDINATOR = "_PartitionedParameterCoordinator__"


class AllGather:
    """DeepSpeed's coalesced all-gather, on its stream and with its events, for any parameters."""

    def __init__(self, zero: Stage3Optimizer) -> None:
        self._coordinator = internals_of(zero)._get_param_coordinator()
        self.has_secondary_shards = internals_of(zero).parameter_offload.zero_param_parallel_group is not None

    # What is gathered under inference_mode could not be trained with, and some of it stays.
    @torch.inference_mode(False)
    @torch.no_grad()
    def start(self, params: Iterable[nn.Parameter]) -> None:
        wanted = set(params)
        # DeepSpeed's all-gather fails on a tensor with no elements, and there is nothing to send.
        empty = {param for param in wanted if not full_shape(param).numel()}
        for param in empty:
            set_gathered(param, param.new_empty(full_shape(param)))
        getattr(self._coordinator, f"{_COORDINATOR}all_gather_params")(wanted - empty, forward=True)

    @torch.inference_mode(False)
    def wait(self, params: Iterable[nn.Parameter]) -> None:
        """Afterwards the present stream may use these parameters."""
        # The coordinator fetches for a module. Its trace stays invalid, so it prefetches nothing of its own.
        named = [("", param) for param in params]
        module = SimpleNamespace(ds_id=-1, named_parameters=lambda recurse: named, ds_external_parameters=tuple)
        in_flight = getattr(self._coordinator, f"{_COORDINATOR}inflight_param_registry")
        handles = [in_flight[param] for _, param in named if param in in_flight]
        self._coordinator.fetch_sub_module(module, forward=True)
        for handle in handles:
            # The handle's other parameters wait on it too, and older releases would then mark these gathered again.
            getattr(handle, "handles", []).clear()
        for _, param in named:
            as_zero_parameter(param).ds_active_sub_modules.discard(module.ds_id)


def fetches_by_all_reduce_correctly() -> bool:
    """Older releases let the padding of one parameter overlap the next."""
    return not is_before("0.19.4")


def take_over_module_hooks(zero: Stage3Optimizer, install: Callable[[], None]) -> None:
    """Remove DeepSpeed's hooks from the model. ``install`` is called when someone, such as TRL, asks for them back."""
    offload = internals_of(zero).parameter_offload
    offload.partition_all_parameters()
    offload._remove_module_hooks()
    offload._register_deepspeed_module = lambda *_, **__: install()
    forget_backward_functions(zero.module)


def forget_backward_functions(model: nn.Module) -> None:
    """DeepSpeed leaves them on the modules when its hooks go, and they would tie a later engine's backward to this."""
    for module in model.modules():
        # A frozen trunk may also be part of another engine's model.
        if all(getattr(hook, "__name__", "") != "_pre_backward_module_hook" for hook in module._forward_hooks.values()):
            for attribute in ("pre_bwd_fn", "post_bwd_fn", "applied_pre_backward_ref_cnt"):
                vars(module).pop(attribute, None)


def set_module_hooks(zero: Stage3Optimizer, handles: list[RemovableHandle]) -> None:
    """List our hooks where ``destroy`` and TRL look for DeepSpeed's, to remove them."""
    offload = internals_of(zero).parameter_offload
    offload.forward_hooks, offload.backward_hooks = handles, []


def push_running_module(module: nn.Module) -> None:
    """If a forward reads a released parameter, DeepSpeed gathers it, and notes that this module borrows it."""
    from deepspeed.runtime.zero.parameter_offload import FWD_MODULE_STACK

    FWD_MODULE_STACK.append(module)


def pop_running_module() -> None:
    from deepspeed.runtime.zero.parameter_offload import FWD_MODULE_STACK

    FWD_MODULE_STACK.pop()


def borrowed_parameters(module: nn.Module) -> Mapping[int, nn.Parameter]:
    """DeepSpeed calls them external, and adds to this mapping as it discovers them."""
    return vars(module).get("_external_params", {})


def map_tensors(function: Callable[[torch.Tensor], torch.Tensor], output: Any) -> Any:
    from deepspeed.runtime.zero.utils import apply_to_tensors_only

    return apply_to_tensors_only(function, output)


def release_all(optimizer: object) -> None:
    """Finish the prefetches and free every gathered copy, if ``optimizer`` is that of a stage 3 engine."""
    offload: Any = getattr(optimizer, "parameter_offload", optimizer)
    if hasattr(offload, "partition_all_parameters"):
        offload.partition_all_parameters()


def prepare_new_module(zero: Stage3Optimizer, module: nn.Module) -> None:
    from deepspeed.runtime.zero.parameter_offload import ZeROOrderedDict
    from deepspeed.runtime.zero.partition_parameters import _init_external_params

    # A copy of a hooked module has its hooks.
    offload = internals_of(zero).parameter_offload
    zero_keys = {handle.id for handle in offload.forward_hooks + offload.backward_hooks}
    for hooks in (module._forward_pre_hooks, module._forward_hooks, module._forward_hooks_always_called):
        for key in zero_keys.intersection(hooks):
            del hooks[key]
    vars(module).pop("_external_params", None)
    _init_external_params(module)
    if not isinstance(module._parameters, ZeROOrderedDict):
        vars(module).setdefault("_original_parameters", module._parameters)
        watched = ZeROOrderedDict(parent_module=module)
        watched.update(module._parameters)
        module._parameters = watched


def mark_leaf(module: nn.Module) -> None:
    """Call it before DeepSpeed's optimizer is built, which passes the mark on to the parameters."""
    from deepspeed.utils import set_z3_leaf_module

    set_z3_leaf_module(module, True)


def mark_leaf_modules(model: nn.Module, config: Config) -> None:
    """Apply the config's ``leaf_module`` to the model."""
    from deepspeed.utils.z3_leaf_module import apply_zero_leaf_module_config

    apply_zero_leaf_module_config(model, config.zero_config.leaf_module)


def detach_stage3_optimizer(zero: Stage3Optimizer) -> None:
    """Take away what still ties the model to a destroyed optimizer. The newer releases have done so."""
    from deepspeed.runtime.zero.parameter_offload import FWD_MODULE_STACK

    if hasattr(internals_of(zero).parameter_offload, "_has_fwd_stack_entry"):
        return
    if zero.module in FWD_MODULE_STACK:
        FWD_MODULE_STACK.remove(zero.module)
    for param in zero.module.parameters():
        if getattr(param, "_z3_optimizer", None) is zero:
            as_zero_parameter(param)._z3_optimizer = None
