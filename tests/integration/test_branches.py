"""Branches, and a run or a checkpoint in the place of a model."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from helpers.runs import REWARD, ROWS, RUN, column, contents, letters
from helpers.tiny import read_rows, thorough
from safetensors.torch import load_file

import ramet
from ramet.runs.branch import find_branch

NEW, FORK = Path("new"), RUN / "checkpoints" / "step-2"
STATEFUL = [
    *("--algorithm.name", "ppo", "--algorithm.kl", 0.1, "--optim.schedule", "cosine"),
    *("--curriculum.objective", "difficulty", "--prompting.mode", "adaptive"),
    *("--task.prompt", "auto", "--checkpoint.best", "true"),
]


@pytest.fixture
def branch(command):
    def run(*flags, checkpoint=FORK, expect=0):
        code, out, err = command("train", "--branch", checkpoint, "--out", NEW, *flags)
        assert code == expect, err
        return out, err

    return run


def every_file(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "flags",
    [
        STATEFUL,
        ["--lora.rank", 2, "--rollout.partial", "true"],
        thorough(["--cluster.workers", 2]),
    ],
)
def test_a_branch_that_changes_nothing_ends_bit_for_bit_as_its_source(train, branch, flags):
    train(*flags)
    before = every_file(RUN)
    branch()
    assert contents(NEW) == contents(RUN)
    for name in ("model.safetensors", "optimizer.safetensors"):
        ends = [load_file(path) for run in (RUN, NEW) for path in run.glob(f"*/step-4/{name}")]
        assert not ends or all(torch.equal(ends[0][key], ends[1][key]) for key in ends[0])
    assert every_file(RUN) == before
    origin = json.loads((NEW / "run.json").read_text())["branch"]
    assert (origin["run"], origin["step"]) == (str(RUN.absolute()), 2)


def test_a_branch_from_within_the_warm_start_ends_as_its_source(train, branch):
    train("--warmstart.steps", 3, "--checkpoint.keep", 9, "--steps", 2, "--rollout.max_tokens", 16)
    branch(checkpoint=RUN / "checkpoints" / "warm-2")
    assert contents(NEW) == contents(RUN)


def test_a_branch_takes_its_changes_and_then_resumes_like_any_run(train, branch):
    train()
    _, err = branch("--optim.lr", 1e-3, "--algorithm.kl", 0.5)
    assert "optim.lr was 0.01 and is now 0.001" in err
    assert column("train/lr", NEW) == [0.01, 0.01, 0.001, 0.001]
    assert column("train/kl", NEW)[2] == 0 < column("train/kl", NEW)[3]  # From the fork's policy.
    assert read_rows(NEW / "metrics.jsonl")[:3] == read_rows(RUN / "metrics.jsonl")[:3]
    shutil.rmtree(RUN)
    branch("--optim.lr", 1e-3, "--algorithm.kl", 0.5, "--steps", 5)
    assert len(column("train/lr", NEW)) == 5
    assert "holds a different run" in branch("--optim.lr", 1e-4, "--steps", 6, expect=2)[1]


@pytest.mark.parametrize("how", ["edited", "renamed"])
def test_scores_by_another_reward_are_not_compared_with_the_sources(train, branch, how):
    train()
    name = "score" if how == "edited" else "fixed"
    Path("reward.py").write_text(REWARD + f"\ndef {name}(response): return len(response) % 2\n")
    branch("--task.reward", f"reward.py:{name}")
    result = ramet.load_run(NEW)
    assert [row["step"] for row in result.history if "eval/reward" in row] == [2, 4]
    assert [stage.name for stage in result.stages] == ["RL step 2", "RL step 4"]
    for stage in result.stages:
        assert "greedy" in stage.metrics
        assert all(row["reward"] == len(row["response"]) % 2 for row in stage.rollouts)
    assert not (NEW / "rollouts" / "eval-0.jsonl").exists()
    assert column("train/reward", NEW)[:2] == column("train/reward")[:2]


def test_the_report_says_when_a_branch_is_evaluated_otherwise(train, branch):
    train()
    for flags, is_said in [(["--optim.lr", 1e-3], False), (["--eval.temperature", 0.5], True)]:
        shutil.rmtree(NEW, ignore_errors=True)
        branch(*flags)
        assert ("evaluated otherwise" in (NEW / "report.html").read_text()) == is_said


def test_a_branch_that_was_killed_before_it_began_keeps_its_fixed_settings(train, branch):
    train()
    unstarted = find_branch(FORK, NEW)
    with unstarted.forked(unstarted.settings()):
        pass
    assert "cannot change lora.rank" in branch("--lora.rank", 2, expect=2)[1]
    branch()
    assert contents(NEW) == contents(RUN)


def test_a_branch_of_objects_is_given_them_again(train_objects):
    train_objects()
    ramet.train({"out": NEW}, branch=FORK, train_dataset=ROWS, reward_funcs=letters)
    assert contents(NEW) == contents(RUN)


def test_a_mistake_in_a_branch_is_named_and_leaves_no_folder(train, branch, command):
    train()
    for flags, checkpoint, message in [
        ([], RUN, "It has: step 2, step 4"),
        ([], RUN / "checkpoints" / "step-3", "no checkpoint of step 3"),
        (["--lora.rank", 2], FORK, "cannot change lora.rank"),
        (["--task.reward", "reward.py:absent"], FORK, "absent"),
        (["--steps", 1], FORK, "Raise --steps"),
    ]:
        assert message in branch(*flags, checkpoint=checkpoint, expect=2)[1]
        assert not [*Path().glob("new"), *Path().glob(".ramet-*")]
    assert "--out" in command("train", "--branch", FORK)[2]
    before = every_file(RUN)
    assert "already holds" in command("train", "--branch", FORK, "--out", RUN)[2]
    assert every_file(RUN) == before


@pytest.mark.parametrize("flags", [[], ["--lora.rank", 2]])
def test_a_checkpoint_is_a_model_even_after_it_is_pruned(train, flags):
    train(*flags)
    wanted = read_rows(RUN / "metrics.jsonl")[2]["eval/reward"]
    assert ramet.evaluate(FORK).metrics["eval/reward"] == pytest.approx(wanted)
    train("--model", FORK, "--out", NEW, "--steps", 1)
    assert read_rows(NEW / "metrics.jsonl")[0]["eval/reward"] == pytest.approx(wanted)
    train(*flags, "--steps", 6, "--checkpoint.keep", 1)
    assert not FORK.exists()
    assert "Resuming after step 1" in train("--model", FORK, "--out", NEW, "--steps", 2)[1]


def test_a_run_is_a_model_and_a_checkpoint_is_a_teacher(train):
    train()
    teacher = ["--algorithm.name", "distill", "--teacher.model", FORK]
    train("--model", RUN, *teacher, "--out", NEW, "--steps", 1)
    first, last = (read_rows(run / "metrics.jsonl")[i] for run, i in ((NEW, 0), (RUN, -1)))
    assert first["eval/reward"] == pytest.approx(last["eval/reward"])
    assert column("train/loss", NEW)[0] > 0
    assert (ramet.export(FORK, "exported") / "model.safetensors").read_bytes() == (
        RUN / "exports" / "step-2" / "model.safetensors"
    ).read_bytes()
