"""DeepSpeed's own Muon, which the config's optimizer type builds."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn


def leaves_muon_to_zero(optimizer: torch.optim.Optimizer) -> bool:
    """In older releases ZeRO orthogonalizes the gradients, and the optimizer alone would be plain SGD."""
    steps = (vars(cls).get("step") for cls in type(optimizer).__mro__ if cls.__module__.endswith("muon.muon_optimizer"))
    return any(step and "muon_update" not in inspect.unwrap(step).__code__.co_names for step in steps)


def orthogonalize(gradient: torch.Tensor, state: dict[str, Any], group: dict[str, Any]) -> None:
    """Replaces a matrix's gradient by Muon's update, as ZeRO would in those releases."""
    from deepspeed.runtime.zero.muon.original_muon import muon_update

    if "momentum_buffer" not in state:
        state["momentum_buffer"] = torch.zeros_like(gradient)
    method = {"ns_method": group["ns_method"]} if "ns_method" in group else {}
    gradient.copy_(muon_update(gradient, state["momentum_buffer"], group["momentum"], **method).view_as(gradient))


def build_muon(build: Callable[[list[Any]], torch.optim.Optimizer], given: list[Any]) -> torch.optim.Optimizer:
    """Builds the config's Muon, with the frozen parameters too and with a group for whatever may be thawed.

    DeepSpeed cuts each given group into a Muon half and an Adam half, and leaves out a half in which nothing trains.
    The halves that it would make keep their places, and those that are needed beside them come last.
    """
    groups = given if given and isinstance(given[0], dict) else [{"params": given}]
    meant: dict[nn.Parameter, list[nn.Parameter]] = {}
    stand_ins = []
    for group in groups:
        params, halves = list(group["params"]), []
        for use_muon in (True, False):
            halves.append(half := nn.Parameter(torch.zeros((1, 1) if use_muon else (1,), device="cpu")))
            vars(half)["use_muon"] = use_muon
            meant[half] = [param for param in params if getattr(param, "use_muon", False) == use_muon]
        stand_ins.append({**group, "params": halves})
    optimizer = build(stand_ins if groups is given else stand_ins[0]["params"])
    for group in optimizer.param_groups:
        group["params"] = [param for half in group["params"] for param in meant[half]]
    kept: list[dict[str, Any]] = []
    for group in sorted(optimizer.param_groups, key=_emptiness):
        if group["params"] or all(other["use_muon"] != group["use_muon"] for other in kept):
            kept.append(group)
    optimizer.param_groups[:] = kept
    return optimizer


def _emptiness(group: dict[str, Any]) -> tuple[bool, bool]:
    return not any(param.requires_grad for param in group["params"]), not group["params"]
