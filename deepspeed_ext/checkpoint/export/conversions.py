"""Records and applies the conversions by which transformers 5 renames, fuses and splits the tensors of a model's files.

A record is the class name and the arguments of one of transformers' conversion objects. transformers itself carries
them out, and is imported only for a model that has any.
"""

from __future__ import annotations

import copy
import inspect
import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from ..format.schema import HuggingFace, foreign_errors
from .output_files import Item
from .skeleton import build_config, build_skeleton

Record = dict[str, Any]
Tensors = dict[str, torch.Tensor]
Convert = Callable[[Tensors], Tensors]

_SCOPE = ("scope_prefix", "base_model_prefix")
_PROBLEM = "transformers renames, fuses or splits the tensors in this model's files, and cannot do so here"
_ADVICE = ". Install the release of transformers that the run used"


def record_conversions(model: Any) -> list[Record] | None:
    """Records the conversions that ``save_pretrained`` would undo. Returns None if one is not transformers' own."""
    try:
        from transformers import core_model_loading as loading
        from transformers.conversion_mapping import get_model_conversion_mapping

        used = getattr(model, "_weight_conversions", None)
        if used is None:  # the model was not loaded from files, so it had no other prefix there
            usual = get_model_conversion_mapping(model, add_legacy=False)
            used = [each for each in usual if not isinstance(each, getattr(loading, "PrefixChange", ()))]
        return json.loads(json.dumps(used, default=partial(_record, loading)))
    except (ImportError, AttributeError, TypeError, ValueError):
        return None


def as_saved(items: list[Item], model: HuggingFace, shapes: Tensors) -> list[Item]:
    """Returns the tensors that ``save_pretrained`` writes for these. ``shapes`` has all of the model's parameters."""
    with foreign_errors(_PROBLEM, _ADVICE):
        records = _usual_records(model, shapes) if model.conversions is None else model.conversions
        if not records or model.config.get("quantization_config"):
            return items
        from transformers.core_model_loading import revert_weight_conversion

        return list(converted(items, partial(revert_weight_conversion, _outline(model, records, shapes))))


def as_loaded(items: list[Item], model: HuggingFace, shapes: Tensors) -> list[Item]:
    """Returns the tensors that ``from_pretrained`` makes by renaming, fusing, splitting or reordering these."""
    with foreign_errors(_PROBLEM, _ADVICE):
        records = model.conversions or _usual_records(model, shapes)
        if not records:
            return []
        from transformers import core_model_loading as loading

        outline = _outline(model, records, shapes)
        renamings = [each for each in outline._weight_conversions if isinstance(each, loading.WeightRenaming)]
        converters = [each for each in outline._weight_conversions if isinstance(each, loading.WeightConverter)]
        by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
        groups: dict[str, list[tuple[str, Item]]] = {}
        renamed = []
        for item in sorted(items, key=lambda item: loading.dot_natural_key(item.names[0])):
            target, pattern = loading.rename_source_key(item.names[0], renamings, converters)
            if pattern is not None:
                groups.setdefault(target, []).append((pattern, item))
            elif target != item.names[0]:
                renamed.append(item._replace(names=[target]))

    def convert(target: str, hollow: bool) -> Tensors:
        converter: Any = copy.deepcopy(by_pattern[groups[target][0][0]])
        for pattern, item in groups[target]:
            converter.add_tensor(target, item.names[0], pattern, item.on_meta() if hollow else item.read())
        with foreign_errors(_PROBLEM, _ADVICE):
            results = converter.convert(target, model=outline, config=outline.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in results.items()}

    def read(target: str, name: str) -> torch.Tensor:
        return convert(target, hollow=False)[name].contiguous()

    return renamed + [
        Item([name], result.shape, result.dtype, partial(read, target, name))
        for target in groups
        for name, result in convert(target, hollow=True).items()
    ]


def converted(items: Iterable[Item], convert: Convert) -> Iterator[Item]:
    """Yields what ``convert`` would make of all the tensors. Reading a result reads only the tensors that it needs."""
    by_name = {name: item for item in items for name in item.names}
    hollow = {name: item.on_meta() for name, item in by_name.items()}
    for names, outputs in _independent_groups(hollow, convert, convert(hollow), depth=1):
        group = _Group({name: by_name[name] for name in names}, convert)
        for name, output in outputs.items():
            yield Item([name], output.shape, output.dtype, partial(group.take, name))


