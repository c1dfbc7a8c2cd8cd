"""Rows in the forms that public data sets have. The rows themselves are made up."""

import json
import os
import random
from pathlib import Path

import pyarrow as pa
import pytest
from helpers.tiny import read_rows, write_rows

from ramet.data.readers import arrow_rows
from ramet.tasks.qa import QATask

DAPO = "The last line of your response should be of the form Answer: $Answer.\n\n{}"


def verl(question, gold, source="math_dapo", **more):
    prompt = [{"role": "user", "content": question}]
    return {"data_source": source, "prompt": prompt, "reward_model": {"ground_truth": gold}, **more}


@pytest.fixture
def read(command):
    """The problems of some rows, or of a table's text, and what was said of them."""

    def run(rows, task, *flags):
        path = Path("a.csv" if isinstance(rows, str) else "a.jsonl")
        path.write_text(rows if isinstance(rows, str) else "\n".join(map(json.dumps, rows)))
        code, out, err = command(
            "data", "--task.name", task, "--task.train", path, "--task.holdout", 0, *flags
        )
        assert code == 0, err
        return [json.loads(line) for line in out.splitlines()], err

    return run


@pytest.mark.parametrize(
    ("task", "row", "response", "correct"),
    [
        ("math", verl(DAPO.format("So?"), "34"), "Well.\nAnswer: 34", True),
        ("math", verl(DAPO.format("So?"), "34", "aime"), "**Answer:** $\\boxed{34}$.", True),
        ("math", verl(DAPO.format("So?"), "34"), "Answer: 34\nNo.\nAnswer: 35", False),
        ("math", verl(DAPO.format("So?"), "34"), "<think>Answer: 34", False),
        ("math", verl("So? Box it: \\boxed{}.", "34"), "Answer: 34", False),
        ("math", verl("So? Use <answer> tags.", "1/2"), "<answer>0.5</answer>", True),
        ("gsm8k", verl(DAPO.format("So?"), "34", "gsm8k"), "Answer: 34", True),
        (
            "choice",
            {"question": "End with Answer: X.\nA: x\nB: y", "answer": "B"},
            "Answer: B",
            True,
        ),
        ("math", {"answer": ["2"]}, "\\boxed{2}", True),
        ("math", {"answer": '["$\\\\frac{1}{2}$"]'}, "\\boxed{0.5}", True),
        ("math", {"answer": "[1, 2]"}, "\\boxed{1 \\le x \\le 2}", True),
        ("gsm8k", {"answer": "1e5"}, "#### 100,000", True),
        ("gsm8k", {"answer": "[18]"}, "#### 1.8 \\times 10^1", True),
        ("math", {"answer": "2"}, "[THINK]\\boxed{2}", False),
        ("math", {"answer": "2"}, "[THINK]\\boxed{3}[/THINK]\\boxed{2}", True),
        (
            "gsm8k",
            {"answer": "2"},
            "<|channel|>analysis #### 3 <|channel|>final<|message|>#### 2",
            True,
        ),
    ],
)
def test_an_answer_is_read_in_the_form_that_its_prompt_asks_for(
    command, task, row, response, correct
):
    code, out, err = command(
        "grade", task, write_rows(Path("a.jsonl"), [row | {"response": response}])
    )
    assert code == 0, err
    assert json.loads(out)["correct"] == correct


@pytest.mark.parametrize(
    "rows",
    [
        [{"question": "So?", "options": ["A)5", "B)6", "C)7"], "correct": "B"}],
        [{"question": "So?", "options": "a ) 5 , b ) 6 , c ) 7", "correct": "b"}],
        [{"question": "So?", "choices": "(A) 5 (B) 6 (C) 7", "answer": "B"}],
        [{"question": "So?", "choices": "5\n6\n7", "answer": "B"}],
        "So?,5,6,7,B\n",
    ],
)
def test_options_as_benchmarks_store_them(read, rows):
    [problem], _ = read(rows, "choice")
    assert (problem["question"], problem["answer"]) == ("So?\n\nA: 5\nB: 6\nC: 7", "B")


def test_a_right_answer_among_wrong_ones_is_not_always_first(read):
    header = "Question,Correct Answer,Incorrect Answer 1,Incorrect Answer 2,Incorrect Answer 3\n"
    problems, _ = read(header + "".join(f"Q{i}?,yes,no,never,nor\n" for i in range(30)), "choice")
    assert all(f"{problem['answer']}: yes" in problem["question"] for problem in problems)
    assert {problem["answer"] for problem in problems} == set("ABCD")


