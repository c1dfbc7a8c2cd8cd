"""Each algorithm's gradients, in every update of a step, against those of helpers/naive.py."""

from statistics import fmean, median

import pytest
import torch
from helpers import naive
from helpers.tiny import (
    assert_same_gradients,
    groups_for,
    make_learner,
    save_tiny,
    shaken,
    stock_model,
    thorough,
)

from ramet.learner.components import Reference
from ramet.learner.critic import Critic
from ramet.learner.teacher import Teacher
from ramet.models import lm_head as head
from ramet.models.lm_head import LogitTransform

SETTINGS = {
    "rollout.max_tokens": 10,
    "rollout.temperature": 0.8,
    "optim.minibatches": 2,
    "optim.epochs": 2,
    "optim.lr": 3e-4,
}
GRPO = {
    **{"advantage": "grpo", "loss": "clipped", "low": 0.8, "high": 1.2, "average": "tokens"},
    **{"policy": 1, "distill": 0, "entropy": 0, "loss_kl": 0, "reward_kl": 0, "estimator": "k3"},
    **{"temperature": 0.8, "limit": 10, "penalty": lambda length: 0},
    **{"gamma": 1, "lambda": 1, "whiten": True, "value_clip": 0.5},
    **{"k": 100, "alpha": 0.5, "heat": 0.8, "weights": [1, 0.5], "bar": lambda hard: 0.5},
}
SDPO = {"policy": 0, "distill": 1}
PUBLISHED_SDPO = {"name": "sdpo", "policy_weight": 0, "teacher.max_dissent": 1}
CASES = {
    "grpo": ({}, {}),
    "rloo": ({"name": "rloo"}, {"advantage": "rloo"}),
    "dr_grpo": ({"name": "dr_grpo"}, {"advantage": "centred", "average": "constant"}),
    "dapo": ({"name": "dapo"}, {"high": 1.28, "penalty": lambda n: max(0, n - 8) / 2}),
    "gspo": (
        {"name": "gspo"},
        {"loss": "gspo", "low": 1 - 3e-4, "high": 1 + 4e-4, "average": "sequences"},
    ),
    "gspo, wide": (
        {"name": "gspo", "clip_low": 0.3, "clip_high": 0.3, "average": "tokens"},
        {"loss": "gspo", "low": 0.7, "high": 1.3},
    ),
    "sequence": ({"loss": "sequence"}, {"loss": "gspo", "average": "sequences"}),
    "cispo": ({"name": "cispo"}, {"loss": "cispo", "high": 5}),
    "cispo, narrow": ({"name": "cispo", "clip_high": 0.1}, {"loss": "cispo", "high": 1.1}),
    "dppo": (
        {"name": "dppo", "clip_low": 1e-3, "clip_high": 2e-3},
        {"loss": "dppo", "low": 1e-3, "high": 2e-3},
    ),
    "reinforce": ({"loss": "reinforce"}, {"loss": "reinforce"}),
    "kl, entropy": ({"kl": 0.3, "entropy": 0.2}, {"loss_kl": 0.3, "entropy": 0.2}),
    "kl, k2": ({"kl": 0.3, "kl_estimator": "k2"}, {"loss_kl": 0.3, "estimator": "k2"}),
    "rloo, kl": (
        {"name": "rloo", "kl": 0.1, "kl_in": "reward", "kl_estimator": "abs"},
        {"advantage": "rloo", "reward_kl": 0.1, "estimator": "abs"},
    ),
    "gdpo": ({"name": "gdpo", "hard_reward": "hard"}, {"advantage": "gdpo"}),
    "gdpo, off": ({"name": "gdpo", "gate": "off"}, {"advantage": "gdpo", "bar": None}),
    "gdpo, median": (
        {"name": "gdpo", "hard_reward": "hard", "gate": "percentile", "policy_weight": 0.5},
        {"advantage": "gdpo", "bar": median, "policy": 0.5},
    ),
    "ppo": ({"name": "ppo"}, {"advantage": "gae"}),
    "ppo, all": (
        {"name": "ppo", "kl": 0.1, "entropy": 0.1}
        | {
            "critic.gamma": 0.9,
            "critic.gae_lambda": 0.8,
            "critic.clip": 0.1,
            "critic.whiten": False,
        },
        {"advantage": "gae", "reward_kl": 0.1, "estimator": "k1", "entropy": 0.1}
        | {"gamma": 0.9, "lambda": 0.8, "value_clip": 0.1, "whiten": False},
    ),
    "sdpo": (PUBLISHED_SDPO, SDPO),
    "sdpo, default": (
        {"name": "sdpo", "teacher.max_dissent": 1},
        {"policy": 0.5, "distill": 0.5},
    ),
    "sdpo, forward": (
        PUBLISHED_SDPO | {"teacher.alpha": 0, "teacher.top_k": 7, "teacher.temperature": 0.5},
        SDPO | {"alpha": 0, "k": 7, "heat": 0.5},
    ),
    "sdpo, reverse": (
        PUBLISHED_SDPO | {"teacher.alpha": 1, "teacher.top_k": 999},
        SDPO | {"alpha": 1, "k": 999},
    ),
    "sdpo, mixed": (
        PUBLISHED_SDPO | {"policy_weight": 0.1, "teacher.alpha": 0.2, "average": "sequences"},
        {"policy": 0.1, "distill": 0.9, "alpha": 0.2, "average": "sequences"},
    ),
    "sdpo, sampled": (PUBLISHED_SDPO | {"teacher.loss": "sampled"}, SDPO | {"k": 0}),
}


