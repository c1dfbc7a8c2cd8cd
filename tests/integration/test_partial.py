"""Whole runs with rollout.partial."""

import json
import shutil
from pathlib import Path

import pytest
from helpers.runs import RUN, column, contents, gain
from helpers.tiny import save_tiny, thorough

from ramet.rollout.buffer import RolloutBuffer

GAME = """
import ramet

class Letters(ramet.Environment):
    def reset(self, problem, seed):
        self.left = 1 + seed % 4
        return f"Write letters, {self.left} times."

    def step(self, reply):
        self.left -= 1
        reward = sum(c.isascii() and c.isalpha() for c in reply) / 9
        return ramet.Step(f"{reward:.1f}", reward, not self.left)
"""
EPISODES = [
    *("--task.environment", "game.py:Letters", "--task.name", "auto", "--task.reward", "[]"),
    *("--task.prompt", "auto", "--rollout.max-turn-tokens", 4),
]
ADAPTIVE_MIX = [
    *("--tasks.a.weight", 2, "--tasks.b.system", "Shout.", "--prompting.mode", "adaptive"),
    *("--curriculum.objective", "advantage", "--algorithm.name", "dapo"),
    *("--algorithm.loss", "dppo", "--task.reward", "rare.py:score"),
]


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    """A model for which one token in seven ends the response, so that their lengths differ."""
    ends = {"eos_token_id": [0, *range(200, 240)]}
    return save_tiny(tmp_path_factory.mktemp("uneven"), generation=ends)


@pytest.fixture
def partial(train, uneven):
    Path("game.py").write_text(GAME)
    Path("rare.py").write_text("def score(response, problem):\n    return float('a' in response)")
    flags = ["--model", uneven, "--rollout.partial=true", "--rollout.max-tokens", 24]
    return lambda *more: train(*flags, *more)


@pytest.fixture
def trained(monkeypatch):
    """The number of each draw that reaches the learner."""
    numbers, next_batch = [], RolloutBuffer.next_batch

    def noted(buffer, step):
        groups = next_batch(buffer, step)
        numbers.extend(group.request.number for group in groups)
        return groups

    monkeypatch.setattr(RolloutBuffer, "next_batch", noted)
    return numbers


def carried_replies(step):
    state = json.loads((RUN / "checkpoints" / f"step-{step}" / "state.json").read_text())
    return [log for group in state["carried"].values() for log in group["replies"]]


@pytest.mark.parametrize(
    "flags",
    [
        pytest.param(["--algorithm.name", "ppo", "--algorithm.distill-weight", 0.5], id="ppo"),
        pytest.param(ADAPTIVE_MIX, id="mix"),
        # Its unfinished episodes hold all the workers while it is evaluated.
        pytest.param([*EPISODES, "--task.workers", 8], id="episodes"),
        thorough(["--cluster.workers", 2]),
        thorough([*EPISODES, "--cluster.workers", 2]),
        thorough(["--precision", "bf16", "--lora.rank", 2, "--rollout.cache-gb", 4e-5]),
    ],
)
def test_it_trains_on_each_draw_once_and_resumes_bit_for_bit(partial, trained, flags):
    flags = [*flags, "--steps", 6, "--checkpoint.keep", 3]
    partial(*flags)
    assert trained != sorted(trained) == list(range(len(trained)))
    assert 0 < max(column("train/staleness")) <= 2
    last_replies = [log[-1] for log in carried_replies(2) if log]
    assert any(reply["token_ids"] and not reply["is_finished"] for reply in last_replies)
    tokens = sum(len(reply["token_ids"]) for log in carried_replies(2) for reply in log)
    assert column("tokens/carried")[1] == tokens
    assert carried_replies(6) == []
    whole = contents(RUN)
    for step in (4, 6):
        shutil.rmtree(RUN / "checkpoints" / f"step-{step}")
    assert "Resuming after step 2" in partial(*flags)[1]
    assert contents(RUN) == whole


def test_it_learns_and_an_evaluation_in_between_changes_nothing(partial):
    flags = ["--algorithm.name", "dppo", "--steps", 12, "--eval.problems", 2]
    partial(*flags)
    partial(*flags, "--eval.every", 0, "--out", "unevaluated")
    assert contents(RUN)[2] == contents(Path("unevaluated"))[2]
    assert gain(RUN) > 0.2


def test_generate_leaves_only_whole_responses_for_later(partial, trained):
    partial("--rollout.engine", "transformers", "--eval.every", 0)
    assert sorted(trained) == list(range(12))
    assert all(r["is_finished"] or not r["token_ids"] for log in carried_replies(2) for r in log)


@pytest.mark.thorough
def test_ray_workers_go_on_under_new_weights_and_evaluate_in_between(partial, trained, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    flags = ["--cluster.mode", "async", "--cluster.rollout-workers", 2, "--steps", 8]
    partial(*flags)
    assert sorted(trained) == list(range(24))
    assert 0 < max(column("train/staleness")) <= 2


def test_it_says_when_no_group_may_wait(partial):
    assert "rollout.partial has no effect" in partial("--cluster.staleness", 0, "--steps", 0)[1]


def test_a_token_budget_counts_what_is_carried(partial):
    partial("--rollout.token-budget", 300, "--steps", 50, "--eval.every", 0)
    trained, carried = column("tokens/completion"), column("tokens/carried")
    assert sum(trained[:-1]) + carried[-2] < 300 <= sum(trained) + carried[-1]
    assert sum(trained) < 300
