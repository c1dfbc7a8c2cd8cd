r"""An advantage and a loss of your own.

ramet train quickstart --out runs/median \
    --algorithm.advantage examples/own_algorithm.py:above_median
ramet train quickstart --out runs/soft \
    --algorithm.loss examples/own_algorithm.py:soft_clip --optim.minibatches 4
"""

import torch
from torch import Tensor


def above_median(rewards: Tensor) -> Tensor:
    """+1 above the group's median and -1 below. Rewards are [groups, samples]; NaN is missing."""
    return (rewards - rewards.nanquantile(0.5, dim=1, keepdim=True)).sign()


def soft_clip(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, mask: Tensor) -> Tensor:
    """The gradient fades as the ratio leaves 1, and is not cut off. All is [sequences, tokens]."""
    ratio = (logprobs - old_logprobs).exp()
    return -advantages * torch.tanh(5 * (ratio - 1)) / 5
