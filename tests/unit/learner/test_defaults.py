"""What SDPO, LoRA and the entropy bonus do when nothing but their name is given."""

import json
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import pytest
import torch
from helpers.runs import RUN, column, contents, gain
from helpers.tiny import groups_for, make_learner, shaken, stock_model
from safetensors.torch import load_file, save_file

from ramet import load_config
from ramet.learner.batch import Batch, indices
from ramet.learner.teacher import Teacher
from ramet.types import Trajectory

LONG = ["--steps", 20, "--rollout.samples", 8, "--eval.every", 0, "--checkpoint.every", 0]


def resolved(folder=RUN):
    return json.loads(Path(folder, "run.json").read_text())["resolved"]


def test_a_teacher_that_contradicts_most_tokens_teaches_nothing(llama, caplog):
    def step(settings):
        torch.manual_seed(1)
        learner = make_learner(llama, {"algorithm.name": "sdpo", "optim.lr": 1e-3} | settings)
        [teacher] = (part for part in learner.components if isinstance(part, Teacher))
        teacher.model.weights()["model.norm.weight"].mul_(100)  # It is sure of a few tokens.
        groups = [  # With equal rewards, only the teacher can move the policy.
            replace(group, rollouts=tuple(replace(r, reward=0.0) for r in group.rollouts))
            for group in groups_for(learner.policy)[0]
        ]
        before = {name: weight.clone() for name, weight in learner.weights().items()}
        metrics = learner.step(1, groups).metrics
        moved = any(not torch.equal(before[name], w) for name, w in learner.weights().items())
        return groups, metrics, moved

    groups, metrics, moved = step({})
    assert not moved
    assert "seems to confuse it" in caplog.text
    assert step({"teacher.max_dissent": 1})[2]
    stock, halved = stock_model(llama), []
    stock.model.norm.weight.data.mul_(100)
    for rollout in (r for group in groups for r in group.rollouts if r.teacher_prompt):
        prompt, tokens = rollout.teacher_prompt.token_ids, rollout.completion.token_ids
        chances = stock(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 :].softmax(-1)
        sampled = torch.tensor(rollout.completion.logprobs).exp()
        halved += [bool(chances[i, token] <= sampled[i] / 2) for i, token in enumerate(tokens)]
    assert metrics["train/teacher_dissent"] == pytest.approx(fmean(halved))


def test_a_confusing_hint_is_left_out_among_hints_that_inform(llama, monkeypatch):
    learner = make_learner(llama, {"algorithm.name": "sdpo"})
    [teacher] = (part for part in learner.components if isinstance(part, Teacher))
    shaken(teacher.model)
    batch = Batch(1, groups_for(learner.policy)[0], None)
    hinted = [row for row, rollout in enumerate(batch.rollouts) if rollout.teacher_prompt]
    logprobs = batch.sampler_logprobs[hinted]
    logprobs[0] -= 1
    monkeypatch.setattr(learner.runner, "logprobs", lambda *_: logprobs)
    [term] = teacher.prepare(batch)
    assert indices(term.live) == hinted[1:]


def test_sdpo_learns_from_rewards_where_its_hints_say_nothing(train):
    train("--algorithm.name", "sdpo", *LONG)
    assert gain(RUN) > 0.3


def test_an_adapter_takes_ten_times_the_steps_also_when_it_is_the_model(train):
    """AdamW's first step moves a weight by the learning rate, and an adapter's B starts at 0."""
    flags = ["--optim.lr", "auto", "--eval.every", 0, "--steps"]
    train(*flags, 1, "--out", "whole", "--algorithm.name", "ppo")
    train(*flags, 1, "--out", "adapter", "--lora.rank", 2)
    train(*flags, 0, "--out", "warm", "--lora.rank", 2, "--warmstart.steps", 1)
    train(*flags, 1, "--model", "adapter/model", "--algorithm.name", "ppo")
    for folder, wanted in [("adapter", 1e-5), ("warm", 1e-4)]:
        weights = load_file(f"{folder}/model/adapter_model.safetensors")
        moved = max(float(w.abs().max()) for name, w in weights.items() if "lora_B" in name)
        assert moved == pytest.approx(wanted, rel=0.01)
    for folder, lr in [("whole", 1e-6), ("run", 1e-5)]:
        rates = [resolved(folder)[f"{name}.lr"] for name in ("optim", "warmstart", "critic")]
        assert rates == pytest.approx([lr, 10 * lr, 10 * lr])
        assert column("train/lr", Path(folder)) == [lr]


def test_an_adapter_raises_a_recipes_rates_but_not_those_that_are_given():
    def rates(recipe, settings):
        config = load_config(recipe, settings)
        return config.optim.lr, config.warmstart.lr

    lr, warm_lr = rates("quickstart", {})
    assert rates("quickstart", {"lora.rank": 0}) == (lr, warm_lr)
    assert rates("quickstart", {"lora.rank": 8}) == pytest.approx((10 * lr, 10 * warm_lr))
    given = rates("quickstart", {"lora.rank": 8, "optim.lr": 3e-5})
    assert given == pytest.approx((3e-5, 10 * warm_lr))
    assert rates("gsm8k", {"lora.rank": 8}) == ("auto", "auto")


def test_the_entropy_bonus_holds_its_target_and_resumes(train):
    train(*LONG, "--out", "plain")
    plain = column("train/entropy", Path("plain"))
    target = 0.8 * plain[0]
    assert fmean(plain[-5:]) < 0.8 * target
    flags = [*LONG, "--algorithm.entropy-target", target]
    train(*flags)
    entropies, weights = column("train/entropy"), column("train/entropy_weight")
    assert fmean(entropies[-5:]) == pytest.approx(target, rel=0.1)
    first_low = next(step for step, entropy in enumerate(entropies) if entropy < target)
    assert (set(weights[:first_low]), weights[first_low] > 0) == ({0}, True)
    train(*flags, "--out", "resumed", "--steps", 16)
    train(*flags, "--out", "resumed")
    assert contents(Path("resumed")) == contents(RUN)


def test_the_entropy_bonus_pulls_back_an_overshoot_and_its_weight_is_bounded(llama, tmp_path):
    def weight_at(entropy):
        groups = []
        for group in groups_for(learner.policy)[0]:
            completions = [rollout.completion for rollout in group.rollouts]
            completions = [replace(c, entropy=entropy * len(c.token_ids)) for c in completions]
            rollouts = (
                replace(r, trajectory=Trajectory.of_reply("", c, group.prompt.token_ids))
                for r, c in zip(group.rollouts, completions, strict=True)
            )
            groups.append(replace(group, rollouts=tuple(rollouts)))
        return learner.step(1, groups).metrics["train/entropy_weight"]

    learner = make_learner(llama, {"algorithm.entropy_target": 2})
    assert [weight_at(entropy) for entropy in (3, 1, 3, 9)] == pytest.approx([0, 0.5, -0.45, -1])
    assert max(weight_at(0) for _ in range(15)) == 2
    learner.save(tmp_path)
    save_file({"weight": torch.tensor(0.25)}, tmp_path / "entropy_bonus.safetensors")
    learner.restore(tmp_path)  # A state that has only its weight.
    assert weight_at(1) == pytest.approx(0.75)
