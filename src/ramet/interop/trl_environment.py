"""Classes that were written for TRL's `environment_factory`."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ramet.config.task import TaskConfig
from ramet.errors import UsageError
from ramet.execution.awaiting import awaited
from ramet.execution.randomness import EpisodeRandomness


@dataclass(frozen=True, slots=True)
class ToolEnvironment:
    """An instance whose public methods are tools. It has no steps, and is reset for reuse."""

    instance: Any
    RESET_ADVICE = " It is no subclass of ramet.Environment, so it gets the row as TRL gives it."

    def check(self, config: TaskConfig) -> None:
        spec = config.environment
        if not hasattr(self.instance, "reset"):
            raise UsageError(f"{spec} has no `reset`. Make it a subclass of ramet.Environment.")
        if not (config.reward or self.reward_method()) and config.name in ("auto", "environment"):
            raise UsageError(
                f"{spec} is no subclass of ramet.Environment, so it is used as in TRL, and nothing "
                "gives a reward. Subclass that, or add a method get_reward or a task.reward."
            )

    def tools(self) -> dict[str, Callable[..., Any]]:
        names = (name for name, _ in inspect.getmembers(type(self.instance), inspect.isfunction))
        public = (name for name in names if name[0] != "_" and name not in ("reset", "get_reward"))
        return {name: getattr(self.instance, name) for name in public}

    def reset(self, row: dict[str, Any], seed: int) -> str:
        """The text to add to the question."""
        with EpisodeRandomness(seed).applied():  # It cannot be given the seed.
            addition = awaited(self.instance.reset(**row))
        if not isinstance(addition, str | None):
            raise TypeError(f"it returned {addition!r:.60}, and should return text or None")
        return addition or ""

    def reward_method(self) -> Callable[[], Any] | None:
        """What gives the episode's reward at its end, if anything does."""
        return getattr(self.instance, "get_reward", None)
