"""As ``test_stress``, for the optimizers that get whole tensors. ``STRESS_ACTIONS`` and ``STRESS_SEED`` apply too."""

import os
import random
import warnings

import pytest
import torch
import torch.distributed as dist

import deepspeed_ext as dsx
from tests.support import engines, optimizers
from tests.support.failures import attempt, attempt_step
from tests.support.runs import edit
from tests.support.whole_tensors import MATRICES, WholeTwin, patterns

ACTIONS = int(os.environ.get("STRESS_ACTIONS", "200")) // 4
NAMES = [*MATRICES, "embed.weight", "layers.1.norm.weight", "head.bias", "gain"]
MODES = [{}, engines.BF16, {"gradient_clipping": 0.2}, {"block": {"keep_gathered": "all"}}]


class Job:
    """One life of a run, between a load and a save. Every rank draws the same actions."""

    def __init__(self, make, mode, stage, folder, seed):
        self.random, self.folder = random.Random(seed), folder
        zero = {"stage": stage, **self.random.choice([{}, engines.OFFLOAD_OPTIMIZER if stage else {}])}
        self.twin = WholeTwin(make, {"gain": None}, zero=zero, **mode)
        self.engine, self.is_offloaded = self.twin.engine, len(zero) > 1
        if (folder / "twin").exists():
            self.twin.load(folder)

    def selection(self):
        """Few enough choices for a selection to come back."""
        names = self.random.sample(NAMES, self.random.randint(1, 5))
        return {
            name: self.random.choice([None] if name == "gain" else [None, None, [0, 5], [1, 2, 5]]) for name in names
        }

    def step(self):
        self.twin.train()

    def switch(self):
        self.twin.select(self.selection(), self.random.choice(["drop", "keep", "offload"]))

    def reset(self):
        name, reference = self.random.choice(NAMES), self.twin.reference
        dsx.reset_optimizer_state(self.engine, name)
        reference.reset([unit for unit in reference.masters if unit[0] == name])

    def edit(self):
        name, reference = self.random.choice(NAMES), self.twin.reference
        edit(self.engine, name, lambda weight: weight.mul_(2))
        reference.params[name].data.mul_(2)
        for unit in [unit for unit in reference.masters if unit[0] == name]:
            reference.masters[unit].data.copy_(reference.cut(unit, reference.params[name].data))

    def overflow(self):
        self.twin.backward(float("inf") if dist.get_rank() == 0 else 1.0)
        self.engine.step()
        assert not self.engine.was_step_applied()

    def offload(self):
        if not self.is_offloaded:
            self.engine.offload_states()

    def fail_in_switch(self):
        """What a failure may cost is tested elsewhere. Here the ranks must fail alike, and a load must work."""
        self.twin.save(self.folder)
        selected, nth = patterns(self.selection()), self.random.randint(1, 8)
        attempt(lambda: dsx.set_trainable(self.engine, selected, "offload"), nth, rank=nth)
        self.twin.load(self.folder)

    @torch.compiler.set_stance("force_eager")  # as in the twin's own steps
    def fail_in_step(self):
        self.twin.save(self.folder)
        self.twin.backward()
        attempt_step(self.engine, nth := self.random.randint(1, 30), rank=nth)
        self.twin.load(self.folder)

    def check_costs(self):
        """The ranks have state for what the reference has, and for no more."""
        reference, optimizer = self.twin.reference, self.engine.basic_optimizer
        expected = {unit for unit, master in reference.masters.items() if unit[0] not in reference.by_index}
        cohorts = self.engine.optimizer._job.state.store.cohorts
        whole = [cohort for cohort in cohorts if not cohort.is_divisible]
        assert {(cohort.shard.name, tuple(cohort.part.listed().tolist())) for cohort in whole} == expected
        assert {key for key, own in optimizer.state.items() if own} <= {c.key for c in cohorts if c.is_held}


def live(count, **settings):
    job = Job(**settings)
    rare = [job.reset, job.edit, job.overflow, job.offload, job.fail_in_switch, job.fail_in_step]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # random actions earn every piece of advice
        for action in job.random.choices([job.step, job.switch, *rare], [8, 5, *[1] * len(rare)], k=count):
            print(action.__name__, flush=True)
            action()
            job.twin.check()
            job.check_costs()
    job.twin.save(job.folder)


@pytest.mark.timeout(0 if "STRESS_ACTIONS" in os.environ else 600)
@pytest.mark.weekly(make=optimizers.apollo)
@pytest.mark.parametrize(
    "make", [optimizers.muon_with_adam, optimizers.apollo, optimizers.couples], ids=lambda make: make.__name__
)
def test_random_sequences_keep_the_promises(launch, make, tmp_path):
    first = int(os.environ.get("STRESS_SEED", "0"))
    for seed in range(first, first + max(ACTIONS // 50, 1)):
        draw = random.Random(f"{seed}{make.__name__}")
        (folder := tmp_path / str(seed)).mkdir()
        settings = {"make": make, "mode": draw.choice(MODES), "folder": folder, "count": 10}
        for _ in range(5):
            size = draw.randint(1, 3)
            launch(size, live, stage=draw.choice([3, 3, 2, 1, 0]), seed=draw.random(), **settings)
