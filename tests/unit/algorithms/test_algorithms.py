"""The public functions on tensors, against worked values and naive computations."""

import math
from itertools import combinations

import numpy as np
import pytest
import torch
from helpers import naive
from hypothesis import given
from hypothesis import strategies as st

import ramet
from ramet.algorithms.advantages import overlong_penalty
from ramet.algorithms.losses import importance_weights
from ramet.rewards.totals import weighted_sums

NAN = math.nan
BY_GROUP = {
    "grpo": ramet.grpo_advantages,
    "centred": ramet.dr_grpo_advantages,
    "rloo": ramet.rloo_advantages,
    "gdpo": lambda rewards: ramet.gdpo_advantages(rewards[..., None]),
}
POLICY_LOSSES = [
    ramet.clipped_loss,
    ramet.gspo_loss,
    ramet.cispo_loss,
    ramet.dppo_loss,
    ramet.reinforce_loss,
]
REWARD = st.integers(-1000, 1000).map(lambda n: n / 100)


def double(values):
    return torch.tensor(values, dtype=torch.float64)


def advantages(kind, *groups):
    return BY_GROUP[kind](double(groups)).tolist()


def named(hard, easy, dtype=torch.float32):
    return torch.stack([torch.tensor(hard, dtype=dtype), torch.tensor(easy, dtype=dtype)], -1)


@pytest.mark.parametrize("kind", ["grpo", "centred", "rloo"])
@given(st.lists(REWARD, min_size=2, max_size=16))
def test_group_advantages_equal_their_formulas(kind, rewards):
    wanted = naive.group_advantages(kind, rewards)
    assert advantages(kind, rewards) == [pytest.approx(wanted, abs=1e-5)]


@pytest.mark.parametrize("kind", BY_GROUP)
@pytest.mark.parametrize("reward", [0, 0.1, 0.35, 0.9, 1e30])
def test_a_constant_group_gives_exactly_zero_beside_one_that_is_not(kind, reward):
    for samples in (3, 7, 12):
        live = [0.1 * i * i for i in range(samples)]
        assert advantages(kind, [reward] * samples, live)[0] == [0.0] * samples


@pytest.mark.parametrize("kind", BY_GROUP)
def test_a_missing_reward_is_left_out(kind):
    first, second = advantages(kind, [1, 0])[0]
    assert first > 0 > second
    assert advantages(kind, [1, NAN, 0], [NAN] * 3) == [[first, 0, second], [0, 0, 0]]
    assert advantages(kind, [NAN, 1, NAN]) == [[0, 0, 0]]


@given(st.lists(st.floats(), min_size=2, max_size=8), st.sampled_from(["fixed", "percentile"]))
def test_advantages_are_always_finite(rewards, gate):
    values, mask = double([rewards]), torch.ones(1, len(rewards))
    gated = ramet.gate_rewards(torch.stack([values, values.flip(1)], -1), gate)
    results = [function(values) for function in BY_GROUP.values()]
    results += [*ramet.gae_advantages(values, mask, mask), ramet.whiten(values, mask)]
    assert torch.cat([*results, ramet.gdpo_advantages(gated, [2, 1e30])]).isfinite().all()


def test_one_missing_reward_of_several_causes_no_advantage():
    rewards = [{"a": 1.0, "b": 0.1}, {"a": 1.0, "b": None}, {"a": 1.0, "b": 0.1}, {"a": None}]
    assert weighted_sums(rewards, {"a": 2.0}) == [2.1, 2.1, 2.1, None]
    assert weighted_sums([{"a": 1.0, "b": 4.0}, {"a": 0.0}, {"a": 0.0, "b": 2.0}], {}) == [5, 3, 2]
    for hard, easy in [([1, 1, 1], [0.1, NAN, 0.1]), ([1, NAN, 1], [0.1, 5, 0.1])]:
        assert not ramet.gdpo_advantages(ramet.gate_rewards(named([hard], [easy]))).any()


