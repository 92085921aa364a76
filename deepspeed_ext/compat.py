"""DeepSpeed's private names, behind typed functions and protocols.

Apart from the optimizer subclasses, this is the only module that imports from ``deepspeed.runtime``, or names an
attribute that DeepSpeed does not document. The differences between the supported releases are handled here: by what
is there where a name has come or gone, and by ``is_before`` where the same name behaves differently.

DeepSpeed is imported inside the functions. Reading a checkpoint therefore does not pay for it, and the patches, which
are installed in the middle of DeepSpeed's own import, can use this module.
"""

from __future__ import annotations

import functools
import importlib.util
import inspect
import operator
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, cast

import torch
import torch.distributed as dist
from packaging.specifiers import SpecifierSet
from packaging.version import Version
from torch import nn
from torch.autograd.graph import increment_version
from torch.utils.hooks import RemovableHandle

SUPPORTED_DEEPSPEED = ">=0.18.9,<0.21"
SUPPORTED_TRANSFORMERS = ">=5.6,<6"

# The functions that `patches/table.py` wraps.
PARSE_ZERO_CONFIG = "deepspeed.runtime.config:get_zero_config"
LOG_CONFIG = "deepspeed.runtime.config:DeepSpeedConfig.print_user_config"
CONFIGURE_BATCH_SIZE = "deepspeed.runtime.config:DeepSpeedConfig._configure_train_batch_size"
ENGINE = "deepspeed.runtime.engine:DeepSpeedEngine"
ENGINE_SANITY_CHECK = f"{ENGINE}._do_sanity_check"
ENGINE_CONFIGURE_OPTIMIZER = f"{ENGINE}._configure_optimizer"
ENGINE_BROADCAST_MODEL = f"{ENGINE}._broadcast_model"
ENGINE_16BIT_STATE_DICT = f"{ENGINE}._zero3_consolidated_16bit_state_dict"
ENGINE_FLUSH_COALESCED = f"{ENGINE}._flush_coalesced_reduction_zero12"
ZERO3_LINEAR = "deepspeed.runtime.zero.linear:LinearFunctionForZeroStage3.apply"
TILED_LOSS = "deepspeed.runtime.sequence_parallel.ulysses_sp:TiledFusedLogitsLoss.apply"
GATHERED_PARAMETERS = "deepspeed.runtime.zero.partition_parameters:GatheredParameters"
ZERO_INIT = "deepspeed.runtime.zero.partition_parameters:Init"
READ_HOSTFILE = "deepspeed.launcher.runner:fetch_hostfile"
SHARD_PARAMETER = f"{ZERO_INIT}._zero_init_param"
GATHER_LIST = f"{ZERO_INIT}._allgather_params_coalesced"

# What DeepSpeed's own checkpoints hold beside the client's state.
CHECKPOINT_KEYS = {
    *("module", "buffer_names", "optimizer", "param_shapes", "shared_params", "lr_scheduler", "data_sampler"),
    *("frozen_param_shapes", "frozen_param_fragments", "random_ltd", "skipped_steps", "global_steps", "global_samples"),
    *("dp_world_size", "mp_world_size", "ds_config", "ds_version", "sparse_tensor_module_names"),
    *("checkpoint_parallel_dimensions", "universal_checkpoint_info"),
}

# What wall_clock_breakdown calls the parts of a step.
STEP_TIMER, GATHER_TIMER = "optimizer_step", "optimizer_allgather"

_STAGE3 = "_DeepSpeedZeroOptimizer_Stage3__"
_COORDINATOR = "_PartitionedParameterCoordinator__"

# Our own marks on DeepSpeed's objects. Only some releases keep such a record.
_DESTROYED = "_deepspeed_ext_destroyed"
_GATHERED_DEPTH = "_deepspeed_ext_gathered_depth"


# The members that we use. Other modules keep to those that DeepSpeed's users know too.


class Config(Protocol):
    """A ``DeepSpeedConfig``. Its sections have the keys of the config file as attributes."""

    zero_config: Any
    compile_config: Any
    hybrid_engine: Any
    tensor_parallel_config: Any
    gradient_accumulation_steps: int
    optimizer_name: str | None
    load_universal_checkpoint: bool
    torch_autocast_enabled: bool
    torch_autocast_dtype: torch.dtype | None
    _param_dict: dict[str, Any]


class Engine(Protocol):
    """A ``DeepSpeedEngine``."""

    module: nn.Module
    optimizer: Any
    lr_scheduler: Any
    monitor: Any
    mpu: Any
    global_rank: int
    global_steps: int
    global_samples: int
    skipped_steps: int
    micro_steps: int
    seq_data_parallel_group: dist.ProcessGroup

    def gradient_accumulation_steps(self) -> int: ...
    def is_gradient_accumulation_boundary(self) -> bool: ...
    def use_node_local_storage(self) -> bool: ...
    def destroy(self) -> None: ...


class _Engine(Engine, Protocol):
    _config: Config
    client_optimizer: Any
    _running_engine_backward: bool
    _configure_basic_optimizer: Callable[[list[Any]], torch.optim.Optimizer]
    enable_backward_allreduce: bool
    engine_timers: Any
    gradient_average: bool
    has_moe_layers: bool
    inside_no_sync_ctxt: bool
    sequence_parallel_size: int
    timers: Any
    module_forward_pre_hook: RemovableHandle
    module_forward_post_hook: RemovableHandle
    mp_world_size: int
    loaded_checkpoint_dp_world_size: int
    loaded_checkpoint_mp_world_size: int
    training_dataloader: Any
    random_ltd_scheduler: Any

    def _configure_zero_optimizer(self, optimizer: torch.optim.Optimizer) -> Any: ...
    def _do_optimizer_sanity_check(self, optimizer: torch.optim.Optimizer) -> str | None: ...
    def _backward_prologue(self) -> None: ...
    def get_data_types(self) -> tuple[torch.dtype, torch.dtype]: ...
    def _stop_timers(self, names: list[str]) -> None: ...
    def curriculum_learning_enabled(self) -> bool: ...
    def random_ltd_enabled(self) -> bool: ...
    def torch_autocast_enabled(self) -> bool: ...
    def torch_autocast_dtype(self) -> torch.dtype: ...
    def torch_autocast_lower_precision_safe_modules(self) -> list[str] | None: ...


