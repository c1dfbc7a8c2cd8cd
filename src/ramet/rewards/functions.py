"""Calls a user's reward function, in a form that is chosen once, and reads what it returns."""

import inspect
import re
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from inspect import Parameter
from typing import Any

from ramet.errors import GradingError, UsageError, grading_error
from ramet.execution.awaiting import awaited, is_async
from ramet.execution.binder import bind, num_places
from ramet.execution.forms import RewardForm, RewardInput
from ramet.execution.user_code import as_float, describe_failure, instantiated
from ramet.interop.trl import TrlForm
from ramet.interop.verl import VerlBatchForm, VerlForm
from ramet.rewards.grade import Grade
from ramet.types import Verdict

CONTRACT = (
    "A reward function is `def score(response, problem)` or `(response, answer)`, or is written "
    "for verl or TRL. It returns a number, None for a missing reward, or a dict of named numbers "
    "with optional `correct` (bool) and `feedback`."
)
GOLD_NAMES = (
    *("answer", "ans", "correct_answer", "expected", "expected_answer", "gold", "gold_answer"),
    *("ground_truth", "gt", "label", "reference", "ref", "solution", "target", "truth", "y_true"),
)
"""A second parameter with exactly one of these names is given the gold answer."""
# These only refuse a name that leaves a doubt. They never choose a value.
_LIKE_RESPONSE = re.compile(r"(?i)response|completion|output|pred|reply|generat|guess|candidate")
_LIKE_GOLD = re.compile(
    r"(?i)truth|gold|answer|target|reference|label|solution|expected|correct|"
    r"(?:\A|_)(?:gt|ans|ref|true|y)(?:_|\Z)"
)


class Abstention(Verdict):
    """The verdict of a function that has returned `correct` as None, as it cannot tell."""


@dataclass(frozen=True, slots=True)
class Weighted(Verdict):
    """The verdict of a built-in grader, whose rewards have weights unless the user sets others."""

    weights: Mapping[str, float] = field(default_factory=dict)


class ResponseForm(RewardForm):
    """ramet's own form: the response, and then its row, its gold answer or both."""

    def __init__(self, spec: str, parameters: Sequence[Parameter], completions: str) -> None:
        self.spec = spec
        by_place = ["response", "problem"][: num_places(parameters, 2)]
        if len(by_place) == 2 <= len(parameters):
            by_place[1] = _second_value(spec, *parameters[:2])
        needed = [p for i, p in enumerate(parameters) if i < len(by_place) or p.default is p.empty]
        self.binding = bind(needed, ("response", "problem", "answer"), by_place, spec)
        if not self.binding.wants("response"):
            raise UsageError(f"{spec} has no parameter for the response. {CONTRACT}")
        parts = {"response": "a response", "problem": "its row", "answer": "its gold answer"}
        self.description = " and ".join(parts[name] for name in parts if self.binding.wants(name))

    def values(self, inputs: Sequence[RewardInput]) -> dict[str, Any]:
        [input] = inputs
        return {"response": input.response, "problem": dict(input.row), "answer": input.gold}


FORMS: tuple[type[RewardForm], ...] = (VerlForm, VerlBatchForm, TrlForm)
"""A function has the first form that matches its parameters, or else `ResponseForm`."""


def _second_value(spec: str, first: Parameter, second: Parameter) -> str:
    """By its annotation, and else by its exact name. Any other parameter is given the row."""
    may_be_gold, annotation = _LIKE_GOLD.search(second.name), str(second.annotation)
    if _LIKE_RESPONSE.search(second.name) and not (
        _LIKE_RESPONSE.search(first.name) or may_be_gold
    ):
        raise UsageError(f"{spec} takes {first.name!r} first. Put the response first. {CONTRACT}")
    if re.search(r"(?i)(?:dict|mapping)\b", annotation):
        return "problem"
    if second.name in GOLD_NAMES or re.search(r"\b(?:str|int|float)\b", annotation):
        return "answer"
    if may_be_gold:
        raise UsageError(
            f"The parameter {second.name!r} of {spec} could mean the gold answer or the row. Name "
            "it `problem` for the row, or for the gold answer one of: "
            f"{', '.join(GOLD_NAMES)}. To resume a run that began with this name, choose `answer` "
            "and add --accept-changes."
        )
    return "problem"


class RewardFunction:
    """One of the user's functions, called in its own form."""

    def __init__(self, spec: str, name: str, function: Any, completions: str) -> None:
        """`name` is that of its reward, if it returns a bare number."""
        self.spec = spec
        self._name = name
        self._function = function = instantiated(function, spec, "task.reward")
        try:
            parameters = [*inspect.signature(function).parameters.values()]
        except (TypeError, ValueError):
            raise UsageError(f"{spec} cannot be called with a response. {CONTRACT}") from None
        form = next((form for form in FORMS if form.matches(parameters)), ResponseForm)
        self.form = form(spec, parameters, completions)
        self.is_async = is_async(function)

    def __call__(self, inputs: Sequence[RewardInput]) -> list[Verdict]:
        # Copies, so that a function which sorts or pops cannot change the problem.
        copies = [deepcopy(input, {id(input.environment): input.environment}) for input in inputs]
        if not self.form.takes_group:
            return [self._verdict(self._call([copy])) for copy in copies]
        results = self._call(copies)
        sized = hasattr(results, "__len__") and not isinstance(results, Mapping | str)
        if not sized or len(results) != len(inputs):
            raise GradingError(
                f"{self.spec} is given a group, so it must return one reward a completion."
            )
        return [self._verdict(result) for result in results]

    def _call(self, inputs: Sequence[RewardInput]) -> Any:
        values = self.form.values(inputs)
        try:
            return awaited(self.form.binding.call(self._function, values))
        except (Exception, SystemExit) as error:
            message = (
                f"The reward function {self.spec}, called with {self.form.description}, raised "
                f"{describe_failure(error, self.spec)} on the response "
                f"{inputs[0].response[:200]!r}. The problem's keys are: {', '.join(inputs[0].row)}."
            )
            raise grading_error(message, error) from error

    def _verdict(self, result: Any) -> Verdict:
        result = self.form.read(result)
        # In the other forms, a function gives one reward.
        if isinstance(result, Grade) and not isinstance(self.form, ResponseForm):
            result = {None: result, "correct": result.correct, "feedback": result.feedback}
        return read_verdict(result, self.spec, self._name)


def read_verdict(result: Any, spec: str, bare_name: str) -> Verdict:
    """What the code `spec` has returned. `bare_name` is for a number that comes without a name."""
    if isinstance(result, Grade):
        return Weighted(**vars(result))
    named = dict(result) if isinstance(result, Mapping) else {None: result}
    kind = Abstention if named.get("correct", False) is None else Verdict
    said, feedback = named.pop("correct", None), named.pop("feedback", None)
    if said is not None and as_float(said) not in (0, 1):
        raise GradingError(f"{spec} returned {said!r} as `correct`. {CONTRACT}")
    if not named and said is not None:
        named = {None: said}
    rewards = {}
    for key, value in named.items():
        name = bare_name if key is None else str(key)
        rewards[name] = as_float(value)
        if rewards[name] is None and value is not None:
            raise GradingError(
                f"{spec} returned {value!r:.100} as {name!r}, which is no number. " + CONTRACT
            )
    correct = None if said is None else bool(said)
    return kind(rewards, correct, feedback=str(feedback) if feedback else None)
