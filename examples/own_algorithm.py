r"""Advantages and losses of your own. Each is given what it names as parameters.

ramet train countdown_small --out runs/median \
    --algorithm.advantage examples/own_algorithm.py:above_median
ramet train countdown_small --out runs/soft \
    --algorithm.loss examples/own_algorithm.py:soft_clip --optim.minibatches 4
"""

from collections.abc import Callable

import torch
from torch import Tensor

import ramet


def above_median(rewards: Tensor) -> Tensor:
    """+1 above the group's median and -1 below. Rewards are [groups, samples]; NaN is missing."""
    return (rewards - rewards.nanquantile(0.5, dim=1, keepdim=True)).sign()


def soft_clip(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, mask: Tensor) -> Tensor:
    """The gradient fades as the ratio leaves 1, and is not cut off. All is [sequences, tokens]."""
    ratio = (logprobs - old_logprobs).exp()
    return -advantages * torch.tanh(5 * (ratio - 1)) / 5


def maxrl(correct: Tensor) -> Tensor:
    """Divides by the group's accuracy. It reads `correct`, so format credit earns nothing."""
    accuracy = correct.nanmean(dim=1, keepdim=True)
    return (correct - accuracy) / accuracy.clamp(min=1e-6)


def high_entropy(
    logprobs: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor,
    old_entropy: Tensor,
    step_entropy: Tensor,
    log: Callable[[str, Tensor], None],
) -> Tensor:
    """Trains only on the fifth of the step's tokens that have the highest entropy."""
    chosen = old_entropy >= step_entropy.quantile(0.8)
    log("trained", chosen)
    return ramet.clipped_loss(logprobs, old_logprobs, advantages) * chosen
