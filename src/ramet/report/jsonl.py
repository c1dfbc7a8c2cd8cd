"""The JSON Lines files that a run stores."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ramet.records import Group, Rollout, Update


def to_lines(rows: Iterable[Mapping[str, Any]]) -> str:
    # ASCII, so that no reader takes a model's U+2028 for the end of a line.
    return "".join(json.dumps(row, default=str) + "\n" for row in rows)


def read_lines(path: Path) -> list[dict[str, Any]]:
    """A line that a kill or a power cut has left unfinished is not a record."""
    rows = []
    for line in path.read_bytes().split(b"\n")[:-1] if path.exists() else ():
        with suppress(ValueError):
            rows.append(json.loads(line))
    return [row for row in rows if isinstance(row, dict)]


def verdict_row(rollout: Rollout) -> dict[str, Any]:
    verdict = rollout.verdict
    return {
        "correct": bool(verdict.correct),
        "parsed": None if verdict.parsed is None else bool(verdict.parsed),
        "answer": None if verdict.answer is None else str(verdict.answer),
        "rewards": dict(verdict.rewards),
        "reward": rollout.reward,
        "feedback": verdict.feedback,
        "timed_out": rollout.timed_out,
        **({} if rollout.failure is None else {"failure": rollout.failure}),
    }


def rollout_rows(groups: Sequence[Group], update: Update | None = None) -> Iterator[dict[str, Any]]:
    for index, group in enumerate(groups):
        for sample, rollout in enumerate(group.rollouts):
            teacher = rollout.teacher_prompt
            yield {
                "problem": group.draw.problem.id,
                "group": index,
                "category": group.draw.problem.category,
                "family": group.draw.family,
                "prompt": group.prompt.text,
                "response": rollout.response,
                "tokens": len(rollout.completion.token_ids),
                "truncated": rollout.completion.truncated,
                **verdict_row(rollout),
                "signature": rollout.signature,
                **({} if rollout.solution is None else {"solution": rollout.solution}),
                "masked": rollout.masked,
                "advantage": update and update.advantages[index][sample],
                "abs_advantage": update and update.abs_advantages[index][sample],
                **({} if teacher is None else {"teacher_prompt": teacher.text}),
            }
