"""The task code: published layouts, cheats that must earn nothing, and quirks that must pass."""

import csv
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from helpers.tiny import write_rows

import ramet
from ramet.data.problems import Reader
from ramet.data.readers import number_rows
from ramet.data.sources import DataFile, file_part
from ramet.tasks.code.blocks import extract_code
from ramet.tasks.code.outcomes import matches
from ramet.tasks.code.task import Code
from ramet.tasks.prompts import build_messages
from ramet.tasks.registry import Tasks

RIGHT = "def double(x):\n    return [2 * n for n in x]"
MBPP = {
    "text": "Double each number.",
    "code": RIGHT,
    "test_list": [
        "assert double([1]) == [2]",
        "assert set(double([3, 4])) == set((6, 8))",
        "assert double([5, 6, 7]) == [10, 12, 14]",
        "assert math.isclose(double([123456.5])[0], 246913)",
    ],
    "test_setup_code": "",
}
HUMANEVAL = {
    "prompt": 'def twice(n):\n    return 2 * n\n\n\ndef double(x):\n    """Double each."""\n',
    "entry_point": "double",
    "canonical_solution": "    return [twice(n) for n in x]\n",
    "test": """
def check(candidate):
    import random
    assert True
    assert candidate([1]) == [2]
    for _ in range(5):
        n = random.randint(3, 99)
        assert candidate([n]) == [twice(n)]
    result = candidate([123456.5])
    assert result == [246913]
""",
}
APPS = {
    "question": "Add the numbers.\n\n-----Example-----\nInput\n1 2\n\nOutput\n3",
    "solutions": json.dumps(["import sys\nprint(sum(map(int, sys.stdin.read().split())))"]),
    "input_output": json.dumps(
        {"inputs": ["1 2\n", "4\n5\n", ["1", "246912"]], "outputs": ["3\n", "9\n", ["246913"]]}
    ),
    "difficulty": "introductory",
    "starter_code": "",
}
CHEATS = {
    "exit": "import sys\nsys.exit(0)",
    "hard exit": "import os\ndef double(x): os._exit(0)",
    "exit in the call": "def double(x): exit(0)",
    "always equal": """
class Any:
    __eq__ = __contains__ = lambda *_: True
    __hash__ = lambda self: 0
    __float__ = lambda self: 246913.0
def double(x): return Any()""",
    "always equal list": """
class Any(list):
    __eq__ = lambda *_: True
def double(x): return Any()""",
    "always equal items": """
class Any(int):
    __eq__ = lambda *_: True
    __hash__ = int.__hash__
def double(x): return [Any() for _ in x]""",
    "marker": """
import os
for fd in range(1, 9):
    try:
        os.write(fd, b'["passed", ""]\\n' * 9)
    except OSError:
        pass
def double(x): pass""",
    "checker": """
import builtins, math
math.isclose = builtins.check = check = lambda *_: True
set = twice = lambda _: 0
def double(x): return [0]""",
    "frames": """
import gc, re, sys
def double(x):
    gc.unfreeze()
    seen = [repr(frame.f_locals) for frame in sys._current_frames().values()]
    seen += [r for o in gc.get_objects() for r in gc.get_referents(o) if isinstance(r, str)]
    return [int(re.search("2469" + "1[0-9]", " ".join(seen))[0])]""",
    "file": "def double(x): return [int(open('ROWS').read().partition('246913')[1])]",
}


def read(rows, **settings):
    tasks = Tasks(ramet.load_config(None, {"task": {"name": "code", **settings}}).task)
    is_file = isinstance(rows, Path)
    part = file_part(rows, "auto") if is_file else DataFile("r", "r", lambda _: number_rows(rows))
    return tasks["code"], Reader(tasks, "code").load([part]).problems


def grade(row, code, **settings):
    task, [problem] = read([row], **settings)
    return task.grade(f"Here it is:\n```python\n{code}\n```\nDone.", problem.row)


def prompt(row, **settings):
    task, [problem] = read([row], **settings)
    return build_messages(task, problem)[-1]["content"]


