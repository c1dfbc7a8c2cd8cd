"""`ramet.grader` in the user's own code."""

import json
import multiprocessing
import pickle
from pathlib import Path

import numpy as np
import psutil
import pytest
from helpers.runs import assert_all_end
from helpers.tiny import read_rows, write_rows

import ramet
from ramet.execution.fingerprint import fingerprint
from ramet.trl import GRPOConfig, GRPOTrainer

CASES = [case for path in Path(__file__).parent.glob("grader_*.jsonl") for case in read_rows(path)]
VERDICT = ("rewards", "reward", "correct", "parsed", "answer", "feedback")
OPTIONS = "Which?\nA: iron\nB: neon"


def verl(prompt, gold):
    return {"prompt": [{"role": "user", "content": prompt}], "reward_model": {"ground_truth": gold}}


@pytest.mark.parametrize("name", ["countdown", "gsm8k", "math", "choice"])
def test_it_grades_the_labelled_cases(name):
    grade = ramet.grader(name)
    cases = [case for case in CASES if case["task"] == name]
    assert [
        case for case in cases if grade(case["response"], case).correct != case["correct"]
    ] == []


@pytest.mark.parametrize(
    ("name", "right", "wrong", "problem"),
    [
        ("gsm8k", "#### 1200", "#### 12", "1,200"),
        ("gsm8k", "#### 18", "#### 1", np.int64(18)),
        ("gsm8k", "#### 18", "#### 1", {"Problem": "So?", "answer": None, "solution": "#### 18"}),
        ("gsm8k", "#### 18", "#### 1", {"answer": 18, "target": 1}),
        ("gsm8k", "Answer: 18", "Answer: 1", verl("End with a line Answer: N", "18")),
        ("gsm8k", "#### 18", "#### 1", {"reward_model": json.dumps({"ground_truth": 18})}),
        (
            "gsm8k",
            "#### 18",
            "#### 1",
            dict.fromkeys(["group", "response", "rewards", "correct"], 0)
            | {"answer": "1", "ground_truth": "18"},
        ),
        ("math", r"\boxed{2\sqrt2}", r"\boxed{\sqrt2}", r"\sqrt{8}"),
        ("choice", "<answer>B</answer>", "<answer>A</answer>", "B"),
        ("choice", "<answer>B</answer>", "<answer>A</answer>", verl(OPTIONS, "neon")),
        ("countdown", "<answer>2*3</answer>", "<answer>2+3</answer>", {"nums": "2 3", "target": 6}),
        (
            "countdown",
            "<answer>2*3</answer>",
            "<answer>2+3</answer>",
            verl("So?", {"numbers": np.array([2, 3]), "target": 6}),
        ),
        ("gym:leg_counting", "<answer>8</answer>", "<answer>4</answer>", "8"),
    ],
)
def test_a_problem_in_any_usual_form(name, right, wrong, problem):
    grade = ramet.grader(name)
    assert [grade(text, problem) for text in (right, wrong, "No idea.")] == [1, 0.1, 0]


def test_a_grade_is_a_number_that_keeps_its_verdict_between_processes():
    grade = pickle.loads(pickle.dumps(ramet.grader("gsm8k")("#### 17", 18)))
    assert (2 * grade, json.dumps(grade), grade.correct, grade.answer) == (0.2, "0.1", False, "17")


def test_settings_name_a_column_and_a_form_of_answer():
    grade = ramet.grader("gsm8k", columns={"answer": "Antwort"}, prompt="End with Answer: N")
    assert grade("Answer: 3", {"antwort": 3, "answer": 4}).correct


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ramet.grader("gsm8"), "Did you mean 'gsm8k'"),
        (lambda: ramet.grader("custom"), "no built-in grader"),
        (lambda: ramet.grader("gym:leg_countin"), "Did you mean 'leg_counting'"),
        (lambda: ramet.grader("cipher", options={"count": 0}), "task.options.count"),
        (lambda: ramet.grader("math", reward="my.py:f"), "has no 'reward'"),
        (lambda: ramet.grader("gsm8k")({"answer": 1}, "#### 1"), "Give its text"),
        (lambda: ramet.grader("gsm8k")("", {"question": "So?"}), "no column 'answer'"),
        (lambda: ramet.grader("gsm8k")("", "Because"), "should be one number"),
        (lambda: ramet.grader("gsm8k")("", {"gold": 1, "label": 2}), "could each be the answer"),
        (lambda: ramet.grader("countdown")("", 6), "no column 'nums'"),
        (lambda: ramet.grader("gym:word_ladder")("", "A,B"), "no column 'metadata'"),
    ],
)
def test_a_mistake_is_refused(call, message):
    with pytest.raises(ramet.UsageError, match=message):
        call()


def verdicts(rows):
    return [[row[name] for name in VERDICT] for row in rows]


