"""What a task is: how to read a row, ask its question and grade a response."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Mapping
from types import MappingProxyType

from ramet.config import TaskConfig
from ramet.records import Row, Verdict


class Task(ABC):
    """Subclass it with `prompt` and `grade`; the rest is optional. `problem` is a row's columns."""

    reply_prefix: str = ""
    """Text that every reply is made to start with."""
    stop: str | None = None
    """Text that ends a response, unless it is written while thinking."""
    weights: Mapping[str, float] = MappingProxyType({})
    """Weights of the named rewards; 1 for one that is not listed."""

    def __init__(self, config: TaskConfig) -> None:
        self.config = config

    @abstractmethod
    def prompt(self, problem: Row) -> str:
        """The question that is put to the model."""

    @abstractmethod
    def grade(self, response: str, problem: Row) -> Verdict:
        """Judges a whole reply. Here `problem` also has `truncated` and `tokens`."""

    def problems(self) -> Iterable[Row] | None:
        """The rows to use when no file is given; None if the task has none of its own."""
        return None

    def read(self, row: Row) -> Row:
        """Checks a row and returns it in the form that the other methods get.

        Raise ValueError, saying what is wrong, to refuse the file.
        """
        return row

    def solvable(self, problem: Row) -> bool:
        """Rows of a file for which this is false are left out, and counted."""
        return True

    def solution(self, problem: Row) -> str | None:
        """A whole correct reply, for the warm start."""
        return None

    def key(self, problem: Row) -> Hashable:
        """Problems with equal keys are one problem, never both trained and evaluated on."""
        return " ".join(self.prompt(problem).split())

    def category(self, problem: Row) -> str | None:
        """A label that is saved with the problem's rollouts."""
        return None
