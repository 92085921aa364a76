"""The promise in plain PyTorch: every row or column is its own parameter, with its own state and step count."""

from collections import Counter

import numpy as np
import torch


def as_rows(tensor, param=None):
    """A view whose rows are the units of ``param``, which are its columns once ``Reference.turn`` has said so."""
    return tensor.view(1) if tensor.dim() == 0 else tensor.movedim(getattr(param, "unit_dim", 0), 0)


def _matches(model, patterns):
    for pattern in patterns:
        prefix, _, indices = pattern.lstrip("!").partition("[")
        items = [item.strip() for item in indices[:-1].split(",")] if indices else []
        dim = items[:-1].count(":")
        for name, param in model.named_parameters():
            if prefix == "*" or f"{name}.".startswith(f"{prefix}."):
                yield pattern, name, param, dim, items[dim:]


def pick(model, patterns):
    """The (name, index) pairs that simple patterns select, worked out without the package."""
    picked = set()
    for pattern, name, param, dim, items in _matches(model, patterns):
        every = np.arange(len(as_rows(param, param)))
        if items and dim != getattr(param, "unit_dim", 0):
            every = np.arange(param.shape[dim])
        chosen = [every[eval(f"np.s_[{item}]")] for item in items] or [every]
        units = {(name, int(index)) for index in np.hstack(chosen)}
        picked = picked - units if pattern.startswith("!") else picked | units
    return picked


