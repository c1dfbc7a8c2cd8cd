"""Run folders with chosen rewards, written without training."""

import json
from pathlib import Path
from statistics import fmean

from helpers.tiny import write_rows


def store_run(
    path,
    rewards,
    *,
    correctness=True,
    has_keys=True,
    seed=1,
    settings="",
    info=(),
    row=lambda problem: {},
    trained=(),
):
    """`rewards[step][problem]` lists its responses' rewards, with None for one not graded.

    `row` changes the saved rollouts of a problem, and `trained[step]` has further metrics.
    """
    path, lines = Path(path), {step: {**metrics} for step, metrics in dict(trained).items()}
    (path / "rollouts").mkdir(parents=True)
    for step, problems in rewards.items():
        rows = [
            _rollout(step, number, reward, correctness) | row(number)
            for number, group in enumerate(problems)
            for reward in group
        ]
        if not has_keys:  # As earlier releases saved them.
            rows = [{name: saved[name] for name in saved if name != "key"} for saved in rows]
        write_rows(path / f"rollouts/eval-{step}.jsonl", rows)
        lines.setdefault(step, {"train/reward": 0.5} if step else {})
        lines[step] |= _metrics(problems, correctness)
    write_rows(path / "metrics.jsonl", [{"step": step, **lines[step]} for step in sorted(lines)])
    (path / "config.toml").write_text(f"seed = {seed}\n{settings}")
    stored = {"format": 2, "hashes": {}, "finished": True, "resolved": {"steps": max(lines)}}
    (path / "run.json").write_text(json.dumps(stored | dict(info)))
    return path


def store_steps(path, steps, *, checkpoints=(), info=()):
    """`steps[step]` lists what differs in each training rollout. Two in a row are a group."""
    trained = {step: {"train/reward": step / 10, "train/length": step} for step in steps}
    path = store_run(path, {0: [[0]]}, trained=trained, info=info)
    for step, rows in steps.items():
        saved = [
            _rollout(step, n // 2, row.get("reward", 0), True) | row for n, row in enumerate(rows)
        ]
        write_rows(path / f"rollouts/train-{step}.jsonl", saved)
    for step in checkpoints:
        (path / f"checkpoints/step-{step}").mkdir(parents=True)
        (path / f"checkpoints/step-{step}/state.json").write_text("{}")
    return path


def _rollout(step, number, reward, correctness):
    return {
        "problem": f"rows:{number}",
        "key": f"key{number}",
        "group": number,
        "prompt": f"Be brief.\nWhat follows q{number}x?",
        "response": f"Reply at {step}",
        "ground_truth": f"g{number}x",
        "correct": reward == 1 if correctness and reward is not None else None,
        "reward": reward,
        "rewards": {"score": reward},
        "tokens": 3,
        **dict.fromkeys(("advantage", "feedback")),
        **dict.fromkeys(("truncated", "timed_out", "masked"), False),
        **({"failure": "The judge is down."} if reward is None else {}),
    }


def _metrics(problems, correctness):
    groups = [[reward for reward in group if reward is not None] for group in problems]
    graded = [group for group in groups if group]
    metrics = {
        "problems": len(graded),
        "reward": fmean(reward for group in graded for reward in group),
        "ungraded": sum(group.count(None) for group in problems),
    }
    if correctness:
        rate = fmean(group.count(1) / len(group) for group in graded)
        metrics |= {"pass@1": rate, "pass_low@1": 0, "pass_high@1": 1}
    return {f"eval/{name}": value for name, value in metrics.items()}
