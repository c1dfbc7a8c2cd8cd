"""The text of a problem as the settings have it: the task's wording, or the user's own."""

import re
from dataclasses import dataclass

from ramet.records import Row
from ramet.tasks.task import Task

_COLUMN = re.compile(r"\{(\w+)\}")


@dataclass(frozen=True, slots=True)
class Question:
    system: str
    text: str


def question(task: Task, row: Row) -> Question:
    system = row.get("system") or task.config.system
    if not isinstance(system, str):
        raise ValueError(f"`system` is {system!r:.60}, and should be text")
    template = task.config.prompt
    return Question(system, task.prompt(row) if template == "auto" else _fill(template, row))


def reply_prefix(task: Task) -> str:
    return task.reply_prefix if task.config.reply_prefix == "auto" else task.config.reply_prefix


def _fill(template: str, row: Row) -> str:
    r"""Replaces each {column}. Braces that are LaTeX's, as in \boxed{} or \boxed{N}, are kept."""

    def value(match: re.Match[str]) -> str:
        if match[1] in row:
            cell = row[match[1]]
            return " ".join(map(str, cell)) if isinstance(cell, list) else str(cell)
        if re.search(r"\\[A-Za-z]+$|[}^_]$", template[: match.start()]):
            return match[0]
        raise ValueError(f"task.prompt has {match[0]}, but the columns are: {', '.join(row)}")

    text, places = _COLUMN.subn(value, template)
    if not places:
        example = next(iter(row), "column")
        raise ValueError(f"task.prompt shows nothing of the problem. Add, say, {{{example}}}")
    return text
