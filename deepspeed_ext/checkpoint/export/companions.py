"""Finds the tokenizer, the generation config and the code that an exported model needs to generate as it is."""

from __future__ import annotations

import json
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ...errors import name_some, warn
from ..format.schema import HuggingFace
from ..storage.reader import Reader
from .base_model import folders_of_base

GENERATION_CONFIG = "generation_config.json"

_SIGNS_OF_A_TOKENIZER = ("tokenizer_config.json", "tokenizer.json")
_TOKENIZER_FILES = (
    *("tokenizer*", "tokenization_*.py", "special_tokens_map.json", "added_tokens.json", "*vocab.*", "merges.txt"),
    *("*.model", "*.spm", "*.tiktoken", "chat_template.*", "additional_chat_templates/*"),
)
# ms-swift reads the model's type and chat template from the first file, and more LoRA settings from the second.
_FILES_OF_TRAINERS = ("args.json", "additional_config.json")


class Companions:
    """Owns the folders to search. The run's come before the base model's, since the run may have added tokens."""

    def __init__(self, reader: Reader, base: Path | None, model: HuggingFace) -> None:
        self._model, self._manifest = model, reader.manifest
        self._of_run = list(_folders_of_run(reader.path.absolute()))
        given = [] if base is None else [base if base.is_dir() else base.parent]
        self._folders = [*self._of_run, *given, *folders_of_base(model)]

    def copy_generation_config(self, destination: Path) -> None:
        _copy_first(GENERATION_CONFIG, self._folders, destination)

    def copy_settings(self, destination: Path, output: Path) -> None:
        """Copies the configs of the processors, unless ``output`` has its own, and those of the tool that trained."""
        for name in {path.name for folder in self._folders for path in folder.glob("*processor_config.json")}:
            _copy_first(name, [output, *self._folders], destination)
        for name in _FILES_OF_TRAINERS:
            _copy_first(name, self._of_run, destination)

    def copy_model_code(self, destination: Path) -> None:
        """A model that is loaded with ``trust_remote_code`` names Python files beside its config."""
        classes = [name for name in (self._model.config.get("auto_map") or {}).values() if isinstance(name, str)]
        # A name with two dashes is that of another repository's file.
        modules = sorted({f"{name.rpartition('.')[0]}.py" for name in classes if "--" not in name})
        if not modules:
            return
        source = next((f for f in self._folders if all((f / module).is_file() for module in modules)), None)
        if source is None:
            warn(f"the model's config names {name_some(modules)}, which was not found; copy it to the exported folder")
            return
        for path in source.glob("*.py"):  # they may import each other
            if not path.name.startswith("zero_to_"):
                shutil.copyfile(path, destination / path.name)

    def copy_tokenizer(self, destination: Path) -> Path | None:
        """Returns the folder that the tokenizer came from, or None if none was found."""
        source = next(filter(self._has_fitting_tokenizer, self._folders), None)
        if source is None:
            return None
        for path in {path for pattern in _TOKENIZER_FILES for path in source.glob(pattern) if path.is_file()}:
            copy = destination / path.relative_to(source)
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, copy)
        return source

    def _has_fitting_tokenizer(self, folder: Path) -> bool:
        """Rejects a base tokenizer that lacks tokens which the run has added, since it would silently split them."""
        with suppress(OSError, ValueError, LookupError):
            if folder not in self._of_run:
                size = _vocabulary(self._model.config)
                if size != _vocabulary(json.loads((folder / "config.json").read_bytes())):
                    return False
                # New tokens may have gone into the table's spare rows, which then trained by themselves.
                parts = [part for cohort in self._manifest.cohorts for part in cohort.rows.values()]
                rows = [part for part in parts if part.shape[:1] == (size,) and not (part.is_whole or part.dim)]
                ends = [part.intervals()[-1][1] for part in rows]
                if ends and max(ends) > _count_tokens(json.loads((folder / "tokenizer.json").read_bytes())):
                    return False
        return has_tokenizer(folder)


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _SIGNS_OF_A_TOKENIZER)


def _copy_first(name: str, folders: list[Path], destination: Path) -> None:
    if source := next((folder for folder in folders if (folder / name).is_file()), None):
        shutil.copyfile(source / name, destination / name)


def _folders_of_run(checkpoint: Path) -> Iterator[Path]:
    """Yields the tag's folder, its save directory, and Trainer's ``output_dir`` above that."""
    yield checkpoint
    # A tag may have slashes, so find its save directory by the script there. A moved tag has no save directory.
    if directory := next((f for f in (checkpoint, *checkpoint.parents) if (f / "zero_to_fp32.py").exists()), None):
        yield directory
        if re.fullmatch(r"checkpoint-\d+", directory.name):
            yield directory.parent


def _vocabulary(config: dict) -> object:
    return config.get("vocab_size") or (config.get("text_config") or {}).get("vocab_size")


def _count_tokens(tokenizer: dict) -> int:
    return max([len(tokenizer["model"]["vocab"]), *(token["id"] + 1 for token in tokenizer["added_tokens"])])