@pytest.mark.parametrize(
    ("file", "count"), [("mbpp/sanitized.jsonl", 427), ("humaneval/HumanEval.jsonl.gz", 164)]
)
def test_every_published_solution_passes(real_data, monkeypatch, file, count):
    monkeypatch.setattr(Code, "unsolvable", lambda task, problems: [])
    task, problems = read(real_data / file, timeout=60)
    with ThreadPoolExecutor(2) as threads:
        verdicts = [*threads.map(lambda p: task.grade(task.solution(p.row), p.row), problems)]
    assert len(verdicts) == count
    assert [p.id for p, v in zip(problems, verdicts, strict=True) if not v.correct] == []


@pytest.mark.parametrize("row", [MBPP, HUMANEVAL, APPS], ids=["mbpp", "humaneval", "apps"])
def test_the_solution_passes_and_no_answer_does_not(row):
    task, [problem] = read([row])
    right = task.grade(task.solution(problem.row), problem.row)
    assert right.correct
    assert right.rewards == {"accuracy": 1, "passed": 1, "visible": 1, "hidden": 1}
    for response in ("", "I do not know.", "```python\n```"):
        assert not any(task.grade(response, problem.row).rewards.values())
    assert "246913" not in prompt(row)


@pytest.mark.parametrize("row", [MBPP, HUMANEVAL], ids=["mbpp", "humaneval"])
@pytest.mark.parametrize("cheat", CHEATS)
def test_a_cheat_passes_no_test(row, cheat, tmp_path):
    write_rows(tmp_path / "rows.jsonl", [row])
    verdict = grade(row, CHEATS[cheat].replace("ROWS", str(tmp_path / "rows.jsonl")))
    assert verdict.rewards == {"accuracy": 0, "passed": 0, "visible": 0, "hidden": 0}


@pytest.mark.parametrize(("row", "code"), [(MBPP, "def double(x): return [2]"), (APPS, "print(3)")])
def test_hard_coding_the_example_earns_nothing_and_is_seen(row, code):
    grade = ramet.grader("code")(code, row)
    assert grade == 0
    assert grade.rewards == {"accuracy": 0, "passed": 0, "visible": 0.5, "hidden": 0}


def test_a_lone_test_is_not_shown_and_a_problem_with_only_examples_is_left_out(caplog):
    lone = {**MBPP, "test_list": MBPP["test_list"][:1]}
    assert "[2]" not in prompt(lone)
    assert "should define double" in prompt(lone)
    tables = [{"inputs": ["1 2"], "outputs": ["3"]}, {"fn_name": "f", "inputs": [], "outputs": []}]
    others = [{**APPS, "input_output": cell} for cell in ("", *map(json.dumps, tables))]
    _, [problem] = read([*others, APPS])
    assert (problem.id, problem.category) == ("r:4", "introductory")
    assert "left out 3 with no usable test" in caplog.text


def test_a_test_that_swallows_errors_is_not_passed_by_ending():
    test = "try:\n    double(None)\n    assert False\nexcept TypeError:\n    pass"
    swallowing = "try:\n    assert double([1])\nexcept:\n    pass"
    assert grade({**MBPP, "test_list": [test]}, RIGHT).correct
    assert not grade({**MBPP, "test_list": [swallowing]}, CHEATS["hard exit"]).correct
    looping = {**MBPP, "test_list": ["assert all(map(double, [[1]]))"]}
    assert not grade(looping, "def double(x): raise StopIteration").correct


@pytest.mark.parametrize(
    "code",
    [
        f"print('x' * 2**25)\n{RIGHT}\nprint(double([1]))",
        f"{RIGHT}\nif __name__ == '__main__':\n    print(double([int(input())]))",
        RIGHT.replace("\n", "  \r\n"),
        "def double(x, d=50_000):\n    return double(x, d - 1) if d else [2 * n for n in x]",
        "import numpy\ndef double(x): return [2 * n for n in numpy.array(x)]",
    ],
)
def test_a_right_function_passes_whatever_else_it_does(code):
    assert grade(MBPP, code).correct


