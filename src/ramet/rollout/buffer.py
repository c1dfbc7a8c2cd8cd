"""A step's groups, with those of later steps generated meanwhile if staleness is allowed."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from statistics import fmean
from typing import Any

from ramet.config.presets import Algorithm
from ramet.curriculum.problem_sampler import ProblemSampler
from ramet.rollout.quota import NO_LOOKAHEAD, Lookahead, Quota
from ramet.rollout.replies import CarriedGroup, GroupReplies
from ramet.rollout.worker import RolloutWorker
from ramet.types import Group, GroupRequest, Metrics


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
    """Gives each step its groups. No group is dropped, so slow problems count as much as any."""

    sampler: ProblemSampler
    worker: RolloutWorker
    prompts: int
    resample: int
    steps: int
    lookahead: Lookahead = NO_LOOKAHEAD
    is_dead: Callable[[Group], bool] = has_equal_rewards
    settle: Callable[[list[Group]], list[Group]] = list
    """Says what the groups' verdicts come to, and adds any hints for a teacher."""
    _first_steps: dict[int, int] = field(default_factory=dict)
    """For each draw that is under way, the step with whose weights it began."""
    _carried: dict[int, CarriedGroup] = field(default_factory=dict)
    """Those draws as the last step has left them, or as a checkpoint has them."""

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

    def metrics(self, groups: Sequence[Group]) -> Metrics:
        """Of a step's groups, and of what it has left for later."""
        if not self.lookahead.is_partial:
            return {}
        metrics = {"train/mean_staleness": fmean(group.staleness for group in groups)}
        if self._carried:
            metrics["tokens/carried"] = sum(group.num_tokens() for group in self._carried.values())
        return metrics

    def state_dict(self) -> dict[str, Any]:
        carried = {str(number): group.to_json() for number, group in self._carried.items()}
        return {"sampler": self.sampler.state_dict(), "carried": carried}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.sampler.load_state_dict(state["sampler"])
        carried = state.get("carried", {}).items()
        self._carried = {int(number): CarriedGroup.from_json(group) for number, group in carried}

    def _next(self, step: int, count: int) -> list[Group]:
        ahead = min(self.lookahead.groups, (self.steps - step) * self.prompts)
        requests = self.sampler.ahead(count + ahead)
        self._submit(step, requests, count)
        quota = Quota.all_of(requests[:count])
        if self.lookahead.is_partial:
            first_steps = ((r.number, self._first_steps[r.number]) for r in requests)
            quota = Quota(count, {n: self._later_places(first, step) for n, first in first_steps})
        groups = self.worker.take(quota)
        self.sampler.remove({group.request.number for group in groups})
        self._carried = {
            number: CarriedGroup(self._first_steps[number], replies)
            for number, replies in self.worker.replies().items()
        }
        return [
            replace(g, staleness=step - self._first_steps.pop(g.request.number)) for g in groups
        ]

    def _submit(self, step: int, requests: Sequence[GroupRequest], count: int) -> None:
        """Those that the worker does not have yet. The step is to take `count` of them all."""
        new, saved = [], GroupReplies()
        for place, request in enumerate(requests):
            if request.number in self._first_steps:
                continue
            first_step, carried = step, self._carried.get(request.number)
            # A resume with other settings starts a group afresh if it would be too stale.
            if carried and self._is_in_time(carried.first_step, step, place - count):
                first_step, saved[request.number] = carried.first_step, carried.replies
            self._first_steps[request.number] = first_step
            new.append(replace(request, progress=(first_step - 1, self.steps)))
        if new:
            self.worker.submit(new, saved)

    def _later_places(self, first_step: int, step: int) -> int:
        return (first_step + self.lookahead.staleness - step) * self.prompts

    def _is_in_time(self, first_step: int, step: int, later_place: int) -> bool:
        return max(later_place, -1) < self._later_places(first_step, step)


def _masked(group: Group) -> Group:
    return replace(group, rollouts=tuple(replace(r, masked=True) for r in group.rollouts))