class ZeroOptimizer(Protocol):
    """A ZeRO optimizer of any stage."""

    module: nn.Module
    optimizer: torch.optim.Optimizer
    dp_process_group: dist.ProcessGroup
    dtype: torch.dtype
    communication_data_type: torch.dtype
    loss_scaler: LossScaler
    master_weights_and_grads_dtype: torch.dtype
    param_names: dict[nn.Parameter, str]
    torch_autocast_enabled: bool

    def get_param_comm_dtype(self, param: nn.Parameter) -> torch.dtype: ...


class Stage3Optimizer(ZeroOptimizer, Protocol):
    """A ``DeepSpeedZeroOptimizer_Stage3``."""

    sub_group_size: float
    offload_optimizer: bool
    offload_optimizer_pin_memory: bool

    def checkpoint_event_prologue(self) -> None: ...
    def checkpoint_event_epilogue(self) -> None: ...


class _Stage3Optimizer(Stage3Optimizer, Protocol):
    averaged_gradients: dict[int, list[torch.Tensor]]
    contiguous_gradients: bool
    fp16_groups: list[list[nn.Parameter]]
    grad_position: dict[int, Any]
    gradient_accumulation_dtype: torch.dtype
    ipg_buckets: dict[torch.dtype, Any]
    is_gradient_accumulation_boundary: bool | Callable[[], bool]
    offloaded_states: set[str]
    parameter_offload: Any
    persistent_parameters: list[_ZeroParameter]
    reduce_and_partition_stream: Any
    reduce_bucket_size: int
    sequence_parallel_size: int
    swap_optimizer: bool

    def _get_fp32_opt_state_partition(self, param: nn.Parameter, release_swap_buffers: bool) -> Any: ...
    def _get_param_coordinator(self) -> Any: ...
    def get_param_id(self, param: nn.Parameter) -> int: ...
    def reduce_ready_partitions_and_remove_grads(self, param: torch.Tensor) -> None: ...
    def reenter_backward_if_needed(self) -> None: ...
    def should_refresh_expected_hook_count(self) -> bool: ...
    def update_hook_state_and_maybe_run_epilogue(self, expected: int) -> None: ...


class LossScaler(Protocol):
    dynamic: bool


class ZeroInit(Protocol):
    """A ``deepspeed.zero.Init``."""

    dtype: torch.dtype
    local_device: torch.device
    remote_device: torch.device | str


if TYPE_CHECKING:

    class _ZeroParameter(nn.Parameter):
        """A parameter with the attributes that ZeRO-3 adds."""

        _z3_optimizer: Stage3Optimizer | None
        ds_active_sub_modules: set[int]
        ds_id: int
        ds_numel: int
        ds_persist: bool
        ds_process_group: dist.ProcessGroup
        ds_secondary_tensor: torch.Tensor | None
        ds_shape: torch.Size
        ds_status: Any
        ds_tensor: Any
        ds_z3_leaf_module: nn.Module
        convert_to_zero_parameters: Callable[[list[nn.Parameter]], None]
        partition: Callable[[], None]


def is_supported() -> bool:
    import deepspeed

    return is_in_range(deepspeed.__version__, SUPPORTED_DEEPSPEED)


def is_before(release: str) -> bool:
    """Whether the installed DeepSpeed is older. A build from its main branch counts as the release that it names."""
    import deepspeed

    return is_in_range(deepspeed.__version__, f"<{release}")


@functools.cache
def is_in_range(version: str, versions: str) -> bool:
    return SpecifierSet(versions).contains(Version(version).base_version)


def _engine(engine: Engine) -> _Engine:
    return cast("_Engine", engine)


def _zero(zero: Stage3Optimizer) -> _Stage3Optimizer:
    return cast("_Stage3Optimizer", zero)


def _param(param: torch.Tensor) -> _ZeroParameter:
    return cast("_ZeroParameter", param)


@contextmanager
def _rebound(owner: Any, name: str, value: object) -> Iterator[None]:
    """Give a module or an instance another attribute inside the block."""
    own = vars(owner)
    before = {name: own[name]} if name in own else {}
    own[name] = value
    try:
        yield
    finally:
        del own[name]
        own.update(before)


def _device() -> str:
    from deepspeed.accelerator import get_accelerator

    return get_accelerator().current_device_name()


# The config


def zero_config_class() -> type:
    """The pydantic model of ``zero_optimization``."""
    from deepspeed.runtime.zero.config import DeepSpeedZeroConfig

    return DeepSpeedZeroConfig


def parse_config(settings: dict[str, Any]) -> Config:
    from deepspeed.runtime.config import DeepSpeedConfig

    return DeepSpeedConfig(settings)


def config_of(engine: Engine) -> Config:
    return _engine(engine)._config


def offloads_optimizer(engine: Engine) -> bool:
    settings = config_of(engine).zero_config.offload_optimizer
    return settings is not None and settings.device != "none"


def optional_setting(config: Config, path: str) -> Any:
    """An attribute that only some releases have, such as ``zero_config.reflow``, or None."""
    try:
        return operator.attrgetter(path)(config)
    except AttributeError:
        return None


def config_dict(config: Config) -> dict[str, Any]:
    """The config as the user gave it."""
    return config._param_dict


def with_config_dict(config: Config, settings: dict[str, Any]) -> AbstractContextManager[None]:
    return _rebound(config, "_param_dict", settings)


