"""The parts that give each rollout one advantage, from its group's rewards."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ramet.algorithms.advantages import gate_rewards, gated_out, gdpo_advantages, overlong_penalty
from ramet.config.algorithm import AlgorithmConfig
from ramet.learner.batch import Batch
from ramet.learner.part import Part, Term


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


@dataclass(frozen=True, slots=True)
class NamedBaselines(Part):
    """GDPO: each named reward is gated, and normalised by itself."""

    config: AlgorithmConfig

    def prepare(self, batch: Batch) -> Sequence[Term]:
        # The verdict that names the most decides the order, and so which reward is the hard one.
        named = sorted(
            (rollout.verdict.rewards for rollout in batch.rollouts), key=len, reverse=True
        )
        names = list(dict.fromkeys(name for rewards in named for name in rewards))
        if not names:
            return []
        columns = [batch.numbers([r.verdict.rewards.get(n) for r in batch.rollouts]) for n in names]
        rewards = self._gated(batch, torch.stack([batch.by_group(c) for c in columns], -1))
        weights = [[[group.weights.get(name, 1.0) for name in names]] for group in batch.groups]
        advantages = gdpo_advantages(rewards, torch.tensor(weights), epsilon=self.config.epsilon)
        batch.set_advantages(advantages.view(-1, 1))
        for name, column in zip(names, rewards.unbind(-1), strict=True):
            dead = ~gdpo_advantages(column[..., None]).any(1)
            batch.metrics[f"dead_groups/{name}"] = float(dead.double().mean())
        return []

    def _gated(self, batch: Batch, rewards: Tensor) -> Tensor:
        config = self.config
        if config.gate == "off" or rewards.shape[-1] == 1:
            return rewards
        gate = "fixed" if config.gate == "auto" else config.gate
        bars = {"threshold": config.gate_threshold, "quantile": config.gate_quantile}
        failed = gated_out(rewards[..., :1], gate, **bars)
        batch.metrics["gated_out"] = float(failed.sum() / batch.counted.sum().clamp(min=1))
        return gate_rewards(rewards, gate, **bars)
