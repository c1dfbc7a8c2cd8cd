"""The interface of an environment, and what an agent is given."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, SupportsFloat

from ramet.tasks.parts import has_image_parts
from ramet.types import Message


@dataclass(frozen=True, slots=True)
class Step:
    """An environment's answer to one reply.

    Args:
        observation: The next user message: a text, an image of Pillow's, or a list of those. It is
            not shown if the episode has ended.
        reward: An episode's reward is the sum of its steps' rewards.
        done: Whether the episode is over.
        correct: What pass@k counts. The last that is not None decides. With none, the rewards
            may decide, as they do for a single turn.

    Examples:
        >>> ramet.Step("Higher.").done
        False
    """

    observation: Any = ""
    reward: float = 0.0
    done: bool = False
    correct: bool | None = None

    def __post_init__(self) -> None:
        if not (isinstance(self.observation, str) or has_image_parts(self.observation)):
            raise TypeError(
                f"observation is {self.observation!r:.60}, and should be text or have a picture"
            )
        if not isinstance(self.reward, SupportsFloat):
            raise TypeError(f"reward is {self.reward!r:.60}, and should be a number")
        if self.done not in (True, False) or self.correct not in (True, False, None):
            raise TypeError("done and correct should be True or False")


@dataclass(frozen=True, slots=True)
class Endpoint:
    """Where an agent reaches the model during one episode.

    Args:
        base_url: The OpenAI-compatible URL, on this machine.
        api_key: The episode's own key, which ends with it.
        model: The name to give as `model`. Any other is taken to mean the same.
        seed: The same for all the episodes of a group, which should start alike.

    Examples:
        >>> endpoint = ramet.Endpoint("http://127.0.0.1:8000/v1", "none", "my-model")
        >>> run({"question": "Why?"}, endpoint)  # doctest: +SKIP
    """

    base_url: str
    api_key: str = field(repr=False)
    model: str
    seed: int = 0


class Environment(ABC):
    """The base class of environments. Each episode has an instance of its own.

    It is made with task.options as its keyword arguments. Its methods may be async.

    Examples:
        >>> class Password(ramet.Environment):
        ...     def reset(self, problem, seed):
        ...         self.word = problem["word"]
        ...         return f"Guess my word. It starts with {self.word[0]}."
        ...     def step(self, reply):
        ...         if reply.strip() == self.word:
        ...             return ramet.Step(reward=1.0, done=True)
        ...         return ramet.Step("No. Try again.")
        >>> Password().reset({"word": "owl"}, 0)
        'Guess my word. It starts with o.'
    """

    @abstractmethod
    def reset(self, problem: dict[str, Any], seed: int) -> str | list[Message] | Any:
        """The first user message, as an observation is given, or a conversation up to it.

        `problem` is a row of the data. A group's episodes get the same `seed`, and must then start
        alike, so draw from `random.Random(seed)`.
        """

    @abstractmethod
    def step(self, reply: str) -> Step:
        """Answers a reply, with any thinking still in it. A call of a tool never comes here."""

    def demonstrate(self) -> str | None:
        """The next reply for the warm start to imitate; None if there are no demonstrations."""
        return None

    def close(self) -> None:  # noqa: B027
        """Called when the episode is over."""
