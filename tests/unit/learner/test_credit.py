"""Credit by turn, PPO's rewards by turn and GDPO in a mix, against naive loops."""

import math
import random
from dataclasses import replace
from itertools import product
from statistics import fmean, stdev

import pytest
import torch
from helpers import naive
from helpers.tiny import assert_same_gradients, make_learner, step_gradients, stock_model

import ramet
from ramet.algorithms.advantages import turn_advantages
from ramet.config.presets import resolve_algorithm
from ramet.config.refusals import check_algorithm
from ramet.execution.objects import providing
from ramet.learner.components import Reference
from ramet.rollout.buffer import dead_group_test
from ramet.types import (
    Completion,
    Group,
    GroupRequest,
    Problem,
    Prompt,
    Rollout,
    Stream,
    Trajectory,
    Turn,
    Verdict,
)

PROMPT = (1, 5)
BY_TURN = {"algorithm.credit": "turn"}


def episode(rewards, final=0.0, *, masked=False):
    """Turn t has t % 2 + 1 tokens, and a sequence of its own. `final` is the whole episode's."""
    rng, turns = random.Random(repr(rewards)), []
    for number, reward in enumerate(rewards):
        tokens = tuple(rng.sample(range(10, 99), number % 2 + 1))
        completion = Completion(tokens, (0.0,) * len(tokens), 0.0, False)
        turns.append(Turn((*PROMPT, *[7] * number), completion, reward=reward))
    total = None if final is None else sum(rewards) + final
    verdict = Verdict({"score": total}, None)
    return Rollout(Trajectory(tuple(turns)), verdict, total, masked, step_rewards=tuple(rewards))


def group_of(rollouts, task="", deciding=None):
    request = GroupRequest(Problem("p", {}, task=task), Stream.TRAIN, 0)
    return Group(request, Prompt("", PROMPT), tuple(rollouts), deciding_reward=deciding)


def naive_credit(episodes, *, divides):
    scale = stdev(map(sum, episodes)) + 1e-6 if divides else 1

    def advantage(i, turn):
        others = [sum(e[turn:]) for j, e in enumerate(episodes) if j != i and len(e) > turn]
        return (sum(episodes[i][turn:]) - fmean(others or [0])) / scale

    return [[advantage(i, turn) for turn in range(len(e))] for i, e in enumerate(episodes)]


def credited(model, settings, *groups):
    return make_learner(model, settings).step(1, [*map(group_of, groups)]).turn_advantages


def close_to(rows):
    return [pytest.approx(row, abs=1e-4) for row in rows]


def turn_logprobs(model, turn):
    tokens = turn.completion.token_ids
    return naive.chosen(naive.distribution(model, turn.input, tokens, 1.0), tokens)


@pytest.mark.parametrize("name", ["grpo", "dr_grpo", "rloo", "gspo"])
def test_each_turn_gets_its_return_less_that_of_the_others(llama, name):
    rng = random.Random(1)
    groups = [
        [[rng.uniform(-1, 1) for _ in range(rng.randint(1, most))] for _ in range(4)]
        for most in (5, 3, 1)  # The last is a task of single turns.
    ]
    rollouts = [[episode([*e[:-1], e[-1] - 0.5], 0.5) for e in group] for group in groups]
    given = credited(llama, BY_TURN | {"algorithm.name": name}, *rollouts)
    divides = name in ("grpo", "gspo")
    assert given == [close_to(naive_credit(group, divides=divides)) for group in groups]


def test_each_turns_tokens_are_trained_with_its_advantage(llama):
    episodes = [[1, 0, 0.5], [0, 1], [0.2]]
    group = group_of(map(episode, episodes))
    _, [gradients] = step_gradients(make_learner(llama, BY_TURN), [group])
    stock, losses = stock_model(llama), []
    for rollout, row in zip(group.rollouts, naive_credit(episodes, divides=True), strict=True):
        for turn, advantage in zip(rollout.trajectory.turns, row, strict=True):
            losses.append(-advantage * turn_logprobs(stock, turn))
    torch.cat(losses).mean().backward()
    assert_same_gradients(gradients, stock)


