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
from ramet.types import Problem

PROBLEMS = [Problem(str(i), {}, "slow" if i % 2 else "quick") for i in range(8)]


class SlowHalf:
    """Gives back one group at a time. A slow problem's takes ten times as long."""

    def __init__(self):
        self.now, self.due = 0, {}

    def submit(self, draws):
        self.due |= {
            d.number: (self.now + (10 if d.problem.category == "slow" else 1), d) for d in draws
        }

    def take(self):
        self.now, draw = self.due.pop(min(self.due, key=lambda number: self.due[number][0]))
        return [replace(make_group([1], [[2], [3]], [0, draw.number % 5 > 0]), request=draw)]


def supply(staleness, resample=0, steps=12):
    return RolloutBuffer(
        ProblemSampler(PROBLEMS, ["default"], CurriculumConfig(), PromptingConfig(), seed=1),
        SlowHalf(),
        2,
        resample,
        staleness,
        steps,
    )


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
