"""Losses for each token of padded rows, [sequences, tokens].

`mask` is true at real tokens. Elsewhere a loss and its gradient are 0, whatever the padding holds.
Advantages may also be one a sequence, [sequences]. Gradients reach only the first argument.
"""

from typing import Literal

import torch
from torch import Tensor

MAX_LOG_RATIO = 20.0
MAX_KL = 10.0
MAX_DPPO_RATIO = 20.0


def clipped_loss(
    logprobs: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor,
    mask: Tensor | None = None,
    *,
    clip_low: float = 0.2,
    clip_high: float = 0.2,
) -> Tensor:
    """PPO's loss: `-min(r A, clip(r, 1 - clip_low, 1 + clip_high) A)`, with `r = p / p_old`.

    Args:
        logprobs: [sequences, tokens], under the weights that are trained.
        old_logprobs: The same at the start of the step.
        advantages: One for each token, or for each sequence.
        mask: True at real tokens. By default all are.
        clip_low: How far below 1 the ratio is clipped.
        clip_high: How far above 1.

    Examples:
        >>> ramet.clipped_loss(torch.tensor([[-0.7]]), torch.tensor([[-1.0]]), torch.ones(1))
        tensor([[-1.2000]])
    """
    logprobs, old_logprobs, advantages = _masked(mask, logprobs, old_logprobs, advantages)
    return _clipped(ratio_of(logprobs - old_logprobs), advantages, clip_low, clip_high)


def gspo_loss(
    logprobs: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor,
    mask: Tensor | None = None,
    *,
    clip_low: float = 3e-4,
    clip_high: float = 4e-4,
) -> Tensor:
    """GSPO's loss: the clipped one with one ratio a sequence, `exp(token mean of logp - logp_old)`.

    Each token carries its own share of that ratio's gradient, so advantages may differ by token.

    Args:
        logprobs: As for `clipped_loss`, as are `old_logprobs`, `advantages` and `mask`.
        clip_low: How far below 1 the ratio is clipped.
        clip_high: How far above 1.

    Examples:
        >>> ramet.gspo_loss(torch.tensor([[-0.7]]), torch.tensor([[-1.0]]), torch.ones(1))
        tensor([[-1.0004]])
    """
    logprobs, old_logprobs, advantages = _masked(mask, logprobs, old_logprobs, advantages)
    mean = sequence_mean((logprobs - old_logprobs).detach(), mask)
    ratio = ratio_of(mean + (logprobs - logprobs.detach()))
    return _clipped(ratio, advantages, clip_low, clip_high)


def cispo_loss(
    logprobs: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor,
    mask: Tensor | None = None,
    *,
    clip_high: float = 4.0,
) -> Tensor:
    """CISPO's loss: `-min(ratio, 1 + clip_high) A logp`, with the ratio detached.

    Args:
        logprobs: As for `clipped_loss`, as are `old_logprobs`, `advantages` and `mask`.
        clip_high: How far above 1 the ratio is capped. No token loses its gradient.

    Examples:
        >>> ramet.cispo_loss(torch.tensor([[-0.7]]), torch.tensor([[-1.0]]), torch.ones(1))
        tensor([[0.9449]])
    """
    logprobs, old_logprobs, advantages = _masked(mask, logprobs, old_logprobs, advantages)
    ratio = ratio_of(logprobs.detach() - old_logprobs)
    return -ratio.clamp(max=1 + clip_high) * advantages * logprobs


def dppo_loss(
    logprobs: Tensor,
    sampler_logprobs: Tensor,
    advantages: Tensor,
    mask: Tensor | None = None,
    *,
    clip_low: float = 0.2,
    clip_high: float = 0.2,
) -> Tensor:
    """DPPO's loss: `-min(p / q, 20) A logp`, with the ratio detached, and q the sampler's.

    A token is dropped once its probability has moved too far in the direction of its advantage.

    Args:
        logprobs: As for `clipped_loss`, as are `advantages` and `mask`.
        sampler_logprobs: Under the weights that sampled each token.
        clip_low: How far p may be below q, where the advantage is negative.
        clip_high: How far p may be above q, where it is positive.

    Examples:
        >>> ramet.dppo_loss(torch.tensor([[-0.7]]), torch.tensor([[-1.0]]), torch.ones(1))
        tensor([[0.9449]])
    """
    logprobs, sampler_logprobs, advantages = _masked(mask, logprobs, sampler_logprobs, advantages)
    ratio = ratio_of(logprobs.detach() - sampler_logprobs).clamp(max=MAX_DPPO_RATIO)
    rise = logprobs.detach().exp() - sampler_logprobs.exp()
    is_kept = torch.where(advantages > 0, rise <= clip_high, -rise <= clip_low)
    return -ratio * is_kept * advantages * logprobs


def reinforce_loss(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, mask: Tensor | None = None
) -> Tensor:
    """REINFORCE's loss: `-A logp`.

    Args:
        logprobs: As for `clipped_loss`, as are `advantages` and `mask`.
        old_logprobs: Not used. It gives this loss the form of the others.

    Examples:
        >>> ramet.reinforce_loss(torch.tensor([[-0.7]]), torch.tensor([[-1.0]]), torch.ones(1))
        tensor([[0.7000]])
    """
    logprobs, advantages = _masked(mask, logprobs, advantages)
    return -advantages * logprobs


