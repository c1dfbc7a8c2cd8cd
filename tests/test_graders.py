import re
from fractions import Fraction
from itertools import permutations
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tiny import read_rows

from ramet import load_config
from ramet.tasks.countdown.expression import InvalidAnswerError, value_of
from ramet.tasks.countdown.solver import solve
from ramet.tasks.registry import make_task

# Model-labelled responses, each with the kind of fault that it is there to expose.
CASES = read_rows(Path(__file__).with_name("grader_cases.jsonl"))


def task(name, **settings):
    return make_task(load_config(None, {"task": {"name": name, **settings}}).task)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["kind"])
def test_labelled_cases(case):
    assert task(case["task"]).grade(case["response"], case).correct == case["correct"]


@pytest.mark.parametrize(
    ("response", "rewards", "valid", "feedback"),
    [
        ("<answer>7*6+1</answer>", (1, 1), True, None),
        ("<answer>-1+7*6</answer>", (0, 1), True, "This equals 41, not 43."),
        ("<answer>7*7-6+1</answer>", (0, 1), False, "7 is used 2 times, which is too often."),
        ("<answer>7*6</answer>", (0, 1), False, "A 1 is left unused."),
        ("<answer>43</answer>", (0, 1), False, "43 is not one of the given numbers."),
        ("<answer>7*6)+(1</answer>", (0, 1), False, "The brackets do not match."),
        ("<answer>7*6+1", (0, 0), False, "There is no answer inside <answer> </answer> tags."),
    ],
)
def test_countdown_verdicts(response, rewards, valid, feedback):
    verdict = task("countdown").grade(response, {"nums": [7, 6, 1], "target": 43})
    assert verdict.rewards == dict(zip(["accuracy", "format"], rewards, strict=True))
    assert (verdict.parsed, verdict.feedback) == (valid, feedback)


expressions = st.recursive(
    st.integers(0, 99).map(str),
    lambda inner: st.one_of(
        st.tuples(inner, st.sampled_from(["+", "-", " * ", "/"]), inner).map("".join),
        inner.map("({})".format),
        inner.map("-{}".format),
    ),
    max_leaves=8,
)


@given(expressions)
def test_the_parser_agrees_with_python(text):
    numbers = [int(number) for number in re.findall(r"\d+", text)]
    try:
        wanted = eval(re.sub(r"\d+", r"F(\g<0>)", text), {"F": Fraction})
    except ZeroDivisionError:
        with pytest.raises(InvalidAnswerError, match="divides by zero"):
            value_of(text, numbers, 1)
    else:
        assert value_of(text, numbers, 1) == wanted


@given(st.text("12 +-*/()=.x²\\", max_size=12))
def test_any_text_gets_a_verdict(text):
    verdict = task("countdown").grade(f"<answer>{text}</answer>", {"nums": [1, 2], "target": 77})
    assert not verdict.correct
    assert not task("gsm8k").grade(f"#### {text}", {"answer": "77"}).correct


def reachable(values):
    if len(values) == 1:
        return set(values)
    found = set()
    for a, b, *rest in set(permutations(values)):
        for value in [a + b, a - b, a * b] + ([a / b] if b else []):
            found |= reachable([value, *rest])
    return found


@given(st.lists(st.integers(0, 12), min_size=2, max_size=4), st.integers(-5, 40))
def test_the_solver_agrees_with_brute_force(numbers, target):
    solution = solve(numbers, target)
    assert (solution is not None) == bool({target, -target} & reachable([*map(Fraction, numbers)]))
    assert solution is None or value_of(solution, numbers, target) == target
    assert solution == solve(numbers[::-1], target)


def test_the_solver_finds_solutions_that_need_fractions():
    assert solve([3, 3, 8, 8], 24) == "8/(3-8/3)"


@pytest.mark.parametrize("style", ["think", "direct"])
@pytest.mark.parametrize("shape", ["any", "simple"])
def test_generated_puzzles_are_seeded_distinct_and_solved(style, shape):
    def made(seed):
        return task("countdown", style=style, seed=seed, puzzles={"count": 200, "shape": shape})

    countdown, rows = made(0), list(made(0).problems())
    assert rows == list(made(0).problems()) != list(made(1).problems())
    assert len({(*sorted(row["nums"]), row["target"]) for row in rows}) == 200
    for row in rows:
        assert countdown.solution(row).startswith(countdown.reply_prefix)
        assert countdown.grade(countdown.solution(row), row).correct


@pytest.mark.parametrize(
    ("response", "answer", "correct"),
    [
        ("#### -$5", "-5", True),
        ("#### 5", "-5", False),
        ("#### **1,200** cm^2", 1200, True),
        ("####\n18", 18.0, True),
        ("#### 0.00001", 1e-05, True),
        ("\\boxed{\\frac{1}{2}}", "0.5", True),
        ("#### Step 3\nSo \\boxed{72}.", "72", True),
        ("#### 1. Eggs\n#### 2. Money\n\\boxed{18}", "18", True),
        ("#### Step 3: Add them up\nSo we", "3", False),
        ("#### Final answer - 18", "18", True),
        ("#### Final answer\nIt is \\boxed{18}.", "18", True),
        ("#### 2 2/3", "2", False),
        ("#### 4\\sqrt{2}", "4", False),
        ("#### 1/0", "1", False),
        ("<think>\\boxed{3}</think>I cannot say.", "3", False),
    ],
)
def test_gsm8k_answers(response, answer, correct):
    assert task("gsm8k").grade(response, {"answer": answer}).correct == correct


def test_every_real_gsm8k_solution_grades_itself_correct(real_data):
    gsm8k = task("gsm8k")
    for split in ("train", "test"):
        for row in map(gsm8k.read, read_rows(real_data / "gsm8k" / f"{split}.jsonl")):
            gold = int(row["answer"].split("####")[1].replace(",", ""))
            assert gsm8k.grade(gsm8k.solution(row), {"answer": gold}).correct
            assert not gsm8k.grade(f"#### {gold + 1}", row).correct


def test_real_countdown_puzzles_are_solved(real_data):
    countdown = task("countdown")
    for row in read_rows(real_data / "countdown" / "train.jsonl")[:2000]:
        assert countdown.grade(countdown.solution(row), row).correct
