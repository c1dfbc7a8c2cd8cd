"""What a task is: how to read a row, ask its question and grade a response."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, TypeVar

import regex
from pydantic import ValidationError

from ramet.config.fields import Section
from ramet.config.task import TaskConfig
from ramet.errors import UsageError
from ramet.tasks.parsing import before_answer
from ramet.types import DEFAULT_FAMILY, Message, Row, Verdict

Options = TypeVar("Options", bound=Section)
WORDS = 64
# Marks are parts of letters, in scripts such as Devanagari.
_WORD = regex.compile(r"[\p{L}\p{M}]+|[-+*/=<>^()\[\]{}\u00d7\u00f7\u22120]")
_TAG = re.compile(r"</?(?:think|reasoning|answer)>")
_NUMBER = re.compile(r"\d+(?:[.,]\d+)*")


@dataclass(frozen=True, slots=True)
class Traits:
    """What ramet knows about a built-in task beyond its methods. This is not public API."""

    built_in: bool = False
    columns: tuple[str, ...] = ()
    """The columns to look for under their usual names."""
    unshown: tuple[str, ...] = ()
    """The columns that are for its grader, as if they were in task.hidden."""
    needs_one_of: tuple[str, ...] = ()
    """A `data_source` or a set that has the task's name is its own only with such a column."""
    known_by: tuple[str, ...] = ()
    """A row that has these columns and no question is this task's, unless another is named."""
    settings: tuple[str, ...] = ()
    """The keys of [task] that it reads and that other tasks may not."""
    hub: str | None = None
    """The public data set, as NAME or NAME:SUBSET."""
    belongs: Callable[[Row], bool] | None = None
    """For a data set that mixes kinds of problem: whether a row is of this kind."""
    benchmark: bool = False
    file_order_split: tuple[int, int] | None = None
    """How many of the first rows are trained on in published work, and how many more evaluated."""
    folder_is_category: bool = False
    thinking: tuple[str, ...] = ()
    """Tags inside which nothing is an answer, beside the model's own for thinking."""
    slow: bool = False
    """Whether `grade` may wait for a worker process. It is then called from many threads."""
    solution: Callable[[str, Row], str | None] | None = None
    """Where several answers are right: a response's, in a form that is the same for equal ones."""
    left_out: str = "with no solution"
    """What the rows are that `unsolvable` names."""
    graded: bool = True
    is_played: bool = False
    """Whether only an environment or an agent can give its rewards."""
    verbatim: bool = False
    """Whether, as in TRL, a prompt is only what `prompt` returns, and a response only the text
    that the model wrote, without special tokens."""
    data_source: str | None = None
    """What its rows have in that column when they are exported, if not the task's name."""
    grades_sources: tuple[str, ...] = ()
    """The values of `data_source` that choose its grader, beside its name. In lower case."""
    ability: str = "math"


class Task(ABC):
    """The base class of tasks: how a row becomes a prompt, and how a response is graded.

    Write `prompt` and `grade`, in which `problem` is a row's columns, and name the class in
    task.name. The rest is optional.

    Args:
        config: The section task of the settings. Its `options` are for your own class.

    Examples:
        >>> class Reverse(ramet.Task):
        ...     def prompt(self, problem): return f"Write {problem['word']} backwards."
        ...     def grade(self, response, problem):
        ...         correct = response.strip() == problem["word"][::-1]
        ...         return ramet.Verdict({"accuracy": float(correct)}, correct)
        >>> Reverse(ramet.Config().task).grade("ba", {"word": "ab"}).correct
        True
    """

    reply_prefix: str = ""
    """Text that every reply is made to start with."""
    stop: str | None = None
    """Text that ends a response, unless it is written while thinking."""
    weights: Mapping[str, float] = MappingProxyType({})
    """Weights of the named rewards; 1 for one that is not listed."""
    families: Mapping[str, str] = MappingProxyType({DEFAULT_FAMILY: ""})
    """Prompt families: each suggests a strategy, in a line that goes before the question."""
    traits = Traits()

    def __init__(self, config: TaskConfig) -> None:
        self.config = config

    @abstractmethod
    def prompt(self, problem: Row) -> str | list[Message]:
        """The question that is put to the model, or a conversation that ends with it."""

    @abstractmethod
    def grade(self, response: str, problem: Row) -> Verdict:
        """Judges a whole reply. Here `problem` also has `truncated` and `tokens`.

        If it raises, the response ranks last in training and is left out of the scores.
        """

    def problems(self) -> Iterable[Row] | None:
        """The rows to use when no file is given; None if the task has none of its own."""
        return None

    def read(self, row: Row) -> Row:
        """Checks a row and returns it in the form that the other methods get.

        Raise ValueError, saying what is wrong, to refuse the file.
        """
        return row

    def gold(self, problem: Row) -> Any:
        """The short right answer, for `ramet data` and for rewards written for verl."""
        return problem.get("answer")

    def solution(self, problem: Row) -> str | None:
        """A whole correct reply, for the warm start."""
        return None

    def key(self, problem: Row) -> Hashable:
        """Problems with equal keys are one problem, never both trained and evaluated on."""
        return " ".join(str(self.prompt(problem)).split())

    def category(self, problem: Row) -> str | None:
        """A label by which accuracy is reported apart, and the curriculum chooses."""
        return None

    def signature(self, response: str, problem: Row) -> str | None:
        """For clusters@k: responses with the same signature reason alike. None is no cluster."""
        return text_signature(response)

    def unsolvable(self, problems: Sequence[Row]) -> Sequence[int]:
        """The indices of a file's rows that have no solution. They are left out, and counted."""
        return []

    def unreadable(self, problems: Sequence[Row]) -> Sequence[int]:
        """The indices of rows whose gold answer can only be matched as text. They are reported."""
        return []

    def close(self) -> None:  # noqa: B027
        """Called when the run is over."""


def read_options(kind: type[Options], config: TaskConfig, task: str) -> Options:
    try:
        return kind.model_validate(config.options)
    except ValidationError as error:
        first = error.errors()[0]
        raise UsageError(
            f"task.options.{first['loc'][0]} does not suit the task {task}: {first['msg']}. "
            f"Its options are: {', '.join(kind.model_fields)}."
        ) from None


def text_signature(response: str) -> str | None:
    """The first 64 words before the final answer, in lower case and with every number alike.

    An operator or a bracket is a word, and other punctuation is dropped. None if no word is left.
    """
    text = _NUMBER.sub(" 0 ", _TAG.sub(" ", before_answer(response))).lower()
    return " ".join(_WORD.findall(text)[:WORDS]).replace("0", "#") or None
