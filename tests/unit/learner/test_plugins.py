"""A user's advantage or loss is given what it names."""

import runpy
from dataclasses import replace

import pytest
import torch
from helpers import ROOT
from helpers.tiny import (
    assert_same_gradients,
    groups_for,
    make_learner,
    naive_advantages,
    naive_logprobs,
    shaken,
    step_gradients,
    stock_model,
)

from ramet import UsageError, load_config
from ramet.execution.objects import providing
from ramet.learner.build import try_plugins
from ramet.learner.plugins import Plugin
from ramet.types import Verdict

EXAMPLE = runpy.run_path(str(ROOT / "examples" / "own_algorithm.py"))


def learner_with(path, kind, function, pack_tokens=1024):
    with providing({"<python>:own": function}):
        settings = {f"algorithm.{kind}": "<python>:own", "optim.max_grad_norm": 0}
        try_plugins(load_config(None, settings))
        return make_learner(path, settings, pack_tokens=pack_tokens)


def test_maxrl_gives_a_wrong_answer_with_format_credit_no_advantage(llama):
    learner = learner_with(llama, "advantage", EXAMPLE["maxrl"])
    groups = groups_for(learner.policy)[0][:2]
    for i, flags in enumerate([[True, False, False, False], [False] * 4]):
        rollouts = [
            replace(rollout, verdict=Verdict({"format": 1.0}, correct), reward=0.1 * j)
            for j, (rollout, correct) in enumerate(zip(groups[i].rollouts, flags, strict=True))
        ]
        groups[i] = replace(groups[i], rollouts=tuple(rollouts))
    first, second = learner.step(1, groups).advantages
    assert (first, second) == (pytest.approx([3, -1, -1, -1]), [0, 0, 0, 0])


def test_an_advantage_gets_each_value_and_may_be_by_token(llama):
    seen = {}

    def mine(log, mask, logprobs, lengths, named_rewards, rollouts, step, steps, scale=2):
        seen.update(locals())
        log("longest", lengths.max())
        return scale * logprobs

    learner = learner_with(llama, "advantage", mine)
    groups, plain = groups_for(learner.policy)
    update = learner.step(7, groups)
    lengths = [[len(row["tokens"]) for row in group] for group in plain]
    assert seen["lengths"].tolist() == seen["mask"].sum(-1).tolist() == lengths
    assert seen["named_rewards"]["easy"].tolist() == [[r["named"][1] for r in g] for g in plain]
    assert (seen["step"], seen["steps"], seen["rollouts"][2][0]["reward"]) == (7, 100, 1)
    logprobs = groups[1].rollouts[3].completion.logprobs
    assert update.advantages[1][3] == pytest.approx(2 * sum(logprobs) / len(logprobs))
    assert update.metrics["train/plugin/longest"] == max(map(max, lengths))


def test_an_advantage_gets_each_turns_reward_and_nan_where_there_is_no_turn(llama):
    seen = []
    learner = learner_with(
        llama, "advantage", lambda turn_rewards: seen.append(turn_rewards) or turn_rewards[..., 0]
    )
    group = groups_for(learner.policy)[0][0]
    first, *others = group.rollouts
    twice = replace(first.trajectory, turns=first.trajectory.turns * 2)
    first = replace(first, trajectory=twice, reward=3.0, step_rewards=(0.5, 2.5))
    learner.step(1, [replace(group, rollouts=(first, *others))])
    wanted = [[0.5, 2.5], *([rollout.reward, torch.nan] for rollout in others)]
    torch.testing.assert_close(seen[0], torch.tensor([wanted]).double(), equal_nan=True)


