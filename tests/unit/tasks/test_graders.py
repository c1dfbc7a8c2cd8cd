import json
import re
from contextlib import closing
from fractions import Fraction
from itertools import permutations
from pathlib import Path

import pytest
from helpers.tiny import read_rows, write_rows
from hypothesis import given
from hypothesis import strategies as st

from ramet import load_config
from ramet.tasks.countdown.expression import InvalidAnswerError, value_of
from ramet.tasks.countdown.screening import unsolvable
from ramet.tasks.countdown.solver import solve
from ramet.tasks.registry import make_task

# Model-labelled responses, each with the kind of fault that it is there to expose.
CASES = [case for path in Path(__file__).parent.glob("grader_*.jsonl") for case in read_rows(path)]


def task(name, **settings):
    return make_task(load_config(None, {"task": {"name": name, **settings}}).task)


@pytest.mark.parametrize("name", ["countdown", "gsm8k", "math", "choice"])
def test_labelled_cases(command, name):
    cases = [case for case in CASES if case["task"] == name]
    code, out, _ = command("grade", name, write_rows(Path("cases.jsonl"), cases))
    verdicts = [json.loads(line) for line in out.splitlines()]
    assert code == 0
    assert not any(verdict["timed_out"] for verdict in verdicts)
    pairs = zip(cases, verdicts, strict=True)
    assert [case for case, verdict in pairs if verdict["correct"] != case["correct"]] == []


HOSTILE = [
    "9^{9^{9^{9}}}",
    "(" * 10_000 + "1" + ")" * 10_000,
    "{" * 10**6,
    "1+" * 600_000,
    " " * 10**6,
]


@pytest.mark.parametrize("name", ["countdown", "gsm8k", "math", "choice"])
def test_hostile_responses_get_a_verdict_and_the_next_is_still_graded(command, name):
    def reply(text):
        return f"<answer>{text}</answer> \\boxed{{{text}}}\n#### {text}"

    right = {"countdown": "1+2", "gsm8k": "3", "math": "\\sqrt{9}", "choice": "C"}[name]
    texts = [
        *map(reply, HOSTILE),
        "\\boxed{" * 10**5,
        "<answer>" * 10**5,
        "#" * 10**6,
        reply(right),
    ]
    row = {"countdown": {"nums": [1, 2], "target": 3}, "choice": {"answer": "C"}}.get(
        name, {"answer": 3}
    )
    path = write_rows(Path("a.jsonl"), [{**row, "response": text} for text in texts])
    verdicts = [json.loads(line) for line in command("grade", name, path)[1].splitlines()]
    assert [verdict["correct"] for verdict in verdicts] == [False] * (len(texts) - 1) + [True]
    assert not any(verdict["timed_out"] for verdict in verdicts)


OPTIONS = {"question": "Which?\nA: iron\nB: vitamin A and C\nC: neon", "answer": "B"}


@pytest.mark.parametrize(
    ("answer", "letter"),
    [
        ("**B**", "B"),
        ("B.", "B"),
        ("The answer is (b)", "B"),
        ("Option B", "B"),
        ("\\boxed{\\text{B}}", "B"),
        ("B: vitamin A and C", "B"),
        ("A) because it rusts", "A"),
        ("B: neon", None),
        ("B, C", None),
        ("B. C", None),
        ("(B) or (C)", None),
        ("A: iron\nB: vitamin A and C", None),
        ("A good question", None),
        ("D", None),
        ("", None),
    ],
)
def test_choice_answers(answer, letter):
    verdict = task("choice").grade(f"<reasoning>So.</reasoning><answer>{answer}</answer>", OPTIONS)
    assert (verdict.answer if verdict.parsed else None) == letter
    assert verdict.correct == (letter == "B")


def test_repetition_does_not_make_the_choice_grader_backtrack():
    for text in ("answer " * 250 + "??", "answer" + " " * 1900 + "??"):
        assert not task("choice").grade(f"<answer>{text}</answer>", OPTIONS).parsed


def test_options_that_look_like_labels_are_left_whole():
    choice = task("choice")
    row = {"question": "?", "choices": ["E. coli", "B. subtilis", "A. niger"], "answer": "A. niger"}
    problem = choice.read(row)
    assert "B: B. subtilis" in problem["question"]
    assert choice.gold(problem) == "C"
    with pytest.raises(ValueError, match="option C is empty"):
        choice.read({"question": "?", "A": 1, "B": 2, "C": "", "D": 4, "answer": "A"})
    with pytest.raises(ValueError, match="two options"):
        choice.read({"question": "?", "choices": [2, 3, 4], "answer": 2})


def test_an_answer_inside_unfinished_reasoning_is_no_answer():
    assert not task("choice").grade("<reasoning>Say <answer>B</answer>, or", OPTIONS).parsed


