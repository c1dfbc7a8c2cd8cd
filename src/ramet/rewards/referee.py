"""What grading comes to: which responses are correct, and what a failure counts as."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from ramet.config.task import TaskConfig
from ramet.errors import UsageError, suggestion
from ramet.rewards.functions import Abstention
from ramet.rewards.totals import worst_rewards
from ramet.tasks.registry import STOCK
from ramet.types import Group, Rollout, Verdict, reward_names

log = logging.getLogger(__name__)

CORRECT_NAMES = (
    "accuracy",
    "accuracy_reward",
    "acc",
    "correctness",
    "correctness_reward",
    "correctness_reward_func",
    "exact_match",
    "is_correct",
)
"""A reward with exactly one of these names says what is correct. The first in this order wins."""
HOW_TO_DECLARE = "Return `correct` beside the rewards, or name one of them in task.correct"


@dataclass(slots=True)
class Evidence:
    """What a run's verdicts have shown of its grader so far."""

    names: list[str] = field(default_factory=list)
    returns_correct: bool = False
    is_binary: bool = True
    """Whether every reward has been 0 or 1."""
    full_marks: dict[str, float | None] = field(default_factory=dict)
    """Each reward's one value of 1 or more. It is None for a scale, such as 1 to 5."""
    any_correct: bool = False
    former_deciding: str | None = None
    """The reward that said what is correct, in a run that an earlier release began."""

    def add(self, verdicts: Sequence[Verdict]) -> None:
        names = reward_names(verdict.rewards for verdict in verdicts)
        self.names = list(dict.fromkeys([*self.names, *names]))
        for verdict in verdicts:
            self.returns_correct |= verdict.correct is not None
            for name, value in verdict.rewards.items():
                self.is_binary &= value in (0, 1, None)
                if value and value >= 1 and self.full_marks.setdefault(name, value) != value:
                    self.full_marks[name] = None


