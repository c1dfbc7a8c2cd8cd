"""The components that an algorithm is made of: reward penalties and loss terms."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ramet.algorithms.advantages import overlong_penalty
from ramet.algorithms.losses import kl_estimate
from ramet.config.fields import Auto
from ramet.config.presets import Algorithm
from ramet.learner.batch import Batch, MicroBatch, indices, put
from ramet.learner.microbatch import MicroBatchRunner
from ramet.models.policy import Policy

ENTROPY_RATE = 0.1
"""The share of a step's shortfall that stays in the weight of the adaptive bonus."""


@dataclass(frozen=True, slots=True)
class ForwardOutput:
    """One pack under the live weights. Tensors are [rows, tokens], and 0 in the padding."""

    micro: MicroBatch
    logprobs: Tensor
    old_logprobs: Tensor
    sampler_logprobs: Tensor
    correction: Tensor | float
    """The importance weight for a sampler that is not the learner."""
    entropy: Tensor
    tokens: Tensor
    """[rows, tokens, 1 + k]: the sampled token, then the k likeliest."""
    top_logprobs: Tensor
    """[rows, tokens, k]."""
    balance_losses: Tensor | None = None
    """Those of a mixture's routers, if a term has asked for them."""


@dataclass(frozen=True, slots=True)
class LossTerm:
    """One term of a step's loss: `weight` times the mean of `losses` over the counted rows."""

    name: str
    weight: float
    losses: Callable[[ForwardOutput], Tensor]
    counted: Tensor
    live: Tensor
    """The counted rows that have a gradient. The others need not be computed."""
    entropy: bool = False
    top_k: int = 0
    routing: bool = False
    fills: Sequence[Tensor] = ()
    """Tensors of the batch's rows that `losses` gives to the runner's `fill`."""


class Saved(NamedTuple):
    """One file of a checkpoint: what gives its tensors by name, and what takes them back."""

    tensors: Callable[[], dict[str, Tensor]]
    load: Callable[[dict[str, Tensor]], object]


class Component:
    """One piece of an algorithm. The learner calls each method on all its components, in order."""

    def prepare(self, batch: Batch) -> Sequence[LossTerm]:
        """Before the weights move: adds to the batch, and returns its terms of the loss."""
        return []

    def finish(self, batch: Batch, updates: Sequence[Tensor]) -> None:
        """After the policy's updates, each of which is given as the rows of its mini-batch."""

    def restart(self) -> None:
        """The policy as it is now, after a warm start, is that of step 0."""

    def saved(self) -> dict[str, Saved]:
        return {}


@dataclass(frozen=True, slots=True)
class Overlong(Component):
    """DAPO's penalty on responses that come near the length limit."""

    max_tokens: int
    share: float

    def prepare(self, batch: Batch) -> Sequence[LossTerm]:
        penalties = overlong_penalty(batch.lengths, self.max_tokens, self.share)
        batch.penalties[torch.arange(len(penalties)), batch.lengths - 1] += penalties
        batch.metrics["overlong_penalty"] = float(penalties.mean())
        return []


class Loss:
    """A policy-gradient loss, from a function of `logprobs, old_logprobs, advantages, mask`."""

    proportional = True
    """Whether it is 0 where the advantage is, so that rollouts without one can be skipped."""
    needs_entropy = False

    def __init__(self, function: Callable[..., Tensor], *, reads_sampler: bool = False) -> None:
        """One that `reads_sampler` is given the sampler's log-probabilities as the old ones."""
        self._function, self._reads_sampler = function, reads_sampler

    def __call__(self, scored: ForwardOutput, advantages: Tensor) -> Tensor:
        """A loss for each token, with the importance weight."""
        logprobs, mask = scored.logprobs, scored.micro.mask
        if self._reads_sampler:  # Its own ratio is that weight.
            return self._function(logprobs, scored.sampler_logprobs, advantages, mask)
        return self._function(logprobs, scored.old_logprobs, advantages, mask) * scored.correction


class PolicyGradient(Component):
    """The loss term that follows the advantages."""

    def __init__(self, runner: MicroBatchRunner, loss: Loss, weight: float) -> None:
        self._runner, self._loss, self._weight = runner, loss, weight
        self._clipped = self._advantaged = torch.empty(0)

    def prepare(self, batch: Batch) -> Sequence[LossTerm]:
        self._advantaged = batch.advantages != 0
        self._clipped = torch.zeros_like(batch.mask)
        batch.informative |= self._advantaged.any(1)
        live = self._advantaged.any(1) if self._loss.proportional else batch.counted
        losses = partial(self._losses, batch)
        term = partial(LossTerm, "policy", self._weight, losses, batch.counted, live)
        return [term(entropy=self._loss.needs_entropy, fills=[self._clipped])]

    def finish(self, batch: Batch, updates: Sequence[Tensor]) -> None:
        clipped = (self._clipped & self._advantaged).sum()
        batch.metrics["clipped"] = float(clipped / self._advantaged.sum().clamp(min=1))

    def _losses(self, batch: Batch, scored: ForwardOutput) -> Tensor:
        losses = self._loss(scored, scored.micro.take(batch.advantages))
        # Whatever the loss, a token is clipped if it has an advantage and no gradient.
        [slopes] = torch.autograd.grad(
            losses.sum(), scored.logprobs, retain_graph=True, materialize_grads=True
        )
        self._runner.fill(self._clipped, scored.micro.rows, slopes == 0)
        return losses


