"""Rows into problems: which task each belongs to, its columns, and whether it can be used."""

import hashlib
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from ramet.config.limits import check_row, check_text
from ramet.data.columns import (
    Columns,
    as_messages,
    complexity_class,
    is_rendered,
    known_names,
    named_category,
    plain_name,
)
from ramet.data.sources import DataFile, sha256
from ramet.data.verl import from_verl, grader_of, is_verl
from ramet.errors import UsageError
from ramet.tasks.base import Task
from ramet.tasks.prompts import build_messages
from ramet.tasks.registry import STOCK, TASKS, Tasks
from ramet.types import Form, Message, Problem, Row

log = logging.getLogger(__name__)

OWN = "generated"
"""What stands in place of a file's name in the ids of a task's own problems."""


@dataclass(frozen=True, slots=True)
class Loaded:
    problems: list[Problem]
    hashes: list[str]


class Reader:
    """Reads rows for one task, or for the one that they show if its name is auto.

    With `stock`, the task is as it is built in, without the run's own prompt, columns and reward.
    With `responses`, rows hold a response to grade, and need no question. `category` is a column.
    """

    def __init__(
        self,
        tasks: Tasks,
        name: str,
        category: str = "auto",
        *,
        stock: bool = False,
        responses: bool = False,
    ) -> None:
        self._tasks, self._name, self._category = tasks, name, category
        self._prefix = STOCK if stock else ""
        self._responses = responses
        self._named = {} if stock else tasks.config.columns
        self._columns: dict[tuple[str, bool], Columns] = {}

    def load(self, parts: Sequence[DataFile]) -> Loaded:
        problems, hashes = [], []
        for part in parts:
            found, digest = self._read(part)
            problems += found if self._responses else self._usable(part, found)
            hashes.append(digest)
        if not problems:
            raise UsageError(
                f"{', '.join(part.where for part in parts)} holds no row that can be used."
            )
        if self._category == "auto" and any(is_verl(problem.row) for problem in problems):
            classes = [complexity_class(problem.row) for problem in problems]
            if any(classes):
                problems = [replace(p, category=c) for p, c in zip(problems, classes, strict=True)]
        return Loaded(problems, hashes)

    def _read(self, part: DataFile) -> tuple[list[Problem], str]:
        problems: list[Problem] = []
        digest, others = hashlib.sha256(), 0
        for number, (place, raw) in enumerate(part.rows(known_names(self._named)), 1):
            if part.path is None:
                digest.update(repr(raw).encode(errors="replace"))
            try:
                check_row(raw)
                problem = self._problem(part, f"{part.name}:{number}", raw)
            except UsageError:
                raise
            except (KeyError, ValueError) as error:
                reason = _no_column(error, raw) if isinstance(error, KeyError) else error
                raise UsageError(f"{part.where}, {place}: {reason}.") from error
            if problem is None:
                others += 1
            else:
                problems.append(problem)
        if others:
            log.warning(
                "%s: left out %d rows of another type than this task's.", part.where, others
            )
        return problems, sha256(part.path) if part.path else digest.hexdigest()

    def _problem(self, part: DataFile, name: str, raw: Row) -> Problem | None:
        verl = is_verl(raw)
        key = self._prefix + (self._verl_task(raw) if verl else self._task(raw))
        task = self._tasks[key]
        takes_answer = "answer" in task.traits.columns and "answer" not in self._named
        if self._responses and takes_answer and is_saved_rollout(raw):
            raise ValueError(
                "this is a run's rollout, whose `answer` is the model's and not the right one. Add "
                "the right one as a column, and name it with --task.columns.answer NAME"
            )
        if task.traits.belongs and not task.traits.belongs(raw):
            return None
        row = self._mapper(key, verl)(from_verl(raw) if verl else raw)
        messages: tuple[Message, ...] = ()
        form: Form = "question"
        if "question" in row and (verl or "question" in task.traits.columns):
            row, messages, form = _conversation(row, complete=verl)
        row = task.read(row)
        problem = Problem(name, row, self._category_of(part, task, row), key, messages, form)
        if not self._responses:
            check_text("prompt", sum(len(m["content"]) for m in build_messages(task, problem)))
        else:
            check_response(row)
        return problem

    def _category_of(self, part: DataFile, task: Task, row: Row) -> str | None:
        if self._category != "auto":
            found = named_category(row, self._category)
            # The folder stands in for a `domain` column.
            if found is not None or not (
                task.traits.folder_is_category and self._category == "domain"
            ):
                return found
        elif (own := task.category(row)) not in (None, ""):
            return str(own)
        elif not isinstance(row.get("category"), Mapping) and (
            found := named_category(row, "category")
        ):
            return found
        if part.path is None:
            return None
        is_domain = task.traits.folder_is_category
        return part.subfolder or (part.path.absolute().parent.name if is_domain else None)

    def _task(self, row: Row) -> str:
        if self._name == "auto":
            if {"nums", "numbers"} & {*map(plain_name, row), *self._named}:
                self._name = "countdown"
            elif self._tasks.config.reward:
                self._name = "custom"
            else:
                raise ValueError(
                    "nothing says how these problems are graded. Add --task.name with one of "
                    f"{', '.join(name for name in TASKS if name != 'custom')}, or --task.reward"
                )
            log.info("The task is %s (see task.name).", self._name)
        return self._name

    def _verl_task(self, row: Row) -> str:
        known, named = grader_of(row), self._name != "auto"
        if named and (known is None or self._name not in TASKS or self._name == "custom"):
            return self._name
        if known is None and not self._tasks.config.reward:
            raise ValueError(
                f"no grader is known for the data_source {row.get('data_source')!r}. "
                "Choose one with --task.name, or give your own with --task.reward"
            )
        return known or "custom"

    def _mapper(self, key: str, verl: bool) -> Columns:
        if (key, verl) not in self._columns:
            task = self._tasks[key]
            wanted = [] if verl else [*task.traits.columns]
            unneeded = ["answer"] if task.config.reward else []
            if self._responses:
                wanted.append("response")
                unneeded.append("question")
            strict = [name for name in wanted if name not in unneeded]
            self._columns[key, verl] = Columns(wanted, self._named, strict)
        return self._columns[key, verl]

    def _usable(self, part: DataFile, problems: list[Problem]) -> list[Problem]:
        """Leaves out what has no solution, and says what is unusual about the rest."""
        unsolvable: list[Problem] = []
        for key in dict.fromkeys(problem.task for problem in problems):
            task, own = self._tasks[key], [p for p in problems if p.task == key]
            rows = [problem.row for problem in own]
            # A task's own problems are made from their solutions.
            unsolvable += [] if part.name == OWN else [own[i] for i in task.unsolvable(rows)]
            if doubtful := [own[i] for i in task.unreadable(rows)]:
                first = doubtful[0]
                log.warning(
                    f"{part.where}: {len(doubtful)} gold answers cannot be read as mathematics, so "
                    f"are matched as text. The first is {task.gold(first.row)!r}, of {first.id}."
                )
        if rendered := sum(problem.form == "rendered" for problem in problems):
            log.info(
                "%s: %d prompts are already rendered, and used as they are.", part.where, rendered
            )
        if not unsolvable:
            return problems
        count, name = len(unsolvable), unsolvable[0].id
        log.warning(f"{part.where}: left out {count} with no solution, such as {name}.")
        dropped = {problem.id for problem in unsolvable}
        return [problem for problem in problems if problem.id not in dropped]


