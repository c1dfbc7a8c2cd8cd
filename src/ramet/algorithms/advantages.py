"""Advantages from rewards.

A NaN reward is missing: it enters no statistic and gets advantage 0. An infinite one counts as the
largest float32. Statistics are in float64, and results are finite float32 on the input's device.
"""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

LARGEST = torch.finfo(torch.float32).max
MAX_TURN_EXCESS = 5
"""How many times the largest possible advantage of an episode that of a turn may be."""


def grpo_advantages(rewards: Tensor, *, epsilon: float = 1e-6) -> Tensor:
    """GRPO's advantages: `(R - group mean) / (group sample std + epsilon)`.

    Args:
        rewards: [groups, samples], with NaN for a missing one.
        epsilon: Added to the standard deviation.

    Examples:
        >>> ramet.grpo_advantages(torch.tensor([[1.0, 0.0]]))
        tensor([[ 0.7071, -0.7071]])
    """
    centred, count = _centred(rewards, -1)
    return _single(centred / (_sample_std(centred, count, -1) + epsilon))


def dr_grpo_advantages(rewards: Tensor) -> Tensor:
    """Dr. GRPO's advantages: `R - group mean`.

    Args:
        rewards: [groups, samples], with NaN for a missing one.

    Examples:
        >>> ramet.dr_grpo_advantages(torch.tensor([[1.0, 0.0]]))
        tensor([[ 0.5000, -0.5000]])
    """
    return _single(_centred(rewards, -1)[0])


def rloo_advantages(rewards: Tensor) -> Tensor:
    """Leave-one-out advantages: `R - mean of the group's other rewards`.

    Args:
        rewards: [groups, samples], with NaN for a missing one.

    Examples:
        >>> ramet.rloo_advantages(torch.tensor([[1.0, 0.0]]))
        tensor([[ 1., -1.]])
    """
    centred, count = _centred(rewards, -1)
    return _single(centred * count / (count - 1).clamp(min=1))


def turn_advantages(rewards: Tensor, *, epsilon: float | None = None) -> Tensor:
    """Credit by turn: a turn's return, less the mean return there of the group's other episodes.

    A return is the sum of the rewards from that turn on. The baseline of a turn that no other
    episode has is 0. A group with only one episode gets no advantage.

    Args:
        rewards: [groups, samples, turns], with NaN where an episode has no such turn.
        epsilon: If given, the result is divided by this plus the sample std of the episodes'
            totals. Where those are (almost) equal, the largest advantage becomes 1 instead.
    """
    returns = _double(rewards).nan_to_num(0.0).flip(-1).cumsum(-1).flip(-1)
    returns = returns.masked_fill(rewards.isnan(), torch.nan)
    centred, count = _centred(returns, 1)
    episodes = count[..., :1]
    advantages = torch.where(count > 1, centred * count / (count - 1), returns.nan_to_num(0.0))
    advantages = advantages * (episodes > 1)
    if epsilon is None:
        return _single(advantages)
    std = _sample_std(centred[..., :1], episodes, 1)
    largest = advantages.abs().amax((1, 2), keepdim=True)
    is_flat = largest > MAX_TURN_EXCESS * episodes.sqrt() * std
    return _single(advantages / (torch.where(is_flat, largest, std) + epsilon))


def maxrl_advantages(correct: Tensor) -> Tensor:
    """MaxRL's advantages: `(r - m) / m`, where m is the share of the group that is correct.

    Args:
        correct: [groups, samples] of 0 and 1, with NaN for a missing one.

    Examples:
        >>> ramet.maxrl_advantages(torch.tensor([[1.0, 0.0, 0.0, 0.0]]))
        tensor([[ 3., -1., -1., -1.]])
    """
    right, count = _count_correct(correct)
    return _single(_centred(correct, -1)[0] * count / right.clamp(min=1))


def passk_advantages(correct: Tensor, k: int) -> Tensor:
    """The advantages of pass@k training, which rewards subsets of k samples that hold a right one.

    With R the group's pass@k and `s = sqrt(R (1 - R))`, a right sample gets `(1 - R) / s`. A wrong
    one gets `(1 - R - F) / s`, where F is the chance that k - 1 of the others are all wrong.

    Args:
        correct: [groups, samples] of 0 and 1, with NaN for a missing one.
        k: The size of a subset. A group in which every subset passes, or none, gets 0.

    Examples:
        >>> ramet.passk_advantages(torch.tensor([[1.0, 0.0, 0.0, 0.0]]), k=2)
        tensor([[ 1.0000, -0.3333, -0.3333, -0.3333]])
    """
    if k < 1:
        raise ValueError(f"k is {k}, and should be 1 or more")
    right, count = _count_correct(correct)
    fails = _all_wrong(count - right, count, k)
    others_fail = _all_wrong(count - right - 1, count - 1, k - 1)
    deviation = (fails * (1 - fails)).sqrt()
    advantages = torch.where(correct == 1, fails, fails - others_fail) / deviation
    return _single(torch.where((deviation > 0) & ~correct.isnan(), advantages, 0.0))


