"""The loss that balances a mixture's experts."""

import json
from pathlib import Path

import pytest
import torch
from helpers.experts import save_mixture
from helpers.runs import RUN, column
from helpers.tiny import (
    PROMPTS,
    assert_same_gradients,
    generate,
    make_group,
    make_learner,
    naive_advantages,
    naive_logprobs,
    step_gradients,
    stock_model,
)
from safetensors.torch import load_file
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from ramet.models import router
from ramet.models.verify import enable_compiling
from ramet.types import GroupSampling

REWARDS = [[0, 1, 0.2, 0.6], [1, 1, 1, 1], [1, 0, 0, 0]]
WEIGHT = 0.7


def naive_losses(model, groups):
    """The policy gradient, and transformers' loss for each response that has an advantage."""
    policy, balance = [], []
    for prompt, completions, rewards in zip(PROMPTS, groups, REWARDS, strict=False):
        for completion, advantage in zip(completions, naive_advantages(rewards), strict=True):
            tokens = completion.token_ids
            policy.append(-advantage * naive_logprobs(model, [(prompt, tokens)])[0])
            ids = torch.tensor([[*prompt, *tokens[:-1]]])
            layers = model.model(ids, output_router_logits=True, use_cache=False).router_logits
            predicting = tuple(logits[len(prompt) - 1 :] for logits in layers)
            if advantage:
                balance.append(load_balancing_loss_func(predicting, 4, 2).expand(len(tokens)))
    return torch.cat(policy).mean(), WEIGHT * torch.cat(balance).mean()


@pytest.mark.parametrize(
    ("kind", "pack_tokens", "how"),
    [
        ("qwen3_moe", 1024, ""),
        ("qwen3_moe", 8, "recomputed"),
        ("gpt_oss", 30, ""),
        ("qwen3_5_moe_text", 30, ""),
        pytest.param("qwen3_moe", 30, "compiled and recomputed", marks=pytest.mark.thorough),
    ],
)
def test_it_is_transformers_loss_for_each_response_in_any_packs(tmp_path, kind, pack_tokens, how):
    path = save_mixture(tmp_path, kind)
    settings = {"optim.activation_checkpointing": "recomputed" in how}
    settings["algorithm.router_loss"] = WEIGHT
    learner, stock = make_learner(path, settings, pack_tokens=pack_tokens), stock_model(path)
    generated = generate(learner.policy, PROMPTS[:3], GroupSampling(4, 10))
    if "compiled" in how:
        assert enable_compiling(learner.policy, torch.float32) is None
    update, [gradients] = step_gradients(learner, [*map(make_group, PROMPTS, generated, REWARDS)])
    policy_loss, router_loss = naive_losses(stock, generated)
    assert update.metrics["train/loss/router"] == pytest.approx(router_loss.item(), rel=1e-5)
    (policy_loss + router_loss).backward()
    assert_same_gradients(gradients, stock)
    assert router._latest.logits is None


def test_a_step_that_teaches_nothing_has_no_update(tmp_path):
    learner = make_learner(save_mixture(tmp_path, router_aux_loss_coef=WEIGHT))
    assert step_gradients(learner, [make_group(PROMPTS[0], [[3], [4]], [1, 1])])[1] == []


@pytest.mark.parametrize(("in_config", "weight"), [(0.001, 0.001), (0.9, 0.02)])
def test_the_weight_in_a_models_config_has_a_limit(tmp_path, in_config, weight):
    path = save_mixture(tmp_path, "gpt_oss", router_aux_loss_coef=in_config)
    assert make_learner(path).components[-1].weight == weight


def test_a_run_from_before_it_resumes_without_it(train):
    flags = ["--model", save_mixture(Path("m").absolute()), "--eval.every", 0]
    train(*flags, "--steps", 1, "--out", "new")
    assert "train/loss/router" in Path("new/metrics.jsonl").read_text()
    train(*flags, "--steps", 1)
    info = json.loads((RUN / "run.json").read_text())
    assert info["resolved"].pop("algorithm.router_loss") == 0.001
    (RUN / "run.json").write_text(json.dumps(info))
    for steps in (2, 3):
        train(*flags, "--steps", steps)
    assert column("train/loss/router")[1:] == [None, None]
    assert None not in column("train/loss/policy")


def test_a_model_without_routers_is_refused_before_it_loads(train):
    _, err = train("--algorithm.router-loss", 0.01, expect=2)
    assert "has no routers" in err
    assert "Loading" not in err


def test_a_run_from_before_experts_were_rounded_keeps_them_whole(train, command):
    path = save_mixture(Path("m").absolute())
    flags = ["--model", path, "--eval.every", 0, "--lora.rank", 2, "--lora.quantize", "nf4"]
    flags += ["--lora.targets", "q_proj"]
    train(*flags, "--steps", 3, "--lora.quantize-experts", "false", "--out", "whole")
    train(*flags, "--steps", 1, "--lora.quantize-experts", "false")
    info = json.loads((RUN / "run.json").read_text())
    del info["settings"]["lora"]["quantize_experts"]
    (RUN / "run.json").write_text(json.dumps(info))
    for steps in (2, 3):
        train(*flags, "--steps", steps)
    assert column("train/grad_norm") == column("train/grad_norm", RUN.with_name("whole"))
    assert command("export", RUN, "--out", "merged", "--merge")[0] == 0
    key = "model.layers.0.mlp.experts.1.up_proj.weight"
    before, after = (
        load_file(Path(folder, "model.safetensors"))[key] for folder in ("m", "merged")
    )
    assert torch.equal(before.to(after.dtype), after)
