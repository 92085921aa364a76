"""Names and rows -> which elements train. Internal; knows nothing of DeepSpeed or of process groups."""

from .axolotl import resolve_axolotl
from .catalog import Catalog, TensorInfo, full_shape
from .patterns import Selection, resolve
from .rows import NO_ROWS, Rows, RowsByName, intersect, subtract, unite

__all__ = [
    "NO_ROWS",
    "Catalog",
    "Rows",
    "RowsByName",
    "Selection",
    "TensorInfo",
    "full_shape",
    "intersect",
    "resolve",
    "resolve_axolotl",
    "subtract",
    "unite",
]
