"""``from_pretrained`` for ZeRO-3.

Note [Plain load]
    Every rank runs transformers' ordinary loader, so keys, conversions, ties, buffers and reports are those of a plain
    load. It does not communicate, so a failure cannot leave a rank waiting. To bound memory, a rank keeps only its own
    shard of each tensor as it is read, and the model gets a placeholder (``StandIn``). The ranks then check that they
    loaded the same model, and shard it.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import deepspeed
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)
from transformers import PreTrainedModel
from transformers.integrations.deepspeed import deepspeed_config, is_deepspeed_zero3_enabled

from .. import compat
from ..config.given import asks_for_block
from ..distributed.collectives import all_gather_shards, broadcast
from ..distributed.comparing import ToCompare, digest
from ..distributed.shard_math import shard_of
from ..errors import ConfigError, UnsupportedError, warn
from ..model.provenance import mark_created, note_block
from ..runtime.coordinator import Coordinator
from ..unsharded.stand_in import StandIn
from .plain import without_zero3

_OTHER_PLACEMENTS = ("device_map", "distributed_config", "device_mesh", "tp_plan", "tp_size")
_SAMPLES = 16

_Loaded = tuple[PreTrainedModel, dict[str, Any]]
"""A model, and transformers' report on its load."""


def from_pretrained(model_class: Any, name: str | os.PathLike | None, *model_args: Any, **kwargs: Any) -> Any:
    """Like ``model_class.from_pretrained``, but sharded. Weights, ties, reports and errors are a plain load's.

    It shards inside ``deepspeed.zero.Init``, or while transformers has a ZeRO-3 config, as after ``TrainingArguments``
    or ``HfDeepSpeedConfig``. Then call it on every rank. The model gets the dtype of the DeepSpeed config, and what
    the checkpoint lacks gets rank 0's initial values. Otherwise it is a plain load.
    """
    wants_report = kwargs.pop("output_loading_info", False)

    def load(**overrides: Any) -> _Loaded:
        model, report = model_class.from_pretrained(name, *model_args, output_loading_info=True, **kwargs | overrides)
        mark_created(model, [key for key, param in model.named_parameters() if not _was_loaded(param)])
        return model, report

    init = compat.enclosing_init()
    if init is None and is_deepspeed_zero3_enabled():
        init = deepspeed.zero.Init(config_dict_or_path=deepspeed_config())
    if init is None:
        model, report = load()
    else:
        with without_zero3():
            loading = _ShardingLoad(init)
            with Coordinator(compat.group_of_init(init)).vote("from_pretrained", keep_error_type=True) as vote:
                _check_arguments(kwargs, init.dtype)
                model, report = loading.load(lambda: load(dtype=init.dtype))
                vote.must_match |= loading.to_compare
            loading.shard_model(model)
            if asks_for_block(deepspeed_config()):
                note_block(model, True)
            # transformers chose its hub kernels while the model was on the host.
            if getattr(model, "use_kernels", False):
                model.set_use_kernels(True)
    return (model, report) if wants_report else model


def _was_loaded(param: torch.Tensor) -> bool:
    return getattr(param, "_is_hf_initialized", False)


def _check_arguments(kwargs: dict[str, Any], dtype: torch.dtype) -> None:
    for key in _OTHER_PLACEMENTS:
        if kwargs.get(key) is not None:
            raise ConfigError(f"ZeRO-3 places the model, so from_pretrained cannot also take {key}")
    asked = kwargs.get("dtype") or kwargs.get("torch_dtype") or "auto"
    if asked not in ("auto", dtype, str(dtype).removeprefix("torch.")):
        warn(f"from_pretrained was given dtype={asked}, and loads in {dtype}, the dtype of the DeepSpeed config")


class _NeedsValues(Exception):
    """Stops a streaming load when the model's code reads the values of a placeholder."""


