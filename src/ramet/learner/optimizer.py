"""AdamW with gradient clipping, a learning-rate schedule and state that is kept by name."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ramet.config.run import OptimConfig
from ramet.model.shards import laid_out_as, whole


@dataclass(frozen=True, slots=True)
class Schedule:
    peak: float
    steps: int
    warmup: int
    shape: str
    """What follows the warm-up: constant, linear or cosine."""

    def __call__(self, step: int) -> float:
        """The learning rate of a step, counted from 1. Neither the first nor the last is 0."""
        if step <= self.warmup:
            return self.peak * step / self.warmup
        if self.shape == "constant":
            return self.peak
        left, span = self.steps - step + 1, self.steps - self.warmup
        if self.shape == "linear":
            return self.peak * left / span
        return self.peak * (1 - math.cos(math.pi * left / span)) / 2


class Optimizer:
    def __init__(self, model: nn.Module, config: OptimConfig) -> None:
        self._parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self._max_norm = config.max_grad_norm or math.inf
        self._adamw = torch.optim.AdamW(
            self._parameters.values(),
            betas=(config.betas[0], config.betas[1]),
            weight_decay=config.weight_decay,
            fused=True,
        )

    def step(self, lr: float) -> float:
        """Applies the accumulated gradient, unless it is not finite. Returns its unclipped norm."""
        gradients = [p.grad for p in self._parameters.values() if p.grad is not None]
        total = whole(nn.utils.get_total_norm(gradients))
        norm = float(total)
        if math.isfinite(norm):
            if norm > self._max_norm:
                nn.utils.clip_grads_with_norm_(self._parameters.values(), self._max_norm, total)
            self._adamw.param_groups[0]["lr"] = lr
            self._adamw.step()
        self.discard_gradient()
        return norm

    def discard_gradient(self) -> None:
        self._adamw.zero_grad()

    def reset(self) -> None:
        self._adamw.state.clear()

    def state_dict(self) -> dict[str, Tensor]:
        """The moments and step counts, as `PARAMETER.exp_avg` and so on."""
        return {
            f"{name}.{kind}": tensor
            for name, parameter in self._parameters.items()
            for kind, tensor in self._adamw.state.get(parameter, {}).items()
        }

    def load_state_dict(self, tensors: dict[str, Tensor]) -> None:
        self.reset()
        for key, tensor in tensors.items():
            name, _, kind = key.rpartition(".")
            parameter = self._parameters[name]
            placed = tensor if kind == "step" else laid_out_as(tensor, parameter)
            self._adamw.state[parameter][kind] = placed.to(parameter.device, copy=True)
