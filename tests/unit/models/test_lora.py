import copy
import json
from pathlib import Path

import peft
import pytest
import torch
from helpers import naive
from helpers.runs import RUN, column, gain
from helpers.tiny import (
    CPU,
    assert_same_gradients,
    generate,
    groups_for,
    make_engine,
    make_learner,
    naive_logprobs,
    read_rows,
    run_engine,
    save_tiny,
    shaken,
    step_gradients,
    stock_model,
    thorough,
)
from transformers import AutoTokenizer, GenerationConfig

from ramet import UsageError
from ramet.config.run import LoraConfig
from ramet.learner.microbatch import MicroBatchRunner
from ramet.models.loading import load_policy
from ramet.models.saving import locate_model
from ramet.types import Example, GroupSampling

LORA = ["--lora.rank", 4, "--eval.every", 0]
PAIR = ((1, 2, 3), (4, 5, 6))


def scores(policy):
    return MicroBatchRunner(64, torch.float32).logprobs(policy, [Example(*PAIR)], 1.0)[0].float()


def with_adapter(path, weights):
    """peft's own wrapper around a stock model, with the adapter's weights."""
    config = peft.LoraConfig(r=4, lora_alpha=8, target_modules="all-linear")
    wrapped = peft.get_peft_model(stock_model(path), config).eval()
    assert not wrapped.base_model.model.load_state_dict(weights, strict=False).unexpected_keys
    return wrapped


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("kind", ["llama", "gpt2", "lfm2"])
def test_the_gradient_equals_that_of_pefts_own_model(tmp_path, kind):
    path = save_tiny(tmp_path, kind)
    settings = {"lora.rank": 4, "optim.activation_checkpointing": True, "rollout.temperature": 0.8}
    learner = make_learner(path, settings, pack_tokens=24)
    assert learner.policy.fast
    stock = with_adapter(path, shaken(learner.policy)).base_model.model
    groups, plain = groups_for(learner.policy)
    _, [gradients] = step_gradients(learner, groups)
    losses = []
    for group in plain:
        actual = naive_logprobs(stock, [(r["prompt"], r["tokens"]) for r in group], 0.8)
        advantages = naive.group_advantages("grpo", [r["reward"] for r in group])
        losses += [-advantage * row for advantage, row in zip(advantages, actual, strict=True)]
    torch.cat(losses).mean().backward()
    assert_same_gradients(gradients, stock)


def test_reference_teacher_and_critic_share_the_base(llama):
    settings = {"algorithm.name": "ppo", "algorithm.kl": 0.1, "algorithm.distill_weight": 1}
    learner = make_learner(llama, settings | {"lora.rank": 4})
    models = [
        learner.policy,
        *(part.model for part in learner.components if hasattr(part, "model")),
    ]
    held = {p.data_ptr(): p.numel() for model in models for p in model.parameters()}
    adapter = sum(weight.numel() for weight in learner.weights().values())
    assert sum(held.values()) == stock_model(llama).num_parameters() + 4 * adapter + 32 + 1


def test_after_1000_syncs_in_bf16_the_base_is_unchanged_and_the_copy_equals_a_fresh_merge(llama):
    learner = make_learner(llama, {"lora.rank": 4}, mixed=True)
    engine = make_engine(learner.policy.frozen_copy(torch.bfloat16))
    start = copy.deepcopy((learner.policy.state_dict(), engine.policy.state_dict()))
    before = scores(engine.policy)
    for version in range(1000):
        for weight in learner.weights().values():
            weight.add_(0.003 * torch.randn_like(weight))
        engine.update_weights(learner.weights().items())
        if version % 50 == 0:
            run_engine(engine, [PAIR[0]], GroupSampling(1, 1))
    for model, saved in zip((learner.policy, engine.policy), start, strict=True):
        for name, weight in model.state_dict().items():
            assert torch.equal(weight, saved[name]) == ("lora_" not in name)
    fresh = learner.policy.frozen_copy(torch.bfloat16)
    assert run_engine(engine, [PAIR[0]], GroupSampling(4, 9)) == generate(
        fresh, [PAIR[0]], GroupSampling(4, 9)
    )
    [merged] = naive_logprobs(with_adapter(llama, learner.weights()).merge_and_unload(), [PAIR])
    assert (scores(engine.runner.model) - merged).abs().max() < 0.1 * (before - merged).abs().max()


