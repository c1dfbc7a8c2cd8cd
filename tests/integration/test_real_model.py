"""A few checks on SmolLM2-135M-Instruct, which is downloaded on first use."""

from pathlib import Path

import pytest
import torch
from helpers.tiny import read_rows, stock_model
from transformers import AutoTokenizer

pytestmark = pytest.mark.real_model


def test_a_short_quickstart_learns_the_format_and_saves_a_usable_model(command):
    flags = ["--warmstart.steps", 6, "--warmstart.batch", 4, "--rollout.prompts", 4]
    flags += ["--checkpoint.keep", 0, "--precision", "fp32"]
    code, _, err = command(
        "train", "quickstart", "--steps", 1, "--eval.problems", 4, "--out", "run", *flags
    )
    assert code == 0, err
    assert "optim.warmup" in err
    start, step = read_rows(Path("run/metrics.jsonl"))
    assert start["eval/reward/format"] > start["base/reward/format"] + 0.3
    assert step["train/logprob_gap"] < 1e-4
    assert step["train/grad_norm"] > 0

    tokenizer, model = AutoTokenizer.from_pretrained("run/model"), stock_model("run/model")
    inputs = tokenizer(
        read_rows(Path("run/rollouts/eval-1.jsonl"))[0]["prompt"], return_tensors="pt"
    )
    with torch.no_grad():
        tokens = model.generate(**inputs, do_sample=False)[0]
    assert tokenizer.decode(tokens).endswith("</answer><|im_end|>")
