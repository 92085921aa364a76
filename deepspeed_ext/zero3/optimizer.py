"""The optimizer subclass: a list of overrides, each of which hands over to the object that owns the state."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable
from typing import Any, NoReturn

import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.zero.stage3 import OPTIMIZER_STEP_TIMER, DeepSpeedZeroOptimizer_Stage3

from .. import compat
from ..config import OnFreeze
from ..errors import UnsupportedError
from ..save_load.checkpointer import Checkpointer
from ..state.inner_optimizer import forget_all_parameters
from ..state.offloaded_state import Part
from ..switching.job import TrainingJob
from ..switching.plan import Change, GroupOf
from ..switching.startup import Startup
from ..unsharded.tensor_access import TensorAccess
from .backend import Stage3Backend
from .refused_methods import RefusedMethods


class DynamicStage3Optimizer(RefusedMethods, DeepSpeedZeroOptimizer_Stage3):
    """A ZeRO-3 optimizer whose trainable set can change between steps.

    ``deepspeed.initialize`` builds it when the config has a ``zero_optimization.deepspeed_ext`` block. A subclass
    passes the constructor's arguments on unchanged; the first trainable set is allocated after the constructor.
    """

    def refresh_trainable(self, on_freeze: OnFreeze | None = None, group_of: GroupOf | None = None) -> Change:
        """Train exactly the parameters whose ``requires_grad`` is set, and return what changed.

        Call it on every rank, between optimizer steps. What stays keeps its state, what joins starts fresh, and the
        state of what leaves follows ``on_freeze`` (by default the config's). ``group_of(name, param)`` gives the index
        of the param group for a parameter that the optimizer has never had, or None for the default.

        Raises the same ``DeepSpeedExtError`` on every rank, and changes nothing, in the middle of an accumulation
        window, if nothing would train, or if the ranks' flags differ.
        """
        return self._job.switcher.refresh(on_freeze, group_of)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """As in PyTorch, on every rank. A parameter that already has a group moves to the new one, with its state."""
        self._job.switcher.add_group(param_group)

    # Start and end. DeepSpeed's constructor builds an optimizer with nothing to train, and the first set is a switch.

    def _get_trainable_parameter_groups(self) -> list[Any]:
        return []

    def _create_fp16_partitions_with_defragmentation(self, fp16_param_groups: Any) -> None:
        """Shards stay where they are."""

    def _setup_for_real_optimizer(self) -> None:
        self._clear_fp32_optimizer_param_groups()
        forget_all_parameters(self.optimizer)  # Adagrad allocates for the unsharded parameters in its constructor

    def create_reduce_and_remove_grad_hooks(self) -> None:
        """``GradientHooks`` follows the trainable set."""

    def _start(self, engine: compat.Engine, startup: Startup) -> None:
        self._backend = Stage3Backend(engine, self, startup.config.budget)
        self._gatherer = self._backend.gatherer
        self._job = TrainingJob(engine, self._backend, startup)
        try:
            self._job.start(startup)
        except Exception:
            self.destroy()
            raise
        self._tensors = TensorAccess(self._job)
        self._checkpointer = Checkpointer(self._job)

    def destroy(self) -> None:
        if not self._job.condition.stopped:
            self._gatherer.stop()
        self._job.stop()
        super().destroy()

    def _unpin_offload_buffers(self) -> None:
        """``StateMemory`` has done so."""

    # Forward and backward

    def backward_prologue(self) -> None:
        self._job.reload_gradients()
        self._job.auto_refresh.before_backward()
        super().backward_prologue()

    def reduce_ready_partitions_and_remove_grads(self, param: Any) -> None:
        if self._backend.reduction.has_gradient(param):
            self._job.reload_gradients()
            self._job.window.received.add(param)
            self._job.state.unstage(self._job.state.shard_of(param))
        super().reduce_ready_partitions_and_remove_grads(param)

    def reduce_independent_p_g_buckets_and_remove_grads(self, param: Any) -> None:
        self._backend.reduction.queue(param)

    def independent_gradient_partition_epilogue(self) -> None:
        self._backend.hooks.reduce_pending()
        self._backend.reduction.finish()
        super().independent_gradient_partition_epilogue()

    def _fill_missing_grad_partitions(self) -> None:
        for shard, slot in self._job.state.slots.by_shard.items():
            if not compat.mark_gradient_written(self, shard.param):
                slot.zero_()
                self._job.state.unstage(shard)

    def _offload_grad_partition_at_boundary(self, param: Any, gradient: torch.Tensor, *_: Any) -> None:
        state = self._job.state
        assert state.host_gradients
        state.host_gradients.stage(state.shard_of(param), gradient)

    def _finalize_offload_gradient_accumulation(self) -> None:
        """The step reads from the slots whatever has not been staged."""

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Discard the gradients received so far, which closes the accumulation window."""
        if self._job.window.is_open:
            compat.wait_for_reduction(self)
            self._job.window.close()
        self._backend.hooks.forget_pending()
        self._backend.reduction.discard()
        for bucket in self.ipg_buckets.values():
            bucket.clear_params()
        for params in self.fp16_groups:
            self.free_grad_in_param_list(params)
        super().zero_grad(set_to_none)

    # Step

    @torch.no_grad()
    def step(self, closure: None = None) -> None:
        # A backward that the engine did not see leaves gradients in the buckets.
        self._backend.hooks.reduce_pending()
        self._backend.reduction.finish()
        compat.wait_for_reduction(self)
        anything_trains = self._job.auto_refresh.before_step()
        state, device = self._job.state, torch.device(get_accelerator().current_device_name())

        def measure() -> tuple[torch.Tensor, torch.Tensor]:
            self._job.reload_states()
            self._pre_step()
            return state.updater.squared_norm(device), torch.tensor(self._gatherer.before_step(), device="cpu")

        with self._job.updating() as lockstep:
            # One reduction for all cohorts. The norm doubles as the overflow check.
            squared_norm, stale = lockstep.add_up(measure)
            if stale:
                self._gatherer.drop_stale()
            scaled_norm = torch.tensor(squared_norm, dtype=compat.norm_dtype(), device="cpu").sqrt()
            self.overflow = not scaled_norm.isfinite().item()
            # Read before the loss scale is updated, since these gradients were made with the old one.
            self._global_grad_norm = float("inf") if self.overflow else (scaled_norm / self.loss_scale).to(device)
            scale = float(1.0 / self._combined_grad_scale(scaled_norm))
            self._update_scale(self.overflow)
            updates = anything_trains and not self.overflow
            if updates:
                self._gatherer.forget(shard.param for shard in state.slots.by_shard)
                self.timers(OPTIMIZER_STEP_TIMER).start()
                try:
                    state.updater.update(scale)
                finally:
                    self.timers(OPTIMIZER_STEP_TIMER).stop()
        if updates:
            self._post_step({OPTIMIZER_STEP_TIMER})
        self._job.auto_refresh.after_step()

    def _post_step(self, timer_names: set[str]) -> None:
        self._gatherer.gather_persistent()
        super()._post_step(timer_names)

    def has_overflow(self, partition_gradients: bool = True) -> bool:
        self._job.reload_gradients()
        compat.wait_for_reduction(self)
        self._job.state.slots.mask()
        return super().has_overflow(partition_gradients)

    def refresh_fp32_params(self) -> None:
        for cohort in self._job.state.store.active:
            cohort.read_weights()

    # What the safe_get_* and safe_set_* functions call

    def get_fp32_grad_for_param(self, param: Any) -> torch.Tensor | None:
        return self._tensors.full_gradient(param)

    def get_local_fp32_grad_for_param(self, param: Any) -> torch.Tensor | None:
        return self._tensors.local_gradient(param)

    def set_fp32_grad_for_param(self, value: torch.Tensor, param: Any) -> None:
        self._tensors.set_gradient(param, value, full=True)

    def set_local_grad_for_param(self, value: torch.Tensor, param: Any) -> None:
        self._tensors.set_gradient(param, value, full=False)

    def update_fp32_grad_for_param_vectorized(self, update_func: Callable, param_list: Iterable[Any]) -> None:
        for param in param_list:
            if (gradient := self.get_fp32_grad_for_param(param)) is not None:
                self.set_fp32_grad_for_param(update_func(gradient, param), param)

    def get_fp32_grad_partitions(self) -> dict[int, dict[int, torch.Tensor | None]]:
        groups = enumerate(self.fp16_groups)
        return {index: dict(enumerate(map(self.get_local_fp32_grad_for_param, params))) for index, params in groups}

    def get_full_hp_param(self, param: Any, optim_state_key: str | None = None) -> torch.Tensor | None:
        return self._tensors.full_state(param, optim_state_key)

    def get_local_fp32_param(self, param: Any, optim_state_key: str | None = None) -> torch.Tensor | None:
        return self._tensors.local_state(param, optim_state_key)

    def set_full_hp_param(self, value: torch.Tensor, param: Any, optim_state_key: str | None = None) -> None:
        self._tensors.set_state(param, value, optim_state_key, full=True)

    def set_local_hp_param(self, value: torch.Tensor, param: Any, optim_state_key: str | None = None) -> None:
        self._tensors.set_state(param, value, optim_state_key, full=False)

    def get_hp_param_device(self, param: Any, optim_state_key: str | None = None) -> torch.device | None:
        return self._job.state.memory.device if param.requires_grad else None

    # Moving state off the device for a while

    def empty_partition_cache(self) -> None:
        """It frees the kept weights too. The next forward gathers them again."""
        self._gatherer.forget()

    def _partition_all_parameters(self) -> None:
        self._gatherer.release_all()
        super()._partition_all_parameters()

    def offload_states(
        self,
        include: Container[str] | None = None,
        device: str = "cpu",
        pin_memory: bool = True,
        non_blocking: bool = False,
    ) -> None:
        """It returns when the copies are complete. A call that needs the state brings it back."""
        self._job.offload_states([part for part in Part if include is None or part.value in include], pin_memory)

    def reload_states(self, non_blocking: bool = False) -> None:
        self._job.reload_states()

    # DeepSpeed's features that rest on state in fixed positions

    def state_dict(self) -> dict[str, Any]:
        """Only a marker, for frameworks such as Lightning that call this and then save through the engine."""
        return {"deepspeed_ext": "this holds no state; engine.save_checkpoint saves it"}

    def load_state_dict(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise UnsupportedError(
            "this optimizer's state has no fixed positions, so its state_dict() holds none of it; use "
            "engine.save_checkpoint and engine.load_checkpoint"
        )
