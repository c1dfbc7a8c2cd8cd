"""Greedy decoding and further temperatures, and what they say of a gain."""

from pathlib import Path
from statistics import fmean

import pytest
import torch
from helpers.runs import RUN, contents
from helpers.tiny import read_rows, stock_model
from transformers import AutoTokenizer

import ramet
from ramet.metrics.sharpening import measure_sharpening
from ramet.types import Stage


def stage(correct, by_temperature=()):
    """`correct` has the verdicts of each problem's responses."""

    def rows(table):
        return [
            {"group": i, "problem": f"p{i}", "correct": bool(verdict), "reward": verdict}
            for i, verdicts in enumerate(table)
            for verdict in verdicts
        ]

    tables = {key: rows(table) for key, table in dict(by_temperature).items()}
    return Stage("", {"problems": len(correct)}, rows(correct), tables)


def test_a_model_that_only_grew_surer_has_no_gain_left():
    greedy = [[1]] * 60 + [[0]] * 40
    before = stage([[1, 0]] * 60 + [[0, 0]] * 40, {0.0: greedy})
    found = measure_sharpening(before, stage([[1, 1]] * 60 + [[0, 0]] * 40, {0.0: greedy}))
    assert (found.gain.mean, found.left.mean, found.greedy.mean) == pytest.approx((0.3, 0, 0))
    assert "may explain the whole gain" in found.describe()
    learned = measure_sharpening(before, stage([[1, 1]] * 100, {0.0: [[1]] * 100}))
    assert (learned.gain.mean, learned.left.mean) == pytest.approx((0.7, 0.4))
    assert "may explain" not in learned.describe()


@pytest.mark.parametrize(
    ("cooler", "best", "left"), [([1, 1, 1, 0], 0.5, 0.25), ([0] * 4, None, 0.5)]
)
def test_the_best_temperature_need_not_be_greedy(cooler, best, left):
    before = stage([[1, 0]] * 9, {0.0: [[0]] * 9, 0.5: [cooler] * 9})
    found = measure_sharpening(before, stage([[1, 1]] * 9))
    assert (found.best_temperature, found.left.mean, found.greedy) == (best, left, None)
    assert measure_sharpening(stage([[1, 0]] * 9), before) is None


def test_the_first_and_last_evaluation_decode_as_stock_transformers_does(train, llama):
    out, _ = train()
    history = read_rows(RUN / "metrics.jsonl")
    assert [row["step"] for row in history if "eval/greedy" in row] == [0, 4]
    assert "pass@1 has changed by" in out
    for step, path in ((0, llama), (4, RUN / "model")):
        rows = read_rows(RUN / "rollouts" / "temperature" / "0" / f"eval-{step}.jsonl")
        assert len(rows) == history[step]["eval/problems"]
        assert history[step]["eval/greedy"] == fmean(row["correct"] for row in rows)
        model, tokenizer = stock_model(path), AutoTokenizer.from_pretrained(llama)
        for row in rows:
            prompt = torch.tensor([tokenizer.encode(row["prompt"], add_special_tokens=False)])
            reply = model.generate(prompt, do_sample=False, max_new_tokens=6)[0, prompt.shape[1] :]
            assert row["response"] == tokenizer.decode(reply, skip_special_tokens=True)


def test_further_temperatures_change_nothing_else_and_equal_separate_evaluations(train, command):
    train("--eval.temperatures", "0.3,0.7")
    train("--eval.greedy", "false", "--out", "plain")
    (rows, _, weights), (plain_rows, _, plain_weights) = contents(RUN), contents(Path("plain"))
    assert weights == plain_weights
    assert all(
        plain.items() < row.items() for row, plain in zip(rows[::4], plain_rows[::4], strict=True)
    )
    cool = ramet.evaluate(RUN, overrides={"eval.temperature": 0.3, "eval.temperatures": []})
    assert cool.metrics["eval/reward"] == rows[-1]["eval/temperature/0.3/reward"]
    assert cool.metrics["eval/reward"] != rows[-1]["eval/reward"]
    metrics = ramet.evaluate(RUN, base=True).metrics
    starts = ["pass@1", "greedy", "temperature/0.3/pass@1", "temperature/0.7/pass@1"]
    best = max(metrics[f"base/{name}"] for name in starts)
    assert metrics["change/left/pass@1"] == pytest.approx(metrics["eval/pass@1"] - best)
    assert "pass@1, temperature 0.7" in command("eval", RUN)[1]


def test_a_run_that_a_callback_ends_at_an_evaluation_has_its_greedy_score(train_objects):
    class Stop(ramet.Callback):
        def on_evaluate(self, event):
            if event.step == 2:
                event.stop()

    result = train_objects(callbacks=[Stop()])
    assert (result.metrics["step"], "eval/greedy" in result.metrics) == (2, True)


def test_a_reward_that_needs_several_responses_does_not_end_the_run(train_objects):
    def accuracy(completions, **_):
        return [float(text > completions[1]) for text in completions]

    result = train_objects(reward_funcs=accuracy)
    assert (result.metrics["step"], "eval/greedy" in result.metrics) == (4, False)
