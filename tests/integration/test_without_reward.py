"""The algorithms that need no reward: sft and distill."""

from pathlib import Path

import pytest
import torch
from helpers.runs import RUN, column, contents
from helpers.tiny import make_tokenizer, naive_logprobs, save_tiny, stock_model, write_rows


@pytest.fixture
def run(command, llama):
    rows = [{"prompt": f"{i}?", "completion": " ok" + "!" * i} for i in range(4)]
    flags = ["--model", llama, "--task.train", write_rows(Path("rows.jsonl"), rows), "--out", "run"]
    flags += ["--rollout.prompts", 4, "--rollout.max-tokens", 6, "--optim.lr", 1e-2]

    def ramet(verb, *more, expect=0):
        code, out, err = command(verb, *flags, *more)
        assert code == expect, err + out
        return out + err

    return ramet


def test_sft_is_the_cross_entropy_of_the_completions_and_resumes(run, llama, command):
    flags = ["--algorithm.name", "sft", "--rollout.temperature", 0.5]
    assert "A solution" in run("check", *flags)
    for steps in (5, 12):
        assert "Warning" not in run("train", *flags, "--steps", steps)
    run("train", *flags, "--steps", 12, "--out", "whole")
    assert contents(RUN) == contents(Path("whole"))
    texts = [(f"<bos>[user]{i}?<eos>[assistant]", " ok" + "!" * i + "<eos>") for i in range(4)]
    pairs = [make_tokenizer()(list(pair), add_special_tokens=False)["input_ids"] for pair in texts]
    stock = stock_model(llama)
    loss = -torch.cat(naive_logprobs(stock, pairs)).mean()
    loss.backward()
    norm = torch.cat([own.grad.flatten() for own in stock.parameters()]).norm()
    assert column("train/loss")[0] == pytest.approx(loss.item(), rel=1e-5)
    assert column("train/grad_norm")[0] == pytest.approx(norm.item(), rel=1e-4)
    assert column("train/loss")[-1] < 0.3 * loss.item()
    assert "Nothing says how these problems are graded" in command("eval", "run")[2]
    assert "  |  ok" in command("show", "run")[1]
    assert command("export", "run", "--out", "model")[0] == 0


def test_sft_with_a_grader_is_evaluated(train):
    out = train("--algorithm.name", "sft", "--steps", 2)[0]
    assert ("step 2" in out, "RL" in out) == (True, False)


def test_distill_moves_toward_its_teacher(run):
    teacher = save_tiny(Path("teacher").absolute(), initializer_range=0.4, num_hidden_layers=1)
    flags = ["--algorithm.name", "distill", "--teacher.model", teacher]
    assert "100% of the groups" in run("check", *flags)
    run("train", *flags, "--steps", 12)
    assert column("train/hinted") == [0] * 12
    assert sum(column("train/loss")[-3:]) < 0.9 * sum(column("train/loss")[:3])


def test_mistakes_are_explained(run):
    assert "distill needs a teacher" in run("train", "--algorithm.name", "distill", expect=2)
    assert "are graded" in run("train", "--task.name", "ungraded", expect=2)
    write_rows(Path("rows.jsonl"), [{"prompt": "a", "completion": "b"}, {"prompt": "c"}])
    assert "rows:2 has none" in run("train", "--algorithm.name", "sft", expect=2)
    write_rows(Path("rows.jsonl"), [{"prompt": "a", "output": "b" * n} for n in (1, 600)])
    assert "reads 512 at most" in run("train", "--algorithm.name", "sft", expect=2)
    assert not RUN.exists()
