"""A run that collapses keeps its way back, and one that recovers or converges is not warned."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from helpers.runs import RUN

from ramet.metrics.callbacks import Event
from ramet.metrics.health import HealthWarnings, find_fall

RISE = list(np.linspace(0.1, 0.8, 40))


def history(curve, generator):
    """Of 8 problems of varied difficulty a step, with 8 responses each."""
    rates = np.clip(curve, 1e-4, 1 - 1e-4)[:, None].repeat(8, 1)
    means = generator.binomial(8, generator.beta(rates, 1 - rates)).mean(1) / 8
    return [
        {"step": step, "train/reward": mean, "train/reward_std": (mean * (1 - mean)) ** 0.5}
        for step, mean in enumerate(means, 1)
    ]


@pytest.mark.parametrize(
    ("curve", "has_fallen"),
    [
        ([0.5] * 300, False),
        ([0.05] * 100, False),
        (RISE + [0.0] * 10 + [0.99] * 10, False),
        (RISE + [0.0] * 3, True),
        (RISE + list(np.linspace(0.8, 0.2, 100)), True),
        ([0.15] * 50 + [0.0] * 30, True),
    ],
)
def test_a_fall_is_told_from_noise_on_any_scale(curve, has_fallen):
    generator = np.random.default_rng(0)
    runs = [history(curve, generator) for _ in range(100)]
    falls = [find_fall(run, 64) is not None for run in runs]
    assert falls.count(has_fallen) >= 95
    for row in (row for run in runs for row in run):
        row["train/reward"] = 40 * row["train/reward"] - 100
        row["train/reward_std"] *= 40
    assert [find_fall(run, 64) is not None for run in runs] == falls


def test_harder_problems_are_no_fall_while_evaluation_improves():
    rows = history([0.9] * 20 + [0.2] * 20, np.random.default_rng(0))
    assert find_fall(rows, 64)
    for row in rows[9::10]:
        row["eval/reward"] = row["step"] / 50
    assert not find_fall(rows, 64)


@pytest.mark.parametrize(
    ("last", "declared", "is_warned"),
    [(0.99, True, False), (0.99, False, False), (0.4, True, True), (0.3, False, True)],
)
def test_low_entropy_is_pointed_out_only_if_the_task_is_unsolved(caplog, last, declared, is_warned):
    rows = [
        {"step": step, "train/entropy": 0.5**step, "train/reward": reward, "train/reward_std": 0.1}
        | ({"train/correct": reward} if declared else {})
        for step, reward in enumerate([0.3] * 5 + [last] * 5, 1)
    ]
    HealthWarnings("fp32", 64, str).on_train_end(Event(10, 10, rows[-1], [], rows, Path()))
    assert ("Entropy has collapsed" in caplog.text) == is_warned


def test_the_checkpoint_from_before_a_fall_survives_pruning_and_a_resume(train, command):
    Path("reward.py").write_text(
        "def score(completions, trainer_state):\n"
        "    step = trainer_state.global_step + 1\n"
        "    level = 0 if 8 <= step <= 14 else step\n"
        "    return [level + i / 10 for i in range(len(completions))]"
    )
    flags = ["--eval.every", 0, "--checkpoint.keep", 1, "--steps"]
    assert "destroyed" not in train(*flags, 7)[1]
    assert [path.name for path in RUN.glob("checkpoints/*")] == ["step-7"]
    train(*flags, 7, "--checkpoint.keep", 3, "--out", "before")

    flags = ["--out", "fallen", *flags]
    train(*flags, 12)
    err = train(*flags, 14)[1]
    assert {path.name for path in Path("fallen/checkpoints").iterdir()} == {"step-4", "step-14"}
    advice = re.search(r"Warning: .* destroyed .* is kept: ramet (.*)", err)[1]
    assert command(*shlex.split(advice))[0] == 0
    assert command("export", "before", "--step", 4, "--out", "wanted")[0] == 0
    assert (
        len({Path(folder, "model.safetensors").read_bytes() for folder in ("DIR", "wanted")}) == 1
    )

    assert "destroyed" not in train(*flags, 19)[1]
    assert [path.name for path in Path("fallen/checkpoints").iterdir()] == ["step-19"]
