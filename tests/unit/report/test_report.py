"""report.html, in a real browser if there is one."""

import csv
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest
from helpers.runs import RUN, column
from helpers.tiny import read_rows, write_rows

from ramet.learner.learner import Learner
from ramet.report.plots import Chart, Line, to_svg

pytestmark = pytest.mark.charts

HOSTILE = "</pre><script>window.hit = 1</script><img src=x onerror='window.hit = 1'>\ud83d"
ADAPTIVE = ["--prompting.mode", "adaptive", "--curriculum.objective", "advantage"]
ADAPTIVE += ["--curriculum.category", "answer", "--algorithm.kl", 0.01]


def chromium():
    found = next(
        filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None
    )
    return found or pytest.skip("there is no Chromium on the PATH")


def test_the_page_in_a_browser(train, command):
    from playwright.sync_api import sync_playwright

    path = chromium()
    train(*ADAPTIVE)
    rows = read_rows(RUN / "rollouts/eval-4.jsonl")
    rows[0] |= {"response": HOSTILE + "x" * 300, "correct": True}
    write_rows(RUN / "rollouts/eval-4.jsonl", rows)
    with (RUN / "train.log").open("a") as file:
        file.write("2000-01-01 00:00:00 Warning: <b>bold</b>\n")
    assert command("report", RUN)[0] == 0
    with sync_playwright() as playwright:
        page, trouble = playwright.chromium.launch(executable_path=path).new_page(), []
        page.on(
            "request", lambda request: request.url.startswith("file:") or trouble.append(request)
        )
        page.on("console", trouble.append)
        page.on("pageerror", trouble.append)
        page.goto((RUN / "report.html").absolute().as_uri())
        captions = " | ".join(page.locator("figcaption").all_inner_texts())
        for title in (
            "eval/pass@1",
            "against k",
            "clusters@4",
            "reward/score",
            "length",
            "Entropy",
            "KL",
            "families",
            "Category weights",
        ):
            assert title in captions
        assert "<b>bold</b>" in page.locator("li").all_inner_texts()
        assert page.locator("article:visible").count() == 3
        page.fill("#words", "<SCRIPT>")
        assert HOSTILE[:-1] in page.locator("article:visible").inner_text()
        page.select_option("#change", "lost")
        assert page.inner_text("#count") == "0 of 3"
        page.fill("#words", "")
        page.select_option("#change", "")
        for width in (1280, 360):
            page.set_viewport_size({"width": width, "height": 700})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.evaluate("window.hit") is None
        assert not trouble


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
        ["a/b,7,0.000 → 0.100"],
        ["verify,7,0.100 → 0.200"],
    ]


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