@pytest.mark.parametrize(("name", "factor"), [("rloo", 1), ("dr_grpo", 4 / 3), ("grpo", 4 / 3)])
def test_with_a_reward_only_at_the_end_it_is_credit_by_episode(llama, name, factor):
    """A mean that leaves the episode out is N / (N - 1) times as far from it as the group's."""
    group = [episode([0, 0, last]) for last in (1, 0, 0.3, 0)]
    [by_episode] = credited(llama, {"algorithm.name": name}, group)
    [by_turn] = credited(llama, BY_TURN | {"algorithm.name": name}, group)
    assert by_turn == close_to([[factor * value for value in row] for row in by_episode])
    assert by_turn[0][0] > 0


def test_a_policy_that_chooses_when_to_stop_gets_the_true_gradient():
    """Over every group of three that it could play, with a logit for stopping at each turn."""
    logits = torch.tensor([0.3, -0.5], dtype=torch.float64, requires_grad=True)
    stop, go = logits.sigmoid().log(), (-logits).sigmoid().log()
    plays = [([0.4], [stop[0]]), ([-1, 0.5], [go[0], stop[1]]), ([-1, 2, 3], [go[0], go[1]])]
    expected = sum(sum(choices).exp() * sum(rewards) for rewards, choices in plays)
    surrogate = 0
    for group in product(plays, repeat=3):
        padded = [[*rewards, *[math.nan] * (3 - len(rewards))] for rewards, _ in group]
        [advantages] = turn_advantages(torch.tensor([padded]))
        chance = sum(sum(choices) for _, choices in group).exp().detach()
        for (_, choices), row in zip(group, advantages, strict=True):
            surrogate += chance / 3 * sum(a * c for a, c in zip(row, choices, strict=False))
    [estimate] = torch.autograd.grad(surrogate, logits, retain_graph=True)
    assert estimate.tolist() == pytest.approx(torch.autograd.grad(expected, logits)[0].tolist())


def test_masked_and_missing_episodes_are_in_no_baseline(llama):
    kept = [[1, 0], [0, 2, 1]]
    left_out = [episode([9, 9, 9], masked=True), episode([9, 9, 9, 9], None)]
    alone = [episode([1, 1]), episode([5], None), *left_out]
    first, second = credited(llama, BY_TURN, [*map(episode, kept), *left_out], alone)
    assert first == close_to([*naive_credit(kept, divides=True), [0] * 3, [0] * 4])
    assert not any(map(any, second))


@pytest.mark.parametrize("gap", [0, 1e-9, 1e-3])
def test_totals_that_hardly_differ_give_turns_a_bounded_advantage(llama, gap):
    [given] = credited(llama, BY_TURN, [episode([70, 0]), episode([0, 70 + gap])])
    assert given == close_to([[0, -1], [0, 1]])


def test_a_penalty_falls_on_the_turn_that_incurs_it(llama):
    settings = {"algorithm": {"name": "rloo", "credit": "turn", "overlong": 0.5, "kl": 0.3}}
    learner = make_learner(llama, settings | {"algorithm.kl_in": "reward", "rollout.max_tokens": 4})
    [reference] = (part for part in learner.components if isinstance(part, Reference))
    reference.model.weights()["model.norm.weight"].mul_(2)
    stock = stock_model(llama)
    stock.model.norm.weight.data.mul_(2)
    group, net = group_of(map(episode, [[1, 0, 1], [0, 1], [0.5]])), []
    for rollout, overlong in zip(group.rollouts, [1, 0.5, 0], strict=True):
        turns = rollout.trajectory.turns  # The sampler's log-probabilities are 0.
        net.append([turn.reward + 0.3 * turn_logprobs(stock, turn).sum().item() for turn in turns])
        net[-1][-1] -= overlong
    assert learner.step(1, [group]).turn_advantages == [close_to(naive_credit(net, divides=False))]


