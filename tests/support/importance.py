"""The rules of the ``importance`` schedule, checked from the reference's gradients and without the package."""

import math

import pytest

from tests.support.engines import trainable_names


def schedule_state(engine):
    return engine.optimizer._job.schedule_state.record()


class ImportanceRules:
    """For blocks that are whole matrices. Which of them chance picks is tested apart, by counting draws."""

    def __init__(self):
        self.averages = {}
        """By the reference's parameter, which outlasts a change of name."""

    def train(self, twin, fraction, blocks, always=()):
        """One step under the schedule. Returns the blocks that trained in it."""
        params = twin.reference.params
        twin.engine.optimizer.refresh_trainable()
        trains = trainable_names(twin.engine)
        drawn = [name for name in trains if name not in always]
        assert set(always) <= set(trains) and set(drawn) <= set(blocks)
        room = fraction * sum(param.numel() for param in params.values()) - sum(params[n].numel() for n in trains)
        assert room >= 0 and all(params[name].numel() > room for name in blocks if name not in drawn)
        twin.reference.select(trains, twin.on_freeze)
        twin.train()
        for name in drawn:
            value = twin.norms[name] / math.sqrt(params[name].numel())
            self.averages[params[name]] = 0.9 * self.averages.get(params[name], value) + 0.1 * value
        self.check(twin)
        return drawn

    def check(self, twin):
        expected = {name: self.averages[p] for name, p in twin.reference.params.items() if p in self.averages}
        assert schedule_state(twin.engine)["averages"] == pytest.approx(expected, rel=1e-4, abs=1e-7)
