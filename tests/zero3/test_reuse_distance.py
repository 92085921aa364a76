"""The index of the prefetch trace releases the same parameters as DeepSpeed's walk along it."""

from functools import partial

import pytest

import deepspeed_ext as dsx
from tests.support.engines import initialize, make_config, train_step
from tests.support.models import Net, build
from tests.zero3.test_parity import leaf_net

NAME = "_PartitionedParameterCoordinator__params_to_release"
MODELS = {"tied": partial(Net, tied=True), "recomputed": partial(Net, reentrant=True), "leaf": leaf_net}


def compare_answers(engine):
    """Returns a list that gets each answer, once it has been compared."""
    coordinator, answers = engine.optimizer._get_param_coordinator(), []
    ours = getattr(coordinator, NAME)

    def both(module, position):
        answers.append(ours(module, position))
        assert answers[-1] == getattr(type(coordinator), NAME)(coordinator, module, position)
        return answers[-1]

    both.cache_clear = ours.cache_clear
    setattr(coordinator, NAME, both)
    return answers


@pytest.mark.ranks(2)
@pytest.mark.parametrize("model", MODELS)
def test_same_answers_as_deepspeed(model):
    released = []
    for distance, prefetch, persistent in [
        (0, 0, 0),
        (105, 0, 0),
        (106, 0, 0),
        (300, 0, 8),
        (10**9, 0, 0),
        (0, 400, 0),
    ]:
        zero = {"stage3_max_reuse_distance": distance, "stage3_prefetch_bucket_size": prefetch}
        config = make_config(zero=zero | {"stage3_param_persistence_threshold": persistent})
        engine = initialize(build(MODELS[model]), config)
        answers = compare_answers(engine)
        for patterns in (["*"], ["layers.2"], ["layers.0"]):
            dsx.set_trainable(engine, patterns)
            for _ in range(2):
                train_step(engine)
        released.append(sum(map(len, answers)))
    assert released[0] > released[2] > released[4] > 0
