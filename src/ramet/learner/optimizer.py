"""AdamW with gradient clipping, a learning-rate schedule and state that is kept by name."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import product
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import get_scheduler

from ramet.config.run import OptimConfig
from ramet.distributed.fsdp import distribute_like, full_tensor, is_sharded
from ramet.errors import UsageError, first_line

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
    """The name of one of transformers' schedules."""
    updates: int | None = None
    """How many a step has, if the schedule goes by updates as those of transformers do."""
    options: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, optim: OptimConfig, peak: float, steps: int) -> Self:
        updates = optim.updates_a_step() if optim.schedule_by == "update" else None
        return cls(peak, steps, optim.warmup, optim.schedule, updates, optim.schedule_args)

    def __post_init__(self) -> None:
        if self.options and self.shape == "constant":
            raise UsageError("A constant learning rate has no options. Set optim.schedule too.")
        try:
            for done in (0, self.warmup, max(self.warmup, self._total() - 1)):
                self._factor(done)
        except (TypeError, ValueError, ZeroDivisionError) as error:
            raise UsageError(
                f"transformers' schedule {self.shape} refuses its options ({first_line(error)}). "
                "Correct optim.schedule_args, which is lr_scheduler_kwargs in TRL."
            ) from error

    def __call__(self, step: int, update: int = 0) -> float:
        """The rate of an update, counted from 0, of a step, counted from 1."""
        if self.updates is not None:
            return self.peak * self._factor((step - 1) * self.updates + update)
        if step <= self.warmup:
            return self.peak * step / self.warmup
        return self.peak * self._factor(step - 1)

    def _total(self) -> int:
        return self.steps * (self.updates or 1)

    def _factor(self, done: int) -> float:
        """transformers wants an optimiser, and gives it a function of the number of updates."""
        scheduler = get_scheduler(
            "constant_with_warmup" if self.shape == "constant" else self.shape,
            torch.optim.SGD([torch.zeros(0)], self.peak),
            num_warmup_steps=self.warmup,
            num_training_steps=max(self._total(), self.warmup + 1),
            scheduler_specific_kwargs=dict(self.options),
        )
        return float(scheduler.lr_lambdas[0](done))


class Optimizer:
    """AdamW with clipping. In fp16 the loss is scaled, or small gradients would vanish."""

    def __init__(self, model: nn.Module, config: OptimConfig, dtype: torch.dtype) -> None:
        self._parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self._max_norm = config.max_grad_norm or math.inf
        self._adamws = _build_adamws(model, config)
        self._highest_scale = HIGHEST_LOSS_SCALE if dtype == torch.float16 else 1.0
        self.loss_scale, self._scale_age = self._highest_scale, 0

    def lower_scale_on_overflow(self) -> bool:
        """Whether the gradient has to be computed again, with the new `loss_scale`."""
        if self.loss_scale == 1 or self._norm().isfinite():
            return False
        self.loss_scale = max(1.0, self.loss_scale / 4)
        return True

    def step(self, lr: float) -> float:
        """Applies the accumulated gradient, unless it is not finite. Returns its unclipped norm."""
        if self.loss_scale != 1:
            torch._foreach_div_(self._gradients(), self.loss_scale)
        if (norm := self._norm()).isfinite():
            if norm > self._max_norm:
                nn.utils.clip_grads_with_norm_(self._parameters.values(), self._max_norm, norm)
            for adamw in self._adamws:
                adamw.param_groups[0]["lr"] = lr
                adamw.step()
        self._scale_age += 1
        if self._scale_age == LOSS_SCALE_UPDATES:
            self.loss_scale, self._scale_age = min(2 * self.loss_scale, self._highest_scale), 0
        self.discard_gradient()
        return float(norm)

    def discard_gradient(self) -> None:
        for adamw in self._adamws:
            adamw.zero_grad()

    def reset(self) -> None:
        for adamw in self._adamws:
            adamw.state.clear()
        self.loss_scale, self._scale_age = self._highest_scale, 0

    def state_dict(self) -> dict[str, Tensor]:
        """The moments and step counts, as `PARAMETER.exp_avg` and so on."""
        state = {}
        for (name, parameter), adamw in product(self._parameters.items(), self._adamws):
            for kind, value in adamw.state.get(parameter, {}).items():
                # In 8 bits the step is a number, and all the parameters share their code books.
                tensor = value if isinstance(value, Tensor) else torch.tensor(value)
                state[f"{name}.{kind}"] = tensor.clone() if kind.startswith("qmap") else tensor
        if self._highest_scale > 1:
            state[LOSS_SCALE] = torch.tensor([self.loss_scale, self._scale_age])
        return state

    def load_state_dict(self, tensors: dict[str, Tensor]) -> None:
        self.reset()
        owners = {p: adamw for adamw in self._adamws for p in adamw.param_groups[0]["params"]}
        for key, tensor in tensors.items():
            if key == LOSS_SCALE:
                scale, age = full_tensor(tensor).tolist()
                self.loss_scale, self._scale_age = min(scale, self._highest_scale), int(age)
                continue
            name, _, kind = key.rpartition(".")
            parameter = self._parameters[name]
            adamw = owners[parameter]
            is_8bit = not isinstance(adamw, torch.optim.AdamW)
            if kind != "step" and kind.startswith("exp_avg") == is_8bit:
                raise ValueError("its optimiser was saved with another optim.states")
            placed = tensor if kind == "step" else distribute_like(tensor, parameter)
            placed = placed.to(parameter.device, copy=not is_sharded(tensor))
            adamw.state[parameter][kind] = int(placed) if is_8bit and kind == "step" else placed

    def _gradients(self) -> list[Tensor]:
        return [p.grad for p in self._parameters.values() if p.grad is not None]

    def _norm(self) -> Tensor:
        return full_tensor(nn.utils.get_total_norm(self._gradients()))


def _build_adamws(model: nn.Module, config: OptimConfig) -> list[torch.optim.Optimizer]:
    """With 8-bit states, embeddings keep theirs in fp32: their gradients vary too much in size."""
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    options: dict[str, Any] = {"betas": tuple(config.betas), "weight_decay": config.weight_decay}
    if config.states == "fp32":
        return [torch.optim.AdamW(trained, fused=True, **options)]
    from bitsandbytes.optim import AdamW8bit

    tables = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    adamws = [AdamW8bit([weight for weight in trained if weight not in tables], **options)]
    if exact := [weight for weight in trained if weight in tables]:
        adamws.append(torch.optim.AdamW(exact, fused=True, **options))
    return adamws
