"""PPO's critic: it gives each token an advantage, and is then trained on the returns."""

import math
from collections.abc import Sequence
from functools import partial
from statistics import fmean

import torch
from torch import Tensor

from ramet.algorithms.advantages import gae_advantages, whiten
from ramet.algorithms.losses import value_loss
from ramet.config import Config
from ramet.learner.batch import MAX_TARGET, Batch, Window, indices, put
from ramet.learner.optimizer import Optimizer, Schedule
from ramet.learner.part import Part, State, Term
from ramet.learner.passes import Descent, Passes
from ramet.model.packing import Pack
from ramet.model.policy import Policy
from ramet.model.value import ValueModel


class Critic(Part):
    def __init__(self, policy: Policy, passes: Passes, config: Config, schedule: Schedule) -> None:
        self.model = passes.sharded(ValueModel(policy))
        self.optimizer = Optimizer(self.model, config.optim, passes.dtype)
        self._policy, self._passes, self._schedule = policy, passes, schedule
        self._config, self._epsilon = config.critic, config.algorithm.epsilon
        self._values = self._returns = torch.empty(0)

    def prepare(self, batch: Batch) -> Sequence[Term]:
        """A rollout whose reward is missing has no return, so it is left out of all this."""
        config, known = self._config, ~batch.rewards.isnan()
        self._values = torch.zeros_like(batch.advantages)
        if not (rows := indices(known)):
            return []
        forward = partial(self._passes.forward, self.model)
        put(self._values, rows, self._passes.score(self.model, batch.chosen(rows), forward))
        rewards = -batch.penalties
        rewards[rows, batch.lengths[rows] - 1] += batch.rewards[rows].clamp(-MAX_TARGET, MAX_TARGET)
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
        descents = [self._fit(batch, rows) for rows in known if rows]
        applied = [descent for descent in descents if math.isfinite(descent.grad_norm)]
        batch.metrics["skipped_updates"] += len(descents) - len(applied)
        if applied:
            batch.metrics["value_loss"] = fmean(descent.losses["value"] for descent in applied)
            batch.metrics["value_grad_norm"] = fmean(descent.grad_norm for descent in applied)

    def restart(self) -> None:
        self.model.backbone.load(self._policy.weights())

    def state_dict(self) -> State:
        return {"critic": self.model.weights(), "critic_optimizer": self.optimizer.state_dict()}

    def load_state_dict(self, state: State) -> None:
        self.model.load(state["critic"])
        self.optimizer.load_state_dict(state["critic_optimizer"])

    def _fit(self, batch: Batch, rows: list[int]) -> Descent:
        tokens = int(batch.lengths[rows].sum())

        def losses(pack: Pack) -> dict[str, Tensor]:
            window = Window([rows[i] for i in pack.members], pack.mask())
            values = pack.padded(self._passes.forward(self.model, pack))
            old, returns = window.take(self._values), window.take(self._returns)
            each = value_loss(values, old, returns, window.mask, clip=self._config.clip)
            return {"value": each.sum() / tokens}

        lr = self._schedule(batch.step)
        return self._passes.descend(self.model, self.optimizer, lr, batch.chosen(rows), losses)
