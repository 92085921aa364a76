"""``DeepSpeedZeroOptimizer_Stage3``: its reduction of gradients, its lists of parameters and its masters."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Protocol, cast

import torch
import torch.distributed as dist
from torch import nn

from .accelerator import current_device, keep_for_present_stream
from .optimizer import STEP_TIMER, ZeroOptimizer, communication_dtype, is_kept_in_fp32
from .parameter import as_zero_parameter, full_shape
from .releases import is_before

if TYPE_CHECKING:
    from .parameter import ZeroParameter

_STAGE3 = "_DeepSpeedZeroOptimizer_Stage3__"


class Stage3Optimizer(ZeroOptimizer, Protocol):
    """A ``DeepSpeedZeroOptimizer_Stage3``."""

    sub_group_size: float
    reduce_scatter: bool
    offload_optimizer: bool
    offload_optimizer_pin_memory: bool

    def checkpoint_event_prologue(self) -> None: ...
    def checkpoint_event_epilogue(self) -> None: ...


class Stage3Internals(Stage3Optimizer, Protocol):
    averaged_gradients: dict[int, list[torch.Tensor]]
    contiguous_gradients: bool
    fp16_groups: list[list[nn.Parameter]]
    grad_position: dict[int, Any]
    gradient_accumulation_dtype: torch.dtype
    ipg_buckets: dict[torch.dtype, Any]
    is_gradient_accumulation_boundary: bool | Callable[[], bool]
    offloaded_states: set[str]
    parameter_offload: Any
    persistent_parameters: list[ZeroParameter]
    reduce_and_partition_stream: Any
    reduce_bucket_size: int
    sequence_parallel_size: int
    swap_optimizer: bool

    def _get_fp32_opt_state_partition(self, param: nn.Parameter, release_swap_buffers: bool) -> Any: ...
    def _get_param_coordinator(self) -> Any: ...
    def _pre_step(self) -> None: ...
    def _post_step(self, timer_names: set[str]) -> None: ...
    def get_param_id(self, param: nn.Parameter) -> int: ...
    def reduce_ready_partitions_and_remove_grads(self, param: torch.Tensor) -> None: ...
    def reenter_backward_if_needed(self) -> None: ...
    def should_refresh_expected_hook_count(self) -> bool: ...
    def update_hook_state_and_maybe_run_epilogue(self, expected: int) -> None: ...


def internals_of(zero: Stage3Optimizer) -> Stage3Internals:
    return cast("Stage3Internals", zero)


def as_stage3_optimizer(candidate: object) -> Stage3Optimizer | None:
    from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3

    return candidate if isinstance(candidate, DeepSpeedZeroOptimizer_Stage3) else None


def gradient_dtype(zero: Stage3Optimizer, param: nn.Parameter) -> torch.dtype:
    return torch.float32 if is_kept_in_fp32(zero, param) else internals_of(zero).gradient_accumulation_dtype


def set_gradient_partitions(zero: Stage3Optimizer, slots: Mapping[nn.Parameter, torch.Tensor]) -> None:
    """Show DeepSpeed these parameters as the ones that train, with their reduced gradients in ``slots``.

    The parameters become one sub-group. The other lists of sub-groups stay empty, since only DeepSpeed's own step and
    checkpoints read them.
    """
    private = internals_of(zero)
    private.fp16_groups = [list(slots)] if slots else []
    private.averaged_gradients = {}  # views of the old slots
    setattr(
        zero,
        f"{_STAGE3}param_id_to_grad_partition",
        {as_zero_parameter(param).ds_id: slot for param, slot in slots.items()},
    )


def set_reduce_buckets(zero: Stage3Optimizer, sizes: Mapping[torch.dtype, int]) -> None:
    """Keep exactly one bucket for each of these dtypes, with that many elements."""
    from deepspeed.runtime.zero.stage3 import IPGBucketZ3

    private = internals_of(zero)
    for dtype in private.ipg_buckets.keys() - sizes.keys():
        del private.ipg_buckets[dtype]
    for dtype, size in sizes.items():
        bucket = private.ipg_buckets.setdefault(dtype, IPGBucketZ3())
        if private.contiguous_gradients and (bucket.buffer is None or bucket.buffer.numel() != size):
            bucket.buffer = None
            bucket.buffer = torch.empty(size, dtype=dtype, device=current_device())


def queue_for_reduction(zero: Stage3Optimizer, param: torch.Tensor) -> None:
    """Put the parameter's gradient into its bucket, which is reduced when it is full."""
    internals_of(zero).reduce_ready_partitions_and_remove_grads(param)


def add_to_bucket(zero: Stage3Optimizer, param: nn.Parameter, may_overfill: bool) -> None:
    """If the gradient does not fit, the bucket is reduced first, or else overfilled."""
    from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3

    if may_overfill:
        (getattr(zero, "_add_grad_to_ipg_bucket", None) or getattr(zero, f"{_STAGE3}add_grad_to_ipg_bucket"))(param)
    else:
        DeepSpeedZeroOptimizer_Stage3.reduce_independent_p_g_buckets_and_remove_grads(zero, param)


