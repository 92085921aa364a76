"""Reads ESFT's expert files, which list the experts that train in each layer."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, StrictBool, StrictInt, ValidationError

from ..errors import SelectionError, name_some
from ..messages import clip
from .catalog import Catalog, Selected, whole
from .experts import find_experts
from .yaml_file import read_bytes, without_duplicates

_SHARED = re.compile(r"(?:^|\.)shared_(?:experts?|mlp)\.")


class ExpertFile(BaseModel):
    """The content of such a file."""

    model_config = ConfigDict(extra="forbid")

    experts: dict[Annotated[str, Field(pattern=r"^(0|[1-9][0-9]{0,8})$")], list[Annotated[StrictInt, Field(ge=0)]]]
    shared_experts: StrictBool = False
    non_expert_modules: StrictBool = False

    def matches(self, catalog: Catalog) -> Iterator[tuple[str, Selected]]:
        """Yields each entry with what it selects."""
        layers = find_experts(catalog)
        if not layers:
            raise SelectionError("the file lists experts, and the model has none")
        for key, indices in self.experts.items():
            found = [layer for layer in layers if layer.number == int(key)]
            if not indices:
                continue
            if len(found) != 1:
                known = name_some(layer.path for layer in found or layers)
                raise SelectionError(f"the model has {len(found)} layers of experts with the number {key}: {known}")
            if max(indices) >= found[0].count:
                raise SelectionError(f"{found[0].path} has {found[0].count} experts, and no expert {max(indices)}")
            yield f"experts of layer {key}", found[0].select(indices)
        routed = {tensor for layer in layers for tensor in layer.tensors}
        others = [tensor for tensor in catalog if tensor not in routed]
        for flag, is_shared in (("shared_experts", True), ("non_expert_modules", False)):
            if getattr(self, flag):
                yield flag, whole(tensor for tensor in others if bool(_SHARED.search(tensor.name)) == is_shared)


def read_expert_file(path: Path) -> ExpertFile | None:
    """Returns None for JSON that has ``unfrozen_parameters``, and so is a config of axolotl's."""
    try:
        content = json.loads(read_bytes(path), object_pairs_hook=without_duplicates)
        if isinstance(content, dict) and "unfrozen_parameters" in content:
            return None
        return ExpertFile.model_validate(content)
    except ValidationError as error:
        problem = error.errors()[0]
        where = clip(".".join(map(str, problem["loc"])) or "its content", 80)
        raise SelectionError(f"{clip(str(path))} is not an expert file of ESFT: {where}: {problem['msg']}") from None
    except (OSError, ValueError, RecursionError) as error:
        raise SelectionError(f"cannot read {clip(str(path))} as JSON: {clip(str(error))}") from None
