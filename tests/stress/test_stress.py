"""Random sequences of everything that a run can do, with the promises checked after each action.

``STRESS_ACTIONS=10000 STRESS_SEED=100 pytest tests/stress -s`` is the long version. A failure shows its sequence; run
the seed that was printed last with ``STRESS_SHRINK=1`` for a shorter one, which takes minutes.
"""

import os
import shutil
import tempfile
from collections import Counter
from dataclasses import dataclass, replace

import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test

from tests.stress import run
from tests.stress.run import Setup

LONG = "STRESS_ACTIONS" in os.environ
ACTIONS = int(os.environ.get("STRESS_ACTIONS", "300"))

policies = st.sampled_from(["drop", "keep", "offload"])
setups = st.builds(
    Setup,
    precision=st.sampled_from(list(run.PRECISIONS)),
    accumulation=st.integers(1, 3),
    offload=st.sampled_from(list(run.OFFLOADS)),
    on_freeze=st.sampled_from([None, None, "drop", "keep", "offload"]),
    tied=st.booleans(),
    persistent=st.booleans(),
    clipping=st.sampled_from([0.0, 0.2]),
    reentrant=st.sampled_from([None, False, True]),
    columns=st.booleans(),
    scaled=st.booleans(),
    warmup=st.sampled_from([0, 3]),
    keep=st.none() if "TEST_KEEP" in os.environ else st.sampled_from(["none", "half", "all"]),
)
stages = st.just(3) if "TEST_KEEP" in os.environ else st.sampled_from([3, 3, 2, 1, 0])
world_sizes = st.integers(1, 3)
fragments = st.sampled_from(["embed", "head", "layers.0", "layers.1", "norm", "linear", "bias", "lora", "gain", "."])
rows = st.lists(st.integers(0, 23), min_size=1, max_size=8)
selections = st.lists(st.tuples(fragments, st.none() | rows), min_size=1, max_size=3)
followers = st.sampled_from(["refresh", "forward"])
# Hypothesis leaves rules out of a sequence at random, and without steps there would be no state to get wrong.
steps = st.integers(0, 2)


@dataclass
class Saved:
    without_base: bool
    changes: list


