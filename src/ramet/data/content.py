"""Refuses a row whose content is damaged, or would not reach the model."""

import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cache

from ramet.data.columns import plain_name
from ramet.data.samples import without_samples
from ramet.errors import UsageError, lost_backslash
from ramet.pictures import IMAGE, Picture
from ramet.tasks.base import Task
from ramet.tasks.cells import as_structure, cell_at
from ramet.tasks.choice import given_options
from ramet.tasks.prompts import build_messages
from ramet.types import Problem, Row

log = logging.getLogger(__name__)

_NAMES = {
    "media": re.compile(
        r"(?:decoded_)?(?:image|img|picture|photo|figure|diagram|video|audio)s?"
        r"(?:_?(?:\d+|url|path|file|bytes|base64)s?)?"
    ),
    "context": re.compile(
        r"(?:body|context|passage|story|article|paragraph|document|background|dialogue|history|"
        r"table|premise|hypothesis|pre_text|post_text|starter_code|instruction|input|tool)s?|"
        r"text|schema|system(?:_prompt|_message)?"
    ),
    "options": re.compile(
        r"(?:answer_)?(?:choices|options)|endings|(?:option|choice)_?[a-j\d]|[A-J]|op[a-e]|sol[12]"
    ),
}
"""The names under which data sets keep what belongs in a prompt, beside the question."""
_MEDIA_MARK = re.compile(
    r"<(?!(?:video|audio)>)"  # Those two are HTML's as well.
    r"\|?(?:start_of_)?(image|video|audio)(?:[ _]?\d+|_pad)?\|?>(?!.*</\1>)"
)
_MARKDOWN = re.compile(r"\s*(?:(?:```|~~~)\w*|:?-{3,}:?)\s*")


def check_undamaged(row: Row) -> None:
    """`row` has its columns under the task's names, and is otherwise as it was stored."""
    first = next(iter(row.values()), None)
    if isinstance(first, str) and _MARKDOWN.fullmatch(first):
        raise ValueError(f"{first!r} is Markdown, and no problem. Keep only the table, as CSV")
    for name in filter(row.get, ("question", "prompt", "choices", "answer", "solution", "system")):
        if damage := next(filter(None, map(lost_backslash, _texts(row[name]))), None):
            raise ValueError(f"`{name}` has {damage.removesuffix('.')}")


def check_shown(
    task: Task, row: Row, prompt: str, pictures: Sequence[Picture], *, is_worded: bool
) -> None:
    """`is_worded` is whether ramet words the prompt. If not, other text is for the reward."""
    hidden = [plain_name(name) for name in task.config.hidden]
    marks = [*_MEDIA_MARK.finditer(prompt)]
    lost = [mark[1] for mark in marks if not pictures or mark[1] != "image"]
    # A numbered mark, as in MMMU, refers to a picture and is not its place.
    numbers = [int("".join(re.findall(r"\d", mark[0])[:9]) or 0) for mark in marks]
    if pictures and max(numbers.count(0), *numbers, 0) > len(pictures):
        raise ValueError(f"the prompt has marks for more pictures than the row's {len(pictures)}")
    media = (name for name in row if _kind(name) == "media" and _is_filled(row, name))
    lost += [name for name in media if {*_texts(row[name])} != {IMAGE}]  # Those are its pictures.
    if name := next((name for name in lost if plain_name(name) not in hidden), None):
        raise ValueError(
            f"the model would not see the row's `{name}`. Pictures are read from a column `image` "
            "or `images`, or from one that --task.columns.image names. If the problem does not "
            "need it, remove it or put its name in task.hidden"
        )
    for name in filter(_kind, row if is_worded else ()):
        if plain_name(name) in hidden or not _is_filled(row, name):
            continue
        if not _is_shown(task, row, name, prompt):
            wording = task.config.prompt
            if wording == "auto":
                wording = " ".join(str(task.prompt({"question": "{question}"})).split())
            listing = "--task.name choice, or " if _kind(name) == "options" else ""
            raise ValueError(
                f"the model would not see the column {name!r}. Show it with {listing}a task.prompt "
                f"such as '{{{name}}} {wording}'. If it is not for the model, put it in task.hidden"
            )


def check_unseen(task: Task, problems: Sequence[Problem]) -> None:
    """Whatever its name, a text that alone tells problems with other answers apart is content.

    Any other that the prompt leaves out may be the reward's, so it is only pointed out.
    """
    config, first = task.config, problems[0]
    is_worded = task.traits.built_in and first.form == "question" and not config.opener()
    if not (is_worded and config.strict and "question" in task.traits.columns):
        return
    prompt = "\n".join(message["content"] for message in build_messages(task, first))
    row = without_samples(first.row)
    hidden = [*map(plain_name, config.hidden), *task.traits.unshown]
    hidden += ["rubric"] if config.is_judged() else []
    answers = row.get("answer"), row.get("solution")
    unseen = [
        name
        for name, cell in row.items()
        if any(len(text.split()) > 2 for text in _texts(cell))
        and not (
            cell in answers or plain_name(name) in hidden or _is_shown(task, row, name, prompt)
        )
    ]
    if 2 * len({problem.key for problem in problems}) <= len(problems):
        alike = (problem.row for problem in problems if problem.key == first.key)
        other = next((twin for twin in alike if task.gold(twin) != task.gold(row)), row)
        if name := next((name for name in unseen if row[name] != other.get(name)), None):
            raise UsageError(
                f"{first.id} has the same prompt as others with another answer, since the "
                f"model would not see the column {name!r}. Put {{{name}}} in task.prompt or, if it "
                "is not for the model, its name in task.hidden."
            )
    if unseen:
        log.info(
            f"The model does not see the text in {', '.join(map(repr, unseen))}. Put what it needs "
            "in task.prompt, and the rest in task.hidden.",
            extra={"once": "unseen columns"},
        )


@cache
def _kind(name: str) -> str | None:
    spellings = (name, plain_name(name))
    return next((k for k, names in _NAMES.items() if any(map(names.fullmatch, spellings))), None)


def _is_filled(row: Row, name: str) -> bool:
    return any(_texts(as_structure(cell_at(row, name))))


def _is_shown(task: Task, row: Row, name: str, prompt: str) -> bool:
    cell = row[name]
    if cell is row.get("question") or f"{{{name}}}" in task.config.prompt:
        return True
    if _kind(name) == "options" and "choices" in task.traits.columns:
        cell = given_options(row) or cell
    shown = " ".join(prompt.split())
    return all(" ".join(text.split()) in shown for text in _texts(cell))


def _texts(cell: object) -> Iterator[str]:
    """The values inside a cell that are not blank."""
    if isinstance(cell, Mapping):
        cell = [*cell.values()]
    if isinstance(cell, list):
        for value in cell:
            yield from _texts(value)
    elif cell is not None and (text := str(cell)).strip():
        yield text