def kept_in_fp32(model: nn.Module, setting: str | list[str] | None, dtype: torch.dtype) -> set[torch.Tensor]:
    """The tensors that ``data_types.keep_in_fp32_modules`` exempts from the cast to ``dtype``."""
    if not keeps_parameters_in_fp32():
        return set()
    from deepspeed.runtime.keep_in_fp32 import keep_in_fp32_pattern, tensors_to_keep_in_fp32

    pattern = keep_in_fp32_pattern(model, setting, dtype)
    return set() if pattern is None else {tensor for _, tensor, _ in tensors_to_keep_in_fp32(model, pattern)}


def keeps_parameters_in_fp32() -> bool:
    """At first the setting did not exist, and then it was for buffers alone."""
    name = "deepspeed.runtime.keep_in_fp32"
    return bool(importlib.util.find_spec(name)) and hasattr(importlib.import_module(name), "tensors_to_keep_in_fp32")


def forward_to_other_nodes(prefix: str) -> None:
    """Make the launcher pass on the environment variables whose names begin so."""
    from deepspeed.launcher.runner import EXPORT_ENVS

    if prefix not in EXPORT_ENVS:
        EXPORT_ENVS.append(prefix)


# Telling DeepSpeed's objects apart


def is_engine(candidate: object) -> bool:
    from deepspeed import DeepSpeedEngine

    return isinstance(candidate, DeepSpeedEngine)


def is_pipeline(engine: Engine) -> bool:
    from deepspeed import PipelineEngine

    return isinstance(engine, PipelineEngine)


def is_optimizer_wrapper(candidate: object) -> bool:
    """Whether it is one of DeepSpeed's optimizers that keep master weights: ZeRO's, or a mixed-precision one."""
    from deepspeed.runtime.base_optimizer import DeepSpeedOptimizer

    return isinstance(candidate, DeepSpeedOptimizer)


def as_stage3_optimizer(candidate: object) -> Stage3Optimizer | None:
    from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3

    return candidate if isinstance(candidate, DeepSpeedZeroOptimizer_Stage3) else None


def is_inference_only(optimizer: object) -> bool:
    """Whether it is what an engine holds when it was given no optimizer: at stage 3, or at stage 0 in bf16."""
    from deepspeed.runtime.zero.parameter_offload import DeepSpeedZeRoOffload

    return isinstance(optimizer, DeepSpeedZeRoOffload) or not getattr(optimizer, "using_real_optimizer", True)


def optimizer_of_parameter(param: torch.Tensor) -> ZeroOptimizer | None:
    zero = getattr(param, "_z3_optimizer", None) or getattr(vars(param).get("get_full_hp_param"), "zero", None)
    return None if zero is None or is_destroyed(zero) else zero


def optimizer_of(model: nn.Module) -> ZeroOptimizer | None:
    """The ZeRO-3 optimizer, or ours at a lower stage, that trains the model or one that it is a part of."""
    # The first parameter may be a new one, which no engine knows yet.
    return next(filter(None, map(optimizer_of_parameter, model.parameters())), None)


def has_masters_below_stage3(model: nn.Module) -> bool:
    return any(hasattr(param, "_hp_mapping") for param in model.parameters())


def optimizer_below_stage3(model: nn.Module) -> object | None:
    """The ZeRO-1 or ZeRO-2 optimizer that trains the model."""
    return next(filter(None, (getattr(param, "_zero_optimizer", None) for param in model.parameters())), None)


# The engine


@contextmanager
def building_optimizers(
    engine: Engine,
    wrap_basic: Callable[[Callable[[list[Any]], torch.optim.Optimizer]], Callable[[list[Any]], torch.optim.Optimizer]],
    build_zero: Callable[[torch.optim.Optimizer], object],
) -> Iterator[None]:
    """Inside the block, the engine builds the config's optimizer through ``wrap_basic``, and ZeRO's by the other."""
    check = _engine(engine)._do_optimizer_sanity_check

    def choose_zero(optimizer: torch.optim.Optimizer) -> str:
        """DeepSpeed has other classes for stage 0, and for stage 1 with bf16 weights and fp32 gradients."""
        if config_of(engine).zero_config.stage:
            check(optimizer)
        return "zero_optimization"

    with (
        _rebound(engine, "_do_optimizer_sanity_check", choose_zero),
        _rebound(engine, "_configure_basic_optimizer", wrap_basic(_engine(engine)._configure_basic_optimizer)),
        _rebound(engine, "_configure_zero_optimizer", build_zero),
    ):
        yield


def build_stage3_optimizer(engine: Engine, optimizer: torch.optim.Optimizer, subclass: type) -> Any:
    """Let the engine build its ZeRO-3 optimizer, with its own arguments, as an instance of ``subclass``."""
    # The engine imports this module lazily, and it must not find our class under the name of its base.
    import deepspeed.runtime.superoffload.superoffload_stage3  # noqa: F401
    from deepspeed.runtime.zero import stage3

    # Older constructors take the model's dtype from the first parameter, and there may be none. They empty the groups.
    group = optimizer.param_groups[0]
    given, group["params"] = group["params"], [torch.empty(0, dtype=data_types(engine)[0])]
    try:
        with _rebound(stage3, "DeepSpeedZeroOptimizer_Stage3", subclass):
            zero = type(_engine(engine))._configure_zero_optimizer(_engine(engine), optimizer)
    except BaseException:
        group["params"] = given
        raise
    zero.torch_autocast_enabled = _engine(engine).torch_autocast_enabled()
    return zero


def broadcasts_scalars() -> bool:
    """One release views each parameter as bytes for that, which torch refuses for one without dimensions."""
    return is_before("0.19.8") or not is_before("0.19.9")


def is_given_an_optimizer(engine: Engine) -> bool:
    """By ``initialize`` or by the config. It can be asked before the optimizer is built."""
    return _engine(engine).client_optimizer is not None or config_of(engine).optimizer_name is not None


