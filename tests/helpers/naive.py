"""Every algorithm's loss written the slow way: stock models, full logits, one rollout at a time.

Nothing here comes from ramet. A rollout is a dict, and `recipe` spells out what a preset means.
"""

import math
from statistics import fmean, pvariance, stdev

import torch


def distribution(model, prompt, completion, temperature):
    """[tokens, vocabulary], from a row that is padded on the right."""
    ids = torch.tensor([[*prompt, *completion, 0, 0]])
    mask = torch.tensor([[1] * (ids.shape[1] - 2) + [0, 0]])
    logits = model(input_ids=ids, attention_mask=mask, use_cache=False).logits[0].double()
    return (logits[len(prompt) - 1 : -3] / temperature).log_softmax(-1)


def chosen(every, completion):
    return every[range(len(completion)), list(completion)]


def values_of(critic, rollout):
    backbone, weight, bias = critic
    ids = torch.tensor([[*rollout["prompt"], *rollout["tokens"]]])
    hidden = backbone(input_ids=ids, use_cache=False).last_hidden_state[0]
    return (hidden[len(rollout["prompt"]) - 1 : -1] @ weight + bias).double()


def kl(d, estimator):
    forms = {"k1": d, "abs": d.abs(), "k2": d * d / 2, "k3": ((-d).exp() + d - 1).clamp(-10, 10)}
    return forms[estimator]


def group_advantages(kind, rewards):
    mean, n = fmean(rewards), len(rewards)
    if len(set(rewards)) == 1:
        return [0.0] * n
    if kind == "rloo":
        return [r - fmean(rewards[:i] + rewards[i + 1 :]) for i, r in enumerate(rewards)]
    return [(r - mean) / (stdev(rewards) + 1e-6 if kind == "grpo" else 1) for r in rewards]


def gdpo(groups, weights, bar=lambda hard: 0.5):
    """`groups[g][s]` lists a sample's rewards, the hard one first. `bar` of None is no gate."""
    sums = []
    for group in groups:
        hard, *easy = zip(*group, strict=True)
        if bar is not None:
            easy = [
                [
                    r if h >= bar(hard) else min(0, *rewards)
                    for h, r in zip(hard, rewards, strict=True)
                ]
                for rewards in easy
            ]
        total = [0.0] * len(group)
        for weight, rewards in zip(weights, [hard, *easy], strict=True):
            for i, r in enumerate(rewards):
                total[i] += weight * (r - fmean(rewards)) / math.sqrt(pvariance(rewards) + 1e-6)
        sums.append(total)
    scale = math.sqrt(pvariance([s for group in sums for s in group]) + 1e-6)
    return [[s / scale for s in group] for group in sums]


def gae(rewards, values, gamma, lam):
    """As a sum over all later steps, not by the recursion."""
    ahead = [*values[1:], 0.0]
    deltas = [r + gamma * v1 - v for r, v, v1 in zip(rewards, values, ahead, strict=True)]
    return [
        sum((gamma * lam) ** k * delta for k, delta in enumerate(deltas[t:]))
        for t in range(len(deltas))
    ]


def surrogate(recipe, logp, old, advantage):
    ratio = (logp - old).exp()
    if recipe["loss"] == "reinforce":
        return -advantage * logp
    if recipe["loss"] == "cispo":
        return -ratio.detach().clamp(max=recipe["high"]) * advantage * logp
    if recipe["loss"] == "dppo":
        moves = zip(advantage.tolist(), (logp.exp() - old.exp()).tolist(), strict=True)
        dropped = [d > recipe["high"] if a > 0 else -d > recipe["low"] for a, d in moves]
        return -ratio.detach().clamp(max=20) * advantage * logp * ~torch.tensor(dropped)
    if recipe["loss"] == "gspo":
        ratio = (logp - old).mean().exp().expand_as(logp)
    return -torch.min(ratio * advantage, ratio.clamp(recipe["low"], recipe["high"]) * advantage)


