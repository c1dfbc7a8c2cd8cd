"""From a group's responses to its rollouts: verdicts, the rule for truncation, weighted rewards."""

import logging
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from statistics import fmean

from ramet.errors import UsageError, suggestion
from ramet.records import Completion, Problem, Rollout, Row, Verdict
from ramet.tasks.registry import TASKS
from ramet.tasks.reward import UserReward
from ramet.tasks.task import Task

log = logging.getLogger(__name__)

LARGEST = 3.4028234663852886e38
"""The largest float32, at which infinite rewards are clamped."""


class Grader:
    def __init__(self, task: Task) -> None:
        config = task.config
        self._grade: Callable[[str, Row], Verdict] = task.grade
        self._weights = {**task.weights, **config.weights}
        if config.reward:
            self._grade = UserReward(config.reward, config.threshold)
            self._weights = config.weights
        self._unchecked = set(config.weights)
        self._told_of_absent = False
        built_in = config.name in TASKS and not config.reward
        if built_in and (mistake := self._unused_weight(task.weights)):
            raise UsageError(mistake)

    def __call__(
        self, problem: Problem, replies: Sequence[tuple[Completion, str]], truncated: str
    ) -> tuple[Rollout, ...]:
        """`truncated` is the rule for a response that was cut off: grade, zero or mask."""
        verdicts = [self._verdict(problem, *reply, truncated) for reply in replies]
        # The names of a user's rewards are known only once they have been returned.
        names = list(dict.fromkeys(name for v in verdicts if _scored(v) for name in v.rewards))
        if names:
            verdicts = [self._with_all(names, verdict) for verdict in verdicts]
            if mistake := self._unused_weight(names):
                log.warning(mistake)
        totals = weighted_sums([verdict.rewards for verdict in verdicts], self._weights)
        return tuple(
            Rollout(completion, text, verdict, total, completion.truncated and truncated == "mask")
            for (completion, text), verdict, total in zip(replies, verdicts, totals, strict=True)
        )

    def _with_all(self, names: list[str], verdict: Verdict) -> Verdict:
        """A reward that is not named at all, as after an early return, is 0 and not missing."""
        if not _scored(verdict):
            return replace(verdict, rewards=dict.fromkeys(names))
        absent = [name for name in names if name not in verdict.rewards]
        if absent and not self._told_of_absent:
            self._told_of_absent = True
            log.warning(
                "The reward %r is given for some responses only, and counts as 0 for the others. "
                "Return None for it where it is missing.",
                absent[0],
            )
        return replace(verdict, rewards=dict.fromkeys(names, 0.0) | dict(verdict.rewards))

    def _unused_weight(self, names: Collection[str]) -> str | None:
        """The first time: a message if task.weights has a name that is not among these."""
        name = min(self._unchecked.difference(names), default=None)
        self._unchecked = set()
        if name is None:
            return None
        return (
            f"task.weights has {name!r}, but the rewards are: {', '.join(sorted(names))}."
            f"{suggestion(name, names)}"
        )

    def _verdict(self, problem: Problem, completion: Completion, text: str, rule: str) -> Verdict:
        row = {
            **problem.row,
            "truncated": completion.truncated,
            "tokens": len(completion.token_ids),
        }
        try:
            verdict = self._grade(text, row)
        except UsageError as error:
            raise UsageError(f"Grading {problem.id}: {error}") from error
        if not isinstance(verdict, Verdict):
            raise UsageError(
                f"The task's `grade` returned {verdict!r:.100}. Return a ramet.Verdict."
            )
        if completion.truncated and rule == "zero":
            return replace(verdict, rewards=dict.fromkeys(verdict.rewards, 0.0), correct=False)
        return replace(verdict, rewards={name: _finite(r) for name, r in verdict.rewards.items()})


def weighted_sums(
    rewards: Sequence[Mapping[str, float | None]], weights: Mapping[str, float]
) -> list[float | None]:
    """Each rollout's weighted sum of rewards, or None if it has none at all.

    A missing reward counts as the group's mean of that reward, so that being missing neither helps
    nor harms a rollout.
    """
    known = [{name: r for name, r in named.items() if r is not None} for named in rewards]
    means = {
        name: _mean([named[name] for named in known if name in named])
        for name in sorted(set[str]().union(*known))
    }
    return [
        math.fsum(weights.get(name, 1.0) * value for name, value in (means | named).items())
        if named
        else None
        for named in known
    ]


def _scored(verdict: Verdict) -> bool:
    return any(reward is not None for reward in verdict.rewards.values())


def _mean(values: list[float]) -> float:
    """Exact for equal values, so that filling a gap cannot wake a dead group."""
    return values[0] if min(values) == max(values) else fmean(values)


def _finite(reward: float | None) -> float | None:
    if reward is None or math.isnan(reward):
        return None
    return max(-LARGEST, min(LARGEST, float(reward)))
