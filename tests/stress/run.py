"""One rank's side of the stress test: the actions, each on the engine and on the reference, and the promises.

Arguments are plain data that fits any state, so that every subsequence of actions is valid and shrinking works. A
selection is a list of (fragment of a name, rows); rows are None or indexes, which wrap around the tensor's length.
"""

import re
import warnings
from collections import Counter
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import deepspeed
import peft.functional
import torch
import torch.distributed as dist
from deepspeed.ops.adam import DeepSpeedCPUAdam
from deepspeed.runtime.zero.offload_config import OffloadStateTypeEnum
from safetensors.torch import save_file
from torch.testing import assert_close

import deepspeed_ext as dsx
from deepspeed_ext import compat
from tests.stress.model import Model
from tests.support import engines
from tests.support.engines import adamw, assert_same_bits, device, raises_everywhere, weights
from tests.support.failures import attempt_step, attempt_switch
from tests.support.importance import ImportanceRules
from tests.support.reference import as_rows, pick
from tests.support.runs import assert_identical, local_state
from tests.support.twin import Twin

PRECISIONS = {
    "fp32": {},
    "bf16": engines.BF16,
    "fp16": {"fp16": {"enabled": True, "initial_scale_power": 7, "loss_scale_window": 8, "hysteresis": 1}},
}
OFFLOADS = {
    "nothing": {},
    "optimizer": engines.OFFLOAD_OPTIMIZER,
    "both": engines.OFFLOAD_OPTIMIZER | engines.OFFLOAD_PARAM,
}
# No resize leaves fewer than two rows.
LR_SCALE = {"layers": 0.5, "layers.1.linear": 2.0, "embed.weight[1::2]": 0.25, "head.bias[-1]": 0.0, "gain": 1.5}
REFUSALS = ["unknown name", "empty set", "row outside", "on_freeze", "ranks differ", "size", "missing tag"]
INTERRUPTIONS = ["switch", "reset", "resize"]


@dataclass(frozen=True)
class Setup:
    precision: str = "fp32"
    accumulation: int = 1
    offload: str = "nothing"
    on_freeze: str | None = None
    tied: bool = False
    persistent: bool = False
    clipping: float = 0.0
    reentrant: bool | None = None
    keep: str | None = None
    stage: int = 3
    scaled: bool = False
    warmup: int = 0
    columns: bool = False
    """Whether the indexes of the layers' matrices, and of their adapters, stand for columns."""


class Groups:
    """The reference's ``group_of``. It is pickled with the reference."""

    def __init__(self, reference):
        self.reference, self.added = reference, {}

    def __call__(self, name):
        return self.added.get(self.reference.params[name], int("bias" in name or "norm" in name or name == "gain"))