class Imitation(Component):
    """The loss term of supervised training: `-log p` of every token."""

    def prepare(self, batch: Batch) -> Sequence[LossTerm]:
        batch.informative |= batch.counted
        return [LossTerm("sft", 1.0, lambda s: -s.logprobs, batch.counted, batch.counted)]


class EntropyBonus(Component):
    """The loss term that rewards entropy."""

    def __init__(self, weight: float) -> None:
        self._weight = weight

    def prepare(self, batch: Batch) -> Sequence[LossTerm]:
        rows = batch.counted
        return [LossTerm("entropy", self._weight, lambda s: -s.entropy, rows, rows, entropy=True)]


class AdaptiveEntropyBonus(EntropyBonus):
    """A bonus that keeps the entropy from falling below a target.

    At a given rate, it applies only below the target. With auto it is a proportional and integral
    controller from the first step below the target on, and so also pulls back an overshoot.
    """

    def __init__(self, weight: float, target: float, rate: float | Auto) -> None:
        super().__init__(weight)
        self._target, self._rate = target, rate
        self._engaged = False

    def prepare(self, batch: Batch) -> Sequence[LossTerm]:
        completions = [rollout.completion for rollout in batch.rollouts]
        wanted = self._target * sum(len(completion.token_ids) for completion in completions)
        entropy = sum(completion.entropy for completion in completions)
        self._engaged |= entropy < wanted
        if self._rate == "auto" and self._engaged and wanted:
            # The bonus competes with the advantages, so it is measured in their size.
            scale = max(1.0, float(batch.advantages.abs()[batch.mask].mean()))
            shortfall = scale * max(1 - entropy / wanted, -1.0)
            weight = self._weight + shortfall
            following = min(self._weight + ENTROPY_RATE * shortfall, scale)
        elif self._rate == "auto":
            weight, following = 0.0, self._weight
        elif entropy < wanted:
            weight, following = self._weight, self._weight + self._rate
        else:
            weight, following = 0.0, self._weight - self._rate
        self._weight = max(0.0, round(following, 12))
        batch.metrics["entropy_weight"] = weight
        [term] = EntropyBonus(weight).prepare(batch)
        return [term if weight else replace(term, live=torch.zeros_like(term.live))]

    def saved(self) -> dict[str, Saved]:
        return {"entropy_bonus": Saved(self._state, self._load)}

    def _state(self) -> dict[str, Tensor]:
        weight = torch.tensor(self._weight, dtype=torch.float64)
        return {"weight": weight, "engaged": torch.tensor(self._engaged)}

    def _load(self, state: dict[str, Tensor]) -> None:
        self._weight, self._engaged = float(state["weight"]), bool(state.get("engaged", False))


@dataclass(frozen=True, slots=True)
class RouterLoss(Component):
    """The loss term that balances the load among a mixture's experts.

    It is a mean over the rollouts that teach something, so it has no further one computed, and a
    step that teaches nothing moves no weight.
    """

    weight: float

    def prepare(self, batch: Batch) -> Sequence[LossTerm]:
        rows = batch.informative & batch.counted
        return [LossTerm("router", self.weight, self._losses, rows, rows, routing=True)]

    def _losses(self, scored: ForwardOutput) -> Tensor:
        assert scored.balance_losses is not None
        return scored.balance_losses


class Reference(Component):
    """The policy of step 0, and the KL divergence from it: in the loss, or off the reward."""

    def __init__(
        self, policy: Policy, runner: MicroBatchRunner, algorithm: Algorithm, temperature: float
    ) -> None:
        self.model = runner.sharded(policy.frozen_copy())
        self._policy, self._runner = policy, runner
        self._algorithm, self._temperature = algorithm, temperature
        self._estimate = partial(kl_estimate, estimator=algorithm.kl_estimator)

    def prepare(self, batch: Batch) -> Sequence[LossTerm]:
        if rows := indices(batch.counted):
            logprobs = self._runner.logprobs(self.model, batch.chosen(rows), self._temperature)
            put(batch.reference_logprobs, rows, logprobs)
        if not self._algorithm.kl:  # It is there for a loss of the user's.
            return []
        if self._algorithm.kl_in == "loss":
            losses = partial(self._losses, batch)
            return [LossTerm("kl", self._algorithm.kl, losses, batch.counted, batch.counted)]
        batch.fix_old_logprobs(batch.counted)
        batch.penalties += self._algorithm.kl * self._at_start(batch)
        return []

    def finish(self, batch: Batch, updates: Sequence[Tensor]) -> None:
        if tokens := int(batch.lengths[batch.counted].sum()):
            batch.metrics["kl"] = float(self._at_start(batch).sum()) / tokens

    def restart(self) -> None:
        self.model.load(self._policy.weights())

    def saved(self) -> dict[str, Saved]:
        return {"reference": Saved(self.model.weights, self.model.load)}

    def _losses(self, batch: Batch, scored: ForwardOutput) -> Tensor:
        micro = scored.micro
        return self._estimate(scored.logprobs, micro.take(batch.reference_logprobs), micro.mask)

    def _at_start(self, batch: Batch) -> Tensor:
        mask = batch.mask & batch.counted[:, None]
        return self._estimate(batch.old_logprobs, batch.reference_logprobs, mask)
