"""``DeepSpeedEngine``."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol, cast

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.hooks import RemovableHandle

from .config import Config, is_offloaded, kept_in_fp32, optional_setting
from .optimizer import ZeroOptimizer, master_dtype
from .rebinding import rebound

ENGINE = "deepspeed.runtime.engine:DeepSpeedEngine"
ENGINE_SANITY_CHECK = f"{ENGINE}._do_sanity_check"
ENGINE_CONFIGURE_OPTIMIZER = f"{ENGINE}._configure_optimizer"
ENGINE_16BIT_STATE_DICT = f"{ENGINE}._zero3_consolidated_16bit_state_dict"
ENGINE_FLUSH_COALESCED = f"{ENGINE}._flush_coalesced_reduction_zero12"
TILED_LOSS = "deepspeed.runtime.sequence_parallel.ulysses_sp:TiledFusedLogitsLoss.apply"
# What DeepSpeed's own checkpoints hold beside the client's state.
CHECKPOINT_KEYS = {
    *("module", "buffer_names", "optimizer", "param_shapes", "shared_params", "lr_scheduler", "data_sampler"),
    *("frozen_param_shapes", "frozen_param_fragments", "random_ltd", "skipped_steps", "global_steps", "global_samples"),
    *("dp_world_size", "mp_world_size", "ds_config", "ds_version", "sparse_tensor_module_names"),
    *("checkpoint_parallel_dimensions", "universal_checkpoint_info"),
}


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


class EngineInternals(Engine, Protocol):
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
    def _check_for_duplicates(self, optimizer: torch.optim.Optimizer) -> None: ...
    def _do_optimizer_sanity_check(self, optimizer: torch.optim.Optimizer) -> str | None: ...
    def _backward_prologue(self) -> None: ...
    def get_data_types(self) -> tuple[torch.dtype, torch.dtype]: ...
    def _stop_timers(self, names: list[str]) -> None: ...
    def curriculum_learning_enabled(self) -> bool: ...
    def random_ltd_enabled(self) -> bool: ...
    def torch_autocast_enabled(self) -> bool: ...
    def torch_autocast_dtype(self) -> torch.dtype: ...
    def torch_autocast_lower_precision_safe_modules(self) -> list[str] | None: ...


def internals_of_engine(engine: Engine) -> EngineInternals:
    return cast("EngineInternals", engine)


def is_engine(candidate: object) -> bool:
    from deepspeed import DeepSpeedEngine

    return isinstance(candidate, DeepSpeedEngine)


def is_pipeline(engine: Engine) -> bool:
    from deepspeed import PipelineEngine

    return isinstance(engine, PipelineEngine)


def config_of(engine: Engine) -> Config:
    return internals_of_engine(engine)._config


def offloads_optimizer(engine: Engine) -> bool:
    return is_offloaded(config_of(engine).zero_config.offload_optimizer)


def data_types(engine: Engine) -> tuple[torch.dtype, torch.dtype]:
    """The dtype of the weights, and the dtype in which their gradients add up."""
    return internals_of_engine(engine).get_data_types()


class Precision(NamedTuple):
    """The dtypes that an engine derives from its config."""

    weights: torch.dtype
    accumulation: torch.dtype
    masters: torch.dtype
    moments: torch.dtype
    communication: dict[nn.Parameter, torch.dtype]


def autocast_dtype(engine: Engine) -> torch.dtype | None:
    """The dtype of the config's ``torch_autocast``, if that is on."""
    private = internals_of_engine(engine)
    return private.torch_autocast_dtype() if private.torch_autocast_enabled() else None


def cast_as_engine_would(model: nn.Module, config: Config) -> Precision:
    """Casts the model's parameters, and asks DeepSpeed for the other dtypes. It needs no process group or device."""
    from deepspeed import DeepSpeedEngine
    from deepspeed.runtime.base_optimizer import ZeROOptimizer
    from deepspeed.runtime.torch_autocast import get_comm_dtype, init_autocast_params

    class UnbuiltEngine(DeepSpeedEngine):
        def __init__(self) -> None:
            nn.Module.__init__(self)
            self.__dict__.update(_config=config, module=model)

        def __del__(self) -> None:
            """There is nothing to destroy."""

    engine = UnbuiltEngine()
    weights, accumulation = engine.get_data_types()
    listed = kept_in_fp32(model, optional_setting(config, "keep_in_fp32_modules"), weights)
    kept = listed if listed and engine._keeps_params_in_fp32() else set()
    if autocast := engine.torch_autocast_enabled() and config.zero_config.stage:
        init_autocast_params(
            engine, engine.torch_autocast_dtype(), engine.torch_autocast_lower_precision_safe_modules()
        )
    communication = {}
    for param in model.parameters():
        param.data = param.data.to(torch.float32 if param in kept else weights)
        usual = get_comm_dtype(param) if autocast else engine.communication_data_type
        communication[param] = torch.float32 if param in kept else usual
    masters = master_dtype(ZeROOptimizer(), engine, offloads=False, require_cpu_adam=lambda: None)
    moments = torch.bfloat16 if engine.bf16_optimizer_states() else torch.float32
    return Precision(weights, accumulation, masters, moments, communication)