def remove_engine_hooks(engine: Engine) -> None:
    for name in ("module_forward_pre_hook", "module_forward_post_hook"):
        if handle := vars(engine).get(name):
            handle.remove()


def detach_stage3_optimizer(zero: Stage3Optimizer) -> None:
    """Take away what still ties the model to a destroyed optimizer. The newer releases have done so."""
    from deepspeed.runtime.zero.parameter_offload import FWD_MODULE_STACK

    if hasattr(_zero(zero).parameter_offload, "_has_fwd_stack_entry"):
        return
    if zero.module in FWD_MODULE_STACK:
        FWD_MODULE_STACK.remove(zero.module)
    for param in zero.module.parameters():
        if getattr(param, "_z3_optimizer", None) is zero:
            _param(param)._z3_optimizer = None


def mark_destroyed(engine: Engine) -> None:
    for owner in (engine, vars(engine).get("optimizer")):
        if is_engine(owner) or is_optimizer_wrapper(owner):
            vars(owner)[_DESTROYED] = True


def is_destroyed(owner: Engine | ZeroOptimizer) -> bool:
    return _DESTROYED in vars(owner)


def engine_backward(
    backward: Callable, engine: Engine, loss: Any, retain_graph: bool = False, scale_wrt_gas: bool = True
) -> Any:
    """``backward`` is ``DeepSpeedEngine.backward``.

    Older releases average the micro-batches by hooks on the model's outputs, and so miss a term of the loss that
    bypasses those, such as a penalty on the weights. After an error they also believe that backward is still running.
    """
    if "_scale_wrt_gas" not in vars(engine):
        return backward(engine, loss, retain_graph, scale_wrt_gas)
    if scale_wrt_gas and torch.is_tensor(loss):
        loss = loss / engine.gradient_accumulation_steps()
    try:
        return backward(engine, loss, retain_graph, False)
    finally:
        vars(engine).update(_scale_wrt_gas=True, _running_engine_backward=False)


def stop_averaging_at_outputs(engine: Engine) -> None:
    """The engine's hooks on the model's outputs no longer divide by the number of micro-batches."""
    vars(engine)["_backward_prologue_per_tensor"] = lambda gradient: gradient


def begin_backward(engine: Engine) -> None:
    _engine(engine)._backward_prologue()


def abandon_step(engine: Engine) -> None:
    """Undo what ``engine.step`` did before the optimizer raised, so that it can be called again."""
    private = _engine(engine)
    private._stop_timers([name for name in private.engine_timers.step_timers if private.timers(name).started_])
    vars(engine)["_running_engine_step"] = False


def stateful_members(engine: Engine) -> dict[str, Any]:
    """The engine's objects that have a ``state_dict`` of their own, by their keys in DeepSpeed's checkpoints."""
    private = _engine(engine)
    samples = private.training_dataloader is not None and private.curriculum_learning_enabled()
    found = {
        "lr_scheduler": engine.lr_scheduler,
        "random_ltd": private.random_ltd_scheduler if private.random_ltd_enabled() else None,
        "data_sampler": private.training_dataloader.data_sampler if samples else None,
    }
    return {name: member for name, member in found.items() if member is not None}


def after_scheduler_is_built(engine: Any, action: Callable[[], None]) -> None:
    """Call it while the engine's constructor builds the optimizer."""

    def configure_and_act() -> None:
        del engine._configure_lr_scheduler
        engine._configure_lr_scheduler()
        action()

    engine._configure_lr_scheduler = configure_and_act


def record_loaded_world_size(engine: Engine, world_size: int) -> None:
    private = _engine(engine)
    private.loaded_checkpoint_dp_world_size = world_size
    private.loaded_checkpoint_mp_world_size = private.mp_world_size


# The update

_SCALER_FIELDS = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


def loss_scaler_state(scaler: LossScaler) -> dict[str, Any] | None:
    """A static scale is a setting, so it has no state."""
    return {field: getattr(scaler, field) for field in _SCALER_FIELDS} if scaler.dynamic else None


def stage0_loss_scaler_state(saved: Mapping[str, Any]) -> dict[str, Any] | None:
    """From the ``state_dict`` of plain DeepSpeed's optimizer. In older releases it has no hysteresis."""
    if not saved.get("dynamic_loss_scale"):
        return None
    return {field: ({"cur_hysteresis": 1} | dict(saved))[field] for field in _SCALER_FIELDS}


def restore_loss_scaler(scaler: LossScaler, saved: Mapping[str, Any] | None) -> None:
    if saved is not None and scaler.dynamic:
        for field in _SCALER_FIELDS:
            setattr(scaler, field, saved[field])


def norm_dtype() -> torch.dtype:
    """Double precision, where the device has it."""
    from deepspeed.runtime.zero import utils

    return utils.get_norm_dtype() if hasattr(utils, "get_norm_dtype") else torch.float64


def master_dtype(zero: Any, engine: Any, offloads: bool, require_cpu_adam: Callable[[], None]) -> torch.dtype:
    """Let a ZeRO optimizer check and record the settings for 16-bit masters, as DeepSpeed's constructors do."""
    settings = {
        "fp16_master_weights_and_gradients": engine.fp16_master_weights_and_gradients(),
        "bf16_master_weights_and_gradients": engine.bf16_master_weights_and_gradients(),
        "bf16_optimizer_states": engine.bf16_optimizer_states(),
        "offload_enabled": offloads,
    }
    names = inspect.signature(zero._configure_master_weights).parameters
    return zero._configure_master_weights(
        **{name: require_cpu_adam if name.endswith("_validator") else settings[name] for name in names}
    )


def scales_in_kernel(optimizer: torch.optim.Optimizer) -> bool:
    """Whether the optimizer's ``step`` takes a ``grad_scale``."""
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    return type(optimizer) is DeepSpeedCPUAdam and getattr(optimizer, "grad_scale_supported", bool)()