REWARDS = """
import psutil, ramet

math = ramet.grader("math")

def by_hand(response, problem):
    grade = math(response, problem)
    assert not psutil.Process().children(), "each worker has started sympy again"
    return grade
"""


@pytest.mark.parametrize("name", ["math", "by_hand"])
def test_in_workers_it_gives_the_tasks_verdicts_and_leaves_no_process(command, name):
    answers = [r"2\sqrt2", r"\sqrt2", r"2^{3/2}", "x"]
    responses = [*(rf"\boxed{{{answer}}}" for answer in answers), r"Answer: \sqrt{2}^3", "No."]
    rows = [
        {"question": "So?", "answer": r"\sqrt8", "response": response, "truncated": truncated}
        for truncated in (False, True)
        for response in responses
    ]
    Path("my.py").write_text(REWARDS)
    file = write_rows(Path("a.jsonl"), rows)
    flags = ["--task.prompt", "{question} End with Answer: N"]
    before = set(psutil.Process().children(recursive=True))
    graded = [
        [*map(json.loads, command("grade", task, file, *flags, *more)[1].splitlines())]
        for task, more in [("math", []), ("custom", ["--task.reward", f"my.py:{name}"])]
    ]
    assert [row["reward"] for row in graded[1]] == [1, 0.1, 1, 0.1, 1, 0] + [0] * 6
    assert verdicts(graded[1]) == verdicts(graded[0])
    assert_all_end(set(psutil.Process().children(recursive=True)) - before)


def test_a_run_with_it_is_the_tasks_own_run_and_resumes(train_objects):
    def run(out, steps, reward):
        settings = {"task.name": "cipher", "task.options.bonus": 1, "task.threshold": "auto"}
        settings |= {"task.prompt": "auto", "task.weights.accuracy": 2, "rollout.max_tokens": 40}
        rows = [{"word": f"abcde{letter}"} for letter in "abcdefghijABCDE"]
        train_objects(
            settings | {"out": out, "steps": steps}, train_dataset=rows, reward_funcs=reward
        )
        return read_rows(Path(out, "rollouts", f"train-{steps}.jsonl"))

    wanted = run("task", 2, [])
    run("mine", 1, ramet.grader("cipher", options={"bonus": 1}))
    rollouts = run("mine", 2, ramet.grader("cipher", options={"bonus": 1}))
    assert verdicts(rollouts) == verdicts(wanted)
    assert {row["truncated"] for row in rollouts} == {False, True}


def test_its_fingerprint_is_that_of_its_settings_alone():
    used = ramet.grader("math")
    before = fingerprint(used)
    assert used(r"\boxed{2\sqrt2}", r"\sqrt8").correct
    assert fingerprint(used) == before == fingerprint(pickle.loads(pickle.dumps(used)))
    assert before not in map(fingerprint, [ramet.grader("gsm8k"), ramet.grader("math", timeout=1)])


def _solve(number):
    return ramet.grader("math")(rf"\boxed{{{number}\sqrt2}}", r"\sqrt8").correct


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forks_share_its_process_without_mixing_up_verdicts_or_keeping_it_alive(command):
    command("data", "quickstart")  # Like a run, it ends the graders' processes.
    before = set(psutil.Process().children(recursive=True))
    assert _solve(2)
    sympys = set(psutil.Process().children(recursive=True)) - before
    with multiprocessing.get_context("fork").Pool(3) as forks:
        assert forks.map(_solve, [1, 2] * 30, chunksize=1) == [False, True] * 30
        assert not [fork for fork in set(psutil.Process().children()) - sympys if fork.children()]
        command("data", "quickstart")
        assert_all_end(sympys)


@pytest.mark.parametrize("is_chat", [False, True])
def test_under_trl_it_is_one_reward(tmp_path, llama, is_chat):
    grade, seen = ramet.grader("cipher", options={"bonus": 1}), []

    def by_hand(completions, word, **_):
        texts = [reply[-1]["content"] if is_chat else reply for reply in completions]
        seen.extend(sum(c in "02468" for c in t.lstrip("klmnopqrstuvwxyz")[:6]) / 6 for t in texts)
        return [grade(text, {"word": word[0]}) for text in texts]

    prompts = [[{"role": "user", "content": f"{i}?"}] if is_chat else f"{i}?" for i in range(4)]
    rows = [{"prompt": prompt, "word": "abcdef"} for prompt in prompts]
    sizes = {"max_steps": 1, "num_generations": 8, "per_device_train_batch_size": 32}
    args = GRPOConfig(
        tmp_path / "out", **sizes, max_completion_length=6, logging_steps=1, bf16=False
    )
    trainer = GRPOTrainer(llama, [grade, by_hand], args, rows)
    trainer.train()
    logged = trainer.state.log_history[0]
    means = [logged[f"rewards/{name}/mean"] for name in ("cipher", "by_hand")]
    assert means == pytest.approx([np.mean(seen)] * 2)
    assert logged["grad_norm"] > 0
