"""A problem is known by its content: a hash of all that it puts in its prompt."""

import hashlib
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain

from ramet.data.problems import is_saved_rollout
from ramet.data.samples import without_samples
from ramet.pictures import IMAGE, problem_pictures
from ramet.tasks.base import Task
from ramet.tasks.parts import has_image_parts
from ramet.tasks.prompts import around_question, build_messages, template_columns
from ramet.tasks.qa import VERL_INSTRUCTION, Episodes, QATask
from ramet.tasks.registry import Tasks
from ramet.types import Message, Problem, Row, distinct

AS_PART = "+"
"""Before the key of a question that was trained on beside other columns."""
_INDENT = re.compile(r"\n[ \t]+(?=\S)")
_IDLE_SPACE = re.compile(r" (?:(?!\w)|(?<!\w ))")


@dataclass(frozen=True, slots=True)
class History:
    """What is known of the problems that a model has met, by their keys."""

    trained_on: frozenset[str] = frozenset()
    held_out: frozenset[str] = frozenset()
    """Those that its run holds out, and goes on holding out when the data changes."""
    evaluated: frozenset[str] = frozenset()
    trained_prompts: str = ""
    """In plain form, the prompts of a run that kept no keys and whose data is no longer here."""
    former_key: Callable[[Task, Problem], Hashable] | None = None
    """What an earlier release split the run's data by, if that data has these `former_hashes`."""
    former_hashes: Collection[tuple[str, list[str]]] = ()

    def after(self, training: Sequence[Problem]) -> "History":
        return replace(self, trained_on=self.trained_on | all_keys(training))

    def is_former(self, hashes: Mapping[str, list[str]]) -> bool:
        """Whether this is the very data that an earlier release split, in its own way."""
        return all(entry in self.former_hashes for entry in hashes.items())

    def has_trained_on(self, task: Task, problem: Problem) -> bool:
        # A question is the same with a column beside it as without, but not with another context.
        marked = (AS_PART + key for key in keys_of(problem))
        if not self.trained_on.isdisjoint([*keys_of(problem), problem.question_key, *marked]):
            return True
        if not self.trained_prompts:
            return False
        question = plain_text(_question(task, problem))
        return bool(question) and question in self.trained_prompts


def keys_of(problem: Problem) -> tuple[str, ...]:
    return (problem.key, problem.bare_key) if problem.bare_key else (problem.key,)


def all_keys(problems: Sequence[Problem]) -> frozenset[str]:
    each = distinct(problems)
    questions = (AS_PART + problem.question_key for problem in each if problem.question_key)
    return frozenset(chain(questions, *map(keys_of, each)))


def with_keys(problems: Sequence[Problem], tasks: Tasks) -> list[Problem]:
    """One set's problems with their keys. A lesser key that others share is left out."""
    each = distinct(problems)
    # Rows that are all alike say nothing of what an environment will ask.
    is_placeholder = len(each) == 1 and bool(tasks.config.opener())
    keys = [_keys(tasks[p.kind], p, is_placeholder=is_placeholder) for p in each]
    sharing = Counter(lesser for key, *others in set(keys) for lesser in {key, *others})
    keyed = {}
    for problem, (key, *others) in zip(each, keys, strict=True):
        bare, question = (
            lesser if lesser != key and sharing[lesser] == 1 else "" for lesser in others
        )
        keyed[id(problem)] = replace(problem, key=key, bare_key=bare, question_key=question)
    return [keyed[id(problem)] for problem in problems]


def plain_text(text: str) -> str:
    """In lower case, with spaces only between words or as indentation: `0 + 7` is `0+7`."""
    text = _INDENT.sub(lambda indent: f" \\{len(indent[0].expandtabs(4))} ", text.strip())
    return _IDLE_SPACE.sub("", " ".join(unicodedata.normalize("NFC", text).casefold().split()))


def _keys(task: Task, problem: Problem, *, is_placeholder: bool) -> tuple[str, str, str]:
    """The key, the bare key and the question's key."""
    row, config = without_samples(problem.row), task.config
    if is_saved_rollout(row) and "key" in row:  # Its prompt is that problem's, rendered.
        return (row["key"],) * 3
    shown = [picture.digest for picture in problem_pictures(problem)]
    if config.opener() and (isinstance(task, Episodes) or task.traits.verbatim):
        # Rows with one question can differ in what is hidden from the model.
        content: list[object] = [sorted(row.items())]
        if is_placeholder or row.keys() == {"index"}:
            content += [problem.id, config.opener().rpartition(":")[2], config.seed]
            return (_digest(content),) * 3
        key, question = _digest(content), _question(task, problem)
        return key, _digest([question], shown) if question else key, key
    columns = [name for name in sorted({*template_columns(config.prompt)}) if not _asks(row, name)]
    columns = [name for name in columns if not has_image_parts(row.get(name))]
    if type(task).key in (Task.key, QATask.key) or task.traits.verbatim:
        question = _question(task, problem)
        bare = (isinstance(task, QATask) and task.key(row)) or question
    else:  # The task knows better, as Countdown does of the order of the numbers.
        question = bare = _in_order(task.key(row))
        columns = [c for c in columns if task.traits.built_in and c not in task.traits.columns]
    cells = [row[name] for name in columns if row.get(name) not in (None, "")]
    before, _, after = around_question(problem.messages)
    earlier = [_with_calls(m) for m in [*before, *after] if m["role"] != "system"]
    system = [m["content"] for m in problem.messages if m["role"] == "system"]
    system = system or ([] if task.traits.verbatim else [row.get("system")])
    whole, core = [question, *cells, *earlier, *filter(None, system)], [bare, *cells, *earlier]
    key = _digest(whole, shown)
    bare_key = key if whole == core else _digest(core, shown)
    return key, bare_key, _digest([bare, *earlier], shown) if bare and cells else key


def _with_calls(message: Message) -> str:
    """A message's text and its calls, whatever their ids and the order of their arguments."""
    calls = (call["function"] for call in message.get("tool_calls", ()))
    return "".join(
        [message["content"], *(json.dumps(c, sort_keys=True, default=str) for c in calls)]
    )


def _asks(row: Row, column: str) -> bool:
    """Whether the column is the question, under whatever name."""
    return column == "question" or str(row.get(column)).strip() == row.get("question")


def _question(task: Task, problem: Problem) -> str:
    """The user's last message without the wording that the task or the settings add."""
    template = task.config.prompt
    if template != "auto" and problem.form != "rendered":
        is_shown = any(_asks(problem.row, name) for name in template_columns(template))
        return str(problem.row.get("question") or "") if is_shown else ""
    text = around_question(build_messages(task, problem))[1]
    if isinstance(task, QATask):
        text = VERL_INSTRUCTION.sub("", text.removesuffix(task.instruction))
    return text


def _in_order(key: object) -> str:
    """As text that is the same in every process, which that of a set is not."""
    if isinstance(key, frozenset):
        return repr(sorted(map(_in_order, key)))
    return repr([*map(_in_order, key)]) if isinstance(key, tuple) else str(key)


def _digest(parts: Sequence[object], pictures: Sequence[str] = ()) -> str:
    """`pictures` are digests. A problem is the same wherever its text has their marks."""
    texts = (str(part).replace(IMAGE, "") if pictures else str(part) for part in parts)
    text = "\n".join([*map(plain_text, texts), *pictures])
    return hashlib.blake2b(text.encode(errors="replace"), digest_size=8).hexdigest()
