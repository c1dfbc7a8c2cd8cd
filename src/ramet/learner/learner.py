"""The one update step."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from statistics import fmean

import torch
from torch import Tensor

from ramet.algorithms.losses import importance_weights
from ramet.algorithms.presets import Algorithm
from ramet.config import Config
from ramet.learner.optimizer import Optimizer, Schedule
from ramet.model.policy import Policy
from ramet.records import Example, Group, Metrics, Update


@dataclass(frozen=True, slots=True)
class Item:
    """A rollout as the loss sees it."""

    example: Example
    advantage: float
    sampler_logprobs: Tensor
    old_logprobs: Tensor | None = None
    """Under the weights at the start of the step. None while those are still the live weights."""


@dataclass(frozen=True, slots=True)
class Descent:
    """What one update did."""

    loss: float
    grad_norm: float
    logprobs: list[Tensor]
    """Of each example's completion, before the update."""


class Learner:
    def __init__(
        self,
        policy: Policy,
        algorithm: Algorithm,
        config: Config,
        *,
        steps: int,
        pack_tokens: int,
        mixed_precision: bool,
    ) -> None:
        optim, warm = config.optim, config.warmstart
        self.policy = policy
        self.optimizer = Optimizer(policy.model, optim)
        self._algorithm = algorithm
        self._schedule = Schedule(optim.lr, steps, optim.warmup, optim.schedule == "linear")
        self._warm_schedule = Schedule(warm.lr, warm.steps, warm.steps // 10, decays=True)
        self._minibatches = optim.minibatches
        self._temperature = config.rollout.temperature
        self._pack_tokens = pack_tokens
        self._mixed_precision = mixed_precision

    def weights(self) -> dict[str, Tensor]:
        return self.policy.weights()

    def state_dict(self) -> dict[str, dict[str, Tensor]]:
        return {"model": self.weights(), "optimizer": self.optimizer.state_dict()}

    def load_state_dict(self, state: dict[str, dict[str, Tensor]]) -> None:
        self.policy.load(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])

    def imitate(self, step: int, examples: Sequence[Example]) -> float:
        """One supervised update, on the mean of `-log p` over the completions' tokens."""
        tokens, lr = _token_count(examples), self._warm_schedule(step)
        loss = self._descend(examples, lambda _, logprobs: -logprobs, tokens, lr, 1.0).loss
        if step == self._warm_schedule.steps:
            self.optimizer.reset()  # RL's gradients are of another scale than these moments.
        return loss

    def step(self, step: int, groups: Sequence[Group]) -> Update:
        """One RL step: an update for each mini-batch of the groups that has something to teach."""
        rewards = [
            [math.nan if r.masked or r.reward is None else r.reward for r in group.rollouts]
            for group in groups
        ]
        advantages = self._algorithm.advantages(torch.tensor(rewards, dtype=torch.float64)).tolist()
        items = [_items(*pair) for pair in zip(groups, advantages, strict=True)]
        bounds = [len(items) * i // self._minibatches for i in range(self._minibatches + 1)]
        batches = [[item for group in items[a:b] for item in group] for a, b in pairwise(bounds)]
        # A rollout without advantage has no gradient, but its tokens still count in the mean.
        work = [
            (live, _token_count([item.example for item in batch]))
            for batch in batches
            if (live := [item for item in batch if item.advantage])
        ]
        work[1:] = [(self._with_old_logprobs(live), tokens) for live, tokens in work[1:]]
        lr = self._schedule(step)
        descents = [self._reinforce(live, tokens, lr) for live, tokens in work]
        if work:
            gap = _logprob_gap(work[0][0], descents[0].logprobs)
        else:
            probe = [_item(groups[0], 0, 0.0)]
            gap = _logprob_gap(probe, self.score([probe[0].example]))
        dead = fmean(not any(group) for group in advantages)
        metrics = {"train/lr": lr, "train/logprob_gap": gap, "train/dead_groups": dead}
        return Update(advantages, metrics | _descent_metrics(descents))

    @torch.no_grad()
    def score(self, examples: Sequence[Example]) -> list[Tensor]:
        """The log-probabilities of each example's completion under the live weights."""
        found: dict[int, Tensor] = {}
        for members, logprobs in self._passes(examples, self._temperature):
            found |= _by_example(examples, members, logprobs)
        return [found[i] for i in range(len(examples))]

    def _with_old_logprobs(self, items: list[Item]) -> list[Item]:
        """Fixes the old policy for a mini-batch that will be trained after the weights move."""
        if self._mixed_precision:
            old = self.score([item.example for item in items])
        else:
            old = [item.sampler_logprobs for item in items]
        return [replace(item, old_logprobs=o) for item, o in zip(items, old, strict=True)]

    def _reinforce(self, items: list[Item], tokens: int, lr: float) -> Descent:
        def token_losses(members: list[int], logprobs: Tensor) -> Tensor:
            chosen, device = [items[i] for i in members], logprobs.device
            fixed = [item.old_logprobs for item in chosen if item.old_logprobs is not None]
            old = torch.cat(fixed).to(device) if fixed else logprobs.detach()
            advantages = [torch.full_like(item.sampler_logprobs, item.advantage) for item in chosen]
            losses = self._algorithm.loss(logprobs, old, torch.cat(advantages).to(device))
            if self._mixed_precision:
                sampler = torch.cat([item.sampler_logprobs for item in chosen]).to(device)
                losses = losses * importance_weights(old, sampler)
            return losses

        examples = [item.example for item in items]
        return self._descend(examples, token_losses, tokens, lr, self._temperature)

    def _descend(
        self,
        examples: Sequence[Example],
        token_losses: Callable[[list[int], Tensor], Tensor],
        denominator: int,
        lr: float,
        temperature: float,
    ) -> Descent:
        """One update on `sum(token losses) / denominator`, however the examples fall into packs."""
        total = 0.0
        found: dict[int, Tensor] = {}
        for members, logprobs in self._passes(examples, temperature):
            loss = token_losses(members, logprobs).sum() / denominator
            torch.autograd.backward(loss)
            total += loss.item()
            found |= _by_example(examples, members, logprobs)
        return Descent(total, self.optimizer.step(lr), [found[i] for i in range(len(examples))])

    def _passes(
        self, examples: Sequence[Example], temperature: float
    ) -> Iterator[tuple[list[int], Tensor]]:
        """For each pack, which examples it holds and their tokens' log-probabilities."""
        for pack in self.policy.packs(examples, self._pack_tokens):
            with torch.autocast(self.policy.device.type, torch.bfloat16, self._mixed_precision):
                logprobs = self.policy(pack, temperature)
            yield pack.members, logprobs


def _item(group: Group, index: int, advantage: float) -> Item:
    completion = group.rollouts[index].completion
    example = Example(group.prompt.token_ids, completion.token_ids)
    return Item(example, advantage, torch.tensor(completion.logprobs))


def _items(group: Group, advantages: list[float]) -> list[Item]:
    return [_item(group, i, a) for i, a in enumerate(advantages) if not group.rollouts[i].masked]


def _token_count(examples: Sequence[Example]) -> int:
    return sum(len(example.completion) for example in examples)


def _by_example(
    examples: Sequence[Example], members: list[int], logprobs: Tensor
) -> dict[int, Tensor]:
    lengths = [len(examples[i].completion) for i in members]
    return dict(zip(members, torch.split(logprobs.detach().cpu(), lengths), strict=True))


def _logprob_gap(items: Sequence[Item], logprobs: list[Tensor]) -> float:
    """The mean absolute difference between the sampler's and the learner's log-probabilities."""
    sampler = torch.cat([item.sampler_logprobs for item in items])
    return float((torch.cat(logprobs) - sampler).abs().mean())


def _descent_metrics(descents: Sequence[Descent]) -> Metrics:
    applied = [descent for descent in descents if math.isfinite(descent.grad_norm)]
    return {
        "train/loss": fmean([descent.loss for descent in applied] or [0.0]),
        "train/grad_norm": fmean([descent.grad_norm for descent in applied] or [0.0]),
        "train/skipped_updates": len(descents) - len(applied),
    }
