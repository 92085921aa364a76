"""The pool of ranks itself, where it differs from machine to machine."""

import os
from unittest import mock

import pytest
import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.ops.adam import FusedAdam

from deepspeed_ext.ops import toolchain
from deepspeed_ext.selftest import ranks as local_ranks
from tests.support.ranks import Pool


@pytest.mark.parametrize(("gpus", "backend", "local_rank"), [(1, "gloo", "0"), (2, "gloo", "0"), (3, None, "2")])
def test_ranks_that_outnumber_the_gpus_share_them_over_gloo(gpus, backend, local_rank):
    gpu = {"communication_backend_name": lambda: "nccl", "device_count": lambda: gpus}
    with mock.patch.multiple(get_accelerator(), **gpu), mock.patch.dict(os.environ):
        with mock.patch.object(local_ranks, "join"), mock.patch("torch.distributed.init_process_group") as start:
            local_ranks.join_locally(rank=2, count=3, port=1)
        assert (start.call_args and start.call_args.args[0], os.environ["LOCAL_RANK"]) == (backend, local_rank)


def make_fused_adam_without_a_compiler():
    with (
        mock.patch.object(toolchain, "find_cxx", return_value=None),
        mock.patch("torch.utils.cpp_extension.load", side_effect=RuntimeError("no compiler")),
    ):
        FusedAdam([torch.nn.Parameter(torch.ones(1))])


@pytest.mark.weekly
def test_what_needs_a_missing_compiler_is_skipped():
    with Pool(2) as pool, pytest.raises(pytest.skip.Exception, match=r"fused_adam needs a C.. compiler"):
        pool.run(make_fused_adam_without_a_compiler, {})
