"""What a task's grader and the user's functions are told of a trajectory."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from ramet.execution.forms import RewardInput
from ramet.interop.verl import gold_of
from ramet.pictures import Picture, map_pictures
from ramet.tasks.base import Task
from ramet.tasks.parts import as_parts
from ramet.types import Problem, Row, Trajectory


@dataclass(frozen=True, slots=True)
class GradeRequest:
    """A trajectory to grade."""

    problem: Problem
    trajectory: Trajectory
    progress: tuple[int, int] = (0, 0)
    is_evaluation: bool = False


def graded_row(problem: Problem, played: Trajectory) -> Row:
    """The problem's columns, and those that describe the response."""
    row = {**problem.row, "truncated": played.truncated, "tokens": len(played.completion.token_ids)}
    if played.messages is None:
        return row
    return row | {"messages": list(played.messages), "turns": len(played.turns)}


def reward_input(task: Task, request: GradeRequest) -> RewardInput:
    problem, played = request.problem, request.trajectory
    row = graded_row(problem, played)
    settings = task.config.system, task.config.prompt
    if wording := [text for text in settings if text not in ("", "auto")]:
        row = {"wording": "\n".join(wording), **row}  # `ramet.grader` reads the form it asks for.
    in_data = played.prefill if problem.form == "rendered" else ""
    opening = (played.messages or ())[: played.num_prompt_messages]
    return RewardInput(
        response=played.response,
        continuation=played.response.removeprefix(in_data),
        token_ids=played.completion.token_ids,
        row=_for_users(problem.row if task.traits.verbatim else row),
        prompt=_for_users([*map(as_parts, opening or problem.messages)])
        or _question_text(task, row),
        data_source=row.get("data_source") or task.traits.data_source or task.config.name,
        gold=gold_of(task, row),
        progress=request.progress,
        replies=tuple(_for_users([*map(as_parts, played.replies())])),
        environment=played.environment,
    )


_opened = lru_cache(maxsize=16)(Picture.open)


def _for_users(value: Any) -> Any:
    """With Pillow's images for pictures, as in TRL. A group's responses decode theirs once."""
    return map_pictures(lambda picture: _opened(picture).copy(), value)


def _question_text(task: Task, row: Row) -> str:
    try:
        return str((not task.traits.verbatim and row.get("question")) or task.prompt(row))
    except KeyError:  # Saved responses need not come with their question.
        return ""