class Machine(RuleBasedStateMachine):
    """Lives in pytest's process, and sends each action to the ranks."""

    def __init__(self, launch, counts=None):
        super().__init__()
        self.launch, self.counts = launch, Counter() if counts is None else counts
        self.folder = tempfile.mkdtemp()
        self.size, self.changes, self.saved = None, [], {}

    def act(self, action, *arguments, steps=0):
        try:
            self.changes = self.launch(self.size, run.act, action=action, arguments=arguments)[0]
        except pytest.fail.Exception as failure:  # pytest would show it without the sequence that Hypothesis attaches
            raise AssertionError(f"{action}{arguments} {failure}") from None
        self.counts[action] += 1
        for _ in range(steps):
            self.act("step")

    def teardown(self):
        shutil.rmtree(self.folder)
        if self.size:
            self.launch(self.size, run.stop)

    @initialize(setup=setups, size=world_sizes, stage=stages, selection=selections)
    def start(self, setup, size, stage, selection):
        self.setup, self.size = replace(setup, stage=stage), size
        self.launch(size, run.start, setup=self.setup)
        self.act("switch", selection, None)

    @rule(action=st.sampled_from(["step", "overflow", "evaluate"]))
    def run_the_model(self, action):
        self.act(action)

    @rule(selection=selections, on_freeze=st.none() | policies, steps=steps)
    def switch(self, selection, on_freeze, steps):
        self.act("switch", selection, on_freeze, steps=steps)

    @rule(fragment=fragments, rows=rows, on_freeze=st.none() | policies, steps=steps)
    def change_rows(self, fragment, rows, on_freeze, steps):
        self.act("change_rows", [(fragment, rows)], on_freeze, steps=steps)

    @rule(fragments=st.lists(fragments, min_size=1, max_size=3), then=followers, steps=steps)
    def flip(self, fragments, then, steps):
        self.act("flip", fragments, then, steps=steps)

    @rule(every=st.integers(1, 2), steps=st.integers(1, 4))
    def draw(self, every, steps):
        self.act("draw", every, steps)

    @rule(selection=selections, steps=steps)
    def reset(self, selection, steps):
        self.act("reset", selection, steps=steps)

    @rule(fragment=fragments, row=st.integers(0, 23))
    def edit(self, fragment, row):
        self.act("edit", fragment, row)

    @rule(size=st.integers(2, 24), steps=steps)
    def resize(self, size, steps):
        self.act("resize", size, steps=steps)

    @precondition(lambda self: sum(action == "add_adapter" for action, _ in self.changes) < 2)
    @rule(layer=st.integers(0, 1), then=followers, steps=steps)
    def add_adapter(self, layer, then, steps):
        self.act("add_adapter", layer, then, steps=steps)

    @rule(number=st.integers(0, 1), then=st.none() | followers, steps=steps)
    def swap_adapter(self, number, then, steps):
        self.act("swap_adapter", number, then, steps=steps)

    @rule(fragment=fragments, rate=st.sampled_from([1e-3, 2e-2]), then=followers, steps=steps)
    def add_group(self, fragment, rate, then, steps):
        self.act("add_group", fragment, rate, then, steps=steps)

    @rule(kinds=st.none() | st.lists(st.integers(0, 4), min_size=1), reload=st.booleans(), steps=steps)
    def offload(self, kinds, reload, steps):
        self.act("offload", kinds, reload, steps=steps)

    @rule(
        selection=selections,
        on_freeze=st.none() | policies,
        nth=st.integers(1, 12),
        rank=st.integers(0, 2),
        steps=steps,
    )
    def fail_in_switch(self, selection, on_freeze, nth, rank, steps):
        self.act("fail_in_switch", selection, on_freeze, nth, rank, steps=steps)

    @rule(nth=st.integers(1, 8), rank=st.integers(0, 2), steps=steps)
    def fail_in_step(self, nth, rank, steps):
        self.act("fail_in_step", self.folder, nth, rank, steps=steps)

    @rule(steps=steps)
    def second_engine(self, steps):
        self.act("second_engine", self.folder, steps=steps)

    @rule(kind=st.sampled_from(run.REFUSALS + run.INTERRUPTIONS))
    def refuse(self, kind):
        if kind in run.INTERRUPTIONS:
            self.act("interrupt", kind)
        else:
            self.act("refuse", kind, self.folder)

    @rule(tag=st.sampled_from("ab"), without_base=st.booleans())
    def save(self, tag, without_base):
        self.act("save", self.folder, tag, without_base)
        self.saved[tag] = Saved(without_base, self.changes)

    @rule(tag=st.sampled_from("ab"), micro_batches=st.integers(1, 3))
    def save_in_window(self, tag, micro_batches):
        self.act("save_in_window", self.folder, tag, micro_batches)
        self.saved[tag] = Saved(False, self.changes)

    @rule(steps=steps)
    def save_swapped(self, steps):
        self.act("save_swapped", self.folder, steps=steps)

    @rule(owner=st.integers(0, 3), micro_batches=st.integers(1, 3))
    def zero_grad(self, owner, micro_batches):
        self.act("zero_grad", owner, micro_batches)

    @rule(tag=st.sampled_from("ab"), size=st.none() | world_sizes, stage=stages, steps=steps)
    def load(self, tag, size, stage, steps):
        """In a new job of this size and stage, or with no size into the running engine, if its model is the same."""
        if tag not in self.saved:
            self.save(tag, without_base=False)
        saved = self.saved[tag]
        if size or saved.without_base or saved.changes != self.changes:
            self.launch(self.size, run.stop)
            self.size, self.setup = size or self.size, replace(self.setup, stage=stage)
            # The base model is that of seed 0. Other initial weights show what a load leaves untouched.
            self.launch(self.size, run.start, setup=self.setup, seed=0 if saved.without_base else 1)
        self.act("load", self.folder, tag, steps=steps)


@pytest.mark.timeout(0 if LONG else 600)
def test_random_sequences_keep_the_promises(launch):
    counts, number = Counter(), int(os.environ.get("STRESS_SEED", "0"))
    options = settings(
        max_examples=10 if LONG else 5,
        stateful_step_count=40 if LONG else 15,
        phases=[Phase.generate, Phase.shrink] if os.environ.get("STRESS_SHRINK") else [Phase.generate],
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    while counts.total() < ACTIONS:
        print(f"seed {number}, after {counts.total()} actions", flush=True)
        run_state_machine_as_test(seed(number)(lambda: Machine(launch, counts)), settings=options)
        number += 1
    print(f"{counts.total()} actions: {dict(counts)}")