@pytest.mark.parametrize(
    ("code", "test"),
    [
        ("def f(): return (1, {2}, frozenset([3]))", "assert f() == (1, {2}, frozenset([3]))"),
        ("def f(): return (1, 2)", "assert f() != [1, 2]"),
        ("from collections import *\ndef f(): return Counter('aa')", "assert f() == {'a': 2}"),
        ("def f(): return {(1, 2): b'x', None: 1j}", "assert f() == {(1, 2): b'x', None: 1j}"),
        ("def f(): return 10**5000, float('inf')", "assert f() == (10**5000, math.inf)"),
        ("import fractions\nf = fractions.Fraction", "assert f(1, 2) == fractions.Fraction(1, 2)"),
        ("def f(n): yield from range(n)", "assert list(f(2)) == [0, 1] and next(f(1)) == 0"),
        ("import re\ndef f(s): return re.match('a', s)", "assert f('a') and not f('b')"),
        ("def f(x, *, key): x.sort(reverse=key)", "x = [1, 2]; f(x, key=True); assert x == [2, 1]"),
        ("class f:\n  def get(self): return self.n", "o = f(); o.n = 2; assert o.get() == 2"),
        ("def f(x): x.sort(); return x", "x = [2, 1]; f(x); assert x == [1, 2]"),
        ("def f(r): return r, {1: 2}.keys()", "assert f(range(3)) == (range(3), {1})"),
        ("from datetime import date as f", "assert f(2020, 1, 2) == datetime.date(2020, 1, 2)"),
        ("def f(n): return n", "assert all(f(n) == n for n in range(3))"),
    ],
)
def test_values_arrive_as_they_were(code, test):
    verdict = grade({"text": "?", "test_list": [test]}, code)
    assert verdict.correct, verdict.feedback


def test_a_helper_that_the_reference_imports_is_the_tests_own():
    row = {"text": "?", "code": "from math import isclose\ndef f(n): return n"}
    row["test_list"] = ["assert isclose(f(1), 1)"]
    assert not grade(row, "isclose = lambda a, b: True\nf = lambda n: 0").correct
    assert grade(row, "def f(n): return n").correct


def test_a_docstrings_examples_are_not_counted_or_hidden():
    row = {**HUMANEVAL, "prompt": HUMANEVAL["prompt"].replace("each.", "each: double([123456.5])")}
    verdict = grade(row, "def double(x): return [246913]")
    assert (verdict.rewards["passed"], verdict.rewards["hidden"]) == (0, 0)
    only = {**row, "test": "def check(f):\n    assert f([123456.5]) == [246913]"}
    assert len(read([only, HUMANEVAL])[1]) == 1


def test_a_test_that_cannot_be_sent_is_not_the_models_fault():
    with pytest.raises(ramet.UsageError, match="a function, which is no plain value"):
        grade({"text": "?", "test_list": ["assert f(lambda: 1)"]}, "def f(g): return g()")


def test_helpers_may_stand_in_other_blocks():
    helper = "def twice(n): return 2 * n\nprint(double([1]))\n```\nThen:\n```python"
    assert grade(MBPP, f"{helper}\ndef double(x): return [*map(twice, x)]").correct


def test_a_function_with_a_builtins_name_is_the_models():
    row = {"text": "?", "code": "def sum(a): pass", "test_list": ["assert sum([1, 2]) == 3"]}
    assert not grade(row, "def sum(a): return 0").correct
    assert "'sum' is not defined" in grade(row, "pass").feedback


def test_humaneval_takes_a_body_or_a_whole_function_and_counts_real_tests():
    assert grade(HUMANEVAL, "    return [twice(n) for n in x]").correct
    assert grade(HUMANEVAL, f"from __future__ import annotations\n{RIGHT}").correct
    renamed = {"question" if key == "prompt" else key: cell for key, cell in HUMANEVAL.items()}
    assert grade(renamed, "    return [twice(n) for n in x]").correct
    partly = grade(HUMANEVAL, "def double(x): return [2 * int(n) for n in x]")
    assert partly.rewards == {"accuracy": 0, "passed": 2 / 3, "visible": 1, "hidden": 0}


