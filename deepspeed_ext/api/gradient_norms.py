"""The public view of the last step's gradients."""

from __future__ import annotations

from typing import Any

from .engine_lookup import look_up


def gradient_norms(target: Any) -> dict[str, float]:
    """The 2-norm of each parameter's gradient in the last optimizer step, by name, before clipping.

    It covers what trained in that step, and of a tensor only its trainable part. The values are the same on every
    rank, and fp16's loss scale is taken out. In a skipped step, those that overflowed are not finite. Before the first
    step, and after a load, there are none. It does not communicate, so one rank may call it alone.

    ``target`` is an engine, its optimizer or the model. For a submodule it covers that alone, by relative names.
    """
    found = look_up(target)
    job = found.job()
    norms = {tensor.param: norm for tensor, norm in job.optimizer_step.norms.items()} if job else {}
    return {name: norms[param] for name, param in found.module.named_parameters() if param in norms}
