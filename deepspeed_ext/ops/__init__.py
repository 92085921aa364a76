"""Kernels that apply a table of elements to a flat buffer. They are internal, and an import compiles nothing."""

from deepspeed_ext.ops.backend import prepare
from deepspeed_ext.ops.functional import OperandError, Table, gather, is_contiguous, mask, scatter, scatter_rounded
from deepspeed_ext.ops.strided import Period, StridedTable
from deepspeed_ext.ops.table import RunTable, RunTableError

__all__ = [
    "OperandError",
    "Period",
    "RunTable",
    "RunTableError",
    "StridedTable",
    "Table",
    "gather",
    "is_contiguous",
    "mask",
    "prepare",
    "scatter",
    "scatter_rounded",
]