@pytest.mark.parametrize("targets", [[], ["q_proj", "down_proj"]])
def test_an_adapter_generates_from_merged_weights_which_sleep_frees(llama, targets):
    learner = make_learner(llama, {"lora.rank": 4, "lora.targets": targets})
    shaken(learner.policy)
    engine = make_engine(learner.policy)
    [[completion]] = run_engine(engine, [PAIR[0]], GroupSampling(1, 12))
    [wanted] = learner.score([Example(PAIR[0], completion.token_ids)])
    assert completion.logprobs == pytest.approx(wanted.tolist(), abs=1e-4)
    assert not [name for name, _ in engine.runner.model.named_modules() if "lora" in name]
    engine.sleep()
    held = {p.data_ptr() for p in engine.runner.model.parameters() if p.numel()}
    assert held <= {p.data_ptr() for p in learner.policy.parameters()}


def test_the_frozen_base_is_stored_once_in_the_compute_type(llama):
    learner = make_learner(llama, {"lora.rank": 4, "algorithm.kl": 0.1}, mixed=True)
    reference = next(part.model for part in learner.components if hasattr(part, "model"))
    copies = [learner.policy, reference, learner.policy.frozen_copy(torch.bfloat16)]
    base = {
        p.data_ptr(): p for model in copies for n, p in model.named_parameters() if "lora" not in n
    }
    assert sum(p.nbytes for p in base.values()) == 2 * stock_model(llama).num_parameters()
    assert {w.dtype for model in copies[:2] for w in model.weights().values()} == {torch.float32}


@pytest.mark.parametrize("precision", ["fp32", "bf16", thorough("fp16")])
def test_an_adapter_learns(train, precision):
    train(
        *LORA, "--steps", 25, "--rollout.samples", 8, "--precision", precision, "--optim.lr", 0.02
    )
    assert gain(RUN) > 0.2


