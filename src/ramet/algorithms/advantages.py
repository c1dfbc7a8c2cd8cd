"""Advantages from rewards. A NaN reward is missing: it enters no statistic and gets advantage 0."""

import torch
from torch import Tensor


def grpo_advantages(rewards: Tensor, epsilon: float = 1e-6) -> Tensor:
    """`(R - group mean) / (group sample std + epsilon)`, for rewards of shape [groups, samples].

    A group of equal rewards gives exactly 0: their mean can differ from them by a rounding error,
    which the division would turn into an advantage. Infinities count as the largest float32.
    """
    largest = torch.finfo(torch.float32).max
    values = rewards.double().clamp(-largest, largest)
    present = ~values.isnan()
    centred = (values - values.nanmean(-1, keepdim=True)).nan_to_num(0.0)
    degrees = (present.sum(-1, keepdim=True) - 1).clamp(min=1)
    std = (centred.square().sum(-1, keepdim=True) / degrees).sqrt()
    highest = values.nan_to_num(-largest).amax(-1, keepdim=True)
    lowest = values.nan_to_num(largest).amin(-1, keepdim=True)
    return torch.where(highest > lowest, centred / (std + epsilon), 0.0).float()
