"""Turns name patterns and rows into the elements that train. It needs no engine and no process group."""

from .axolotl import resolve_axolotl
from .catalog import Catalog, TensorInfo
from .factors import Factors
from .patterns import Selection, resolve
from .rows import NO_ROWS, Rows, RowsByName, intersect, subtract, union, unite

__all__ = [
    "NO_ROWS",
    "Catalog",
    "Factors",
    "Rows",
    "RowsByName",
    "Selection",
    "TensorInfo",
    "intersect",
    "resolve",
    "resolve_axolotl",
    "subtract",
    "union",
    "unite",
]