class Run:
    def __init__(self, setup, seed=0):
        self.setup = setup
        self.twin = Twin(
            ["gain"],
            partial(Model, setup.tied, setup.reentrant, seed),
            optimizer=adamw if setup.offload == "nothing" else partial(adamw, cls=DeepSpeedCPUAdam),
            reference_optimizer=adamw,
            block={
                "on_freeze": setup.on_freeze,
                "lr_scale": LR_SCALE if setup.scaled else {},
                "thaw_warmup_steps": setup.warmup,
            },
            zero={
                **OFFLOADS[setup.offload],
                "stage": setup.stage,
                "stage3_param_persistence_threshold": 20 * setup.persistent,
            },
            scheduler=partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.98),
            keep=setup.keep,
            gradient_accumulation_steps=setup.accumulation,
            gradient_clipping=setup.clipping,
            **PRECISIONS[setup.precision],
        )
        self.engine, self.model = self.twin.engine, self.twin.model
        engines.keep_alive(self.engine)
        self.reference.group_of = Groups(self.reference)
        self.reference.base = {name: weight.cpu() for name, weight in weights(self.model).items()}
        self._turn_matrices()
        self.restricted = {}
        """The rows that a thaw by flag brings back, for each of the reference's parameters that has not all."""
        self.importance = ImportanceRules()
        self.changes = []
        """What has been done to the model's structure, which a resumed script does again before it loads."""

    @property
    def reference(self):
        return self.twin.reference

    def step(self):
        self.twin.train()

    def overflow(self):
        # At a lower scale, fp16 gradients would underflow.
        if (self.setup.precision != "fp16" or self.engine.optimizer.loss_scale > 16) and self._loss_uses_what_trains():
            self.twin.overflow()

    def limit_loss_scale(self):
        """It doubles every few steps, until sound gradients overflow and a step that should apply is skipped."""
        if self.engine.optimizer.loss_scale > 2**10:
            self.overflow()

    def evaluate(self):
        self.engine.eval()
        with torch.no_grad():
            assert_close(self.engine(self.twin.batch()), self.reference.model(self.twin.batch()))
        self.engine.train()

    def switch(self, selection, on_freeze):
        self._select(self._units(selection), on_freeze)

    def change_rows(self, selection, on_freeze):
        self._select(self.reference.active ^ self._units(selection) or self.reference.active, on_freeze)

    def flip(self, fragments, then):
        names = {name for name, _ in self._units([(fragment, None) for fragment in fragments])}
        for name, param in self.model.named_parameters():
            param.requires_grad_(name in names)
        self._follow_flags(then)

    def draw(self, every, steps):
        """A few steps under ``importance``, with room for one layer's matrix. Its averages outlast the schedule."""
        params = self.reference.params
        blocks = [name for name in params if re.fullmatch(r"layers.*linear(.base_layer)?.weight", name)]
        fraction = 60.5 / sum(param.numel() for param in params.values())
        self._select(pick(self.reference.model, [*blocks, "layers.0.norm", "gain"]), None)
        schedule = {"type": "importance", "every": every, "fraction": fraction, "always": ["gain"]}
        dsx.set_schedule(self.engine, schedule)
        for _ in range(steps):
            self.importance.train(self.twin, fraction, blocks, ["gain"])
        dsx.set_schedule(self.engine, None)
        self._restrict_to(self.reference.active)

    def reset(self, selection):
        self.twin.reset(self._patterns(self._units(selection)))

    def edit(self, fragment, row):
        name, row = min(self._units([(fragment, [row])]))
        self.twin.edit(name, lambda weight: self.reference.units(name, weight)[row].add_(0.125))

    def resize(self, size):
        reference = self.reference
        table = [name for name in reference.params if name.startswith(("embed", "head"))]
        remaining = {(name, row) for name, row in reference.active if name not in table or row < size}
        if not remaining:
            self._refused(dsx.SwitchError, "every trainable row", dsx.hf.resize_token_embeddings, self.model, size)
            return
        before = weights(self.model)
        dsx.hf.resize_token_embeddings(self.model, size, mean_resizing=False)
        after = weights(self.model)
        for name in table:
            param, kept = reference.params[name], min(len(before[name]), size)
            assert_same_bits(after[name][:kept], before[name][:kept], name)
            if pick(reference.model, [name]) <= reference.active:
                remaining |= {(name, row) for row in range(size)}
            param.data, param.grad = torch.cat([param.data[:kept], after[name][kept:]]), None
            if param in self.restricted:
                self._restrict(param, {row for row in self.restricted[param] if row < size})
        for unit in [(name, row) for name, row in reference.masters if name in table and row >= size]:
            reference.active.discard(unit)
            reference.optimizer.state.pop(reference.masters.pop(unit), None)
        reference.select(self._patterns(remaining), "keep")
        self.twin.resync()
        self.changes.append(("resize", (size,)))

    def add_adapter(self, layer, then):
        name = f"adapter{len(self.changes)}"
        # Every rank has its own seed, and the reference has rank 0's.
        for model, seed in [(self.model, dist.get_rank()), (self.reference.model, 0)]:
            torch.manual_seed(100 + seed)
            config = peft.LoraConfig(r=2, lora_alpha=2, target_modules=[f"{layer}.linear"], init_lora_weights=False)
            peft.inject_adapter_in_model(config, model, name)
        self.reference.model.requires_grad_(True)
        self.reference.reread(device(), self.twin.dtype)
        self._turn_matrices()
        self.twin.params = dict(self.model.named_parameters())
        self._follow_flags(then)
        self.changes.append(("add_adapter", (layer, "refresh")))

    def swap_adapter(self, number, then):
        """A reference pass with another adapter, which must change nothing; and then perhaps a swap for good."""
        known = list(getattr(self.model, "peft_config", ()))
        if not known:
            self.add_adapter(number % 2, "refresh")
            return
        layer = next(
            module for module in self.model.modules() if hasattr(module, "active_adapters") and module is not self.model
        )
        active, other = list(layer.active_adapters), known[number % len(known)]
        peft.functional.set_adapter(self.model, [name for name in known if name not in active])
        with torch.no_grad():
            self.engine(self.twin.batch())
        peft.functional.set_adapter(self.model, active)
        # Flags that were set by hand on an adapter that is not in use are PEFT's to clear.
        for name, param in self.model.named_parameters():
            trains = any(name == trained for trained, _ in self.reference.active)
            assert trains or not param.requires_grad or self._trains_adapter(set(known) - set(active)), name
        if then:
            for model in (self.model, self.reference.model):
                peft.functional.set_adapter(model, other)
            self.reference.model.requires_grad_(True)
        self._follow_flags(then or "refresh")

    def add_group(self, fragment, rate, then):
        names, reference = sorted({name for name, _ in self._units([(fragment, None)])}), self.reference
        self.engine.optimizer.add_param_group({"params": [self.twin.params[name] for name in names], "lr": rate})
        reference.group_of.added |= {reference.params[name]: len(reference.optimizer.param_groups) for name in names}
        reference.optimizer.add_param_group({"params": [], "lr": rate})
        reference.select(self._patterns(reference.active))
        if then == "refresh":
            self.engine.optimizer.refresh_trainable()
        else:
            self.step()

    def offload(self, kinds, reload):
        # DeepSpeed refuses it with parameter offload, and at first with optimizer offload too.
        if self.setup.offload not in ("both", *["optimizer"] * compat.is_before("0.19.0")):
            self.engine.offload_states(kinds and [list(OffloadStateTypeEnum)[kind] for kind in kinds])
            if reload:
                self.engine.reload_states()

    def fail_in_switch(self, selection, on_freeze, nth, rank):
        self.engine.reload_states()
        units = self._units(selection)
        if attempt_switch(self.twin, self._patterns(units), on_freeze, nth, rank) is None:
            self._restrict_to(units)

    def fail_in_step(self, folder, nth, rank):
        self.save(folder, "before the step", False)
        self._micro_batches(range(self.setup.accumulation))
        if attempt_step(self.engine, nth, rank):
            self._refused(dsx.DeepSpeedExtError, "Load a checkpoint", self.engine.step)
        self.load(folder, "before the step")

    def second_engine(self, folder):
        self.save(folder, "first engine", False)
        first = self.engine
        self.twin.start_engine()
        engines.keep_alive(self.twin.engine)
        self.engine = self.twin.engine
        with raises_everywhere(dsx.DeepSpeedExtError, "retired"):
            first.step()
        self.load(folder, "first engine")

    def refuse(self, kind, folder):
        select = partial(dsx.set_trainable, self.engine)
        if kind == "ranks differ" and dist.get_world_size() == 1:
            kind = "unknown name"
        self._refused(
            *{
                "unknown name": (dsx.SelectionError, "nowhere", select, ["embed", "nowhere"]),
                "empty set": (dsx.SwitchError, "would be empty", select, ["gain", "!gain"]),
                "row outside": (dsx.SelectionError, "1000", select, ["layers", "embed.weight[1000]"]),
                "on_freeze": (dsx.ConfigError, "forget", select, ["layers"], "forget"),
                "ranks differ": (dsx.RankMismatchError, "embed", select, [f"embed.weight[{dist.get_rank() % 2}]"]),
                "size": (dsx.ConfigError, "positive", dsx.hf.resize_token_embeddings, self.model, 0),
                "missing tag": (dsx.CheckpointError, "absent", self.engine.load_checkpoint, folder, "absent"),
            }[kind]
        )

    def interrupt(self, kind):
        """A step in whose middle a request is refused."""
        other = ["gain"] if len(self.reference.active) > 1 else ["layers"]
        request = {
            "switch": (dsx.set_trainable, self.engine, other),
            "reset": (dsx.reset_optimizer_state, self.engine, ["*"]),
            "resize": (dsx.hf.resize_token_embeddings, self.model, self.model.config.vocab_size + 1),
        }[kind]
        expected = self.twin.expected_gradients(range(self.setup.accumulation))
        opens = self._loss_uses_what_trains()
        for micro in range(self.setup.accumulation):
            if micro:
                self.engine.step()
            self.engine.backward(self.engine(self.twin.batch(micro)))
            if opens:
                self._refused(dsx.SwitchError, "accumulation window", *request)
        self.twin.finish(expected)

    def zero_grad(self, owner, micro_batches):
        """A step whose first micro-batches are discarded, by the engine, the model or one of the two optimizers."""
        micros = range(self.setup.accumulation)
        lost = min(micro_batches, len(micros))
        self._micro_batches(range(lost))
        [self.engine, self.model, self.engine.optimizer, self.engine.basic_optimizer][owner].zero_grad()
        self._micro_batches(rest := micros[lost - 1 :])
        share = len(rest) / len(micros)
        self.twin.finish({name: value * share for name, value in self.twin.expected_gradients(rest).items()})

    def save_in_window(self, folder, tag, micro_batches):
        """Save after some of a step's micro-batches, and finish the step. A load of that tag finishes it too."""
        done = min(micro_batches, self.setup.accumulation)
        self._micro_batches(range(done))
        if done < self.setup.accumulation:
            self.engine.step()
        self.save(folder, tag, False, (done, dist.get_world_size()))
        self._finish_window(done, dist.get_world_size())

    def save_swapped(self, folder):
        """Save other weights, as a moving average's, and put the live ones back."""
        live = weights(self.model)
        self._set_weights({name: weight + 0.25 for name, weight in live.items()})
        self.engine.save_checkpoint(folder, "swapped")
        self._set_weights(live)
        saved = dsx.checkpoint.read_state_dict(folder, "swapped")
        for name, weight in live.items():
            assert_same_bits(saved[name], (weight + 0.25).cpu(), name)

    def save(self, folder, tag, without_base, window=None):
        before = local_state(self.engine)
        client_state = {"steps": self.twin.steps, "window": window}
        self.engine.save_checkpoint(folder, tag, client_state, exclude_frozen_parameters=without_base)
        assert_identical(local_state(self.engine), before)
        whole = weights(self.model)
        save_file(self.reference.base, base := Path(folder, f"base{dist.get_rank()}.safetensors"))
        saved = dsx.checkpoint.read_state_dict(folder, tag, base=base if without_base else None)
        for name in whole:
            assert_same_bits(saved[name], whole[name].cpu(), name)
        if dist.get_rank() == 0:
            ours = (self.reference, self.twin.scheduler, self.restricted, self.importance, self.changes, whole)
            torch.save(ours, Path(folder, f"{tag}.reference"))
        dist.barrier()

    def load(self, folder, tag):
        saved = torch.load(Path(folder, f"{tag}.reference"), map_location=device(), weights_only=False)
        reference, scheduler, restricted, importance, changes, whole = saved
        for action, arguments in changes[len(self.changes) :]:
            getattr(self, action)(*arguments)
        _, client_state = self.engine.load_checkpoint(folder, tag)
        self.twin.reference, self.twin.scheduler, self.twin.steps = reference, scheduler, client_state["steps"]
        self.restricted, self.importance = restricted, importance
        for name, weight in weights(self.model).items():
            assert_same_bits(weight, whole[name], name)
        self.twin.resync()
        if client_state["window"]:
            self._finish_window(*client_state["window"])

    def check_costs(self):
        """Flags and state exist for what trains or was kept, and for no more."""
        names = {name for name, _ in self.reference.active}
        assert {name for name, param in self.model.named_parameters() if param.requires_grad} == names
        cohorts = self.engine.optimizer._job.state.store.cohorts
        held = torch.tensor(sum(cohort.master.numel() for cohort in cohorts), device=device())
        dist.all_reduce(held)
        assert_close(int(held), sum(master.numel() for master in self.reference.masters.values()), atol=0, rtol=0)
        assert set(self.engine.basic_optimizer.state) <= {cohort.param for cohort in cohorts}

    def check_records(self):
        layers = self.engine.optimizer._job.index.history.record()["layers"]
        trained = {name: self.reference.trained[param] for name, param in self.reference.params.items()}
        assert {name: steps for layer in layers for name, steps in layer["tensors"].items()} == +Counter(trained)
        self.importance.check(self.twin)

    def _micro_batches(self, micros):
        """All but the last are followed by ``engine.step()``."""
        for micro in micros:
            if micro != micros[0]:
                self.engine.step()
            self.engine.backward(self.engine(self.twin.batch(micro)))

    def _finish_window(self, done, earlier_ranks):
        """The first micro-batches were made by that many ranks."""
        micros, now = range(self.setup.accumulation), dist.get_world_size()
        self._micro_batches(micros[done:])
        if done == len(micros) and self.setup.stage < 2:
            self.engine.optimizer.reduce_gradients()  # so that the twin can read what a load has brought
        parts = []
        for micro in micros:
            ranks = range(earlier_ranks if micro < done else now)
            losses = [self.reference.model(self.twin.batch(micro, rank)) for rank in ranks]
            parts.append(self.reference.gradients(losses, self.engine.optimizer.loss_scale / len(micros)))
        self.twin.finish({name: sum(part[name] for part in parts) / len(parts) for name in parts[0]})

    def _set_weights(self, values):
        for name, param in self.model.named_parameters():
            with deepspeed.zero.GatheredParameters(param, modifier_rank=0):
                if dist.get_rank() == 0:
                    param.data.copy_(values[name])

    def _units(self, selection):
        units = set()
        for fragment, rows in selection:
            for name in [name for name in self.reference.params if fragment in name] or ["gain"]:
                length = len(as_rows(param := self.reference.params[name], param))
                units |= {(name, row % length) for row in rows or range(length)}
        return units

    def _patterns(self, units):
        rows = {name: sorted(row for other, row in units if other == name) for name, _ in sorted(units)}
        skips = {name: ":, " * getattr(self.reference.params[name], "unit_dim", 0) for name in rows}
        return [name if name == "gain" else f"{name}[{skips[name]}{','.join(map(str, rows[name]))}]" for name in rows]

    def _turn_matrices(self):
        for name, param in self.reference.params.items():
            if self.setup.columns and name.startswith("layers") and param.dim() == 2:
                self.reference.turn(name, 1)

    def _restrict(self, param, rows):
        self.restricted[param] = rows
        if len(rows) in (0, len(as_rows(param, param))):
            del self.restricted[param]

    def _select(self, units, on_freeze):
        differs = units != self.reference.active
        assert bool(self.twin.select(self._patterns(units), on_freeze)) == differs
        self._restrict_to(units)

    def _loss_uses_what_trains(self):
        self.twin.expected_gradients()
        return any(self.reference.params[name].grad is not None for name, _ in self.reference.active)

    def _trains_adapter(self, adapters):
        return any(adapters & set(name.split(".")) for name, _ in self.reference.active)

    def _restrict_to(self, units):
        self.restricted = {}
        for name in {name for name, _ in units}:
            self._restrict(self.reference.params[name], {row for other, row in units if other == name})

    def _follow_flags(self, then):
        units = set()
        for name, param in self.reference.params.items():
            if self.twin.params[name].requires_grad:
                units |= {(name, row) for row in self.restricted.get(param, range(len(as_rows(param, param))))}
        if not units:
            self._refused(dsx.SwitchError, "would be empty", self.engine.optimizer.refresh_trainable)
            self._select(self.reference.active, None)
            return
        # By default a call drops state, and a flag alone keeps it.
        self.reference.select(self._patterns(units), self.twin.on_freeze if then == "refresh" else self.twin.on_flags)
        if then == "refresh":
            self.engine.optimizer.refresh_trainable()
        else:
            self.engine(self.twin.batch())
        self.twin.resync()
        if then == "forward":
            self.step()  # or the next freeze would wait for that forward's backward

    def _refused(self, error, match, request, *arguments):
        self.engine.reload_states()
        before = local_state(self.engine)
        with raises_everywhere(error, match):
            request(*arguments)
        assert_identical(local_state(self.engine), before)


_run = None


def start(setup, seed=0):
    global _run
    stop()
    _run = Run(setup, seed)


def stop():
    global _run
    if _run:
        _run.engine.destroy()
    _run = None


def act(action, arguments):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # random actions earn every piece of advice
        _run.limit_loss_scale()
        getattr(_run, action)(*arguments)
        if action not in (
            "step",
            "switch",
            "change_rows",
            "reset",
            "interrupt",
            "zero_grad",
        ):  # these end in the twin's check
            _run.twin.check(moved=False)
        _run.check_costs()
        _run.check_records()
    return _run.changes
