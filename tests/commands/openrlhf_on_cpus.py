"""Runs OpenRLHF's own train_sft, with stand-ins for what it asks of CUDA and flash-attn without looking first."""

import runpy
import sys
from unittest.mock import Mock

import torch
import transformers.trainer  # noqa: F401 (it looks for flash-attn, and must not find the stand-in)
from torch.distributed import device_mesh

for name in ("flash_attn", "flash_attn.bert_padding", "flash_attn.utils.distributed"):
    sys.modules[name] = Mock(__spec__=Mock())
torch.cuda.set_device, torch.cuda.synchronize = Mock(), Mock()
torch.cuda.current_device = lambda: "cpu"
make_mesh = device_mesh.init_device_mesh
device_mesh.init_device_mesh = lambda _, *args, **kwargs: make_mesh("cpu", *args, **kwargs)

runpy.run_module("openrlhf.cli.train_sft", run_name="__main__")
