"""The messages of a problem as the settings have them: the task's wording, or the user's own."""

import re
from collections.abc import Mapping, Sequence

from ramet.pictures import IMAGE, pictures_of
from ramet.tasks.base import Task
from ramet.tasks.cells import cell_at, cell_text, showing
from ramet.types import DEFAULT_FAMILY, Message, Problem, Row

# A LaTeX command with its arguments, or a power, which are passed over; or else a {column}.
_PLACE = re.compile(r"\\[A-Za-z]{2,}(?:\{\w*\})+|\^\{\w*\}|\{(\w+)\}")
_FORMAT = re.compile(r"\{\{|\}\}|\{(\w+)\}")
_USER_END = re.compile(
    r"<\|im_end\|>|<\|eot_id\|>|<end_of_turn>|\[/INST\]|<\uff5cAssistant\uff5c>|\n?Assistant:"
    r"|(?:<\|end\|>|</s>)?\n?<\|assistant\|>"
)
_SURROGATE = re.compile(r"[\ud800-\udfff]")


def build_messages(task: Task, problem: Problem, family: str = DEFAULT_FAMILY) -> list[Message]:
    """Only calls and results may follow the question. A rendered prompt is that message alone."""
    strategy = None if family in (problem.variants or ()) else task.families.get(family)
    problem, config = in_family(problem, family), task.config
    row = problem.row
    earlier, asked, later = around_question(problem.messages)
    pictures = [*pictures_of(problem.messages[len(earlier) :][:1]), *problem.pictures]
    text: object
    if problem.form == "rendered":
        line = f"\n{strategy}" if strategy else ""
        rendered = _message("user", with_hint(row["question"], line, rendered=True))
        return [rendered | {"images": [*problem.pictures]} if problem.pictures else rendered]
    if problem.form == "opened":
        text, strategy = asked, strategy and fill(strategy, row)
    elif strategy and row.keys() & template_columns(strategy):  # It words the whole prompt.
        text, strategy = _fill(strategy, row, "prompting.families"), None
    elif config.prompt != "auto":
        text = _fill(config.prompt, row, "task.prompt")
    else:
        text = row["question"] if problem.form == "complete" else task.prompt(row)
        if isinstance(text, list) and problem.messages:
            text = asked
    if not isinstance(text, str):
        raise ValueError(f"the task's `prompt` returned {text!r:.60}, and should return text")
    if strategy:
        text = f"{strategy}\n{text}"
    system = "" if task.traits.verbatim else row.get("system") or config.system
    if not isinstance(system, str):
        raise ValueError(f"`system` is {system!r:.60}, and should be text")
    if system and not (earlier and earlier[0]["role"] == "system"):
        earlier.insert(0, _message("system", system))
    if pictures:  # The last are those that the addition has marks for.
        own = pictures[: len(pictures) - problem.addition.count(IMAGE)]
        text = showing({"content": text}, own)["content"]
    return [*earlier, showing(_message("user", text + problem.addition), pictures), *later]


def around_question(messages: Sequence[Message]) -> tuple[list[Message], str, list[Message]]:
    """The messages before the user's last, the text of that, and the messages after it."""
    for place in reversed(range(len(messages))):
        if messages[place]["role"] == "user":
            return [*messages[:place]], messages[place]["content"], [*messages[place + 1 :]]
    return [], "", []


def in_family(problem: Problem, family: str) -> Problem:
    """The problem as its row words it for this family, if it does. The default is its prompt."""
    return problem if family == DEFAULT_FAMILY else (problem.variants or {}).get(family, problem)


def problem_families(task: Task, problem: Problem) -> list[str]:
    """Those that a problem can be asked in: its row's own or the task's, and the user's."""
    if not problem.variants:
        return list(task.families)
    users = (name for name in task.families if name not in type(task).families)
    return list(dict.fromkeys([DEFAULT_FAMILY, *problem.variants, *users]))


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


def fill(template: str, values: Mapping[str, object]) -> str:
    r"""Replaces each {name} that has a value. LaTeX's braces, as in \boxed{answer}, stay.

    A template with `{{` is read as Python's `format` reads it: `{{` and `}}` are one brace each.
    """

    def value(match: re.Match[str]) -> str:
        if match[1] in values:
            return _cell(cell_at(values, match[1]))
        return match[0][0] if match[0] in ("{{", "}}") else match[0]

    return _pattern(template).sub(value, template)


def _pattern(template: str) -> re.Pattern[str]:
    """A template whose only names are doubled, as in {{question}}, still means those columns."""
    only_doubled = any(_PLACE.findall(template)) and not any(_FORMAT.findall(template))
    return _FORMAT if "{{" in template and not only_doubled else _PLACE


def template_columns(template: str) -> list[str]:
    return [name for name in _pattern(template).findall(template) if name]


def _fill(template: str, row: Row, setting: str) -> str:
    for name in template_columns(template):
        if name not in row:
            raise ValueError(f"{setting} has {{{name}}}, but the columns are: {', '.join(row)}")
    if not template_columns(template):
        example = next(iter(row), "column")
        raise ValueError(f"{setting} shows nothing of the problem. Add, say, {{{example}}}")
    return fill(template, row)


def _cell(value: object) -> str:
    if not isinstance(value, list):
        return "" if value is None else str(value)  # A picture is its mark.
    is_chat = value and isinstance(value[0], dict) and {"role", "from"} & value[0].keys()
    return cell_text(value) if is_chat else " ".join(map(str, value))
