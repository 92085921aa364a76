"""The entry points of the kernels. Each function checks its operands and then picks an implementation.

The tensors must be contiguous, one-dimensional and on one device, and must not overlap. They may be views at any
offset. A bad table raises ``RunTableError``, and a bad tensor ``OperandError``, before anything is written. Autograd
does not record these calls, but notices that a tensor was written. Conversions are bit-equal to ``Tensor.to``, except
for the payload of a NaN.

A table of at most one run is applied by slicing, so training whole tensors needs no compiler. Any other call is one
kernel launch, however many runs there are. On CUDA the kernel runs on the current stream and the call does not wait,
except that the first use of a table on a device uploads the table with a blocking copy.
"""

import torch
from torch.autograd.graph import increment_version

from deepspeed_ext.errors import DeepSpeedExtError
from deepspeed_ext.ops import library, reference
from deepspeed_ext.ops.backend import prepare
from deepspeed_ext.ops.table import RunTable, RunTableError

_HOST = torch.device("cpu")


class OperandError(DeepSpeedExtError):
    """The tensors given to a kernel have the wrong layout, are on two devices, or overlap."""


def mask(buffer: torch.Tensor, table: RunTable) -> None:
    """Zeroes every element of ``buffer`` outside the runs, inf and NaN included."""
    buffer = _checked_buffer(buffer, table)
    if len(table) <= 1:
        if table.end > table.numel:
            buffer[: table.end - table.numel].zero_()
        if table.end < buffer.numel():
            buffer[table.end :].zero_()
    elif _is_compiled(buffer):
        library.mask(buffer, _totals_in_use(table, buffer))
        increment_version(buffer)
    else:
        reference.mask(buffer, table.totals(_HOST))


def gather(buffer: torch.Tensor, table: RunTable, packed: torch.Tensor) -> None:
    """Fills ``packed`` with the runs of ``buffer``, converted as ``Tensor.to`` would."""
    buffer = _checked_buffer(buffer, table)
    packed = _checked_packed(packed, table, buffer)
    if len(table) <= 1:
        packed.copy_(_only_run(buffer, table))
    elif packed.dtype in library.COMPILED_DTYPES and _is_compiled(buffer):
        library.gather(buffer, _totals_in_use(table, buffer), packed)
        increment_version(packed)
    else:
        reference.gather(buffer, table.totals(_HOST), packed)


def scatter(packed: torch.Tensor, table: RunTable, buffer: torch.Tensor) -> None:
    """Writes ``packed`` to the runs of ``buffer``, converted as ``Tensor.to`` would, and touches nothing else."""
    buffer = _checked_buffer(buffer, table)
    packed = _checked_packed(packed, table, buffer)
    if len(table) <= 1:
        _only_run(buffer, table).copy_(packed)
    elif packed.dtype in library.COMPILED_DTYPES and _is_compiled(buffer):
        library.scatter(packed, _totals_in_use(table, buffer), buffer)
        increment_version(buffer)
    else:
        reference.scatter(packed, table.totals(_HOST), buffer)


def _is_compiled(buffer: torch.Tensor) -> bool:
    return buffer.dtype in library.COMPILED_DTYPES and prepare(buffer.device).compiled


def _totals_in_use(table: RunTable, buffer: torch.Tensor) -> torch.Tensor:
    totals = table.totals(buffer.device)
    if buffer.is_cuda:
        # The table may be freed while a kernel that reads it is still queued on a different stream.
        totals.record_stream(torch.cuda.current_stream(buffer.device))
    return totals


def _only_run(buffer: torch.Tensor, table: RunTable) -> torch.Tensor:
    numel = table.numel
    return buffer if numel == buffer.numel() else buffer[table.end - numel : table.end]


def _checked_buffer(buffer: torch.Tensor, table: RunTable) -> torch.Tensor:
    if table.end > buffer.numel():
        raise RunTableError(f"The runs end at {table.end}, beyond a buffer of {buffer.numel()} elements.")
    return _checked_flat(buffer, "buffer")


def _checked_packed(packed: torch.Tensor, table: RunTable, buffer: torch.Tensor) -> torch.Tensor:
    if table.numel != packed.numel():
        raise RunTableError(f"The runs hold {table.numel} elements, but the packed tensor {packed.numel()}.")
    if packed.device != buffer.device:
        raise OperandError(f"The buffer is on {buffer.device}, but the packed tensor on {packed.device}.")
    # With one run, copy_ checks for an overlap itself.
    if len(table) > 1 and -packed.nbytes < packed.data_ptr() - buffer.data_ptr() < buffer.nbytes and not buffer.is_meta:
        raise OperandError("The packed tensor overlaps the buffer.")
    return _checked_flat(packed, "packed tensor")


def _checked_flat(tensor: torch.Tensor, role: str) -> torch.Tensor:
    if tensor.dim() != 1 or not tensor.is_contiguous():
        raise OperandError(
            f"The {role} must be one-dimensional and contiguous, "
            f"but has shape {tuple(tensor.shape)} and strides {tensor.stride()}."
        )
    return tensor.detach() if tensor.requires_grad else tensor


def newest_values(masters: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """Takes each master that still rounds to its weight. Elsewhere the script has edited the weight, which wins."""
    return torch.where(masters.to(weights.dtype) == weights, masters, weights)