def test_a_users_advantage_can_credit_turns(llama):
    def immediate(turn_rewards, turns):
        return (turn_rewards - turn_rewards.nanmean(1, keepdim=True)).gather(2, turns)

    with providing({"<python>:immediate": immediate}):
        settings = {"algorithm.advantage": "<python>:immediate"}
        [given] = credited(llama, settings, [episode([1, 2, 5]), episode([3, 0], 1)])
    assert given == close_to([[-1, 0.5, 0], [1, -0.5]])


def test_resampling_replaces_just_the_groups_in_which_no_turn_has_an_advantage():
    is_dead = dead_group_test(resolve_algorithm(ramet.load_config(None, BY_TURN)))
    plays, outcomes = [[1], [1, 0], [0, 1], [0, 0, 1], [0, 0]], set()
    for episodes in product(plays, repeat=3):
        is_level = not any(map(any, naive_credit(episodes, divides=False)))
        extras = [episode([3, 4], masked=True), episode([5, 6], None)]
        assert is_dead(group_of([*map(episode, episodes), *extras])) == is_level
        outcomes.add((is_level, len({*map(sum, episodes)}) == 1))
    assert (False, True) in outcomes


@pytest.mark.parametrize(
    ("credit", "rewards"), [("auto", [1, 0, -2, 3 + 0.5]), ("episode", [0, 0, 0, 2.5])]
)
def test_ppo_has_each_turns_reward_at_its_last_token(llama, credit, rewards):
    critic = {"gamma": 0.9, "gae_lambda": 0.8, "whiten": False}  # Its values start at 0.
    settings = {"algorithm": {"name": "ppo", "credit": credit}, "critic": critic}
    [[given]] = credited(llama, settings, [episode([1, -2, 3], 0.5)])
    first, second, third, last = naive.gae(rewards, [0] * 4, 0.9, 0.8)
    assert given == pytest.approx([first, (second + third) / 2, last])


@pytest.mark.parametrize(
    "choice",
    [
        *({"name": name} for name in ("gdpo", "maxrl", "passk", "sft")),
        {"name": "sdpo", "policy_weight": 0},
        {"advantage": "my.py:advantage"},
    ],
)
def test_credit_by_turn_is_refused_where_it_has_no_meaning(choice):
    with pytest.raises(ramet.UsageError, match=r"Set algorithm\.credit to episode"):
        check_algorithm(ramet.load_config({"algorithm": choice}, BY_TURN))


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("gate", ["auto", "percentile"])
def test_gdpo_gates_each_task_of_a_mix_by_its_own_reward(llama, gate, order):
    tasks = [
        {"accuracy": [1, 0, 1, 0], "short": [0.2, 0.9, 0.4, 0.1]},
        {"solved": [0, 0.9, 0.2, 0.7], "accuracy": [1, 0, 1, 1], "short": [1, 1, 1, 1]},
        {"game": [0.1, 0.3, 0.2, 0.9]},
    ][::order]
    groups, sums = [], []
    for columns in tasks:
        hard, samples = next(iter(columns)), [*zip(*columns.values(), strict=True)]
        verdicts = (Verdict(dict(zip(columns, s, strict=True)), s[0] > 0.5) for s in samples)
        rollouts = [replace(episode([1]), verdict=verdict) for verdict in verdicts]
        groups.append(group_of(rollouts, task=hard, deciding=hard))
        sums.append([[*sample, 0, 0][:3] for sample in samples])
    settings = {"algorithm.name": "gdpo", "algorithm.gate": gate}
    update = make_learner(llama, settings).step(1, groups)
    assert update.advantages == close_to(naive.gdpo(sums, [1, 1, 1]))
    assert update.metrics["train/gated_out"] == 0.5
    assert update.metrics["train/dead_groups/game"] == 0
