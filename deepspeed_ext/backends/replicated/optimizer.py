"""The optimizer of an engine at stage 0, 1 or 2."""

from __future__ import annotations

from typing import Any

import torch
from deepspeed.runtime.base_optimizer import ZeROOptimizer
from deepspeed.runtime.fp16.loss_scaler import CreateLossScaler
from deepspeed.utils.timer import NoopTimer

from ... import compat
from ...errors import UnsupportedError
from ...state.inner_optimizer import forget_all_parameters
from ...switching.startup import Startup
from ..optimizer import DynamicOptimizer
from .backend import WholeBackend


class DynamicZeroOptimizer(DynamicOptimizer, ZeROOptimizer):
    """A ZeRO optimizer for stages 0, 1 and 2 whose trainable set can change between steps.

    ``deepspeed.initialize`` builds it when the config has a ``zero_optimization.deepspeed_ext`` block. A subclass
    passes the constructor's arguments on unchanged; the first trainable set is allocated after the constructor.
    """

    def __init__(self, engine: Any, optimizer: torch.optim.Optimizer) -> None:
        super().__init__()
        self.module, self.optimizer, self.param_names = engine.module, optimizer, engine.param_names
        self.dp_process_group = engine.seq_data_parallel_group
        self.timers = engine.timers if engine.wall_clock_breakdown() else NoopTimer()
        self.dtype = compat.data_types(engine)[0]
        self.communication_data_type = engine.communication_data_type
        self.torch_autocast_enabled, self.torch_autocast_gradscaler = engine.torch_autocast_enabled(), None
        self.cpu_offload = compat.offloads_optimizer(engine)
        self.master_weights_and_grads_dtype = compat.master_dtype(
            self, engine, self.cpu_offload, self._require_cpu_adam
        )
        scale_settings = (engine.loss_scale(), engine.dynamic_loss_scale(), engine.dynamic_loss_scale_args())
        self.loss_scaler = CreateLossScaler(self.dtype, *scale_settings)
        self.dynamic_loss_scale = self.loss_scaler.dynamic
        self.custom_loss_scaler, self.external_loss_scale = False, 1.0
        self.clip_grad = engine.gradient_clipping()
        self.overflow, self._global_grad_norm = False, 0.0
        self._coalesce_grad_reduction = False  # the engine offers that context only if this exists

    def _require_cpu_adam(self) -> None:
        if not (self.cpu_offload and type(self.optimizer).__name__ == "DeepSpeedCPUAdam"):
            raise UnsupportedError("16-bit master weights need offload_optimizer and DeepSpeedCPUAdam, as in DeepSpeed")

    def _start(self, engine: compat.Engine, startup: Startup) -> None:
        for group in self.optimizer.param_groups:
            group["params"] = []
        forget_all_parameters(self.optimizer)  # Adagrad allocates for the whole parameters in its constructor
        self._backend = WholeBackend(engine, self)
        self._start_job(engine, self._backend, startup)

    def destroy(self) -> None:
        if not self._job.condition.stopped:
            self._backend.stop()
        self._job.stop()

    # The inner optimizer and the loss scale, as DeepSpeed's optimizers offer them

    @property
    def state(self) -> Any:
        return self.optimizer.state

    @state.setter
    def state(self, value: Any) -> None:
        self.optimizer.state = value

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self.optimizer.param_groups

    @param_groups.setter
    def param_groups(self, value: list[dict[str, Any]]) -> None:
        self.optimizer.param_groups = value

    @property
    def loss_scale(self) -> float:
        return self.external_loss_scale if self.custom_loss_scaler else self.loss_scaler.cur_scale

    @loss_scale.setter
    def loss_scale(self, value: float) -> None:
        self.loss_scaler.cur_scale = value

    cur_scale = loss_scale

    def override_loss_scale(self, loss_scale: float) -> None:
        self.custom_loss_scaler, self.external_loss_scale = True, loss_scale

    def get_lr(self) -> float:
        return self.param_groups[0]["lr"]

    def set_lr(self, lr: float) -> None:
        for group in self.param_groups:
            group["lr"] = lr

    # Backward

    def backward_prologue(self) -> None:
        self._job.auto_refresh.on_model_output()
        self._backend.backward.on_model_output()

    def reduce_gradients(self, pipeline_parallel: bool = False) -> None:
        """Reduce what the ranks have added up locally. Call it on every rank."""
        self._job.reduce_gradients()

    def finalize_gradient_accumulation_boundary(self) -> None:
        """The step does all that is left."""

    def get_fp32_grad_for_param(self, param: Any) -> torch.Tensor | None:
        # At stage 0 DeepSpeed answers from param.grad, so a script may ask on one rank alone.
        absent = compat.config_of(self._job.engine).zero_config.stage == 0 and param not in self._job.window.received
        return None if absent else super().get_fp32_grad_for_param(param)

    # Norms before the step

    def scaled_global_norm(self, norm_type: int = 2) -> torch.Tensor:
        """The norm of the window's gradient so far, times the loss scale. Call it on every rank."""
        if norm_type != 2:
            raise UnsupportedError(f"only the 2-norm is supported, as in DeepSpeed, and not {norm_type}")
        self.reduce_gradients()
        self._job.offloaded.reload()
        self._backend.wait_for_gradients()
        squared = self._job.state.squared_norms().sum()
        torch.distributed.all_reduce(squared, group=self.dp_process_group)
        return squared.sqrt()

    def has_overflow(self, partition_gradients: bool = True) -> bool:
        return not self.scaled_global_norm().isfinite().item()

    def check_overflow(self, partition_gradients: bool = True) -> None:
        self.overflow = self.has_overflow()