@dataclass(slots=True)
class Referee:
    """Settles graded groups. All that learns from them or measures them comes after it."""

    config: TaskConfig
    evidence: Evidence = field(default_factory=Evidence)
    needed_by: str | None = None
    """The method that cannot do without correctness, if there is one."""
    gate: str | None = None
    """algorithm.hard_reward, if GDPO's gate is on."""
    is_retracted: bool = False
    """Set when what was called correct earlier in the run turns out to have been something else."""
    latest: Sequence[Group] = ()
    """The groups that it was last given, as the grader left them."""
    how_to_go_on: str = "resume with --accept-changes (in Python, accept_changes=True)"
    """What the user does once a grader that has failed too often is fixed."""
    _recent: Sequence[Group] = ()
    _names_checked: bool = field(init=False)

    def __post_init__(self) -> None:
        self._names_checked = bool(self.evidence.names)

    def deciding_reward(self) -> str | None:
        """The one that says what is correct, where the grader does not."""
        names = self.evidence.names
        if self.config.correct != "auto":
            return self.config.correct
        if self.evidence.former_deciding:
            return self.evidence.former_deciding
        is_lone = len(names) == 1 and self.config.weights.get(names[0], 1) > 0  # And is no cost.
        is_binary = self.evidence.is_binary and not self.config.is_judged()  # A score is a degree.
        if is_lone and (is_binary or self.config.threshold != "auto"):
            return names[0]
        marks, has_threshold = self.evidence.full_marks, self.config.threshold != "auto"
        named = (name for name in CORRECT_NAMES if name in names)
        return next((name for name in named if has_threshold or marks.get(name, 1)), None)

    def rule(self) -> str | None:
        """In words, when a response is correct. None if nothing declares that."""
        if self.config.correct == "auto" and self.evidence.returns_correct:
            return "its grader says so"
        if (name := self.deciding_reward()) is None:
            return None
        bar = self._threshold()
        return f"{name} is at least 1" if bar is None else f"{name} is above {bar:g}"

    def preview(self, rollouts: Sequence[Rollout], *, has_all_names: bool) -> None:
        """Refuses, before training, what the verdicts on made-up responses show to be a mistake."""
        self._observe(rollouts)
        if self.evidence.names:
            self._check_names(only_misspelt=not has_all_names)
            self._check_needs()

    def settle(
        self, groups: Sequence[Group], *, training: bool = False, made_up: bool = False
    ) -> list[Group]:
        """Grading ends in one of three ways, and this says what each means.

        A score counts everywhere. A response to which no reward applies has no advantage, and is in
        no metric. One on which grading has failed or run out of time is in no metric either, and in
        training it is wrong and has the lowest of each reward, so that breaking it never pays.
        """
        problem, groups = groups[0].request.problem, list(groups)
        if not problem.graded:
            return groups
        if not problem.kind.startswith(STOCK):  # That has a built-in grader, whatever the run's is.
            self.latest = groups
            self._observe([rollout for group in groups for rollout in group.rollouts])
            if self.evidence.names and not (self._names_checked or made_up):
                self._check_names(only_misspelt=False)
                self._names_checked = True
            self._check_needs()
            groups = [self._with_correctness(group) for group in groups]
        if not training:
            return groups
        whole_step = [rollout for group in groups for rollout in group.rollouts]
        return [self._with_failures_last(group, whole_step) for group in groups]

    def check_failures(self, groups: Sequence[Group], *, training: bool = False) -> None:
        """Stops a run in which too many responses could not be graded.

        A few problems to which no reward applies can fill a small step. So in training a group
        without any reward counts only once there are enough groups to tell, or none has a reward.
        """
        groups = [group for group in groups if group.request.problem.graded]
        limit = self.config.max_failures
        _check_share(groups, Rollout.has_failed, limit, self.how_to_go_on)
        if training:
            recent = self._recent = [*self._recent, *groups][-max(64, len(groups)) :]
            can_tell = len(recent) >= (32 if any(map(_has_reward, recent)) else 8)
            groups = recent if can_tell else [*filter(_has_reward, groups)]
        _check_share(groups, lambda r: not r.is_graded(), limit or 0.75, self.how_to_go_on)

    def _observe(self, rollouts: Sequence[Rollout]) -> None:
        evidence, earlier_rule = self.evidence, self.rule()
        had_names = bool(evidence.names)
        earlier_reward = self.deciding_reward()
        evidence.add([rollout.verdict for rollout in rollouts if rollout.is_graded()])
        rule = self.rule()
        if earlier_rule not in (None, rule) and earlier_reward != self.deciding_reward():
            self.is_retracted |= rule is None or evidence.any_correct
        if rule is None and evidence.names and (earlier_rule or not had_names):
            log.info(
                "Nothing says which responses are correct, so the mean reward stands in place of "
                f"pass@k. {HOW_TO_DECLARE}, to have it."
            )

    def _check_names(self, *, only_misspelt: bool) -> None:
        """A reward that has not come up yet may be one that only certain responses get."""
        names = self.evidence.names
        named = [("task.weights", name) for name in self.config.weights]
        choices = {"task.correct": self.config.correct, "algorithm.hard_reward": self.gate}
        named += [(key, name) for key, name in choices.items() if name and name != "auto"]
        for setting, name in named:
            if name not in names and (suggestion(name, names) or not only_misspelt):
                advice = " If only some responses get it, return it as 0 or None for the others."
                raise UsageError(
                    f"{setting} has {name!r}, but the rewards are: {', '.join(names)}."
                    f"{suggestion(name, names) or advice}"
                )

    def _check_needs(self) -> None:
        names, method = self.evidence.names, self.needed_by
        if method is None and self.gate == "auto" and len(names) > 1:
            method = "GDPO's gate, without an algorithm.hard_reward,"
        if method and names and self.rule() is None:
            why = "it is not only ever 0 or 1" if len(names) == 1 else "none of them says so"
            raise UsageError(
                f"{method} needs to know which responses are correct. The rewards are: "
                f"{', '.join(names)}, and {why}. {HOW_TO_DECLARE}, with its task.threshold."
            )

    def _threshold(self) -> float | None:
        """None asks for full marks, since partial credit is correct only if the user says so."""
        if self.config.threshold != "auto":
            return self.config.threshold
        return None if self.config.correct == "auto" else 0.5

    def _with_correctness(self, group: Group) -> Group:
        rollouts, rule = [], self.rule()
        for rollout in group.rollouts:
            correct = self._is_correct(rollout.verdict) if rule else None
            verdict = replace(rollout.verdict, correct=correct if rollout.is_graded() else None)
            self.evidence.any_correct |= bool(verdict.correct)
            rollouts.append(replace(rollout, verdict=verdict))
        names = self.evidence.names
        deciding = names[0] if len(names) == 1 else self.deciding_reward()
        return replace(group, rollouts=tuple(rollouts), deciding_reward=deciding)

    def _is_correct(self, verdict: Verdict) -> bool | None:
        name, bar = self.deciding_reward(), self._threshold()
        value = verdict.rewards.get(name, -math.inf) if name else -math.inf
        if value is None or (verdict.rewards and {*verdict.rewards.values()} == {None}):
            return None
        if self.config.correct == "auto" and isinstance(verdict, Abstention):
            return None
        if self.config.correct == "auto" and verdict.correct is not None:
            return bool(verdict.correct)
        return value >= 1 if bar is None else value > bar

    def _with_failures_last(self, group: Group, whole_step: Sequence[Rollout]) -> Group:
        """By the whole step's worst, since PPO compares a response with more than its group."""
        if not any(rollout.has_failed() for rollout in group.rollouts):
            return group
        rewards = worst_rewards([r.verdict.rewards for r in whole_step], group.weights)
        total = math.fsum(group.weights.get(name, 1.0) * value for name, value in rewards.items())
        correct = False if self.rule() else None
        rollouts = (
            replace(r, verdict=replace(r.verdict, rewards=rewards, correct=correct), reward=total)
            if r.has_failed() and rewards
            else r
            for r in group.rollouts
        )
        return replace(group, rollouts=tuple(rollouts))


def why_ungraded(rollout: Rollout) -> str:
    if rollout.timed_out:
        return "It ran out of time. Make it quicker, or raise task.timeout."
    return rollout.failure or "The reward was None or NaN."


def _has_reward(group: Group) -> bool:
    return any(rollout.reward is not None for rollout in group.rollouts)


def _check_share(
    groups: Sequence[Group], counts: Callable[[Rollout], bool], limit: float, how_to_go_on: str
) -> None:
    rollouts = [rollout for group in groups for rollout in group.rollouts]
    if len(ungraded := [*filter(counts, rollouts)]) <= limit * len(rollouts):
        return
    reason = why_ungraded(ungraded[0])
    raise UsageError(
        f"Grading failed on {len(ungraded)} of {len(rollouts)} responses, which is more than "
        f"task.max_failures allows ({limit:g}). {reason} Fix that and {how_to_go_on}, "
        "or raise task.max_failures."
    )