def check_response(row: Row) -> None:
    if not isinstance(row["response"], str | int | float | None):
        raise ValueError(f"`response` is {row['response']!r:.60}, and should be text")
    check_text("response", len(str(row["response"])))


def is_saved_rollout(row: Row) -> bool:
    return {"group", "response", "rewards", "correct"} <= row.keys()


def _conversation(row: Row, *, complete: bool) -> tuple[Row, tuple[Message, ...], Form]:
    """The row with its question as text, the conversation it came in, and the prompt's form."""
    messages = as_messages(row["question"]) or []
    added = {}
    if messages and messages[-1]["role"] == "assistant":  # A worked reply, which must not be shown.
        reply = messages.pop()["content"]
        added = {name: reply for name in ("solution", "answer") if name not in row}
        if not messages:
            raise ValueError("the conversation has no message from the user")
    if messages and messages[-1]["role"] != "user":
        raise ValueError(f"the conversation ends with a {messages[-1]['role']!r} message")
    text = messages[-1]["content"] if messages else row["question"]
    if not isinstance(text, str):
        return row, (), "question"
    if len(messages) < 2 and is_rendered(text):
        return {**row, **added, "question": text}, tuple(messages), "rendered"
    form: Form = "complete" if complete else "question"
    return {**row, **added, "question": text.strip()}, tuple(messages), form


def _no_column(error: KeyError, row: Row) -> str:
    name = error.args[0] if error.args else ""
    return (
        f"there is no column {name!r}. The row has: {', '.join(row) or 'none'}. "
        f"Name the right one with --task.columns.{name} NAME, or check task.name"
    )
