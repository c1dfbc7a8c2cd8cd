"""A task of a mix that teaches nothing is pointed out."""

from pathlib import Path

import numpy as np
import pytest

from ramet.metrics.callbacks import Event
from ramet.metrics.health import HealthWarnings

PROMPTS, SAMPLES = {"large": 7, "small": 1}, 8


def figures(rewards):
    dead = np.ptp(rewards, axis=1) == 0
    metrics = {"reward": rewards.mean(), "reward_std": rewards.std(), "dead_groups": dead.mean()}
    return metrics | {"entropy": 1.0, "truncated": 0.0}


def warnings(caplog, small_rate, *, seed=0, resumed_at=0):
    """Of 100 steps, in which the large task's responses are right half of the time."""
    rng, history = np.random.default_rng(seed), []
    health = HealthWarnings("fp32", 64, str)
    caplog.clear()
    for step in range(1, 101):
        rates = {"large": 0.5, "small": small_rate}
        rewards = {t: rng.binomial(1, rates[t], (n, SAMPLES)) for t, n in PROMPTS.items()}
        row = figures(np.concatenate([*rewards.values()])) | {"skipped_updates": 0}
        for task in PROMPTS:
            metrics = figures(rewards[task])
            metrics |= {"problems": PROMPTS[task], "correct": metrics["reward"]}
            row |= {f"{task}/{name}": value for name, value in metrics.items()}
        row = {"step": step} | {f"train/{name}": value for name, value in row.items()}
        event = Event(step, 100, row, [], history, Path())
        if step == resumed_at + 1:
            health.on_train_begin(event)
        if step > resumed_at:
            health.on_step_end(event)
        history.append(row)
    health.on_train_end(event)
    return [record.getMessage() for record in caplog.records]


@pytest.mark.parametrize("resumed_at", [0, 95])
def test_a_task_that_teaches_nothing_is_named_once(caplog, resumed_at):
    [warning] = warnings(caplog, 0.0, resumed_at=resumed_at)
    assert warning.startswith("In small: ")
    assert "nothing is learned" in warning


def test_a_small_task_is_not_blamed_for_the_bad_luck_of_its_few_groups(caplog):
    """Two of its three groups are dead, so three in a row are in every run."""
    assert not [text for seed in range(10) for text in warnings(caplog, 0.05, seed=seed)]
