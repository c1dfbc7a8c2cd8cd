"""From hidden states to log-probabilities, without ever holding the logits of a whole pack."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

CPU_SLICE = 2**20
ACCELERATOR_SLICE = 2**26
"""How many logits are made at a time. On a CPU, few enough to stay in its cache."""
KEPT_LOGITS = 2**25
"""How many are kept for the backward pass, which makes the others again."""


@dataclass(frozen=True, slots=True)
class LogitTransform:
    """What Granite, Cohere and Gemma do after `lm_head`: `cap * tanh(scale * logits / cap)`."""

    scale: float = 1.0
    cap: float | None = None

    @classmethod
    def of(cls, config: Any) -> "LogitTransform":
        multiplier = getattr(config, "logit_scale", None) or 1.0
        divisor = getattr(config, "logits_scaling", None) or 1.0
        return cls(multiplier / divisor, getattr(config, "final_logit_softcapping", None))

    def __call__(self, logits: Tensor) -> Tensor:
        if self.scale != 1.0:
            logits = logits * self.scale
        return logits if self.cap is None else torch.tanh(logits / self.cap) * self.cap

    def tempered(self, temperature: float) -> "LogitTransform":
        """This transform followed by a division by the temperature."""
        return LogitTransform(self.scale / temperature, self.cap and self.cap / temperature)

    def slope(self, transformed: Tensor) -> Tensor | float:
        """The derivative, from the result."""
        if self.cap is None:
            return self.scale
        return self.scale * (1 - (transformed / self.cap).square())


def tempered_logprobs(logits: Tensor, temperature: float) -> Tensor:
    """log softmax(logits / temperature): the one distribution that sampler and learner share."""
    return (logits if temperature == 1.0 else logits / temperature).log_softmax(-1)


def target_logprobs(
    head: nn.Linear, transform: LogitTransform, hidden: Tensor, rows: Tensor, targets: Tensor
) -> Tensor:
    """`log softmax(transform(head(hidden)))[rows, targets]`, for hidden of shape [tokens, size]."""
    device = hidden.device.type
    if torch.is_autocast_enabled(device):
        hidden = hidden.to(torch.get_autocast_dtype(device))
    apply: Any = _SlicedLogprobs.apply
    logprobs: Tensor = apply(hidden, head.weight, head.bias, rows, targets, transform)
    return logprobs


class _SlicedLogprobs(torch.autograd.Function):
    """Goes through the vocabulary in slices, so that memory does not grow with their number.

    For logits z, `logp = z[target] - logsumexp(z)` and `d logp / dz = onehot(target) - softmax(z)`.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        rows: Tensor,
        targets: Tensor,
        transform: LogitTransform,
    ) -> Tensor:
        total = torch.full((len(hidden),), -torch.inf, device=hidden.device)
        picked = torch.zeros(len(targets), device=hidden.device)
        ctx.kept = {}
        for span in _slices(hidden, weight):
            logits = _logits(hidden, weight, bias, span, transform)
            if len(hidden) * span.stop <= KEPT_LOGITS:
                ctx.kept[span.start] = logits
            inside, columns = _within(targets, span)
            picked = torch.where(inside, logits[rows, columns], picked)
            total = torch.logaddexp(total, logits.logsumexp(-1))
        ctx.save_for_backward(hidden, weight, bias, rows, targets, total)
        ctx.transform = transform
        return picked - total[rows]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, rows, targets, total = ctx.saved_tensors
        by_row = torch.zeros_like(total).index_add_(0, rows, -gradient)[:, None]
        d_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        d_weight = torch.empty_like(weight)
        d_bias = None if bias is None else torch.empty_like(bias)
        for span in _slices(hidden, weight):
            logits = ctx.kept.pop(span.start, None)
            if logits is None:
                logits = _logits(hidden, weight, bias, span, ctx.transform)
            inside, columns = _within(targets, span)
            d_logits = (logits - total[:, None]).exp_().mul_(by_row)
            d_logits.view(-1).index_add_(0, rows * logits.shape[1] + columns, gradient * inside)
            d_logits = d_logits.mul_(ctx.transform.slope(logits)).to(hidden.dtype)
            d_hidden += d_logits @ weight[span].to(hidden.dtype)
            d_weight[span] = d_logits.T @ hidden
            if d_bias is not None:
                d_bias[span] = d_logits.sum(0)
        return d_hidden.to(hidden.dtype), d_weight, d_bias, None, None, None


def _slices(hidden: Tensor, weight: Tensor) -> list[slice]:
    width = max(1, (CPU_SLICE if hidden.is_cpu else ACCELERATOR_SLICE) // len(hidden) // 64) * 64
    return [slice(at, min(at + width, len(weight))) for at in range(0, len(weight), width)]


def _logits(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, span: slice, transform: LogitTransform
) -> Tensor:
    """Computed in the precision of `hidden`, and returned in fp32."""
    shift = None if bias is None else bias[span].to(hidden.dtype)
    return transform(functional.linear(hidden, weight[span].to(hidden.dtype), shift).float())


def _within(targets: Tensor, span: slice) -> tuple[Tensor, Tensor]:
    """Which targets are in the slice, and a column of it for each, without asking the device."""
    columns = targets - span.start
    width = span.stop - span.start
    return (columns >= 0) & (columns < width), columns.clamp(0, width - 1)