# Pinned memory


def pinned_empty(numel: int, dtype: torch.dtype) -> torch.Tensor:
    from deepspeed.accelerator import get_accelerator

    if hasattr(get_accelerator(), "pin_empty"):
        return get_accelerator().pin_empty(numel, dtype=dtype)
    return get_accelerator().pin_memory(torch.empty(numel, dtype=dtype, device="cpu"))


def unpin(buffer: torch.Tensor) -> None:
    """A release that cannot be asked to pins only through torch, which unpins what is freed."""
    from deepspeed.accelerator import get_accelerator

    if hasattr(get_accelerator(), "unpin_memory"):
        get_accelerator().unpin_memory(buffer)


# Parameters under ZeRO-3


class Partition(NamedTuple):
    """The ranks over which a tensor is sharded, and this rank's place among them."""

    rank: int
    world_size: int
    group: dist.ProcessGroup | None = None


def is_sharded(param: torch.Tensor) -> bool:
    return hasattr(param, "ds_id")


def id_of(param: torch.Tensor) -> int:
    """A number that is the same on every rank."""
    return _param(param).ds_id


def full_shape(param: torch.Tensor) -> torch.Size:
    """The shape of the whole tensor, whether ZeRO-3 has partitioned it or not."""
    return torch.Size(getattr(param, "ds_shape", param.shape))


def partition_of(param: torch.Tensor) -> Partition:
    group = _param(param).ds_process_group
    return Partition(dist.get_rank(group), dist.get_world_size(group), group)


def local_weights(param: torch.Tensor) -> torch.Tensor:
    """This rank's flat shard, with its padding. For a parameter that is not sharded, the parameter."""
    return getattr(param, "ds_tensor", param)


def is_quantized_or_on_nvme(param: torch.Tensor) -> bool:
    shard = _param(param).ds_tensor
    return getattr(shard, "ds_quant_scale", None) is not None or shard.final_location == "nvme"


def is_persistent(param: torch.Tensor) -> bool:
    return _param(param).ds_persist


def is_released(param: torch.Tensor) -> bool:
    """Whether the parameter is neither gathered nor being gathered."""
    return _param(param).ds_status._name_ == "NOT_AVAILABLE"


def is_in_flight(param: torch.Tensor) -> bool:
    return _param(param).ds_status._name_ == "INFLIGHT"


def is_in_use(param: torch.Tensor) -> bool:
    """Whether a module is running with the parameter, or it is being prefetched."""
    return is_in_flight(param) or bool(_param(param).ds_active_sub_modules)


def is_inside_gathered_parameters(param: torch.Tensor) -> bool:
    return _GATHERED_DEPTH in vars(param)


def count_gathered_parameters(context: Any, change: int) -> None:
    """Record that a ``GatheredParameters`` has been entered (1) or left (-1)."""
    for param in parameters_to_gather(context):
        if (depth := vars(param).pop(_GATHERED_DEPTH, 0) + change) > 0:
            vars(param)[_GATHERED_DEPTH] = depth


@torch.inference_mode(False)
def release(param: torch.Tensor) -> None:
    """Free the gathered copy. The shard is not written. Under hpZ, a secondary shard is made if there is none."""
    _param(param).partition()


@torch.inference_mode(False)
def free(param: torch.Tensor) -> None:
    """``release``, with no secondary shard."""
    from deepspeed.runtime.zero.partition_parameters import free_param

    free_param(param)


def has_secondary_shard(param: torch.Tensor) -> bool:
    return _param(param).ds_secondary_tensor is not None


def drop_secondary_shard(param: torch.Tensor) -> None:
    _param(param).ds_secondary_tensor = None


def set_gathered(param: torch.Tensor, whole: torch.Tensor) -> None:
    """Give a released parameter a gathered copy that DeepSpeed did not make."""
    from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus

    param.data = whole
    _param(param).ds_status = ZeroParamStatus.AVAILABLE


def drop_copies(param: torch.Tensor) -> None:
    """Drop the gathered copy, unless it is in use, and hpZ's secondary shard."""
    if not is_released(param) and not is_in_use(param):
        release(param)
    drop_secondary_shard(param)


def write_shard(param: torch.Tensor, values: torch.Tensor) -> None:
    """Overwrite this rank's shard of a released parameter."""
    _param(param).ds_tensor.copy_(values)
    _param(param).ds_secondary_tensor = None
    increment_version(param)  # as in PyTorch, a backward that needs the old values must fail


def shard_again(param: torch.Tensor, whole: torch.Tensor) -> None:
    """Give a sharded parameter new values, of any shape."""
    from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus

    zero = _param(param)
    zero.data = whole
    zero.ds_shape, zero.ds_numel = whole.shape, whole.numel()
    zero.ds_tensor = zero.ds_secondary_tensor = None
    zero.ds_status = ZeroParamStatus.AVAILABLE
    zero.partition()


def leaf_module_of(param: torch.Tensor) -> nn.Module | None:
    return getattr(param, "ds_z3_leaf_module", None)


# zero.Init


def enclosing_init() -> ZeroInit | None:
    """The ``zero.Init`` whose ``with`` block the caller is in."""
    from deepspeed.runtime.zero import partition_parameters

    init = partition_parameters.top_level_context
    return init if init is not None and init.patched else None


@contextmanager
def outside_init() -> Iterator[None]:
    """Inside the block, new modules stay whole and new tensors keep their dtype and device."""
    from deepspeed.runtime.zero import partition_parameters

    if enclosing_init() is None:
        yield
        return
    partition_parameters.shutdown_init_context()
    try:
        yield
    finally:
        partition_parameters.restore_init_context()


def group_of_init(init: ZeroInit) -> dist.ProcessGroup:
    return cast(Any, init).ds_process_group


