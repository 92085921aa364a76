"""Turns name patterns into the parts of tensors that train. It needs no engine and no process group."""

from .axolotl import resolve_axolotl
from .catalog import Catalog, Selected, TensorInfo, by_name, describe, elements, labels, whole
from .factors import Factors
from .part import Part, intersect, refuse_crossing, subtract, union, unite
from .patterns import Selection, resolve
