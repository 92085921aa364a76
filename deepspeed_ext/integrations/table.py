"""The table of every function that the package wraps in another library, and the code that installs the wrappers.

``import deepspeed_ext`` imports none of these libraries. Each wrapper is put in place when the library's module has
been imported, before or after ours, and its replacement is imported at the first call.
"""

from __future__ import annotations

import functools
import pkgutil
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import wrapt

from .. import compat


class Patch(NamedTuple):
    original: str
    """As ``module:attribute``."""
    replacement: str
    """A function in this package, as ``module:function``. It gets the original as its first argument."""
    needs_deepspeed: bool = False
    """If true, a process that has not imported DeepSpeed runs the original, and does not pay for that import."""


PATCHES = (
    Patch(compat.PARSE_ZERO_CONFIG, "deepspeed_config:parse_zero_config"),
    Patch(compat.LOG_CONFIG, "deepspeed_config:log_config"),
    Patch(compat.CONFIGURE_BATCH_SIZE, "omitted_keys:assume_batch_size"),
    Patch(compat.READ_HOSTFILE, "deepspeed_config:forward_variables"),
    Patch(compat.DISCOVER_RANKS, "single_process:discover"),
    Patch(f"{compat.ZERO_INIT}.__init__", "deepspeed_startup:begin_zero_init"),
    Patch(f"{compat.ENGINE}.__init__", "saving:note_engine"),
    Patch(compat.ENGINE_SANITY_CHECK, "deepspeed_startup:check_features"),
    Patch(compat.ENGINE_CONFIGURE_OPTIMIZER, "deepspeed_startup:configure_optimizer"),
    Patch(f"{compat.ENGINE}.backward", "deepspeed_engine:backward"),
    Patch(f"{compat.ENGINE}.step", "deepspeed_engine:step"),
    Patch(f"{compat.ENGINE}.destroy", "deepspeed_engine:destroy"),
    Patch(f"{compat.ENGINE}.save_checkpoint", "deepspeed_checkpoints:save_checkpoint"),
    Patch(f"{compat.ENGINE}.load_checkpoint", "deepspeed_checkpoints:load_checkpoint"),
    Patch(compat.ENGINE_16BIT_STATE_DICT, "deepspeed_checkpoints:consolidated_state_dict"),
    Patch(f"{compat.ENGINE}.module_state_dict", "deepspeed_checkpoints:module_state_dict"),
    Patch(f"{compat.ENGINE}.allreduce_gradients", "deepspeed_engine:allreduce_gradients"),
    Patch(compat.ENGINE_FLUSH_COALESCED, "deepspeed_engine:flush_coalesced"),
    Patch(f"{compat.ENGINE}.clip_fp32_gradients", "deepspeed_engine:clip_gradients"),
    Patch(f"{compat.ENGINE}.zero_grad", "zero_grad:of_module"),
    Patch(f"{compat.GATHERED_PARAMETERS}.__init__", "gathered_parameters:create"),
    Patch(f"{compat.GATHERED_PARAMETERS}.__enter__", "gathered_parameters:enter"),
    Patch(f"{compat.GATHERED_PARAMETERS}.__exit__", "gathered_parameters:leave"),
    Patch(compat.GATHER_LIST, "gathered_parameters:gather_list"),
    Patch(compat.ZERO3_LINEAR, "autograd_functions:linear"),
    Patch(compat.TILED_LOSS, "autograd_functions:tiled_loss"),
    Patch("torch.nn.modules.module:Module.zero_grad", "zero_grad:of_module", True),
    Patch("torch.utils.checkpoint:CheckpointFunction.apply", "autograd_functions:checkpoint_function", True),
    Patch("accelerate.utils.dataclasses:DeepSpeedPlugin.fill_match", "accelerate:fill_match"),
    Patch("accelerate.utils.environment:convert_dict_to_env_variables", "accelerate:lines_of_env_file"),
    Patch("accelerate.accelerator:Accelerator.prepare_optimizer", "accelerate:prepare_optimizer"),
    Patch("accelerate.utils.deepspeed:DeepSpeedOptimizerWrapper.step", "zero_grad:end_micro_batch", True),
    Patch("accelerate.utils.deepspeed:HfDeepSpeedConfig.__init__", "omitted_keys:leave_batches_to_trainer"),
    Patch("transformers.training_args:TrainingArguments.__post_init__", "single_process:prepare_trainer"),
    Patch("transformers.trainer:Trainer._save_checkpoint", "omitted_keys:save_trainer_checkpoint"),
    Patch("transformers.modeling_utils:PreTrainedModel.resize_token_embeddings", "transformers:resize_embeddings"),
    Patch("peft.peft_model:PeftModel.disable_adapter", "peft:disable_adapter"),
    Patch("peft.tuners.tuners_utils:BaseTuner.inject_adapter", "peft:inject_adapter"),
    Patch("peft.tuners.tuners_utils:BaseTunerLayer.set_adapter", "peft:set_adapter"),
    Patch("peft.tuners.tuners_utils:BaseTunerLayer.enable_adapters", "peft:enable_adapters"),
    Patch("peft.utils.other:ModulesToSaveWrapper.set_adapter", "peft:set_adapter"),
    Patch("peft.utils.other:ModulesToSaveWrapper.enable_adapters", "peft:enable_module_to_save"),
    Patch("peft.tuners.tuners_utils:BaseTuner.merge_adapter", "peft_base_weights:merge_adapter"),
    Patch("peft.tuners.tuners_utils:BaseTuner.unmerge_adapter", "peft_base_weights:unmerge_adapter"),
    Patch("peft.peft_model:set_peft_model_state_dict", "peft_base_weights:set_adapter_state"),
    Patch("peft:set_peft_model_state_dict", "peft_base_weights:set_adapter_state"),
    Patch("transformers.integrations.peft:PeftAdapterMixin.load_adapter", "peft_base_weights:load_injected_adapter"),
    Patch("peft.peft_model:PeftModel.save_pretrained", "saving:save_peft_model"),
    Patch("peft.peft_model:get_peft_model_state_dict", "saving:peft_model_state"),
    Patch("transformers.integrations.peft:PeftAdapterMixin.get_adapter_state_dict", "saving:injected_state"),
    Patch("transformers.modeling_utils:PreTrainedModel.save_pretrained", "saving:save_model", True),
    Patch("diffusers.models.modeling_utils:ModelMixin.save_pretrained", "saving:save_model", True),
    Patch("diffusers.loaders.peft:PeftAdapterMixin.save_lora_adapter", "saving:save_lora_adapter", True),
    Patch("transformers.trainer:deepspeed_init", "transformers:prepare_engine"),
)

