"""An engine and an unsharded model, which are trained side by side and compared in every step."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_grad

from .. import compat
from ..api.full_state import full_state_dict
from ..api.summary import summary
from ..config.block import BLOCK_KEY, parse_block
from .model import TinyModel, batch, loss_of
from .reference import ReferenceOptimizer, Tensors
from .settings import ADAM, Settings

# Outputs and gradients depend on the order of their sums, so they are held to this share of their largest entry. The
# reference then steps with the engine's gradient, which keeps the comparison of the masters tight.
_SUM_ERROR = {torch.float32: 1e-4, torch.float16: 2**-7, torch.bfloat16: 2**-4}
_MASTER_ERROR = 1e-5


class Mismatch(Exception):
    """The engine has a result that unsharded PyTorch does not."""


class Pair:
    """Owns the engine and the reference. Call its methods on every rank."""

    def __init__(self, settings: Settings, config: dict[str, Any], seed: int = 0) -> None:
        model = TinyModel(seed)
        self._plain = copy.deepcopy(model)
        self.engine: Any = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)[0]
        self._device, self._params = compat.current_device(), dict(model.named_parameters())
        self._plain.to(self._device)
        for name, param in self._plain.named_parameters():
            param.data = param.data.to(self._params[name].dtype)
        self._autocast = compat.autocast_dtype(self.engine)
        dtypes = [*compat.data_types(self.engine), self.engine.communication_data_type, self._autocast or torch.float32]
        self._tolerance = max(_SUM_ERROR[dtype] for dtype in dtypes)
        block = parse_block(config["zero_optimization"][BLOCK_KEY])
        has_fp32_masters = self.engine.optimizer.master_weights_and_grads_dtype == torch.float32
        self.compares_updates = settings.is_adamw and has_fp32_masters
        self._optimizer = ReferenceOptimizer(block, self.engine.gradient_clipping()) if self.compares_updates else None
        self._may_round_either_way = block.on_switch == "drop" and block.drop_rounding == "stochastic"
        self._masters = {name: weight.float().cpu().clone() for name, weight in self._plain.state_dict().items()}
        """What the weights must be, once they are rounded."""
        self._masks = {name: torch.zeros_like(master, dtype=torch.bool) for name, master in self._masters.items()}

    def __enter__(self) -> Pair:
        return self

    def __exit__(self, failure: type | None, *_: object) -> None:
        if failure is None:  # otherwise it may wait for a rank that is elsewhere
            self.engine.destroy()

    def expect_as(self, other: Pair) -> None:
        """The reference becomes a copy of the other's, as the engine is to by a load."""
        self._optimizer, self._masters, self._masks = copy.deepcopy((other._optimizer, other._masters, other._masks))

    def train(self, steps: int) -> None:
        for _ in range(steps):
            outputs = self._accumulate()
            self.check_weights()  # after the forward, in which a schedule switches
            gradients = self._check_gradients(outputs)
            self.engine.step()
            self._check_update(gradients)
        self.check_weights()

    def step_unchecked(self) -> None:
        """Nothing looks at the engine, so the host runs as far ahead of the device as it does in a real job."""
        self._accumulate()
        self.engine.step()

    def check_forward(self) -> None:
        """The forward must use the weights that the shards hold. It needs no reference optimizer."""
        self._plain.load_state_dict(full_state_dict(self.engine))
        tokens = batch(dist.get_rank(), self._device)
        with torch.no_grad():
            self._require_close("the output", self.engine(tokens), self._plain_output(tokens))

    def check_weights(self) -> None:
        """Each weight is its master, rounded. So a frozen one keeps its bits."""
        weights, masks = full_state_dict(self.engine), self._trainable_masks()
        for name, weight in weights.items():
            nearest, dropped = self._masters[name].to(weight.dtype), self._masks[name] & ~masks[name]
            other = nearest.nextafter((self._masters[name] - nearest).sign().mul(torch.inf).to(weight.dtype))
            if not ((weight == nearest) | ((weight == other) & dropped & self._may_round_either_way)).all():
                raise Mismatch(f"{name} is not what the last step has left")
            self._masters[name] = torch.where(masks[name] & self._masks[name], self._masters[name], weight.float())
        self._masks = masks
        self._plain.load_state_dict(weights)
        if self._optimizer:
            self._optimizer.train(masks, weights)

    def check_same_as(self, other: Pair) -> None:
        """This shows lost state also where the update has no reference."""
        for name, master in self._masters.items():
            if not torch.allclose(master, other._masters[name], rtol=0, atol=self._tolerance * ADAM["lr"]):
                raise Mismatch(f"{name} differs from that of the run that was not interrupted")

    def _batches(self) -> list[torch.Tensor]:
        count = self.engine.gradient_accumulation_steps()
        first = (self.engine.global_steps * dist.get_world_size() + dist.get_rank()) * count
        return [batch(first + micro, self._device) for micro in range(count)]

    def _accumulate(self) -> list[torch.Tensor]:
        """Makes all of a step except the last ``engine.step()``, and returns the outputs."""
        outputs: list[torch.Tensor] = []
        for tokens in self._batches():
            if outputs:
                self.engine.step()
            outputs.append(self.engine(tokens))
            self.engine.backward(loss_of(outputs[-1], tokens))
        return outputs

    def _plain_output(self, tokens: torch.Tensor) -> torch.Tensor:
        with torch.autocast(self._device.type, self._autocast, enabled=self._autocast is not None):
            return self._plain(tokens)

    def _check_gradients(self, outputs: list[torch.Tensor]) -> Tensors:
        """Returns the engine's."""
        scale, params = float(self.engine.optimizer.loss_scale), dict(self._plain.named_parameters())
        sizes = [param.numel() for param in params.values()]
        total = torch.zeros(sum(sizes), device=self._device)
        expected = [self._plain_output(tokens) for tokens in self._batches()]
        for tokens, output in zip(self._batches(), expected, strict=True):
            own = torch.autograd.grad(loss_of(output, tokens) * scale / len(outputs), list(params.values()))
            total += torch.cat([gradient.float().flatten() for gradient in own])
        dist.all_reduce(total)
        means = dict(zip(params, (total.cpu() / scale / dist.get_world_size()).split(sizes), strict=True))
        actual = {name: gradient / scale for name, gradient in self._read(safe_get_full_grad).items()}
        self._require_close("the output", torch.stack(outputs), torch.stack(expected))
        wanted = {name: means[name].view_as(gradient) * self._masks[name] for name, gradient in actual.items()}
        largest = max(float(gradient.abs().max()) for gradient in wanted.values())
        for name, gradient in actual.items():
            _require_within(f"the gradient of {name}", gradient, wanted[name], self._tolerance * largest)
        return actual

    def _check_update(self, gradients: Tensors) -> None:
        masters = self._read(safe_get_full_fp32_param)
        if not self.engine.was_step_applied() or all(master.equal(self._masters[n]) for n, master in masters.items()):
            raise Mismatch("the step has changed nothing")
        expected = self._optimizer.step(gradients) if self._optimizer else {}
        for name, master in masters.items():
            if name in expected:
                _require_within(f"the update of {name}", master * self._masks[name], expected[name], _MASTER_ERROR)
            self._masters[name] = torch.where(self._masks[name], master, self._masters[name])

    def _read(self, getter: Callable[[torch.Tensor], torch.Tensor]) -> dict[str, torch.Tensor]:
        trainable = (name for name, mask in self._masks.items() if mask.any())
        return {name: getter(self._params[name]).float().cpu() for name in trainable}

    def _trainable_masks(self) -> dict[str, torch.Tensor]:
        masks = {name: torch.zeros_like(mask) for name, mask in self._masks.items()}
        for tensor in summary(self.engine).trainable:
            for start, stop in tensor.rows or [(0, tensor.shape[0])]:
                masks[tensor.name].narrow(tensor.dim, start, stop - start).fill_(True)
        return masks

    def _require_close(self, what: str, actual: torch.Tensor, expected: torch.Tensor) -> None:
        _require_within(what, actual, expected, self._tolerance * float(expected.detach().abs().max()))


@torch.no_grad()
def _require_within(what: str, actual: torch.Tensor, expected: torch.Tensor, limit: float) -> None:
    if not (error := float((actual.float() - expected.float()).abs().max())) <= limit:
        raise Mismatch(f"{what} differs from unsharded PyTorch's by {error:.3g}, and may by {limit:.3g}")