@contextmanager
def building_optimizers(
    engine: Engine,
    wrap_basic: Callable[[Callable[[list[Any]], torch.optim.Optimizer]], Callable[[list[Any]], torch.optim.Optimizer]],
    build_zero: Callable[[torch.optim.Optimizer], object],
) -> Iterator[None]:
    """Inside the block, the engine builds the config's optimizer through ``wrap_basic``, and ZeRO's by the other."""
    check = internals_of_engine(engine)._do_optimizer_sanity_check

    def choose_zero(optimizer: torch.optim.Optimizer) -> str:
        """DeepSpeed has other classes for stage 0, and for stage 1 with bf16 weights and fp32 gradients."""
        if config_of(engine).zero_config.stage:
            check(optimizer)
        return "zero_optimization"

    deepspeeds_check = internals_of_engine(engine)._check_for_duplicates

    def check_for_duplicates(optimizer: torch.optim.Optimizer) -> None:
        """DeepSpeed's check takes time with the square of the number of tensors, so it runs only to raise."""
        params = [param for group in optimizer.param_groups for param in group["params"]]
        if len(set(params)) < len(params):
            deepspeeds_check(optimizer)

    with (
        rebound(engine, "_check_for_duplicates", check_for_duplicates),
        rebound(engine, "_do_optimizer_sanity_check", choose_zero),
        rebound(
            engine, "_configure_basic_optimizer", wrap_basic(internals_of_engine(engine)._configure_basic_optimizer)
        ),
        rebound(engine, "_configure_zero_optimizer", build_zero),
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
        with rebound(stage3, "DeepSpeedZeroOptimizer_Stage3", subclass):
            zero = type(internals_of_engine(engine))._configure_zero_optimizer(internals_of_engine(engine), optimizer)
    except BaseException:
        group["params"] = given
        raise
    zero.torch_autocast_enabled = internals_of_engine(engine).torch_autocast_enabled()
    return zero


def is_given_an_optimizer(engine: Engine) -> bool:
    """Whether ``initialize`` or the config names an optimizer. It works before the optimizer is built."""
    return internals_of_engine(engine).client_optimizer is not None or config_of(engine).optimizer_name is not None


def remove_engine_hooks(engine: Engine) -> None:
    for name in ("module_forward_pre_hook", "module_forward_post_hook"):
        if handle := vars(engine).get(name):
            handle.remove()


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
    internals_of_engine(engine)._backward_prologue()


def abandon_step(engine: Engine) -> None:
    """Undo what ``engine.step`` did before the optimizer raised, so that it can be called again."""
    private = internals_of_engine(engine)
    private._stop_timers([name for name in private.engine_timers.step_timers if private.timers(name).started_])
    vars(engine)["_running_engine_step"] = False


def stateful_members(engine: Engine) -> dict[str, Any]:
    """The engine's objects that have a ``state_dict`` of their own, by their keys in DeepSpeed's checkpoints."""
    private = internals_of_engine(engine)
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
    private = internals_of_engine(engine)
    private.loaded_checkpoint_dp_world_size = world_size
    private.loaded_checkpoint_mp_world_size = private.mp_world_size


def reread_parameters(engine: Engine, zero: ZeroOptimizer) -> None:
    """Bring DeepSpeed's table of names, and the dtypes that it sends under autocast, up to date with the model."""
    from deepspeed.runtime.torch_autocast import init_autocast_params

    private = internals_of_engine(engine)
    if private.torch_autocast_enabled():
        safe_modules = private.torch_autocast_lower_precision_safe_modules()
        init_autocast_params(engine, private.torch_autocast_dtype(), safe_modules)
    names = zero.param_names
    names.clear()  # in place, because the engine holds the same dict
    names.update((param, name) for name, param in zero.module.named_parameters())


def sequence_parallel_size(engine: Engine) -> int:
    """Works before the engine has made its process groups."""
    from deepspeed.utils import groups

    with rebound(groups, "mpu", engine.mpu or groups.mpu):
        return groups._get_sequence_parallel_world_size()


def reduces_over_whole_mesh(engine: Any) -> bool:
    """Given ``mesh_param``, older releases leave the ranks of a sequence out of ZeRO's group, and they drift apart."""
    from deepspeed.utils import groups

    if engine.mesh_device is None or engine.mpu is not None:
        return True
    return dist.get_world_size(groups._get_sequence_data_parallel_group()) == engine.mesh_device.size()


def has_expert_parallel_layers(engine: Engine) -> bool:
    return internals_of_engine(engine).has_moe_layers


def divisor_of_engine(engine: Engine) -> float:
    """As ``gradient_divisor``, unless the config's ``gradient_allreduce_op`` asks for the sum."""
    private = internals_of_engine(engine)
    ranks = dist.get_world_size(engine.seq_data_parallel_group) / private.sequence_parallel_size
    return ranks if private.gradient_average else 1


def is_reduction_due(engine: Engine) -> bool:
    return config_of(engine).zero_config.stage == 2 or engine.is_gradient_accumulation_boundary()


def reduces_gradients_now(engine: Engine) -> bool:
    private = internals_of_engine(engine)
    return private.enable_backward_allreduce and not private.inside_no_sync_ctxt and is_reduction_due(engine)
