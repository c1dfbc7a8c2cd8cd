"""A reward model is loaded once, and scores in batches."""

from pathlib import Path

import pytest
import torch
from helpers.runs import RUN
from helpers.tiny import make_tokenizer, read_rows, save_reward_model
from transformers import AutoModelForSequenceClassification, LlamaForSequenceClassification


def test_beside_a_function_in_workers_it_scores_each_group_in_one_pass(train, monkeypatch):
    judge, passes = save_reward_model(Path("judge")), []
    forward = LlamaForSequenceClassification.forward

    def watched(model, **inputs):
        passes.append((id(model), len(inputs["input_ids"])))
        return forward(model, **inputs)

    with monkeypatch.context() as patch:
        patch.setattr(LlamaForSequenceClassification, "forward", watched)
        flags = ["--task.workers", 8, "--steps", 2, "--eval.every", 0]
        err = train("--task.reward", "reward.py:score", judge, *flags)[1]
    assert err.count("Loading the reward model") == 1
    assert passes == [(passes[0][0], 4)] * 6
    model, tokenizer = AutoModelForSequenceClassification.from_pretrained(judge), make_tokenizer()
    model.config.pad_token_id = tokenizer.eos_token_id
    for row in read_rows(RUN / "rollouts" / "train-2.jsonl"):
        ids = tokenizer.encode(f"{row['prompt']}{row['response']}<eos>", add_special_tokens=False)
        wanted = model(torch.tensor([ids])).logits.item()
        assert list(row["rewards"]) == ["score", "judge"]
        assert row["rewards"]["judge"] == pytest.approx(wanted, abs=1e-4)


def test_a_language_model_is_refused_as_one(train, llama):
    assert "is no reward model" in train("--task.reward", llama, expect=2)[1]