def value_loss(
    values: Tensor,
    old_values: Tensor,
    returns: Tensor,
    mask: Tensor | None = None,
    *,
    clip: float = 0.5,
) -> Tensor:
    """The critic's loss: `0.5 max((V - R)^2, (clip(V, V_old - clip, V_old + clip) - R)^2)`.

    Args:
        values: [sequences, tokens], under the weights that are trained.
        old_values: The same at the start of the step.
        returns: What the values should be.
        mask: True at real tokens. By default all are.
        clip: How far a value may move before its loss is clipped.

    Examples:
        >>> ramet.value_loss(torch.ones(1, 1), torch.zeros(1, 1), torch.ones(1, 1))
        tensor([[0.1250]])
    """
    values, old_values, returns = _masked(mask, values, old_values, returns)
    clipped = values.clamp(old_values - clip, old_values + clip)
    return 0.5 * torch.maximum((values - returns).square(), (clipped - returns).square())


def kl_estimate(
    logprobs: Tensor,
    reference_logprobs: Tensor,
    mask: Tensor | None = None,
    *,
    estimator: Literal["k1", "abs", "k2", "k3"] = "k3",
) -> Tensor:
    """Estimates the KL divergence from a reference policy at each sampled token.

    Args:
        logprobs: [sequences, tokens], under the weights that are trained.
        reference_logprobs: The same under the reference.
        mask: True at real tokens. By default all are.
        estimator: With `d = logp - logp_ref`: `d`, `|d|`, `d^2 / 2`, or `exp(-d) + d - 1` up to 10.

    Examples:
        >>> ramet.kl_estimate(torch.tensor([[-1.0]]), torch.tensor([[-2.0]]))
        tensor([[0.3679]])
    """
    logprobs, reference_logprobs = _masked(mask, logprobs, reference_logprobs)
    d = logprobs - reference_logprobs
    match estimator:
        case "k1":
            return d
        case "abs":
            return d.abs()
        case "k2":
            return d.square() / 2
        case "k3":
            d = d.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
            return ((-d).expm1() + d).clamp(max=MAX_KL)
    raise ValueError(f"estimator is {estimator!r}, and should be 'k1', 'abs', 'k2' or 'k3'")


def top_k_divergence(
    logprobs: Tensor, teacher_logprobs: Tensor, mask: Tensor | None = None, *, alpha: float = 0.5
) -> Tensor:
    """SDPO's loss: a divergence from a teacher over k tokens and one bucket for all the others.

    With student p, teacher q and `m = (1 - a) p + a q`, it is `(1 - a) KL(p||m) + a KL(q||m)`.

    Args:
        logprobs: The student's, [sequences, tokens, k]. The result is [sequences, tokens].
        teacher_logprobs: Of the same k tokens.
        mask: True at real tokens. By default all are.
        alpha: a. 0.5 is Jensen-Shannon, 0 means `KL(q||p)`, and 1 means `KL(p||q)`.

    Examples:
        >>> ramet.top_k_divergence(torch.tensor([[[-1.0]]]), torch.tensor([[[-2.0]]]), alpha=1)
        tensor([[0.1699]])
    """
    if not 0 <= alpha <= 1:
        raise ValueError(f"alpha is {alpha}, and should be from 0 to 1")
    wide = None if mask is None else mask.unsqueeze(-1)
    p, q = map(_with_rest, _masked(wide, logprobs, teacher_logprobs))
    if alpha in (0, 1):
        return _kl(p, q) if alpha else _kl(q, p)
    shares = torch.tensor([1 - alpha, alpha], dtype=p.dtype).log()
    mixture = torch.logaddexp(p + shares[0], q + shares[1])
    [divergence] = _masked(mask, (1 - alpha) * _kl(p, mixture) + alpha * _kl(q, mixture))
    return divergence


def importance_weights(
    old_logprobs: Tensor, sampler_logprobs: Tensor, mode: str, low: float, high: float
) -> Tensor:
    """`p_old / p_sampler` in bounds, detached: corrects for a sampler that is not the learner."""
    gaps = (old_logprobs - sampler_logprobs).detach()
    ratio = ratio_of(gaps.sum(-1, keepdim=True) if mode.startswith("sequence") else gaps)
    bounded = ratio.clamp(low, high)
    return bounded if mode.endswith("truncate") else ratio * (ratio == bounded)


def ratio_of(difference: Tensor) -> Tensor:
    """`exp(difference)`, with the difference clamped so that the result stays finite."""
    return difference.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()


def sequence_mean(values: Tensor, mask: Tensor | None) -> Tensor:
    """[sequences, 1], of values that are 0 outside the mask."""
    count = values.shape[-1] if mask is None else mask.sum(-1, keepdim=True).clamp(min=1)
    return values.sum(-1, keepdim=True) / count


def _clipped(ratio: Tensor, advantages: Tensor, low: float, high: float) -> Tensor:
    return -torch.minimum(ratio * advantages, ratio.clamp(1 - low, 1 + high) * advantages)


def _masked(mask: Tensor | None, first: Tensor, *constants: Tensor) -> list[Tensor]:
    """Zeroes the padding first. After any arithmetic, a NaN there would reach the gradient."""
    tensors = [
        first,
        *((c.unsqueeze(-1) if c.dim() < first.dim() else c).detach() for c in constants),
    ]
    return tensors if mask is None else [torch.where(mask.bool(), t, 0.0) for t in tensors]


def _with_rest(logprobs: Tensor) -> Tensor:
    """Appends `log(1 - sum p)`. The clamps keep a bucket that is empty, or rounds to it, finite."""
    logprobs = logprobs.clamp(min=-1e4)
    listed = logprobs.logsumexp(-1, keepdim=True).clamp(max=-1e-7)
    return torch.cat([logprobs, (-listed.expm1()).log()], -1)


def _kl(first: Tensor, second: Tensor) -> Tensor:
    return (first.exp() * (first - second)).sum(-1)
