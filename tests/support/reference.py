"""The promise, written in plain PyTorch: every row is its own parameter, with its own state and step count."""

import numpy as np
import torch


def as_rows(tensor):
    return tensor.view(1) if tensor.dim() == 0 else tensor


def pick(model, patterns):
    """The (name, row) pairs that simple patterns select, worked out without the package."""
    picked = set()
    for pattern in patterns:
        prefix, _, rows = pattern.lstrip("!").partition("[")
        for name, param in model.named_parameters():
            if prefix == "*" or f"{name}.".startswith(f"{prefix}."):
                every = np.arange(len(as_rows(param)))
                chosen = [every[eval(f"np.s_[{item}]")] for item in rows[:-1].split(",")] if rows else [every]
                units = {(name, int(row)) for row in np.hstack(chosen)}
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

    def weight(self, unit):
        return as_rows(self.params[unit[0]].data)[unit[1]]

    def select(self, patterns, on_freeze="drop"):
        target = pick(self.model, patterns)
        if on_freeze == "drop":
            for unit in self.active - target:
                self.optimizer.state.pop(self.masters.pop(unit), None)
        for unit in target - self.masters.keys():
            self.masters[unit] = self.weight(unit).to(torch.float32, copy=True).requires_grad_()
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
            self.optimizer.state.pop(self.masters[unit], None)

    def restart(self, units):
        """These rows were dropped, and at once became trainable again."""
        for unit in units:
            self.optimizer.state.pop(self.masters[unit], None)
            self.masters[unit].data.copy_(self.weight(unit))

    def edit(self, name, change):
        before = self.params[name].data.clone()
        change(self.params[name].data)
        for unit, master in self.masters.items():
            if unit[0] == name:
                changed = self.weight(unit) != as_rows(before)[unit[1]]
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
                    as_rows(total[name])[row] += as_rows(self.params[name].grad)[row].float() / scale / len(losses)
        return total

    def step(self, gradients):
        """Returns the norm before clipping."""
        masters = [self.masters[unit] for unit in sorted(self.active)]
        for (name, row), master in zip(sorted(self.active), masters, strict=True):
            master.grad = as_rows(gradients[name])[row].clone()
        norm = torch.nn.utils.clip_grad_norm_(masters, self.clip or float("inf"))
        self.optimizer.step()
        for unit in self.active:
            self.weight(unit).copy_(self.masters[unit].data)
        return norm

    def full(self, name, key=None):
        """The master, or a moment, in the parameter's shape. Frozen rows read as their weights, or as zeros."""
        values = self.params[name].data.to(torch.float32, copy=True)
        if key:
            values.zero_()
        for unit in self.active:
            if unit[0] == name:
                master = self.masters[unit]
                as_rows(values)[unit[1]] = self.optimizer.state[master].get(key, 0) if key else master.data
        return values
