"""A sweep's ranking, the arms that it stops, and the confirmation of its best."""

import json
import shutil
from itertools import combinations
from pathlib import Path
from statistics import fmean, variance

import numpy as np
import pytest
from helpers.runs import column
from helpers.stored import store_run
from scipy import stats

from ramet.runs.folder import FORMAT, RunFolder
from ramet.studies.ranking import arms_behind, hopeless_arms
from ramet.studies.results import StudyFolder, StudyManifest, StudyScores
from ramet.studies.sweep import _mean_of_tasks
from ramet.studies.workers import Workers

PROBLEMS = 50
LEVELS = {"lr=1": 0.2, "lr=2": 0.86, "lr=3": 0.4, "lr=4": 0.9, "lr=5": 0.6}


def summary():
    return json.loads(Path("sweep/summary.json").read_text())


def store(path, level, seed, start=0.2):
    """A run of one step that solves this share of the problems, give or take one by its seed."""
    solved = {0: round(start * PROBLEMS), 1: round(level * PROBLEMS)}
    order = np.random.default_rng([seed, solved[1]]).permutation(PROBLEMS)
    solved[1] += seed % 3 - 1
    rewards = {step: [[int(place < count)] for place in order] for step, count in solved.items()}
    store_run(path, rewards, seed=seed, info={"format": FORMAT})


@pytest.fixture
def sweep(train, command, monkeypatch):
    """Its runs are stored with the arm's entry of `levels`, or of `fresh` under a fresh seed."""
    ended = []

    def start(workers, job):
        seed = job.config.seed
        level = (run.levels | run.fresh if seed > 1000 else run.levels)[job.arm]
        run.done.append(job.name)
        if level is not None:
            store(job.config.out, level, seed)
            RunFolder(Path(job.config.out)).write_config(job.config)
        ended.append((job, level is not None))

    def run(*flags, expect=0):
        grid = f"optim.lr={','.join(arm[3:] for arm in run.levels)}"
        code, out, err = command(
            "study", "my.toml", "--grid", grid, "--steps", 1, "--out", "sweep", *flags
        )
        assert code == expect, err
        return " ".join(out.split())

    monkeypatch.setattr(Workers, "start", start)
    monkeypatch.setattr(Workers, "busy", property(lambda workers: bool(ended)))
    monkeypatch.setattr(Workers, "collect", lambda workers, seconds: [ended.pop(0)])
    monkeypatch.setattr(
        "ramet.studies.runner._is_finished", lambda _, job: Path(job.config.out).exists()
    )
    monkeypatch.setattr("ramet.studies.report.write_report", lambda *arguments: None)
    run.levels, run.fresh, run.done = dict(LEVELS), {}, []
    return run


def test_a_sweep_ranks_its_arms_and_claims_no_lead_without_fresh_seeds(sweep):
    output = sweep()
    standings = {arm: (each["rank"], each["standing"]) for arm, each in summary()["arms"].items()}
    assert [*standings.items()] == [
        ("lr=4", (1, "first")),
        ("lr=2", (2, "tied")),
        ("lr=5", (3, "behind")),
        ("lr=3", (4, "behind")),
        ("lr=1", (5, "behind")),
    ]
    assert (summary()["best"], summary()["tied"]) == ("lr=4", ["lr=2"])
    assert (summary()["verdict"], len(sweep.done)) == ("unconfirmed", 15)
    assert summary()["words"] in output
    assert "+0." not in output


@pytest.mark.parametrize(
    ("fresh", "verdict"),
    [(0.1, "confirmed"), (0.6, "provisional"), (0.88, "tied")],
)
def test_the_lead_comes_from_the_fresh_seeds_alone(sweep, fresh, verdict):
    sweep.levels = {"lr=1": 0.2, "lr=2": 0.86, "lr=4": 0.9}
    sweep.fresh = {"lr=2": fresh}
    output = sweep("--confirm", 5, "--seeds", "1,1002")
    final = summary()["confirmation"]
    assert final["seeds"] == [1001, 1003, 1004, 1005, 1006]
    assert (summary()["verdict"], [*final["arms"]]) == (verdict, ["lr=2", "lr=4"])
    assert final["arms"]["lr=4"]["difference"] == pytest.approx(0.9 - fresh)
    assert f"{0.9 - fresh:+.3f} (" in output


def test_a_confirmation_is_extended_and_counts_only_while_its_arms_and_seeds_do(sweep):
    sweep.levels, sweep.fresh = {"lr=1": 0.2, "lr=2": 0.86, "lr=4": 0.9}, {"lr=4": 0.1}
    sweep("--seeds", 1, "--confirm", 2)
    sweep("--seeds", 1, "--confirm", 5)
    sweep("--seeds", 1)
    assert len(sweep.done) == 3 + 10
    assert summary()["verdict"] == "reversed"
    sweep.levels["lr=5"] = 0.98
    sweep("--seeds", 1)
    assert summary()["confirmation"] is None
    sweep("--seeds", 1, "--confirm", 5)
    assert len(sweep.done) == 4 + 15
    assert summary()["verdict"] == "provisional"
    assert "another pair" in summary()["confirmation"]["arms"]["lr=5"]["words"]
    sweep("--seeds", "1,1001")
    assert summary()["confirmation"] is None


def test_a_confirmation_does_not_count_for_arms_that_were_trained_anew_otherwise(sweep):
    sweep.levels, sweep.fresh = {"lr=2": 0.86, "lr=4": 0.9}, {"lr=2": 0.1}
    sweep("--seeds", 1, "--confirm", 5)
    assert summary()["verdict"] == "confirmed"
    for arm in sweep.levels:
        shutil.rmtree(Path("sweep", arm))
    sweep("--seeds", 1, "--algorithm.kl", 0.5)
    assert (summary()["verdict"], summary()["confirmation"]) == ("unconfirmed", None)