def test_the_gates_worked_values():
    rewards = named([[0.1, 0.9], [0.5, 0.8]], [[1, 2], [3, 4]])
    gated = ramet.gate_rewards(rewards, "fixed", threshold=0.8)
    assert gated[..., 1].tolist() == [[0, 2], [0, 4]]
    assert torch.equal(gated[..., 0], rewards[..., 0])
    assert ramet.gate_rewards(named([[0.7]], [[1]]), threshold=0.7)[0, 0, 1] == 1

    def kept(hard, quantile):
        rewards = named([hard], [[1] * len(hard)])
        return ramet.gate_rewards(rewards, "percentile", quantile=quantile)[0, :, 1].tolist()

    assert kept([0, 2, 4, 6], 0.25) == [0, 1, 1, 1]  # The quantile is 1.5.
    assert kept([0, 2, 4, 6], 0.34) == [0, 0, 1, 1]
    assert kept([0, 0, 0, 1], 0.5) == [1, 1, 1, 1]


def test_failing_the_gate_never_pays():
    gated = ramet.gate_rewards(named([[1, 1, 0]], [[-3, -1, -0.5]]))
    assert gated[0, :, 1].tolist() == [-3, -1, -3]


def test_a_wrong_short_answer_is_advantaged_only_without_the_gate():
    accuracy, shortness = [[1, 1, 0, 0]], [[0.2, 0.3, 0.9, 0.1]]
    rewards = named(accuracy, shortness)
    assert ramet.gdpo_advantages(rewards)[0, 2] > 0.4
    assert ramet.gdpo_advantages(ramet.gate_rewards(rewards))[0, 2] < -0.9


@given(
    st.lists(st.lists(st.tuples(REWARD, REWARD, REWARD), min_size=4, max_size=4), min_size=1),
    st.sampled_from([None, "fixed", "percentile"]),
)
def test_gdpo_equals_the_formula(groups, gate):
    bars = {None: None, "fixed": lambda hard: 0.5, "percentile": lambda h: np.quantile(h, 0.25)}
    rewards = double(groups)
    if gate:
        rewards = ramet.gate_rewards(rewards, gate, quantile=0.25)
    wanted = naive.gdpo(groups, [2, 1, 0.5], bars[gate])
    advantages = ramet.gdpo_advantages(rewards, [2, 1, 0.5]).tolist()
    assert advantages == [pytest.approx(group, abs=1e-5) for group in wanted]


@pytest.mark.parametrize("places", [[0, 1, 2], [2, 3, 4], [0, 2, 4]])
def test_gae_equals_a_worked_example_whatever_the_padding(places):
    """The deltas are 0.9 * 0.2 - 0.5, -0.1 + 0.9 * 0.4 - 0.2 and 1 - 0.4; gamma lambda is 0.45."""
    rewards, values = torch.full((2, 1, 5), NAN)
    rewards[0, places], values[0, places] = torch.tensor([[0, -0.1, 1], [0.5, 0.2, 0.4]])
    mask = ~values.isnan()
    advantages, returns = ramet.gae_advantages(rewards, values, mask, gamma=0.9, gae_lambda=0.5)
    assert advantages[0, places].tolist() == pytest.approx([-0.1715, 0.33, 0.6])
    assert returns[0, places].tolist() == pytest.approx([0.3285, 0.53, 1.0])
    assert not advantages[~mask].any()
    assert not returns[~mask].any()


def test_shapes_that_would_broadcast_wrongly_are_refused():
    square = torch.ones(3, 3)
    with pytest.raises(ValueError, match="names"):
        ramet.gate_rewards(square)
    with pytest.raises(ValueError, match="one shape"):
        ramet.gae_advantages(square[0], square, square)


def test_whitening():
    values, mask = torch.tensor([[1, 3, NAN], [5, 99, 99]]), torch.tensor([[1, 1, 0], [1, 0, 0]])
    wanted = torch.tensor([[-1, 0, 0], [1, 0, 0]]) * 1.5**0.5
    torch.testing.assert_close(ramet.whiten(values, mask), wanted)
    assert not ramet.whiten(torch.full((2, 3), 0.1), mask).any()


def test_the_overlong_penalty():
    assert overlong_penalty(torch.tensor([1, 80, 85, 100]), 100, 0.2).tolist() == [0, 0, 0.25, 1]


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
    losses = ramet.clipped_loss(logprob, torch.tensor(0.0), torch.tensor(float(advantage)))
    losses.backward()
    assert losses.item() == pytest.approx(loss)
    assert logprob.grad.item() == pytest.approx(loss if has_gradient else 0)