def _independent_groups(
    inputs: Tensors, convert: Convert, outputs: Tensors, depth: int
) -> Iterator[tuple[list[str], Tensors]]:
    """Splits the tensors by submodule, for as long as the groups convert separately to the same ``outputs``."""
    if len(inputs) > 1:
        subsets: dict[tuple[str, ...], Tensors] = defaultdict(dict)
        for name, value in inputs.items():
            subsets[tuple(name.split(".")[:depth])][name] = value
        results = [outputs] if len(subsets) == 1 else _convert_apart(list(subsets.values()), convert, outputs)
        if results:
            for subset, own in zip(subsets.values(), results, strict=True):
                yield from _independent_groups(subset, convert, own, depth + 1)
            return
    yield list(inputs), outputs


def _convert_apart(subsets: list[Tensors], convert: Convert, together: Tensors) -> list[Tensors]:
    try:
        results = [convert(subset) for subset in subsets]
    except Exception:  # the conversion worked on all inputs together, so this subset lacks one
        return []
    shapes = sorted((name, tuple(value.shape)) for subset in results for name, value in subset.items())
    return results if shapes == sorted((name, tuple(value.shape)) for name, value in together.items()) else []


class _Group:
    """Owns tensors that must be converted together, and converts them when the first result is needed."""

    def __init__(self, inputs: dict[str, Item], convert: Convert) -> None:
        self._inputs = inputs
        self._convert = convert
        self._outputs: Tensors = {}

    def take(self, name: str) -> torch.Tensor:
        if not self._outputs:
            self._outputs = self._convert({key: item.read() for key, item in self._inputs.items()})
        output = self._outputs.pop(name)
        # A view, such as one expert of many, would keep all of its base in memory.
        is_view = output.untyped_storage().nbytes() > output.nbytes
        return output.clone(memory_format=torch.contiguous_format) if is_view else output.contiguous()


def _usual_records(model: HuggingFace, shapes: Tensors) -> list[Record]:
    """Returns the usual conversions of the model's class, for a checkpoint that records none."""
    if model.library != "transformers" or str(model.config.get("transformers_version", "4.")).startswith("4."):
        return []
    try:
        import transformers.core_model_loading  # noqa: F401
    except ImportError:
        # transformers 5 also reads its own names, but every other reader would fill fused experts at random.
        if any("experts" in name.split(".") and tensor.dim() == 3 for name, tensor in shapes.items()):
            raise
        return []
    skeleton = build_skeleton(model)
    return [] if skeleton is None else record_conversions(skeleton) or []


def _outline(model: HuggingFace, records: list[Record], shapes: Tensors) -> Any:
    """Returns as much of a model as the conversions look at, so that a model's own code need not run."""
    from transformers import core_model_loading as loading

    return SimpleNamespace(
        config=build_config(model),
        get_parameter=shapes.__getitem__,
        _weight_conversions=json.loads(json.dumps(records), object_hook=partial(_rebuild, loading)),
    )


def _record(loading: Any, conversion: Any) -> Record:
    kind = type(conversion)
    if getattr(loading, kind.__name__, None) is not kind:
        raise TypeError(f"{kind.__name__} is not one of transformers' conversions")
    # The constructor rewrites the patterns that it is given.
    arguments = [
        [key, getattr(conversion, f"_original_{key}" if hasattr(conversion, f"_original_{key}") else key)]
        for key in inspect.signature(kind).parameters
    ]
    scope = {key: getattr(conversion, key) for key in _SCOPE if getattr(conversion, key, None) is not None}
    return {"class": kind.__name__, "arguments": arguments, **scope}


def _rebuild(loading: Any, record: Record) -> Any:
    kind = getattr(loading, record["class"])
    if not issubclass(kind, (loading.WeightTransform, loading.ConversionOps)):
        raise TypeError(f"{record['class']} is not a conversion")
    conversion = kind(**dict(record["arguments"]))
    for key in record.keys() & _SCOPE:
        setattr(conversion, key, record[key])
    return conversion