def fp32_setting_of_init(init: ZeroInit) -> str | list[str] | None:
    """The config's ``keep_in_fp32_modules``."""
    return getattr(init, "keep_in_fp32_modules", None)


def shard_with_init(init: ZeroInit, param: nn.Parameter) -> None:
    """Broadcast the first rank's values, and shard them. Call it on every rank."""
    cast(Any, init)._convert_to_zero_parameters([param])


def record_as_scalar(param: nn.Parameter) -> None:
    _param(param).ds_shape = torch.Size()


def finish_init(init: ZeroInit) -> None:
    """Leave behind what the ``with`` block would have."""
    from deepspeed.runtime.zero.linear import zero3_linear_wrap
    from deepspeed.runtime.zero.partition_parameters import InsertPostInitMethodToModuleSubClasses as Base

    if not cast(Any, init).mem_efficient_linear:
        return
    if hasattr(init, "_enable_mem_efficient_linear"):
        init._enable_mem_efficient_linear()
    elif not hasattr(Base, "linear_bk"):
        Base.linear_bk, nn.functional.linear = nn.functional.linear, zero3_linear_wrap


def gathers_lists_safely(params: list[nn.Parameter]) -> bool:
    """Whether ``GatheredParameters`` can be trusted with these together.

    Older releases wait only for the last of the all-gathers, which gloo does not finish in order, and the oldest give
    every buffer the dtype of the first.
    """
    if len(params) < 2 or not is_before("0.19.8"):
        return True
    one_dtype = len({local_weights(param).dtype for param in params}) == 1
    return one_dtype and "gloo" not in dist.get_backend(_param(params[0]).ds_process_group)


# Gradient reduction under ZeRO-3


def gradient_dtype(zero: Stage3Optimizer, param: nn.Parameter) -> torch.dtype:
    return torch.float32 if _is_kept_in_fp32(zero, param) else _zero(zero).gradient_accumulation_dtype


def _is_kept_in_fp32(zero: ZeroOptimizer, param: nn.Parameter) -> bool:
    return is_sharded(param) and local_weights(param).dtype == torch.float32 != zero.dtype


def set_gradient_partitions(zero: Stage3Optimizer, slots: Mapping[nn.Parameter, torch.Tensor]) -> None:
    """Show DeepSpeed these parameters as the ones that train, with their reduced gradients in ``slots``.

    The parameters become one sub-group. The other lists of sub-groups stay empty, since only DeepSpeed's own step and
    checkpoints read them.
    """
    private = _zero(zero)
    private.fp16_groups = [list(slots)] if slots else []
    private.averaged_gradients = {}  # views of the old slots
    setattr(zero, f"{_STAGE3}param_id_to_grad_partition", {_param(param).ds_id: slot for param, slot in slots.items()})


def fit_reduce_buckets(zero: Stage3Optimizer, params: Iterable[nn.Parameter]) -> None:
    """Keep one bucket for each dtype that these are sent in, no larger than they need."""
    from deepspeed.runtime.zero.stage3 import IPGBucketZ3

    private = _zero(zero)
    sizes: dict[torch.dtype, int] = defaultdict(int)
    for param in params:
        sizes[private.get_param_comm_dtype(param)] += _param(param).ds_numel
    for dtype in private.ipg_buckets.keys() - sizes.keys():
        del private.ipg_buckets[dtype]
    for dtype, size in sizes.items():
        bucket = private.ipg_buckets.setdefault(dtype, IPGBucketZ3())
        # DeepSpeed always allocates reduce_bucket_size, 1 GB by default, however little trains.
        size = min(size, private.reduce_bucket_size)
        if private.contiguous_gradients and (bucket.buffer is None or bucket.buffer.numel() != size):
            bucket.buffer = None
            bucket.buffer = torch.empty(size, dtype=dtype, device=_device())


def queue_for_reduction(zero: Stage3Optimizer, param: torch.Tensor) -> None:
    """Put the parameter's gradient into its bucket, which is reduced when it is full."""
    _zero(zero).reduce_ready_partitions_and_remove_grads(param)


def is_gradient_complete(param: torch.Tensor) -> bool:
    """A module that runs its backward in tiles says no until the last."""
    return getattr(param, "ds_grad_is_ready", True)


def add_to_bucket(zero: Stage3Optimizer, param: nn.Parameter, may_overfill: bool) -> None:
    """If the gradient does not fit, the bucket is reduced first, or else overfilled."""
    from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3

    if may_overfill:
        (getattr(zero, "_add_grad_to_ipg_bucket", None) or getattr(zero, f"{_STAGE3}add_grad_to_ipg_bucket"))(param)
    else:
        DeepSpeedZeroOptimizer_Stage3.reduce_independent_p_g_buckets_and_remove_grads(zero, param)


def is_bucket_overfull(zero: Stage3Optimizer, param: nn.Parameter) -> bool:
    bucket = _zero(zero).ipg_buckets[communication_dtype(zero, param)]
    return bucket.elements > (reduce_bucket_size(zero) if bucket.buffer is None else bucket.buffer.numel())


def reduce_bucket_size(zero: Stage3Optimizer) -> int:
    return _zero(zero).reduce_bucket_size


def communication_dtype(zero: ZeroOptimizer, param: nn.Parameter) -> torch.dtype:
    """Older releases would ask whether any engine of the process has used ``torch_autocast``."""
    from deepspeed.runtime.torch_autocast import get_comm_dtype

    if _is_kept_in_fp32(zero, param):
        return torch.float32
    return get_comm_dtype(param) if zero.torch_autocast_enabled else zero.communication_data_type


def is_last_micro_batch(zero: Stage3Optimizer) -> bool:
    boundary = _zero(zero).is_gradient_accumulation_boundary
    return boundary() if callable(boundary) else boundary