class _ShardingLoad:
    """Loads and shards one model, and owns this rank's shards in between. See Note [Plain load]."""

    def __init__(self, init: compat.ZeroInit) -> None:
        self._init, self._group = init, compat.group_of_init(init)
        self._streaming = True
        self.to_compare: ToCompare = {}
        self._forget()

    def load(self, load: Callable[[], _Loaded]) -> _Loaded:
        random_state = torch.get_rng_state()
        with (
            register_module_module_registration_hook(self._on_module),
            register_module_parameter_registration_hook(self._on_parameter),  # type: ignore[arg-type]
            _environment("HF_DEACTIVATE_ASYNC_LOAD", "1"),  # or transformers' threads would read all tensors ahead
        ):
            try:
                model, report = load()
            except Exception:
                if self._streaming:
                    raise
            if not self._streaming:  # also if the model's code caught the error
                warn("this model computes with its weights while it loads, so each rank holds them whole on the host")
                self._forget()
                torch.set_rng_state(random_state)
                model, report = load()
        if getattr(model, "hf_quantizer", None) is not None:
            raise UnsupportedError("a quantized model cannot be sharded while it loads; use its own from_pretrained")
        self._replace_stand_ins(model)
        return model, report

    def shard_model(self, model: nn.Module) -> None:
        """Hands the parameters to ``zero.Init`` one at a time, and moves the buffers. Call it on every rank."""
        init = self._init
        offloaded = init.remote_device != init.local_device  # DeepSpeed offloads parameters in one dtype
        kept = set() if offloaded else compat.kept_in_fp32(model, compat.fp32_setting_of_init(init), init.dtype)
        for param in model.parameters():
            dtype = torch.float32 if param in kept else init.dtype if param.is_floating_point() else param.dtype
            if param in self._shapes:
                param.data = all_gather_shards(param.data, self._shapes.pop(param), self._group)
            param.data = param.data.to(init.local_device, dtype).contiguous()
            compat.shard_with_init(init, param)
        for buffer in model.buffers():
            buffer.data = broadcast(buffer, self._group)
        compat.finish_init(init)

    def _forget(self) -> None:
        self._models: dict[PreTrainedModel, None] = {}
        self._tie_owners: set[nn.Module] | None = None
        self._whole: set[nn.Parameter] = set()
        self._samples: dict[torch.Tensor, str] = {}
        self._shapes: dict[nn.Parameter, torch.Size] = {}

    def _on_module(self, parent: nn.Module, _name: str, _child: nn.Module) -> None:
        if isinstance(parent, PreTrainedModel) and parent not in self._models:
            self._models[parent] = None
            # The modules that the DeepSpeed config names in keep_in_fp32_modules must not be rounded while they load.
            if (named := compat.fp32_setting_of_init(self._init)) and not isinstance(named, str):
                parent._keep_in_fp32_modules_strict = [*(parent._keep_in_fp32_modules_strict or ()), *named]

    def _on_parameter(self, owner: nn.Module, _name: str, param: nn.Parameter) -> nn.Parameter | None:
        if not self._streaming or not _was_loaded(param) or isinstance(param, StandIn) or param in self._whole:
            return None
        # Keep vectors whole, since they are small, and tied tensors, since transformers compares their values.
        if param.dim() < 2 or type(param) is not nn.Parameter or owner in self._owners_of_ties():
            self._whole.add(param)
            return None
        shard = shard_of(param, dist.get_rank(self._group), dist.get_world_size(self._group))
        self._samples[shard] = _sample(param)
        stand_in = nn.Parameter(StandIn(shard, self._refuse_values, shape=param.shape), param.requires_grad)
        stand_in._is_hf_initialized = True  # type: ignore[attr-defined]
        return stand_in

    def _owners_of_ties(self) -> set[nn.Module]:
        if self._tie_owners is None:
            self._tie_owners = set()
            for model in self._models:
                ties = getattr(model, "all_tied_weights_keys", {})
                paths = {key.rpartition(".")[0] for key in (*ties, *ties.values())}
                modules = model.named_modules(remove_duplicate=False)
                self._tie_owners.update(module for path, module in modules if path in paths)
        return self._tie_owners

    def _refuse_values(self) -> NoReturn:
        self._streaming = False
        raise _NeedsValues

    def _replace_stand_ins(self, model: nn.Module) -> None:
        """Replaces each placeholder by a parameter that holds the shard, and records what the ranks must compare."""
        self.to_compare = {name: f"{list(buffer.shape)} {buffer.dtype}" for name, buffer in model.named_buffers()}
        settled: dict[nn.Parameter, nn.Parameter] = {}
        for name, param in model.named_parameters():
            self.to_compare[name] = f"{list(param.shape)} {param.dtype}"
            if isinstance(param, StandIn):
                # The shards come from each rank's own files, and one node's could be out of date.
                self.to_compare[name] += f" with values #{self._samples[param.source]}"
                settled[param] = nn.Parameter(param.source, param.requires_grad)
                settled[param]._is_hf_initialized = True  # type: ignore[attr-defined]
                self._shapes[settled[param]] = param.shape
        for owner in model.modules():
            for key, held in list(owner._parameters.items()):
                if held in settled:
                    setattr(owner, key, settled[held])
        self._samples.clear()


def _sample(tensor: torch.Tensor) -> str:
    flat = tensor.detach().reshape(-1)
    return digest(flat[:: max(flat.numel() // _SAMPLES, 1) | 1].tolist())


@contextmanager
def _environment(key: str, value: str) -> Iterator[None]:
    before = os.environ.get(key)
    os.environ[key] = value
    try:
        yield
    finally:
        if before is None:
            del os.environ[key]
        else:
            os.environ[key] = before
