"""The files of a report, and its other views. test_page.py has what needs a browser."""

import csv
import re
from pathlib import Path
from xml.etree import ElementTree

import pytest
from helpers.runs import RUN, column
from helpers.stored import store_run
from helpers.tiny import read_rows, write_rows

import ramet
from ramet.learner.learner import Learner
from ramet.report.plots import Chart, Line, to_svg

ADAPTIVE = ["--prompting.mode", "adaptive", "--curriculum.objective", "advantage"]
ADAPTIVE += ["--curriculum.category", "answer", "--algorithm.kl", 0.01]
EARLIER_PAGE = """<!doctype html>
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; script-src 'nonce-0a1b'">
<title>a · ramet</title>"""


def test_two_evaluations_are_compared_problem_by_problem(train, command, llama):
    train("--steps", 8)
    for name, model in [("base", llama), ("trained", "run/model")]:
        assert command("eval", "my.toml", "--model", model, "--out", name)[0] == 0
    before, after = (read_rows(Path(name, "metrics.jsonl"))[0] for name in ("base", "trained"))
    gain = after["eval/pass@1"] - before["eval/pass@1"]
    assert gain > 0.1
    assert command("report", "base", "trained")[0] == 0
    assert f"Its difference from base is {gain:+.3f} (" in Path("report.html").read_text()


def test_a_label_stays_text_in_a_spreadsheet_a_picture_and_a_terminal(train, command):
    rows = [
        {"question": f"{i}?", "answer": 1, "level": ["=SUM(A1)", "\x1b[2J"][i % 2]}
        for i in range(20)
    ]
    write_rows(Path("rows.jsonl"), rows)
    texts = train(*ADAPTIVE, "--curriculum.category", "level", "--steps", 1, "--out", "r\x1bun")
    texts += command("report", "r\x1bun", "--save", "csv,svg")[1:]
    assert "\x1b" not in "".join(texts)
    assert "\n'=SUM(A1)," in Path("r\x1bun/report/by-category.csv").read_text()
    ElementTree.parse("r\x1bun/report/category-weights.svg")


def test_an_unfinished_run_has_a_report_that_says_so(train, monkeypatch):
    step = Learner.step
    monkeypatch.setattr(Learner, "step", lambda s, n, g: step(s, n, g) if n < 4 else 1 / 0)
    train(expect=1)
    assert "run is unfinished, at step 2 of 4." in (RUN / "report.html").read_text()


def test_several_runs_and_their_files(train, command):
    train("--steps", 2)
    train("--steps", 0, "--eval.every", 0, "--out", "empty")
    code, out, _ = command("report", "run", "empty", "--out", "both.html", "--save", "csv")
    assert (code, "both.html" in out) == (0, True)
    rows = list(csv.DictReader(Path("both/train-reward.csv").read_text().splitlines()))
    assert [float(row["value"]) for row in rows] == column("train/reward")
    write_rows(RUN / "metrics.jsonl", [{"step": 1, "train/reward": 0.5}])
    command("report", "run", "--save", "png,svg")
    assert (RUN / "report/train-reward.png").read_bytes().startswith(b"\x89PNG")
    assert "<svg" in (RUN / "report/train-reward.svg").read_text()
    for mistake in (["."], [], ["run", "--save", "gif"]):
        assert command("report", *mistake)[0] == 2


def test_accuracy_is_tabled_by_category_and_by_family(train, command):
    train("--steps", 1)
    names = ["category/a/b", "family/verify", "family/verify/category/a/b"]
    rows = [
        {"step": step}
        | {f"eval/{name}/pass@1": (step + i) / 10 for i, name in enumerate(names)}
        | {f"eval/{name}/problems": 7 for name in names}
        for step in (0, 1)
    ]
    write_rows(RUN / "metrics.jsonl", rows)
    command("report", RUN, "--save", "csv")
    tables = [(RUN / f"report/by-{kind}.csv").read_text() for kind in ("category", "family")]
    assert [table.splitlines()[1:] for table in tables] == [
        ["a/b,7,pass@1,0.000 → 0.100"],
        ["verify,7,pass@1,0.100 → 0.200"],
    ]


@pytest.mark.charts
def test_a_long_run_has_a_small_report(train, command):
    train(*ADAPTIVE, "--steps", 2)
    last = read_rows(RUN / "metrics.jsonl")[-1]
    write_rows(RUN / "metrics.jsonl", [last | {"step": step} for step in range(10_000)])
    assert command("report", RUN)[0] == 0
    assert (RUN / "report.html").stat().st_size < 10**6


