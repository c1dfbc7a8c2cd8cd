"""A user's files of problems, and a user's reward functions."""

import json
import math

import pytest
from tiny import write_rows

from ramet import UsageError, load_config
from ramet.records import Completion, Problem
from ramet.tasks.data import load_data
from ramet.tasks.grading import LARGEST, Grader
from ramet.tasks.questions import question
from ramet.tasks.registry import make_task

PUZZLES = [{"nums": [a, b], "target": a + b} for a in range(1, 7) for b in range(1, 7)]


def data(limit=1000, **task):
    return load_data(make_task(load_config(None, {"task": task}).task), limit)


def keys(problems):
    return {(*sorted(problem.row["nums"]), problem.row["target"]) for problem in problems}


def test_no_reordering_of_a_held_out_puzzle_is_trained_on(tmp_path):
    split = data(train=write_rows(tmp_path / "a.jsonl", PUZZLES))
    assert len(split.train) + len(split.eval) == 36
    assert len(keys(split.eval)) == 4
    assert not keys(split.train) & keys(split.eval)


def test_the_split_follows_the_task_seed_and_not_the_number_evaluated():
    puzzles = {"count": 100}
    few, many = data(5, puzzles=puzzles), data(50, puzzles=puzzles)
    assert few.train == many.train != data(puzzles=puzzles, seed=1).train
    assert keys(few.eval) < keys(many.eval)


def test_the_quickstart_holds_out_enough_puzzles():
    config = load_config("quickstart")
    split = load_data(make_task(config.task), config.eval.problems)
    assert len(keys(split.eval)) >= 200
    assert not keys(split.train) & keys(split.eval)


def test_what_is_left_out_is_counted(tmp_path, caplog):
    train = write_rows(tmp_path / "a.jsonl", [*PUZZLES, {"nums": [1, 1], "target": 50}])
    held = write_rows(tmp_path / "b.jsonl", [{"nums": [2, 1], "target": 3}] * 2)
    split = data(train=train, eval=held)
    assert len(split.train) == 34
    assert [problem.id for problem in split.eval] == ["b.jsonl:1", "b.jsonl:2"]
    assert "left out 1 with no solution, first at line 37" in caplog.text
    assert "2 training problems are also in task.eval" in caplog.text


def test_one_file_given_twice_is_split(tmp_path, caplog):
    path = write_rows(tmp_path / "a.jsonl", PUZZLES)
    assert data(train=path, eval=path) == data(train=path)
    assert "a part of them is held out" in caplog.text


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\n\n")]
)
def test_files_as_other_systems_save_them(tmp_path, encoding, newline):
    rows = [{"question": f"Caf\xe9\u2028{i}?", "answer": i} for i in range(5)]
    text = newline.join(json.dumps(row, ensure_ascii=False) for row in rows)
    (tmp_path / "a.jsonl").write_bytes(text.encode(encoding))
    split = data(name="gsm8k", train=tmp_path / "a.jsonl")
    assert sorted((p.row for p in split.train + split.eval), key=lambda row: row["answer"]) == rows


@pytest.mark.parametrize(
    ("name", "line", "message"),
    [
        ("countdown", b'{"nums": [1, 2], "target": 3', "line 2 is not JSON"),
        ("countdown", b"[1, 2]", "line 2 is not an object"),
        ("countdown", b'{"numbers": [1, 2]}', "line 2: there is no column 'nums'.*has: numbers"),
        ("countdown", b'{"nums": [1, 2.5], "target": 3}', "line 2: `nums` has 2.5"),
        ("countdown", b'{"nums": [1, 2], "target": true}', "line 2: `target` has True"),
        ("countdown", b'{"nums": "1 2", "target": 3}', "line 2: `nums` is '1 2'"),
        ("gsm8k", b'{"question": "Caf\xe9?", "answer": 1}', "line 2 is not UTF-8"),
        ("gsm8k", b'{"question": "Why?", "answer": "Because"}', "line 2: `answer` ends in"),
        ("gsm8k", rb'{"question": "\ud83d", "answer": 1}', "line 2: .*half of a character"),
        ("gsm8k", b'{"question": null, "answer": 1}', "line 2: `question` is None"),
    ],
)
def test_a_broken_row_is_named(tmp_path, name, line, message):
    good = b'{"nums": [1, 2], "target": 3, "question": "So?", "answer": 1}\n'
    (tmp_path / "a.jsonl").write_bytes(good + line)
    with pytest.raises(UsageError, match=f"a.jsonl, {message}"):
        data(name=name, train=tmp_path / "a.jsonl")