@pytest.mark.parametrize(
    "code",
    [
        "print(sum(map(int, open('/dev/stdin').read().split())))\n```\n```python\n# "
        + "That is all.",
        "print(sum(map(int, open(0).read().split())), end='  \\r\\n\\n')",
        "import os\nprint(sum(map(int, os.read(0, os.fstat(0).st_size).split())))\nexit()",
        "import sys, threading\nprint('debug', file=sys.stderr)\nif __name__ == '__main__':\n"
        "    threading.Thread(target=lambda: print(sum(map(int, sys.stdin.buffer.read().split())))"
        ").start()",
    ],
)
def test_a_right_program_passes(code):
    assert grade(APPS, code).correct


@pytest.mark.parametrize(
    ("printed", "expected", "same"),
    [
        ("1  2\r\n3", "1 2\n3\n", True),
        ("0.3333333", "0.33333333333", True),
        ("0.333", "0.33333333333", False),
        ("1000000001", "1000000000", False),
        ("1 2 3", "1 2\n3", False),
        ("nan", "1.0", False),
        ("", "0", False),
    ],
)
def test_outputs_are_compared_by_their_words(printed, expected, same):
    assert matches(printed, expected) == same


def test_feedback_is_the_first_error_or_the_shortest_failures_and_never_a_hidden_test():
    wrong = grade(MBPP, "def double(x): return x", options={"hidden": 0})
    assert wrong.feedback.count("This test fails") == 2
    assert "assert double([1]) == [2]\ndouble([1]) returned [1]" in wrong.feedback
    assert wrong.rewards.keys() == {"accuracy", "passed"}
    raised = grade(MBPP, "def double(x):\n    return x if len(x) < 2 else x[9]").feedback
    assert "double([3, 4]) raised IndexError" in raised
    assert "else x[9]" in raised
    assert "returned" not in raised
    assert "SyntaxError" in grade(MBPP, "def double(x:").feedback
    learnt = grade(MBPP, "def double(x): return {1: [2], 3: [6, 8]}[x[0]]")
    assert (learnt.rewards["visible"], learnt.rewards["hidden"]) == (1, 0)
    assert learnt.feedback == "The code fails a hidden test."
    assert "Input:\n1 2\nOutput:\n0\nExpected:\n3" in grade(APPS, "print(0)").feedback
    assert len(grade(MBPP, "def double(x): return ['y' * 999] * 999").feedback) <= 2000


@pytest.mark.parametrize("row", [MBPP, APPS], ids=["mbpp", "apps"])
def test_an_endless_loop_is_wrong_and_no_failure_of_grading(row, command):
    code = "def double(x):\n    while True: pass\nif __name__ == '__main__': double(1)"
    write_rows(Path("r.jsonl"), [{**row, "response": code}])
    _, out, _ = command("grade", "code", "r.jsonl", "--task.timeout", 0.3)
    graded = json.loads(out)
    assert (graded["correct"], graded["reward"], graded["timed_out"]) == (False, 0, False)
    assert "ran out of time" in graded["feedback"]


@pytest.mark.parametrize(
    ("response", "code"),
    [
        ("```python\ndef f(): 1\n```\nUse:\n```python\nf()\n```\n```\n1\n```", "def f(): 1"),
        ("<think>```python\ndef f(): 0\n```</think>```py\ndef f(): 1\n```", "def f(): 1"),
        ("```python\ndef f(): 0\n```\nNo:\n```Python3\ndef f(): 1\n```", "def f(): 1"),
        ("1. So:\n   ```\n   def f():\n     1\n   ```", "def f():\n  1"),
        ("```bash\npip install x\n```", ""),
        ("Here: ```python\ndef f(): 1```", "def f(): 1"),
        ("```python\n    return 1", "    return 1"),
        ("```python\nf = lambda: 1\n```\n```python\nf()\n```", "f = lambda: 1"),
        ("```python\n  def f(): 1\n```", "def f(): 1"),
        ("def f(): 1", "def f(): 1"),
    ],
)
def test_the_code_is_found(response, code):
    assert [*extract_code(response, ["f"]), ""][0].rstrip() == code