@pytest.mark.parametrize(
    "row",
    [
        {"choices": ["x", "y", "z"], "answer": 1},
        {"choices": "['x', 'y', 'z']", "answer": "1"},
        {"choices": ["A. x", "B. y", "C. z"], "answer": "y"},
        {"choices": {"text": ["x", "y", "z"], "label": ["1", "2", "3"]}, "answer": "2"},
        {"choices": {"B": "y", "A": "x", "C": "z"}, "answer": "B"},
        {"choices": "['x' 'y' 'z']", "answer": "B"},
        {"option_a": "x", "option_b": "y", "option_c": "z", "answer": "B"},
        {"A": "x", "B": "y", "C": "z", "answer": " b "},
    ],
)
def test_options_and_gold_answers_in_their_usual_forms(row):
    choice = task("choice")
    problem = choice.read({"question": "Which?", **row})
    assert (problem["question"], choice.gold(problem)) == ("Which?\n\nA: x\nB: y\nC: z", "B")
    assert choice.grade(choice.solution(problem), problem).correct


@pytest.mark.parametrize(
    ("answer", "fault"), [("1", "two options"), (3, "no option"), ("E", "no option")]
)
def test_a_gold_option_that_is_unclear_is_refused(answer, fault):
    with pytest.raises(ValueError, match=fault):
        task("choice").read({"question": "Which?", "choices": ["1", "5", "7"], "answer": answer})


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
    reached = set()
    for a, b, *rest in set(permutations(values)):
        for value in [a + b, a - b, a * b] + ([a / b] if b else []):
            reached |= reachable([value, *rest])
    return reached


@given(st.lists(st.integers(0, 12), min_size=2, max_size=4), st.integers(-5, 40))
def test_the_solver_agrees_with_brute_force(numbers, target):
    solution = solve(numbers, target)
    assert (solution is not None) == bool({target, -target} & reachable([*map(Fraction, numbers)]))
    assert solution is None or value_of(solution, numbers, target) == target
    assert solution == solve(numbers[::-1], target)


puzzles = st.tuples(
    st.lists(st.integers(0, 12) | st.sampled_from([999, 1000, 5000]), min_size=2, max_size=4),
    st.integers(-5, 60) | st.just(100_000),
)


@given(st.lists(puzzles, max_size=12))
def test_screening_many_puzzles_agrees_with_the_solver(rows):
    rows = [*rows, ([3, 3, 8, 8], 24), ([1, 1, 1, 1], 5), ([0, 0, 5], 1)]
    wanted = [i for i, row in enumerate(rows) if solve(*row) is None]
    assert unsolvable([numbers for numbers, _ in rows], [target for _, target in rows]) == wanted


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
        ("#### 6 * 3 = 18", "18", True),
        ("<answer>#### 18</answer>", "18", True),
        ("#### 18 or so", "18", False),
        ("\\boxed{17} or \\boxed{18}", "18", False),
        ("#### 3.5", "3,5", True),
        ("#### 2 2/3", "2", False),
        ("#### 4\\sqrt{2}", "4", False),
        ("#### 1/0", "1", False),
        ("<think>\\boxed{3}</think>I cannot say.", "3", False),
    ],
)
def test_gsm8k_answers(response, answer, correct):
    assert task("gsm8k").grade(response, {"answer": answer}).correct == correct


@pytest.mark.parametrize(
    ("name", "files"),
    [
        ("gsm8k", "gsm8k/*"),
        ("math500", "math500/*"),
        ("aime24", "aime24/*"),
        ("choice", "sciknoweval/*/*"),
    ],
)
def test_every_real_gold_answer_grades_itself_correct(real_data, name, files):
    rows = [row for path in real_data.glob(files) for row in read_rows(path)]
    with closing(task(name)) as grader:
        rows = [grader.read({"question": row.get("prompt", ""), **row}) for row in rows]
        assert len(rows) >= 30
        assert grader.unreadable(rows) == []
        assert [row for row in rows if not grader.grade(grader.solution(row), row).correct] == []


def test_agreement_with_openais_labels_of_real_gsm8k_solutions(real_data):
    gsm8k, agreed = task("gsm8k"), []
    for row in read_rows(real_data / "responses" / "gsm8k_example_model_solutions.jsonl"):
        problem = {"answer": row["ground_truth"].replace("\nA:", "\n####")}
        for labelled in (value for value in row.values() if isinstance(value, dict)):
            response = labelled["solution"].replace("\nA:", "\n####")
            agreed.append(gsm8k.grade(response, problem).correct == labelled["is_correct"])
    assert len(agreed) == 5276
    assert sum(agreed) / len(agreed) >= 0.995


def test_real_countdown_puzzles_are_solved(real_data):
    countdown = task("countdown")
    for row in read_rows(real_data / "countdown" / "train.jsonl")[:2000]:
        assert countdown.grade(countdown.solution(row), row).correct
