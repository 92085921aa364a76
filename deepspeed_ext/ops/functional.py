"""The entry points of the kernels. Each function checks its operands and then picks an implementation.

The tensors must be contiguous, one-dimensional and on one device, and must not overlap. They may be views at any
offset. A bad table raises ``RunTableError``, and a bad tensor ``OperandError``, before anything is written. Autograd
does not record these calls, but notices that a tensor was written. Conversions are bit-equal to ``Tensor.to``, except
for the payload of a NaN.

A contiguous table is applied by slicing, so a step on whole tensors needs no compiler. Any other call is one
kernel launch, however many runs or rows there are. On CUDA the kernel runs on the current stream and the call does not
wait, except that the first use of a table on a device uploads the table with a blocking copy.

``compiled=False`` chooses the plain-torch kernels, for a tool that should not wait for a compiler.
"""

from types import ModuleType

import torch
from torch.autograd.graph import increment_version

from deepspeed_ext.errors import DeepSpeedExtError
from deepspeed_ext.ops import library, reference
from deepspeed_ext.ops.backend import prepare
from deepspeed_ext.ops.strided import StridedTable
from deepspeed_ext.ops.table import RunTable, RunTableError

_HOST = torch.device("cpu")

Table = RunTable | StridedTable


class OperandError(DeepSpeedExtError):
    """The tensors given to a kernel have the wrong layout, are on two devices, or overlap."""


def is_contiguous(table: Table) -> bool:
    return isinstance(table, RunTable) and len(table) <= 1


def mask(buffer: torch.Tensor, table: Table) -> None:
    """Zeroes every element of ``buffer`` outside the table, inf and NaN included."""
    buffer = _checked_buffer(buffer, table)
    kernels = library if not is_contiguous(table) and _is_compiled(buffer) else reference
    if isinstance(table, RunTable) and len(table) > 1:
        kernels.mask(buffer, _totals(table, buffer, kernels))
    else:
        for outside in (buffer[: table.begin], buffer[table.end :]):
            if len(outside):
                outside.zero_()
        if isinstance(table, StridedTable):
            period = table.period
            flags = _in_use(period.entries(buffer.device, as_flags=True))
            first = (table.origin + table.begin) % (period.units * period.width)
            kernels.mask_strided(buffer[table.begin : table.end], flags, period.units, period.width, first)
    increment_version(buffer)


def gather(buffer: torch.Tensor, table: Table, packed: torch.Tensor, *, compiled: bool = True) -> None:
    """Fills ``packed`` with the table's elements of ``buffer``, converted as ``Tensor.to`` would."""
    buffer = _checked_buffer(buffer, table)
    packed = _checked_packed(packed, table, buffer)
    if is_contiguous(table):
        packed.copy_(_only_run(buffer, table))
        return
    kernels = library if compiled and _is_compiled(buffer, packed) else reference
    if isinstance(table, RunTable):
        kernels.gather(buffer, _totals(table, buffer, kernels), packed)
    else:
        kernels.gather_strided(buffer[table.begin :], *_period(table, buffer), packed)
    increment_version(packed)


def scatter(packed: torch.Tensor, table: Table, buffer: torch.Tensor, *, compiled: bool = True) -> None:
    """Writes ``packed`` to the table's elements of ``buffer``, converted as ``Tensor.to`` would, and to no others."""
    buffer = _checked_buffer(buffer, table)
    packed = _checked_packed(packed, table, buffer)
    if is_contiguous(table):
        _only_run(buffer, table).copy_(packed)
        return
    kernels = library if compiled and _is_compiled(buffer, packed) else reference
    if isinstance(table, RunTable):
        kernels.scatter(packed, _totals(table, buffer, kernels), buffer)
    else:
        kernels.scatter_strided(packed, *_period(table, buffer), buffer[table.begin :])
    increment_version(buffer)


def scatter_rounded(packed: torch.Tensor, table: Table, buffer: torch.Tensor, key: int, origin: int = 0) -> None:
    """``scatter`` to a narrower dtype, in which each value becomes one of its two neighbours at random.

    The noise for ``buffer[i]`` depends only on ``key`` and ``origin + i``. Even a contiguous table takes a kernel.
    """
    buffer = _checked_buffer(buffer, table)
    packed = _checked_packed(packed, table, buffer)
    if buffer.itemsize >= packed.itemsize:
        raise OperandError(f"There is nothing to round from {packed.dtype} to {buffer.dtype}.")
    kernels = library if _is_compiled(buffer, packed) else reference
    if isinstance(table, RunTable):
        kernels.round(packed, _totals(table, buffer, kernels), buffer, reference.shifted_key(key, origin))
    else:
        key = reference.shifted_key(key, origin + table.begin)
        kernels.round_strided(packed, *_period(table, buffer), buffer[table.begin :], key)
    increment_version(buffer)


def _is_compiled(*tensors: torch.Tensor) -> bool:
    return all(tensor.dtype in library.COMPILED_DTYPES for tensor in tensors) and prepare(tensors[0].device).compiled


def _totals(table: RunTable, buffer: torch.Tensor, kernels: ModuleType) -> torch.Tensor:
    return _in_use(table.totals(buffer.device if kernels is library else _HOST))


def _period(table: StridedTable, buffer: torch.Tensor) -> tuple[torch.Tensor, int, int, int]:
    period = table.period
    return _in_use(period.entries(buffer.device)), period.units, period.width, table.first % period.numel


def _in_use(stored: torch.Tensor) -> torch.Tensor:
    if stored.is_cuda:
        # The table may be freed while a kernel that reads it is still queued on a different stream.
        stored.record_stream(torch.cuda.current_stream(stored.device))
    return stored


def _only_run(buffer: torch.Tensor, table: Table) -> torch.Tensor:
    numel = table.numel
    return buffer if numel == buffer.numel() else buffer[table.end - numel : table.end]


def _checked_buffer(buffer: torch.Tensor, table: Table) -> torch.Tensor:
    if table.end > buffer.numel():
        raise RunTableError(f"The runs end at {table.end}, beyond a buffer of {buffer.numel()} elements.")
    return _checked_flat(buffer, "buffer")


def _checked_packed(packed: torch.Tensor, table: Table, buffer: torch.Tensor) -> torch.Tensor:
    if table.numel != packed.numel():
        raise RunTableError(f"The runs hold {table.numel} elements, but the packed tensor {packed.numel()}.")
    if packed.device != buffer.device:
        raise OperandError(f"The buffer is on {buffer.device}, but the packed tensor on {packed.device}.")
    overlaps = -packed.nbytes < packed.data_ptr() - buffer.data_ptr() < buffer.nbytes and not buffer.is_meta
    if overlaps and not is_contiguous(table):  # copy_ checks the others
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
