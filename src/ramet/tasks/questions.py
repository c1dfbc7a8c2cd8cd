"""The text of a problem as the settings have it: the task's wording, or the user's own."""

import re
from dataclasses import dataclass

from ramet.records import Row
from ramet.tasks.task import Task

# A LaTeX command with its arguments, or a power, which are passed over; or else a {column}.
_PLACE = re.compile(r"\\[A-Za-z]{2,}(?:\{\w*\})+|\^\{\w*\}|\{(\w+)\}")
_SURROGATE = re.compile(r"[\ud800-\udfff]")


@dataclass(frozen=True, slots=True)
class Question:
    system: str
    text: str


def question(task: Task, row: Row) -> Question:
    system = row.get("system") or task.config.system
    if not isinstance(system, str):
        raise ValueError(f"`system` is {system!r:.60}, and should be text")
    template = task.config.prompt
    text = task.prompt(row) if template == "auto" else _fill(template, row)
    if not isinstance(text, str):
        raise ValueError(f"the task's `prompt` returned {text!r:.60}, and should return text")
    if broken := _SURROGATE.search(system + text):
        raise ValueError(f"the text has {broken[0]!a}, which is half of a character")
    return Question(system, text)


def reply_prefix(task: Task) -> str:
    return task.reply_prefix if task.config.reply_prefix == "auto" else task.config.reply_prefix


def _fill(template: str, row: Row) -> str:
    r"""Replaces each {column}. Braces that are LaTeX's, as in \boxed{answer}, stay as they are."""
    columns = [name for name in _PLACE.findall(template) if name]
    for name in columns:
        if name not in row:
            raise ValueError(f"task.prompt has {{{name}}}, but the columns are: {', '.join(row)}")
    if not columns:
        example = next(iter(row), "column")
        raise ValueError(f"task.prompt shows nothing of the problem. Add, say, {{{example}}}")
    return _PLACE.sub(lambda match: _cell(row[match[1]]) if match[1] else match[0], template)


def _cell(value: object) -> str:
    return " ".join(map(str, value)) if isinstance(value, list) else str(value)
