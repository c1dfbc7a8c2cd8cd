"""Choosing problems by their pass rate."""

import json
import random
from collections import Counter

import pytest

from ramet.config.algorithm import CurriculumConfig
from ramet.curriculum.base import Outcome
from ramet.curriculum.difficulty import DifficultySampler
from ramet.errors import UsageError
from ramet.types import Problem


def make(rows, weights=(), **settings):
    problems = [Problem(f"p{i}", row, task=row.get("task", "")) for i, row in enumerate(rows)]
    config = CurriculumConfig(objective="difficulty", **settings)
    return DifficultySampler(problems, config, 1, dict(weights))


def play(sampler, rates, steps, rng):
    drawn = []
    for _ in range(steps):
        drawn += (chosen := sampler.draw(8))
        assert len(set(chosen)) == 8
        verdicts = [[rng.random() < rates[i] for _ in range(8)] for i in chosen]
        sampler.observe([Outcome(i, 0, correct=c) for i, c in zip(chosen, verdicts, strict=True)])
    return drawn


def test_the_counts_follow_the_published_update():
    sampler, a, b = make([{}]), 1.0, 1.0
    for successes in (3, 0, 8, 5):
        sampler.observe([Outcome(0, 0, correct=[i < successes for i in range(8)] + [None])])
        a, b = 0.5 * a + 0.5 + successes, 0.5 * b + 0.5 + 8 - successes
        assert sampler.counts(0) == pytest.approx((a - 1, b - 1))


def test_it_finds_the_middling_problems_and_follows_them_as_they_change():
    sampler, rng = make([{}] * 100), random.Random(0)
    rates = [0.5] * 20 + [0.0] * 40 + [1.0] * 40
    assert sum(i < 20 for i in play(sampler, rates, 40, rng)[-80:]) > 64
    rates = [1.0] * 20 + [0.5] * 20 + [0.0] * 20 + [1.0] * 40
    assert sum(20 <= i < 40 for i in play(sampler, rates, 60, rng)[-80:]) > 64


def test_its_state_survives_json():
    sampler, other, rates = make([{}] * 50), make([{}] * 50), [i / 50 for i in range(50)]
    play(sampler, rates, 5, random.Random(0))
    other.load_state_dict(json.loads(json.dumps(sampler.state_dict())))
    assert play(other, rates, 5, random.Random(1)) == play(sampler, rates, 5, random.Random(1))


def test_a_hopeless_task_keeps_its_weight_and_a_small_one_repeats():
    sampler = make([{"task": "a"}] * 2 + [{"task": "b"}] * 50, {"a": 3, "b": 1})
    sampler.observe([Outcome(i, 0, correct=[False] * 8) for i in (0, 1)])
    assert Counter(min(i, 2) for i in sampler.draw(16)) == {0: 6, 1: 6, 2: 4}


def test_it_starts_from_sampled_rates_and_from_no_other_column_unless_told():
    rows = [{"pass_rate": rate} for rate in [0.5] * 20 + [0, 1] * 40]
    sampled = [row | {"responses": [""] * 16, "rewards": [0] * 16} for row in rows]
    assert make(sampled).counts(0) == (8, 8)
    assert sum(i < 20 for i in make(sampled).draw(8)) == 8
    assert make(rows).counts(0) == make(sampled, pass_rate="none").counts(0) == (0, 0)
    assert make(rows, pass_rate="pass_rate").counts(21) == (8, 0)
    for cell, counts in {"0,25": (2, 6), " 25 %": (2, 6), "12,5%": (1, 7), " ": (0, 0)}.items():
        assert make([{"solved": cell}, {"solved": 1}], pass_rate="solved").counts(0) == counts
    with pytest.raises(UsageError, match="p0 is 50"):
        make([{"solved": 50}], pass_rate="solved")
    with pytest.raises(UsageError, match="solved"):
        make(rows, pass_rate="solved")