_WRAPPED = "_deepspeed_ext_wrapped"


def install() -> None:
    wrapt.register_post_import_hook(_import_compiler, "deepspeed")
    for patch in PATCHES:
        wrapt.register_post_import_hook(functools.partial(_wrap, patch), patch.original.partition(":")[0])


def wrap_imported() -> None:
    """Retries the wrappers. A module that imported this package during its own import was incomplete at the time."""
    for patch in PATCHES:
        if module := sys.modules.get(patch.original.partition(":")[0]):
            _wrap(patch, module)


def _import_compiler(_: ModuleType) -> None:
    """Imports ``torch._dynamo`` early. A lazy import may need it inside ``zero.Init``, where importing it fails."""
    import torch._dynamo  # noqa: F401


def _wrap(patch: Patch, module: ModuleType) -> None:
    *path, name = patch.original.partition(":")[2].split(".")
    try:
        owner = functools.reduce(getattr, path, module)
        original = getattr(owner, name)
    except AttributeError:  # an older release lacks it, and the import of an unsupported one must not fail either
        return
    if getattr(original, _WRAPPED, False):
        return

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if patch.needs_deepspeed and "deepspeed" not in sys.modules:
            return original(*args, **kwargs)
        # With another DeepSpeed our code may not even import. Only the parser runs then, and refuses the block.
        if patch.original != compat.PARSE_ZERO_CONFIG and not compat.is_supported():
            return original(*args, **kwargs)
        return _replacement(patch.replacement)(original, *args, **kwargs)

    setattr(wrapper, _WRAPPED, True)
    setattr(owner, name, wrapper)


@functools.cache
def _replacement(name: str) -> Callable[..., Any]:
    # Import at the first call, since installation may come in the middle of an import that the replacement needs.
    return pkgutil.resolve_name(f"{__package__}.{name}")