def settings_of(case):
    return {key if "." in key else f"algorithm.{key}": value for key, value in case.items()}


def watched(optimizer, module):
    """Collects the weights and the gradients at each of the optimiser's steps."""
    seen, apply = [], optimizer.step

    def watch(lr):
        named = dict(module.named_parameters())
        gradients = {name: p.grad.clone() for name, p in named.items() if p.grad is not None}
        seen.append(({name: p.detach().clone() for name, p in named.items()}, gradients))
        return apply(lr)

    optimizer.step = watch
    return seen


def stock_with(path, weights):
    model = stock_model(path)
    model.load_state_dict(weights, strict=False)
    return model


def stock_critic(path, weights):
    """As one module whose parameters have the names of the critic's."""
    critic = torch.nn.Module()
    critic.backbone = torch.nn.Module()
    critic.backbone.model = stock_model(path)
    critic.backbone.model.lm_head = torch.nn.Identity()
    critic.weight = torch.nn.Parameter(weights["weight"].clone())
    critic.bias = torch.nn.Parameter(weights["bias"].clone())
    critic.load_state_dict(weights)
    return critic, (critic.backbone.model.base_model, critic.weight, critic.bias)


def check(path, name, pack_tokens, extra=()):
    torch.manual_seed(1)
    recipe = GRPO | CASES[name][1]
    settings = SETTINGS | settings_of(CASES[name][0]) | dict(extra)
    learner = make_learner(path, settings, pack_tokens=pack_tokens)
    parts = {type(part): part for part in learner.components}
    others = {
        kind: shaken(parts[kind].model) for kind in (Reference, Teacher, Critic) if kind in parts
    }
    groups, plain = groups_for(learner.policy)
    seen = watched(learner.optimizer, learner.policy.model)
    seen_critic = watched(parts[Critic].optimizer, parts[Critic].model) if Critic in parts else []
    update = learner.step(1, groups)

    reference, teacher = (stock_with(path, others.get(kind, {})) for kind in (Reference, Teacher))
    critic = stock_critic(path, others[Critic])[1] if Critic in parts else None
    naive.prepare(recipe, plain, stock_model(path), reference, teacher, critic)
    for reported, wanted in [(update.advantages, torch.mean), (update.abs_advantages, abs_mean)]:
        assert reported == [
            pytest.approx([float(wanted(r["advantage"])) for r in group], abs=1e-4)
            for group in plain
        ]
    halves, losses = [plain[0] + plain[1], plain[2] + plain[3]] * 2, []
    for rollouts, (weights, gradients) in zip(halves, seen, strict=True):
        stock = stock_with(path, weights)
        losses.append(naive.policy_loss(recipe, rollouts, stock))
        losses[-1].backward()
        if name == "gspo" and not any(p.grad.any() for p in stock.parameters()):
            assert not any(gradient.any() for gradient in gradients.values())
        else:
            assert_same_gradients(gradients, stock)
    assert update.metrics["train/loss"] == pytest.approx(
        fmean(map(torch.Tensor.item, losses)), abs=1e-5
    )
    assert len(seen_critic) == 4 * (Critic in parts)
    for rollouts, (weights, gradients) in zip(halves, seen_critic, strict=False):
        module, critic = stock_critic(path, weights)
        naive.critic_loss(recipe, rollouts, critic).backward()
        assert_same_gradients(gradients, module)
    return update.metrics, [rollout for group in plain for rollout in group]