def naive_scores(stock, plain):
    """For every token of the step: its log-probability, entropy and GRPO's advantage."""
    logprobs, entropies, advantages = [], [], []
    for group in plain:
        for row, advantage in zip(
            group, naive_advantages([r["reward"] for r in group]), strict=True
        ):
            logits = stock(torch.tensor([[*row["prompt"], *row["tokens"]]])).logits
            every = logits[0, len(row["prompt"]) - 1 : -1].log_softmax(-1)
            logprobs.append(every[range(len(every)), row["tokens"]])
            entropies.append(-(every.exp() * every).sum(-1))
            advantages += [advantage] * len(every)
    return torch.cat(logprobs), torch.cat(entropies), torch.tensor(advantages)


@pytest.mark.parametrize("pack_tokens", [16, 1024])
def test_the_fifth_of_tokens_with_most_entropy_is_the_steps_at_any_pack_size(llama, pack_tokens):
    learner = learner_with(llama, "loss", EXAMPLE["high_entropy"], pack_tokens)
    (groups, plain), stock = groups_for(learner.policy), stock_model(llama)
    logprobs, entropy, advantages = naive_scores(stock, plain)
    chosen = entropy >= entropy.quantile(0.8)
    (-advantages * logprobs * chosen).mean().backward()
    update, [gradients] = step_gradients(learner, groups)
    assert_same_gradients(gradients, stock)
    assert update.metrics["train/plugin/trained"] == pytest.approx(chosen.float().mean())


def test_a_loss_gets_the_entropy_with_its_gradient_and_the_reference(llama):
    def mine(entropy, logprobs, reference_logprobs):
        return (logprobs - reference_logprobs).square() - entropy

    learner, stock = learner_with(llama, "loss", mine, 32), stock_model(llama)
    groups, plain = groups_for(learner.policy)
    pairs = [(row["prompt"], row["tokens"]) for group in plain for row in group]
    reference = torch.cat(naive_logprobs(stock, pairs)).detach()
    stock.load_state_dict(shaken(learner.policy))
    logprobs, entropy, _ = naive_scores(stock, plain)
    ((logprobs - reference).square() - entropy).mean().backward()
    assert_same_gradients(step_gradients(learner, groups)[1][0], stock)


@pytest.mark.parametrize(
    ("function", "given"),
    [
        (lambda a, b, c, d: (a, b, c, d), "logprobs old_logprobs advantages mask"),
        (lambda *every: every, "logprobs old_logprobs advantages mask"),
        (lambda a, b, c, m=None, step=0.1: (m, step), "mask 0.1"),
        (lambda a, b, c, d, entropy: (d, entropy), "mask entropy"),
        (
            lambda advantages, logprobs, entropy, q=0.8: (advantages, entropy, q),
            "advantages entropy 0.8",
        ),
    ],
)
def test_parameters_go_by_name_or_else_by_their_usual_place(function, given):
    names = ["logprobs", "old_logprobs", "advantages", "mask", "entropy", "step"]
    with providing({"<python>:own": function}):
        values = Plugin("<python>:own", "algorithm.loss")({name: name.strip for name in names})
    assert " ".join(map(str, values)) == given


def test_an_unknown_parameter_is_refused(llama, caplog):
    with pytest.raises(UsageError, match="Did you mean 'entropy'"):
        learner_with(llama, "loss", lambda logprobs, entropies: logprobs)
    with pytest.raises(UsageError, match=r"`rewards`, by its place\. Did you mean 'correct'"):
        learner_with(llama, "advantage", lambda corect: corect)
    with pytest.raises(UsageError, match="Did you mean 'reference_logprobs'"):
        learner_with(llama, "loss", lambda lp, old, adv, ref: lp)
    learner_with(llama, "loss", lambda *args: args[0])
    learner_with(llama, "advantage", lambda scores: scores)
    learner_with(llama, "advantage", lambda total_rewards: total_rewards)
    learner_with(llama, "advantage", lambda returns: returns)


def test_the_trial_call_leaves_an_objects_state_alone(llama):
    steps = []
    learner = learner_with(llama, "advantage", lambda rewards, step: steps.append(step) or rewards)
    learner.step(5, groups_for(learner.policy)[0])
    assert steps == [5]
