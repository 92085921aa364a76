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
    """Builds the config's Muon with a Muon half and an Adam half of every group, and with the frozen parameters too.

    DeepSpeed leaves out what is frozen, and a half that is then empty. Either may be needed after a thaw.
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
    return optimizer