def gradient_divisor(zero: Stage3Optimizer) -> float:
    """Gradients are averaged over the data-parallel ranks, and summed over those that share a sequence."""
    sharing = _zero(zero).sequence_parallel_size if reduces_alike_in_every_bucket() else 1
    return dist.get_world_size(zero.dp_process_group) / sharing


def sequence_parallel_size(engine: Engine) -> int:
    """It can be asked before the engine has made its process groups."""
    from deepspeed.utils import groups

    with _rebound(groups, "mpu", engine.mpu or groups.mpu):
        return groups._get_sequence_parallel_world_size()


def reduces_over_whole_mesh(engine: Any) -> bool:
    """Given ``mesh_param``, older releases leave the ranks of a sequence out of ZeRO's group, and they drift apart."""
    from deepspeed.utils import groups

    if engine.mesh_device is None or engine.mpu is not None:
        return True
    return dist.get_world_size(groups._get_sequence_data_parallel_group()) == engine.mesh_device.size()


def reduces_alike_in_every_bucket() -> bool:
    """Whether ZeRO-3's reduce-scatter agrees with the all-reduce that it uses for ``reduce_scatter: false``.

    In older releases the first averages over the ranks of a sequence where the second sums, and either may forget to
    undo ``gradient_predivide_factor``.
    """
    return not is_before("0.20.2")


@contextmanager
def on_reduce_stream(zero: Stage3Optimizer, operand: torch.Tensor) -> Iterator[None]:
    """The block runs on the stream of DeepSpeed's reductions, once the present one has made ``operand``."""
    from deepspeed.accelerator import get_accelerator

    accelerator, stream = get_accelerator(), _zero(zero).reduce_and_partition_stream
    if not accelerator.resolves_data_dependency():
        stream.wait_stream(accelerator.current_stream())
    with accelerator.stream(stream):
        yield
        if not accelerator.is_synchronized_device():
            operand.record_stream(accelerator.current_stream())


def reduce_buckets(zero: Stage3Optimizer) -> None:
    from deepspeed.runtime.torch_autocast import sort_dtypes

    for dtype in sort_dtypes(_zero(zero).ipg_buckets):
        getattr(zero, f"{_STAGE3}reduce_and_partition_ipg_grads")(dtype)


def clear_gradients(zero: Stage3Optimizer) -> None:
    """Empty DeepSpeed's buckets and ``param.grad``, and let it begin a window."""
    from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3

    for bucket in _zero(zero).ipg_buckets.values():
        bucket.clear_params()
    for params in _zero(zero).fp16_groups:
        for param in params:
            param.grad = None
    DeepSpeedZeroOptimizer_Stage3.zero_grad(zero)


def wait_for_reduction(zero: Stage3Optimizer) -> None:
    from deepspeed.accelerator import get_accelerator

    if not get_accelerator().resolves_data_dependency():
        _zero(zero).reduce_and_partition_stream.synchronize()


def run_as_gradient_hook(
    zero: Stage3Optimizer, reduce: Callable[[], None], params: list[nn.Parameter], leaf_count: int
) -> None:
    """Call ``reduce``, and keep the count of hooks by which DeepSpeed finds the end of a plain ``loss.backward()``."""
    from deepspeed.runtime.utils import count_used_parameters_in_backward

    private = _zero(zero)
    recount = private.should_refresh_expected_hook_count()
    private.reenter_backward_if_needed()
    reduce()
    expected = count_used_parameters_in_backward(params) + leaf_count if recount else 0
    private.update_hook_state_and_maybe_run_epilogue(expected)


# Gathering under ZeRO-3


class GatherLimits(NamedTuple):
    """The config's ``stage3_*`` limits, in elements."""

    live: int
    prefetch: int
    reuse_distance: int


def gather_limits(config: Config) -> GatherLimits:
    zero = config.zero_config
    return GatherLimits(int(zero.max_live_parameters), int(zero.prefetch_bucket_size), int(zero.max_reuse_distance))


class AllGather:
    """DeepSpeed's coalesced all-gather, on its stream and with its events, for any parameters."""

    def __init__(self, zero: Stage3Optimizer) -> None:
        self._coordinator = _zero(zero)._get_param_coordinator()
        self.has_secondary_shards = _zero(zero).parameter_offload.zero_param_parallel_group is not None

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
        """From here on, the present stream may use them."""
        # The coordinator fetches for a module. Its trace stays invalid, so it prefetches nothing of its own.
        named = [("", param) for param in params]
        module = SimpleNamespace(ds_id=-1, named_parameters=lambda recurse: named, ds_external_parameters=tuple)
        in_flight = getattr(self._coordinator, f"{_COORDINATOR}inflight_param_registry")
        handles = [in_flight[param] for _, param in named if param in in_flight]
        self._coordinator.fetch_sub_module(module, forward=True)
        for handle in handles:
            # Its other parameters wait on it too, which in older releases would mark these as gathered once more.
            getattr(handle, "handles", []).clear()
        for _, param in named:
            _param(param).ds_active_sub_modules.discard(module.ds_id)


def fetches_by_all_reduce_correctly() -> bool:
    """Older releases let the padding of one parameter overlap the next."""
    return not is_before("0.19.4")


def take_over_module_hooks(zero: Stage3Optimizer, install: Callable[[], None]) -> None:
    """Remove DeepSpeed's hooks from the model. ``install`` is called when someone, such as TRL, asks for them back."""
    offload = _zero(zero).parameter_offload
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
    offload = _zero(zero).parameter_offload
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


def parameters_to_gather(context: Any) -> list[nn.Parameter]:
    """Those of a ``GatheredParameters``."""
    return context.params if context.enabled else []


def has_modifier_rank(context: Any) -> bool:
    return context.src_rank is not None


def release_all(optimizer: object) -> None:
    """Finish the prefetches and free every gathered copy, if ``optimizer`` is that of a stage 3 engine."""
    offload: Any = getattr(optimizer, "parameter_offload", optimizer)
    if hasattr(offload, "partition_all_parameters"):
        offload.partition_all_parameters()


