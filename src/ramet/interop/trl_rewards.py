"""Reward functions that were written for TRL."""

import re
from collections.abc import Sequence
from copy import deepcopy
from inspect import Parameter
from types import SimpleNamespace
from typing import Any

from ramet.execution.forms import RewardForm, RewardInput

_ANNOTATIONS = {"text": r"[\w.]+\[str\]", "messages": r"[\w.]+\[[\w.]+\[(typing\.)?[dD]ict\b.*"}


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
