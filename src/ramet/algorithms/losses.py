"""Losses for each token. All tensors have one shape; the learner sums and divides."""

import torch
from torch import Tensor

MAX_LOG_RATIO = 20.0
MAX_IMPORTANCE = 2.0


def probability_ratio(logprobs: Tensor, old_logprobs: Tensor) -> Tensor:
    """`exp(logp - logp_old)`, with the difference clamped so that the result stays finite."""
    return (logprobs - old_logprobs).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()


def clipped_loss(
    logprobs: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor,
    clip_low: float = 0.2,
    clip_high: float = 0.2,
) -> Tensor:
    """`-min(ratio A, clip(ratio, 1 - clip_low, 1 + clip_high) A)`."""
    ratio = probability_ratio(logprobs, old_logprobs)
    return -torch.minimum(ratio * advantages, ratio.clamp(1 - clip_low, 1 + clip_high) * advantages)


def importance_weights(old_logprobs: Tensor, sampler_logprobs: Tensor) -> Tensor:
    """`min(p_old / p_sampler, 2)`, detached: corrects for a sampler that is not the learner."""
    return probability_ratio(old_logprobs, sampler_logprobs).clamp(max=MAX_IMPORTANCE).detach()