def divergence(student, teacher, k, alpha):
    top = student.topk(min(k, student.shape[1])).indices
    p, q = (x.exp().gather(1, top) for x in (student, teacher))
    if k < student.shape[1]:
        p, q = (torch.cat([x, 1 - x.sum(1, keepdim=True)], 1) for x in (p, q))
    m = {0: p, 1: q}.get(alpha, (1 - alpha) * p + alpha * q)
    from_p, from_q = (p * (p / m).log()).sum(1), (q * (q / m).log()).sum(1)
    return {0: from_q, 1: from_p}.get(alpha, (1 - alpha) * from_p + alpha * from_q)


@torch.no_grad()
def prepare(recipe, groups, policy, reference, teacher, critic):
    """Adds to each rollout what is fixed at the start of the step."""
    rollouts = [rollout for group in groups for rollout in group]
    for r in rollouts:
        pair = r["prompt"], r["tokens"], recipe["temperature"]
        r["old"] = chosen(distribution(policy, *pair), r["tokens"])
        r["reference"] = chosen(distribution(reference, *pair), r["tokens"])
        r["paid"] = -recipe["reward_kl"] * kl(r["old"] - r["reference"], recipe["estimator"])
        r["paid"][-1] += r["reward"] - recipe["penalty"](len(r["tokens"]))
        if r["hinted"]:
            r["teacher"] = distribution(teacher, r["hinted"], r["tokens"], recipe["heat"])
    if recipe["advantage"] == "gae":
        for r in rollouts:
            r["value"] = values_of(critic, r)
            advantages = gae(
                r["paid"].tolist(), r["value"].tolist(), recipe["gamma"], recipe["lambda"]
            )
            r["advantage"] = torch.tensor(advantages, dtype=torch.float64)
            r["return"] = r["advantage"] + r["value"]
        every = torch.cat([r["advantage"] for r in rollouts]).tolist()
        for r in rollouts if recipe["whiten"] else ():
            r["advantage"] = (r["advantage"] - fmean(every)) / math.sqrt(pvariance(every) + 1e-6)
        return
    if recipe["advantage"] == "gdpo":
        named = [[r["named"] for r in group] for group in groups]
        advantages = gdpo(named, recipe["weights"], recipe["bar"])
    else:
        totals = [[float(r["paid"].sum()) for r in group] for group in groups]
        advantages = [group_advantages(recipe["advantage"], group) for group in totals]
    for r, advantage in zip(rollouts, (a for group in advantages for a in group), strict=True):
        r["advantage"] = torch.full_like(r["old"], advantage)


def mean_of(recipe, rows):
    if recipe["average"] == "sequences":
        return sum(row.mean() for row in rows) / len(rows)
    count = sum(map(len, rows)) if recipe["average"] == "tokens" else len(rows) * recipe["limit"]
    return sum(row.sum() for row in rows) / count


def policy_loss(recipe, rollouts, policy):
    reinforced, taught = [], []
    for r in rollouts:
        every = distribution(policy, r["prompt"], r["tokens"], recipe["temperature"])
        logp = chosen(every, r["tokens"])
        reinforced.append(
            recipe["policy"] * surrogate(recipe, logp, r["old"], r["advantage"])
            + recipe["loss_kl"] * kl(logp - r["reference"], recipe["estimator"])
            + recipe["entropy"] * (every.exp() * every).sum(1)
        )
        if r["hinted"] and recipe["k"]:
            taught.append(divergence(every, r["teacher"], recipe["k"], recipe["alpha"]))
        elif r["hinted"]:
            advantage = chosen(r["teacher"], r["tokens"]) - r["old"]
            taught.append(surrogate(recipe, logp, r["old"], advantage))
    return mean_of(recipe, reinforced) + recipe["distill"] * mean_of(recipe, taught)


def critic_loss(recipe, rollouts, critic):
    rows = []
    for r in rollouts:
        value = values_of(critic, r)
        near = r["value"] + (value - r["value"]).clamp(-recipe["value_clip"], recipe["value_clip"])
        rows.append(0.5 * torch.max((value - r["return"]) ** 2, (near - r["return"]) ** 2))
    return torch.cat(rows).mean()
