"""A user's own advantage or loss function, checked on every call and once before training."""

from collections.abc import Callable

import torch
from torch import Tensor

from ramet.errors import UsageError

Guarded = Callable[..., object]


def wrap_advantages(spec: str, function: Guarded) -> Callable[[Tensor], Tensor]:
    def advantages(rewards: Tensor) -> Tensor:
        missing = rewards.isnan()
        found = _shaped(spec, function(rewards.clone()), rewards, "[groups, samples]")
        if not found[~missing].isfinite().all():
            raise UsageError(
                f"{spec} returned an advantage that is not finite for the rewards "
                f"{rewards[(~found.isfinite() & ~missing).any(1)][0].tolist()}. A group's rewards "
                "can be equal, and NaN stands for a missing one: see torch.nanmean."
            )
        return found.masked_fill(missing, 0)

    return advantages


def wrap_loss(spec: str, function: Guarded) -> Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]:
    def loss(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, mask: Tensor) -> Tensor:
        result = function(logprobs, old_logprobs, advantages, mask)
        found = _shaped(spec, result, logprobs, "[sequences, tokens]")
        if not found.requires_grad:
            raise UsageError(
                f"{spec} returned a loss with no gradient. Compute it from `logprobs`."
            )
        return found

    return loss


def try_advantages(advantages: Callable[[Tensor], Tensor], samples: int) -> None:
    rising = torch.arange(samples, dtype=torch.float64)
    advantages(torch.stack([rising, rising * 0, rising.masked_fill(rising == 1, torch.nan)]))


def try_loss(loss: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]) -> None:
    mask = torch.tensor([[True, True, True], [True, False, False]])
    old = -1.0 * mask
    loss(old.clone().requires_grad_(), old, 0.5 * mask, mask)


def _shaped(spec: str, result: object, like: Tensor, shape: str) -> Tensor:
    if not isinstance(result, Tensor) or result.shape != like.shape:
        what = list(result.shape) if isinstance(result, Tensor) else type(result).__name__
        raise UsageError(f"{spec} returned {what}. Return a tensor of its input's shape, {shape}.")
    return result
