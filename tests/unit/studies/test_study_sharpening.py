"""How much of an arm's gain is left against its start at the best temperature."""

import json
from pathlib import Path
from statistics import fmean

import numpy as np
import pytest
from helpers.stored import store_run

from ramet.metrics.rollouts import temperature_name
from ramet.runs.folder import FORMAT
from ramet.studies.results import StudyFolder, StudyManifest
from ramet.studies.statistics import Estimate

SEEDS, PROBLEMS = [1, 2, 3], 60
LEVELS = {
    "surer": {(0, 1): 0.3, (0, 0): 0.6, (0, 0.5): 0.4, (1, 1): 0.6, (1, 0): 0.6},
    "learns": {(0, 1): 0.2, (0, 0): 0.3, (0, 0.5): 0.5, (1, 1): 0.9, (1, 0): 0.95},
    "older": {(0, 1): 0.3, (1, 1): 0.6},
}
"""By arm, the chance of a correct response at each step and temperature."""


def stored_study(arms, metric="auto"):
    """Returns whether each response was correct, by arm, step and temperature."""
    rng, folder, correct = np.random.default_rng(0), StudyFolder(Path("study")), {}
    for arm in arms:
        for key, level in LEVELS[arm].items():
            correct[arm, *key] = (rng.random((len(SEEDS), PROBLEMS)) < level).astype(float)
        for row, seed in enumerate(SEEDS):
            run = folder.run(arm, seed)
            rewards = {step: correct[arm, step, 1][row, :, None].tolist() for step in (0, 1)}
            settings = "eval = { temperature = 1.0, temperatures = [0.5] }"
            store_run(run.path, rewards, seed=seed, settings=settings, info={"format": FORMAT})
            for step, temperature in (key for key in LEVELS[arm] if key[1] != 1):
                pairs = zip(
                    run.rollouts("eval-0"), correct[arm, step, temperature][row], strict=True
                )
                rows = [saved | {"correct": bool(value), "reward": value} for saved, value in pairs]
                run.write_rollouts(f"eval-{step}", rows, temperature_name(temperature))
    folder.write_manifest(StudyManifest(arms, SEEDS, metric, dict.fromkeys(arms, 1), []))
    return correct


def summary():
    return json.loads(Path("study/summary.json").read_text())


def test_each_arm_is_set_against_its_start_at_the_best_temperature(command):
    correct = stored_study([*LEVELS])
    code, out, err = command("report", "study")
    assert code == 0, err
    gains = summary()["sharpening"]["eval/pass@1"]
    assert {arm: each["best_temperature"] for arm, each in gains.items()} == {
        "surer": 0,
        "learns": 0.5,
    }
    ends = {"gain": (1, 1), "left": (1, 0.5), "over_greedy": (1, 0), "greedy": (0, 0)}
    for name, (after, before) in ends.items():
        differences = correct["learns", 1, after] - correct["learns", 0, before]
        expected = [fmean(differences.flat), *Estimate.of(differences).interval()]
        assert [*gains["learns"][name].values()] == pytest.approx(np.minimum(expected, 1))
    warning = "A lower temperature may explain the whole gain in eval/pass@1 of surer."
    assert warning in out
    assert warning in Path("study/report.html").read_text()


def test_arms_are_compared_by_greedy_accuracy(command):
    correct = stored_study(["surer", "learns"], "eval/greedy")
    assert command("report", "study")[0] == 0
    difference = correct["learns", 1, 0] - correct["surer", 1, 0]
    assert summary()["arms"]["learns"]["difference"] == pytest.approx(difference.mean())


def test_runs_that_did_not_decode_greedily_get_no_verdict_on_it(command):
    stored_study(["surer", "older"], "eval/greedy")
    assert "did not decode greedily" in command("report", "study")[1]
    flags = ["--metric", "greedy", "--eval.greedy", "false"]
    assert "Set eval.greedy" in command("study", "testbed_sdpo", *flags)[2]
