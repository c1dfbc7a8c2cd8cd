"""The parts that are a term of the loss: the policy gradient, the entropy bonus and the KL."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from ramet.algorithms.losses import kl_estimate
from ramet.learner.batch import Batch, indices, put
from ramet.learner.part import Part, Scored, State, Term
from ramet.learner.passes import Passes
from ramet.model.policy import Policy
from ramet.presets import Algorithm

Loss = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
"""From log-probabilities, old ones, advantages and the mask, to a loss for each token."""


def surrogate(loss: Loss, scored: Scored, advantages: Tensor) -> Tensor:
    mask = scored.window.mask
    return loss(scored.logprobs, scored.old_logprobs, advantages, mask) * scored.correction


class PolicyGradient(Part):
    def __init__(self, loss: Loss, weight: float, *, proportional: bool) -> None:
        """A loss that is `proportional` to the advantage lets rollouts without one be skipped."""
        self._loss, self._weight, self._proportional = loss, weight, proportional
        self._clipped = self._advantaged = torch.empty(0)

    def prepare(self, batch: Batch) -> Sequence[Term]:
        self._advantaged = batch.advantages != 0
        self._clipped = torch.zeros_like(batch.mask)
        batch.informative |= self._advantaged.any(1)
        live = self._advantaged.any(1) if self._proportional else batch.counted
        losses = partial(self._losses, batch)
        return [Term("policy", self._weight, losses, batch.counted, live, fills=[self._clipped])]

    def finish(self, batch: Batch, updates: Sequence[Tensor]) -> None:
        clipped = (self._clipped & self._advantaged).sum()
        batch.metrics["clipped"] = float(clipped / self._advantaged.sum().clamp(min=1))

    def _losses(self, batch: Batch, scored: Scored) -> Tensor:
        losses = surrogate(self._loss, scored, scored.window.take(batch.advantages))
        # Whatever the loss, a token is clipped if it has an advantage and no gradient.
        [slopes] = torch.autograd.grad(losses.sum(), scored.logprobs, retain_graph=True)
        put(self._clipped, scored.window.rows, slopes == 0)
        return losses


class EntropyBonus(Part):
    def __init__(self, weight: float) -> None:
        self._weight = weight

    def prepare(self, batch: Batch) -> Sequence[Term]:
        rows = batch.counted
        return [Term("entropy", self._weight, lambda s: -s.entropy, rows, rows, entropy=True)]


class Reference(Part):
    """The policy of step 0, and the KL divergence from it: in the loss, or off the reward."""

    def __init__(
        self, policy: Policy, passes: Passes, algorithm: Algorithm, temperature: float
    ) -> None:
        self.model = passes.sharded(policy.frozen_copy())
        self._policy, self._passes = policy, passes
        self._algorithm, self._temperature = algorithm, temperature
        self._estimate = partial(kl_estimate, estimator=algorithm.kl_estimator)
        self._logprobs = torch.empty(0)

    def prepare(self, batch: Batch) -> Sequence[Term]:
        self._logprobs = torch.zeros_like(batch.old_logprobs)
        if rows := indices(batch.counted):
            found = self._passes.logprobs(self.model, batch.chosen(rows), self._temperature)
            put(self._logprobs, rows, found)
        if self._algorithm.kl_in == "loss":
            return [Term("kl", self._algorithm.kl, self._losses, batch.counted, batch.counted)]
        batch.fix_old_logprobs(batch.counted)
        batch.penalties += self._algorithm.kl * self._at_start(batch)
        return []

    def finish(self, batch: Batch, updates: Sequence[Tensor]) -> None:
        if tokens := int(batch.lengths[batch.counted].sum()):
            batch.metrics["kl"] = float(self._at_start(batch).sum()) / tokens

    def restart(self) -> None:
        self.model.load(self._policy.weights())

    def state_dict(self) -> State:
        return {"reference": self.model.weights()}

    def load_state_dict(self, state: State) -> None:
        self.model.load(state["reference"])

    def _losses(self, scored: Scored) -> Tensor:
        window = scored.window
        return self._estimate(scored.logprobs, window.take(self._logprobs), window.mask)

    def _at_start(self, batch: Batch) -> Tensor:
        mask = batch.mask & batch.counted[:, None]
        return self._estimate(batch.old_logprobs, self._logprobs, mask)
