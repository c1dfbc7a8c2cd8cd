"""`ramet report A B`, and the scores by problem that it pairs."""

import csv
import html
from itertools import combinations
from pathlib import Path
from statistics import fmean

import pytest
from helpers.stored import store_run

from ramet.runs.folder import RunFolder
from ramet.runs.scores import read_scores


def page(command, *folders):
    code, _, err = command("report", *folders)
    assert code == 0, err
    return html.unescape(Path("report.html").read_text())


def solving(count, numbers=range(40)):
    return {0: [[int(number % 40 < count)] for number in numbers]}


@pytest.mark.parametrize("has_keys", [False, True])
def test_runs_are_paired_by_content_whatever_their_ids(command, has_keys):
    def store(name, count, numbers):
        def row(place):
            question = f"{numbers[place]} + 1?"
            prompt = name + question if has_keys else question
            return {"key": question, "prompt": prompt, "ground_truth": numbers[place] + 1}

        store_run(name, solving(count, numbers), row=row, has_keys=has_keys)

    store("a", 10, range(40))
    store("backwards", 30, range(39, -1, -1))
    store("others", 30, range(40, 80))
    store("fewer", 30, range(20))
    assert "difference from a is +0.500" in page(command, "a", "backwards")
    for name in ("others", "fewer"):
        assert "the problems are not the same" in page(command, "a", name)


@pytest.mark.parametrize(
    ("settings", "contents", "differs_in"),
    [
        ('task.reward = "moved.py:score"', "old", None),
        ('task.reward = "my.py:score"\ntask.weights.score = 2', "old", None),
        ('task.reward = "my.py:score"', "edited", "task.reward"),
        ('task.reward = "my.py:lenient"', "old", "task.reward"),
        ('task.reward = "my.py:score"\ntask.threshold = 0.1', "old", "task.threshold"),
    ],
)
def test_runs_that_are_graded_differently_are_not_compared(command, settings, contents, differs_in):
    first = 'task.reward = "my.py:score"'
    store_run("a", solving(10), settings=first, info={"hashes": {"task.reward": ["old"]}})
    store_run("b", solving(30), settings=settings, info={"hashes": {"task.reward": [contents]}})
    text = page(command, "a", "b")
    assert ("+0.500" in text) == (differs_in is None)
    assert differs_in is None or f"has another {differs_in}" in text


def test_a_response_that_was_not_graded_is_left_out(command):
    run = RunFolder(store_run("a", {0: [[1, None, 0, 0], [None] * 4]}))
    wanted = fmean(any(pair) for pair in combinations([True, False, False], 2))
    for metric, value in [("pass@2", wanted), ("max@2", wanted), ("reward", 1 / 3), ("pass@4", 1)]:
        [scores], _ = read_scores([(run, 0)], f"eval/{metric}")
        assert list(scores.values()) == [pytest.approx(value), None]


def test_a_report_does_not_show_the_folders_of_its_machine(command):
    store_run("a", solving(10), settings='model = "/home/private-name/models/small"')
    store_run("b", solving(10), settings='model = "/home/private-name/models/large"')
    text = page(command, "a", "b")
    assert ("large" in text, "private-name" in text) == (True, False)


@pytest.mark.parametrize("mine", ["report.html", "report/settings.csv"])
def test_a_report_keeps_the_users_own_files(command, mine):
    store_run("a", solving(10))
    store_run("b", solving(30))
    Path("report").mkdir()
    Path(mine).write_text("mine")
    code, _, err = command("report", "a", "b", "--save", "csv")
    assert (code, Path(mine).read_text()) == (2, "mine")
    assert mine in err
    assert command("report", "a", "b", "--save", "csv", "--out", "both.html")[0] == 0


def test_a_runs_name_is_no_formula_in_a_spreadsheet(command):
    store_run("=1+1", solving(10))
    store_run("@b", solving(30))
    assert command("report", "=1+1", "@b", "--save", "csv")[0] == 0
    lines = [
        line for path in Path("report").glob("*.csv") for line in path.read_text().splitlines()
    ]
    cells = {cell for row in csv.reader(lines) for cell in row}
    assert {"'=1+1", "'@b"} <= cells
    assert not [cell for cell in cells if cell.startswith(("=", "@"))]


def test_the_first_k_responses_are_the_first_that_were_graded(command):
    run = RunFolder(store_run("a", {0: [[None, 0, 1, 0]]}, settings='eval.subsets = "first"'))
    for metric, value in [("pass@1", 0), ("pass@2", 1), ("max@2", 1), ("reward", 1 / 3)]:
        [scores], _ = read_scores([(run, 0)], f"eval/{metric}")
        assert list(scores.values()) == [pytest.approx(value)]
