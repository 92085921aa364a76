"""Optimizers that need more than flat shards, each built from a ``Net`` as its library's documentation says."""

import inspect

import pytest
import torch
from deepspeed.runtime.zero.muon.muon_optimizer import MuonWithAuxAdam
from deepspeed.runtime.zero.muon.original_muon import SingleDeviceMuonWithAuxAdam
from transformers.optimization import Adafactor

from tests.support.engines import device
from tests.support.whole_tensors import Couples, two_groups

_MUON = {"use_muon": True, "lr": 0.02, "weight_decay": 0.1}
_ADAM = {"use_muon": False, "lr": 0.01, "eps": 1e-3, "weight_decay": 0.1}
_LOW_RANK = {"rank": 2, "update_proj_gap": 2, "scale": 0.5, "proj_type": "std"}

MUON_CONFIG = {
    "type": "Muon",
    "params": {"muon_lr": 0.02, "adam_lr": 0.01, "eps": 1e-3, "weight_decay": 0.1, "torch_adam": True},
}


def muon(model):
    return torch.optim.Muon(two_groups(model)[:1], lr=0.02)


def deepspeeds_muon(model):
    """What ``MUON_CONFIG`` builds, in which the head is a matrix like any other."""
    groups = two_groups(model, _MUON, _ADAM)
    groups[0]["params"].append(model.head.weight)
    groups[1]["params"] = [param for param in groups[1]["params"] if param is not model.head.weight]
    if "adam_optimizer" not in inspect.signature(MuonWithAuxAdam).parameters:  # an older one cannot run by itself
        return SingleDeviceMuonWithAuxAdam(groups)
    return MuonWithAuxAdam(groups, torch.optim.AdamW)


def muon_with_adam(model):
    return SingleDeviceMuonWithAuxAdam(two_groups(model, _MUON, _ADAM))


def adafactor(model):
    return torch.optim.Adafactor(two_groups(model), lr=0.02, weight_decay=0.1)


def transformers_adafactor(model):
    return Adafactor(two_groups(model), lr=0.02, relative_step=False, beta1=0.9)


def lamb(model):
    from torch_optimizer import Lamb

    return Lamb(two_groups(model), lr=0.02, weight_decay=0.1)


def galore(model):
    from galore_torch import GaLoreAdamW

    return GaLoreAdamW(two_groups(model, _LOW_RANK), lr=0.01, eps=1e-3, no_deprecation_warning=True)


def apollo(model):
    from apollo_torch import APOLLOAdamW

    if device().type == "sim":
        pytest.skip("the simulated device has no random generator")
    return APOLLOAdamW(two_groups(model, {**_LOW_RANK, "proj": "random", "scale_type": "channel"}), lr=0.01, eps=1e-3)


def prodigy(model):
    from prodigyopt import Prodigy

    return Prodigy(two_groups(model), d0=1e-2, weight_decay=0.1)


def couples(model):
    return Couples(two_groups(model))


ON_ONE_RANK = [muon, deepspeeds_muon, muon_with_adam, adafactor, transformers_adafactor, lamb, galore, apollo]
ON_EVERY_RANK = [prodigy, couples]
