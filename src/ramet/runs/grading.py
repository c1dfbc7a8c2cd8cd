"""grading.json: what a run has seen of its grader, and a few responses to test it again on."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from ramet.rewards.grader import Grader
from ramet.rewards.inputs import GradeRequest
from ramet.rewards.referee import Evidence
from ramet.runs import migrate
from ramet.runs.atomic import write_atomic
from ramet.runs.folder import RunFolder
from ramet.types import ONLY_TASK, Completion, Group, Problem, Rollout, Stream, Trajectory, Turn

SAMPLES = 32
"""About how many responses are kept. A reward may be slow, or cost money."""


def write_grading(run: RunFolder, task: str, evidence: Evidence, groups: Sequence[Group]) -> None:
    """`groups` are as the grader left them. Those whose rewards differ tell the most."""
    whole = [g for g in groups if not any(map(Rollout.has_failed, g.rollouts))]
    whole.sort(key=lambda group: len({rollout.reward for rollout in group.rollouts}), reverse=True)
    samples = [
        {
            "problem": [group.request.problem.id, group.request.problem.key],
            "prefill": group.prompt.prefill,
            "progress": group.request.progress,
            "is_evaluation": group.request.stream is Stream.EVAL,
            "responses": [*map(_response, group.rollouts)],
            "scores": _scores(group.rollouts),
        }
        for place, group in enumerate(whole)
        if place * len(group.rollouts) < SAMPLES
    ]
    stored = {"evidence": asdict(evidence), "samples": samples}
    write_atomic(_path(run, task), json.dumps(stored, default=str))


def read_evidence(run: RunFolder, task: str = ONLY_TASK) -> Evidence:
    if stored := _read(run, task):
        return Evidence(**stored["evidence"])
    return (
        migrate.recover_evidence(run) if migrate.FORMER_HASHES in (run.info() or {}) else Evidence()
    )


def grades_otherwise(
    run: RunFolder, task: str, grader: Grader, problems: Iterable[Problem]
) -> bool:
    """Whether the kept responses now get other scores, and the same others three times running.

    This notices a change in anything that a reward depends on, and lets a random reward be.
    """
    samples = _read(run, task).get("samples", [])
    wanted = {tuple(sample["problem"]) for sample in samples}
    by_name = {(p.id, p.key): p for p in problems if (p.id, p.key) in wanted}
    samples = [sample for sample in samples if tuple(sample["problem"]) in by_name]
    requests = [_requests(sample, by_name[tuple(sample["problem"])]) for sample in samples]
    truncated = run.trained_config().rollout.truncated

    def regrade() -> list[dict[str, Any]]:
        return [
            score for group in grader.grade_all(requests, truncated) for score in _scores(group)
        ]

    now = regrade()
    before = [score for sample in samples for score in sample["scores"]]
    if _count_changes(now, before) <= len(before) // 16:  # As when a judge wavers now and then.
        return False
    return not (_count_changes(now, regrade()) or _count_changes(now, regrade()))


def _path(run: RunFolder, task: str) -> Path:
    return run.path / (f"grading-{task}.json" if task else "grading.json")


def _read(run: RunFolder, task: str) -> dict[str, Any]:
    with suppress(FileNotFoundError, ValueError):  # All that it holds is seen again in a step.
        return dict(json.loads(_path(run, task).read_bytes()))
    return {}


def _response(rollout: Rollout) -> list[Any]:
    played = rollout.trajectory
    episode: dict[str, Any] | None = None
    if played.messages is not None:
        episode = {"messages": played.messages, "opening": played.num_prompt_messages}
        episode |= {"turns": len(played.turns), "reward": played.reward, "correct": played.correct}
    parsed = [played.message] if played.message else []
    return [played.response, played.completion.token_ids, played.truncated, episode, *parsed]


def _requests(sample: Mapping[str, Any], problem: Problem) -> list[GradeRequest]:
    requests = []
    for text, token_ids, truncated, episode, *parsed in sample["responses"]:
        completion = Completion(tuple(token_ids), (), 0.0, truncated)
        played = Trajectory.of_reply(text, completion, prefill=sample["prefill"])
        played = replace(played, message=parsed[0]) if parsed else played
        if episode:  # A reward is told only how many turns there were.
            blank = Turn((), Completion((), (), 0.0, False))
            played = replace(
                played,
                turns=(*played.turns, *[blank] * (episode["turns"] - 1)),
                messages=tuple(episode["messages"]),
                num_prompt_messages=episode["opening"],
                reward=episode["reward"],
                correct=episode["correct"],
            )
        progress, is_evaluation = tuple(sample["progress"]), sample.get("is_evaluation", False)
        requests.append(GradeRequest(problem, played, progress, is_evaluation))
    return requests


def _scores(rollouts: Sequence[Rollout]) -> list[dict[str, Any]]:
    """Those that are missing are left out."""
    named = ({**r.verdict.rewards, "correct": r.verdict.correct} for r in rollouts)
    return [{k: float(v) for k, v in scores.items() if v is not None} for scores in named]


def _count_changes(new: Sequence[Mapping[str, float]], old: Sequence[Mapping[str, float]]) -> int:
    """A score that is missing either time, as when a judge is down, shows nothing."""
    return sum(
        not all(math.isclose(a[k], b[k], rel_tol=1e-2, abs_tol=1e-3) for k in a.keys() & b.keys())
        for a, b in zip(new, old, strict=True)
    )
