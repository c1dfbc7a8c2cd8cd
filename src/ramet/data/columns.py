"""Finds a row's columns under their usual names, its category, and any conversation in it."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from ramet.errors import UsageError
from ramet.tasks.cells import as_messages, cell_at, no_such_column
from ramet.tasks.registry import TASKS
from ramet.types import Problem, Row

USUAL_NAMES: dict[str, tuple[tuple[str, ...], ...]] = {
    "question": (
        ("question", "problem", "prompt"),
        ("messages", "query", "instruction"),
        ("input", "conversations", "conversation"),
    ),
    "answer": (
        ("answer", "ground_truth", "target", "answerkey", "answer_key"),
        ("final_answer", "correct_answer", "gold", "label"),
        ("solution",),
    ),
    "choices": (("choices", "options"),),
    "nums": (("nums", "numbers"),),
    "target": (("target",), ("answer",)),
    "response": (("response", "completion"),),
    "correct": (("correct", "is_correct"),),
}
"""For each column, its names in tiers. A tier counts only if the row has none of those before."""
QUESTION_NAMES = {name for tier in USUAL_NAMES["question"] for name in tier}
CLASS_PATHS = ("reward_model.task_id", "extra_info.original_task_id", "extra_info.complexity_class")
_CLASS = re.compile(r"_(C[1-9])_")
_TEMPLATE_MARK = re.compile(
    r"<\|im_start\|>|<\|start_header_id\|>|<start_of_turn>|<\|assistant\|>|\[/INST\]|<\uff5cAssistant\uff5c>"
)
_PLAIN_TURN = re.compile(r"Assistant:[^\n?]{0,80}\s*(?:<\w+>\s*)?\Z")


def plain_name(name: str) -> str:
    """`Ground Truth ` as `ground_truth`."""
    return re.sub(r"[\s_-]+", "_", name.strip(" \t\ufeff\xa0").casefold())


def known_names(named: Mapping[str, str]) -> set[str]:
    """The names by which a table's header is recognised. `named` is task.columns."""
    usual = {name for tiers in USUAL_NAMES.values() for tier in tiers for name in tier}
    of_tasks = {name for kind in TASKS.values() for name in kind.traits.columns}
    of_responses = {"reward", "parsed", "tokens", "truncated"}
    return usual | of_tasks | of_responses | set(map(plain_name, named.values()))


def shown_task(columns: Iterable[str]) -> str | None:
    """The task that a row with these columns must be for, if any."""
    names = set(map(plain_name, columns))
    for task, kind in TASKS.items():
        matches = [names.intersection(_tiers(column)[0]) for column in kind.traits.known_by]
        if matches and all(matches) and not names & QUESTION_NAMES:
            return task
    return None


def could_be_for(task: str, row: Row) -> bool:
    needed = TASKS[task].traits.needs_one_of
    return not needed or any(plain_name(name) in needed for name in row if row[name] is not None)


def _tiers(column: str) -> tuple[tuple[str, ...], ...]:
    return USUAL_NAMES.get(column, ((column,),))


class Columns:
    """Adds to a row, under the task's names, the values that it has under other names."""

    def __init__(
        self, wanted: Iterable[str], named: Mapping[str, str], strict: Iterable[str]
    ) -> None:
        """`named` is the user's choice. Two rival columns are an error for one that is `strict`."""
        self._wanted = [name for name in wanted if name not in named]
        self._named = named
        self._strict = set(strict)
        self._plans: dict[tuple[str, ...], dict[str, list[str]]] = {}

    def __call__(self, row: Row, null: Collection[str] = ()) -> Row:
        """A column that is `null` throughout its file gives way to one with a later name."""
        keys = tuple(key for key in row if key not in null) if null else tuple(row)
        if (plan := self._plans.get(keys)) is None:
            plan = self._plans[keys] = self._plan(keys)
        if not plan:
            return row
        sources = {name: self._source(row, name, tier) for name, tier in plan.items()}
        return {**row, **{name: row[key] for name, key in sources.items() if key is not None}}

    def _plan(self, keys: tuple[str, ...]) -> dict[str, list[str]]:
        """The keys that may hold each column, for rows with these keys."""
        plan = {}
        for name, chosen in self._named.items():
            matches = [key for key in keys if plain_name(key) == plain_name(chosen)]
            if not matches:
                raise ValueError(
                    f"task.columns names {chosen!r}, but the columns are: {', '.join(keys)}"
                )
            plan[name] = [chosen] if chosen in matches else matches
        for name in self._wanted:
            tiers = [[key for key in keys if plain_name(key) in tier] for tier in _tiers(name)]
            if (tier := next(filter(None, tiers), [name])) != [name]:
                plan[name] = tier
        return plan

    def _source(self, row: Row, name: str, tier: list[str]) -> str | None:
        filled = [key for key in tier if not _is_empty(row[key])]
        if name == "question" and len(filled) > 1:
            # A conversation was made from the question, and is what the model should see.
            chats = [key for key in filled if as_messages(row[key])]
            filled = chats or [key for key in filled if isinstance(row[key], str)] or filled
        if len({str(row[key]).strip() for key in filled}) < 2:
            return (filled or tier)[0]
        if name not in self._strict:
            return None
        raise ValueError(
            f"the columns {filled[0]!r} and {filled[1]!r} could each be the {name}. "
            f"Choose one: --task.columns.{name} {filled[0]}"
        )


def _is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def named_category(row: Row, path: str) -> str | None:
    """The same whether a file stored 3, 3.0 or " 3". A blank is no category."""
    if path not in row:
        path = next((key for key in row if plain_name(key) == plain_name(path)), path)
    value = cell_at(row, path)
    if isinstance(value, Mapping):
        inner = f"{path}.{next(iter(value), 'NAME')}"
        raise ValueError(f"`{path}` holds further columns. Name one of them, such as {inner}")
    if isinstance(value, list):
        value = ", ".join(map(str, value))
    text = " ".join(unicodedata.normalize("NFKC", "" if value is None else str(value)).split())
    text = re.sub(r"\A(-?\d+)\.0+\Z", r"\1", text)
    return (_class_in(text, path) if path in CLASS_PATHS else None) or text or None


def complexity_class(row: Row) -> str | None:
    """C1 to C9, where a row in verl's format names one."""
    labels = (named_category(row, path) for path in CLASS_PATHS)
    return next((name for name in labels if name and re.fullmatch("C[1-9]", name)), None)


def _class_in(text: str, path: str) -> str | None:
    if match := _CLASS.search(text):
        return match[1]
    bare = re.fullmatch("[Cc]?([1-9])", text) if path == CLASS_PATHS[-1] else None
    return f"C{bare[1]}" if bare else None


def is_rendered(text: str) -> bool:
    """Whether the text has been through a chat template, or ends where an assistant would speak."""
    if _TEMPLATE_MARK.search(text):
        return True
    return "User:" in text and _PLAIN_TURN.search(text[-200:]) is not None


def check_category_column(column: str, problems: Sequence[Problem]) -> None:
    if column != "auto" and all(problem.category is None for problem in problems):
        raise UsageError(no_such_column("curriculum.category", column, problems[0].row))
