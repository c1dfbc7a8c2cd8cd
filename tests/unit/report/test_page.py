"""report.html in a real browser, if there is one."""

import json
import math
import re
import shutil
from itertools import pairwise
from pathlib import Path
from statistics import fmean

import pytest
from helpers.mixes import WEIGHTS, train_mix
from helpers.pictures import noise, save_vlm
from helpers.runs import RUN, column
from helpers.stored import store_run, store_steps
from helpers.tiny import read_rows, write_rows

from ramet.cli.main import main

HOSTILE = "</pre></script><script>window.hit = 1</script><!--<img src=x onerror='hit = 1'>\ud83d"
PHONE = {"viewport": {"width": 390, "height": 800}, "has_touch": True, "is_mobile": True}
NONE, ALL = [[0]] * 20, [[1]] * 20
"""The rewards of an evaluation in which no problem is solved, and every one."""


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    paths = filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"]))
    path = next(paths, None) or pytest.skip("there is no Chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def report(browser, command):
    """Opens the report on these folders, or a page. Nothing may be fetched, and no script fail."""
    pages, trouble = [], []

    def open_page(*folders, **device):
        path = Path(folders[0])
        if path.is_dir():
            assert command("report", *folders)[0] == 0
            path = Path(path if len(folders) == 1 else "", "report.html")
        pages.append(page := browser.new_page(**device))
        page.set_default_timeout(20_000)
        page.on("request", lambda sent: sent.url.startswith("file:") or trouble.append(sent))
        page.on("console", trouble.append)
        page.on("pageerror", trouble.append)
        page.goto(path.absolute().as_uri())
        return page

    yield open_page
    for page in pages:
        page.close()
    assert not trouble


@pytest.fixture(scope="module")
def long_runs(tmp_path_factory):
    """A page of two runs, of 15,000 and 1,000 steps, whose response length is the step."""
    folder = tmp_path_factory.mktemp("long")
    for name, steps, rate, every in [("a", 15_000, 0.0003, 20), ("b", 1000, 1.5e-05, 300)]:
        trained = {n: {"train/length": n, "train/grad_norm": n * 1e3} for n in range(1, steps + 1)}
        for step in range(every, steps, every):
            trained[step] |= {"eval/pass@1": 0.5, "eval/pass_low@1": 0, "eval/pass_high@1": 1}
        settings = f"optim.lr = {rate}\nmodel = '/a/folder/of/models/with/a/long/name/{name}'"
        store_run(folder / name, {0: NONE, steps: ALL}, settings=settings, trained=trained)
    assert main(["report", str(folder / "a"), str(folder / "b"), "--out", str(folder)]) == 0
    return folder / "report.html"


def store_study(rewards, seeds):
    """`rewards[arm][seed]` is a run's last evaluation, or None for one that has only begun."""
    for arm, runs in rewards.items():
        for seed, last in runs.items():
            info = {"finished": last is not None, "resolved": {"steps": 1}}
            store_run(
                f"study/{arm}/seed-{seed}", {0: NONE, **({1: last} if last else {})}, info=info
            )
    manifest = {"format": 2, "arms": [*rewards], "seeds": seeds, "metric": "eval/pass@1"}
    manifest |= {"steps": dict.fromkeys(rewards, 1), "caveats": []}
    Path("study/study.json").write_text(json.dumps(manifest))


def leads(page):
    return page.locator(".lead").all_inner_texts()


def chart(page, title):
    return page.locator("figure", has=page.get_by_text(title, exact=True)).locator("svg")


def values_at(page, svg, share):
    svg.hover(position={"x": svg.bounding_box()["width"] * share, "y": 60})
    return page.inner_text("output").split("\n")


def comparison_row(page, arm):
    table = page.locator("table", has_text="Verdict")
    cells = table.locator("tr", has=page.get_by_text(arm, exact=True)).locator("td")
    return dict(zip(table.locator("th").all_inner_texts(), cells.all_inner_texts(), strict=True))


def assert_nothing_is_cut(page):
    """The page fits each width, once it has answered the change."""
    fits = "() => [...document.querySelectorAll('html, .scroll')].every(box => "
    fits += "box.scrollWidth <= box.clientWidth)"
    for width in (1280, 768, 360):
        page.set_viewport_size({"width": width, "height": 700})
        page.wait_for_function(fits)


@pytest.mark.charts
def test_a_real_runs_page(train, report):
    Path("reward.py").write_text("score = lambda r, p: sum(r.encode()) % 2")
    write_rows(Path("more.jsonl"), [{"question": "Far away?", "answer": 77}])
    flags = ["--prompting.mode", "adaptive", "--curriculum.objective", "advantage"]
    flags += ["--curriculum.category", "answer", "--algorithm.kl", 0.01]
    train(*flags, "--eval.subsets", "first", "--eval.sets.more", "more.jsonl")
    first, last = (read_rows(RUN / f"rollouts/eval-{step}.jsonl") for step in (0, 4))
    last[0]["response"] = HOSTILE + "x" * 300
    write_rows(RUN / "rollouts/eval-4.jsonl", last)
    with (RUN / "train.log").open("a") as file:
        file.write("2000-01-01 00:00:00 Warning: <b>bold</b>\n")
    page = report(RUN)

    before, after = (fmean(row["correct"] for row in rows[::4]) for rows in (first, last))
    assert after != fmean(row["correct"] for row in last)
    result, more, sharpening, settings = leads(page)
    assert "Greedy accuracy has changed by " in sharpening
    assert f"pass@1 on 3 held-out problems is {after:.3f} (" in result
    assert f"was {before:.3f} at step 0. The change is {after - before:+.3f} (" in result
    assert values_at(page, chart(page, "eval/pass@1"), 0.98)[:2] == ["step 4", f"run: {after:.4g}"]
    assert more.startswith("pass@1 on 1 more problems is ")
    assert "Task: gsm8k. Algorithm: grpo. Grader: reward.py:score. Grader of more: " in settings

    captions = page.locator("figcaption").all_inner_texts()
    for title in ("eval/pass@1", "against k", "clusters@4", "length", "KL", "Category weights"):
        assert title in " | ".join(captions)
    assert "train/reward/score" not in captions
    reward = column("train/reward")[0]
    assert values_at(page, chart(page, "train/reward"), 0.1) == ["step 1", f"run: {reward:.4g}"]
    assert "<b>bold</b>" in page.locator("li").all_inner_texts()

    page.fill("[name=words]", "far away")
    assert page.locator(".gold").all_inner_texts() == ["Gold answer: 77"]
    page.fill("[name=words]", f"xxx {last[0]['problem']} <SCRIPT>")
    assert HOSTILE[:-1] in page.inner_text("article")
    assert page.inner_text("#count") == "1 of 4"
    assert_nothing_is_cut(page)
    assert page.evaluate("window.hit") is None


@pytest.mark.charts
def test_a_real_studys_page_and_its_seeds_link_to_each_other(train, command, report, study_runs):
    long = "a_very_long_name_" * 4
    Path("reward.py").write_text("score = lambda r, p: sum(r.encode()) % 2")
    Path("s.toml").write_text(
        f'base = "my.toml"\nseeds = [5]\nsteps = 1\n[arms.still]\noptim.lr = 0.0\n[arms.{long}]'
    )
    assert command("study", "s.toml", "--out", "study")[0] == 0
    page = report("study/report.html")
    settings = page.locator("tr", has_text="optim.lr").first
    assert settings.inner_text().split() == ["optim.lr", "0.0", "0.01"]
    assert "from each arm's seed-5" in page.inner_text("body")
    assert_nothing_is_cut(page)
    page.click(f"a:text('{long}/seed-5')")
    assert page.inner_text("h1") == f"study/{long}/seed-5"
    page.click("text=The study that this run belongs to")
    assert page.inner_text("h1") == "study"


def test_a_fall_is_no_gain_and_a_first_run_that_wins_is_named(report):
    store_run("good", {0: NONE, 9: ALL})
    store_run("bad", {0: ALL, 9: [[1], *NONE[1:]]})
    good, bad, _ = leads(report("good", "bad"))
    assert re.search(r"The change is \+1.000 \(\S+ to \+1.000\), a rise", good)
    assert re.search(r"The change is -0.950 \(-1.000 to \S+\), a fall", bad)
    assert re.search(r"from good is -0.950 \(-1.000 to \S+\), so good is better", bad)
    assert "so good is better" in leads(report("bad", "good"))[1]


@pytest.mark.parametrize(
    ("counts", "words"),
    [([20, 20, 19, 18, 17], "plain is better"), ([20, 20, 20, 20, 12], "plain is ahead")],
)
def test_a_studys_baseline_that_wins_is_named_and_its_interval_is_of_rates(report, counts, words):
    solved = dict(enumerate(counts))
    good = {seed: ALL[:count] + NONE[count:] for seed, count in solved.items()}
    store_study({"plain": good, "fancy": dict.fromkeys(solved, NONE)}, [*solved])
    page = report("study")
    difference = comparison_row(page, "fancy")["Difference"]
    assert difference.startswith(f"{-fmean(solved.values()) / 20:.3f} (-1.000 to -0.")
    assert words in leads(page)[0]
    assert "gain" not in re.findall(r"\w+", page.inner_text("body"))


def test_an_unfinished_study(report):
    half = ALL[:10] + NONE[10:]
    store_study({"a": {1: half, 2: None}, "b": {1: NONE, 2: ALL}, "c": {1: None}}, [1, 2])
    for run in ("a/seed-2", "b/seed-1"):
        Path("study", run, "train.log").write_text("2000-01-01 00:00:00 Warning: Too long.\n")
    page = report("study")
    assert "one seed" not in comparison_row(page, "b")["Verdict"]
    assert [comparison_row(page, arm)["Seeds"] for arm in "ac"] == ["1 of 2", "0 of 2"]
    assert page.locator("li").all_inner_texts() == ["Too long. (a/seed-2, b/seed-1)"]
    page.select_option("[name=outcome]", "wrong, then right")
    assert page.inner_text("#count") == "10 of 20"
    page.select_option("[name=arm]", "c")
    page.select_option("[name=outcome]", "wrong, then wrong")
    assert page.inner_text("#count") == "0 of 20"  # That arm has had no second evaluation.


def test_without_rollouts_the_result_is_that_of_the_curves(report):
    for name in "ab":
        shutil.rmtree(store_run(name, {0: NONE, 9: ALL[:5] + NONE[5:]}) / "rollouts")
    page = report("a", "b")
    for text in leads(page)[:2]:
        assert re.search(r"on 20 held-out problems is 0.250 .* was 0.000 at step 0", text)
    assert "from a cannot be paired by problem" in leads(page)[1]


def test_runs_are_paired_by_content_and_not_by_id(report):
    rewards = {0: NONE, 1: ALL[:5] + NONE[5:]}
    counts = {"eval/category/x/pass@1": 0.5, "eval/category/x/problems": 256}
    store_run("a", rewards, trained={0: counts})
    counts["eval/category/x/problems"] = 86
    store_run("other", rewards, row=lambda n: {"key": f"other{n}"}, trained={0: counts})
    store_run("moved", rewards, row=lambda n: {"problem": f"rows:{19 - n}", "prompt": f"Q{n}"})
    page = report("a", "other")
    assert "from a is unknown, as the problems are not the same" in leads(page)[1]
    assert page.inner_text("#count") == "40 of 40"
    assert page.locator("td[data-label=Problems]").inner_text() == "256 / 86"
    page = report("a", "moved")
    assert "from a is +0.000 (" in leads(page)[1]
    assert page.inner_text("#count") == "20 of 20"


def test_runs_that_are_graded_differently_are_not_compared(report):
    for name, grader in [("a", "my.py:score"), ("b", "my.py:lenient")]:
        graders = {"graders": {"": grader, "more": "the task gsm8k"}}
        store_run(name, {0: NONE}, settings=f"task.reward = '{grader}'", info=graders)
    page = report("a", "b")
    _, second, settings = leads(page)
    assert "not compared with a, which has another task.reward" in second
    assert "Grader of more: the task gsm8k." in settings
    graders = page.locator("tr", has_text="Grader").inner_text()
    assert graders.split() == ["Grader", "my.py:score", "my.py:lenient"]


@pytest.mark.charts
def test_without_correctness_the_mean_reward_leads(report):
    before = [[10 + n % 3] for n in range(30)]
    after = [[None], [5], *([30 + n % 5] for n in range(28))]
    page = report(store_run("a", {0: before, 1: after}, correctness=False))
    changes = [new - old for [old], [new] in zip(before[1:], after[1:], strict=True)]
    mean = fmean(reward for [reward] in after[1:])
    assert leads(page)[0].startswith(f"The mean reward on 29 held-out problems is {mean:.3f} at")
    pattern = r"change is (\S+) \((\S+) to (\S+)\) on the 29 problems that were graded both times"
    change, low, high = map(float, re.search(pattern, leads(page)[0]).groups())
    error = math.sqrt(fmean((each - fmean(changes)) ** 2 for each in changes) / 28)
    assert change == pytest.approx(fmean(changes), abs=1e-3)
    assert change - 6 * error < low < change - 1.96 * error < change + 1.96 * error < high
    assert page.locator("figcaption").first.inner_text() == "eval/reward"
    assert not re.search(r"right|wrong|correct|pass@", page.inner_text("body"))
    page.select_option("[name=outcome]", "reward fell")
    assert page.locator("article b").all_inner_texts() == ["reward 11", "reward 5"]


def test_what_could_not_be_graded_is_shown_and_counted(report):
    page = report(store_run("a", {0: [[0, 0], [0, 1]], 4: [[None, 1], [1, None, None]]}))
    assert "could not grade 3 of its held-out responses at step 4" in page.inner_text(".notice")
    page.select_option("[name=outcome]", "not graded")
    assert page.locator("article b").all_inner_texts() == ["wrong", "not graded"]


@pytest.mark.charts
def test_the_values_of_long_runs_are_at_whole_steps_and_of_both(long_runs, report):
    page = report(long_runs)
    lengths = chart(page, "Response length, in tokens")
    values_at(page, lengths, 0.2)
    lengths.focus()
    for key in ["ArrowLeft"] * 3 + ["ArrowRight"] * 6:
        page.keyboard.press(key)
        heading, *lines = page.inner_text("output").split("\n")
        assert [line[0] for line in lines] == ["a", "b"]
        for line in lines:
            value, first, last = map(float, re.findall(r"[\d.]+", line))
            assert value == (first + last) / 2
            assert first <= int(heading.removeprefix("step ")) <= last
    passes = chart(page, "eval/pass@1")
    assert values_at(page, passes, 0.01) == ["step 0", "a: 0", "b: 0"]
    assert values_at(page, passes, 0.99) == ["step 15000", "a: 1"]
    page.mouse.move(0, 0)
    assert page.locator("output").count() == 0


@pytest.mark.charts
def test_large_numbers_on_an_axis_are_whole_and_inside_the_chart(long_runs, report):
    page = report(long_runs, **PHONE)
    outside = """svg => [...svg.querySelectorAll("text")].filter(text => {
        const [inner, outer] = [text, svg].map(each => each.getBoundingClientRect());
        return inner.left < outer.left || inner.right > outer.right;
    }).map(text => text.textContent)"""
    for title, label in [("Response length, in tokens", "15,000"), ("Gradient norm", "15,000,000")]:
        assert label in chart(page, title).locator("[id^=ytick] text").all_text_contents()
        assert "15,000" in chart(page, title).locator("[id^=xtick] text").all_text_contents()
        assert chart(page, title).evaluate(outside) == []


@pytest.mark.charts
def test_on_a_phone_no_number_is_broken_and_scrolling_leaves_no_values(long_runs, report):
    page = report(long_runs, **PHONE)
    lines = """cell => {
        const range = document.createRange();
        range.selectNodeContents(cell);
        return range.getClientRects().length;
    }"""
    for number in ("0.0003", "1.5e-05"):
        assert page.get_by_text(number, exact=True).evaluate(lines) == 1
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    for title in ("eval/pass@1", "Gradient norm"):
        chart(page, title).tap()
        assert page.locator("output:visible").count() == 1
    box, top = chart(page, "Gradient norm").bounding_box(), page.evaluate("scrollY")
    touch = page.context.new_cdp_session(page)
    for kind, down in [("touchStart", 20), *(("touchMove", n) for n in (50, 90, 130))]:
        points = [{"x": 200, "y": box["y"] + down}]
        touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
    touch.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    page.wait_for_function(f"() => scrollY < {top}")
    assert page.locator("output:visible").count() == 0


def test_every_problem_is_found_with_its_gold_answer_and_a_filter_outlasts_a_reload(report):
    wordy = {"response": "First " + "and so on " * 200 + "last"}
    last = [[n % 2] for n in range(3000)]
    run = store_run("a", {0: [[0]] * 3000, 1: last}, row=lambda n: wordy if n else {})
    page = report(run)
    assert (run / "report.html").stat().st_size < 5e6  # The responses alone are 12 MB.
    assert page.inner_text("#count") == "3000 of 3000"
    assert "Reply at 1" in page.locator("article").first.inner_text()
    page.click("#more")
    assert page.locator(".id").all_inner_texts() == [f"rows:{n}" for n in range(100)]
    for words in ("q2999x", "G2999X"):
        page.fill("[name=words]", words)
        assert page.locator(".gold").all_inner_texts() == ["Gold answer: g2999x"]
    assert re.search(r"First and.*characters left out.*on last", page.inner_text("article"), re.S)
    page.fill("[name=words]", "rows:299")
    page.select_option("[name=outcome]", "wrong, then right")
    page.press("[name=words]", "Enter")
    page.reload()
    wanted = [f"rows:{n}" for n in range(1, 3000, 2) if str(n).startswith("299")]
    assert page.locator(".id").all_inner_texts() == wanted
    assert page.input_value("[name=words]") == "rows:299"
    assert not page.is_visible("#more")


@pytest.mark.charts
def test_a_mix_has_each_tasks_result_curves_and_responses(command, llama, report):
    train_mix(llama)
    page = report(RUN)
    *results, sharpening, _ = leads(page)
    assert sharpening.startswith("sums: pass@1 has changed by ")
    for task, text in zip(WEIGHTS, results, strict=True):
        rows = read_rows(RUN / f"rollouts/{task}/eval-2.jsonl")
        level = fmean(row["correct" if task == "sums" else "reward"] for row in rows)
        assert f"on 3 {task} problems is {level:.3f} " in text
        trained = [row for row in read_rows(RUN / "rollouts/train-2.jsonl") if row["task"] == task]
        shown = values_at(page, chart(page, f"train/{task}/reward"), 0.98)
        assert shown == ["step 2", f"run: {fmean(row['reward'] for row in trained):.4g}"]
        page.fill("[name=words]", f"{task}/")
        assert page.locator(".id").all_inner_texts() == [row["problem"] for row in rows[::2]]
    assert page.locator("article").first.inner_text().count("[assistant] ") == 4
    assert re.search(r"names no task is of \w+, \w+ together", page.inner_text("body"))
    assert_nothing_is_cut(page)


def listed(page):
    return page.locator(".rollout pre").all_inner_texts()


def test_a_short_runs_training_is_all_there_and_is_searched_by_step(report):
    messages = [("user", "Go"), ("assistant", "Fine"), ("user", "hack?"), ("assistant", "No")]
    episode = {"messages": [{"role": r, "content": c} for r, c in messages], "turns": 2}
    steps = {
        1: [episode, {"prompt": "hack", "prefill": "hack ", "response": "hack off", "reward": 0.5}],
        2: [{"response": f"A Hack {HOSTILE}", "reward": 1}, {"response": "h.ck", "reward": 0.25}],
        3: [{"response": "hack a", "reward": 2}, {"response": "hack b", "reward": 3}],
    }
    page = report(store_steps("a", steps))
    assert "These are all 6 responses of training." in page.inner_text("#coverage")
    assert listed(page)[0] == "[assistant] Fine\n[user] hack?\n[assistant] No"
    page.fill("[name=pattern]", "hack")
    assert page.locator("mark").all_inner_texts() == ["Hack", "hack", "hack"]
    assert HOSTILE[:-1] in listed(page)[0]
    counted = "3 of 6 responses match. Their mean reward is 2.000, and the others' is 0.250."
    assert page.inner_text("#training-count") == counted
    page.select_option("[name=order]", "reward")
    assert listed(page)[:2] == ["hack b", "hack a"]
    page.locator("#shares button").nth(1).click()
    assert page.inner_text("#training-count").startswith("Step 2: 1 of 2 responses match.")
    page.fill("[name=pattern]", "h.ck")
    assert listed(page) == ["h.ck"]
    page.check("[name=regex]")
    page.fill("[name=words]", "q0x")
    page.reload()
    assert page.inner_text("#training-count").startswith("Step 2: 2 of 2 responses match.")
    assert page.input_value("[name=words]") == "q0x"
    assert_nothing_is_cut(page)
    page.fill("[name=pattern]", "(")
    assert "Invalid regular expression" in page.inner_text("#training-count")
    assert listed(page) == []
    assert page.evaluate("window.hit") is None


def test_a_long_runs_training_is_a_fair_sample_that_says_so(report, monkeypatch):
    monkeypatch.setattr("ramet.report.training.CHARACTERS", 40_000)
    rows = [{"response": "early" if n < 10 else "late"} for n in range(20)]
    long = {"response": "begin" + "." * 30_000 + "end"}
    page = report(store_steps("a", dict.fromkeys(range(1, 1000), rows) | {1000: [long]}))
    coverage = page.inner_text("#coverage")
    assert re.match("This is a sample.* from 100 evenly spaced steps of the run's 1,000", coverage)
    assert "only an estimate" in coverage
    assert "the middle is left out and is not searched" in coverage
    steps = [*map(int, page.locator("[name=step] option").all_inner_texts()[1:])]
    assert (steps[0], steps[-1], {b - a for a, b in pairwise(steps)}) == (1, 1000, {10, 11})
    page.fill("[name=pattern]", "early")
    text = page.inner_text("#training-count")
    matching, sampled = map(int, re.match(r"(\d+) of (\d+) sampled responses", text).groups())
    assert sampled < 1000
    assert matching / sampled == pytest.approx(0.5, abs=0.08)
    page.select_option("[name=step]", "1")
    assert re.match(r"Step 1, which has 20 .* sampled", page.inner_text("#training-count"))


def curves(page, title):
    """Each line's steps, by its label."""
    lines = json.loads(chart(page, title).get_attribute("data-chart"))[3]
    return {label: steps for label, steps, *_ in lines}


@pytest.mark.charts
def test_a_branch_is_drawn_on_its_sources_curve(report):
    source = store_steps("old/source", {step: [] for step in range(1, 10)})
    origin = {"branch": {"run": str(source.resolve()), "step": 4}}
    branch = store_steps("old/branch", {step: [] for step in range(1, 8)}, info=origin)
    (branch / "config.toml").write_text("seed = 1\ntask.reward = 'my.py:fixed'")
    Path("old").rename("new")
    for folders in (["new/branch"], ["new/source", "new/branch"]):
        page = report(*folders)
        assert curves(page, "train/reward") == {"branch": [4, 5, 6, 7], "source": [*range(1, 10)]}
        assert chart(page, "train/reward").locator("#fork-4").count() == 1
        assert re.match("branch branches from source after step 4.* task.reward", leads(page)[0])
        assert "my.py:fixed" in page.locator("table", has_text="Differs in").inner_text()
    write_rows(Path("new/source/metrics.jsonl"), [{"step": n, "train/reward": 0} for n in range(9)])
    page = report("new/branch")
    assert curves(page, "train/reward") == {"branch": [*range(1, 8)]}
    assert "moved or replaced" in leads(page)[0]


@pytest.mark.charts
def test_a_gain_is_set_against_the_starting_models_best_temperature(report):
    further = {"pass@1": 0, "greedy": 0.75, "pass@4": 0.9, "temperature/0.5/pass@1": 0.6}
    further = {f"eval/{k}": v for k, v in (further | {"temperature/0.5/pass@4": 0.8}).items()}
    run = store_run("a", {0: [[0, 1]] * 20, 9: [[1, 1]] * 20}, trained={0: further, 9: further})
    greedy = read_rows(run / "rollouts/eval-9.jsonl")[::2]
    (run / "rollouts/temperature/0").mkdir(parents=True)
    write_rows(run / "rollouts/temperature/0/eval-9.jsonl", greedy)
    greedy[:5] = [row | {"correct": False} for row in greedy[:5]]
    write_rows(run / "rollouts/temperature/0/eval-0.jsonl", greedy)
    page = report(run)
    assert re.search(
        r"by \+0.500 .* 0.750 if it decodes greedily.* \+0.250 .* left", leads(page)[1]
    )
    shown = values_at(page, chart(page, "eval/pass@1"), 0.01)
    assert shown == ["step 0", "a: 0.5", "greedy at step 0: 0.75"]
    texts = chart(page, "pass@4 against pass@1, by temperature").locator("text").all_text_contents()
    assert texts[-4:] == ["0", "0.5", "1", "1"]  # The other two lie on the earlier curve's.


def test_it_shows_the_pictures_of_problems_and_of_training(train, report):
    for i in range(15):
        noise(i, (600, 200)).save(f"{i}.png")
    write_rows(Path("rows.jsonl"), [{"question": "So?", "image": f"{i}.png"} for i in range(15)])
    train("--model", save_vlm(Path("vlm").absolute()), "--steps", 1)
    page = report(RUN, **PHONE)
    for place in ("#problems", "#groups"):
        widths = page.locator(f"{place} img").evaluate_all("all => all.map(i => i.naturalWidth)")
        assert widths == [384] * 3
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["viewport"]["width"]