def grade(tmp_path, source, names=("score",), **task):
    (tmp_path / "r.py").write_text(source)
    reward = [f"{tmp_path}/r.py:{name}" for name in names]
    grader = Grader(make_task(load_config(None, {"task": {"reward": reward, **task}}).task))
    reply = (Completion((5, 6), (0.0, 0.0), 0.0, False), "text")
    problem = Problem("a.jsonl:3", {"extra": [7]})
    [rollout] = grader(problem, [reply], "grade")
    assert problem.row == {"extra": [7]}
    return rollout


@pytest.mark.parametrize(
    ("result", "rewards", "total", "correct"),
    [
        ("0.75", {"score": 0.75}, 0.75, True),
        ("0.5", {"score": 0.5}, 0.5, False),
        ("None", {"score": None}, None, False),
        ("float('nan')", {"score": None}, None, False),
        ("float('inf')", {"score": LARGEST}, LARGEST, True),
        ("{'hard': 0, 'easy': 1}", {"hard": 0, "easy": 1}, 0.25, False),
        ("{'hard': 0, 'correct': True, 'feedback': 'So.'}", {"hard": 0}, 0, True),
        ("{'correct': True}", {"score": 1}, 1, True),
        ("problem['extra'].pop() + problem['tokens'] + len(response)", {"score": 13}, 13, True),
    ],
)
def test_what_a_reward_function_may_return(tmp_path, result, rewards, total, correct):
    source = f"def score(response, problem):\n    return {result}"
    rollout = grade(tmp_path, source, weights={"easy": 0.25})
    assert (rollout.verdict.rewards, rollout.reward) == (rewards, total)
    assert rollout.verdict.correct is correct


def graded_group(tmp_path, results):
    (tmp_path / "r.py").write_text("import json\nscore = lambda response, _: json.loads(response)")
    grader = Grader(make_task(load_config(None, {"task.reward": f"{tmp_path}/r.py:score"}).task))
    replies = [(Completion((5,), (0.0,), 0.0, False), json.dumps(result)) for result in results]
    return grader(Problem("p", {}), replies, "grade")


def test_a_reward_that_is_only_sometimes_named_is_zero_otherwise(tmp_path, caplog):
    rollouts = graded_group(tmp_path, [{"a": 1, "penalty": -1}, {"a": 1}, None])
    assert [rollout.reward for rollout in rollouts] == [0, 1, None]
    assert rollouts[2].verdict.rewards == {"a": None, "penalty": None}
    assert "'penalty' is given for some responses only" in caplog.text


def test_an_early_return_cannot_make_format_credit_count_as_correct(tmp_path):
    with pytest.raises(UsageError, match="'accuracy' for one response and 'format' for another"):
        graded_group(tmp_path, [{"accuracy": 0, "format": 1}, {"format": 1}])


def test_a_prompt_template_does_not_leak_the_answer_or_pass_over_a_typo():
    def text(template):
        task = make_task(load_config(None, {"task.prompt": template}).task)
        return question(task, {"q": "Why?", "answer": 4}).text

    assert (
        text(r"\n{q} \boxed{answer} \frac{a}{b} x^{2}")
        == r"\nWhy? \boxed{answer} \frac{a}{b} x^{2}"
    )
    with pytest.raises(ValueError, match="the columns are: q, answer"):
        text(r"Solve:\n{qq}")
    with pytest.raises(ValueError, match="shows nothing"):
        text(r"\boxed{q}")


def test_several_functions_and_a_sibling_import(tmp_path):
    (tmp_path / "sibling_of_the_reward.py").write_text("from math import pi")
    source = "from sibling_of_the_reward import pi\na = lambda r, p: 0\nb = lambda r, p: pi"
    verdict = grade(tmp_path, source, ["a", "b"]).verdict
    assert (verdict.rewards, verdict.correct) == ({"a": 0, "b": math.pi}, False)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def scores(r, p): ...", "Did you mean 'scores'"),
        ("def score(r): ...", "cannot be called with two arguments"),
        ("def score(r, p:", "fails when it is imported: SyntaxError"),
        ("\nimport absent_package", r"ModuleNotFoundError.*r.py, line 2"),
        ("def score(r, p): return '1'", "no number"),
        ("def score(r, p): return {'a': 1, 'correct': 'no'}", "as `correct`"),
        ("def score(r, p):\n    return p['gold']", r"a.jsonl:3.*KeyError.*r.py, line 2.*extra"),
    ],
)
def test_a_faulty_reward_function_is_explained(tmp_path, source, message):
    with pytest.raises(UsageError, match=message):
        grade(tmp_path, source)