@pytest.mark.parametrize(
    "loss",
    [
        *POLICY_LOSSES,
        ramet.value_loss,
        *(
            lambda a, b, _, mask, e=e: ramet.kl_estimate(a, b, mask, estimator=e)
            for e in ("k1", "abs", "k2", "k3")
        ),
        *(
            lambda a, b, _, mask, x=x: ramet.top_k_divergence(
                a[..., None], b[..., None], mask, alpha=x
            )
            for x in (0, 0.3, 1)
        ),
    ],
)
def test_nan_in_the_padding_and_a_log_ratio_of_100_leave_all_finite(loss):
    logprobs = torch.tensor([[0, -100, NAN], [0, NAN, math.inf]], requires_grad=True)
    old = torch.tensor([[-100, 0, NAN], [-100, -math.inf, NAN]])
    mask = logprobs.isfinite()
    losses = loss(logprobs, old, torch.tensor([[-1, 1, NAN], [-1, NAN, NAN]]), mask)
    losses.sum().backward()
    for result in (losses, logprobs.grad):
        assert result.isfinite().all()
        assert not result[~mask].any()
    assert losses.any()


@pytest.mark.parametrize("loss", POLICY_LOSSES)
def test_one_advantage_a_sequence_goes_along_its_row(loss):
    logprobs, old = -torch.rand(2, 2, 2)
    each = torch.tensor([[1.0, 1.0], [-2.0, -2.0]])
    assert torch.equal(loss(logprobs, old, each[:, 0]), loss(logprobs, old, each))


def test_the_divergence_of_a_worked_example():
    """The rest is a bucket of its own: p is (0.5, 0.25, 0.25) and q is (0.25, 0.25, 0.5)."""
    p, q = double([0.5, 0.25]).log(), double([0.25, 0.25]).log()
    shannon = 0.5 * math.log(4 / 3) + 0.25 * math.log(2 / 3)
    for alpha, wanted in [(0, math.log(2) / 4), (1, math.log(2) / 4), (0.5, shannon)]:
        assert ramet.top_k_divergence(p, q, alpha=alpha).item() == pytest.approx(wanted)


def test_importance_weights_are_capped_and_detached():
    old = torch.tensor([-1.0, 100.0], requires_grad=True)
    weights = importance_weights(old, torch.zeros(2), "token_truncate", 0, 2)
    assert weights.tolist() == pytest.approx([math.exp(-1), 2])
    assert not weights.requires_grad


@pytest.mark.parametrize(
    ("right", "maxrl", "passk"), [(1, 7, 1), (2, 3, 0.52), (4, 1, 0.12), (6, 1 / 3, 0)]
)
def test_maxrl_and_passk_give_the_worked_values(right, maxrl, passk):
    correct = double([[1] * right + [0] * (8 - right)])
    wanted = [maxrl] * right + [-1] * (8 - right)
    assert ramet.maxrl_advantages(correct)[0].tolist() == pytest.approx(wanted)
    assert ramet.passk_advantages(correct, 4)[0, 0] == pytest.approx(passk, abs=0.005)


@given(st.lists(st.sampled_from([0, 0, 1, NAN]), min_size=1, max_size=9), st.integers(1, 10))
def test_passk_is_the_mean_standardised_reward_of_the_subsets_that_hold_a_sample(correct, k):
    subsets = list(combinations([i for i, flag in enumerate(correct) if flag in (0, 1)], k))
    passes = np.array([max(correct[i] for i in subset) for subset in subsets])
    wanted = [0.0] * len(correct)
    if len(set(passes)) > 1:
        scores = (passes - passes.mean()) / passes.std()
        for i in set().union(*subsets):
            wanted[i] = scores[[i in subset for subset in subsets]].mean()
    advantages = ramet.passk_advantages(double([correct]), k)[0].tolist()
    assert advantages == pytest.approx(wanted, abs=1e-5)


def test_maxrl_and_passk_leave_out_what_is_missing_and_take_only_right_or_wrong():
    groups = double([[1, 0, NAN, 0], [1, 1, 1, NAN], [0, 0, 0, 0], [NAN] * 4])
    assert ramet.maxrl_advantages(groups).tolist() == [[2, -1, 0, -1], *[[0] * 4] * 3]
    assert not ramet.passk_advantages(groups, 2)[1:].any()
    assert ramet.passk_advantages(double([[1] + [0] * 4095]), 2000).isfinite().all()
    with pytest.raises(ValueError, match="only 0, 1 and NaN"):
        ramet.maxrl_advantages(double([[1, 0.1]]))
