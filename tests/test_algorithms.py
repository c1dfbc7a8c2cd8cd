import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import naive_advantages

from ramet.algorithms.advantages import grpo_advantages
from ramet.algorithms.losses import clipped_loss, importance_weights
from ramet.grading.totals import weighted_sums


def advantages(*groups):
    return grpo_advantages(torch.tensor(groups, dtype=torch.float64)).tolist()


@given(st.lists(st.integers(-1000, 1000).map(lambda n: n / 100), min_size=2, max_size=16))
def test_grpo_equals_the_formula(rewards):
    assert advantages(rewards) == [pytest.approx(naive_advantages(rewards), abs=1e-5)]


@pytest.mark.parametrize("reward", [0.1, 0.35, 0.9, 1e30])
@pytest.mark.parametrize("samples", [3, 7, 12])
def test_a_constant_group_gives_exactly_zero(reward, samples):
    assert advantages([reward] * samples) == [[0.0] * samples]


def test_a_missing_reward_is_left_out():
    first, second = naive_advantages([1, 0])
    found = advantages([1, math.nan, 0], [math.nan] * 3, [math.nan, 1, math.nan])
    assert found == [pytest.approx([first, 0, second]), [0, 0, 0], [0, 0, 0]]


@given(st.lists(st.floats(), min_size=2, max_size=8))
def test_advantages_are_always_finite(rewards):
    assert all(map(math.isfinite, advantages(rewards)[0]))


def test_one_missing_reward_of_several_causes_no_advantage():
    rewards = [{"a": 1.0, "b": 0.1}, {"a": 1.0, "b": None}, {"a": 1.0, "b": 0.1}, {"a": None}]
    assert weighted_sums(rewards, {"a": 2.0}) == [2.1, 2.1, 2.1, None]
    assert weighted_sums([{"a": 1.0, "b": 4.0}, {"a": 0.0}, {"a": 0.0, "b": 2.0}], {}) == [5, 3, 2]


@pytest.mark.parametrize(
    ("difference", "advantage", "loss", "has_gradient"),
    [
        (0.3, 1, -1.2, False),
        (0.3, -1, math.exp(0.3), True),
        (-0.3, -1, 0.8, False),
        (-0.3, 1, -math.exp(-0.3), True),
        (100, -1, math.exp(20), False),
    ],
)
def test_the_clipped_loss(difference, advantage, loss, has_gradient):
    logprob = torch.tensor(float(difference), requires_grad=True)
    found = clipped_loss(logprob, torch.tensor(0.0), torch.tensor(float(advantage)))
    found.backward()
    assert found.item() == pytest.approx(loss)
    assert logprob.grad.item() == pytest.approx(loss if has_gradient else 0)


def test_importance_weights_are_capped_and_detached():
    weights = importance_weights(torch.tensor([-1.0, 100.0], requires_grad=True), torch.zeros(2))
    assert weights.tolist() == pytest.approx([math.exp(-1), 2])
    assert not weights.requires_grad
