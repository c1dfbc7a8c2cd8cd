"""A step's groups, with those of later steps generated meanwhile if staleness is allowed."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import zip_longest

from ramet.config.presets import Algorithm
from ramet.curriculum.problem_sampler import ProblemSampler
from ramet.rollout.worker import RolloutWorker
from ramet.types import Group, GroupRequest


def has_equal_rewards(group: Group) -> bool:
    return len({r.reward for r in group.rollouts if not r.masked} - {None}) < 2


def is_all_right_or_wrong(group: Group) -> bool:
    return len({r.verdict.correct for r in group.rollouts if not r.masked} - {None}) < 2


def has_equal_returns(group: Group) -> bool:
    """Whether each turn's return is that of the other episodes there, or 0 if there are none."""
    episodes = [*filter(None, (r.turn_rewards() for r in group.rollouts if not r.masked))]
    returns = ([math.fsum(rewards[turn:]) for turn in range(len(rewards))] for rewards in episodes)
    by_turn = ([value for value in turn if value is not None] for turn in zip_longest(*returns))
    is_level = (len({*values}) == 1 if len(values) > 1 else values == [0] for values in by_turn)
    return len(episodes) < 2 or all(is_level)


def dead_group_test(algorithm: Algorithm) -> Callable[[Group], bool]:
    """What tells that a group gets no advantage, and so is worth replacing."""
    if algorithm.advantage_row.reads == "correct":
        return is_all_right_or_wrong
    return has_equal_returns if algorithm.credit == "turn" else has_equal_rewards


@dataclass(slots=True)
class RolloutBuffer:
    """Gives each step its groups, in the order of their requests so that slow ones count too."""

    sampler: ProblemSampler
    worker: RolloutWorker
    prompts: int
    resample: int
    staleness: int
    steps: int
    is_dead: Callable[[Group], bool] = has_equal_rewards
    settle: Callable[[list[Group]], list[Group]] = list
    """Says what the groups' verdicts come to, and adds any hints for a teacher."""
    _submitted: dict[int, int] = field(default_factory=dict)
    """For each draw that is under way, the step with whose weights it is generated."""
    _ready: dict[int, Group] = field(default_factory=dict)

    def next_batch(self, step: int) -> list[Group]:
        """Up to `resample` times, new prompts replace those that are dead.

        A replaced group is kept with its rollouts masked, so that the metrics still describe the
        policy and not the filter.
        """
        groups: list[Group] = []
        wanted = self.prompts
        for rounds_left in reversed(range(self.resample + 1)):
            fresh = self.settle(self._next(step, wanted))
            dead = [rounds_left > 0 and self.is_dead(group) for group in fresh]
            groups += [_masked(g) if gone else g for g, gone in zip(fresh, dead, strict=True)]
            if not (wanted := sum(dead)):
                break
        return groups

    def _next(self, step: int, count: int) -> list[Group]:
        requests = self.sampler.draw(count)
        self._submit(step, requests)
        for steps in range(1, min(self.staleness, self.steps - step) + 1):
            self._submit(step, self.sampler.ahead(steps * self.prompts))
        while any(request.number not in self._ready for request in requests):
            self._ready |= {group.request.number: group for group in self.worker.take()}
        return [
            replace(
                self._ready.pop(request.number),
                staleness=step - self._submitted.pop(request.number),
            )
            for request in requests
        ]

    def _submit(self, step: int, requests: Sequence[GroupRequest]) -> None:
        if new := [request for request in requests if request.number not in self._submitted]:
            self._submitted |= {request.number: step for request in new}
            self.worker.submit(
                [replace(request, progress=(step - 1, self.steps)) for request in new]
            )


def _masked(group: Group) -> Group:
    return replace(group, rollouts=tuple(replace(r, masked=True) for r in group.rollouts))
