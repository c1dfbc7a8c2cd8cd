"""Reward functions that were written for TRL."""

import inspect
import re
from collections.abc import Iterator, Sequence
from copy import deepcopy
from inspect import Parameter
from types import SimpleNamespace
from typing import Any

from ramet.errors import UsageError
from ramet.execution.forms import RewardForm, RewardInput

_ANNOTATIONS = {"text": r"[\w.]+\[str\]", "messages": r"[\w.]+\[[\w.]+\[(typing\.)?[dD]ict\b.*"}
_TEXT_CALLS = {"re", "strip", "lower", "upper", "split", "startswith", "endswith", "find", "count"}


class TrlForm(RewardForm):
    """As in TRL, it gets messages if the prompt is messages, and else text.

    task.completions goes before that rule, and so does an annotation of `completions`.
    """

    telling_names = ("completions", "completion_ids", "prompts", "trainer_state", "environments")
    takes_group = True

    def __init__(
        self, spec: str, function: Any, parameters: Sequence[Parameter], completions: str
    ) -> None:
        super().__init__(spec, function, parameters, completions)
        self._declared = self._apparent = completions
        if completions == "auto":
            annotation = "".join(str(p.annotation) for p in parameters if p.name == "completions")
            kinds = (kind for kind, form in _ANNOTATIONS.items() if re.fullmatch(form, annotation))
            self._declared = next(kinds, "")
            self._apparent = _apparent_kind(function, is_declared_text=self._declared == "text")
        how = f"as {self._declared}" if self._declared else "in the form of the data"
        self.description = f"TRL's arguments {how} (see task.completions)"

    @classmethod
    def matches(cls, parameters: Sequence[Parameter]) -> bool:
        kinds = [parameter.kind for parameter in parameters]
        return kinds == [Parameter.VAR_KEYWORD] or super().matches(parameters)

    def check(self, *, is_conversation: bool) -> None:
        """A function that catches its errors would give wrong rewards for the wrong kind."""
        usual = "messages" if is_conversation else "text"
        given, apparent = self._declared or usual, self._apparent or usual
        if given != apparent and any(map(self.binding.wants, ("completions", "prompts"))):
            why = "its annotation asks" if self._declared else "TRL would do for these prompts"
            raise UsageError(
                f"{self.spec} would be given {given}, as {why}, but it may be written for "
                f"{apparent}. Say which: --task.completions {apparent}, or {given}. To resume a "
                f"run that began without that setting, give {apparent} and --accept-changes."
            )

    def values(self, inputs: Sequence[RewardInput]) -> dict[str, Any]:
        first = inputs[0]
        prompt, (step, steps) = first.prompt, first.progress
        is_conversation = bool(first.replies) or not isinstance(prompt, str)
        self.check(is_conversation=is_conversation)
        as_messages = self._declared == "messages" if self._declared else is_conversation
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        turns = [[*i.replies] or [{"role": "assistant", "content": i.continuation}] for i in inputs]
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


def _apparent_kind(function: Any, *, is_declared_text: bool) -> str:
    """Whether its code seems to read messages or text. This can refuse a call, never choose one."""
    words = set(_words_in(function, 3))
    if "'content'" in words and "'choices'" not in words:  # That would be a judge's reply.
        return "messages"
    return "text" if is_declared_text or words & _TEXT_CALLS else ""


def _words_in(value: Any, depth: int) -> Iterator[str]:
    """The names and quoted texts in a function's code, and in that of the functions it uses."""
    value = inspect.unwrap(getattr(value, "func", value))
    function = value if hasattr(value, "__code__") else type(value).__call__
    if not depth or not hasattr(function, "__code__"):
        return
    codes, scope = [function.__code__], function.__globals__
    for code in codes:
        codes += [constant for constant in code.co_consts if inspect.iscode(constant)]
        yield from (*code.co_names, *(repr(c) for c in code.co_consts if isinstance(c, str)))
        for used in (scope.get(name) for name in code.co_names):
            if inspect.isfunction(used):
                yield from _words_in(used, depth - 1)
