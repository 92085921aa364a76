"""Kernels that apply a table of runs to a flat buffer. They are internal, and an import compiles nothing."""

from deepspeed_ext.ops.backend import prepare
from deepspeed_ext.ops.functional import OperandError, gather, mask, scatter
from deepspeed_ext.ops.table import RunTable, RunTableError

__all__ = ["OperandError", "RunTable", "RunTableError", "gather", "mask", "prepare", "scatter"]
