"""Which groups a step gets when some are generated ahead."""

import json
from collections import Counter
from dataclasses import replace

import pytest
from helpers.tiny import (
    make_group,
)

from ramet.config.algorithm import CurriculumConfig, PromptingConfig
from ramet.curriculum.problem_sampler import ProblemSampler
from ramet.rollout.buffer import RolloutBuffer
from ramet.rollout.quota import Lookahead
from ramet.types import Problem

PROBLEMS = [Problem(str(i), {}, "slow" if i % 2 else "quick") for i in range(8)]


class SlowHalf:
    """A worker for which a slow problem's group takes ten times as long as a quick one's."""

    def __init__(self):
        self.now, self.due = 0, {}

    def submit(self, draws, saved):
        self.due |= {
            d.number: (self.now + (10 if d.problem.category == "slow" else 1), d) for d in draws
        }

    def take(self, quota):
        for _ in range(11):
            if chosen := quota.choose({n for n, (end, _) in self.due.items() if end <= self.now}):
                return [
                    replace(make_group([1], [[2], [3]], [0, n % 5 > 0]), request=self.due.pop(n)[1])
                    for n in chosen
                ]
            self.now += 1
        raise AssertionError("All have ended, and the quota is not met.")

    def replies(self):
        return {number: [] for number in self.due}


def supply(staleness, resample=0, steps=12, prompts=2, is_async=True, is_partial=False):
    return RolloutBuffer(
        ProblemSampler(PROBLEMS, ["default"], CurriculumConfig(), PromptingConfig(), seed=1),
        SlowHalf(),
        prompts,
        resample,
        steps,
        Lookahead.of(prompts, staleness, is_async=is_async, is_partial=is_partial),
    )


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("resample", [0, 2])
@pytest.mark.parametrize("prompts", [1, 3, 8])
@pytest.mark.parametrize("staleness", [0, 1, 3])
def test_partial_rollouts_train_on_every_draw_once_and_in_time(
    staleness, prompts, resample, is_async
):
    buffer = supply(staleness, resample, 12, prompts, is_async, is_partial=True)
    steps = [buffer.next_batch(step) for step in range(1, 13)]
    groups = [group for step in steps for group in step]
    drawn = buffer.sampler.state_dict()["drawn"]
    assert sorted(group.request.number for group in groups) == list(range(drawn))
    assert {sum(not group.rollouts[0].masked for group in step) for step in steps} == {prompts}
    for step, batch in enumerate(steps, 1):
        assert all(g.staleness == step - 1 - g.request.progress[0] <= staleness + 1 for g in batch)


def test_a_partial_step_leaves_the_slow_groups_for_later_and_is_quicker():
    partial = supply(1, prompts=4, is_async=False, is_partial=True)
    waiting = supply(1, prompts=4, is_async=False)
    first = partial.next_batch(1)
    assert ({g.request.problem.category for g in first}, partial.worker.now) == ({"quick"}, 1)
    groups = first + [group for step in range(2, 13) for group in partial.next_batch(step)]
    assert Counter(g.request.problem.category for g in groups) == {"slow": 24, "quick": 24}
    assert {g.staleness for step in range(1, 13) for g in waiting.next_batch(step)} == {0}
    assert partial.worker.now < 0.6 * waiting.worker.now


@pytest.mark.parametrize(("staleness", "prompts"), [(0, 4), (1, 4), (4, 1), (4, 9)])
def test_a_resume_with_other_settings_keeps_the_bound_and_skips_no_draw(staleness, prompts):
    first = supply(4, steps=30, prompts=4, is_async=False, is_partial=True)
    groups = [group for step in (1, 2, 3) for group in first.next_batch(step)]
    second = supply(staleness, steps=30, prompts=prompts, is_async=False, is_partial=True)
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    later = [group for step in range(4, 31) for group in second.next_batch(step)]
    assert max(group.staleness for group in later) <= staleness + 1
    assert sorted(g.request.number for g in groups + later) == list(range(12 + 27 * prompts))


@pytest.mark.parametrize("resample", [0, 2])
def test_slow_problems_are_trained_as_often_and_staleness_is_bounded(resample):
    buffer = supply(3, resample)
    steps = [buffer.next_batch(step) for step in range(1, 13)]
    groups = [group for step in steps for group in step]
    assert [group.request.number for group in groups] == list(range(len(groups)))
    assert Counter(g.request.problem.category for g in groups[:24]) == {"slow": 12, "quick": 12}
    assert [max(g.staleness for g in step) for step in steps][:2] == [0, 1]
    assert max(group.staleness for group in groups) == 3
    assert resample or not buffer.worker.due


def test_a_resume_draws_again_what_was_under_way():
    first, second = supply(2), supply(0)
    first.next_batch(1)
    second.sampler.load_state_dict(json.loads(json.dumps(first.sampler.state_dict())))
    for step in (2, 3, 4, 5):
        assert [replace(g.request, progress=()) for g in second.next_batch(step)] == [
            replace(g.request, progress=()) for g in first.next_batch(step)
        ]
