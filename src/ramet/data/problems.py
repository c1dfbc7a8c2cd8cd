"""Rows into problems: which task each belongs to, its columns, and whether it can be used."""

import hashlib
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import takewhile, tee
from typing import TypeVar

from ramet.config.limits import check_row, check_text
from ramet.config.task import MixedTaskConfig
from ramet.data.columns import (
    Columns,
    complexity_class,
    could_be_for,
    is_rendered,
    known_names,
    named_category,
    shown_task,
)
from ramet.data.content import check_shown, check_undamaged
from ramet.data.pictures import PictureReader, with_pictures
from ramet.data.readers import Rows
from ramet.data.samples import sample_columns, without_samples
from ramet.data.sources import DataFile, sha256
from ramet.errors import UsageError
from ramet.interop.verl import from_verl, is_verl, prompt_variants
from ramet.pictures import Picture, problem_pictures
from ramet.tasks.base import Task
from ramet.tasks.cells import as_messages, as_prompt, question_text
from ramet.tasks.prompts import around_question, build_messages
from ramet.tasks.registry import GRADED, GRADERS, STOCK, UNGRADED, Tasks, implied_task
from ramet.types import NEW_SEQUENCE, Form, Message, Problem, Row, distinct, group_by

log = logging.getLogger(__name__)