def gdpo_advantages(
    rewards: Tensor, weights: Tensor | Sequence[float] | None = None, *, epsilon: float = 1e-6
) -> Tensor:
    """GDPO's advantages, [groups, samples], for which each named reward is normalised by itself.

    Each reward becomes `(r - mean) / sqrt(population variance + epsilon)` within its group. Their
    weighted sum is divided by `sqrt(population variance + epsilon)` over all the samples.

    Args:
        rewards: [groups, samples, names], with NaN for a missing one.
        weights: One for each name. By default all are 1.
        epsilon: Added to each variance.

    Examples:
        >>> ramet.gdpo_advantages(torch.tensor([[[1.0, 0.0], [0.0, 50.0]]]), [2, 1])
        tensor([[ 1.0000, -1.0000]])
    """
    _check_named(rewards)
    normalised = _standardised(rewards, 1, epsilon)
    if weights is not None:
        normalised = normalised * torch.as_tensor(weights, dtype=torch.float64).to(rewards.device)
    sums = normalised.sum(-1)
    # The mean is 0 already. Taking off its rounding error would wake the dead groups.
    present = (~rewards.isnan()).any(-1).sum().clamp(min=1)
    return _single(sums / (sums.square().sum() / present + epsilon).sqrt())


def gate_rewards(
    rewards: Tensor,
    gate: Literal["fixed", "percentile"] = "fixed",
    *,
    threshold: float = 0.5,
    quantile: float = 0.5,
) -> Tensor:
    """GDPO's gate: the other rewards count only where the first, the hard one, is high enough.

    Elsewhere they become 0, or their lowest in the group if that is negative. Where the hard reward
    is missing, so are they.

    Args:
        rewards: [groups, samples, names]. Higher must be better for each, so negate a cost.
        gate: Whether the hard reward must reach `threshold`, or its group's `quantile`.
        threshold: For the fixed gate.
        quantile: For the percentile gate.

    Examples:
        >>> ramet.gate_rewards(torch.tensor([[[1.0, 3.0], [0.0, 4.0]]])).tolist()
        [[[1.0, 3.0], [0.0, 0.0]]]
    """
    _check_named(rewards)
    rewards = _floating(rewards)
    hard, easy = rewards[..., :1], rewards[..., 1:]
    lowest = easy.nan_to_num(0.0, LARGEST, -LARGEST).amin(1, keepdim=True).clamp(max=0)
    fails = gated_out(hard, gate, threshold=threshold, quantile=quantile)
    gated = torch.where(fails & ~easy.isnan(), lowest, easy)
    return torch.cat([hard, gated.masked_fill(hard.isnan(), torch.nan)], -1)


def gated_out(hard: Tensor, gate: str, *, threshold: float, quantile: float) -> Tensor:
    """Where hard rewards [groups, samples, 1] fall short. A missing one does not."""
    if gate == "fixed":
        return hard < threshold  # In their own precision, in which a reward of 0.7 reaches 0.7.
    if gate != "percentile":
        raise ValueError(f"gate is {gate!r}, and should be 'fixed' or 'percentile'")
    return _double(hard) < _double(hard).nanquantile(quantile, dim=1, keepdim=True)


