"""PPO's critic: it gives each token an advantage, and is then trained on the returns."""

import math
from collections.abc import Sequence
from functools import partial
from statistics import fmean

import torch
from torch import Tensor

from ramet.algorithms.advantages import gae_advantages, whiten
from ramet.algorithms.losses import value_loss
from ramet.config.algorithm import Credit, CriticConfig
from ramet.config.run import OptimConfig
from ramet.learner.batch import MAX_TARGET, Batch, MicroBatch, indices, put
from ramet.learner.components import Component, LossTerm, Saved
from ramet.learner.microbatch import MicroBatchRunner, UpdateStats
from ramet.learner.optimizer import LRSchedule, Optimizer
from ramet.models.packing import Pack
from ramet.models.policy import Policy, ValueModel


class Critic(Component):
    """PPO's value model, which gives each token its advantage by GAE."""

    def __init__(
        self,
        policy: Policy,
        runner: MicroBatchRunner,
        config: CriticConfig,
        optim: OptimConfig,
        schedule: LRSchedule,
        epsilon: float,
        credit: Credit,
    ) -> None:
        self.model = runner.sharded(ValueModel(policy))
        self.optimizer = Optimizer(self.model, optim, runner.dtype)
        self._policy, self._runner, self._schedule = policy, runner, schedule
        self._config, self._epsilon, self._by_turn = config, epsilon, credit == "turn"
        self._values = self._returns = torch.empty(0)

    def prepare(self, batch: Batch) -> Sequence[LossTerm]:
        """A rollout whose reward is missing has no return, so it is left out of all this."""
        config, known = self._config, ~batch.rewards.isnan()
        self._values = torch.zeros_like(batch.advantages)
        if not (rows := indices(known)):
            return []
        forward = partial(self._runner.forward, self.model)
        put(self._values, rows, self._runner.score(self.model, batch.chosen(rows), forward))
        rewards = batch.token_rewards(by_turn=self._by_turn).clamp(-MAX_TARGET, MAX_TARGET)
        mask = batch.mask & known[:, None]
        advantages, self._returns = gae_advantages(
            rewards, self._values, mask, gamma=config.gamma, gae_lambda=config.gae_lambda
        )
        batch.metrics["value"] = float(self._values[mask].mean())
        if spread := float(self._returns[mask].double().var(correction=0)):
            unexplained = float(advantages[mask].double().var(correction=0))
            batch.metrics["explained_variance"] = 1 - unexplained / spread
        if config.whiten:
            advantages = whiten(advantages, mask, epsilon=self._epsilon)
        batch.set_advantages(advantages)
        return []

    def finish(self, batch: Batch, updates: Sequence[Tensor]) -> None:
        known = [indices(minibatch & ~batch.rewards.isnan()) for minibatch in updates]
        all_stats = [self._fit(batch, rows, i) for i, rows in enumerate(known) if rows]
        applied = [stats for stats in all_stats if math.isfinite(stats.grad_norm)]
        batch.metrics["skipped_updates"] += len(all_stats) - len(applied)
        if applied:
            batch.metrics["value_loss"] = fmean(stats.losses["value"] for stats in applied)
            batch.metrics["value_grad_norm"] = fmean(stats.grad_norm for stats in applied)

    def restart(self) -> None:
        self.model.backbone.load(self._policy.weights())

    def saved(self) -> dict[str, Saved]:
        return {
            "critic": Saved(self.model.weights, self.model.load),
            "critic_optimizer": Saved(self.optimizer.state_dict, self.optimizer.load_state_dict),
        }

    def _fit(self, batch: Batch, rows: list[int], number: int) -> UpdateStats:
        tokens = int(batch.lengths[rows].sum())

        def losses(pack: Pack) -> dict[str, Tensor]:
            micro = MicroBatch([rows[i] for i in pack.members], pack.mask)
            values = pack.padded(self._runner.forward(self.model, pack))
            old, returns = micro.take(self._values), micro.take(self._returns)
            each = value_loss(values, old, returns, micro.mask, clip=self._config.clip)
            return {"value": each.sum() / tokens}

        lr = self._schedule(batch.step, number)
        return self._runner.update(self.model, self.optimizer, lr, batch.chosen(rows), losses)
