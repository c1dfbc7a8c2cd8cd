"""The interface of a form of reward function: what it is given, and how its result is read."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from inspect import Parameter
from typing import Any

from ramet.execution.binder import Binding
from ramet.types import Message, Row, Tokens


@dataclass(frozen=True, slots=True)
class RewardInput:
    """All that a function of any form may be told of one response."""

    response: str
    continuation: str
    """The response without a start that was already in the data's rendered prompt."""
    token_ids: Tokens
    row: Row
    prompt: str | list[Message]
    data_source: str
    gold: Any
    progress: tuple[int, int]
    """How many steps are done, and how many the run has."""
    replies: tuple[Message, ...] = ()
    """An episode's messages after its prompt."""
    environment: Any = None
    """The episode's environment, if it is of a kind that rewards may read."""


class RewardForm(ABC):
    """How one function is called. It does not hold the function, so a worker can send it back."""

    description: str
    """What the function is given, in words."""
    telling_names: tuple[str, ...] = ()
    """A function that has one of these parameters is written in this form."""
    takes_group = False
    """Whether one call grades all the responses to a prompt, and returns a list."""

    def __init__(self, spec: str, parameters: Sequence[Parameter], completions: str) -> None:
        """`completions` is the setting task.completions."""
        self.spec = spec
        self.binding = Binding.of_keywords(parameters)

    @classmethod
    def matches(cls, parameters: Sequence[Parameter]) -> bool:
        return any(parameter.name in cls.telling_names for parameter in parameters)

    @abstractmethod
    def values(self, inputs: Sequence[RewardInput]) -> dict[str, Any]:
        """The values on offer in one call."""

    def read(self, result: Any) -> Any:
        """One response's result, as a function in ramet's own form would have returned it."""
        return result
