"""An algorithm is a choice of parts. The learner calls the parts and never asks for the name."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from ramet.algorithms.advantages import grpo_advantages
from ramet.algorithms.losses import clipped_loss
from ramet.config import AlgorithmConfig


@dataclass(frozen=True, slots=True)
class Algorithm:
    advantages: Callable[[Tensor], Tensor]
    """From rewards to advantages, both [groups, samples]."""
    loss: Callable[[Tensor, Tensor, Tensor], Tensor]
    """From log-probabilities, old log-probabilities and advantages to a loss, all [tokens]."""
    settings: dict[str, float]
    """What the algorithm's settings came to, for the run's record."""


def grpo(config: AlgorithmConfig) -> Algorithm:
    low = 0.2 if config.clip_low == "auto" else config.clip_low
    high = 0.2 if config.clip_high == "auto" else config.clip_high
    loss = partial(clipped_loss, clip_low=low, clip_high=high)
    return Algorithm(grpo_advantages, loss, {"clip_low": low, "clip_high": high})


PRESETS: dict[str, Callable[[AlgorithmConfig], Algorithm]] = {"grpo": grpo}