T = TypeVar("T")
SKIPPING = " To leave out such rows, set task.skip_bad_rows to true."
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
    With `each_copy`, the copies of a repeated row are problems of their own.
    """

    def __init__(
        self,
        tasks: Tasks,
        name: str,
        category: str = "auto",
        *,
        stock: bool = False,
        responses: bool = False,
        each_copy: bool = False,
    ) -> None:
        self._tasks, self._name, self._category = tasks, name, category
        self._prefix = STOCK if stock else ""
        self._responses = responses
        self._shares_copies = not (responses or each_copy)
        self._named = {} if stock else tasks.config.columns
        self._columns = cache(self._new_columns)
        self.bad_rows = 0

    def load(self, parts: Sequence[DataFile]) -> Loaded:
        problems, hashes = [], []
        for part in parts:
            listed, digest = self._read(part)
            problems += listed if self._responses else self._usable(part, listed)
            hashes.append(digest)
        if not problems:
            files = ", ".join(part.where for part in parts)
            raise UsageError(f"{files} holds no row that can be used.")
        if self._category == "auto" and any(is_verl(p.row) for p in distinct(problems)):
            classed = map_distinct(lambda p: replace(p, category=complexity_class(p.row)), problems)
            problems = classed if any(problem.category for problem in classed) else problems
        return Loaded(problems, hashes)

    def _read(self, part: DataFile) -> tuple[list[Problem], str]:
        """A repeated row is read once. Its problem is then in the list once for each copy."""
        problems: list[Problem | None] = []
        digest, bad = hashlib.sha256(), []
        by_content: dict[bytes, Problem | None] = {}
        by_identity: dict[int, tuple[Row, bytes, Problem | None]] = {}
        self._pictures = PictureReader(self._tasks.config, part)
        # No built-in grader of saved responses looks at a picture.
        has_use = not self._responses or self._tasks.config.reward
        stored = part.rows(known_names(self._named))
        rows, ahead = tee(self._pictures.rows(stored) if has_use else stored)
        null = _null_columns(ahead)
        del ahead  # Or every row would be kept for it.
        for number, (place, raw) in enumerate(rows, 1):
            try:
                if id(raw) in by_identity:
                    _, text, problem = by_identity[id(raw)]
                else:
                    check_row(raw)
                    text = repr(raw).encode(errors="replace")
                    key = hashlib.sha1(text, usedforsecurity=False).digest()
                    if key in by_content and self._shares_copies:
                        by_identity[id(raw)] = raw, text, by_content[key]
                    else:
                        by_content[key] = self._problem(part, f"{part.name}:{number}", raw, null)
                    problem = by_content[key]
            except UsageError:
                raise
            except (KeyError, ValueError) as error:
                reason = _no_column(error, raw) if isinstance(error, KeyError) else error
                bad.append(f"{part.where}, {place}: {reason}.")
                if not self._tasks.config.skip_bad_rows:
                    raise UsageError(bad[0] + (SKIPPING if problems else "")) from error
                continue
            problems.append(problem)
            if part.path is None:
                digest.update(text)
        if bad and not problems:
            raise UsageError(f"No row can be used. {bad[0]}")
        if bad:
            self.bad_rows += len(bad)
            log.warning(f"Left out {len(bad)} rows that cannot be used. The first is {bad[0]}")
        if others := sum(problem is None for problem in problems):
            kind = "that are not marked correct" if is_saved_rollout(raw) else "of another type"
            log.warning(f"{part.where}: left out {others} rows {kind}.")
        kept = [*filter(None, problems)]
        shown = "".join(p.digest for problem in distinct(kept) for p in problem_pictures(problem))
        if part.path and shown:  # They may be files beside it.
            return kept, hashlib.sha256(f"{sha256(part.path)}{shown}".encode()).hexdigest()
        return kept, sha256(part.path) if part.path else digest.hexdigest()

    def _problem(self, part: DataFile, name: str, raw: Row, null: set[str]) -> Problem | None:
        """What `ramet sample` has added is no part of the problem, and only stays in its row."""
        problem = self._bare_problem(part, name, without_samples(raw), null)
        if problem and (added := sample_columns(raw)):
            return replace(problem, row={**problem.row, **added})
        return problem

    def _bare_problem(self, part: DataFile, name: str, raw: Row, null: set[str]) -> Problem | None:
        strict = self._tasks.config.strict
        rollout = strict and not self._responses and is_saved_rollout(raw)
        if rollout:
            if self._tasks.needs_grader:
                raise ValueError("this is a run's rollout, for --algorithm.name sft to imitate")
            if str(raw["correct"]).lower() != "true":
                return None
            if any(NEW_SEQUENCE in message for message in raw.get("messages") or ()):
                raise ValueError("this episode has several sequences, which sft cannot imitate")
            raw = _from_rollout(raw)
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
        needs_gold = task.traits.graded and not (task.config.reward or task.config.opener())
        stored = from_verl(raw, needs_gold=needs_gold) if verl else raw
        row = mapped = self._columns(key, verl)(stored, null)
        if strict:
            check_undamaged(mapped)
        messages: tuple[Message, ...] = ()
        form: Form = "question"
        if "question" in row and (verl or "question" in task.traits.columns):
            row, messages, form = split_conversation(row, complete=verl)
        row = task.read(row)
        is_users = not (task.traits.built_in or self._responses) and task.config.prompt == "auto"
        if is_users and isinstance(asked := task.prompt(row), list):
            messages = tuple(as_prompt(asked) or messages)
        category = self._category_of(part, task, row)
        problem = Problem(name, row, category, key, messages, form, graded=task.traits.graded)
        if self._responses:
            check_response(row)
            return problem
        if rollout and raw.get("pictures"):
            raise ValueError("this rollout has pictures, of which a run keeps only small copies")
        pictures = self._pictures.in_columns(stored)
        problem = with_pictures(problem, pictures)
        if rollout and not raw["episode"]:
            problem = replace(problem, row={**row, "question": raw["prompt"]}, form="rendered")
        if task.config.prompt == "auto" and (variants := prompt_variants(row)):
            reworded = {
                family: _reworded(problem, text, pictures) for family, text in variants.items()
            }
            problem = replace(problem, variants=reworded)
        prompt = "\n".join(message["content"] for message in build_messages(task, problem))
        check_text("prompt", len(prompt))
        if strict:
            is_worded = "question" in task.traits.columns and not (verl or task.config.opener())
            check_shown(task, mapped, prompt, problem_pictures(problem), is_worded=is_worded)
            if unread := self._pictures.unread_column(raw, prompt):
                raise ValueError(
                    f"the model would not see the picture in `{unread}`. Show it with "
                    f"--task.columns.image {unread}, or put that name in task.hidden"
                )
        return problem

    def _category_of(self, part: DataFile, task: Task, row: Row) -> str | None:
        is_domain = task.traits.folder_is_category
        if self._category != "auto":
            category = named_category(row, self._category)
            if not (is_domain and self._category == "domain"):  # A folder stands in for only that.
                return category
        elif (label := task.category(row)) not in (None, ""):
            return str(label)
        else:
            is_nested = isinstance(row.get("category"), Mapping)
            category = None if is_nested else named_category(row, "category")
        if category or part.path is None:
            return category
        return part.subfolder or (part.path.absolute().parent.name if is_domain else None)

    def _task(self, row: Row) -> str:
        if self._name == "auto":
            self._name = self._implied_task(shown_task([*row, *self._named]), "these problems")
            log.info("The task is %s (see task.name).", self._name)
        return self._name

    def _verl_task(self, row: Row) -> str:
        shown = GRADERS.get(str(row.get("data_source")).lower())
        if shown and not could_be_for(shown, from_verl(row, needs_gold=False)):
            shown = None
        is_routed = isinstance(self._tasks.config, MixedTaskConfig)
        if self._name != "auto" and (is_routed or shown is None or self._name not in GRADED):
            return self._name
        return self._implied_task(shown, f"the data_source {row.get('data_source')!r}")

    def _implied_task(self, shown: str | None, rows: str) -> str:
        """The task that follows from the settings, and from the one that `rows` show, if any."""
        config = self._tasks.config
        name = shown if shown and not config.opener() else implied_task(config)
        if name is None and self._tasks.needs_grader:
            raise ValueError(
                f"no grader is known for {rows}. Add --task.name with one of {', '.join(GRADED)}, "
                "or --task.reward"
            )
        return name or UNGRADED

    def _new_columns(self, key: str, verl: bool) -> Columns:
        task = self._tasks[key]
        wanted = [] if verl else [*task.traits.columns]
        unneeded = ["answer"] if task.config.reward or not task.traits.graded else []
        if task.config.opener():
            unneeded = ["question", "answer", "solution"]
        if self._responses:
            wanted.append("response")
            unneeded.append("question")
        return Columns(wanted, self._named, [name for name in wanted if name not in unneeded])

    def _usable(self, part: DataFile, problems: list[Problem]) -> list[Problem]:
        """Leaves out what has no solution, and says what is unusual about the rest."""
        unsolvable: list[Problem] = []
        for kind, members in group_by(distinct(problems), lambda problem: problem.kind).items():
            task = self._tasks[kind]
            rows = [problem.row for problem in members]
            # A task's own problems are made from their solutions.
            unsolvable += [] if part.name == OWN else [members[i] for i in task.unsolvable(rows)]
            if doubtful := [members[i] for i in task.unreadable(rows)]:
                first = doubtful[0]
                log.warning(
                    f"{part.where}: {len(doubtful)} gold answers cannot be read as mathematics, so "
                    f"are matched as text. One is {task.gold(first.row)!r:.80}, of {first.id}."
                )
        if rendered := sum(problem.form == "rendered" for problem in problems):
            log.info(f"{part.where}: {rendered} prompts are already rendered, and used as is.")
        if not unsolvable:
            return problems
        first = unsolvable[0]
        which = self._tasks[first.kind].traits.left_out
        log.warning(f"{part.where}: left out {len(unsolvable)} {which}, such as {first.id}.")
        dropped = {problem.id for problem in unsolvable}
        return [problem for problem in problems if problem.id not in dropped]


def map_distinct(function: Callable[[Problem], T], problems: Sequence[Problem]) -> list[T]:
    """The function's result for each problem. The copies of a repeated row share one call."""
    results = {id(problem): function(problem) for problem in distinct(problems)}
    return [results[id(problem)] for problem in problems]


