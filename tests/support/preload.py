"""Imported once by the server that ranks are forked from, so that a rank starts in well under a second."""

import functools
import gc
import os

os.environ["OMP_NUM_THREADS"] = "1"
os.environ["TOKENIZERS_PARALLELISM"] = "false"

import cpuinfo
import deepspeed.runtime.zero.muon.muon_optimizer  # noqa: F401  # the first engine would, and torch's compiler with it
import peft  # noqa: F401
import pytest  # noqa: F401
import transformers.models.llama.modeling_llama  # noqa: F401

import deepspeed_ext  # noqa: F401

# Each DeepSpeedCPUAdam asks, and each answer takes a second.
cpuinfo.get_cpu_info = functools.cache(cpuinfo.get_cpu_info)
# DeepSpeed collects garbage several times for each engine, and would walk all of the above each time.
gc.freeze()
