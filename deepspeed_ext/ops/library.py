"""Defines the ``torch.ops.deepspeed_ext`` operators, which the compiled libraries implement.

A device runs the plain-torch reference until a library registers kernels for it. ``totals`` is
``RunTable.totals(device)``, and ``entries`` is ``Period.entries(device)``. The buffer of a strided op begins with the
element at position ``first``; for the mask every element counts as a position.

The compiled kernels check the table again, and never write out of bounds.
"""

import torch

from deepspeed_ext.ops import reference

COMPILED_DTYPES = (torch.float32, torch.float16, torch.bfloat16)

_PERIOD = "Tensor entries, int units, int width, int first"
_SCHEMAS = {
    "mask": "(Tensor(a!) buffer, Tensor totals) -> ()",
    "gather": "(Tensor buffer, Tensor totals, Tensor(a!) packed) -> ()",
    "scatter": "(Tensor packed, Tensor totals, Tensor(a!) buffer) -> ()",
    "round": "(Tensor packed, Tensor totals, Tensor(a!) buffer, int key) -> ()",
    "mask_strided": f"(Tensor(a!) buffer, {_PERIOD}) -> ()",
    "gather_strided": f"(Tensor buffer, {_PERIOD}, Tensor(a!) packed) -> ()",
    "scatter_strided": f"(Tensor packed, {_PERIOD}, Tensor(a!) buffer) -> ()",
    "round_strided": f"(Tensor packed, {_PERIOD}, Tensor(a!) buffer, int key) -> ()",
}

for _name, _schema in _SCHEMAS.items():
    torch.library.define(f"deepspeed_ext::{_name}", _schema)
    torch.library.impl(f"deepspeed_ext::{_name}", "default", getattr(reference, _name))
    torch.library.register_fake(f"deepspeed_ext::{_name}", lambda *tensors: None)

mask = torch.ops.deepspeed_ext.mask.default
gather = torch.ops.deepspeed_ext.gather.default
scatter = torch.ops.deepspeed_ext.scatter.default
round = torch.ops.deepspeed_ext.round.default
mask_strided = torch.ops.deepspeed_ext.mask_strided.default
gather_strided = torch.ops.deepspeed_ext.gather_strided.default
scatter_strided = torch.ops.deepspeed_ext.scatter_strided.default
round_strided = torch.ops.deepspeed_ext.round_strided.default
