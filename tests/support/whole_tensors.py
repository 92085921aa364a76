"""An engine beside plain PyTorch, for optimizers that see a tensor's selected rows or columns as one parameter.

A selection maps a parameter's name to its indices, or to None for all. Layer 0's matrix is divided by columns, and
every other tensor by rows.
"""

import copy
from functools import partial

import torch
import torch.distributed as dist
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_grad
from torch.testing import assert_close

import deepspeed_ext as dsx
from tests.support.engines import assert_same_bits, device, initialize, make_config, weights
from tests.support.models import Net, build
from tests.support.runs import batch
from tests.support.twin import GRADIENT_ERROR, TIGHT

MATRICES = [f"layers.{index}.linear.weight" for index in range(3)]


def two_groups(model, first=(), second=()):
    """The layers' matrices and the rest, each against the model's order."""
    named = list(model.named_parameters())[::-1]
    return [
        {"params": [param for name, param in named if name in MATRICES], **dict(first)},
        {"params": [param for name, param in named if name not in MATRICES], **dict(second)},
    ]


class Couples(torch.optim.Optimizer):
    """Each tensor's step depends on its own shape, on the tensor before it, and on state from the constructor."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.05, "calls": 0})
        for number, param in enumerate(param for group in self.param_groups for param in group["params"]):
            self.state[param]["pace"] = 1 + number / 10

    @torch.no_grad()
    def step(self):
        before = torch.tensor(0.0)
        for group in self.param_groups:
            group["calls"] += 1
            for param in group["params"]:
                state, means = self.state[param], param.grad.mean(0, keepdim=True)
                state["means"] = [means, state.get("means", [means])[0]]
                direction = (param.grad + state["means"][1]) / (1 + before) * state["pace"] / group["calls"] ** 0.5
                before = param.grad.norm() + param.mean().abs()
                param.data = param.data - group["lr"] * direction


def dim_of(name):
    return int(name == MATRICES[0])


def patterns(selection):
    return [
        name if indices is None else f"{name}[{':, ' * dim_of(name)}{','.join(map(str, indices))}]"
        for name, indices in selection.items()
    ]


class WholeReference:
    """A unit is a name and some indices. Where a param group has a plain Adam, each index is a unit."""

    def __init__(self, model, optimizer, factors):
        self.model, self.optimizer, self.params = model, optimizer, dict(model.named_parameters())
        names = {param: name for name, param in self.params.items()}
        self.listed = [[names[param] for param in group["params"]] for group in optimizer.param_groups]
        self.initial = {name: optimizer.state.pop(param, {}) for name, param in self.params.items()}
        groups = zip(optimizer.param_groups, self.listed, strict=True)
        has_adam = any("use_muon" in group or "rank" in group for group in optimizer.param_groups)
        plain = (own for group, own in groups if has_adam and not (group.get("use_muon") or group.get("rank")))
        self.by_index = {name for own in plain for name in own}
        self.masters, self.active, self.factors = {}, [], factors

    def cut(self, unit, tensor):
        name, indices = unit
        return tensor.index_select(dim_of(name), self._index(indices)) if tensor.dim() else tensor.clone()

    def put(self, unit, values, tensor):
        name, indices = unit
        if tensor.dim():
            tensor.index_copy_(dim_of(name), self._index(indices), values.to(tensor.dtype))
        else:
            tensor.copy_(values)

    def units(self, selection):
        units = []
        for name, indices in selection.items():
            length = self.params[name].shape[dim_of(name)] if self.params[name].dim() else 1
            indices = tuple(range(length) if indices is None else sorted(indices))
            units += [(name, (index,)) for index in indices] if name in self.by_index else [(name, indices)]
        return units

    def select(self, selection, on_freeze):
        target = self.units(selection)
        for unit in [unit for unit in self.masters if unit not in target]:
            is_replaced = unit[0] in selection and unit[0] not in self.by_index
            if is_replaced or (on_freeze == "drop" and unit in self.active):
                self.optimizer.state.pop(self.masters.pop(unit), None)
        self.active = target
        self.restart([unit for unit in target if unit not in self.masters])

    def restart(self, units):
        for unit in units:
            self.optimizer.state.pop(self.masters.get(unit), None)
            self.masters[unit] = self.cut(unit, self.params[unit[0]].data).float().requires_grad_()
        self.reset(units)
        for group, names in zip(self.optimizer.param_groups, self.listed, strict=True):
            group["params"] = [self.masters[unit] for name in names for unit in self.active if unit[0] == name]

    def reset(self, units):
        for unit in units:
            self.optimizer.state[self.masters[unit]] = copy.deepcopy(self.initial[unit[0]])

    def step(self, gradients):
        groups = self.optimizer.param_groups
        for unit in self.active:
            self.masters[unit].grad = self.cut(unit, gradients[unit[0]])
        if self.factors:
            self.optimizer.param_groups = [
                {**group, "params": [self.masters[unit]], "lr": group["lr"] * self.factors.get(unit[0], 1)}
                for group, names in zip(groups, self.listed, strict=True)
                for unit in self.active
                if unit[0] in names
            ]
        self.optimizer.step()
        self.optimizer.param_groups = groups
        self.write()

    def write(self):
        for unit in self.active:
            self.put(unit, self.masters[unit].data, self.params[unit[0]].data)

    def full(self, name, key=None):
        values = self.params[name].data.float() * (key is None)
        for unit in [unit for unit in self.active if unit[0] == name]:
            master = self.masters[unit]
            self.put(unit, self.optimizer.state[master][key] if key else master.data, values)
        return values

    def _index(self, indices):
        return torch.tensor(indices, device=device())


class WholeTwin:
    """The data of a step is the same at any world size, so a saved twin goes on with other ranks."""

    def __init__(self, make, first, engine_optimizer=None, block=(), zero=(), **top):
        """``make`` builds an optimizer from a model. The engine's comes from the config, if that has one."""
        self.dtype = torch.bfloat16 if "bf16" in top else torch.float16 if "fp16" in top else torch.float32
        self.model, plain = build(Net), build(Net).to(device(), self.dtype)
        block = {"trainable": patterns(first), "drop_rounding": "nearest", **dict(block)}
        config = make_config(block, zero, **{"zero_force_ds_cpu_optimizer": False, **top})
        optimizer = None if "optimizer" in top else (engine_optimizer or make)(self.model)
        self.engine, self.params = initialize(self.model, config, optimizer), dict(self.model.named_parameters())
        self.reference = WholeReference(plain, make(plain), block.get("lr_scale", {}))
        self.reference.select(first, "drop")

    def select(self, selection, on_freeze="drop"):
        dsx.set_trainable(self.engine, patterns(selection), on_freeze)
        self.reference.select(selection, on_freeze)
        self.check()

    def backward(self, factor=1.0):
        own = batch(self.engine.global_steps, 0, dist.get_rank(), dist.get_world_size())
        self.engine.backward(self.engine(own) * factor)

    @torch.compiler.set_stance("force_eager")  # DeepSpeed's Muon would compile for each shape
    def train(self, steps=1):
        for _ in range(steps):
            gradients = self._gradients()
            norm = torch.cat([own.flatten() for own in gradients.values()]).double().norm()
            self.engine.step()
            assert_close(self.engine.get_global_grad_norm().double(), norm)
            if limit := self.engine.gradient_clipping():
                clip = float(1 / ((self.engine.get_global_grad_norm() + 1e-6) / limit).clamp(min=1))
                gradients = {name: gradient * clip for name, gradient in gradients.items()}
            self.reference.step(gradients)
            self.check()

    def _gradients(self):
        """Checks the engine's gradients and returns them. Muon's bf16 would magnify a difference in their last bit."""
        reference, scale = self.reference, float(self.engine.optimizer.loss_scale)
        reference.model.zero_grad()
        (reference.model(batch(self.engine.global_steps)) * scale).backward()
        self.backward()
        actual = {
            name: safe_get_full_grad(self.params[name]).float() / scale for name in sorted(dict(reference.active))
        }
        expected = {name: torch.zeros_like(gradient) for name, gradient in actual.items()}
        for unit in reference.active:
            reference.put(unit, reference.cut(unit, reference.params[unit[0]].grad).float() / scale, expected[unit[0]])
        largest = max(float(param.grad.abs().max()) for param in reference.params.values()) / scale
        limits = TIGHT if self.dtype == torch.float32 else {"atol": GRADIENT_ERROR[self.dtype] * largest, "rtol": 0}
        assert_close(actual, expected, **limits)
        return actual

    def check(self):
        reference = self.reference
        for name, weight in weights(self.model).items():
            if name not in dict(reference.active):
                assert_same_bits(weight, reference.params[name].data, name)
                continue
            master = safe_get_full_fp32_param(self.params[name])
            assert_close(master, reference.full(name), **TIGHT, msg=partial("{}: {}".format, name))
            assert_same_bits(weight, master.to(self.dtype), name)
            # The reference takes our rounding of what trains, so that the comparison shows any frozen bit that moved.
            for unit in [unit for unit in reference.active if unit[0] == name]:
                reference.put(unit, reference.cut(unit, weight), reference.params[name].data)
            assert_same_bits(weight, reference.params[name].data, name)

    def save(self, folder):
        self.engine.save_checkpoint(folder, "saved")
        if dist.get_rank() == 0:
            torch.save(self.reference, folder / "twin")
        dist.barrier()

    def load(self, folder):
        self.engine.load_checkpoint(folder, "saved")
        built = self.reference.optimizer
        self.reference = torch.load(folder / "twin", map_location=device(), weights_only=False)
        # A pickle of an optimizer holds only its groups and its state.
        vars(built).update(param_groups=self.reference.optimizer.param_groups, state=self.reference.optimizer.state)
        self.reference.optimizer = built
        self.check()
