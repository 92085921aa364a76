"""Kernels that apply a table of runs to a flat buffer. Importing them builds nothing."""

from deepspeed_ext.ops.backend import prepare
from deepspeed_ext.ops.errors import OperandError, RunTableError
from deepspeed_ext.ops.functional import gather, mask, scatter
from deepspeed_ext.ops.table import RunTable

__all__ = ["OperandError", "RunTable", "RunTableError", "gather", "mask", "prepare", "scatter"]