@pytest.mark.parametrize("values", [[0.0], [0.5, 0.5], [1e-300, 2e-300], [-3e38, 3e38]])
def test_a_curve_of_any_range_is_drawn_with_a_mark_at_each_point(values):
    root = ElementTree.fromstring(to_svg(Chart("", [Line("a", [*range(len(values))], values)])))
    heights = [float(mark.get("y")) for mark in root.findall(".//{*}use")]
    assert len(heights) == len(values)
    assert all(0 < y < float(root.get("viewBox").split()[3]) for y in heights)


@pytest.mark.parametrize("name", ["report.html", "report/train-reward.csv"])
def test_a_file_of_the_users_is_not_overwritten(command, name):
    store_run("a", {0: [[0]], 1: [[1]]})
    store_run("b", {0: [[0]], 1: [[1]]})
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text("<title>Mine · ramet</title>")
    code, _, err = command("report", "a", "b", "--save", "csv")
    assert (code, name in err) == (2, True)
    assert Path(name).read_text() == "<title>Mine · ramet</title>"
    assert [*map(str, Path().glob("report*")), *map(str, Path().glob("report/*"))][-1] == name


def test_a_page_is_replaced_unless_it_has_been_edited(command):
    page = store_run("a", {0: [[0]]}) / "report.html"
    page.write_text(EARLIER_PAGE)
    for _ in range(2):
        assert command("report", "a")[0] == 0
    edited = page.read_text().replace("<h2>Result", "<h2>My result")
    page.write_text(edited)
    assert command("report", "a")[0] == 2
    assert "My result" in page.read_text()


def test_a_run_goes_on_beside_a_page_of_the_users(train):
    train("--steps", 0)
    (RUN / "report.html").write_text("Mine")
    assert "report.html is in the way" in train()[1]
    assert (RUN / "report.html").read_text() == "Mine"
    assert column("step") == [1, 2, 3, 4]


def test_without_correctness_show_and_the_result_give_rewards(command):
    store_run("a", {0: [[0.5, 0.5], [0, 0]], 1: [[2.5, None], [1, 2]]}, correctness=False)
    out = command("show", "a")[1]
    assert "1. reward 2.5, " in out
    assert "2. not graded, " in out
    assert "--problem include: rows:1." in out
    assert not re.search("right|wrong|correct", out)
    assert "no response that is marked wrong" in command("show", "a", "--wrong")[1]
    result = ramet.load_run("a")
    held_out = result.plot().axes[1]
    assert [*held_out.lines[0].get_ydata()] == pytest.approx([0.25, 5.5 / 3])
    assert not re.search("right|wrong|correct|pass@", result._repr_html_().partition("<img")[0])


def test_show_does_not_call_an_ungraded_response_wrong(command):
    store_run("a", {0: [[1, None], [0, None, 1], [None, 1]]})
    out = command("show", "a", "--wrong")[1]
    assert re.findall(r"(?m)^\d\. [a-z ]+", out) == ["1. wrong"]
    assert "rows:0" not in out


def test_an_evaluation_at_several_temperatures_has_a_curve_for_each_model(train, command):
    train("--steps", 8)
    assert command("eval", RUN, "--base", "--eval.temperatures", "0.3", "--out", "both")[0] == 0
    assert command("report", "both", "--save", "csv")[0] == 0
    [metrics] = read_rows(Path("both/metrics.jsonl"))
    saved = Path("both/report/pass-4-against-pass-1-by-temperature.csv").read_text().splitlines()
    points = {
        (row["series"], row["label"]): [float(row["pass@1"]), float(row["value"])]
        for row in csv.DictReader(saved)
    }
    names = {"0": ["greedy"] * 2, "1": ["pass@1", "pass@4"]}
    names["0.3"] = [f"temperature/0.3/pass@{k}" for k in (1, 4)]
    assert points == {
        (series, label): [metrics[f"{stage}/{name}"] for name in pair]
        for series, stage in [("before", "base"), ("after", "eval")]
        for label, pair in names.items()
    }
    by_k = Path("both/report/pass-k-against-k-before-and-after-rl.csv").read_text()
    assert f"before,4,{metrics['base/pass@4']},,\nafter,1,{metrics['eval/pass@1']},," in by_k
    assert f"pass@1 has changed by {metrics['change/pass@1']:+.3f}" in (
        Path("both/report.html").read_text()
    )
