"""Reward functions and classes of environments that were written for TRL."""

import inspect
import re
from collections.abc import Callable, Sequence
from copy import deepcopy
from inspect import Parameter
from types import SimpleNamespace
from typing import Any

from ramet.config.task import TaskConfig
from ramet.errors import UsageError
from ramet.execution.awaiting import awaited
from ramet.execution.forms import RewardForm, RewardInput
from ramet.execution.randomness import EpisodeRandomness
from ramet.tasks.parts import has_image_parts
from ramet.types import Message

_ANNOTATIONS = {"text": r"[\w.]+\[str\]", "messages": r"[\w.]+\[[\w.]+\[(typing\.)?[dD]ict\b.*"}


class _Messages(list[Message]):
    """A completion that a function for text cannot search, where it would silently find nothing."""

    def __contains__(self, item: object) -> bool:
        return bool(self.count(item))

    def count(self, item: Any) -> int:
        if isinstance(item, str):
            raise TypeError("a completion is a list of messages here, and not text")
        return super().count(item)


class TrlForm(RewardForm):
    """As in TRL, it gets messages if the prompt is messages, and else text.

    task.completions goes before that rule, and so does an annotation of `completions`.
    """

    telling_names = ("completions", "completion_ids", "prompts", "trainer_state", "environments")
    takes_group = True

    def __init__(self, spec: str, parameters: Sequence[Parameter], completions: str) -> None:
        super().__init__(spec, parameters, completions)
        self._declared = completions
        if completions == "auto":
            annotation = "".join(str(p.annotation) for p in parameters if p.name == "completions")
            kinds = (kind for kind, form in _ANNOTATIONS.items() if re.fullmatch(form, annotation))
            self._declared = next(kinds, "")
        how = f"as {self._declared}" if self._declared else "in the form of the data"
        self.description = f"TRL's arguments {how} (task.completions can say text or messages)"

    @classmethod
    def matches(cls, parameters: Sequence[Parameter]) -> bool:
        kinds = [parameter.kind for parameter in parameters]
        return kinds == [Parameter.VAR_KEYWORD] or super().matches(parameters)

    def values(self, inputs: Sequence[RewardInput]) -> dict[str, Any]:
        first = inputs[0]
        prompt, (step, steps) = first.prompt, first.progress
        is_conversation = bool(first.replies) or not isinstance(prompt, str)
        as_messages = self._declared == "messages" if self._declared else is_conversation
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        turns = [[*i.replies] or [{"role": "assistant", "content": i.continuation}] for i in inputs]
        turns = turns if self._declared else [*map(_Messages, turns)]
        columns = (name for name in first.row if name != "prompt")
        offered = {
            **{name: [input.row.get(name) for input in inputs] for name in columns},
            "prompts": [
                deepcopy(messages if as_messages else messages[-1]["content"]) for _ in inputs
            ],
            "completions": turns if as_messages else [input.continuation for input in inputs],
            "completion_ids": [list(input.token_ids) for input in inputs],
            "trainer_state": SimpleNamespace(global_step=step, max_steps=steps),
            **dict.fromkeys(("log_extra", "log_metric"), lambda *_, **__: None),
        }
        if first.environment is not None:
            offered["environments"] = [input.environment for input in inputs]
        return offered


class ToolEnvironment:
    """What `environment_factory` makes. Its public methods are tools, and it is reset for reuse."""

    def __init__(self, instance: Any) -> None:
        self.instance = instance
        self.get_reward: Callable[[], Any] | None = getattr(instance, "get_reward", None)

    def check(self, config: TaskConfig) -> None:
        spec = config.environment
        if not hasattr(self.instance, "reset"):
            raise UsageError(f"{spec} has no `reset`. Make it a subclass of ramet.Environment.")
        if not (config.reward or self.get_reward) and config.name in ("auto", "environment"):
            raise UsageError(
                f"{spec} is no subclass of ramet.Environment, so it is used as in TRL, and nothing "
                "gives a reward. Subclass that, or add a method get_reward or a task.reward."
            )

    def tools(self) -> dict[str, Callable[..., Any]]:
        names = (name for name, _ in inspect.getmembers(type(self.instance), inspect.isfunction))
        public = (name for name in names if name[0] != "_" and name not in ("reset", "get_reward"))
        return {name: getattr(self.instance, name) for name in public}

    def reset(self, row: dict[str, Any], seed: int) -> Any:
        """The text, or the parts with a picture, to add to the question."""
        with EpisodeRandomness(seed).applied():  # It cannot be given the seed.
            addition = awaited(self.instance.reset(**row))
        if not (isinstance(addition, str | None) or has_image_parts(addition)):
            raise TypeError(f"it returned {addition!r:.60}, and should return text or None")
        return addition or ""
