"""The choice of files to keep, over runs far longer than a test can train."""

import random

import pytest

from deepspeed_ext.checkpoint.storage.compaction import MOST_FILES, Use, files_to_keep


@pytest.mark.parametrize("layers", [32, 80, 126])
@pytest.mark.parametrize("shuffled", [False, True])
def test_four_passes_of_badam_in_bf16_with_a_save_at_each_switch(layers, shuffled):
    files, written, generator = [(layers + 3, set(range(layers + 3)))], 0, random.Random(0)
    passes = [generator.sample(range(layers), layers) if shuffled else range(layers) for _ in range(4)]
    for layer in (layer for order in passes for layer in order):
        files = [(total, held - {layer}) for total, held in files if held - {layer}]
        kept = files_to_keep({n: Use(total, len(held)) for n, (total, held) in enumerate(files)}, 0, MOST_FILES - 2)
        merged = set().union(*(held for n, (_, held) in enumerate(files) if n not in kept))
        files = [*(files[n] for n in kept), *[(len(merged), merged)] * bool(merged), (1, {layer})]
        written += 14 + 2 * len(merged)
        assert len(files) + 1 <= MOST_FILES and sum(total for total, _ in files) <= 2 * (layers + 3)
    assert written <= 1.35 * 14 * 4 * layers


def test_the_files_of_format_1_are_merged_once():
    kept = files_to_keep(dict.fromkeys(range(256), Use(10, 10)), 0, MOST_FILES - 2)
    assert len(kept) < MOST_FILES - 2