def check_response(row: Row) -> None:
    if not isinstance(row["response"], str | int | float | None):
        raise ValueError(f"`response` is {row['response']!r:.60}, and should be text")
    check_text("response", len(str(row["response"])))


def is_saved_rollout(row: Row) -> bool:
    return {"group", "response", "rewards", "correct"} <= row.keys()


def _null_columns(rows: Rows) -> set[str]:
    """The columns that no row has a value in. Most files show in their first row that none is."""
    null: set[str] = set()
    for _, row in rows:
        if not (null := {name for name in null or row if row.get(name) is None}):
            break
    return null


def _from_rollout(row: Row) -> Row:
    """A saved rollout in verl's format, with what the model wrote as the response to imitate."""
    written = str(row["response"]).removeprefix(row.get("prefill") or "")
    gold = {"ground_truth": row.get("ground_truth")}
    episode = as_messages(row.get("messages"))
    opening = [*takewhile(lambda message: message["role"] != "assistant", episode or ())]
    prompt = {"prompt": opening} if opening else {}
    return {**row, **prompt, "reward_model": gold, "response": written, "episode": episode}


def split_conversation(row: Row, *, complete: bool) -> tuple[Row, tuple[Message, ...], Form]:
    """The row with its question as text, the conversation it came in, and the prompt's form."""
    messages = as_messages(row["question"]) or []
    added: dict[str, object] = {}
    if messages and messages[-1]["role"] == "assistant":  # A worked reply, which must not be shown.
        *earlier, reply = messages
        added = dict.fromkeys(("solution", "answer"), reply["content"])
        added |= {"completion": messages} if reply.keys() > {"role", "content"} else {}
        added = {name: value for name, value in added.items() if name not in row}
        if not (messages := earlier):
            raise ValueError("the conversation has no message from the user")
    turns = tuple(as_prompt(messages) or ())
    text = around_question(turns)[1] if turns else row["question"]
    if not isinstance(text, str):
        return row, (), "question"
    if len(messages) < 2 and is_rendered(text):
        return {**row, **added, "question": text}, turns, "rendered"
    form: Form = "complete" if complete else "question"
    return {**row, **added, "question": text.strip()}, turns, form


def _reworded(problem: Problem, prompt: object, pictures: list[Picture]) -> Problem:
    row, messages, form = split_conversation({**problem.row, "question": prompt}, complete=True)
    check_text("prompt", len(question_text(row)))
    reworded = replace(problem, row=row, messages=messages, form=form, pictures=())
    return with_pictures(reworded, pictures)


def _no_column(error: KeyError, row: Row) -> str:
    name = error.args[0] if error.args else ""
    return (
        f"there is no column {name!r}. The row has: {', '.join(row) or 'none'}. "
        f"Name the right one with --task.columns.{name} NAME, or check task.name"
    )
