"""A step's rollouts as padded rows on the CPU, which the learner's parts fill in and read."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from statistics import fmean

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ramet.models.device import upload
from ramet.types import Example, Group, Metrics, Rollout

MAX_TARGET = 1e9
"""Advantages and returns are kept within this, so that an infinite reward has a finite gradient."""


class Batch:
    """A step's rollouts, one a row in the order of the groups: [rows] or [rows, tokens]."""

    def __init__(
        self, step: int, groups: Sequence[Group], score: Callable[[list[Example]], Tensor] | None
    ) -> None:
        """`score` gives the learner's log-probabilities, where the sampler's are not the same."""
        self.step, self.groups = step, groups
        self.rollouts = [rollout for group in groups for rollout in group.rollouts]
        self.examples = [_example(rollout) for rollout in self.rollouts]
        self.lengths = torch.tensor([len(example.completion) for example in self.examples])
        self.mask = torch.arange(int(self.lengths.max())) < self.lengths[:, None]
        self.counted = torch.tensor([not rollout.masked for rollout in self.rollouts])
        self.rewards = self.numbers([rollout.reward for rollout in self.rollouts])
        self.penalties = torch.zeros_like(self.mask, dtype=torch.float64)
        """What is taken off the reward at each token."""
        self.advantages = torch.zeros_like(self.mask, dtype=torch.float32)
        self.informative = torch.zeros_like(self.counted)
        """Whether a rollout teaches anything, by its advantage or through a teacher."""
        self.sampled = any(rollout.completion.logprobs for rollout in self.rollouts)
        """False for reference solutions, which have no sampler's log-probabilities."""
        self.sampler_logprobs = torch.zeros_like(self.advantages)
        if self.sampled:
            rows = [torch.tensor(r.completion.logprobs or [0.0]) for r in self.rollouts]
            self.sampler_logprobs = pad_sequence(rows, batch_first=True)
        self.reference_logprobs = torch.zeros_like(self.advantages)
        self.old_logprobs = self.sampler_logprobs.clone()
        """Under the weights at the start of the step: the sampler's, until the learner has any."""
        self.metrics: Metrics = {}
        self.teacher_gaps: list[list[float]] | None = None
        self.is_updated = False
        """Whether the weights have had an update on it, and so are no longer the old ones."""
        self.off_policy = score is not None
        self._score, self._scored = score, torch.zeros_like(self.counted)

    @cached_property
    def turns(self) -> Tensor:
        """Which turn each token is in."""
        lengths = (torch.tensor(rollout.turn_lengths() or [1]) for rollout in self.rollouts)
        return pad_sequence([torch.repeat_interleave(row) for row in lengths], batch_first=True)

    def numbers(self, values: Sequence[float | None]) -> Tensor:
        """One a rollout, with NaN for a missing one and for a rollout that does not count."""
        numbers = torch.tensor([math.nan if v is None else v for v in values], dtype=torch.float64)
        return numbers.masked_fill(~self.counted, math.nan)

    def dead_groups(self) -> Metrics:
        """The share of the groups that teach nothing: of all, and of each task or data source."""
        is_dead = (~self.by_group(self.informative).any(1)).double()
        origins = [group.request.problem.origin for group in self.groups]
        metrics = {"dead_groups": float(is_dead.mean())}
        for name in filter(None, dict.fromkeys(origins)):
            metrics[f"{name}/dead_groups"] = float(is_dead[[o == name for o in origins]].mean())
        return metrics

    def by_group(self, values: Tensor) -> Tensor:
        return values.view(len(self.groups), -1)

    def group_rewards(self) -> Tensor:
        """[groups, samples]: each rollout's reward, less its penalties."""
        return self.by_group(self.rewards - self.penalties.sum(1))

    def token_rewards(self, *, by_turn: bool) -> Tensor:
        """Each turn's reward at its last token, or their sum at the very last, less the penalties.

        A row is NaN if its reward is missing.
        """
        rewards, is_missing = -self.penalties, self.rewards.isnan()
        for row in indices(~is_missing):
            earned = self.rollouts[row].turn_rewards() or []
            ends = [end - 1 for end in accumulate(self.rollouts[row].turn_lengths())]
            if not by_turn:
                earned, ends = [float(self.rewards[row])], ends[-1:]
            rewards[row, ends] += rewards.new_tensor(earned)
        return rewards.masked_fill(is_missing[:, None], math.nan)

    def turn_rewards(self) -> Tensor:
        """[groups, samples, turns], less the penalties. NaN is a missing reward, or no turn."""
        rewards = self.token_rewards(by_turn=True)
        last = self.turns.amax(1, keepdim=True)
        turns = torch.arange(int(last.max()) + 1)
        sums = rewards.new_zeros(len(rewards), len(turns)).scatter_add(1, self.turns, rewards)
        return sums.masked_fill(turns > last, math.nan).view(len(self.groups), -1, len(turns))

    def correct(self) -> Tensor:
        """[groups, samples]: 1 or 0, and NaN where nothing says which."""
        return self.by_group(self.numbers([rollout.verdict.correct for rollout in self.rollouts]))

    def named_reward(self, name: str) -> Tensor:
        """[groups, samples]. It is 0 where a verdict has other rewards and does not name it."""
        values = [
            None if rollout.reward is None else rollout.verdict.rewards.get(name, 0.0)
            for rollout in self.rollouts
        ]
        return self.by_group(self.numbers(values))

    def token_mean(self, values: Tensor) -> Tensor:
        return (values.double() * self.mask).sum(1) / self.lengths

    def turn_means(self, values: Tensor) -> list[list[list[float]]]:
        """By group, rollout and turn."""
        rows = iter(values.tolist())

        def means(rollout: Rollout) -> list[float]:
            row, bounds = next(rows), accumulate(rollout.turn_lengths(), initial=0)
            return [fmean(row[start:end] or [0.0]) for start, end in pairwise(bounds)]

        return [[means(rollout) for rollout in group.rollouts] for group in self.groups]

    def chosen(self, rows: Sequence[int]) -> list[Example]:
        return [self.examples[row] for row in rows]

    def set_advantages(self, advantages: Tensor) -> None:
        self.advantages = torch.where(self.mask, advantages.float(), 0.0)
        self.advantages.clamp_(-MAX_TARGET, MAX_TARGET)

    def fix_old_logprobs(self, wanted: Tensor) -> None:
        """Makes `old_logprobs` the learner's in these rows. Call it before the weights move."""
        if self._score is not None and (rows := indices(wanted & ~self._scored)):
            put(self.old_logprobs, rows, self._score(self.chosen(rows)))
            self._scored |= wanted

    def minibatches(self, count: int) -> list[Tensor]:
        """Which rows each has. Whole groups are shared out, but for those with no row to train."""
        places = indices(self.by_group(self.counted).any(1))
        bounds = [len(places) * i // count for i in range(count + 1)]
        group = torch.arange(len(self.rollouts)) // len(self.groups[0].rollouts)
        shares = [places[start:end] for start, end in pairwise(bounds) if start < end]
        return [torch.isin(group, torch.tensor(share)) & self.counted for share in shares]


@dataclass(frozen=True, slots=True)
class MicroBatch:
    """The rows of a batch that are in one pack, on the model's device."""

    rows: list[int]
    mask: Tensor

    def take(self, values: Tensor) -> Tensor:
        """From the batch's [rows, tokens] or [rows] to this window's shape, or [rows, 1]."""
        narrow = values[:, None] if values.dim() == 1 else values[:, : self.mask.shape[1]]
        return upload(narrow[self.rows], self.mask.device)


def _example(rollout: Rollout) -> Example:
    """An episode that failed before its first token is masked, and a stand-in fills its row."""
    return rollout.trajectory.example() if rollout.completion.token_ids else Example((0,), (0,))


def indices(wanted: Tensor) -> list[int]:
    positions: list[int] = wanted.nonzero().flatten().tolist()
    return positions


def put(whole: Tensor, rows: Sequence[int], values: Tensor) -> None:
    """Writes padded rows into a tensor whose rows may be longer."""
    whole[list(rows), : values.shape[1]] = values
