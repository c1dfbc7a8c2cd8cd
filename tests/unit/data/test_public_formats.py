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
MMLU_PRO = 'Think step by step and then finish your answer with "the answer is (X)".'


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
        *(
            ("choice", {"question": f"{ask}\nA. x\nB. y\nC. z", "answer": "B"}, response, correct)
            for ask, response, correct in [
                (MMLU_PRO, "Think.\nThe answer is (B).", True),
                (MMLU_PRO, "So the answer is **(B) y**. I checked.\nThis answer is safe.", True),
                (MMLU_PRO, "The answer is (B). No, the answer is (C).", False),
                (MMLU_PRO, "The answer is (B) or (C).", False),
                ("Which?", "The answer is (B).", False),
                (
                    'End with "The best answer is [the_answer_letter]".',
                    "The best answer is B",
                    True,
                ),
                ('Give only the letter, e.g., "answer": "C".', '{"answer": "B"}', True),
                ('Finish with "Verdict: X".', "Verdict: B", True),
                ("Reply in the format [[X]].", "[[A]]? No: [[B]]", True),
                ("Put your answer in <final> tags.", "<final>B</final>", True),
            ]
        ),
        ("gsm8k", {"system": MMLU_PRO, "answer": "18"}, "The answer is (18).", True),
        ("math", {"system": MMLU_PRO, "answer": "2"}, "The answer is $2$.", True),
        ("math", {"system": MMLU_PRO, "answer": "2"}, "The answer is even.\n\\boxed{2}", True),
        (
            "math",
            {"question": "Its age is X, so the answer is N.", "answer": "2"},
            "age is 2",
            False,
        ),
        ("math", {"answer": "12"}, r"\boxed{S_{\triangle PQR}=12}", True),
        ("math", {"answer": "12"}, r"\boxed{S_{\triangle PQR}=13}", False),
        ("math", {"answer": "30"}, r"\boxed{m\angle A=30^\circ}", True),
        *(
            ("math", {"answer": gold}, rf"\boxed{{{answer}}}", correct)
            for gold, answer, correct in [
                ("7ft", "7 ft", True),
                ("7ft", r"7\text{ ft}", True),
                ("7cm^2", "7", True),
                ("7ft", "7 cm", False),
                ("7ft", "8 ft", False),
                ("2mg", "2", False),
                ("1\xa0200", "1200", True),
                ("2,5", "2.5", True),
                ("2, 5", "2.5", False),
            ]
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
    ("task", "row", "question", "answer"),
    [
        (
            "choice",
            {"passage": None, "question": "Even?", "options": ["(A)3", "(B)8"], "label": "B"},
            "Even?\n\nA: 3\nB: 8",
            "B",
        ),
        ("math", {"question": "So?", "final_answer": "2x"}, "So?", "2x"),
        (
            "gsm8k",
            {"prompt": [{"from": "user", "value": "So?"}], "final_answer": "23"},
            "So?",
            "23",
        ),
        (
            "gsm8k",
            {"conversations": [{"from": "human", "value": "So?"}, {"from": "gpt", "value": "7"}]},
            "So?",
            "7",
        ),
    ],
)
def test_a_null_column_gives_way_and_sharegpt_is_a_conversation(read, task, row, question, answer):
    null = {} if "conversations" in row else {"answer": None}
    [problem], _ = read([row | null], task)
    assert (problem["question"], problem["answer"]) == (question, answer)


def test_one_missing_answer_is_not_taken_from_another_column(command):
    rows = [{"question": "So?", "answer": answer, "label": 1} for answer in (None, 5)]
    path = write_rows(Path("a.jsonl"), rows)
    assert (
        "line 1: `answer` is None" in command("data", "--task.name=math", "--task.train", path)[2]
    )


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
    converted = list(arrow_rows(batches, lambda batch, _, new: batch.take(new).to_pylist()))
    assert converted == rows
    assert len({*map(id, converted)}) == len({*map(repr, rows)})


def test_a_repeated_problem_is_read_once_and_counts_once(train, command, monkeypatch):
    rows = [
        {"question": f"{i}?", "answer": i % 2, "index": i + 6 * n}
        for n in range(8)
        for i in range(6)
    ]
    Path("reward.py").write_text("score = lambda r, p: p['answer']")
    intervals = []
    for name, listed in [("once", rows[:6]), ("often", rows)]:
        train("--task.eval", write_rows(Path(f"{name}.jsonl"), listed), "--steps", 0, "--out", name)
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
