"""The methods that the optimizers of all stages have in common."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Container, Iterable
from typing import Any, cast

import torch

from .. import compat
from ..checkpoint.engine.checkpointer import Checkpointer
from ..config.block import OnFreeze
from ..model.param_groups import GroupOf
from ..runtime.backend import ZeroGradOf
from ..state.offloaded_state import StateKind
from ..switching.plan import Change
from ..switching.startup import Startup
from ..training import calls
from ..training.job import TrainingJob
from ..unsharded.tensor_access import TensorAccess


class DynamicOptimizer:
    """Goes before DeepSpeed's class among the bases. Each method hands over to the object that owns the state."""

    destroy: Callable[[], None]

    def refresh_trainable(self, on_freeze: OnFreeze | None = None, group_of: GroupOf | None = None) -> Change:
        """Train exactly the parameters whose ``requires_grad`` is set, and return what changed.

        Call it on every rank, between optimizer steps. What stays keeps its state, what joins starts fresh, and the
        state of what leaves follows ``on_freeze`` (by default the config's). ``group_of(name, param)`` gives the index
        of the param group for a parameter that the optimizer has never had, or None for the default.

        Raises the same ``DeepSpeedExtError`` on every rank, and changes nothing, in the middle of an accumulation
        window, if nothing would train, or if the ranks' flags differ.
        """
        return calls.refresh(self._job, on_freeze, group_of)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """As in PyTorch, on every rank. A parameter that already has a group moves to the new one, with its state."""
        self._job.index.add_group(param_group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Discard the gradients received so far, which closes the accumulation window. Call it on every rank.

        Straight after an ``engine.step()`` inside a window, stage 2 keeps them as DeepSpeed does, unless a switch or a
        load follows.
        """
        self._job.window.zero_grad(ZeroGradOf.OPTIMIZER)

    def _start_job(self, engine: compat.Engine, backend: Any, startup: Startup) -> None:
        self._job = job = TrainingJob(engine, backend, startup)
        backend.serve(job)
        try:
            job.start(startup)
        except Exception:
            self.destroy()
            raise
        compat.stop_averaging_at_outputs(job.engine)
        _follow_inner_zero_grad(job)
        # `initialize` returns this object in the script's optimizer's place, so it offers `eval` and the like too.
        added = (name for name in job.optimizer_methods.names if not hasattr(self, name))
        vars(self).update({name: getattr(job.state.optimizer, name) for name in added})
        self._tensors = TensorAccess(job)
        self._checkpointer = Checkpointer(job)

    # The step

    def step(self, closure: None = None) -> None:
        self._job.step()

    def get_param_comm_dtype(self, param: Any) -> torch.dtype:
        return compat.communication_dtype(cast(compat.ZeroOptimizer, self), param)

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

    def update_fp32_grad_for_param_vectorized(self, update_func: Callable, param_list: Iterable[Any]) -> None:
        for param in param_list:
            if (gradient := self.get_fp32_grad_for_param(param)) is not None:
                self.set_fp32_grad_for_param(update_func(gradient, param), param)

    def get_full_hp_param(self, param: Any, optim_state_key: str | None = None) -> torch.Tensor | None:
        return self._tensors.full_state(param, optim_state_key)

    def get_local_fp32_param(self, param: Any, optim_state_key: str | None = None) -> torch.Tensor | None:
        return self._tensors.local_state(param, optim_state_key)

    def set_full_hp_param(self, value: torch.Tensor, param: Any, optim_state_key: str | None = None) -> None:
        self._tensors.set_state(param, value, optim_state_key, full=True)

    def get_hp_param_device(self, param: Any, optim_state_key: str | None = None) -> torch.device | None:
        return self._job.state.memory.device if param.requires_grad else None

    # Moving state off the device for a while

    def offload_states(
        self,
        include: Container[str] | None = None,
        device: str = "cpu",
        pin_memory: bool = True,
        non_blocking: bool = False,
    ) -> None:
        """Returns when the copies are complete. A call that needs the state brings it back."""
        self._job.offload_states([kind for kind in StateKind if include is None or kind.value in include], pin_memory)

    def reload_states(self, non_blocking: bool = False) -> None:
        self._job.offloaded.reload()

    # This rank's state

    def state_dict(self) -> dict[str, Any]:
        return self._checkpointer.state_dict()

    def load_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._checkpointer.load_state_dict(*args, **kwargs)


def _follow_inner_zero_grad(job: TrainingJob) -> None:
    """The groups of the script's own optimizer are empty between steps, so its ``zero_grad`` would do nothing."""
    original, weak_job = job.state.optimizer.zero_grad, weakref.ref(job)

    def zero_grad(*args: Any, **kwargs: Any) -> None:
        # An optimizer may call it inside its own step, where it means the masters' gradients.
        if (live := weak_job()) and live.window.is_open and not live.condition.damage:
            live.window.zero_grad(ZeroGradOf.INNER_OPTIMIZER)
        original(*args, **kwargs)

    vars(job.state.optimizer)["zero_grad"] = zero_grad
