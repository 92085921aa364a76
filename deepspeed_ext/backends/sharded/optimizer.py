"""The optimizer subclass: a list of overrides, each of which hands over to the object that owns the state."""

from __future__ import annotations

from typing import Any

import torch
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3

from ... import compat
from ...distributed.collectives import highest
from ...state.inner_optimizer import forget_all_parameters
from ...switching.startup import Startup
from ..optimizer import DynamicOptimizer
from .backend import Stage3Backend
from .refused_methods import RefusedMethods


class DynamicStage3Optimizer(DynamicOptimizer, RefusedMethods, DeepSpeedZeroOptimizer_Stage3):
    """A ZeRO-3 optimizer whose trainable set can change between steps.

    ``deepspeed.initialize`` builds it when the config has a ``zero_optimization.deepspeed_ext`` block. A subclass
    passes the constructor's arguments on unchanged; the first trainable set is allocated after the constructor.
    """

    # Start and end. DeepSpeed's constructor builds an optimizer with nothing to train, and the first set is a switch.

    @property
    def use_muon(self) -> bool:
        """The inner optimizer gets whole matrices, so DeepSpeed must not orthogonalize for it."""
        return False

    @use_muon.setter
    def use_muon(self, value: bool) -> None:
        pass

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
        self._start_job(engine, self._backend, startup)

    def destroy(self) -> None:
        if not self._job.condition.stopped:
            self._gatherer.stop()
            self._job.stop()
            super().destroy()
            compat.detach_stage3_optimizer(self)

    def _unpin_offload_buffers(self) -> None:
        """``StateMemory`` has unpinned them."""

    # Forward and backward

    def backward_prologue(self) -> None:
        self._job.offloaded.reload(everything=False)
        self._job.auto_refresh.on_model_output()
        super().backward_prologue()

    def reduce_ready_partitions_and_remove_grads(self, param: Any) -> None:
        if self._backend.reduction.has_gradient(param) and compat.is_gradient_complete(param):
            self._job.offloaded.reload(everything=False)
            self._job.window.receive([param])
            self._job.state.unstage(self._job.state.shard_of(param))
        super().reduce_ready_partitions_and_remove_grads(param)

    def reduce_independent_p_g_buckets_and_remove_grads(self, param: Any) -> None:
        self._backend.reduction.queue(param)

    def independent_gradient_partition_epilogue(self) -> None:
        self._backend.hooks.reduce_pending()
        self._backend.reduction.finish()
        super().independent_gradient_partition_epilogue()
        if compat.is_last_micro_batch(self):
            self._job.state.fill_slots()

    def partition_grads(self, params_to_release: list[Any], grad_partitions: list[torch.Tensor]) -> None:
        """The slots decide between overwriting and adding, because DeepSpeed's releases differ in that."""
        state, is_last = self._job.state, compat.is_last_micro_batch(self)
        self._backend.log.count_collective()
        for param, gradient in zip(params_to_release, grad_partitions, strict=True):
            shard = state.shard_of(param)
            state.add_gradient(shard, gradient.view(-1)[: shard.stop - shard.start], is_last)
            compat.keep_for_present_stream(param.grad)
            param.grad = None

    def _fill_missing_grad_partitions(self) -> None:
        """``fill_slots`` zeroes the missing gradients, on every release of DeepSpeed."""

    def _finalize_offload_gradient_accumulation(self) -> None:
        """The step reads from the slots whatever has not been staged."""

    # Step

    def _post_step(self, timer_names: set[str]) -> None:
        self._gatherer.gather_persistent()
        super()._post_step(timer_names)

    def has_overflow(self, partition_gradients: bool = True) -> bool:
        self._job.offloaded.reload(everything=False)
        self._backend.wait_for_gradients()
        if not partition_gradients:
            return super().has_overflow(partition_gradients)
        self._job.state.slots.mask()
        found = any(not buffer.isfinite().all() for buffer in self._job.state.slots.buffers.values())
        return bool(highest(self.dp_process_group, [found])[0])

    # What only stage 3 has of the safe_get_* and safe_set_* functions

    def set_local_grad_for_param(self, value: torch.Tensor, param: Any) -> None:
        self._tensors.set_gradient(param, value, full=False)

    def get_fp32_grad_partitions(self) -> dict[int, dict[int, torch.Tensor | None]]:
        groups = enumerate(self.fp16_groups)
        return {index: dict(enumerate(map(self.get_local_fp32_grad_for_param, params))) for index, params in groups}

    def set_local_hp_param(self, value: torch.Tensor, param: Any, optim_state_key: str | None = None) -> None:
        self._tensors.set_state(param, value, optim_state_key, full=False)

    # Gathered weights

    def empty_partition_cache(self) -> None:
        """Frees the kept weights too. The next forward gathers them again."""
        self._gatherer.forget()

    def _partition_all_parameters(self) -> None:
        self._gatherer.release_all()
        super()._partition_all_parameters()
