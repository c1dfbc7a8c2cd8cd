"""The messages of a problem as the settings have them: the task's wording, or the user's own."""

import re

from ramet.tasks.base import Task
from ramet.types import DEFAULT_FAMILY, Message, Problem, Row

# A LaTeX command with its arguments, or a power, which are passed over; or else a {column}.
_PLACE = re.compile(r"\\[A-Za-z]{2,}(?:\{\w*\})+|\^\{\w*\}|\{(\w+)\}")
_USER_END = re.compile(
    r"<\|im_end\|>|<\|eot_id\|>|<end_of_turn>|\[/INST\]|<\uff5cAssistant\uff5c>|\n?Assistant:"
    r"|(?:<\|end\|>|</s>)?\n?<\|assistant\|>"
)
_SURROGATE = re.compile(r"[\ud800-\udfff]")


def build_messages(task: Task, problem: Problem, family: str = DEFAULT_FAMILY) -> list[Message]:
    """Ends with the user's message. A rendered prompt is that message alone."""
    row, config, strategy = problem.row, task.config, task.families.get(family)
    if problem.form == "rendered":
        line = f"\n{strategy}" if strategy else ""
        return [_message("user", with_hint(row["question"], line, rendered=True))]
    if config.prompt != "auto":
        text = _fill(config.prompt, row)
    else:
        text = row["question"] if problem.form == "complete" else task.prompt(row)
    if not isinstance(text, str):
        raise ValueError(f"the task's `prompt` returned {text!r:.60}, and should return text")
    if strategy:
        text = f"{strategy}\n{text}"
    earlier = list(problem.messages[:-1])
    system = row.get("system") or config.system
    if not isinstance(system, str):
        raise ValueError(f"`system` is {system!r:.60}, and should be text")
    if system and not (earlier and earlier[0]["role"] == "system"):
        earlier.insert(0, _message("system", system))
    return [*earlier, _message("user", text)]


def with_hint(text: str, hint: str, *, rendered: bool) -> str:
    """Adds to the end of the user's message, which in a rendered prompt is before the reply."""
    ends = [match.start() for match in _USER_END.finditer(text)] if rendered and hint else []
    at = ends[-1] if ends else len(text)
    return text[:at] + _SURROGATE.sub("\ufffd", hint) + text[at:]


def _message(role: str, text: str) -> Message:
    if not text.isascii() and (broken := _SURROGATE.search(text)):
        raise ValueError(f"the text has {broken[0]!a}, which is half of a character")
    return {"role": role, "content": text}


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
