"""AdamW with gradient clipping, a learning-rate schedule and state that is kept by name."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ramet.config.run import OptimConfig
from ramet.distributed.fsdp import distribute_like, full_tensor

LOSS_SCALE = "loss_scale"
HIGHEST_LOSS_SCALE = 2.0**16
LOSS_SCALE_UPDATES = 50
"""After so many updates, twice the scale is tried."""


@dataclass(frozen=True, slots=True)
class LRSchedule:
    """The learning rate of each step."""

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
    """AdamW with clipping. In fp16 the loss is scaled, or small gradients would vanish."""

    def __init__(self, model: nn.Module, config: OptimConfig, dtype: torch.dtype) -> None:
        self._parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self._max_norm = config.max_grad_norm or math.inf
        self._adamw = torch.optim.AdamW(
            self._parameters.values(),
            betas=(config.betas[0], config.betas[1]),
            weight_decay=config.weight_decay,
            fused=True,
        )
        self._highest_scale = HIGHEST_LOSS_SCALE if dtype == torch.float16 else 1.0
        self.loss_scale, self._scale_age = self._highest_scale, 0

    def lower_scale_on_overflow(self) -> bool:
        """Whether the gradient has to be computed again, with the new `loss_scale`."""
        if self.loss_scale == 1 or math.isfinite(self._norm()):
            return False
        self.loss_scale = max(1.0, self.loss_scale / 4)
        return True

    def step(self, lr: float) -> float:
        """Applies the accumulated gradient, unless it is not finite. Returns its unclipped norm."""
        norm = self._norm() / self.loss_scale
        if math.isfinite(norm):
            factor = self._max_norm / (norm + 1e-6) if norm > self._max_norm else 1.0
            if factor != self.loss_scale:
                torch._foreach_mul_(self._gradients(), factor / self.loss_scale)
            self._adamw.param_groups[0]["lr"] = lr
            self._adamw.step()
        self._scale_age += 1
        if self._scale_age == LOSS_SCALE_UPDATES:
            self.loss_scale, self._scale_age = min(2 * self.loss_scale, self._highest_scale), 0
        self.discard_gradient()
        return norm

    def discard_gradient(self) -> None:
        self._adamw.zero_grad()

    def reset(self) -> None:
        self._adamw.state.clear()
        self.loss_scale, self._scale_age = self._highest_scale, 0

    def state_dict(self) -> dict[str, Tensor]:
        """The moments and step counts, as `PARAMETER.exp_avg` and so on."""
        state = {
            f"{name}.{kind}": tensor
            for name, parameter in self._parameters.items()
            for kind, tensor in self._adamw.state.get(parameter, {}).items()
        }
        if self._highest_scale > 1:
            state[LOSS_SCALE] = torch.tensor([self.loss_scale, self._scale_age])
        return state

    def load_state_dict(self, tensors: dict[str, Tensor]) -> None:
        self.reset()
        for key, tensor in tensors.items():
            if key == LOSS_SCALE:
                self.loss_scale = min(float(tensor[0]), self._highest_scale)
                self._scale_age = int(tensor[1])
                continue
            name, _, kind = key.rpartition(".")
            parameter = self._parameters[name]
            placed = tensor if kind == "step" else distribute_like(tensor, parameter)
            self._adamw.state[parameter][kind] = placed.to(parameter.device, copy=True)

    def _gradients(self) -> list[Tensor]:
        return [p.grad for p in self._parameters.values() if p.grad is not None]

    def _norm(self) -> float:
        return float(full_tensor(nn.utils.get_total_norm(self._gradients())))