def gae_advantages(
    rewards: Tensor, values: Tensor, mask: Tensor, *, gamma: float = 1.0, gae_lambda: float = 1.0
) -> tuple[Tensor, Tensor]:
    """Generalised advantage estimation. It gives the advantages and the returns, `A + V`.

    `A_t = delta_t + gamma lambda A_{t+1}` with `delta_t = r_t + gamma V_{t+1} - V_t`, where t + 1
    is the next place in the mask, and V is 0 after the last.

    Args:
        rewards: [sequences, tokens]. A NaN voids its sequence.
        values: The critic's, in the same shape.
        mask: True at real tokens.
        gamma: The discount for each token.
        gae_lambda: 1 trusts the rewards alone, and 0 the next token's value.

    Examples:
        >>> ramet.gae_advantages(torch.tensor([[0, 1]]), torch.zeros(1, 2), torch.ones(1, 2))
        (tensor([[1., 1.]]), tensor([[1., 1.]]))
    """
    if not rewards.shape == values.shape == mask.shape:
        raise ValueError("rewards, values and mask should have one shape, [sequences, tokens]")
    mask = mask.bool()
    mask = mask & ~(rewards.isnan() & mask).any(-1, keepdim=True)
    rewards, values = (torch.where(mask, _double(x.detach()), 0.0) for x in (rewards, values))
    advantages = torch.zeros_like(values)
    following = next_value = values.new_zeros(values.shape[:-1])
    for t in reversed(range(values.shape[-1])):
        delta = rewards[..., t] + gamma * next_value - values[..., t]
        following = torch.where(mask[..., t], delta + gamma * gae_lambda * following, following)
        next_value = torch.where(mask[..., t], values[..., t], next_value)
        advantages[..., t] = following * mask[..., t]
    return _single(advantages), _single(advantages + values)


def whiten(advantages: Tensor, mask: Tensor, *, epsilon: float = 1e-6) -> Tensor:
    """Normalises advantages: `(A - mean) / sqrt(population variance + epsilon)`.

    Args:
        advantages: Of any shape.
        mask: True at those that count. The others become 0.
        epsilon: Added to the variance.

    Examples:
        >>> ramet.whiten(torch.tensor([1.0, 3.0, 9.0]), torch.tensor([True, True, False]))
        tensor([-1.0000,  1.0000,  0.0000])
    """
    flat = torch.where(mask.bool(), advantages, torch.nan).flatten()
    return _single(_standardised(flat, 0, epsilon)).view_as(advantages)


def overlong_penalty(lengths: Tensor, max_tokens: int, share: float) -> Tensor:
    """DAPO's: grows in a line from 0 to 1 over the last `share` of `max_tokens`."""
    return (1 - (max_tokens - lengths.double()) / (share * max_tokens)).clamp(0, 1)


def _check_named(rewards: Tensor) -> None:
    if rewards.dim() != 3:
        raise ValueError(f"rewards is {list(rewards.shape)}, not [groups, samples, names]")


def _count_correct(correct: Tensor) -> tuple[Tensor, Tensor]:
    """How many of each group are right, and how many are not missing."""
    known = ~correct.isnan()
    if (known & (correct != 0) & (correct != 1)).any():
        raise ValueError("correct should hold only 0, 1 and NaN. Compare rewards with a threshold")
    return correct.double().nansum(-1, keepdim=True), known.sum(-1, keepdim=True).double()


def _all_wrong(wrong: Tensor, count: Tensor, k: int) -> Tensor:
    """`C(wrong, k) / C(count, k)`, as a product that cannot overflow."""
    drawn = torch.arange(k, device=wrong.device)
    return ((wrong - drawn).clamp(min=0) / (count - drawn).clamp(min=1)).prod(-1, keepdim=True)


def _centred(rewards: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """Each value less the mean along `dim`, and how many are not missing.

    Equal values give exactly 0: their mean can differ from them by a rounding error, which a
    division by their deviation would turn into an advantage.
    """
    values = _double(rewards)
    centred = (values - values.nanmean(dim, keepdim=True)).nan_to_num(0.0)
    highest = values.nan_to_num(-LARGEST).amax(dim, keepdim=True)
    lowest = values.nan_to_num(LARGEST).amin(dim, keepdim=True)
    return torch.where(highest > lowest, centred, 0.0), (~values.isnan()).sum(dim, keepdim=True)


def _sample_std(centred: Tensor, count: Tensor, dim: int) -> Tensor:
    return (centred.square().sum(dim, keepdim=True) / (count - 1).clamp(min=1)).sqrt()


def _standardised(values: Tensor, dim: int, epsilon: float) -> Tensor:
    centred, count = _centred(values, dim)
    return centred / (centred.square().sum(dim, keepdim=True) / count.clamp(min=1) + epsilon).sqrt()


def _floating(values: Tensor) -> Tensor:
    return values if values.dtype in (torch.float32, torch.float64) else values.float()


def _double(values: Tensor) -> Tensor:
    return values.double().clamp(-LARGEST, LARGEST)


def _single(values: Tensor) -> Tensor:
    return values.clamp(-LARGEST, LARGEST).float()
