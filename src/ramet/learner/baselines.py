"""The parts that give each rollout one advantage, from its group's rewards."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ramet.algorithms.advantages import gate_rewards, gated_out, gdpo_advantages, overlong_penalty
from ramet.config.algorithm import AlgorithmConfig
from ramet.errors import UsageError
from ramet.learner.batch import Batch
from ramet.learner.part import Part, Term
from ramet.records import Rollout, reward_names

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Overlong(Part):
    max_tokens: int
    share: float

    def prepare(self, batch: Batch) -> Sequence[Term]:
        penalties = overlong_penalty(batch.lengths, self.max_tokens, self.share)
        batch.penalties[torch.arange(len(penalties)), batch.lengths - 1] += penalties
        batch.metrics["overlong_penalty"] = float(penalties.mean())
        return []


@dataclass(frozen=True, slots=True)
class GroupBaseline(Part):
    advantages: Callable[[Tensor], Tensor]
    """From rewards to advantages, both [groups, samples]."""

    def prepare(self, batch: Batch) -> Sequence[Term]:
        rewards = batch.by_group(batch.rewards - batch.penalties.sum(1))
        batch.set_advantages(self.advantages(rewards).reshape(-1, 1))
        return []


class NamedBaselines(Part):
    """GDPO: each named reward is gated, and normalised by itself."""

    def __init__(self, config: AlgorithmConfig, expected: Sequence[str]) -> None:
        """`expected` has the rewards that were seen before training, the hard one first."""
        self._config, self._expected = config, list(expected)
        self._warned = False

    def prepare(self, batch: Batch) -> Sequence[Term]:
        if not (names := self._names(batch)):
            return []
        columns = [batch.numbers([_reward(r, name) for r in batch.rollouts]) for name in names]
        rewards = torch.stack([batch.by_group(column) for column in columns], -1)
        weights = torch.tensor([[[g.weights.get(n, 1.0) for n in names]] for g in batch.groups])
        # A cost with a negative weight is turned into a reward, or the gate's 0 would be its best.
        signs = torch.where(weights < 0, -1.0, 1.0)
        signs[..., 0] = 1
        rewards = self._gated(batch, rewards * signs, names[0])
        advantages = gdpo_advantages(rewards, weights * signs, epsilon=self._config.epsilon)
        batch.set_advantages(advantages.view(-1, 1))
        for name, column in zip(names, rewards.unbind(-1), strict=True):
            dead = ~gdpo_advantages(column[..., None]).any(1)
            batch.metrics[f"dead_groups/{name}"] = float(dead.double().mean())
        return []

    def _names(self, batch: Batch) -> list[str]:
        """The hard reward comes first, even in a step in which no verdict names it."""
        names, expected = reward_names(r.verdict.rewards for r in batch.rollouts), self._expected
        guessed = self._config.hard_reward == "auto" and expected
        if guessed and len(names) > len(expected) and names[0] != expected[0]:
            raise UsageError(
                f"The first reward was {expected[0]!r} before training, and is now {names[0]!r}. "
                "Name the one that gates the others in algorithm.hard_reward."
            )
        return names and [*dict.fromkeys([*expected[:1], *names])]

    def _gated(self, batch: Batch, rewards: Tensor, hard: str) -> Tensor:
        config = self._config
        if config.gate == "off" or rewards.shape[-1] == 1:
            return rewards
        missing = rewards.isnan().all(1)
        if not self._warned and (missing[:, 0] & ~missing.all(1)).any():
            self._warned = True
            log.warning(
                "A whole group has no reward %r, so the gate lets none of its others count. To "
                "train on such problems, set algorithm.gate to off.",
                hard,
            )
        gate = "fixed" if config.gate == "auto" else config.gate
        bars = {"threshold": config.gate_threshold, "quantile": config.gate_quantile}
        failed = gated_out(rewards[..., :1], gate, **bars)
        batch.metrics["gated_out"] = float(failed.sum() / batch.counted.sum().clamp(min=1))
        return gate_rewards(rewards, gate, **bars)


def _reward(rollout: Rollout, name: str) -> float | None:
    """One that a verdict does not name is 0, unless it has no reward at all."""
    return None if rollout.reward is None else rollout.verdict.rewards.get(name, 0.0)
