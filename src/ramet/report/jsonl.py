"""The JSON Lines files that a run stores, and writing a file so that a kill leaves it whole."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ramet.records import Group, Rollout, Update


def write_whole(path: Path, text: str) -> None:
    partial = path.with_name(f".{path.name}.partial")
    partial.write_text(text, encoding="utf-8")
    partial.replace(path)


def to_lines(rows: Iterable[Mapping[str, Any]]) -> str:
    # ASCII, so that no reader takes a model's U+2028 for the end of a line.
    return "".join(json.dumps(row, default=str) + "\n" for row in rows)


def read_lines(path: Path) -> list[dict[str, Any]]:
    """A last line without its newline was cut off by a kill, and is not a record."""
    if not path.exists():
        return []
    return [json.loads(line) for line in path.read_text(encoding="utf-8").split("\n")[:-1]]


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
