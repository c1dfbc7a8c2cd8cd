"""A merged export is the policy that was trained."""

import torch
from helpers.experts import save_mixture
from helpers.tiny import CPU, naive_logprobs, save_tiny, stock_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import ramet
from ramet.config.run import LoraConfig
from ramet.models.loading import load_policy
from ramet.types import Example

IDS = torch.tensor([[5, 6, 7, 8]])


def test_an_adapter_is_merged_into_the_4_bit_base_that_it_was_trained_on(train, tmp_path):
    base = save_tiny(tmp_path / "base", hidden_size=64, intermediate_size=128, head_dim=16)
    flags = ["--lora.rank", 4, "--lora.quantize", "nf4", "--eval.every", 0, "--steps", 1]
    train("--model", base, *flags)
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    wanted = AutoModelForCausalLM.from_pretrained("run/model", quantization_config=nf4).train()
    merged = stock_model(ramet.export("run", "merged", merge=True))
    torch.testing.assert_close(merged(IDS).logits, wanted(IDS).logits, atol=1e-3, rtol=0)
    assert not torch.allclose(merged(IDS).logits, stock_model("run/model")(IDS).logits, atol=0.01)


def test_experts_are_rounded_as_they_were_in_training(train, tmp_path):
    flags = ["--lora.rank", 4, "--lora.quantize", "nf4", "--eval.every", 0, "--steps", 1]
    train("--model", save_mixture(tmp_path / "base"), *flags)
    trained, pair = load_policy("run/model", CPU, LoraConfig(quantize="nf4")), ((5, 6), (7, 8, 9))
    [pack] = trained.packs([Example(*pair)], 64)
    [merged] = naive_logprobs(stock_model(ramet.export("run", "merged", merge=True)), [pair])
    torch.testing.assert_close(merged, trained(pack).logprobs[:, 0], atol=1e-3, rtol=0)