@pytest.mark.parametrize(
    ("row", "warning"),
    [
        ({"Body": "Ann has 3.", "Question": "How many?", "Answer": 3}, "'Body' is not shown"),
        ({"question": "So?", "answer": 3, "tools": [{"name": "add"}]}, "'tools' is not shown"),
        ({"question": "Halve \frac{6}{1}.", "answer": 3}, "a LaTeX command with one backslash"),
    ],
)
def test_what_the_model_will_not_see_is_pointed_out(read, row, warning):
    assert warning in read([row], "gsm8k")[1]
    if "Body" in row:
        assert "Warning" not in read([row], "gsm8k", "--task.prompt", "{Body} {Question}")[1]


def test_a_cell_that_only_looks_odd_is_read(read):
    problems, _ = read("question,answer,category\nSum?,Total,Total\nAnd?, 5,x\n", "math")
    assert [(p["answer"], p["category"]) for p in problems] == [("Total", "Total"), ("5", "x")]


def test_bad_rows_can_be_left_out_and_counted(read, command):
    text = "question,answer\nA?,1\nB?,\nC, or?,3\nD?,3-Apr\nE?,5\n"
    problems, err = read(text, "gsm8k", "--task.skip-bad-rows", "true")
    assert [problem["id"] for problem in problems] == ["a:1", "a:5"]
    assert "Left out 3 rows that cannot be used. The first is a.csv, line 3" in err
    flags = ["--task.train", "a.csv", "--task.name"]
    assert "set task.skip_bad_rows" in command("data", *flags, "gsm8k")[2]
    assert (
        "No row can be used"
        in command("data", *flags, "countdown", "--task.skip-bad-rows", "true")[2]
    )


def test_a_verl_row_needs_no_gold_under_ones_own_reward(read):
    Path("r.py").write_text("score = lambda r, p: 1")
    row = verl("So?", None) | {"reward_model": {"style": "model"}}
    assert read([row], "auto", "--task.reward", "r.py:score")[0][0]["question"] == "So?"


def test_responses_come_through_a_pipe(command):
    out, into = os.pipe()
    os.write(into, b'{"response": "#### 1", "answer": 1}\n')
    os.close(into)
    assert json.loads(command("grade", "gsm8k", f"/dev/fd/{out}")[1])["correct"]


def test_repeated_rows_of_arrow_are_one_object_and_different_ones_are_not():
    rng, texts = random.Random(0), ["", "a", "1:a", "-", None]

    def cell():
        return rng.choice([None, [{"a": rng.choice(texts)} for _ in range(rng.randrange(3))]])

    rows = [
        {"x": rng.choice(texts), "y": cell(), "z": rng.choice([None, 0.1, 1.0])}
        for _ in range(3000)
    ]
    batches = pa.Table.from_pylist(rows).to_batches(700)
    found = list(arrow_rows(batches, lambda batch, _, new: batch.take(new).to_pylist()))
    assert found == rows
    assert len({*map(id, found)}) == len({*map(repr, rows)})


def test_a_repeated_problem_is_read_once_and_counts_once(train, command, monkeypatch):
    rows = [
        {"question": f"{i}?", "answer": i % 2, "index": i + 6 * n}
        for n in range(8)
        for i in range(6)
    ]
    Path("reward.py").write_text("score = lambda r, p: p['answer']")
    intervals = []
    for name, own in [("once", rows[:6]), ("often", rows)]:
        train("--task.eval", write_rows(Path(f"{name}.jsonl"), own), "--steps", 0, "--out", name)
        [row] = read_rows(Path(name, "metrics.jsonl"))
        intervals.append([row[f"eval/{key}"] for key in ("problems", "pass_low@1", "pass_high@1")])
    assert intervals[0] == intervals[1]
    seen = []
    monkeypatch.setattr(QATask, "read", lambda task, row: seen.append(row) or row)
    write_rows(Path("rows.jsonl"), rows[:6] * 8)
    assert (len(command("data", "my.toml", "--task.holdout", 0)[1].splitlines()), len(seen)) == (
        48,
        6,
    )