class Reference:
    def __init__(self, model, optimizer, group_of, clip=0.0):
        """``optimizer`` has its groups, all empty; ``group_of`` maps a name to one of them."""
        self.model = model.requires_grad_(True)
        self.params = dict(model.named_parameters())
        self.optimizer = optimizer
        self.group_of = group_of
        self.clip = clip
        self.masters = {}
        self.active = set()
        self.lr_scale, self.warmup_steps = {}, 0
        self.steps_taken = 0
        """Skipped ones too."""
        self.warming = {}
        """The steps that each master has taken, if it got its fresh state after step 0."""
        self.stepped = set()
        """The masters whose state is not fresh."""
        self.trained = Counter()
        """The steps in which each parameter has trained."""

    def weight(self, unit):
        return self.units(unit[0], self.params[unit[0]].data)[unit[1]]

    def units(self, name, tensor):
        return as_rows(tensor, self.params[name])

    def turn(self, name, dim):
        """Divides a tensor along another dimension. Its state survives only if all its units have shared one fate."""
        param = self.params[name]
        if dim == (before := getattr(param, "unit_dim", 0)):
            return
        units = [(name, index) for index in range(param.shape[before])]
        masters = [self.masters.pop(unit) for unit in units if unit in self.masters]
        states = [self.optimizer.state.pop(master, {}) for master in masters]
        fates = {(unit in self.active, float(state.get("step", 0))) for unit, state in zip(units, states, strict=False)}
        trains, param.unit_dim = units[0] in self.active, dim
        self.active -= set(units)
        if len(masters) < len(units) or len(fates) > 1:
            return

        def turned(values, index):
            is_scalar = values[0].dim() == 0
            return (values[0] if is_scalar else torch.stack(values, before).select(dim, index)).detach().clone()

        for index in range(param.shape[dim]):
            self.masters[name, index] = master = turned(masters, index).requires_grad_()
            self.optimizer.state[master] = {key: turned([own[key] for own in states], index) for key in states[0]}
            self.active |= {(name, index)} if trains else set()
            self.stepped |= {master} if masters[0] in self.stepped else set()
            self.warming |= {master: self.warming[masters[0]]} if masters[0] in self.warming else {}

    def select(self, patterns, on_freeze="drop"):
        for _, name, _, dim, items in _matches(self.model, [*self.lr_scale, *patterns]):
            if items:
                self.turn(name, dim)
        target = pick(self.model, patterns)
        if on_freeze == "drop":
            for unit in self.active - target:
                self.optimizer.state.pop(self.masters.pop(unit), None)
        for unit in target - self.masters.keys():
            self.masters[unit] = self.weight(unit).to(torch.float32, copy=True).contiguous().requires_grad_()
        for unit in target - self.active:
            if self.masters[unit] not in self.stepped:  # state that was kept before its first step is fresh too
                self._start_afresh(unit)
        self.active = target
        for index, group in enumerate(self.optimizer.param_groups):
            group["params"] = [self.masters[unit] for unit in sorted(target) if self.group_of(unit[0]) == index]

    def reread(self, device, dtype):
        """Follow a change to the model's modules. State stays with its parameter, whatever that is now called."""
        names = {param: name for name, param in self.model.to(device, dtype).named_parameters()}
        renamed = {name: names[param] for name, param in self.params.items() if param in names}
        self.masters = {(renamed[name], row): master for (name, row), master in self.masters.items() if name in renamed}
        self.active = {(renamed[name], row) for name, row in self.active if name in renamed}
        self.params = dict(self.model.named_parameters())

    def reset(self, patterns):
        for unit in pick(self.model, patterns) & self.masters.keys():
            self._start_afresh(unit)

    def restart(self, units):
        """These rows were dropped, and at once became trainable again."""
        for unit in units:
            self._start_afresh(unit)
            self.masters[unit].data.copy_(self.weight(unit))

    def _start_afresh(self, unit):
        self.optimizer.state.pop(self.masters[unit], None)
        self.stepped.discard(self.masters[unit])
        if self.steps_taken:
            self.warming[self.masters[unit]] = 0

    def edit(self, name, change):
        before = self.params[name].data.clone()
        change(self.params[name].data)
        for unit, master in self.masters.items():
            if unit[0] == name:
                changed = self.weight(unit) != self.units(name, before)[unit[1]]
                master.data = torch.where(changed, self.weight(unit).float(), master.data)

    def gradients(self, losses, scale=1.0):
        """The mean gradient of the losses, zero where there is none or the row is frozen.

        Each backward runs on its loss times ``scale``, which decides how 16-bit gradients round.
        """
        total = {name: torch.zeros_like(param, dtype=torch.float32) for name, param in self.params.items()}
        for loss in losses:
            self.model.zero_grad()
            if loss.requires_grad:
                (loss * scale).backward()
            for name, row in self.active:
                if self.params[name].grad is not None:
                    gradient = self.units(name, self.params[name].grad)[row]
                    self.units(name, total[name])[row] += gradient.float() / scale / len(losses)
        return total

    def step(self, gradients):
        """Returns the norm before clipping."""
        masters = [self.masters[unit] for unit in sorted(self.active)]
        for (name, row), master in zip(sorted(self.active), masters, strict=True):
            master.grad = self.units(name, gradients[name])[row].contiguous().clone()
        norm = torch.nn.utils.clip_grad_norm_(masters, self.clip or float("inf"))
        self._step_with_a_group_for_each_row() if self.lr_scale or self.warmup_steps else self.optimizer.step()
        self.steps_taken += 1
        self.stepped.update(masters)
        self.trained.update({self.params[name] for name, _ in self.active})
        for unit in self.active:
            self.weight(unit).copy_(self.masters[unit].data)
        return norm

    def _step_with_a_group_for_each_row(self):
        factors = {unit: factor for pattern, factor in self.lr_scale.items() for unit in pick(self.model, [pattern])}
        groups, parts = self.optimizer.param_groups, []
        for unit in sorted(self.active):
            master, group, factor = self.masters[unit], groups[self.group_of(unit[0])], factors.get(unit, 1.0)
            if master in self.warming and self.warmup_steps:
                self.warming[master] += 1
                factor *= min(1, self.warming[master] / self.warmup_steps)
            parts.append({**group, "params": [master], "lr": group["lr"] * factor})
        self.optimizer.param_groups = parts
        self.optimizer.step()
        self.optimizer.param_groups = groups

    def full(self, name, key=None):
        """The master, or a moment, in the parameter's shape. Frozen rows read as their weights, or as zeros."""
        values = self.params[name].data.to(torch.float32, copy=True)
        if key:
            values.zero_()
        for unit in self.active:
            if unit[0] == name:
                master = self.masters[unit]
                self.units(name, values)[unit[1]] = self.optimizer.state[master].get(key, 0) if key else master.data
        return values
