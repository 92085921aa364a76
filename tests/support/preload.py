"""Imported once by the server that ranks are forked from, so that a rank starts in well under a second."""

import gc
import os

os.environ["OMP_NUM_THREADS"] = "1"
os.environ["TOKENIZERS_PARALLELISM"] = "false"

import pytest  # noqa: F401
import transformers.models.llama.modeling_llama  # noqa: F401

import deepspeed_ext  # noqa: F401

# DeepSpeed collects garbage several times for each engine, and would walk all of the above each time.
gc.freeze()