def abs_mean(values):
    return values.abs().mean()


@pytest.fixture(autouse=True)
def narrow_slices(monkeypatch):
    """So that even this vocabulary takes several slices, of which some are not kept."""
    monkeypatch.setattr(head, "CPU_SLICE", 1)
    monkeypatch.setattr(head, "KEPT_LOGITS", 2000)


@pytest.mark.parametrize("pack_tokens", [thorough(1), 24, thorough(4096)])
@pytest.mark.parametrize("name", CASES)
def test_losses_and_gradients_equal_the_naive_ones(llama, name, pack_tokens):
    check(llama, name, pack_tokens)


@pytest.mark.parametrize("name", ["ppo, all", "sdpo, mixed"])
@pytest.mark.parametrize("kind", ["gemma2", "granite", "lfm2"])
def test_on_other_architectures_with_activation_checkpointing(tmp_path, kind, name):
    path = save_tiny(tmp_path, kind, attention_dropout=0.5)
    check(path, name, 24, {"optim.activation_checkpointing": True})


@pytest.mark.parametrize("name", ["ppo, all", "sdpo, mixed"])
def test_with_the_models_own_logits(tmp_path, monkeypatch, name):
    monkeypatch.setattr(LogitTransform, "of", lambda config: LogitTransform())
    check(save_tiny(tmp_path, "granite"), name, 24)


def test_the_metrics_of_the_kl_the_critic_and_the_clip(llama):
    metrics, rollouts = check(llama, "ppo, all", 24)
    every = {
        k: torch.cat([r[k] for r in rollouts]) for k in ("old", "reference", "value", "return")
    }
    unexplained = (every["return"] - every["value"]).var() / every["return"].var()
    wanted = [(every["old"] - every["reference"]).mean(), every["value"].mean(), 1 - unexplained]
    reported = [metrics[f"train/{name}"] for name in ("kl", "value", "explained_variance")]
    assert reported == pytest.approx(list(map(float, wanted)), abs=1e-4)
    assert 0 < metrics["train/clipped"] < 1
    assert 0 < check(llama, "dppo", 24)[0]["train/clipped"] < 1
    assert check(llama, "cispo", 24)[0]["train/clipped"] == 0


@pytest.mark.parametrize("name", ["sdpo", "sdpo, sampled"])
def test_the_teachers_metrics(llama, name):
    metrics, rollouts = check(llama, name, 24)
    taught = [r for r in rollouts if r["hinted"]]
    gap = fmean(float((r["old"] - naive.chosen(r["teacher"], r["tokens"])).sum()) for r in taught)
    assert metrics["train/hinted"] == 0.75
    assert metrics["train/teacher_gap/hinted"] == pytest.approx(gap, abs=1e-4)
    assert "train/teacher_gap/unhinted" not in metrics
