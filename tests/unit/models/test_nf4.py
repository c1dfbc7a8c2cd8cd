"""A frozen base in 4 bits, and AdamW's moments in 8."""

from pathlib import Path

import pytest
import torch
from helpers.runs import RUN, column, contents, gain
from helpers.tiny import (
    CPU,
    assert_same_gradients,
    generate,
    naive_logprobs,
    read_rows,
    save_tiny,
    shaken,
    stock_model,
    thorough,
)
from peft import LoraConfig as PeftConfig
from safetensors.torch import load_file
from scipy.stats import norm

from ramet.config.run import LoraConfig
from ramet.models.loading import load_policy
from ramet.models.nf4 import Nf4Linear
from ramet.types import Example, GroupSampling

NF4 = ["--lora.rank", 4, "--lora.quantize", "nf4"]
SIZES = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 16}


def naive_nf4(weight):
    """Each block of 64 is scaled to [-1, 1], and rounded to QLoRA's 16 quantiles of a normal."""
    top = 1 - (1 / 32 + 1 / 30) / 2
    sides = [norm.ppf(torch.linspace(top, 0.5, count + 1)[:-1]) for count in (8, 7)]
    levels = torch.tensor([*sides[0], 0, *-sides[1]], dtype=torch.float32) / float(sides[0][0])
    blocks = weight.view(-1, 64)
    scale = blocks.abs().amax(1, keepdim=True)
    nearest = ((blocks / scale)[..., None] - levels).abs().argmin(-1)
    return (levels[nearest] * scale).view_as(weight)


@pytest.fixture
def path(tmp_path):
    return save_tiny(tmp_path / "model", "qwen2", **SIZES)


def test_logprobs_and_gradients_are_those_of_a_stock_model_with_rounded_weights(path):
    policy = load_policy(path, CPU, LoraConfig(rank=4, quantize="nf4"))
    assert policy.fast
    stock = stock_model(path)
    for layer in stock.model.layers.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.data = naive_nf4(layer.weight.data)
    stock.add_adapter(PeftConfig(r=4, lora_alpha=8, target_modules="all-linear"))
    assert not stock.load_state_dict(shaken(policy), strict=False).unexpected_keys
    [group] = generate(policy, [[1, 5, 6, 7]], GroupSampling(4, 10))
    pairs = [((1, 5, 6, 7), completion.token_ids) for completion in group]
    wanted = torch.cat(naive_logprobs(stock, pairs))
    assert [x for c in group for x in c.logprobs] == pytest.approx(wanted.tolist(), abs=1e-3)
    wanted.sum().backward()
    for pack in policy.packs([Example(*pair) for pair in pairs], 64):
        policy(pack).logprobs.sum().backward()
    named = policy.model.named_parameters()
    assert_same_gradients({name: p.grad for name, p in named if p.requires_grad}, stock)


def test_every_copy_shares_one_base_of_half_a_byte_a_weight(path):
    policy = load_policy(path, CPU, LoraConfig(rank=4, quantize="nf4"), dtype=torch.bfloat16)
    copies = [policy, policy.trained_copy(), policy.frozen_copy(torch.bfloat16)]
    layers = [
        layer for model in copies for layer in model.modules() if isinstance(layer, Nf4Linear)
    ]
    held = {id(layer.quantized): layer.quantized.packed.nbytes for layer in layers}
    matrices = [w for w in stock_model(path).model.layers.parameters() if w.ndim == 2]
    assert sum(held.values()) == sum(weight.numel() for weight in matrices) / 2


@pytest.mark.parametrize("precision", ["bf16", thorough("fp32")])
def test_an_adapter_on_it_learns_resumes_and_is_evaluated_on_it(train, command, path, precision):
    flags = [*NF4, "--model", path, "--precision", precision, "--rollout.samples", 8]
    for steps in (10, 20):
        train(*flags, "--eval.every", 10, "--checkpoint.every", 0, "--steps", steps)
    assert gain(RUN) > 0.2
    assert max(column("train/logprob_gap")) < 0.1
    assert command("eval", "run", "--out", "again")[0] == 0
    again = read_rows(Path("again/rollouts/eval-0.jsonl"))
    assert again == read_rows(RUN / "rollouts" / "eval-20.jsonl")


def test_8_bit_moments_learn_and_resume_exactly(train, path):
    flags = ["--model", path, "--optim.states", "8bit", "--eval.every", 0, "--checkpoint.every", 0]
    train(*flags, "--steps", 16, "--out", "whole")
    for steps in (8, 16):
        train(*flags, "--steps", steps)
    assert gain(RUN) > 0.2
    assert contents(RUN) == contents(Path("whole"))
    moments = load_file(RUN / "checkpoints" / "step-16" / "optimizer.safetensors")
    assert moments["model.layers.0.mlp.up_proj.weight.state1"].dtype == torch.uint8
    assert moments["model.embed_tokens.weight.exp_avg"].dtype == torch.float32


def test_mistakes_are_explained(train, monkeypatch):
    assert "Set lora.rank" in train("--lora.quantize", "nf4", expect=2)[1]
    assert (
        "cannot be sharded" in train("--optim.states", "8bit", "--cluster.workers", 2, expect=2)[1]
    )
    monkeypatch.setattr("ramet.errors.find_spec", lambda name: None)
    assert 'pip install ".[bitsandbytes]"' in train(*NF4, expect=2)[1]