def test_the_saved_adapter_loads_anywhere_and_can_be_trained_further(train, command, llama):
    train("--lora.rank", 4, "--task.system", "Hello", "--lora.targets", "q_proj,down_proj")
    folder = str(RUN / "model")
    assert not (RUN / "model" / "model.safetensors").exists()
    [wanted] = naive_logprobs(stock_model(folder), [PAIR])
    assert not torch.allclose(wanted, naive_logprobs(stock_model(llama), [PAIR])[0], atol=0.01)
    torch.testing.assert_close(scores(load_policy(folder, CPU)), wanted)
    assert GenerationConfig.from_pretrained(folder).max_new_tokens == 6
    messages = [{"role": "user", "content": "?"}]
    assert "Hello" in AutoTokenizer.from_pretrained(folder).apply_chat_template(
        messages, tokenize=False
    )

    assert command("eval", "run", "--out", "again")[0] == 0
    saved = read_rows(Path("again/rollouts/eval-0.jsonl"))
    assert saved == read_rows(RUN / "rollouts" / "eval-4.jsonl")

    for out, flags, rank in [("further", [], 4), ("merged", ["--lora.rank", 0], 0)]:
        train(
            "--model",
            folder,
            "--out",
            out,
            "--algorithm.kl",
            0.1,
            "--steps",
            2,
            "--task.system",
            "Hello",
            *flags,
        )
        first, second = column("train/kl", Path(out))
        assert first == pytest.approx(0, abs=1e-7)
        assert second > 1e-4
        start = read_rows(Path(out, "rollouts", "eval-0.jsonl"))
        assert [row["response"] for row in start] == [row["response"] for row in saved]
        assert json.loads(Path(out, "run.json").read_text())["resolved"]["lora.rank"] == rank
        assert Path(out, "model", "model.safetensors").exists() == (rank == 0)
    assert (
        "an adapter with 4"
        in train("--model", folder, "--out", "no", "--lora.rank", 8, expect=2)[1]
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("target", ["lm_head", "embed_tokens"])
def test_an_adapter_on_tied_embeddings_merges_to_the_same_model(train, target):
    train(*LORA, "--lora.targets", target, "--model", save_tiny("tied", tie_word_embeddings=True))
    train("--model", "run/model", "--lora.rank", 0, "--steps", 0, "--out", "merged")
    adapted, merged = (naive_logprobs(stock_model(f"{p}/model"), [PAIR]) for p in ("run", "merged"))
    torch.testing.assert_close(merged, adapted)


def test_mistakes_with_adapters_are_explained(train):
    assert "Did you mean 'q_proj'?" in train(*LORA, "--lora.targets", "qproj", expect=2)[1]
    assert "Set lora.rank" in train("--lora.alpha", 8, expect=2)[1]
    assert "peft cannot adapt" in train(*LORA, "--lora.targets", "mlp", expect=2)[1]
    train(*LORA, "--steps", 0, "--model", save_tiny("base"))
    Path("base").rename("moved")
    assert "which is not there" in train("--model", "run/model", "--out", "next", expect=2)[1]


def test_an_adapter_on_experts_merges_to_the_same_model(tmp_path):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    policy = load_policy(save_tiny(tmp_path / "m", "qwen3_moe", **experts), CPU, LoraConfig(rank=2))
    shaken(policy)
    policy.model.save_pretrained(tmp_path / "adapter")
    merged = load_policy(str(tmp_path / "adapter"), CPU)
    torch.testing.assert_close(scores(merged), scores(policy), atol=1e-4, rtol=0)
    assert not [name for name in merged.weights() if "lora" in name]


def test_experts_that_stay_frozen_are_pointed_out(tmp_path, caplog):
    load_policy(save_tiny(tmp_path, "gpt_oss"), CPU, LoraConfig(rank=2))
    assert "experts, so they stay frozen" in caplog.text


@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        ("mamba", {"state_size": 4}),
        (
            "falcon_h1",
            {"mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_d_head": 8, "mamba_d_state": 8},
        ),
    ],
)
def test_the_default_targets_suit_a_mamba_layer(train, tmp_path, kind, sizes):
    path = save_tiny(tmp_path / "m", kind, **sizes)
    train("--model", path, "--lora.rank", 2, "--steps", 1, "--eval.every", 0)
    assert column("train/grad_norm")[0] > 0
    assert column("train/logprob_gap")[0] < 1e-3


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("gpt_oss", {"target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]}),
        ("llama", {"target_modules": [], "target_parameters": ["q_proj.weight"]}),
        ("llama", {"init_lora_weights": "pissa", "trainable_token_indices": [2, 5]}),
    ],
)
def test_a_peft_model_has_its_own_logprobs_and_gradients(tmp_path, kind, options):
    base = stock_model(save_tiny(tmp_path / "m", kind))
    model = peft.get_peft_model(
        base, peft.LoraConfig(r=2, **{"init_lora_weights": False} | options)
    )
    policy = load_policy(locate_model(model, tmp_path / "stored"), CPU, LoraConfig())
    [wanted], [pack] = naive_logprobs(model, [PAIR]), policy.packs([Example(*PAIR)], 64)
    logprobs = policy(pack).logprobs[:, 0]
    torch.testing.assert_close(logprobs, wanted, atol=1e-4, rtol=0)
    (logprobs.sum() + wanted.sum()).backward()
    named = policy.model.named_parameters()
    assert_same_gradients({name: p.grad for name, p in named if p.requires_grad}, base)


@pytest.mark.parametrize("state", ["merged", "another is active"])
def test_a_peft_model_that_does_not_compute_what_it_would_store_is_refused(llama, tmp_path, state):
    model = peft.get_peft_model(stock_model(llama), peft.LoraConfig(r=2))
    if state == "merged":
        model.merge_adapter()
    else:
        model.add_adapter("other", peft.LoraConfig(r=2))
        model.set_adapter("other")
    with pytest.raises(UsageError, match="named `default`, and unmerged"):
        locate_model(model, tmp_path)