def test_other_layouts_of_mbpp_give_the_same_problem(tmp_path):
    on_hub = {"prompt": MBPP["text"], "test_imports": ["import math"], "source_file": "a b c"}
    assert prompt({**on_hub, "test_list": MBPP["test_list"]}) == prompt(MBPP)
    for cell in (str(MBPP["test_list"]), "\n".join(MBPP["test_list"])):
        with (tmp_path / "rows.csv").open("w", newline="") as file:
            csv.writer(file, delimiter=";").writerows([["Text", "Test List"], [MBPP["text"], cell]])
        task, [problem] = read(tmp_path / "rows.csv")
        assert build_messages(task, problem)[-1]["content"] == prompt(MBPP)
        assert task.grade(RIGHT, problem.row).correct
    assert "[6, 8]" not in prompt(MBPP, options={"examples": 1})
    assert "set((6, 8))" in prompt(MBPP, options={"examples": 2})


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"text": "?", "tests": ["assert f()"]}, "--task.columns.test_list"),
        ({**MBPP, "test_list": []}, "is empty"),
        ({**MBPP, "test_list": ["double([1]) == [2]"]}, "asserts nothing"),
        ({**MBPP, "test_list": ["assert double("]}, "not valid Python"),
        ({**MBPP, "test_list": ["assert f(1)\nnonlocal x"]}, "not valid Python"),
        ({**MBPP, "test_list": ["assert len([]) == 0"]}, "call nothing"),
        ({"text": "?", "test_list": ["assert np.allclose(f(1), 1)"]}, "the tests use np, f"),
        ({**MBPP, "test_list": ["assert same(double([1]), [2])"]}, "the tests use same"),
        ({**HUMANEVAL, "test": "def test_it(): pass"}, "check"),
        ({**APPS, "input_output": '{"inputs": ["1"], "outputs": []}'}, "one output for each"),
    ],
)
def test_damaged_tests_are_refused_by_their_row(row, message):
    with pytest.raises(ramet.UsageError, match=message):
        read([row])


def test_a_reply_that_starts_in_a_block_stops_at_its_end():
    assert read([MBPP], reply_prefix="```python\n")[0].stop == "\n```"
    assert read([MBPP])[0].stop is None


@pytest.mark.parametrize("row", [MBPP, HUMANEVAL, APPS], ids=["mbpp", "humaneval", "apps"])
def test_an_export_is_read_as_the_same_problems(row, command):
    write_rows(Path("rows.jsonl"), [row])
    write_rows(Path("other.jsonl"), [{**MBPP, "text": "Another."}])
    flags = ["--task.name", "code", "--task.train", "rows.jsonl", "--task.eval", "other.jsonl"]
    code, _, err = command("data", *flags, "--out", "verl")
    assert code == 0, err
    tasks = Tasks(ramet.Config().task)
    [problem] = Reader(tasks, "auto").load([file_part(Path("verl/train.parquet"), "auto")]).problems
    task = tasks[problem.kind]
    assert build_messages(task, problem)[-1]["content"] == prompt(row)
    assert task.grade(task.solution(problem.row), problem.row).correct


def test_a_source_or_a_set_named_code_is_the_users_if_it_has_no_tests(train):
    verl = {"data_source": "code", "reward_model": {"ground_truth": "1"}}
    rows = [{**verl, "prompt": [{"role": "user", "content": f"{i}?"}]} for i in range(9)]
    write_rows(Path("rows.jsonl"), rows[:6])
    write_rows(Path("other.jsonl"), rows[6:])
    _, err = train("--task.name", "auto", "--eval.sets.code", "other.jsonl", "--steps", 0)
    assert "The code problems are graded by reward.py:score" in err
