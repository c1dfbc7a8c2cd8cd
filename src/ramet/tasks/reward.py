"""A user's own reward functions, in place of the task's grader."""

import inspect
from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any, SupportsFloat

from ramet.errors import UsageError
from ramet.records import Row, Verdict
from ramet.tasks.usercode import failure, load_object, source_file

CONTRACT = (
    "A reward function is `def score(response: str, problem: dict)`. It returns a number, None for "
    "a missing reward, or a dict of named numbers with optional `correct` (bool) and `feedback`."
)


class UserReward:
    def __init__(self, specs: Sequence[str], threshold: float) -> None:
        self._functions = {spec: _load(spec) for spec in specs}
        self._threshold = threshold
        self._deciding: str | None = None

    def __call__(self, response: str, problem: Row) -> Verdict:
        rewards: dict[str, float | None] = {}
        correct, feedback = None, []
        for spec in self._functions:
            result = self._result(spec, response, problem)
            said = result.pop("correct", None)
            if said is not None and not (isinstance(said, SupportsFloat) and said in (0, 1)):
                raise UsageError(f"{spec} returned {said!r} as `correct`. {CONTRACT}")
            correct = said if correct is None else correct
            feedback.append(result.pop("feedback", None))
            if not result and said is not None:
                result = {self._bare_name(spec): said}
            for name, value in result.items():
                if name in rewards:
                    raise UsageError(f"Two reward functions return {name!r}. Rename one of them.")
                rewards[str(name)] = _number(spec, name, value)
        if correct is None:
            correct = self._first_passes(rewards)
        text = " ".join(str(part) for part in feedback if part) or None
        return Verdict(rewards, bool(correct), feedback=text)

    def _first_passes(self, rewards: dict[str, float | None]) -> bool:
        name, value = next(iter(rewards.items()), ("", None))
        if value is None:
            return False
        self._deciding = self._deciding or name
        if name != self._deciding:
            raise UsageError(
                f"The first reward decides what is correct, and it is {self._deciding!r} for one "
                f"response and {name!r} for another. Return the same one first, or add `correct`."
            )
        return value > self._threshold

    def _result(self, spec: str, response: str, problem: Row) -> dict[str, Any]:
        try:
            # A copy, so that a function which sorts or pops cannot change the problem.
            result = self._functions[spec](response, deepcopy(dict(problem)))
        except Exception as error:
            raise UsageError(
                f"The reward function {spec} raised {failure(error, source_file(spec))} on the "
                f"response {response[:200]!r}. The problem's keys are: {', '.join(problem)}."
            ) from error
        return dict(result) if isinstance(result, Mapping) else {self._bare_name(spec): result}

    def _bare_name(self, spec: str) -> str:
        """What a bare number is called: `score`, or the function's name if there are several."""
        return "score" if len(self._functions) == 1 else spec.rpartition(":")[2]


def _load(spec: str) -> Any:
    function = load_object(spec, "task.reward")
    if inspect.iscoroutinefunction(function):
        raise UsageError(f"{spec} is async, and must be a plain function. {CONTRACT}")
    try:
        inspect.signature(function).bind("", {})
    except (TypeError, ValueError):
        raise UsageError(f"{spec} cannot be called with two arguments. {CONTRACT}") from None
    return function


def _number(spec: str, name: str, value: object) -> float | None:
    if value is None:
        return None
    try:
        if isinstance(value, SupportsFloat):
            return float(value)
    except (TypeError, ValueError, OverflowError):
        pass
    raise UsageError(f"{spec} returned {value!r:.100} as {name!r}, which is no number. {CONTRACT}")