def is_bucket_overfull(zero: Stage3Optimizer, param: nn.Parameter) -> bool:
    bucket = internals_of(zero).ipg_buckets[communication_dtype(zero, param)]
    return bucket.elements > (reduce_bucket_size(zero) if bucket.buffer is None else bucket.buffer.numel())


def reduce_bucket_size(zero: Stage3Optimizer) -> int:
    return internals_of(zero).reduce_bucket_size


def is_last_micro_batch(zero: Stage3Optimizer) -> bool:
    boundary = internals_of(zero).is_gradient_accumulation_boundary
    return boundary() if callable(boundary) else boundary


def gradient_divisor(zero: Stage3Optimizer) -> float:
    """Gradients are averaged over the data-parallel ranks, and summed over those that share a sequence."""
    sharing = internals_of(zero).sequence_parallel_size if reduces_alike_in_every_bucket() else 1
    return dist.get_world_size(zero.dp_process_group) / sharing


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

    accelerator, stream = get_accelerator(), internals_of(zero).reduce_and_partition_stream
    if not accelerator.resolves_data_dependency():
        stream.wait_stream(accelerator.current_stream())
    with accelerator.stream(stream):
        yield
        keep_for_present_stream(operand)


def reduce_buckets(zero: Stage3Optimizer) -> None:
    from deepspeed.runtime.torch_autocast import sort_dtypes

    for dtype in sort_dtypes(internals_of(zero).ipg_buckets):
        getattr(zero, f"{_STAGE3}reduce_and_partition_ipg_grads")(dtype)


def clear_gradients(zero: Stage3Optimizer) -> None:
    """Empty DeepSpeed's buckets and ``param.grad``, and let it begin a window."""
    from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3

    for bucket in internals_of(zero).ipg_buckets.values():
        bucket.clear_params()
    for params in internals_of(zero).fp16_groups:
        for param in params:
            param.grad = None
    DeepSpeedZeroOptimizer_Stage3.zero_grad(zero)


def wait_for_reduction(zero: Stage3Optimizer) -> None:
    from deepspeed.accelerator import get_accelerator

    if not get_accelerator().resolves_data_dependency():
        internals_of(zero).reduce_and_partition_stream.synchronize()


def before_update(zero: Stage3Optimizer) -> None:
    internals_of(zero)._pre_step()


def after_update(zero: Stage3Optimizer) -> None:
    internals_of(zero)._post_step({STEP_TIMER})


def run_as_gradient_hook(
    zero: Stage3Optimizer, reduce: Callable[[], None], params: list[nn.Parameter], leaf_count: int
) -> None:
    """Call ``reduce``, and keep the count of hooks by which DeepSpeed finds the end of a plain ``loss.backward()``."""
    from deepspeed.runtime.utils import count_used_parameters_in_backward

    private = internals_of(zero)
    recount = private.should_refresh_expected_hook_count()
    private.reenter_backward_if_needed()
    reduce()
    expected = count_used_parameters_in_backward(params) + leaf_count if recount else 0
    private.update_hook_state_and_maybe_run_epilogue(expected)


def choose_persistent(params: Iterable[nn.Parameter], largest: int, room: int) -> set[nn.Parameter]:
    """The parameters that DeepSpeed keeps whole, given its limits for one parameter and for all, in elements."""
    chosen = set()
    for param in params:
        if (numel := full_shape(param).numel()) <= min(largest, room):
            chosen.add(param)
            room -= numel
    return chosen


def register_parameter(zero: Stage3Optimizer, param: nn.Parameter) -> None:
    """Tie a newly sharded parameter to the optimizer, and make it persistent if it is small enough."""
    private, new = internals_of(zero), as_zero_parameter(param)
    offload = private.parameter_offload
    new._z3_optimizer = zero
    room = offload.model_persistence_threshold - sum(other.ds_numel for other in private.persistent_parameters)
    new.ds_persist = bool(choose_persistent([param], offload.param_numel_persistence_threshold, room))
    if new.ds_persist:
        private.persistent_parameters.append(new)


def unregister_parameters(zero: Stage3Optimizer, removed: set[nn.Parameter]) -> None:
    persistent = internals_of(zero).persistent_parameters
    persistent[:] = [param for param in persistent if param not in removed]
    modules = list(zero.module.modules())
    for param in removed:
        as_zero_parameter(param)._z3_optimizer = None
        for module in modules:
            vars(module).get("_external_params", {}).pop(id(param), None)


def masters_are_away(zero: Stage3Optimizer) -> bool:
    """Whether they are on NVMe, or ``offload_states`` has moved them."""
    return bool(internals_of(zero).swap_optimizer or internals_of(zero).offloaded_states)


def master_of(zero: Stage3Optimizer, param: nn.Parameter) -> torch.Tensor | None:
    """DeepSpeed's own getters go by ``requires_grad``, but what was frozen after ``initialize`` still has a master."""
    private = internals_of(zero)
    if private.get_param_id(param) not in private.grad_position:
        return None
    return private._get_fp32_opt_state_partition(param, release_swap_buffers=False)[0]
