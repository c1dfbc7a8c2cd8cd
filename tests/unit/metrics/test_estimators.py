import random
from itertools import combinations
from statistics import fmean

import pytest
from helpers.tiny import make_group
from hypothesis import given
from hypothesis import strategies as st

import ramet
from ramet import max_at_k, pass_at_k
from ramet.metrics.estimators import interval, paired_interval
from ramet.metrics.rollouts import eval_metrics
from ramet.types import (
    Completion,
    Group,
    GroupRequest,
    Problem,
    Prompt,
    Rollout,
    Stream,
    Trajectory,
    Verdict,
)


def test_worked_values():
    assert pass_at_k(16, 2, 8) == pytest.approx(0.7667, abs=5e-5)
    assert pass_at_k(4, 1, 4) == 1


@given(st.lists(st.floats(-5, 5), min_size=1, max_size=8), st.data())
def test_estimators_equal_the_mean_over_all_subsets(rewards, data):
    k = data.draw(st.integers(1, len(rewards)))
    best = [max(subset) for subset in combinations(rewards, k)]
    assert max_at_k(rewards, k) == pytest.approx(fmean(best), abs=1e-9)
    correct = sum(reward > 0 for reward in rewards)
    assert pass_at_k(len(rewards), correct, k) == pytest.approx(fmean(b > 0 for b in best))


def test_k_above_the_samples_is_an_error():
    with pytest.raises(ValueError, match="k is 5"):
        pass_at_k(4, 1, 5)
    with pytest.raises(ValueError, match="k is 3"):
        max_at_k([0, 1], 3)


def test_problems_with_one_text_stay_two_and_format_credit_is_no_pass():
    rewards = {"p": [1, 0, 0, 0], "q": [0.1, 0.1, 0.1, None]}
    groups = [make_group([1], [[2]] * 4, scores, problem=name) for name, scores in rewards.items()]
    metrics = eval_metrics(groups, [1, 4])
    assert (metrics["problems"], metrics["pass@1"], metrics["pass@4"]) == (2, 0.125, 0.5)
    assert metrics["max@1"] == pytest.approx(0.175)
    assert metrics["max@4"] == pytest.approx(0.55)
    assert metrics["missing_rewards"] == 1


def test_the_interval_covers_the_truth():
    rng = random.Random(0)

    def covers():
        chances = [rng.betavariate(0.5, 1.5) for _ in range(100)]
        low, high = interval([fmean(rng.random() < p for _ in range(4)) for p in chances])
        return low <= 0.25 <= high

    assert 0.93 <= fmean(covers() for _ in range(1000)) <= 0.97
    assert interval([0.0] * 10) == pytest.approx((0, 0.2775), abs=1e-4)


LABEL = st.sampled_from([None, "a", "b", "c"])


SAMPLE = st.builds(
    lambda grade, reward, signature, solution: Rollout(
        Trajectory.of_reply("", Completion((1,), (0.0,), 0.0, False)),
        Verdict({"score": reward}, correct=grade == 2, parsed=grade > 0),
        reward,
        signature=signature,
        solution=solution,
    ),
    *(st.integers(0, 2), st.floats(-5, 5), LABEL, LABEL.filter(bool)),
)


@given(
    st.lists(st.lists(SAMPLE, min_size=5, max_size=7), min_size=1, max_size=3), st.integers(1, 5)
)
def test_every_figure_at_k_equals_the_mean_over_all_subsets(problems, k):
    def expected(measure, size=k):
        return fmean(fmean(map(measure, combinations(scores, size))) for scores in problems)

    def runner(subset):
        return any(r.verdict.correct for r in subset)

    def best(subset):
        return max(r.reward for r in subset)

    wanted = {
        "pass": expected(runner),
        "max": expected(best),
        "pass_gain": expected(runner) - expected(runner, 1),
        "max_gain": expected(best) - expected(best, 1),
        "clusters": expected(lambda s: len({r.signature for r in s if r.verdict.parsed} - {None})),
        "correct_clusters": expected(
            lambda s: len({r.signature for r in s if r.verdict.correct} - {None})
        ),
        "solutions": expected(lambda s: len({r.solution for r in s if r.verdict.correct})),
    }
    draw = GroupRequest(Problem("p", {}), Stream.EVAL, 0)
    metrics = eval_metrics([Group(draw, Prompt("", ()), tuple(scores)) for scores in problems], [k])
    assert {name: metrics[f"{name}@{k}"] for name in wanted} == pytest.approx(wanted, abs=1e-9)


def test_clusters_at_k_by_itself():
    assert ramet.clusters_at_k(["a", "a", "b", None], 4) == 2
    assert ramet.clusters_at_k(["a", "a", "b", None], 1) == 0.75
    with pytest.raises(ValueError, match="k is 3"):
        ramet.clusters_at_k([None, None], 3)


def test_the_first_k_samples_can_stand_for_all_subsets():
    groups = [make_group([1], [[2]] * 4, [0, 0.5, 1, 0])]
    metrics = eval_metrics(groups, [2, 3], first_k=True)
    assert [metrics[key] for key in ("pass@2", "pass@3", "max@2", "max_gain@3")] == [0, 1, 0.5, 1]


@pytest.mark.parametrize(("problems", "change"), [(5, 0.3), (30, 0.05), (250, 0.3)])
def test_the_interval_of_a_gain_covers_the_truth(problems, change):
    rng = random.Random(0)
    draws = (
        [rng.choices([1, -1, 0], [change, 0.02, 0.98 - change])[0] for _ in range(problems)]
        for _ in range(400)
    )
    assert (
        sum(low <= change - 0.02 <= high for low, high in map(paired_interval, draws)) > 0.92 * 400
    )


def test_the_copies_of_a_problem_count_once_in_every_metric():
    solved = make_group([1], [[2], [3]], [1, 1], problem="solved")
    failed = make_group([1], [[2], [3]], [0, 0], problem="failed")
    once, repeated = (eval_metrics([*[solved] * n, failed], [1, 2]) for n in (1, 32))
    names = [name for name in once if "@" in name or name == "problems"]
    assert {name: repeated[name] for name in names} == {name: once[name] for name in names}
    assert (once["max@2"], once["pass@2"]) == (0.5, 0.5)
