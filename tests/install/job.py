"""What ``tests/install/run`` starts: rows, a switch and a checkpoint, with nothing but the package's own needs."""

import copy
import os
import sys
from pathlib import Path

import deepspeed
import torch
from deepspeed.accelerator import get_accelerator

import deepspeed_ext as dsx
from deepspeed_ext import ops

assert Path(dsx.__file__).is_relative_to(sys.prefix), dsx.__file__
# The shared-memory all-reduce takes a minute to compile, and the tests of the examples use it.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
get_accelerator().set_device(int(os.environ["LOCAL_RANK"]))
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(5, 8), torch.nn.Linear(8, 1))
plain = copy.deepcopy(model)
config = {
    "train_micro_batch_size_per_gpu": 4,
    "gradient_clipping": 0.0,
    "zero_allow_untested_optimizer": True,
    "zero_optimization": {"stage": 3, "deepspeed_ext": {}},
}
engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), lr=0.1), config=config)
assert ops.prepare(engine.device).compiled

for name, step in [("0.weight", 2), ("1.weight", 1)]:
    inputs = torch.randn(4, 5)
    dsx.set_trainable(engine, {name: slice(None, None, step)})
    engine.backward(engine(inputs.to(engine.device)).square().mean())
    engine.step()
    weight = plain.get_parameter(name)
    weight.data[::step] -= 0.1 * torch.autograd.grad(plain(inputs).square().mean(), weight)[0][::step]

engine.save_checkpoint("checkpoints")
torch.testing.assert_close(dict(dsx.checkpoint.read_state_dict("checkpoints")), dict(plain.state_dict()))
torch.distributed.barrier()
torch.distributed.destroy_process_group()