# Modules and parameters that are added to a model under ZeRO-3


def prepare_new_module(zero: Stage3Optimizer, module: nn.Module) -> None:
    from deepspeed.runtime.zero.parameter_offload import ZeROOrderedDict
    from deepspeed.runtime.zero.partition_parameters import _init_external_params

    # A copy of a hooked module has its hooks.
    offload = _zero(zero).parameter_offload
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


def mark_leaf_modules(model: nn.Module, config: Config) -> None:
    """Apply the config's ``leaf_module`` to the model."""
    from deepspeed.utils.z3_leaf_module import apply_zero_leaf_module_config

    apply_zero_leaf_module_config(model, config.zero_config.leaf_module)


def set_leaf_module(param: nn.Parameter, module: nn.Module) -> None:
    _param(param).ds_z3_leaf_module = module


def sharding_function(model: nn.Module) -> Callable[[list[nn.Parameter]], None]:
    """What shards new parameters as the model's were. It broadcasts the first rank's values."""
    return _param(next(model.parameters())).convert_to_zero_parameters


def register_parameter(zero: Stage3Optimizer, param: nn.Parameter) -> None:
    """Tie a newly sharded parameter to the optimizer, and make it persistent if it is small enough."""
    private, new = _zero(zero), _param(param)
    offload = private.parameter_offload
    new._z3_optimizer = zero
    room = offload.model_persistence_threshold - sum(other.ds_numel for other in private.persistent_parameters)
    new.ds_persist = new.ds_numel <= min(offload.param_numel_persistence_threshold, room)
    if new.ds_persist:
        private.persistent_parameters.append(new)


def unregister_parameters(zero: Stage3Optimizer, removed: set[nn.Parameter]) -> None:
    persistent = _zero(zero).persistent_parameters
    persistent[:] = [param for param in persistent if param not in removed]
    modules = list(zero.module.modules())
    for param in removed:
        _param(param)._z3_optimizer = None
        for module in modules:
            vars(module).get("_external_params", {}).pop(id(param), None)


def reread_parameters(engine: Engine, zero: ZeroOptimizer) -> None:
    """Bring DeepSpeed's table of names, and the dtypes that it sends under autocast, up to date with the model."""
    from deepspeed.runtime.torch_autocast import init_autocast_params

    private = _engine(engine)
    if private.torch_autocast_enabled():
        safe_modules = private.torch_autocast_lower_precision_safe_modules()
        init_autocast_params(engine, private.torch_autocast_dtype(), safe_modules)
    names = zero.param_names
    names.clear()  # in place, because the engine holds the same dict
    names.update((param, name) for name, param in zero.module.named_parameters())


# Stages 0 to 2


def data_types(engine: Engine) -> tuple[torch.dtype, torch.dtype]:
    """Those of the weights, and of the sums of their gradients."""
    return _engine(engine).get_data_types()


def has_expert_parallel_layers(engine: Engine) -> bool:
    return _engine(engine).has_moe_layers


def divisor_of_engine(engine: Engine) -> float:
    """As ``gradient_divisor``, unless the config's ``gradient_allreduce_op`` asks for the sum."""
    private = _engine(engine)
    ranks = dist.get_world_size(engine.seq_data_parallel_group) / private.sequence_parallel_size
    return ranks if private.gradient_average else 1


def is_reduction_due(engine: Engine) -> bool:
    return config_of(engine).zero_config.stage == 2 or engine.is_gradient_accumulation_boundary()


def reduces_gradients_now(engine: Engine) -> bool:
    private = _engine(engine)
    return private.enable_backward_allreduce and not private.inside_no_sync_ctxt and is_reduction_due(engine)


class _Accessor:
    """A method that the ``safe_get_*`` and ``safe_set_*`` functions call on a whole parameter."""

    def __init__(self, zero: ZeroOptimizer, method: str, param: nn.Parameter) -> None:
        self.zero, self._method, self._param = zero, method, param

    def __call__(self, *args: Any) -> Any:
        place = int(self._method.startswith("set"))
        return getattr(self.zero, self._method)(*args[:place], self._param, *args[place:])

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """Pickling a parameter takes its attributes along, and must not take the engine."""
        return OrderedDict, ()


_ACCESSORS = {
    "get_full_hp_param": "get_full_hp_param",
    "set_full_hp_param": "set_full_hp_param",
    "get_full_hp_grad": "get_fp32_grad_for_param",
    "set_full_hp_grad": "set_fp32_grad_for_param",
}


def link_whole_parameters(zero: ZeroOptimizer, params: Iterable[nn.Parameter]) -> None:
    for param in params:
        vars(param).update({name: _Accessor(zero, method, param) for name, method in _ACCESSORS.items()})
        vars(param).update(_hp_mapping=None, _hp_grad=None)


def unlink_whole_parameters(zero: ZeroOptimizer, params: Iterable[nn.Parameter]) -> None:
    for param in params:
        if optimizer_of_parameter(param) is zero:  # a frozen one may be shared with a later engine's model
            for name in (*_ACCESSORS, "_hp_mapping", "_hp_grad"):
                del vars(param)[name]


# The masters of plain DeepSpeed's ZeRO-3 optimizer


def masters_are_away(zero: Stage3Optimizer) -> bool:
    """Whether they are on NVMe, or ``offload_states`` has moved them."""
    return bool(_zero(zero).swap_optimizer or _zero(zero).offloaded_states)


def master_of(zero: Stage3Optimizer, param: nn.Parameter) -> torch.Tensor | None:
    """DeepSpeed's own getters go by ``requires_grad``, but what was frozen after ``initialize`` still has a master."""
    private = _zero(zero)
    if private.get_param_id(param) not in private.grad_position:
        return None
    return private._get_fp32_opt_state_partition(param, release_swap_buffers=False)[0]