def test_a_schedules_options_are_checked_before_any_run(train, command):
    grid = "optim.schedule=cosine,cosine_with_min_lr"
    code, _, err = command("study", "my.toml", "--grid", grid, "--metric", "reward", "--prepare")
    assert (code, "Arm schedule=cosine_with_min_lr: transformers'" in err) == (2, True), err


def test_a_failed_run_leaves_no_best_arm_until_it_is_done(sweep):
    sweep.levels = {"lr=1": 0.2, "lr=2": 0.5, "lr=3": None}
    assert "no best arm" in sweep("--seeds", 1, "--confirm", 2, expect=1)
    assert (summary()["best"], summary()["unfinished"]) == (None, ["lr=3/seed-1"])
    assert not Path("sweep/confirmation").exists()
    sweep.levels["lr=3"] = 0.9
    sweep("--seeds", 1, "--confirm", 2)
    assert [*summary()["confirmation"]["arms"]] == ["lr=2", "lr=3"]


def test_hopeless_arms_get_no_more_seeds_until_the_option_is_dropped(sweep):
    sweep.levels.pop("lr=5")
    sweep("--stop-early", "--seeds", "1,2")
    output = sweep("--stop-early")
    counts = {arm: len(each["seeds"]) for arm, each in summary()["arms"].items()}
    assert counts == {"lr=4": 3, "lr=2": 3, "lr=3": 2, "lr=1": 1}
    assert len(sweep.done) == 9
    assert "lr=1 was stopped: with the first seed it gained less than a tenth" in output
    assert "lr=3 was stopped: after 2 seeds it was clearly behind lr=4" in output
    assert (summary()["best"], summary()["unfinished"]) == ("lr=4", [])
    sweep()
    assert (len(sweep.done), summary()["stopped"]) == (12, {})


def test_the_runner_up_is_never_stopped():
    tables = {arm: np.full((3, 20), level) for arm, level in {"a": 0.9, "b": 0.1, "c": 0}.items()}
    assert [*hopeless_arms(tables, dict.fromkeys(tables, np.full((3, 20), 0.1)))] == ["c"]


def test_an_arm_that_starts_lower_is_judged_by_its_own_gain():
    levels = {"a": (0.6, 0.7), "b": (0.6, 0.65), "learns": (0.1, 0.55), "idle": (0.1, 0.1)}
    starts = {arm: np.full((2, 20), start) for arm, (start, _) in levels.items()}
    tables = {arm: np.full((2, 20), end) for arm, (_, end) in levels.items()}
    assert [*hopeless_arms(tables, starts)] == ["idle"]


def test_an_arm_is_behind_beyond_the_margin_that_all_pairs_give():
    scores = np.random.default_rng(0).normal(0, [[0.01], [0.01], [0.05], [0.05]], (4, 3))
    scores -= scores.mean(1, keepdims=True)
    pooled = fmean(variance(one - other) for one, other in combinations(scores, 2))
    own = variance(scores[0] - scores[1])
    assert own < pooled
    margin = stats.t.ppf(1 - 0.025 / 3, 3 * 2) * (pooled / 3) ** 0.5
    for gap, behind in ((0.99 * margin, ["c", "d"]), (1.01 * margin, ["b", "c", "d"])):
        shifted = scores - np.array([[0], [gap], [5], [6]])
        assert arms_behind(dict(zip("abcd", shifted[:, :, None], strict=True))) == behind


def test_a_mix_is_ranked_by_the_weighted_mean_of_its_trained_tasks():
    rng, weights = np.random.default_rng(0), {"x": 3.0, "y": 1.0, "probe": 0.0}
    tables = {task: rng.random((2, size)) for task, size in zip(weights, (5, 11, 7), strict=True)}
    each = [
        StudyScores(f"eval/{t}/pass@1", {"a": v}, {"a": v}, [], [], []) for t, v in tables.items()
    ]
    mean = _mean_of_tasks(each, weights)
    assert mean.metric == "eval/mean/pass@1"
    expected = 0.75 * tables["x"].mean(1) + 0.25 * tables["y"].mean(1)
    assert mean.tables["a"].mean(1) == pytest.approx(expected)


def test_the_page_of_a_stored_sweep_names_its_best_arm(command):
    arms = [f"algorithm=grpo,curriculum.objective=difficulty,lr={lr}" for lr in (1, 2)]
    folder = StudyFolder(Path("sweep"))
    for arm, level in zip(arms, (0.3, 0.8), strict=True):
        store(folder.run(arm, 1).path, level, 1)
    folder.write_manifest(StudyManifest(arms, [1], "auto", dict.fromkeys(arms, 1), [], ranked=True))
    assert command("report", "sweep")[0] == 0
    assert f"{arms[1]} ranks first, but one seed" in Path("sweep/report.html").read_text()


def test_real_runs_are_swept_confirmed_and_resumed(train, command, study_runs):
    flags = ["--grid", "optim.lr=0,0.01", "--steps", 2, "--metric", "reward", "--out", "sweep"]
    for _ in range(2):
        code, _, err = command("study", "my.toml", *flags, "--seeds", 1, "--confirm", 2)
        assert code == 0, err
    assert len(study_runs) == 6
    best, runner_up = (
        fmean(column("eval/reward", run)[-1] for run in Path("sweep/confirmation", arm).iterdir())
        for arm in summary()["arms"]
    )
    result = summary()["confirmation"]["arms"][summary()["best"]]
    assert result["difference"] == pytest.approx(best - runner_up)
    assert "On 2 fresh seeds" in Path("sweep/report.html").read_text()
